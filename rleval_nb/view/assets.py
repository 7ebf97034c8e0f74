"""The scripts, styles and templates that ship with the package."""

import gzip
import re
from functools import cache
from importlib import resources

import jinja2

from rleval_nb import stats
from rleval_nb.records import Finding
from rleval_nb.view import summary, words
from rleval_nb.view.explanations import explanations
from rleval_nb.view.task_table import task_table

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w.]+)";\n', re.MULTILINE)


def static(name: str) -> str:
    return (resources.files("rleval_nb.view") / "static" / name).read_text(encoding="utf-8")


def style(*extras: str) -> str:
    return "".join(map(static, ("theme.css", "header.css", "style.css", *extras)))


@cache
def script(entry: str) -> str:
    """An ES module with its imports written out before it, because widgets and reports take one text."""
    ordered: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in ordered:
            source = static(name)
            for imported in _IMPORT.findall(source):
                add(imported)
            ordered[name] = re.sub(r"^export (?!default)", "", _IMPORT.sub("", source), flags=re.MULTILINE)

    add(entry)
    return "\n".join(ordered.values())


@cache
def gzipped_plotly() -> bytes:
    return gzip.compress((resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes(), 6)


@cache
def template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("rleval_nb.view")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(summary=summary, stats=stats, words=words, task_table=task_table)
    environment.globals.update(explanations=explanations, parse_finding=Finding.parse)
    return environment.get_template(name)
