"""The parts of a dashboard or a report, as a reader would name them."""

import sys
from pathlib import Path

from tests.conftest import unavailable

AXE = Path(sys.prefix) / "axe/node_modules/axe-core/axe.min.js"  # `make test` installs it there
GOOD, BETTER, TRUST = range(3)


def tab(dashboard, name):
    dashboard.get_by_role("tab", name=name).click()


def column(dashboard, index):
    return dashboard.locator(f".rl-episodes tbody td:nth-child({index})")


def card(scope, question):
    return scope.locator(".rl-answer").nth(question)


def answer(scope, question):
    return card(scope, question).locator("strong")


def fact(scope, label):
    return scope.locator(".rl-fact:visible").filter(has=scope.page.locator("span").get_by_text(label, exact=True))


def status(dashboard):
    return dashboard.locator(".rl-status").first


def state(dashboard):
    return dashboard.get_by_role("status").first


def violations(scope):
    """What axe-core finds, by all its rules."""
    if not AXE.exists():
        unavailable("axe-core is not installed beside this environment: run make test")
    if not scope.page.evaluate("'axe' in window"):
        scope.page.evaluate(AXE.read_text())
    found = scope.evaluate("element => axe.run(element, {resultTypes: ['violations'], preload: false})")["violations"]
    return [(each["id"], node["html"][:200], node["failureSummary"]) for each in found for node in each["nodes"][:3]]


def tab_to(target, limit=60):
    """Moves the focus there with the Tab key alone."""
    for _ in range(limit):
        if target.evaluate("element => element === document.activeElement"):
            return
        target.page.keyboard.press("Tab")
    raise AssertionError(f"The Tab key does not reach {target}")
