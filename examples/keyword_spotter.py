"""Trains stacked SVDFs to recognise spoken words, then streams a recording through them.

FOLDER is laid out as {train,test}/<label>/*.wav. Reading audio needs the extra `audio`.
"""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from progress import show_progress
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_ext

try:
    import soundfile
except ImportError:
    sys.exit("reading audio needs soundfile: run `pip install '.[audio]'` in the source folder")

WINDOW_SECONDS, HOP_SECONDS = 0.025, 0.010
BANDS, TOP_HERTZ = 40, 4000
UNITS, MEMORY, LAYERS = 96, 16, 3
BATCH = 32


class Recording(NamedTuple):
    path: Path
    features: Tensor  # [T, BANDS]
    label: int


class Spotter(torch.nn.Module):
    """Scores each frame. A recording's scores are the mean over its frames."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, training_frames: Tensor, classes: int) -> None:
        super().__init__()
        self.register_buffer("mean", training_frames.mean(0))
        self.register_buffer("deviation", training_frames.std(0, correction=0).clamp(min=1e-3))
        widths = [BANDS] + [UNITS] * (LAYERS - 1)
        self.svdfs = torch.nn.ModuleList(torch_ext.nn.SVDF(n, UNITS, MEMORY) for n in widths)
        self.classifier = torch.nn.Linear(UNITS, classes)

    def deployable(self) -> list[torch.nn.Module]:
        """The layers that take a frame of features to its scores, with `normalise` as the first."""
        scale = torch.nn.Linear(BANDS, BANDS)
        scale.load_state_dict(
            {"weight": torch.diag(1 / self.deviation), "bias": -self.mean / self.deviation}
        )
        return [scale, *self.svdfs, self.classifier]

    def normalise(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def forward(self, recordings: list[Tensor]) -> Tensor:
        lengths = torch.tensor([len(features) for features in recordings])
        x = self.normalise(pad_sequence(recordings))
        for layer in self.svdfs:
            x, _ = layer(x, lengths=lengths)
        # Padded steps are zero, and the classifier is linear, so the mean can come first.
        return self.classifier(x.sum(0) / lengths[:, None])

    def stream(self, features: Tensor) -> Iterator[Tensor]:
        """Each frame's scores, from that frame and the layers' states alone."""
        states = [None] * LAYERS
        for frame in features:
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
    channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
    if rate < 2 * TOP_HERTZ:
        raise ValueError(f"{path} must be sampled at {2 * TOP_HERTZ} Hz or more, got {rate} Hz")
    samples = torch.from_numpy(channels).mean(1)
    if len(samples) == 0:
        raise ValueError(f"{path} must hold samples, got none")
    if not samples.isfinite().all():
        raise ValueError(f"{path} must hold finite samples, got NaN or infinity")
    return log_mel(samples, rate)


def read_folder(folder: Path) -> tuple[list[str], list[Recording], list[Recording]]:
    """The labels, the training set and the test set."""
    splits = {name: sorted(folder.glob(f"{name}/*/*.[wW][aA][vV]")) for name in ("train", "test")}
    for name, paths in splits.items():
        if not paths:
            raise ValueError(f"{folder} must hold {name}/<label>/*.wav, got no such file")
    labels = sorted({path.parent.name for path in splits["train"]})
    if unknown := sorted({path.parent.name for path in splits["test"]} - set(labels)):
        raise ValueError(f"every test label needs training recordings, got none for {unknown}")
    training, test = (
        [Recording(path, read_features(path), labels.index(path.parent.name)) for path in paths]
        for paths in splits.values()
    )
    return labels, training, test


def augment(features: Tensor) -> Tensor:
    """The same word at another speed and loudness."""
    stride = math.exp(0.15 * torch.randn(()).item())
    return features[torch.arange(0, len(features) - 0.5, stride).long()] + torch.randn(())


def train(model: Spotter, recordings: list[Recording], epochs: int) -> None:
    steps = math.ceil(len(recordings) / BATCH)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * steps)
    for epoch in range(epochs):
        total = 0.0
        for step, indices in enumerate(torch.randperm(len(recordings)).split(BATCH), 1):
            batch = [recordings[index] for index in indices.tolist()]
            scores = model([augment(recording.features) for recording in batch])
            labels = torch.tensor([recording.label for recording in batch])
            loss = torch.nn.functional.cross_entropy(scores, labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
            show_progress(f"epoch {epoch + 1}/{epochs}", step, steps, total / step)


@torch.no_grad()
def accuracy(model: Spotter, recordings: list[Recording]) -> float:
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


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--tflite", type=Path, metavar="FILE", help="write the stack for LiteRT (extra `litert`)"
    )
    args = parser.parse_args(argv)
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    if args.tflite and (args.tflite.is_dir() or not args.tflite.parent.is_dir()):
        parser.error(f"--tflite must name a file in an existing folder, got {args.tflite}")
    if args.tflite and not find_spec("ai_edge_litert"):
        parser.error("--tflite needs LiteRT: run `pip install '.[litert]'` in the source folder")
    try:
        labels, training, test = read_folder(args.folder)
    except (ValueError, soundfile.SoundFileError) as error:
        parser.error(str(error))
    print(f"{len(labels)} labels, {len(training)} training and {len(test)} test recordings")

    torch.manual_seed(args.seed)
    model = Spotter(torch.cat([recording.features for recording in training]), len(labels))
    train(model, training, args.epochs)
    print(f"test accuracy: {accuracy(model, test):.1%}")
    show_streaming(model, test[0], labels)
    if args.tflite:
        torch_ext.interop.to_tflite(model.deployable(), args.tflite)
        print(f"wrote {args.tflite}: a frame of {BANDS} log-mel bands in, its scores out")


if __name__ == "__main__":
    main()
