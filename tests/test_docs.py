"""The manual's samples run, its links lead somewhere, and its reference is that of the code."""

import inspect
import os
import re
import runpy
import shlex
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import rleval_nb
from rleval_nb import Evaluator, cli
from scripts import reference

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
DOCUMENTED = [item for _, items in reference.PAGES.values() for item in items]

# Training budgets are cut for the tests. Everything else runs as it is printed.
SHORTENED = {
    "README.md": ("learn(20_000", "learn(1_000"),
    "docs/tutorial.md": ("learn(20_000", "learn(1_000"),
    "docs/how-to/stable-baselines3.md": ("learn(20_480", "learn(1_024"),
    "docs/how-to/torchrl.md": ("total_frames=4_000", "total_frames=400"),
    "docs/how-to/own-loop.md": ("range(1, 50_001)", "range(1, 2_001)"),
    "docs/how-to/study.md": ("steps=20_000", "steps=4_000"),
    "docs/how-to/cluster.md": ("learn(20_000", "learn(1_000"),
}
# The warnings that a page brings about on purpose.
WARNS = {"docs/tutorial.md": {"changed-reward"}, "docs/findings.md": {"changed-reward"}}


def blocks(name):
    """The language and the text of each fenced block."""
    return re.findall(r"^ *```(\w*)\n(.*?)^ *```", PAGES[name].read_text(), re.DOTALL | re.MULTILINE)


def samples(name):
    found = [(language, code) for language, code in blocks(name) if language in ("python", "sh")]
    long, short = SHORTENED.get(name, ("", ""))
    assert not long or any(long in code for _, code in found), f"{name} no longer has {long!r}"
    return [(language, code.replace(long, short)) for language, code in found]


def needs_ray(code):
    return re.search(r"""backend=["']ray|import ray""", code)


def run_shell(code, monkeypatch):
    """Runs the lines that call rleval or one of the page's scripts. The rest, such as installs, is only parsed."""
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "0")
    for line in re.findall(r"^(?:rleval|python \w+\.py) .*", code, re.MULTILINE):
        program, *arguments = shlex.split(os.path.expandvars(line), comments=True)
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        elif arguments[0] == "demo":  # it has tests of its own
            cli._parser().parse_args(arguments)
        elif arguments == ["--version"]:
            with pytest.raises(SystemExit, match="0"):
                cli.main(arguments)
        else:
            assert cli.main(arguments) == 0, line


@pytest.fixture
def evaluators(tmp_path, monkeypatch):
    """Every evaluator that a sample makes, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    made, create = [], Evaluator.__init__
    monkeypatch.setattr(Evaluator, "__init__", lambda self, *args, **kw: create(self, *args, **kw) or made.append(self))
    yield made
    for evaluator in made:
        evaluator.shutdown()


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
def test_a_pages_samples_run_in_order_with_nothing_else_defined(name, evaluators, monkeypatch):
    namespace = {"__name__": "__main__"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for language, code in samples(name):
            if language == "sh":
                run_shell(code, monkeypatch)
            elif script := re.match(r"# (\w+\.py)\n", code):
                assert f"python {script[1]} " in PAGES[name].read_text()
                Path(script[1]).write_text(code)
            elif not needs_ray(code):
                exec(compile(code, f"<{name}>", "exec"), namespace)
        for evaluator in evaluators:
            evaluator.wait()
            assert not evaluator.run.failures
    texts = [str(each.message) for each in caught]
    found = {code[1]: text for text in texts if (code := re.search(r" \[([a-z0-9-]+)\]$", text))}
    assert found.keys() == WARNS.get(name, set()), found


@pytest.mark.ray
def test_the_samples_that_need_ray_run(ray_cluster, evaluators):
    for name in PAGES:
        for language, code in samples(name):
            if language == "python" and needs_ray(code):
                exec(compile(code, f"<{name}>", "exec"), {})
    assert evaluators and all(evaluator.run.results for evaluator in evaluators)


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_plain_markdown_whose_samples_the_tests_can_find(name):
    assert {language for language, _ in blocks(name)} <= {"python", "sh", "text"}
    assert not re.search(r"^(!!!|\?\?\?|:::|=== )|!\[\]", PAGES[name].read_text(), re.MULTILINE)


def test_the_readmes_links_lead_to_files_and_headings():
    """The site's build checks those of the other pages."""
    for path, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", PAGES["README.md"].read_text()):
        assert (ROOT / path).exists(), path
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def test_the_manuals_home_page_links_to_every_page():
    linked = {DOCS / path for path in re.findall(r"\]\(([^)#]+\.md)", (DOCS / "README.md").read_text())}
    assert linked == set(DOCS.rglob("*.md")) - {DOCS / "README.md"}


def test_each_finding_has_a_meaning_and_a_cure_in_whole_sentences():
    """The dashboard shows these cells without the rest of the page."""
    for row in re.findall(r"^\| `[a-z0-9-]+` \| (.*) \|$", (DOCS / "findings.md").read_text(), re.MULTILINE):
        meaning, cure = row.split(" | ")
        assert meaning.endswith(".") and cure.endswith("."), row


def test_the_reference_is_up_to_date():
    stored = {path.name: path.read_text() for path in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), f"docs/reference is out of date. Run: {reference.COMMAND}"


def test_the_reference_covers_every_exported_name():
    assert set(rleval_nb.__all__) <= {item.__name__ for item in DOCUMENTED}


def entries(item, kind):
    return [each.name for section in reference.sections(item) if section.kind.value == kind for each in section.value]


@pytest.mark.parametrize("item", DOCUMENTED, ids=lambda item: item.__name__)
def test_each_public_member_argument_and_attribute_has_an_entry_of_its_own(item):
    for each in [item, *(reference.members(item).values() if inspect.isclass(item) else ())]:
        assert each.__doc__, each
        assert entries(each, "parameters") == list(reference.parameters(each)), each
    if inspect.isclass(item):
        assigned = re.findall(r"\bself\.([a-z]\w*)(?::[^=\n]+)? = ", inspect.getsource(item))
        assert set(entries(item, "attributes")) == {*assigned, *inspect.get_annotations(item)}
