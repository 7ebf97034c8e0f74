"""The main job in Notebook 7, in Voilà and in Firefox. The other files use JupyterLab in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.conftest import need
from tests.view.browser.notebook import Notebook7, Voila, button, plot, screenshot, trace, wait_for_points

# Three episodes last 2, 3 and 4 steps, and pay the bias at each. An update adds 1 to the bias, so the mean
# after update n is 3 * (1 + n). Only the first two updates are followed by a tick.
SET_UP = """
    import os, threading, time, ipywidgets, torch
    from rleval_nb import Evaluator, Study
    from tests.helpers import Painted, linear

    policy = linear()
    optimiser = torch.optim.SGD([policy.bias], lr=1)

    def train(*_):
        for update in (1, 2, 3):
            optimiser.zero_grad()
            (-policy.bias.sum()).backward()
            optimiser.step()
            if update < 3:
                evaluator.tick(100 * update)
            open(f"updated {update}", "w").close()
            while not os.path.exists(f"go on {update}"):
                time.sleep(0.01)
        open("trained", "w").close()

    evaluator = Evaluator(Painted, policy, num_trajectories=3, every=100, run_dir="runs/sgd/0")
    evaluator
"""
STUDY = "Study('runs')"
MEANS = [6, 9, 12]
LABELS_ARE = """([plot, light]) =>
    getComputedStyle(plot.querySelector(".xtick text")).fill.match(/\\d+/g).every(value => value > 128 === light)"""
# The colour in the middle of the decoded frame, once the video has got past its first, dark ones.
COLOUR_ONCE_RED = """video => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    canvas.drawImage(video, video.videoWidth / 2, video.videoHeight / 2, 1, 1, 0, 0, 1, 1);
    const [red, green, blue] = canvas.getImageData(0, 0, 1, 1).data;
    return red > 100 && [red, green, blue];
}"""


def watch_click_and_replay(book, name):
    """Follows a train() that has been started, and leaves it busy after its last update."""
    need("av")
    dashboard = book.dashboard(0)
    for update in (1, 2):
        wait_for_points(dashboard, "returns", "mean", update)
        book.touch(f"go on {update}")
    book.wait_for_file("updated 3")
    button(dashboard, "Evaluate now").click()
    wait_for_points(dashboard, "returns", "mean", 3)
    assert trace(dashboard, "returns", "mean") == MEANS
    check_labels(book, are_light=False)
    screenshot(book.page, f"{name}-overview")

    dashboard.get_by_role("tab", name="Episodes").click()
    button(dashboard, "Replay episode 2").click()
    video = dashboard.locator("video:visible").element_handle()
    # Painted's red is 40 times its step, and its green 20 times its seed.
    late_frame = book.page.wait_for_function(COLOUR_ONCE_RED, arg=video)
    assert late_frame.json_value()[1:] == pytest.approx([40, 100], abs=12)
    screenshot(book.page, f"{name}-episodes")
    dashboard.get_by_role("tab", name="Overview").click()


def export(book):
    with book.page.expect_download() as download:
        button(book.dashboard(0), "Export report").click()
    download.value.save_as(path := book.folder / "report.html")
    return path


def end_training(book):
    assert not (book.folder / "trained").exists()
    book.touch("go on 3")
    book.wait_for_file("trained")


def check_labels(book, are_light):
    book.page.wait_for_function(LABELS_ARE, arg=[plot(book.dashboard(0), "returns").element_handle(), are_light])


def check_study(book):
    expect(book.cell(2).locator(".rl-scores tbody td").first).to_contain_text("12.0")
    expect(plot(book.cell(2), "curves")).to_be_visible()


def check_summaries_are_hidden(book):
    expect(book.cell(0).locator(".rl-saved")).to_be_attached()
    expect(book.page.locator(".rl-saved:visible, .rl-static:visible")).to_have_count(0)


def check_no_longer_live(book):
    expect(book.dashboard(0)).to_contain_text("No longer live")
    expect(button(book.dashboard(0), re.compile("Evaluate now|Export report"))).to_have_count(0)


def end_with_a_study_in_the_dark(book, name):
    end_training(book)
    book.run(2)
    check_study(book)
    check_summaries_are_hidden(book)
    book.use_theme("dark")
    check_labels(book, are_light=True)
    screenshot(book.page, f"{name}-dark")


def test_notebook_7(notebook, open_report):
    book = notebook(SET_UP, "train()", STUDY, front_end=Notebook7)
    book.run(0), book.start(1)
    watch_click_and_replay(book, "notebook7")
    assert trace(open_report(export(book)), "returns", "mean") == MEANS
    end_with_a_study_in_the_dark(book, "notebook7")

    book.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    check_no_longer_live(book)
    check_summaries_are_hidden(book)
    assert trace(book.dashboard(0), "returns", "mean") == MEANS
    screenshot(book.page, "notebook7-restarted")


@pytest.mark.timeout(240)
@pytest.mark.parametrize("browser", ["firefox"], indirect=True)
def test_firefox(notebook, open_report, tmp_path):
    book = notebook(SET_UP, "train()", STUDY)
    book.run(0), book.start(1)
    watch_click_and_replay(book, "firefox")
    # Firefox gives a link's download no id, so Playwright has no event for it.
    button(book.dashboard(0), "Export report").click()
    (path,) = book.wait_until(lambda: [each for each in tmp_path.glob("downloads/*.html") if each.stat().st_size])
    end_with_a_study_in_the_dark(book, "firefox")

    report = open_report(path)
    assert trace(report, "returns", "mean") == MEANS
    expect(plot(report, "returns").locator(".scatterlayer .point").first).to_be_visible()
    report.wait_for_function("() => document.querySelector('video').videoWidth === 48")
    screenshot(report, "firefox-report")


def test_voila_with_training_in_a_buttons_callback(notebook, open_report):
    begin = "begin = ipywidgets.Button(description='Begin'); begin.on_click(train); begin"
    book = notebook(SET_UP, begin, STUDY, front_end=Voila)
    button(book.page, "Begin").click()
    watch_click_and_replay(book, "voila")
    assert trace(open_report(export(book)), "returns", "mean") == MEANS
    end_training(book)
    check_study(book)
    check_summaries_are_hidden(book)
    assert book.hosts == {"127.0.0.1"}


IN_A_THREAD = """
    def tear():
        policy.bias.data += 100
        open("torn", "w").close()
        while not os.path.exists("mend"):
            time.sleep(0.01)
        policy.bias.data -= 100

    def train_slowly():
        evaluator.tick(100)
        (-policy.bias.sum()).backward()
        optimiser.step(tear)
        while not os.path.exists("stop"):
            time.sleep(0.01)

    threading.Thread(target=train_slowly, daemon=True).start()
"""


def test_voila_with_training_in_a_thread_whose_update_a_click_interrupts(notebook, lab):
    book = notebook(SET_UP, IN_A_THREAD, front_end=Voila, color_scheme="dark")
    dashboard = book.dashboard(0)
    wait_for_points(dashboard, "returns", "mean", 1)
    book.wait_for_file("torn")
    button(dashboard, "Evaluate now").click()
    export(book)  # commands keep their order, so the idle kernel has had the click
    book.touch("mend")
    wait_for_points(dashboard, "returns", "mean", 2)
    assert trace(dashboard, "returns", "mean") == [3, 6]
    check_labels(book, are_light=True)
    screenshot(book.page, "voila-dark")

    lab.stop_kernels()
    check_no_longer_live(book)
