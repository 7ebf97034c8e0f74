"""The code samples run, and the links lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def samples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if samples(page)], ids=lambda page: page.name)
def test_the_samples_run_after_the_readmes_example(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"display": print}
    for each in dict.fromkeys([PAGES[0], page]):
        for sample in samples(each):
            exec(compile(sample, str(each), "exec"), namespace)
            evaluator = namespace["evaluator"]
            evaluator.wait(), evaluator.shutdown()
            assert evaluator.run.results and not evaluator.run.failures
    assert (tmp_path / "report.html").exists()


def test_links_lead_to_files_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\(([^)#]+)", page.read_text()) for page in PAGES}
    assert all((page.parent / target).exists() for page, targets in links.items() for target in targets)
    assert {f"docs/{page.name}" for page in PAGES[1:]} <= set(links[PAGES[0]])
