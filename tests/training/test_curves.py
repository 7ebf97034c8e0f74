"""Scalars from tick: kept whole, stored, and thinned for display."""

import gc
import json
import shutil
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rleval_nb import load_run
from rleval_nb.records import Training
from rleval_nb.run import outbox, outlines, store
from rleval_nb.training import transfers
from rleval_nb.view.feed import Feed
from tests.helpers import PATIENCE, Countdown, linear
from tests.page import Page
from tests.programs import output_of
from tests.synthetic import journal_of


def rows(run, **options):
    return [tuple(each) for each in run.training(**options).itertuples(index=False)]


def test_numbers_tensors_and_a_loss_modules_output(evaluator_for, tmp_path):
    evaluator, weight = (
        evaluator_for(Countdown, linear(), run_dir=tmp_path, every=10),
        torch.ones(2, requires_grad=True),
    )
    held = weakref.ref(hidden := weight * 3)
    evaluator.tick(
        0, scalars={"loss": (hidden * hidden).sum(), "lr": np.float32(0.5), "on": [weight, weight], "none": None}
    )
    del hidden
    evaluator.tick(2**60, scalars=TensorDict({"error": torch.arange(4), "loss": {"actor": torch.tensor(torch.inf)}}))
    assert held() is None and evaluator.wait() is None and [each.step for each in evaluator.run.results] == [2**60]
    expected = [(0, "loss", 18), (0, "lr", 0.5), (0, "on", 1), (2**60, "error", 1.5), (2**60, "loss/actor", np.inf)]
    assert rows(evaluator.run) == rows(load_run(tmp_path)) == expected
    assert load_run(tmp_path).figure("loss").data[-1].y == (18,)


def test_a_value_that_is_no_number_is_left_out_and_said_once(evaluator_for):
    evaluator = evaluator_for(Countdown, linear())
    with pytest.warns(RuntimeWarning, match=r"scalars\['phase'\] is left out.*a str") as caught:
        for step in range(3):
            evaluator.tick(step, scalars={"phase": "warm-up", "loss": 1})
    assert len(caught) == 1 and len(rows(evaluator.run)) == 3
    with pytest.warns(RuntimeWarning, match="more than 256 names"):
        evaluator.tick(4, scalars={f"x{i}": i for i in range(300)})
    with pytest.raises(TypeError, match="scalars must map names"):
        evaluator.tick(5, scalars=[1.0])


def test_steps_that_go_back_leave_an_earlier_attempt(evaluator_for, tmp_path):
    first = evaluator_for(Countdown, linear(), run_dir=tmp_path)
    for step in (10, 20, 20, 30):
        first.tick(step, scalars={"x": 1})
    state = first.state_dict()
    first.tick(40, scalars={"x": 1})
    second = evaluator_for(Countdown, linear(), run_dir=tmp_path)
    second.load_state_dict(state)
    second.tick(50, scalars={"x": 2})
    assert [step for step, *_ in rows(second.run)] == [10, 20, 20, 30, 50]
    second.tick(20), second.tick(25, scalars={"x": 3}), second.shutdown()
    run = load_run(tmp_path)
    assert rows(run) == [(10, "x", 1), (25, "x", 3)] and len(rows(run, earlier=True)) == 7
    earlier, _, line = run.figure("x").data
    assert (earlier.x, line.y) == ((40, None, 20, 20, 30, 50), (1, 3))


def test_saying_where_a_run_resumes_takes_no_points_away(evaluator_for, tmp_path):
    evaluator_for(Countdown, linear(), run_dir=tmp_path).tick(300, scalars={"x": 1})
    (evaluator := evaluator_for(Countdown, linear(), run_dir=tmp_path)).tick(300)
    assert rows(evaluator.run) == [(300, "x", 1)]


def test_tick_does_not_wait_for_the_disk_and_a_reader_follows_by_itself(evaluator_for, tmp_path, monkeypatch):
    monkeypatch.setattr(outbox, "STORE_SECONDS", (0, 0))
    evaluator, write = evaluator_for(Countdown, linear(), run_dir=tmp_path), store.Store.write
    entered, opened, written = threading.Event(), threading.Event(), threading.Event()

    def held(*arguments):
        entered.set()
        assert opened.wait(PATIENCE)
        write(*arguments), written.set()

    monkeypatch.setattr(store.Store, "write", held)
    evaluator.tick(1, scalars={"x": 1})
    assert entered.wait(PATIENCE)
    evaluator.tick(2, scalars={"x": 2})
    assert not evaluator.should_stop(patience=3) and evaluator.run.latest is evaluator.run.stop_reason is None
    opened.set()
    assert written.wait(PATIENCE) and rows(load_run(tmp_path))[0] == (1, "x", 1)


def test_a_script_that_just_ends_has_stored_its_curves(tmp_path):
    code = """
        import sys
        from rleval_nb import Evaluator

        def train():
            Evaluator("CartPole-v1", act=lambda observation: 0, run_dir=sys.argv[1]).tick(3, scalars={"x": 4})

        train()
    """
    output_of(code, tmp_path)
    assert rows(load_run(tmp_path)) == [(3, "x", 4)]


def test_a_long_run_is_whole_in_little_memory_and_its_views_keep_the_spikes(evaluator_for, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_READ_BYTES", 2**20)
    evaluator, sizes = evaluator_for(Countdown, linear(), run_dir=tmp_path / "run"), []
    page = Page(evaluator)
    page.widget.observe(lambda change: sizes.append(len(change["new"])), "_update")

    def train(start, end):
        for step in range(start, end):
            spike = {77_777: 1e6, 88_888: -1e6, 99_999: np.nan}.get(step, step % 7 / 7)
            evaluator.tick(step, scalars={"a": spike, "b": 1.5, "c": step, "d": 0.1, "e": -step / 3})
        evaluator.wait()

    train(0, 100_000)
    tracemalloc.start()
    train(100_000, 150_000)
    gc.collect()
    grown, _ = tracemalloc.get_traced_memory(), tracemalloc.stop()
    assert grown[0] < 2e6  # the points are 4 MB
    shutil.rmtree(tmp_path / "run")
    evaluator.shutdown()
    run = load_run(tmp_path / "run")
    assert run.training().query("name == 'c'").value.tolist() == list(range(150_000)) and max(sizes) < 10_000
    extremes, mean, broken = run.figure("a").data
    points = dict(zip(extremes.x, extremes.y, strict=True))
    assert (points[77_777], points[88_888], broken.x) == (1e6, -1e6, (99_999,)) and len(mean.x) <= 512


@settings(max_examples=25)
@given(st.lists(st.integers(1, 1_500), min_size=1, max_size=6), st.integers(0, 9))
def test_an_outline_sums_up_its_stretches_and_a_page_gets_it_in_parts(sizes, seed):
    values, history = np.random.default_rng(seed).normal(size=sum(sizes)), journal_of().history
    feed, page = Feed(history), {}
    feed.everything()
    for steps in np.split(np.arange(len(values)), np.cumsum(sizes)[:-1]):
        history.add(Training("x", steps, values[steps]))
        while feed.is_behind:
            for part in json.loads(json.dumps(feed.news())).get("training", ()):
                page.setdefault(part["edition"], [])[part["start"] :] = part["stretches"]
    outline = history.training["x"].outline()
    groups = [values[start : start + outline.size] for start in range(0, len(values), outline.size)]
    found = outline.stretches[:, [outlines.LOW, outlines.HIGH, outlines.SUM]]
    assert found == pytest.approx(np.array([[each.min(), each.max(), each.sum()] for each in groups]))
    assert len(groups) <= 513 and page[outline.edition] == Feed(history).everything()["training"][0]["stretches"]


def test_what_is_on_a_device_is_read_in_order_once_it_has_arrived(evaluator_for, monkeypatch):
    class Mark:
        has_arrived, waits = False, 0

        def query(self):
            return Mark.has_arrived

        def synchronize(self):
            Mark.waits += 1

    monkeypatch.setattr(transfers, "is_elsewhere", torch.is_tensor)
    monkeypatch.setattr(transfers.Transfer, "_mark", staticmethod(lambda device: Mark()))
    evaluator, loss = evaluator_for(Countdown, linear()), torch.tensor(1.0)
    batch = TensorDict({"next": {"reward": torch.ones(2, 1), "done": torch.tensor([[False], [True]])}}, [2])
    evaluator.tick(1, batch, {"loss": loss})
    loss += 1
    batch["next", "reward"] *= 2
    evaluator.tick(2, scalars={"loss": 7})
    Mark.has_arrived = True
    evaluator.tick(3, batch, {"loss": loss})
    assert Mark.waits == 0
    assert sorted(rows(evaluator.run)) == [
        (1, "loss", 1),
        (1, "return", 2),
        (2, "loss", 7),
        (3, "loss", 2),
        (3, "return", 4),
    ]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_tick_never_waits_for_cuda(evaluator_for):
    evaluator, loss = evaluator_for(Countdown, linear()), torch.ones(3, device="cuda", requires_grad=True)
    batch = TensorDict({"next": {"reward": torch.ones(2, 1), "done": torch.tensor([[False], [True]])}}, [2]).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in (1, 2):
            evaluator.tick(step, batch, {"loss": loss * step})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows(evaluator.run) == [(1, "return", 2), (1, "loss", 1), (2, "return", 2), (2, "loss", 2)]


@pytest.mark.parametrize("scalars", [None, {"loss": 1.0}])
def test_a_tick_at_step_zero_evaluates_nothing(evaluator_for, scalars):
    evaluator = evaluator_for(Countdown, linear(), every=10, num_trajectories=2)
    for step in (0, 10, 0):  # the last is a loop that starts again
        evaluator.tick(step, scalars=scalars)
        evaluator.wait()
    assert [result.step for result in evaluator.run.results] == [10]
    assert evaluator.evaluate().step == 0
