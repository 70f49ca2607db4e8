"""Fine-tunes an ONNX model, and writes the tuned weights into a copy of its file.

DATA is an .npz file with an array for each input and for each output that has a target, under its
name in the model. Its first dim counts the calls. Without DATA, the model learns to give for noisy
random inputs what it now gives for the clean ones, which only shows that the loop works.
"""

import argparse
import sys
import zipfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy
import torch
from devices import add_device_flag
from progress import escape_unprintable, show_progress
from torch import Tensor

import torch_ext

MADE_UP_CALLS, MADE_UP_SIZE, NOISE = 40, 4, 0.1

Call = dict[str, Tensor]  # inputs and targets, by name


def run(model: Any, calls: Sequence[Call], carried: dict[str, str], state: Call) -> Iterator[Call]:
    """Each call's outputs by name. Those that are carried go into `state`, for the next call."""
    for call in calls:
        results = model(*({**call, **state}[each.name] for each in model.inputs))
        results = results if isinstance(results, tuple) else (results,)
        outputs = dict(zip(model.output_names, results, strict=True))
        state.update({input: outputs[output] for output, input in carried.items()})
        yield outputs


def mean_loss(model: Any, calls: Sequence[Call], carried: dict[str, str], state: Call) -> Tensor:
    losses = []
    for call, outputs in zip(calls, run(model, calls, carried, state), strict=True):
        for name in sorted(call.keys() & outputs.keys()):
            if call[name].shape != outputs[name].shape:
                raise ValueError(
                    f"each target {name!r} must have the output's shape, "
                    f"{list(outputs[name].shape)}; got {list(call[name].shape)}"
                )
            losses.append((outputs[name] - call[name]).square().mean())
    return torch.stack(losses).mean()


@torch.no_grad()
def held_out_loss(
    model: Any, calls: list[Call], split: int, carried: dict[str, str], start: Call
) -> float:
    state = dict(start)
    if carried:
        mean_loss(model, calls[:split], carried, state)  # The stream's state must reach the split.
    return mean_loss(model, calls[split:], carried, state).item()


def sizes_of(input: Any, open_size: int) -> list[int]:
    if input.shape is None:
        raise ValueError(f"the model must declare the shape of its input {input.name!r}, got none")
    return [size or open_size for size in input.shape]


def made_up_calls(model: Any, carried: dict[str, str], state: Call, device: Any) -> list[Call]:
    fed = [each for each in model.inputs if each.name not in state]
    if others := [each.name for each in fed if not each.dtype.is_floating_point]:
        raise ValueError(f"--data is needed, as only float inputs can be made up; got {others}")
    calls = [
        {x.name: torch.rand(sizes_of(x, MADE_UP_SIZE), dtype=x.dtype, device=device) for x in fed}
        for _ in range(MADE_UP_CALLS)
    ]
    with torch.no_grad():
        targets = [
            {
                name: y
                for name, y in outputs.items()
                if name not in carried and y.is_floating_point()
            }
            for outputs in run(model, calls, carried, dict(state))
        ]
    return [
        {name: x + NOISE * torch.randn_like(x) for name, x in call.items()} | target
        for call, target in zip(calls, targets, strict=True)
    ]


def read_calls(path: Path, model: Any, state: Call, device: Any) -> list[Call]:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"--data must be a file from numpy.savez, got {path}")
    with numpy.load(path) as file:
        arrays = {name: torch.tensor(array, device=device) for name, array in file.items()}
    dtypes = {each.name: each.dtype for each in model.inputs if each.name not in state}
    targets = arrays.keys() - dtypes.keys()
    if dtypes.keys() - arrays.keys() or not targets or targets - set(model.output_names):
        raise ValueError(
            f"--data must hold the inputs {list(dtypes)} and some of the outputs "
            f"{model.output_names}, got {list(arrays)}"
        )
    counts = {name: len(array) if array.dim() else 0 for name, array in arrays.items()}
    if len(set(counts.values())) > 1 or min(counts.values()) < 2:
        raise ValueError(f"--data must hold as many calls in each array, 2 or more; got {counts}")
    if broken := [name for name, array in arrays.items() if not array.isfinite().all()]:
        raise ValueError(f"--data must be finite, got NaN or infinity in {broken}")
    dtypes |= dict.fromkeys(targets, torch.float32)
    for name, array in arrays.items():
        if not torch.can_cast(array.dtype, dtypes[name]):
            raise ValueError(f"--data must hold {name!r} as {dtypes[name]}, got {array.dtype}")
    columns = [array.to(dtypes[name]) for name, array in arrays.items()]
    return [dict(zip(arrays, call, strict=True)) for call in zip(*columns, strict=True)]


def first_state(model: Any, carried: dict[str, str], open_size: int, device: Any) -> Call:
    inputs = {each.name: each for each in model.inputs}
    for output, input in carried.items():
        if output not in model.output_names or input not in inputs:
            raise ValueError(
                f"--carry must name one of the outputs {model.output_names} and one of the inputs "
                f"{list(inputs)}, got {output!r} and {input!r}"
            )
    return {
        name: torch.zeros(
            sizes_of(inputs[name], open_size), dtype=inputs[name].dtype, device=device
        )
        for name in carried.values()
    }


def train(model: Any, calls: list[Call], carried: dict[str, str], start: Call, args: Any) -> None:
    optimizer = torch.optim.Adam(model.parameters(), args.rate)
    windows = [calls[first : first + args.window] for first in range(0, len(calls), args.window)]
    for epoch in range(args.epochs):
        total, state = 0.0, start
        for step, window in enumerate(windows, 1):
            state = {name: value.detach() for name, value in state.items()}
            loss = mean_loss(model, window, carried, state)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            show_progress(f"epoch {epoch + 1}/{args.epochs}", step, len(windows), total / step)


@torch.no_grad()
def runtime_difference(path: Path, model: Any, call: Call) -> float:
    import onnxruntime

    feeds = {each.name: call[each.name].cpu().numpy() for each in model.inputs}
    theirs = onnxruntime.InferenceSession(path).run(None, feeds)
    (ours,) = run(model, [call], {}, {})
    pairs = zip(theirs, ours.values(), strict=True)
    return max((torch.tensor(a).double() - b.cpu().double()).abs().max().item() for a, b in pairs)


def finetune(args: Any) -> None:
    torch.manual_seed(args.seed)
    model, carried = torch_ext.interop.load_onnx(args.model).to(args.device), dict(args.carry)
    count = sum(parameter.numel() for parameter in model.parameters())
    print(f"{count:,} weights, {len(model.layers)} recurrent layer(s)")
    start = first_state(model, carried, 1 if args.data else MADE_UP_SIZE, args.device)
    if args.data:
        calls = read_calls(args.data, model, start, args.device)
    else:
        calls = made_up_calls(model, carried, start, args.device)
    split = len(calls) - max(len(calls) // 5, 1)
    before = held_out_loss(model, calls, split, carried, start)
    train(model, calls[:split], carried, start, args)
    after = held_out_loss(model, calls, split, carried, start)
    print(f"held-out loss: {before:.4g} before, {after:.4g} after")
    torch_ext.interop.update_onnx(args.model, model, args.output)
    print(f"wrote {args.output}")
    if find_spec("onnxruntime"):
        difference = runtime_difference(args.output, model, calls[-1] | start)
        print(f"largest difference of that file in ONNX Runtime: {difference:.1e}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("output", type=Path, metavar="OUTPUT")
    parser.add_argument("--data", type=Path, metavar="DATA")
    parser.add_argument(
        "--carry",
        nargs=2,
        action="append",
        default=[],
        metavar=("FROM", "TO"),
        help="an output that the next call takes as an input; its open sizes start as 1",
    )
    parser.add_argument("--window", type=int, default=8, help="calls for each step of training")
    parser.add_argument("--rate", type=float, default=1e-4, help="Adam's learning rate")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    add_device_flag(parser)
    args = parser.parse_args(argv)
    escape_unprintable()
    for flag in ("window", "rate", "epochs"):
        if not getattr(args, flag) > 0:
            parser.error(f"--{flag} must be above 0, got {getattr(args, flag)}")
    if args.output.is_dir() or not args.output.parent.is_dir():
        parser.error(f"OUTPUT must name a file in an existing folder, got {args.output}")
    try:
        finetune(args)
    except (ImportError, OSError, RuntimeError, TypeError, ValueError, zipfile.BadZipFile) as error:
        sys.exit(f"{parser.prog}: error: {error}")


if __name__ == "__main__":
    main()
