"""Activation functions, as users name them and as the ops take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

from torch_ext._checks import is_number

# Each name's default alpha and beta, as far as it has them; None marks a required one.
# The order is that of `enum class Kind` in csrc/core/activation.h.
DEFAULTS: dict[str, tuple[float | None, ...]] = {
    "identity": (),
    "linear": (None, None),
    "relu": (),
    "leaky_relu": (0.01,),
    "thresholded_relu": (1.0,),
    "sigmoid": (),
    "hard_sigmoid": (0.2, 0.5),
    "tanh": (),
    "scaled_tanh": (1.0, 0.5),
    "elu": (1.0,),
    "scaled_elu": (1.67326319217681884765625, 1.05070102214813232421875),
    "celu": (1.0,),
    "softsign": (),
    "softplus": (1.0,),
    "parametric_softplus": (None, None),
    "shrink": (0.0, 0.5),
    "gelu": (),
    "relu1": (),
    "relu6": (),
}
NAMES = tuple(DEFAULTS)
_CODES = {name: float(code) for code, name in enumerate(NAMES)}


@dataclass(frozen=True)
class Activation:
    """An activation function by name. Parameters left out take DirectMLX's defaults."""

    name: str
    alpha: float | None = None
    beta: float | None = None

    def __post_init__(self) -> None:
        _triple(self.name, self.alpha, self.beta)


ActivationLike = Activation | str


def _triple(name: str, alpha: float | None, beta: float | None) -> list[float]:
    if name not in DEFAULTS:
        raise ValueError(f"activation must be one of {', '.join(NAMES)}; got {name!r}")
    defaults = DEFAULTS[name]
    triple = [_CODES[name], 0.0, 0.0]
    for index, (label, given) in enumerate((("alpha", alpha), ("beta", beta))):
        if index >= len(defaults):
            if given is not None:
                raise ValueError(f"activation {name!r} takes no {label}, got {given}")
            continue
        value = defaults[index] if given is None else given
        if value is None or not is_number(value) or not -inf < value < inf:
            raise ValueError(f"activation {name!r} needs a finite {label}, got {value!r}")
        triple[index + 1] = float(value)
    if name in ("celu", "softplus") and triple[1] <= 0:
        raise ValueError(f"activation {name!r} needs a positive alpha, got {alpha}")
    return triple


def encode_one(activation: ActivationLike) -> list[float]:
    """The (kind, alpha, beta) triple that the ops take."""
    if isinstance(activation, str):
        return _triple(activation, None, None)
    if not isinstance(activation, Activation):
        raise TypeError(f"an activation must be a name or an Activation, got {activation!r}")
    return _triple(activation.name, activation.alpha, activation.beta)


def encode(
    activations: Sequence[ActivationLike] | None, per_direction: int, directions: int
) -> list[float] | None:
    """The triples of every direction, where one direction's set serves both."""
    if activations is None:
        return None
    counts = (per_direction, per_direction * directions)
    if not isinstance(activations, (list, tuple)) or len(activations) not in counts:
        raise ValueError(
            f"activations must be a list of {per_direction} for each of the {directions} "
            f"direction(s), or one such set for all; got {activations!r}"
        )
    triples = [number for activation in activations for number in encode_one(activation)]
    return triples * (counts[1] // len(activations))


def unpack(triples: Sequence[float]) -> list[tuple[str, float, float]]:
    """The name, alpha and beta of each activation that an op is given."""
    return [
        (NAMES[int(triples[i])], triples[i + 1], triples[i + 2]) for i in range(0, len(triples), 3)
    ]


def encode_limit(limit: float | None, name: str) -> float:
    """A clip as the ops take it, with zero for none. NNAPI's two clips may also be given so."""
    if limit is None:
        return 0.0
    if not is_number(limit) or not (limit > 0 or (limit == 0 and name != "clip")):
        raise ValueError(f"{name} must be a positive number or None, got {limit!r}")
    return float(limit)
