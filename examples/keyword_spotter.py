"""Trains stacked SVDFs to recognise spoken words, then streams a recording through them.

FOLDER is laid out as {train,test}/<label>/*.wav. Reading audio needs the extra `audio`.
"""

import argparse
import math
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from devices import add_device_flag
from progress import escape_unprintable, show_progress
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from wav import read_samples

import torch_ext

WINDOW_SECONDS, HOP_SECONDS = 0.025, 0.010
BANDS, TOP_HERTZ = 40, 4000
UNITS, MEMORY, LAYERS = 96, 16, 3
BATCH = 32
CALIBRATION_RECORDINGS = 300


class Recording(NamedTuple):
    path: Path
    features: Tensor  # [T, BANDS]
    label: int


class Normalising(torch.nn.Module):
    """A model that scales its features by the training frames' statistics."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, training_frames: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", training_frames.mean(0))
        self.register_buffer("deviation", training_frames.std(0, correction=0).clamp(min=1e-3))

    def normalise(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation


class Spotter(Normalising):
    """Scores each frame. A recording's scores are the mean over its frames."""

    def __init__(self, training_frames: Tensor, classes: int) -> None:
        super().__init__(training_frames)
        widths = [BANDS] + [UNITS] * (LAYERS - 1)
        self.svdfs = torch.nn.ModuleList(torch_ext.nn.SVDF(n, UNITS, MEMORY) for n in widths)
        self.classifier = torch.nn.Linear(UNITS, classes)

    def deployable(self) -> list[torch.nn.Module]:
        """The layers that take a frame of features to its scores, with `normalise` as the first."""
        scale = torch.nn.BatchNorm1d(BANDS, eps=1e-12, affine=False).eval()
        scale.running_mean, scale.running_var = self.mean, self.deviation.square()
        return [scale, *self.svdfs, self.classifier]

    def forward(self, recordings: list[Tensor]) -> Tensor:
        lengths = torch.tensor([len(features) for features in recordings], device=self.mean.device)
        x = self.normalise(pad_sequence(recordings).to(self.mean.device))
        for layer in self.svdfs:
            x, _ = layer(x, lengths=lengths)
        # Padded steps are zero, and the classifier is linear, so the mean can come first.
        return self.classifier(x.sum(0) / lengths[:, None])

    def stream(self, features: Tensor) -> Iterator[Tensor]:
        """Each frame's scores, from that frame and the layers' states alone."""
        states = [None] * LAYERS
        for frame in features.to(self.mean.device):
            x = self.normalise(frame)[None]
            for index, layer in enumerate(self.svdfs):
                x, states[index] = layer.step(x, states[index])  # type: ignore[operator]
            yield self.classifier(x[0])


def mel(hertz: Tensor) -> Tensor:
    return torch.log1p(hertz / 700)


def log_mel(samples: Tensor, rate: int) -> Tensor:
    """Windows are set in seconds and bands in hertz, so every sample rate gives like features."""
    width = round(WINDOW_SECONDS * rate)
    samples = torch.nn.functional.pad(samples, (0, max(0, width - len(samples))))
    frames = samples.unfold(0, width, round(HOP_SECONDS * rate)) * torch.hann_window(width)
    power = torch.fft.rfft(frames, 2 * width, norm="forward").abs().square()
    spacing = mel(torch.tensor(TOP_HERTZ)) / (BANDS + 1)
    position = mel(torch.fft.rfftfreq(2 * width, 1 / rate)) / spacing
    triangles = (1 - (position[:, None] - torch.arange(1, BANDS + 1)).abs()).clamp(min=0)
    return (power @ triangles + 1e-12).log()


def read_features(path: Path) -> Tensor:
    channels, rate = read_samples(path)
    if rate < 2 * TOP_HERTZ:
        raise ValueError(f"{path} must be sampled at {2 * TOP_HERTZ} Hz or more, got {rate} Hz")
    samples = channels.mean(1)
    if not samples.isfinite().all():
        raise ValueError(f"{path} must hold finite samples, got NaN or infinity")
    return log_mel(samples, rate)


def reason_to_skip(path: Path, split: Path) -> str | None:
    if path.suffix.lower() != ".wav" or path.parent.parent != split:
        return "not <label>/*.wav"
    return "empty" if path.stat().st_size == 0 or not len(read_samples(path)[0]) else None


def find_recordings(folder: Path, name: str) -> list[Path]:
    """Hidden files, such as the ._*.wav that macOS leaves, are passed over without a word."""
    split, found, skipped = folder / name, [], {}
    for path in sorted([*split.glob("*"), *split.glob("*/*")]):
        hidden = any(part.startswith(".") for part in path.relative_to(split).parts)
        if hidden or (path.is_dir() and path.parent == split):
            continue
        if reason := reason_to_skip(path, split):
            skipped.setdefault(reason, []).append(path)
        else:
            found.append(path)
    for reason, paths in skipped.items():
        print(f"skipped as {reason}: {len(paths)} file(s), such as {paths[0]}", file=sys.stderr)
    if not found:
        raise ValueError(f"{folder} must hold {name}/<label>/*.wav, got no such recording")
    return found


def label_of(path: Path) -> str:
    return unicodedata.normalize("NFC", path.parent.name)


def read_folder(folder: Path) -> tuple[list[str], list[Recording], list[Recording]]:
    """The labels, the training set and the test set."""
    splits = [find_recordings(folder, name) for name in ("train", "test")]
    learned, tested = ({label_of(path) for path in paths} for paths in splits)
    if unknown := sorted(tested - learned):
        raise ValueError(f"every test label needs training recordings, got none for {unknown}")
    if untested := sorted(learned - tested):
        print(f"the accuracy leaves out {untested}, with no test recordings", file=sys.stderr)
    labels = sorted(learned)
    training, test = (
        [Recording(path, read_features(path), labels.index(label_of(path))) for path in paths]
        for paths in splits
    )
    return labels, training, test


def augment(features: Tensor) -> Tensor:
    """The same word at another speed and loudness."""
    stride = math.exp(0.15 * torch.randn(()).item())
    return features[torch.arange(0, len(features) - 0.5, stride).long()] + torch.randn(())


def train(model: torch.nn.Module, recordings: list[Recording], epochs: int) -> None:
    steps = math.ceil(len(recordings) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * steps)
    for epoch in range(epochs):
        total = 0.0
        for step, indices in enumerate(torch.randperm(len(recordings)).split(BATCH), 1):
            batch = [recordings[index] for index in indices.tolist()]
            scores = model([augment(recording.features) for recording in batch])
            labels = torch.tensor([recording.label for recording in batch], device=scores.device)
            loss = torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
            show_progress(f"epoch {epoch + 1}/{epochs}", step, steps, total / step)


@torch.no_grad()
def accuracy(model: torch.nn.Module, recordings: list[Recording]) -> float:
    right = sum(int(model([each.features]).argmax()) == each.label for each in recordings)
    return right / len(recordings)


@torch.no_grad()
def show_streaming(model: Spotter, recording: Recording, labels: list[str]) -> None:
    whole = model([recording.features])[0]
    streamed = torch.stack(list(model.stream(recording.features))).mean(0)
    print(f"\n{recording.path} ({labels[recording.label]!r}, {len(recording.features)} frames)")
    for name, scores in (("whole", whole), ("frame by frame", streamed)):
        numbers = " ".join(f"{score:6.2f}" for score in scores.tolist())
        print(f"  {name:>14}: {numbers} -> {labels[int(scores.argmax())]!r}")
    print(f"  largest difference: {(whole - streamed).abs().max():.1e}")


def micro_accuracy(path: Path, recordings: list[Recording]) -> float:
    """Streams each recording through the int8 file, as a microcontroller would."""
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(str(path))
    grid = interpreter.get_input_details(0)["quantization_parameters"]
    scale, zero = grid["scales"].item(), grid["zero_points"].item()
    right = 0
    for recording in recordings:
        interpreter.reset()
        total = torch.zeros(())  # The scores share one scale, so their codes rank them.
        for frame in (recording.features / scale + zero).round().clamp(-128, 127).to(torch.int8):
            interpreter.set_input(frame[None].numpy(), 0)
            interpreter.invoke()
            total = total + torch.from_numpy(interpreter.get_output(0))
        right += int(total.argmax()) == recording.label
    return right / len(recordings)


def ship(model: Spotter, path: Path, training: list[Recording], test: list[Recording]) -> None:
    chosen = torch.randperm(len(training))[:CALIBRATION_RECORDINGS].tolist()
    calibration = [training[index].features for index in chosen]
    torch_ext.interop.to_tflite(
        model.deployable(), path, quantize="int8", calibration=calibration, target="micro"
    )
    print(f"wrote {path}: {path.stat().st_size:,} bytes of int8, for TFLite Micro")
    if find_spec("tflite_micro"):
        print(f"test accuracy in TFLite Micro: {micro_accuracy(path, test):.1%}")
    else:
        print("to measure it there, run `pip install '.[micro]'` in the source folder")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    add_device_flag(parser)
    parser.add_argument(
        "--tflite", type=Path, metavar="FILE", help="write the stack for LiteRT (extra `litert`)"
    )
    parser.add_argument(
        "--int8", type=Path, metavar="FILE", help="write it in int8, for TFLite Micro (the same)"
    )
    args = parser.parse_args(argv)
    escape_unprintable()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    for flag, path in (("--tflite", args.tflite), ("--int8", args.int8)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            parser.error(f"{flag} must name a file in an existing folder, got {path}")
        if path and not find_spec("ai_edge_litert"):
            parser.error(f"{flag} needs LiteRT: run `pip install '.[litert]'` in the source folder")
    try:
        labels, training, test = read_folder(args.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(labels)} labels, {len(training)} training and {len(test)} test recordings")

    torch.manual_seed(args.seed)
    model = Spotter(torch.cat([recording.features for recording in training]), len(labels))
    train(model.to(args.device), training, args.epochs)
    print(f"test accuracy: {accuracy(model, test):.1%}")
    show_streaming(model, test[0], labels)
    if args.tflite:
        torch_ext.interop.to_tflite(model.deployable(), args.tflite)
        print(f"wrote {args.tflite}: a frame of {BANDS} log-mel bands in, its scores out")
    if args.int8:
        ship(model, args.int8, training, test)


if __name__ == "__main__":
    main()
