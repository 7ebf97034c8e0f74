"""Which snapshots a run keeps, and what it does with those that are too large or too odd."""

import pickle
import sqlite3

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn
from torchrl.envs import ObservationNorm

from rleval_nb import EvaluationError, load_run
from rleval_nb.run.snapshots import Keepable
from tests.helpers import Countdown, linear, transformed
from tests.page import Page
from tests.run.folders import bias_of, contents, score
from tests.synthetic import evaluation_of, journal_of


@pytest.mark.parametrize("on_disk", [False, True])
def test_an_ordinary_run_keeps_every_snapshot(stored, tmp_path, on_disk):
    evaluator = stored(run_dir=tmp_path if on_disk else None)
    assert [bias_of(evaluator.run, result) for result in score(evaluator, *range(12))] == list(range(12))


@pytest.mark.parametrize(("megabytes", "room"), [(10, 10), (0.001, 200)])
def test_what_does_not_fit_is_thinned_evenly_over_the_steps(megabytes, room):
    journal = journal_of()
    for step in range(1, 601):  # the first three are the best
        journal.add_evaluation(evaluation_of([-step], step), Keepable(None, int(megabytes * 1e6)))
    kept = sorted(journal.history.kept_ids)
    assert len(kept) == room + 4 and kept[:3] == [1, 2, 3] and kept[-1] == 600
    assert np.diff(kept).max() <= 2 * 600 / room


def test_an_earlier_attempt_is_thinned_first():
    journal = journal_of()
    for step in [*range(10), *range(10)]:
        journal.add_evaluation(evaluation_of([journal.history.next_id], step), Keepable(None, 10**7))
    assert len(journal.history.kept_ids) == 13 and journal.history.kept_ids > set(range(11, 21))


def test_reopening_deletes_nothing_and_a_limit_holds_until_another_is_given(stored, tmp_path):
    with stored(keep_best=6, keep_mb=0) as evaluator:
        score(evaluator, *range(10, 0, -1))
    before = contents(tmp_path / "snapshots")
    with stored() as evaluator:
        score(evaluator, 0, first_step=11)
    assert len(before) == len(contents(tmp_path / "snapshots")) == 7
    evaluator = stored(keep_best=1)
    assert len(contents(tmp_path / "snapshots")) == 7
    score(evaluator, 0, first_step=12)
    assert len(contents(tmp_path / "snapshots")) == 2
    with pytest.raises(EvaluationError, match=r"not kept. The nearest that is kept is that of result 1 \(step 1\)"):
        load_run(tmp_path).snapshot(evaluator.run.results[3])


def test_a_baseline_is_pinned_and_the_page_knows_what_is_kept(stored):
    evaluator = stored(run_dir=None, keep_best=0, keep_mb=0)
    page, (first,) = Page(evaluator), score(evaluator, 1)
    page.send("baseline", result=first.id)
    page.wait_for(lambda state: state["run"]["baseline"] == first.id)
    score(evaluator, 2, 3, first_step=2)
    page.wait_for(lambda state: state["run"]["kept"] == [1, 3])
    assert bias_of(evaluator.run, first) == 1


@pytest.mark.parametrize("odd", [torch.eye(3).to_sparse(), torch.ones(2, dtype=torch.complex128)])
def test_a_snapshot_that_no_file_can_hold_costs_a_warning(evaluator_for, tmp_path, odd):
    (policy := linear()).register_buffer("odd", odd)
    evaluator = evaluator_for(Countdown, policy, run_dir=tmp_path, num_trajectories=1)
    first, _ = evaluator.evaluate(step=1), evaluator.evaluate(step=2)
    assert "policy/odd" in first.warnings[0] and first.warnings[0].endswith("[unstored-snapshot]")
    assert [result.mean for result in load_run(tmp_path).results] == [2, 2] and evaluator.confirm(first, 5).mean == 4
    with pytest.raises(EvaluationError, match="safetensors cannot hold"):
        evaluator.snapshot().save(tmp_path / "odd.safetensors")


def test_damaged_weights_are_refused_and_a_live_run_has_a_spare(stored, tmp_path):
    evaluator = stored()
    first, second = score(evaluator, 1, 2)
    one, two = sorted(tmp_path.glob("snapshots/*"))
    two.write_bytes(one.read_bytes())
    one.write_bytes(one.read_bytes()[:-1] + b"\x01")
    for result in (first, second):
        with pytest.raises(RuntimeError, match="damaged: its checksum"):
            load_run(tmp_path).snapshot(result)
    assert bias_of(evaluator.run, first) == 1


class Pixels(Countdown):
    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (40, 40), np.float32)

    def observe(self):
        return np.ones((40, 40), np.float32)


def test_large_statistics_are_whole_in_the_snapshot_and_summarised_in_the_database(evaluator_for, tmp_path):
    loc = torch.arange(1600.0).reshape(40, 40)
    evaluator = evaluator_for(
        lambda: transformed(ObservationNorm(loc, loc + 1, ["observation"], standard_normal=True), env=Pixels),
        nn.Sequential(nn.Flatten(-2), nn.Linear(1600, 1)),
        **{"run_dir": tmp_path, "num_trajectories": 1, "keep_best": 0, "keep_mb": 0},
    )
    returned = evaluator.evaluate(step=1)
    evaluator.trigger_eval(step=2)
    run = load_run(tmp_path)
    for result in (returned, evaluator.wait(), run.final, pickle.loads(pickle.dumps(run.final))):
        assert np.array_equal(result.normalizers[0].loc, loc)
    with pytest.warns(UserWarning, match="summarised-statistics"):
        assert run.results[0].normalizers[0].loc.tolist() == list(range(12, 1600, 25))
    with sqlite3.connect(tmp_path / "run.sqlite") as connection:
        assert connection.execute("SELECT max(length(body) + length(arrays)) FROM events").fetchone()[0] < 6_000
    connection.close()
