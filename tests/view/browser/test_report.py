"""Reports, opened from disk with no network."""

import csv
import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from rleval_nb import load_run, report
from tests.synthetic import SAMPLE, learning_curve, run_of
from tests.view.browser.dashboards import GOOD, answer, fact
from tests.view.browser.notebook import button, click_at, plot, screenshot, trace


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_report_has_the_scores_first_and_the_dashboards_views(open_report, tmp_path, scheme):
    run = load_run(SAMPLE)
    page = open_report(run.to_html(tmp_path / "new" / "report.html"), color_scheme=scheme)
    body = page.locator("body")
    expect(answer(body, GOOD)).to_have_text("6.00")
    expect(fact(body, "Best").locator("b")).to_have_text("9.00")
    expect(fact(body, "Confirmed").locator("b")).to_have_text("12.0")
    expect(page.locator("h2:not(.rl-answer *)")).to_have_text(
        ["Findings", "Curves", "Episodes", "Normalisers", "Evaluations", "Protocol"]
    )
    expect(body).to_contain_text("ValueError: an example")
    expect(page.locator("main > .rl-details").first).to_contain_text("Sample > VecNormV2")
    page.wait_for_function("() => document.querySelector('video').videoWidth === 48")
    for name in ("returns", "lengths", "success", "baseline"):  # the browser and run.figure bind alike
        drawn = plot(body, name).evaluate("plot => plot.data.map(each => [each.name, each.x, each.y])")
        assert drawn == [[each.name, list(each.x), list(each.y)] for each in run.figure(name).data]
    screenshot(body, f"report-{scheme}")
    click_at(body, "returns", 10, 4)
    expect(body).to_contain_text("#1 at training step 10")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_resumed_runs_report_has_one_curve_and_says_what_is_missing(open_report, tmp_path, scheme):
    run = load_run(SAMPLE.with_name("run_format_2"))
    body = open_report(run.to_html(tmp_path / "report.html"), color_scheme=scheme).locator("body")
    expect(answer(body, GOOD)).to_have_text("7.50")
    expect(body).to_contain_text("2 requests skipped, 1 request replaced, 1 request dropped")
    assert (trace(body, "returns", "mean"), trace(body, "returns", "earlier attempts")) == ([3, 7.5], [9, 6])
    drawn = plot(body, "returns").evaluate("plot => plot.data.map(each => [each.name, each.x, each.y])")
    assert drawn == [[each.name, list(each.x), list(each.y)] for each in run.figure("returns").data]
    screenshot(body, f"report-resumed-{scheme}")


def test_a_report_prints_within_the_page(open_report, tmp_path):
    page = open_report(run_of(learning_curve(12), features=5).to_html(tmp_path / "report.html"))
    page.emulate_media(media="print")
    # A function, because Playwright polls a bare expression with eval, which the report's content policy forbids.
    fits = "() => [...document.querySelectorAll('.js-plotly-plot')].every(p => p._fullLayout.width <= 680)"
    page.wait_for_function(fits)
    expect(button(page, "Download")).to_be_hidden()
    assert page.pdf(path=Path(os.environ.get("RLEVAL_SCREENSHOTS", tmp_path)) / "report.pdf").startswith(b"%PDF")


def test_text_stays_text_in_the_page_and_the_csv(open_report, tmp_path):
    names = ["</script><b>x", '=HYPERLINK("a"), <img src=x>']
    runs = [run_of([[0.1 + 0.2, -2], [3, 4]], name=name) for name in names]
    page = open_report(report(runs, tmp_path / "report.html"))
    expect(plot(page, "curves").locator(".legendtext")).to_have_text(names)
    expect(page.locator(".rl-run > summary b")).to_have_text([f"{names[0]} #1", f"{names[1]} #2"])
    expect(page.locator(".rl-scores tbody th")).to_have_text(names)
    expect(page.locator("img")).to_have_count(0)
    with page.expect_download() as download:
        button(page, "Download episodes").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["run"] for row in rows] == [names[0]] * 4 + ["'" + names[1]] * 4
    assert [float(row["return"]) for row in rows[:4]] == [0.1 + 0.2, -2, 3, 4]


@pytest.mark.parametrize(("features", "rows"), [(3, 3), (400, 400), (84 * 84, 64)])
def test_the_drift_map_stays_readable(open_report, tmp_path, features, rows):
    page = open_report(run_of(learning_curve(15), features=features).to_html(tmp_path / "report.html"))
    drift = plot(page, "drift")
    assert drift.evaluate("plot => [plot.data[0].z.length, plot.data[0].z[0].length]") == [15, rows]
    assert 3 <= drift.locator(".ytick text").count() <= 16
    screenshot(page.locator(".rl-normalizer"), f"drift-{features}")
    click_at(page.locator("body"), "drift", 7000, 2)
    page.wait_for_function("plot => plot.data.length === 1", arg=plot(page, "mean").element_handle())
    (name,) = plot(page, "mean").evaluate("plot => plot.data.map(each => each.name)")
    assert name in {64: ["220–329"], 400: ["1", "2", "3"]}.get(rows, ["2"])  # 400 rows are each under a pixel high
    if features == 400:
        page.get_by_label("Feature").select_option("399")
        assert plot(page, "mean").evaluate("plot => plot.data.map(each => each.name)") == ["399"]


def test_a_huge_run_is_thinned_for_display_and_keeps_its_extremes(open_report, tmp_path):
    returns = learning_curve(10_000)
    returns[4321, 7], returns[777, 3] = 5000, -9000
    path = run_of(returns, features=17).to_html(tmp_path / "report.html")
    assert path.stat().st_size < 15e6
    page = open_report(path)
    dots = trace(page.locator("body"), "returns", "episode")
    assert len(dots) < 2100 and (min(dots), max(dots)) == (-9000, 5000)
    screenshot(plot(page, "returns"), "huge")
    plot(page, "returns").evaluate("plot => Plotly.relayout(plot, {'xaxis.range': [5_000_000, 5_009_000]})")
    page.wait_for_function(
        "plot => plot.data.find(t => t.name === 'episode').y.length === 12 * 20",
        arg=plot(page, "returns").element_handle(),
    )
    with page.expect_download() as download:
        button(page, "Download episodes").click()
    assert len(download.value.path().read_text().splitlines()) == 1 + 200_000
