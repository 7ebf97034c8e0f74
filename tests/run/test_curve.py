"""The one curve of a run, its final score, and its tags."""

import numpy as np
import pytest
import torch

from rleval_nb import EvaluationError, cli, compare, load_run
from tests.helpers import Countdown, lengths, linear, transformed
from tests.run.folders import score, steps


def drawn(run, name="mean"):
    return [x for trace in run.figure("returns").data if trace.name == name for x in trace.x]


@pytest.mark.parametrize("reopens", [False, True])
@pytest.mark.parametrize(
    ("legs", "curve", "earlier"),
    [
        ([(1, 2, 3, 4), (3, 4, 5)], [1, 2, 3, 4, 5], [3, 4]),
        ([(1, 2, 3), (1, 2)], [1, 2], [1, 2, 3]),
        ([(1, 2), (5, 6)], [1, 2, 5, 6], []),
        ([(10, 20, 30), (15, 25, 35), (30,)], [10, 15, 25, 30], [20, 30, None, 35]),
    ],
)
def test_results_from_the_step_gone_back_to_become_an_earlier_attempt(stored, tmp_path, legs, curve, earlier, reopens):
    evaluator = stored()
    for leg in legs:
        evaluator = stored() if reopens else evaluator
        last = [evaluator.evaluate(step=step) for step in leg][-1]
    for run in (evaluator.run, load_run(tmp_path)):
        assert (drawn(run), drawn(run, "earlier attempts"), run.final) == (curve, earlier, last)
        assert run.to_pandas().query("on_curve")["step"].unique().tolist() == curve
        assert len(run.results) == sum(map(len, legs))


def test_going_back_counts_from_the_tick_and_not_from_the_next_evaluation(stored):
    first = stored()
    for step in (100, 200, 300):
        first.evaluate(step=step)
    resumed = stored(every=1_000)
    resumed.tick(150), resumed.tick(1_000), resumed.wait()
    assert drawn(resumed.run) == [100, 1_000]


def test_going_back_to_the_very_step_of_the_last_result(stored):
    evaluator = stored(every=100, busy_policy="queue")
    evaluator.evaluate(step=50)
    for step in (*range(50, 400, 50), 300, 350, 400):
        evaluator.tick(step)
    evaluator.wait()
    assert (drawn(evaluator.run), drawn(evaluator.run, "earlier attempts")) == ([50, 100, 200, 300, 400], [300])


def test_an_evaluation_that_fails_goes_back_too(stored):
    score(evaluator := stored(), 1, 2, 3)
    with pytest.raises(EvaluationError):
        score(evaluator, float("nan"), first_step=2)
    evaluator.evaluate(step=4)
    assert drawn(evaluator.run) == [1, 4]


@pytest.mark.parametrize("lost", [(3,), (3, 4)])
def test_a_checkpoints_own_result_stays_on_the_curve(stored, lost):
    evaluator = stored(every=1, busy_policy="queue")
    evaluator.tick(1), evaluator.tick(2), evaluator.wait()
    checkpoint = evaluator.state_dict()
    score(evaluator, *lost, first_step=3)
    evaluator.load_state_dict(checkpoint)
    evaluator.tick(2), evaluator.tick(9), evaluator.wait()
    assert drawn(evaluator.run) == [1, 2, 9]


def test_a_checkpoint_of_counted_steps(stored):
    (evaluator := stored()).evaluate()
    checkpoint = evaluator.state_dict()
    evaluator.evaluate(), evaluator.load_state_dict(checkpoint), evaluator.evaluate()
    assert drawn(evaluator.run) == [0, 1]


@pytest.mark.parametrize(("step", "curve"), [(300, [100, 200, 300]), (400, [100, 200, 300, 400]), (100, [0, 100])])
def test_a_look_at_a_continued_run_moves_nothing_until_training_goes_on(stored, tmp_path, step, curve):
    earlier = stored()
    final = [earlier.evaluate(step=each) for each in (100, 200, 300)][-1]
    look = (evaluator := stored()).evaluate()
    run = load_run(tmp_path)
    assert (run.final.id, drawn(run, "off the curve")) == (final.id, [0]) and "Pass step=" in look.notes[0]
    evaluator.evaluate(step=step)
    assert drawn(run) == curve


def test_scoring_a_snapshot_moves_neither_the_curve_nor_the_final_score(stored, tmp_path, capsys):
    evaluator, other = stored(), stored(run_dir=None)
    first, last = score(evaluator, 3, 1)
    score(other, 3, 1)
    again = evaluator.evaluate(evaluator.run.snapshot(first))
    ahead = evaluator.evaluate(evaluator.run.snapshot(first), step=50)
    run = load_run(tmp_path)
    assert (run.final, run.latest, drawn(run), drawn(run, "off the curve")) == (last, ahead, [1, 2], [1, 50])
    assert not again.notes and ahead.notes[0].endswith("[off-curve]") and "Final: 3.00" in repr(run)
    with pytest.warns(UserWarning, match="few-runs"):
        assert compare([run], [other.run]).difference == 0
    cli.main(["show", str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[1].split()[3:5] == ["2", "3.00"]
    assert evaluator.evaluate().step == 2


def test_a_run_of_nothing_but_snapshots_has_a_curve_by_step(stored):
    source, evaluator = stored(run_dir=None), stored()
    snapshots = [source.run.snapshot(result) for result in score(source, 1, 2, 3)]
    for index in (2, 0, 1, 0):
        evaluator.evaluate(snapshots[index])
    assert (drawn(evaluator.run), evaluator.run.final.mean) == ([1, 2, 3], 9)


def test_the_views_say_when_the_best_is_from_an_earlier_attempt(stored, tmp_path):
    evaluator = stored()
    score(evaluator, 1, 9)
    assert "earlier attempt" not in repr(evaluator)
    score(evaluator, 2)
    assert evaluator.run.best.mean == 27 and "step 2; from an earlier attempt" in repr(evaluator)
    assert "best, from an earlier attempt" in evaluator.run.to_html(tmp_path / "report.html").read_text()
    (other := stored(seed=7)).evaluate(evaluator.snapshot())
    assert "off the curve, under other settings" in repr(other)


class TwoPays(Countdown):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"won": True}


def test_a_confirmation_has_its_results_settings(evaluator_for, tmp_path):
    def on(env=TwoPays, **options):
        return evaluator_for(env, linear(), run_dir=tmp_path, num_trajectories=2, **options)

    result = on(max_steps=3, success_key="won", seed=5).evaluate()
    evaluator = on(max_steps=1, exploration_type="random")
    assert "eval/success_rate" not in evaluator.evaluate()
    confirmation = evaluator.confirm(result, 5)
    assert confirmation.returns.tolist() == np.minimum(lengths(5, 1_000_005), 3).tolist()
    assert confirmation.settings == {**result.settings, "seed": 1_000_005, "num_trajectories": 5}
    assert confirmation["eval/success_rate"] == 1 and "eval/success_rate" not in evaluator.evaluate()
    with pytest.raises(EvaluationError, match="from the env TwoPays, and this evaluator's is Countdown"):
        on(transformed).confirm(result)


def test_tags_are_stored_and_stay_until_others_are_given(stored, tmp_path):
    stored(tags={"algo": "<b>ppo", "seed": np.int64(1), "lr": torch.tensor(0.5)}).run.tags.clear()
    assert stored().run.tags == load_run(tmp_path).tags == {"algo": "<b>ppo", "seed": 1, "lr": 0.5}
    assert "algo</span> &lt;b&gt;ppo" in load_run(tmp_path).to_html(tmp_path / "report.html").read_text()
    assert stored(tags={}).run.tags == {} and steps(load_run(tmp_path)) == []
