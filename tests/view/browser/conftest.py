"""Real front ends on loopback, driven by Playwright."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.conftest import need, unavailable
from tests.view.browser import browsers
from tests.view.browser.notebook import Notebook
from tests.view.browser.server import OLD_KERNEL, Server
from tests.view.browser.server import ROOT as ROOT


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(scope="package")
def playwright():
    expect.set_options(timeout=30_000)
    with sync_playwright() as started:
        yield started


@pytest.fixture(scope="package")
def chromium(playwright):
    with browsers.chromium(playwright) as launched:
        yield launched


@pytest.fixture
def firefox(playwright, tmp_path):
    with browsers.firefox(playwright, tmp_path) as launched:
        yield launched


@pytest.fixture
def browser(request):
    """Chromium, unless the test names another with an indirect parameter."""
    return request.getfixturevalue(getattr(request, "param", "chromium"))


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
def open_report(browser, new_page):
    def open_it(path, **options):
        page, requests = new_page(offline=True, **options), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(path).as_uri())
        page.locator(".js-plotly-plot").first.wait_for()
        itself = [Path(path).as_uri()] if browser.browser_type.name == "chromium" else []  # Firefox reports no file
        assert [url for url in requests if not url.startswith(("blob:", "data:"))] == itself
        return page

    return open_it


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("lab"))
    yield server
    server.stop()


@pytest.fixture
def notebook(new_page, lab):
    def open_notebook(*cells, kernel="current", front_end=Notebook, **options):
        if kernel == "ipykernel6" and not OLD_KERNEL.exists():
            unavailable("ipykernel 6 is not installed beside this environment: run make test")
        need(front_end.module)
        return front_end(lab, new_page(**options), cells, kernel)

    (lab.settings / "apputils-extension/themes.jupyterlab-settings").unlink(missing_ok=True)  # an earlier test's
    yield open_notebook
    lab.stop_kernels()
