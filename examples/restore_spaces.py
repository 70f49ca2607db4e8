"""Trains a bidirectional GRU to put spaces back into sentences, and times it beside torch.nn."""

import argparse
import copy
import random
import re
import statistics
import time
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from devices import add_device_flag
from progress import escape_unprintable, show_progress
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

import torch_ext

EMBEDDING, HIDDEN, BATCH = 32, 96, 32
MIN_WORDS, MAX_CHARACTERS, MIN_SENTENCES = 3, 200, 20
TIMED_STEPS, TIMED_PASSES = 20, 5
# How far a frozen copy's scores may be from the model's, as a share of their norm.
FROZEN_DTYPES = {"float32": 1e-5, "bfloat16": 0.01, "int8": 0.03}
CELL_OPTIONS = ("recurrent_dropout", "zoneout", "layer_norm", "layer_norm_eps")


class Batch(NamedTuple):
    characters: PackedSequence
    ends_word: Tensor  # one for each row of characters.data


class Tagger(torch.nn.Module):
    """Plain PyTorch, until `torch_ext.convert` swaps its GRU."""

    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(alphabet_size + 1, EMBEDDING, padding_idx=0)
        self.gru = torch.nn.GRU(EMBEDDING, HIDDEN, bidirectional=True)
        self.classifier = torch.nn.Linear(2 * HIDDEN, 1)

    def forward(self, characters: PackedSequence) -> Tensor:
        """For each character, the logit of a space after it."""
        hidden, _ = self.gru(characters._replace(data=self.embedding(characters.data)))
        return self.classifier(hidden.data).squeeze(1)


def read_text(path: Path, encoding: str) -> str:
    advice = "Save it as UTF-8, or give its --encoding, such as cp1252 (ANSI) or utf-16 (Unicode)"
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise ValueError(f"{path} is not {encoding} text ({error}). {advice}") from error
    if "\0" in text:
        raise ValueError(f"{path} has NUL bytes, as UTF-16 and binary files do. {advice}")
    return text


def split_sentences(text: str) -> list[str]:
    """Distinct sentences, so that none is both learned and held out. Long ones are cut short."""
    pieces = (" ".join(piece.split()) for piece in re.split(r"(?<=[.!?])\s+|\n\s*\n", text))
    sentences = (piece[:MAX_CHARACTERS].rstrip() for piece in pieces)
    return sorted({sentence for sentence in sentences if len(sentence.split()) >= MIN_WORDS})


def encode(sentence: str, alphabet: dict[str, int]) -> Tensor:
    """[characters, 2]: each one's code, which is 0 if unknown, and whether a space followed it."""
    pairs = zip(sentence, sentence[1:] + ".", strict=True)
    return torch.tensor(
        [(alphabet.get(own, 0), after == " ") for own, after in pairs if own != " "]
    )


def make_batches(sentences: list[Tensor], device: torch.device | str) -> list[Batch]:
    batches = []
    for first in range(0, len(sentences), BATCH):
        packed = pack_sequence(sentences[first : first + BATCH], enforce_sorted=False).to(device)
        batches.append(Batch(packed._replace(data=packed.data[:, 0]), packed.data[:, 1].float()))
    return batches


def make_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), fused=True)


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> float:
    logits = model(batch.characters)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, batch.ends_word)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()  # which waits for a GPU, so that a timing covers the whole step


def train(model: torch.nn.Module, batches: list[Batch], epochs: int) -> None:
    optimizer, steps = make_optimizer(model), len(batches)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=epochs * steps)
    for epoch in range(epochs):
        total = 0.0
        for step, index in enumerate(torch.randperm(steps).tolist(), 1):
            total += train_step(model, optimizer, batches[index])
            schedule.step()
            show_progress(f"epoch {epoch + 1}/{epochs}", step, steps, total / step)


@torch.no_grad()
def all_scores(model: torch.nn.Module, batches: list[Batch]) -> Tensor:
    return torch.cat([model(batch.characters) for batch in batches])


def f1_score(model: torch.nn.Module, batches: list[Batch]) -> float:
    predicted = all_scores(model, batches) > 0
    actual = torch.cat([batch.ends_word > 0 for batch in batches])
    return float(2 * (predicted & actual).sum() / (predicted.sum() + actual.sum()))


@torch.no_grad()
def show_restored(
    model: torch.nn.Module, sentences: list[str], alphabet: dict[str, int], device: torch.device
) -> None:
    encoded = [encode(sentence, alphabet) for sentence in sentences]
    characters = make_batches(encoded, device)[0].characters
    spaces = unpack_sequence(characters._replace(data=model(characters) > 0).cpu())
    for sentence, own_spaces in zip(sentences, spaces, strict=True):
        squeezed = sentence.replace(" ", "")
        pairs = zip(squeezed, own_spaces.tolist(), strict=True)
        print(f"  {squeezed}\n  {''.join(own + ' ' * space for own, space in pairs)}\n")


def seconds_per_step(models: list[torch.nn.Module], batches: list[Batch]) -> list[float]:
    """Medians. The models take turns on each batch, so that a busy machine slows them alike."""
    optimizers = [make_optimizer(model) for model in models]
    timings: list[list[float]] = [[] for _ in models]
    for step in range(TIMED_STEPS):
        for model, optimizer, own in zip(models, optimizers, timings, strict=True):
            start = time.perf_counter()
            train_step(model, optimizer, batches[step % len(batches)])
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in timings]


@torch.no_grad()
def seconds_per_pass(models: list[torch.nn.Module], batches: list[Batch]) -> list[float]:
    """Of inference over all the batches: the fastest of a few passes, taken in turns."""

    def seconds(model: torch.nn.Module) -> float:
        start = time.perf_counter()
        for batch in batches:
            model(batch.characters)
        return time.perf_counter() - start

    passes = [[seconds(model) for model in models] for _ in range(TIMED_PASSES)]
    return [min(own) for own in zip(*passes, strict=True)]


def show_frozen(model: torch.nn.Module, plain: torch.nn.Module, sentences: list[Tensor]) -> None:
    """Frozen layers run on the CPU, wherever the model was trained."""
    batches = make_batches(sentences, "cpu")
    frozen = {name: torch_ext.freeze(model, getattr(torch, name)) for name in FROZEN_DTYPES}
    theirs, *times = seconds_per_pass([copy.deepcopy(plain).cpu(), *frozen.values()], batches)
    scores = all_scores(copy.deepcopy(model).cpu(), batches)
    for (name, each), ours in zip(frozen.items(), times, strict=True):
        error = float((all_scores(each, batches) - scores).norm() / scores.norm())
        print(
            f"frozen in {name}: F1 {f1_score(each, batches):.4f}, {1e3 * ours:.1f} ms for the "
            f"held-out sentences on the CPU ({theirs / ours:.1f}x torch.nn), "
            f"scores off by {error:.1e}"
        )
        if not error <= FROZEN_DTYPES[name]:
            raise SystemExit(f"the copy frozen in {name} does not match the model")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="plain text; Python's own help pages by default"
    )
    parser.add_argument("--encoding", default="utf-8-sig", help="of --text; UTF-8 by default")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    add_device_flag(parser)
    cell = parser.add_argument_group("options of the cell, which torch.nn.GRU lacks")
    cell.add_argument("--recurrent-dropout", type=float, metavar="P")
    cell.add_argument("--zoneout", type=float, metavar="P")
    cell.add_argument("--layer-norm", nargs="?", const="ba", choices=["ba"])
    cell.add_argument("--layer-norm-eps", type=float, metavar="EPS")
    args = parser.parse_args(argv)
    escape_unprintable()
    options = {name: vars(args)[name] for name in CELL_OPTIONS if vars(args)[name] is not None}
    if args.epochs < 1:
        parser.error(f"--epochs must be at least 1, got {args.epochs}")
    try:
        text = read_text(args.text, args.encoding) if args.text else "\n\n".join(topics.values())
    except (OSError, LookupError, ValueError) as error:
        parser.error(f"--text cannot be read: {error}")
    sentences = split_sentences(unicodedata.normalize("NFC", text))
    if len(sentences) < MIN_SENTENCES:
        parser.error(
            f"--text must hold at least {MIN_SENTENCES} different sentences of {MIN_WORDS} words "
            f"or more, got {len(sentences)}"
        )

    random.Random(args.seed).shuffle(sentences)
    held_out, training = sentences[: len(sentences) // 10], sentences[len(sentences) // 10 :]
    alphabet = {own: code for code, own in enumerate(sorted(set("".join(training))), 1)}
    batches = make_batches([encode(sentence, alphabet) for sentence in training], args.device)
    print(f"{len(training)} training and {len(held_out)} held-out sentences")

    torch.manual_seed(args.seed)
    plain = Tagger(len(alphabet))
    model = torch_ext.convert(copy.deepcopy(plain))
    if options:
        try:
            model.gru = torch_ext.nn.GRU(EMBEDDING, HIDDEN, bidirectional=True, **options)
        except ValueError as error:
            parser.error(str(error))
    train(model.to(args.device), batches, args.epochs)
    model.eval()

    print("\nheld-out sentences, without their spaces and restored:")
    examples = sorted(held_out, key=lambda each: abs(len(each) - 80))[:4]
    show_restored(model, examples, alphabet, args.device)
    tests = [encode(sentence, alphabet) for sentence in held_out]
    print(f"held-out F1: {f1_score(model, make_batches(tests, args.device)):.4f}")

    plain.load_state_dict(model.state_dict(), strict=not options)
    show_frozen(model, plain, tests)
    ours, theirs = seconds_per_step([model.train(), plain.to(args.device)], batches)
    where = f"{torch.get_num_threads()} thread(s)" if args.device.type == "cpu" else args.device
    print(
        f"training step: {1e3 * ours:.1f} ms with torch_ext, {1e3 * theirs:.1f} ms with torch.nn "
        f"({theirs / ours:.1f}x), on {where}"
    )


if __name__ == "__main__":
    main()
