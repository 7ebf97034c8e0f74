"""The rleval command."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from rleval_nb import demo
from rleval_nb.errors import EvaluationError, StoreError, UnknownTag
from rleval_nb.run.sb3_reader import file_of
from rleval_nb.runs import load_run, report
from rleval_nb.studies import Study
from rleval_nb.study.scores import SHORT
from rleval_nb.view.study import formats, page
from rleval_nb.view.summary import details
from rleval_nb.view.words import aligned, interval_text, number, one_line

_COLUMNS = "folder,name,evaluations,step,final,95% interval,best,at step,confirmed,failures"
_STUDY_OPTIONS = ("by", "step", "short")


def _study(arguments: argparse.Namespace) -> Study:
    return Study(
        arguments.runs, **{name: given for name in _STUDY_OPTIONS if (given := vars(arguments)[name]) is not None}
    )


def _names_runs(arguments: argparse.Namespace) -> bool:
    """Whether it has nothing but single runs, and no option of a study."""
    has_options = any(vars(arguments).get(name) is not None for name in (*_STUDY_OPTIONS, "table"))
    return not has_options and all(path.is_file() or file_of(path) for path in arguments.runs)


def _show_runs(folders: Sequence[Path]) -> None:
    table, below = [_COLUMNS.split(",")], list[str]()
    for folder in folders:
        history = load_run(folder)._history
        final, best = history.curve.final, history.best
        confirmed = history.confirmations.get(best.id) if best else None
        row = [str(folder), history.name, str(len(history.evaluations))]
        row += [f"{final.step:,}", number(final.mean), interval_text(final.interval)] if final else "---"
        row += [number(best.mean), f"{best.step:,}"] if best else "--"
        table.append([*row, number(confirmed.mean) if confirmed else "-", str(len(history.failures))])
        if lines := details(history):
            below += ["", f"{folder}:", *(f"  {line}" for line in lines)]
    print(*map("  ".join, aligned(table, left=2)), *map(one_line, below), sep="\n")


def _show(arguments: argparse.Namespace) -> int:
    if _names_runs(arguments):
        _show_runs(arguments.runs)
    elif arguments.table:
        print(_study(arguments).table(arguments.table), end="")
    else:
        analysis = (study := _study(arguments))._now()
        print(*page.as_lines(analysis, study._follower.title, most=None), "", *page.run_lines(analysis), sep="\n")
    return 0


def _report(arguments: argparse.Namespace) -> int:
    if _names_runs(arguments) and len(arguments.runs) == 1:
        path = report([load_run(arguments.runs[0])], arguments.output)
    else:
        (study := _study(arguments))._told()
        path = study.to_html(arguments.output)
    print(f"Wrote {path}")
    return 0


def _step(text: str) -> int | str:
    try:
        if text == "final" or (0 <= (step := float(text)) < 2**63 and step.is_integer()):
            return text if text == "final" else int(text) if text.isdecimal() else int(step)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number, such as 100000 or 1e5, nor 'final'")


def _print_warning(message: Warning | str, *_: object) -> None:
    print(f"rleval: warning: {one_line(str(message))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rleval", description="Read stored evaluation runs, or try the demo.")
    parser.add_argument("--version", action="version", version=metadata.version("rleval-nb"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    show = commands.add_parser("show", help="print a summary of stored runs, or compare a folder of them")
    show.set_defaults(command=_show)
    write = commands.add_parser("report", help="write one HTML report for stored runs")
    write.set_defaults(command=_report)
    write.add_argument(
        "-o",
        "--output",
        type=Path,
        default="report.html",
        metavar="FILE",
        help="the file to write. Default: report.html",
    )
    for command in (show, write):
        command.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run's folder, or a folder of runs")
        command.add_argument("--by", metavar="TAG", help="the tag that groups the runs. Default: their names")
        command.add_argument(
            "--step", type=_step, help="the step to compare at, or 'final'. Default: the furthest that all groups reach"
        )
        command.add_argument(
            "--short", choices=SHORT, help="what to do with runs that end before the step. Default: refuse"
        )
    show.add_argument("--table", choices=formats.FORMATS, help="print only the table of groups by tasks")

    trial = commands.add_parser("demo", help="open a copy of the quickstart notebook in JupyterLab")
    trial.set_defaults(command=lambda given: (demo.train if given.headless else demo.open_in_lab)(given.out))
    trial.add_argument("--headless", action="store_true", help="train without a browser and write DIR/report.html")
    trial.add_argument(
        "--out",
        type=Path,
        default=Path("rleval-demo"),
        metavar="DIR",
        help="the folder to work in. Default: rleval-demo",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Reads stored runs from a terminal, and opens the demo.

    Given the folders of single runs, ``rleval show`` prints a row for each, and below that their tasks, metrics,
    training return and reason for stopping. Given folders of runs, or any option of a study, it prints their study.
    ``rleval report`` writes a run's own report for one run, and the report of a study otherwise.

    The exit code is 0 on success, 1 if a run or a file is at fault, 2 for bad usage, and 130 after an interrupt.
    """
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, a pipe or a file has an encoding that lacks most signs
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning  # type: ignore[assignment]
            return int(arguments.command(arguments))
    except (OSError, StoreError, EvaluationError, UnknownTag) as error:
        print(f"rleval: {one_line(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
