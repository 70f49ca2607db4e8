"""Times torch_ext beside its peers on the CPU. Nothing else should be running."""

import argparse

import torch

from benchmarks import machine, memory, report, runtimes
from benchmarks.suites import SUITES
from benchmarks.timing import Clock, Timing, add_run_options
from benchmarks.workloads import NEIGHBOURS, SMALL_BATCHES, WORKLOADS, Shape, parse_shape


def named_shape(text: str) -> tuple[str, Shape]:
    return text, WORKLOADS.get(text) or parse_shape(text)


def by_size(shapes: list[Shape]) -> dict[str, Shape]:
    return {",".join(map(str, shape)): shape for shape in shapes}


def sweep() -> list[Shape]:
    shapes = [Shape(50, 16, 64, hidden) for hidden in (17, 48, 65, 100, 129, 200, 250, 300, 400)]
    return shapes + [Shape(50, batch, 96, 192) for batch in (1, 2, 3, 5, 7, 9, 13, 17, 33, 100)]


def throughput(flops: float, timing: Timing, limit: float) -> dict[str, float]:
    rate, best = flops / timing.seconds / 1e9, flops / min(timing.rounds) / 1e9
    return {"GFLOP/s": rate, "of the limit": rate / limit, "at best": best / limit}


def main() -> None:
    choices = [*SUITES, "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=choices, default=choices)
    parser.add_argument("--shapes", nargs="+", type=named_shape, help="workloads, or T,B,I,H[,D]")
    parser.add_argument("--sweep", action="store_true", help="awkward H and B, as the shapes")
    parser.add_argument("--neighbours", action="store_true", help="add nearby and small batches")
    add_run_options(parser, "cpu", rounds=11, turn=0.06)
    arguments = parser.parse_args()
    shapes = by_size(sweep()) if arguments.sweep else dict(arguments.shapes or WORKLOADS)
    shapes |= by_size(NEIGHBOURS + SMALL_BATCHES) if arguments.neighbours else {}
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    limit = machine.fma_limit()
    about = {**machine.describe(), **runtimes.VERSIONS, "FMA limit, GFLOP/s": limit}
    print(about)

    results, clock = [], Clock(arguments.rounds, arguments.turn, arguments.turn)
    for name, suite in SUITES.items():
        for race in suite(shapes) if name in arguments.suites else ():
            with torch.inference_mode(not race.trains):
                errors = race.check()
                timings = clock.race(race.jobs)
            for group, names in race.groups().items():
                own = {job: timings[job] for job in names}
                extra = throughput(race.flops, own[names[0]], limit) if race.flops else {}
                results.append(report.result(group, race.workload, own, errors, **extra))
    peaks = {}
    if "memory" in arguments.suites:
        longer = {f"{name} x10": s._replace(steps=10 * s.steps) for name, s in shapes.items()}
        peaks = memory.training_peaks(shapes | dict(list(longer.items())[2:4]))
    report.save(arguments.output, about, results, peak_megabytes=peaks)
    report.draw(arguments.output.with_suffix(".png"), about, results)


if __name__ == "__main__":
    main()
