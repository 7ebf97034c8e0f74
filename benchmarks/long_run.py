"""A run of 10,000 evaluations of 20 episodes, with a normaliser of 17 features."""

import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import sync_playwright

from benchmarks.timing import Figure, seconds
from rleval_nb import load_run
from rleval_nb.view.display import Presenter
from tests.synthetic import drifting_normalizer, evaluation_of, journal_of, learning_curve

_IMPORT = "import time; start = time.perf_counter(); import rleval_nb; print(time.perf_counter() - start)"


def _drawing_seconds(path: Path) -> float:
    executable = shutil.which("chromium") or shutil.which("chromium-headless-shell")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable)
        page = browser.new_context(offline=True).new_page()
        drawn = "() => document.querySelectorAll('.js-plotly-plot').length >= 8"
        elapsed = seconds(lambda: (page.goto(path.as_uri()), page.wait_for_function(drawn)))
        browser.close()
    return elapsed


def figures() -> Iterator[Figure]:
    yield Figure(
        "import rleval_nb (ms)", 1e3 * float(subprocess.check_output([sys.executable, "-c", _IMPORT])), "<= 300"
    )
    returns = learning_curve(10_050)
    drafts = [
        evaluation_of(each, 1000 * i, normalizers=(drifting_normalizer(17, i / 5000),))
        for i, each in enumerate(returns)
    ]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        journal, short = journal_of(folder=folder / "long"), journal_of(folder=folder / "short")
        for draft in drafts[:9_800]:
            journal.add_evaluation(draft)
        ratios = [
            seconds(lambda d=draft: journal.add_evaluation(d)) / seconds(lambda d=draft: short.add_evaluation(d))
            for draft in drafts[9_800:10_000]
        ]
        yield Figure("Long run: an append at the end over one at the start", statistics.median(ratios))
        opening = statistics.median(seconds(lambda: load_run(folder / "long").results) for _ in range(3))
        yield Figure("Long run: load_run and .results (s)", opening, "<= 2")

        path = load_run(folder / "long").to_html(folder / "report.html")
        yield Figure("Long run: report size (MB)", path.stat().st_size / 1e6, "<= 15")
        yield Figure("Long run: report drawn (s)", statistics.median(_drawing_seconds(path) for _ in range(3)), "<= 3")

        presenter = Presenter(journal, lambda: None)
        widget = presenter.dashboard()
        widget.settle()
        journal.unsubscribe(widget._on_event)  # so that this thread sends each update, and can time it
        times, sizes = [], []
        for draft in drafts[10_000:]:
            journal.add_evaluation(draft)
            times.append(seconds(widget._send_update))
            sizes.append(len(widget._update.encode()))
        presenter.close()
        yield Figure("Long run: one dashboard update (KB)", max(sizes) / 1e3, "<= 10")
        yield Figure("Long run: one dashboard update (ms)", 1e3 * statistics.median(times), "<= 5")
