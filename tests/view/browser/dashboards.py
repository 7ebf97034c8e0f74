"""The parts of a dashboard or a report, as a reader would name them."""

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
