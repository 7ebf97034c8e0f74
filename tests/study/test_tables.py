"""A study's table in each format, and its figures in Python."""

import csv
import io
import re
import shutil
import subprocess

import mistune
import numpy as np
import pytest
from scipy import stats

from rleval_nb import Study
from tests.conftest import unavailable
from tests.study.sweeps import curves_frame, frame_of

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")

NAMES = [r"a|b_c *d* `e` \input{x}", "[1] 50% & $2$ #^~ <b>x</b>", '=SUM(A1), "q"\nnext', "*TD(λ) é--x"]


@pytest.fixture(scope="module")
def hostile():
    return Study(curves_frame(NAMES, ["Ant_v5|%", "@<i>"], 3, steps=2))


def test_the_table_has_each_tasks_mean_and_the_aggregate_and_states_its_basis():
    scores = np.array([[10, 20, 30, 40, 50], [-5, -4, -3, -2, -1]])
    study = Study(frame_of(a=scores, b=scores + 1).assign(step=5000))
    head, _, a, _ = ([cell.strip() for cell in line.split("|")[1:-1]] for line in study.table().splitlines()[:4])
    low, high = stats.ttest_1samp(scores[0], 0).confidence_interval()
    iqm = stats.trim_mean([*(scores[0] - 10) / 41, *(scores[1] + 5) / 5], 0.25)
    assert head == ["Group", "task 0", "task 1", "IQM over 2 tasks"]
    assert a[:2] == ["a", f"30.0 [{low:.1f}, {high:.1f}]"] and a[3].startswith(f"{iqm:.3f} [")
    figures = [study.figure(name).layout.title.subtitle.text for name in ("curves", "aggregates", "profiles")]
    for text in (study.table(), study.table("latex"), repr(study), *(each.replace("<br>", " ") for each in figures)):
        assert "step 5,000" in text and "5 runs for each group and task" in text and "lowest and highest" in text
    row = next(csv.DictReader(io.StringIO(study.table("csv"))))
    assert [float(row[name]) for name in ("estimate", "low", "high", "runs", "step")] == pytest.approx(
        [30, low, high, 5, 5000]
    )


def test_names_stay_text_in_markdown_and_in_a_spreadsheet(hostile):
    page = mistune.create_markdown(escape=False, plugins=["table", "math", "strikethrough"])(hostile.table())
    assert set(re.findall(r"<(\w+)", page)) == {"table", "thead", "tbody", "tr", "th", "td", "p"}
    cells = [mistune.util.unescape(each) for each in re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", page)]
    assert cells[4::4] == [name.replace("\n", " ") for name in NAMES] and cells[1:3] == ["Ant_v5|%", "@<i>"]
    rows = list(csv.DictReader(io.StringIO(hostile.table("csv"))))
    assert [row["group"] for row in rows[:4]] == [*NAMES[:2], f"'{NAMES[2]}", NAMES[3]] and rows[4]["task"] == "'@<i>"


@pytest.mark.parametrize("preamble", ["", r"\newcommand{\toprule}{\hline\hline}"])
def test_latex_compiles_with_any_names_and_with_many_tasks(hostile, tmp_path, preamble):
    if not shutil.which("pdflatex"):
        unavailable("pdflatex is not installed")
    large = Study(curves_frame([f"g{n}" for n in range(7)], [f"t{n}" for n in range(45)], 2, steps=1))
    tables = [hostile.table("latex"), Study(frame_of(a=[1e-7, 3e-7], b=[2e-7])).table("latex"), large.table("latex")]
    document = [r"\documentclass{article}", preamble, r"\begin{document}", *tables, r"\end{document}"]
    (tmp_path / "paper.tex").write_text("\n".join(document), encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Float too large" not in done.stdout and "Overfull" not in done.stdout, done.stdout
    assert r"\textbackslash{}input\{x\}" in tables[0] and tables[2].count("t44 &") > 1
    assert tables[2].count(r"\scriptsize") == 7 * (45 + 1)  # no cell is lost between the tables


def test_twelve_groups_keep_twelve_colours_in_all_figures():
    groups = [f"group {number}" for number in range(12)]
    study = Study(curves_frame(groups, ["a", "b"], 3, steps=3))
    colours = {}
    for name in ("curves", "aggregates", "profiles", "improvement"):
        for trace in (each for each in study.figure(name).data if each.name in groups):
            colour = trace.marker.color if trace.mode == "markers" else trace.line.color
            assert colours.setdefault(trace.name, colour) == colour
    assert len(set(colours.values())) == 12
