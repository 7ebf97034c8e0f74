"""The wheel has everything: its demo trains and its dashboard draws, away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.conftest import need
from tests.view.browser.conftest import ROOT
from tests.view.browser.notebook import button, trace, wait_for_points


@pytest.mark.timeout(400)
def test_the_installed_wheel(tmp_path, notebook, open_report):
    need("hatchling")
    site = tmp_path / "site"
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT], check=True, capture_output=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--target", site, wheel], check=True
    )
    assert (site / "rleval_nb" / "py.typed").exists() and not (site / "tests").exists()
    assert (site / "rleval_nb/view/findings.md").read_bytes() == (ROOT / "docs/findings.md").read_bytes()

    # A short budget: `make reference` shows that the full one learns.
    quickstart = site / "rleval_nb" / "demo" / "quickstart.ipynb"
    quickstart.write_text(quickstart.read_text().replace("total_frames = 20_000", "total_frames = 2_000"))
    command = [sys.executable, site / "bin" / "rleval", "demo", "--headless", "--out", "demo"]
    done = subprocess.run(
        command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    steps = trace(open_report(tmp_path / "demo" / "report.html"), "returns", "mean", "x")
    assert steps == [1_000, 2_000]

    book = notebook(
        f"""
        import sys; sys.path.insert(0, {str(site)!r})
        import torch, rleval_nb
        print(rleval_nb.__file__)
        rleval_nb.Evaluator("Pendulum-v1", torch.nn.Linear(3, 1), num_trajectories=2)
        """
    )
    assert book.run(0).startswith(str(site))
    button(book.dashboard(0), "Evaluate now").click()
    wait_for_points(book.dashboard(0), "returns", "mean", 1)
