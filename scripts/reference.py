"""Writes docs/reference from the docstrings and the command's parser. Run it as: python -m scripts.reference"""

import argparse
import inspect
from collections.abc import Iterator
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Any

import griffe

from rleval_nb import EvaluationError, Evaluator, Result, Run, Snapshot, Study, Task, cli, compare, load_run, report
from rleval_nb.comparison import Comparison
from rleval_nb.result import ReplayResult

COMMAND = "python -m scripts.reference"
FOLDER = Path(__file__).parents[1] / "docs" / "reference"
PAGES: dict[str, tuple[str, list[Any]]] = {
    "evaluator.md": ("Evaluator and tasks", [Evaluator, Task, EvaluationError]),
    "results.md": ("Runs and results", [Run, Result, Snapshot, ReplayResult, load_run, report]),
    "comparisons.md": ("Studies and comparisons", [Study, compare, Comparison]),
}
BUILT_BY_USERS = (Evaluator, Task, Study)

_NOTICE = f"<!-- Generated from the source code. To change it, edit that and run: {COMMAND} -->"
_LABELS = {"parameters": "Arguments", "attributes": "Attributes", "raises": "Raises"}
_CODE_WIDTH = 88


def members(cls: type) -> dict[str, Any]:
    """A class's own public methods and properties."""
    found = {name: getattr(cls, name) for name in vars(cls) if not name.startswith("_")}
    return {name: each for name, each in found.items() if is_property(each) or inspect.isfunction(each)}


def is_property(member: object) -> bool:
    return isinstance(member, property | cached_property)


def parameters(item: Any) -> dict[str, inspect.Parameter]:
    """Those that a user passes."""
    if not (inspect.isfunction(item) or item in BUILT_BY_USERS):
        return {}
    return {name: each for name, each in inspect.signature(item).parameters.items() if name != "self"}


def sections(item: object) -> list[griffe.DocstringSection]:
    text = (inspect.getdoc(item) or "").replace("``", "`")
    return griffe.Docstring(text).parse("google", warnings=False, returns_multiple_items=False)


def _default(parameter: inspect.Parameter) -> str:
    """A plain value as code. A marker, such as that for a setting that a Task inherits, in its own words."""
    value = parameter.default
    if isinstance(value, Enum):
        return value.value if type(value).__name__.startswith("_") else f'`"{value.value}"`'
    return f"`{value!r}`".replace("'", '"')


def _code(parts: list[str]) -> str:
    """A block that is wrapped only between the parts."""
    lines = parts[:1]
    for part in parts[1:]:
        fits = len(lines[-1]) + len(part) < _CODE_WIDTH
        lines[-1:] = [f"{lines[-1]} {part}"] if fits else [lines[-1], f"    {part}"]
    return "\n".join(["```text", *lines, "```"])


def _signature(name: str, item: Any) -> str:
    parts = list[str]()
    for each in parameters(item).values():
        if each.kind is each.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if each.default is each.empty else _default(each)
        value = default.strip("`") if default.startswith("`") else "..."
        parts.append(f"{each.name}={value}" if default else each.name)
    return _code((f"{name}(" + ",\n".join(parts) + ")").splitlines())


def _entry(entry: Any, parameter: inspect.Parameter | None) -> str:
    has_default = parameter is not None and parameter.default is not parameter.empty
    default = f" (default: {_default(parameter)})" if parameter and has_default else ""
    return f"- **`{getattr(entry, 'name', entry.annotation)}`**{default}. {' '.join(entry.description.split())}"


def _described(name: str, item: Any, heading: str) -> Iterator[str]:
    yield f"{heading} {name}"
    if inspect.isfunction(item) or item in BUILT_BY_USERS:
        yield _signature(name.rpartition(".")[2], item)
    for section in sections(item):
        if (kind := section.kind.value) == "text":
            yield section.value
        elif kind == "returns":
            yield from (each.description for each in section.value)
        else:
            own = parameters(item) if kind == "parameters" else {}
            yield f"**{_LABELS[kind]}**"
            yield "\n".join(_entry(each, own.get(getattr(each, "name", ""))) for each in section.value)


def _python_page(title: str, items: list[Any]) -> Iterator[str]:
    yield f"# {title}"
    *links, last = (f"[`{item.__name__}`](#{item.__name__.lower()})" for item in items)
    yield f"This page describes {', '.join(links)} and {last}."
    for item in items:
        yield from _described(item.__name__, item, "##")
        for name, member in members(item).items() if inspect.isclass(item) else ():
            yield from _described(f"{item.__name__}.{name}", member, "###")


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _command_page() -> Iterator[str]:
    """From the parser's actions, because the layout of its help changes with Python's version."""
    yield "# The rleval command"
    yield sections(cli.main)[0].value
    (commands,) = (each for each in cli._parser()._actions if isinstance(each, argparse._SubParsersAction))
    for choice in commands._choices_actions:
        usage, rows = [f"rleval {choice.dest}"], ["| Argument | Help |", "| --- | --- |"]
        for action in commands.choices[choice.dest]._actions[1:]:  # the first is --help
            value = (
                ",".join(action.choices or ()).join("{}") if action.choices else action.metavar or action.dest.upper()
            )
            words = [*action.option_strings[-1:], *[f"{value}{'...' * (action.nargs == '+')}"] * (action.nargs != 0)]
            usage.append(f"[{' '.join(words)}]" if action.option_strings else " ".join(words))
            rows.append(f"| `{', '.join([*action.option_strings[:-1], ' '.join(words)])}` | {action.help} |")
        yield from (f"## rleval {choice.dest}", _sentence(choice.help or ""))
        yield from (_code(usage), "\n".join(rows))


def pages() -> dict[str, str]:
    """The text of each file of the reference, by its name."""
    blocks = {name: _python_page(*page) for name, page in PAGES.items()} | {"command.md": _command_page()}
    return {name: "\n\n".join([next(each), _NOTICE, *each]) + "\n" for name, each in blocks.items()}


if __name__ == "__main__":
    for file_name, content in pages().items():
        (FOLDER / file_name).write_text(content, encoding="utf-8")
