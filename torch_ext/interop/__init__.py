"""Moves models and recurrent layers in and out of ONNX and LiteRT files.

Writing ONNX needs nothing from here: call `torch.onnx.export`.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from torch import Tensor
from torch.nn import Module, ModuleDict

from torch_ext.interop import onnx  # noqa: F401, it gives the ops their ONNX writers
from torch_ext.interop._files import blamed_on, reading
from torch_ext.interop._network import Network
from torch_ext.interop.litert._model import TFLiteModel
from torch_ext.interop.litert._svdf_state import svdf_state_from_tflite, svdf_state_to_tflite
from torch_ext.nn import LSTM, SVDF
from torch_ext.nn._stack import RecurrentStack

__all__ = [
    "from_onnx",
    "from_tflite",
    "load_onnx",
    "load_tflite",
    "svdf_state_from_tflite",
    "svdf_state_to_tflite",
    "to_tflite",
    "update_onnx",
]


def from_onnx(path: str | PathLike[str]) -> dict[str, RecurrentStack]:
    """Loads each GRU, LSTM and RNN node as a trainable module, by node name and in graph order.

    A constant `sequence_lens`, or a constant `initial_h` or `initial_c` other than zero, becomes
    a buffer of that name, which the module uses when a call gives none.
    """
    with _needs_extra("onnx"):
        from torch_ext.interop.onnx import _file, _import
    with blamed_on(Path(path)):
        return _import.read_layers(_file.File(Path(path)))


def load_onnx(path: str | PathLike[str]) -> Network:
    """Loads a whole ONNX file as one trainable module, with its recurrent nodes on our kernels."""
    with _needs_extra("finetune"):
        from torch_ext.interop.onnx import _file, _load
    with blamed_on(Path(path)):
        return _load.read_model(_file.File(Path(path)))


def update_onnx(
    source: str | PathLike[str],
    trained: Network | Mapping[str, Module],
    destination: str | PathLike[str],
) -> None:
    """Writes a copy of `source` that has the trained weights, and differs in nothing else.

    Args:
        trained: the module that `load_onnx` made of `source`, or any of the layers that `from_onnx`
            did, under their keys.
        destination: may be `source`. External data goes beside it, with ".data" after its name.
            Where another model uses that file, the new one's name has a number too.
    """
    with _needs_extra("onnx"):
        from torch_ext.interop.onnx import _file, _update, _writing
    if not isinstance(trained, (Network, Mapping, ModuleDict)):
        raise TypeError(
            f"trained must be load_onnx's module or from_onnx's dict, got {type(trained).__name__}"
        )
    with blamed_on(Path(source)):
        file = _file.File(Path(source))
        changes = _update.changes(file, trained if isinstance(trained, Network) else {**trained})
    _writing.write(file, changes, Path(destination))


def from_tflite(path: str | PathLike[str]) -> dict[str, LSTM | SVDF]:
    """Loads each SVDF and sequence LSTM as a float32 module, by output name and in graph order."""
    with _needs_extra("litert"):
        from torch_ext.interop.litert import _file, _import, _load
    with reading(Path(path)) as data:
        file = _file.File(data)
        if layers := _import.read_layers(file):
            return layers
        raise ValueError(
            "the model has no recurrent layer: no SVDF or sequence LSTM operator. Cells that a "
            "converter has unrolled or put in a WHILE loop are not recognised"
            + ("" if _load.unsupported(file) else ", but load_tflite runs the whole model")
        )


def load_tflite(path: str | PathLike[str]) -> TFLiteModel:
    """Loads a whole TFLite file as one trainable float32 module, which rounds where LiteRT does."""
    with _needs_extra("litert"):
        from torch_ext.interop.litert import _file, _load
    with reading(Path(path)) as data:
        return _load.read_model(_file.File(data))


def to_tflite(
    layers: Module | Iterable[Module] | Mapping[str, Module],
    path: str | PathLike[str],
    *,
    batch_size: int = 1,
    steps: int = 1,
    quantize: str | None = None,
    calibration: Iterable[Tensor] | None = None,
    target: str = "litert",
    tolerance: float = 0.1,
) -> None:
    """Writes SVDF, LSTM and dense layers, and those between them, as they compute in eval mode.

    A stack with an SVDF takes one frame [B, I] per call. Any other takes a sequence in its layers'
    layout. Either way the interpreter keeps the states from call to call.

    Args:
        layers: in the order they run; a list, a dict, a torch.nn container or a single layer.
        batch_size: B, which is fixed because the states' sizes depend on it.
        steps: a sequence's T, until the interpreter's `resize_tensor_input` changes it.
        quantize: None for float32, or "int8" for a full-integer file with int8 input and output.
        calibration: for int8, typical sequences in the layers' layout, of any length and batch
            size. They set each tensor's range.
        target: "litert", or "micro" for only what TFLite Micro runs.
        tolerance: for int8, the largest error of an output on the calibration, as a share of the
            outputs' range. A file that is further from the layers is refused.
    """
    with _needs_extra("litert"):
        from torch_ext.interop.litert import _export
    _export.write_stack(
        layers, Path(path), batch_size, steps, quantize, calibration, target, tolerance
    )


@contextmanager
def _needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error}. Install torch_ext's {extra} extra: "
            f'run pip install ".[{extra}]" in its source folder',
            name=error.name,
        ) from error
