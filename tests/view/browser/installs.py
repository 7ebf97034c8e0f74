"""Each way to install, in a fresh environment outside the checkout.

`make installs` runs this, and `make test` does not. It installs what is committed, and needs the package indexes.
"""

import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.conftest import unavailable
from tests.view.browser import server
from tests.view.browser.notebook import Notebook, button, trace, wait_for_points

TORCH = os.environ.get("RLEVAL_TORCH", "torch")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def _with_pip(requirement, prefix):
    run(sys.executable, "-m", "venv", prefix)
    run(prefix / "bin/python", "-m", "pip", "install", "--no-compile", TORCH, requirement, cwd=prefix)


def wheel(clone, prefix):
    run(sys.executable, "-m", "build", clone)  # the wheel is built from the sdist
    (built,) = clone.glob("dist/*.whl")
    _with_pip(f"{built}[video]", prefix)


def git_url(clone, prefix):
    _with_pip(f"rleval-nb[video] @ git+file://localhost{clone}", prefix)  # older pips need a host


def environment_yml(clone, prefix):
    if shutil.which("micromamba") is None:
        unavailable("micromamba is not installed")
    run("micromamba", "create", "--yes", "--prefix", prefix, "--file", "environment.yml", cwd=clone)


@pytest.fixture(params=[wheel, git_url, environment_yml])
def prefix(request, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run("git", "clone", server.ROOT, clone := tmp_path / "clone")
    request.param(clone, prefix := tmp_path / "environment")
    shutil.rmtree(clone)
    monkeypatch.setenv("PATH", f"{prefix / 'bin'}{os.pathsep}{os.defpath}")
    yield prefix
    shutil.rmtree(prefix)


@pytest.fixture
def own_lab(prefix, tmp_path_factory, monkeypatch):
    monkeypatch.setattr(server, "sys", SimpleNamespace(executable=str(prefix / "bin/python"), prefix=str(prefix)))
    yield (lab := server.Server(tmp_path_factory.mktemp("lab")))
    lab.stop_kernels()
    lab.stop()


@pytest.mark.timeout(3600)
def test_the_demo_the_command_and_a_dashboard(new_page, open_report, prefix, own_lab, tmp_path):
    run("python", "-m", "pip", "check")
    assert run("rleval", "demo", "--headless", "--out", "demo", cwd=tmp_path).stderr == ""
    means = trace(open_report(tmp_path / "demo/report.html"), "returns", "mean")
    assert max(means) > 100  # a random policy lasts about 22 steps

    cell = """
        import sys, torch, rleval_nb
        print(rleval_nb.__file__, sys.version.split()[0], torch.__version__)
        evaluator = rleval_nb.Evaluator("Pendulum-v1", torch.nn.Linear(3, 1), max_steps=20, run_dir="mine")
        evaluator
    """
    book = Notebook(own_lab, new_page(), [cell, "evaluator.replay(evaluator.run.latest, 0)"], "python3")
    print(installed := book.run(0))
    assert installed.startswith(str(prefix))
    button(book.dashboard(0), "Evaluate now").click()
    wait_for_points(book.dashboard(0), "returns", "mean", 1)
    book.run(1)
    expect(book.cell(1).locator("video")).to_have_js_property("videoWidth", 500)

    assert run("rleval", "show", "mine", cwd=book.folder).stdout.splitlines()[1].split()[:3] == ["mine", "mine", "1"]
    run("rleval", "report", "mine", "-o", "mine.html", cwd=book.folder)
    assert len(trace(open_report(book.folder / "mine.html"), "returns", "mean")) == 1
