"""Each planted fault is found and named, and a healthy run raises no alarm."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import VecNorm, VecNormV2

from rleval_nb import EvaluationError
from tests.helpers import Countdown, gaussian_actor, linear, normalised_pendulum, only, pendulum, trained, transformed
from tests.page import Page

NAMES = {"observation": ["calm", "odd", "other"]}


def noise(mean=0.0, spread=1.0):
    """An env whose feature 'odd' has this mean and spread. The others are standard normal."""

    class Noise(Countdown):
        def observe(self):
            return self.np_random.normal([0, mean, 0], [1, spread, 1]).astype(np.float32)

    return lambda **options: transformed(VecNormV2(["observation"], **options), env=Noise)


def fed(env, samples, mean=0.0, spread=1.0, batch=1):
    """Gives the env's normaliser this many samples, faster than stepping would."""
    norm = env.transform[0]
    norm.reduce_batch_dims = True
    for chunk in torch.normal(torch.tensor([0, mean, 0]).expand(samples, 3), torch.tensor([1, spread, 1])).split(batch):
        norm._step(None, TensorDict(observation=chunk, batch_size=len(chunk)))
    return env


@pytest.fixture
def diagnose(evaluate):
    def run(training, evaluation=(0.0, 1.0), samples=2000, batch=50, **options):
        env = fed(noise()(**options), samples, *training, batch=batch)
        return evaluate(noise(*evaluation), linear(), train_env=env, feature_names=NAMES)

    return run


@pytest.mark.parametrize("value", [0.0, 9.81])
def test_a_constant_feature_is_a_note_until_evaluation_changes_it(diagnose, value):
    same = diagnose((value, 0.0), (value, 0.0))
    assert not same.warnings and only(same.notes).startswith("'observation' feature odd")
    assert "constant in training" in same.notes[0] and "floor" in same.notes[0]
    for evaluation in ((value + 1, 0.0), (value, 2.0)):
        text = diagnose((value, 0.0), evaluation).warnings[0]
        assert text.startswith("'observation' feature odd") and text.endswith("[constant-feature]")


def test_a_small_spread_under_a_large_eps_is_no_constant(diagnose):
    result = diagnose((0.0, 0.01), (0.0, 0.01), eps=0.1)
    assert not result.warnings and not result.notes


def test_a_count_that_decays_is_not_too_few_samples(evaluate):
    def make_env():
        return pendulum(VecNorm(["observation"], decay=0.9))

    result = evaluate(make_env, gaussian_actor(), train_env=trained(make_env(), 100), num_trajectories=1, max_steps=2)
    assert result.normalizers[0].count == pytest.approx(10, abs=0.01)
    assert "too few" not in "".join(result.warnings + result.notes)


def test_inputs_far_outside_the_training_range(diagnose):
    text = only(diagnose((0.0, 1.0), (40.0, 1.0)).warnings)
    assert text.startswith("'observation' feature odd") and "far outside" in text


def test_too_few_samples(diagnose):
    assert "'observation', all features (env.transform[0]): too few samples (5)" in only(
        diagnose((0.0, 1.0), samples=5).warnings
    )


def test_float32_cancellation(diagnose):
    text = only(diagnose((1e4, 0.1), (1e4, 0.1), samples=3000, batch=1, decay=0.99).warnings)
    assert text.startswith("'observation' feature odd") and "float32 cancellation" in text


def test_a_scale_that_has_turned_nan_gives_no_number(evaluate):
    env = fed(noise()(decay=1.0), 100, 1e4, 0.1, 50)
    env.transform[0]._var["observation"][1] = 9.99e7  # below the square of the mean, as rounding can leave it
    with pytest.raises(EvaluationError, match=r"not finite for feature \[1\].*float32 cancellation"):
        evaluate(noise(), linear(), train_env=env)


def test_an_applied_scale_far_above_the_datas_own(diagnose):
    result = diagnose((10.0, 1.0), (10.0, 1.0))
    text = only(result.warnings)
    assert text.startswith("'observation' feature odd") and "times the data's own" in text
    assert result.normalizers[0].scale[1] == pytest.approx((1 + 100 * 0.9999**2000) ** 0.5, rel=0.02)
    assert result.normalizers[0].data_scale[1] == pytest.approx(1, rel=0.05)


def test_what_is_normal_early_in_training_is_a_quiet_note(diagnose):
    result = diagnose((10.0, 1.0), (10.0, 1.0), samples=200)
    assert not result.warnings and "too few samples" in result.notes[0] and "data's own" in result.notes[1]


@pytest.mark.parametrize("frozen", [False, True])
def test_statistics_that_stand_still_while_training_advances(evaluator_for, frozen):
    env = fed(noise()(), 2000, batch=50)
    env.transform[0].frozen = frozen
    evaluator = evaluator_for(noise(), linear(), train_env=env)
    assert not evaluator.evaluate(step=1000).warnings and not evaluator.evaluate(step=1000).warnings
    result = evaluator.evaluate(step=2000)
    assert "stand still" in only(result.notes if frozen else result.warnings)
    assert not (result.warnings if frozen else result.notes)


@pytest.mark.parametrize("task", ["Pendulum-v1", "CartPole-v1"])
def test_a_healthy_run_raises_no_alarm(evaluator_for, task):
    def make_env():
        return transformed(VecNormV2(["observation"]), env=lambda: gym.make(task))

    env = make_env()
    policy = gaussian_actor() if task == "Pendulum-v1" else torch.nn.Linear(4, 2)
    evaluator = evaluator_for(make_env, policy, train_env=env)
    env.set_seed(0)
    for step in range(400, 2001, 400):
        env.rollout(400, break_when_any_done=False)
        result = evaluator.evaluate(step=step)
        assert result.warnings == []
    assert result.notes == []


def test_the_wrong_number_of_feature_names_is_pointed_out(evaluate):
    result = evaluate(
        normalised_pendulum,
        gaussian_actor(),
        train_env=trained(normalised_pendulum(), 50),
        feature_names=["a"],
        max_steps=2,
    )
    assert "1 names for 'observation', which has 3" in result.warnings[0]


@pytest.mark.parametrize("collects", [True, False])
def test_a_click_between_collecting_and_the_tick_is_not_taken_for_a_standstill(evaluator_for, collects):
    env = fed(noise()(), 2000, batch=50)
    evaluator = evaluator_for(noise(), linear(), train_env=env, every=1000, busy_policy="queue")
    page = Page(evaluator)
    evaluator.tick(1000)
    if collects:
        fed(env, 50, batch=50)
    page.send("evaluate"), page.send("evaluate")
    evaluator.tick(2000), evaluator.wait()
    assert [result.step for result in evaluator.run.results] == [1000, 1000, 1000, 2000]
    assert ["stand still" in text for text in evaluator.run.latest.warnings] == ([] if collects else [True])
