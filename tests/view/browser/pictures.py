"""Takes the manual's pictures by running its samples in full. It trains, so pytest runs it only when given its name."""

import pytest
from playwright.sync_api import expect

from tests.test_docs import DOCS, blocks
from tests.view.browser.dashboards import fact, state, tab
from tests.view.browser.notebook import button, plot

pytestmark = pytest.mark.timeout(900)
VIEWPORT = {"width": 1200, "height": 2400}


def cells(page):
    return [code for language, code in blocks(f"docs/{page}") if language == "python"]


def save(target, name, down_to=None):
    target.scroll_into_view_if_needed()
    target.page.mouse.move(0, 0)
    box, last = target.bounding_box(), (down_to or target).bounding_box()
    clip = {**box, "height": last["y"] + last["height"] - box["y"]}
    target.page.screenshot(path=DOCS / "images" / f"{name}.png", clip=clip, animations="disabled", full_page=True)


def test_the_tutorial(notebook, open_report):
    book = notebook(*cells("tutorial.md"), viewport=VIEWPORT)
    book.run(0)
    dashboard = book.dashboard(0)
    expect(dashboard).to_contain_text("No evaluations yet")
    save(dashboard, "empty")
    book.run(1), book.run(2)
    expect(fact(dashboard, "Confirmed")).to_contain_text("fresh episodes")
    expect(state(dashboard)).to_have_text("Idle")
    save(dashboard, "dashboard", down_to=dashboard.locator(".rl-main"))

    tab(dashboard, "Compare"), button(dashboard, "Play side by side").click()
    dashboard.get_by_role("slider").fill("120", timeout=120_000)
    expect(state(dashboard)).to_have_text("Idle")
    book.page.wait_for_function("() => [...document.querySelectorAll('video')].every(each => !each.seeking)")
    save(dashboard, "compare")

    book.run(3)
    tab(book.dashboard(3), "Findings")
    book.dashboard(3).locator(".rl-warning").get_by_text("What this means").click()
    save(book.dashboard(3), "findings")
    book.run(4)
    report = open_report(book.folder / "report.html", viewport=VIEWPORT)
    save(report.locator("body"), "report", down_to=report.locator(".rl-main"))


def test_a_study(notebook):
    train, show = cells("how-to/study.md")[:2]
    book = notebook(train, show, viewport=VIEWPORT)
    book.run(0), book.run(1)
    view = book.dashboard(1)
    expect(plot(view, "curves")).to_be_visible()
    save(view, "study", down_to=view.locator(".rl-study-figure").first)
