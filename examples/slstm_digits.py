"""Trains the gallery's sLSTM to recognise spoken words, then times it beside its Python loop.

FOLDER is laid out as {train,test}/<label>/*.wav. Reading audio needs the extra `audio`.
"""

import argparse
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from gallery import SLSTM, python_loop
from keyword_spotter import BANDS, BATCH, Normalising, Recording, accuracy, read_folder, train
from progress import escape_unprintable
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import torch_ext

SIZE, TIMED_BATCHES = 96, 8


class Classifier(Normalising):
    """Scores a recording by the mean of the cell's outputs."""

    def __init__(self, training_frames: Tensor, classes: int) -> None:
        super().__init__(training_frames)
        self.layer = torch_ext.nn.Recurrent(SLSTM(BANDS, SIZE))
        self.scores = torch.nn.Linear(SIZE, classes)

    def forward(self, recordings: list[Tensor], fused: bool = True) -> Tensor:
        lengths = torch.tensor([len(features) for features in recordings])
        frames = self.normalise(pad_sequence(recordings))
        state = self.layer.cell.first_state(len(recordings))
        if fused:
            outputs, _ = self.layer(frames, state, lengths=lengths)
        else:
            outputs, _ = python_loop(self.layer.cell, frames, state)
            outputs = outputs * (torch.arange(len(frames))[:, None] < lengths)[..., None]
        return self.scores(outputs.sum(0) / lengths[:, None])


def compare(model: Classifier, recordings: list[Recording]) -> None:
    """The two take turns at the same batches, forward and backward."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    gap = 0.0
    for indices in torch.randperm(len(recordings)).split(BATCH)[:TIMED_BATCHES]:
        batch = [recordings[index] for index in indices.tolist()]
        labels, gradients = torch.tensor([each.label for each in batch]), []
        for fused, times in seconds.items():
            start = time.perf_counter()
            scores = model([each.features for each in batch], fused)
            loss = torch.nn.functional.cross_entropy(scores, labels)
            parts = torch.autograd.grad(loss, list(model.parameters()))
            times.append(time.perf_counter() - start)
            gradients.append(torch.cat([part.flatten() for part in parts]))
        gap = max(gap, float(torch.dist(*gradients) / gradients[1].norm()))
    fast, slow = (1e3 * statistics.median(times) for times in seconds.values())
    print(f"a batch takes {fast:.1f} ms fused and {slow:.1f} ms in the loop: {slow / fast:.1f}x")
    print(f"largest relative difference of the gradients: {gap:.1e}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    escape_unprintable()
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    try:
        labels, training, test = read_folder(args.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    print(f"{len(labels)} labels, {len(training)} training and {len(test)} test recordings")

    torch.manual_seed(args.seed)
    model = Classifier(torch.cat([recording.features for recording in training]), len(labels))
    train(model, training, args.epochs)
    print(f"test accuracy: {accuracy(model, test):.1%}")
    compare(model, training)


if __name__ == "__main__":
    main()
