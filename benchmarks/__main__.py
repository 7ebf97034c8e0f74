"""python -m benchmarks [part or row ...]. --help lists them. Run it on an otherwise idle machine."""

import argparse
import logging
import warnings

import torch

from benchmarks import checks, cliffs, coverage, long_run, overhead, size, speed, stopping, sweep, ticks

PARTS = {
    "speed": speed.ROWS,
    "cliffs": cliffs.ROWS,
    "checks": {"checks": checks.figures},
    "overhead": overhead.ROWS,
    "long_run": {"long_run": long_run.figures},
    "curves": ticks.ROWS,
    "stopping": {"stopping": stopping.figures},
    "size": size.ROWS,
    "studies": {"coverage": coverage.coverage, "verdicts": coverage.verdict_rates, "sweep": sweep.figures},
}
ROWS = {name: row for rows in PARTS.values() for name, row in rows.items()}


def _quieten() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("torchrl").setLevel(logging.ERROR)


def main(arguments: list[str] | None = None) -> None:
    listing = "\n".join(f"{part}: {', '.join(rows)}" for part, rows in PARTS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="parts or rows, as listed below. The default is all")
    names = [name.lower() for name in parser.parse_args(arguments).names] or PARTS
    if unknown := [name for name in names if name not in PARTS | ROWS]:
        parser.error(f"there is no row '{unknown[0]}'. The parts and their rows are\n{listing}")
    _quieten()
    print("| Figure | Measured | Target | |\n| --- | --- | --- | --- |")
    for row in (row for name in names for row in PARTS.get(name, [name])):
        torch.manual_seed(0)
        for figure in ROWS[row]():
            assert torch.get_num_threads() == 1, f"something changed torch's thread count before '{figure.name}'"
            print(figure, flush=True)


if __name__ == "__main__":
    main()
