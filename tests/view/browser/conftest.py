"""A real JupyterLab on loopback, driven by Playwright."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.conftest import need, unavailable
from tests.view.browser.notebook import Notebook

ROOT = Path(__file__).parents[3]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Whatever a page or the browser asks for, only loopback resolves.
LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
OLD_KERNEL = Path(sys.prefix) / "ipykernel6"  # `make test` installs it there


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="package")
def browser():
    need("playwright")
    from playwright.sync_api import Error, expect, sync_playwright

    expect.set_options(timeout=30_000)
    names = (os.environ.get("RLEVAL_BROWSER", "chromium"), "chromium-browser", "google-chrome")
    executable = next(filter(None, map(shutil.which, names)), None)
    with sync_playwright() as playwright:
        try:
            launched = playwright.chromium.launch(executable_path=executable, args=[*QUIET, LOOPBACK])
        except Error:
            unavailable("NO BROWSER: install Chromium, or set RLEVAL_BROWSER to one")
        yield launched
        launched.close()


@pytest.fixture
def new_page(browser):
    """Opens pages, and fails the test if one of our scripts throws."""
    contexts, errors = [], []

    def open_page(**options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1280, "height": 1400}, **options}))
        page = contexts[-1].new_page()
        if delay := int(os.environ.get("RLEVAL_FRAME_DELAY_MS", "0")):
            page.add_init_script(f"({Path(__file__).with_name('late_frames.js').read_text()})({delay})")
        page.on("pageerror", lambda error: errors.append(error.stack or error.message))
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not [error for error in errors if "blob:" in error or "file:" in error]


@pytest.fixture
def open_report(new_page):
    def open_it(path, **options):
        page, requests = new_page(offline=True, **options), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(path).as_uri())
        page.locator(".js-plotly-plot").first.wait_for()
        assert [url for url in requests if not url.startswith(("blob:", "data:"))] == [Path(path).as_uri()]
        return page

    return open_it


def _write_kernel(home, name, python_path):
    folder = home / "data" / "kernels" / name
    folder.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, python_path))}
    (folder / "kernel.json").write_text(
        json.dumps({"argv": command, "display_name": name, "language": "python", "env": environment})
    )


class Lab:
    def __init__(self, home):
        self.folder, self.token = home / "notebooks", secrets.token_hex(16)
        self.folder.mkdir()
        _write_kernel(home, "current", [ROOT])
        _write_kernel(home, "ipykernel6", [OLD_KERNEL, ROOT])
        self.settings = settings = home / "config/lab/user-settings/@jupyterlab"
        for name, values in {
            "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
            "notebook-extension/tracker": {"windowingMode": "none"},
        }.items():
            (settings / name).parent.mkdir(parents=True, exist_ok=True)
            (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        folders = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
        options = [
            *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"),
            *(f"--IdentityProvider.token={self.token}", f"--ServerApp.root_dir={self.folder}"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        ]
        self.log = (home / "lab.log").open("w")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env={**os.environ, **folders, "IPYTHONDIR": str(home / "ipython")},
            stdout=self.log,
            stderr=self.log,
        )
        while self.process.poll() is None:
            try:
                self.api("status")
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError((home / "lab.log").read_text())

    def api(self, path, method="GET"):
        request = urllib.request.Request(f"{self.url}/api/{path}?token={self.token}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def stop(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        self.process.wait(30)
        self.log.close()
        assert not psutil.wait_procs(family, timeout=30)[1]


@pytest.fixture(scope="package")
def lab(browser, tmp_path_factory):
    server = Lab(tmp_path_factory.mktemp("lab"))
    yield server
    server.stop()


@pytest.fixture
def notebook(lab, new_page):
    def open_notebook(*cells, kernel="current", **options):
        if kernel == "ipykernel6" and not OLD_KERNEL.exists():
            unavailable("ipykernel 6 is not installed beside this environment: run make test")
        return Notebook(lab, new_page(**options), cells, kernel)

    (lab.settings / "apputils-extension/themes.jupyterlab-settings").unlink(missing_ok=True)  # an earlier test's
    yield open_notebook
    for session in lab.api("sessions"):
        lab.api(f"sessions/{session['id']}", "DELETE")
