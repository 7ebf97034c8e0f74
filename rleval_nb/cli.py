"""The rleval command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rleval_nb import demo
from rleval_nb.errors import EvaluationError, StoreError
from rleval_nb.runs import load_run, report
from rleval_nb.view.summary import details
from rleval_nb.view.words import interval_text, number

_COLUMNS = "folder,name,evaluations,step,final,95% interval,best,at step,confirmed,failures"


def _printable(text: str) -> str:
    """A stored name must not be able to send escape sequences to the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _show(arguments: argparse.Namespace) -> int:
    table, below = [_COLUMNS.split(",")], list[str]()
    for folder in arguments.runs:
        history = load_run(folder)._history
        final, best = history.curve.final, history.best
        confirmed = history.confirmations.get(best.id) if best else None
        row = [_printable(str(folder)), _printable(history.name), str(len(history.evaluations))]
        row += [f"{final.step:,}", number(final.mean), interval_text(final.interval)] if final else "---"
        row += [number(best.mean), f"{best.step:,}"] if best else "--"
        table.append([*row, number(confirmed.mean) if confirmed else "-", str(len(history.failures))])
        if lines := details(history):
            below += ["", f"{folder}:", *(f"  {line}" for line in lines)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print(*((cell.ljust if i < 2 else cell.rjust)(widths[i]) for i, cell in enumerate(row)), sep="  ")
    for line in below:
        print(_printable(line))
    return 0


def _report(arguments: argparse.Namespace) -> int:
    print(f"Wrote {report([load_run(folder) for folder in arguments.runs], arguments.output)}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rleval", description="Read stored evaluation runs, or try the demo.")
    parser.add_argument("--version", action="version", version=metadata.version("rleval-nb"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    show = commands.add_parser("show", help="print a summary table of stored runs")
    show.set_defaults(command=_show)
    write = commands.add_parser("report", help="write one HTML report for stored runs")
    write.set_defaults(command=_report)
    write.add_argument("-o", "--output", type=Path, default="report.html", metavar="FILE", help="default: report.html")
    for command in (show, write):
        command.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a folder that was given as run_dir")

    trial = commands.add_parser("demo", help="open a copy of the quickstart notebook in JupyterLab")
    trial.set_defaults(command=lambda given: (demo.train if given.headless else demo.open_in_lab)(given.out))
    trial.add_argument("--headless", action="store_true", help="train without a browser and write DIR/report.html")
    trial.add_argument("--out", type=Path, default=Path("rleval-demo"), metavar="DIR", help="default: rleval-demo")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0 on success, 1 if a run or a file is at fault, and 130 on an interrupt. Bad usage exits with 2."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except (OSError, StoreError, EvaluationError) as error:
        print(f"rleval: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
