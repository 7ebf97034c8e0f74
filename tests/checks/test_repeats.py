"""An episode is played again, shortcuts meet the real thing, and neither shows in what the user records."""

import itertools
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.monitor import Monitor
from torch import nn
from torchrl.envs import DoubleToFloat, VecNormV2

from rleval_nb.checks import inspection, repeats
from tests.helpers import (
    Acting,
    Countdown,
    Unknown,
    batched,
    codes,
    lengths,
    linear,
    on_path,
    only,
    plain_loop,
    trained,
    transformed,
    wrapped,
)


class Drifting(Countdown):
    """From its step ``late`` on, it pays for each episode that it has had."""

    episodes, late = -1, 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        return super().step(action + self.episodes * (self.steps >= self.late))


@pytest.mark.parametrize("kind", ["raw", "general", "AsyncVectorEnv"])
def test_an_env_that_does_not_repeat_is_named_with_the_step_in_every_result(evaluator_for, kind):
    late = type("Late", (Drifting,), {"late": 4})
    evaluator = evaluator_for(partial(batched, kind, late), linear(), num_trajectories=3, seed=4)
    for result in (evaluator.evaluate(), evaluator.evaluate()):
        assert "the env gave another reward at step 4" in only(result.warnings)
        assert result.provenance["checks"]["It repeats"] == "failed: unrepeatable"


def test_a_policy_that_does_not_repeat_is_named(evaluate):
    calls = itertools.count()
    policy = Acting(lambda _, x: torch.full((len(x), 1), float(next(calls))))
    text = evaluate(Countdown, policy, num_trajectories=1).warnings[-1]
    assert "the policy gave another action at step 0" in text


def test_an_episode_that_ends_at_another_step(evaluate):
    class Longer(Drifting):
        def step(self, action):
            self.steps += 1
            return self.observe(), 0.0, self.steps == 3 + self.episodes, False, {}

    assert "another ending at step 3" in only(evaluate(Longer, linear(), num_trajectories=1).warnings)


class Global(Countdown):
    def step(self, action):
        return super().step(action + np.random.rand())


def test_envs_that_share_a_generator_are_played_alone_with_any_number_of_workers(evaluate):
    expected = [n + np.random.RandomState(seed).rand(n).sum() for seed, n in enumerate(lengths(4))]
    result = evaluate(Global, linear(), num_trajectories=4, backend="process", num_workers=2)
    assert result.returns == pytest.approx(expected) and (result.warnings, codes(result.notes)) == ([], ["shared-rows"])


def test_envs_that_share_state_are_played_alone(evaluate):
    class Shared(Countdown):
        def reset(self, **options):
            Shared.pay = options["seed"]
            return super().reset(**options)

        def step(self, action):
            return super().step(action * Shared.pay)

    result = evaluate(Shared, linear(), num_trajectories=3, num_envs=3)
    assert (result.returns.tolist(), codes(result.notes)) == ([0, 3, 8], ["shared-rows"])


def test_the_costly_checks_run_first_then_now_and_then_and_when_the_set_up_changes(evaluator_for, monkeypatch):
    monkeypatch.setattr(inspection, "PERIOD", 3)
    evaluator = evaluator_for(lambda: transformed(Unknown()), linear(), num_trajectories=1)
    results = [evaluator.evaluate(step=step) for step in range(5)]
    results.append(evaluator.evaluate(step=5, weights_dict={"env.transform[0]": {}}))
    expected = [f"passed at step {step}" for step in (0, 0, 0, 3, 3, 5)]
    assert [result.provenance["checks"]["It repeats"] for result in results] == expected


def test_a_check_that_raises_costs_no_number(evaluate, monkeypatch):
    monkeypatch.setattr(repeats._Trace, "on_action", lambda *_: 1 / 0)
    result = evaluate(Countdown, linear(), num_trajectories=2)
    assert result.returns.tolist() == lengths(2) and "ZeroDivisionError" in only(result.notes)
    assert result.provenance["checks"]["It repeats"] == "could not run"


def test_a_muted_finding_still_shows_as_a_failed_check(evaluate):
    result = evaluate(Drifting, linear(), num_trajectories=1, mute=["unrepeatable"])
    assert not result.warnings and result.provenance["checks"]["It repeats"] == "failed: unrepeatable"


def test_recorders_see_only_the_episodes_that_count(evaluator_for, tmp_path):
    class Tape(Unknown):
        def __init__(self):
            super().__init__()
            self.steps = []

        def _step(self, acted, outcome):
            self.steps.append(1)
            return outcome

        def dump(self, step):
            dumped.append((step, len(self.steps)))
            self.steps.clear()

    def make_env():
        built.append(gym.wrappers.RecordEpisodeStatistics(Monitor(Countdown(), str(tmp_path / "own")), stats_key="s"))
        return transformed(Tape(), env=lambda: built[-1])

    built, dumped = [], []
    evaluator = evaluator_for(make_env, linear(), num_trajectories=3)
    assert evaluator.evaluate(step=1).provenance["checks"]["It repeats"] == "passed at step 1"
    evaluator.evaluate(step=2)
    assert list(only(built).return_queue) == built[0].env.get_episode_rewards() == lengths(3) * 2
    assert len((tmp_path / "own.monitor.csv").read_text().splitlines()) == 2 + 6
    assert dumped == [(1, 9), (2, 9)]


@pytest.mark.parametrize("form", [lambda network: network, wrapped], ids=["plain", "torchrl"])
def test_a_shortcut_that_is_untrue_only_late_gives_way_to_the_real_module(evaluate, monkeypatch, form):
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.clamp(0, 4))
    result = evaluate(Countdown, form(nn.Sequential(linear((1, 0, 0), 0), nn.ReLU())), num_trajectories=5)
    assert result.returns.tolist() == [1, 3, 6, 10, 14] and codes(result.notes) == ["untrue-shortcut"]
    assert result.provenance["path"] == "fast env"


@pytest.mark.parametrize("side", ["observation", "action"])
def test_so_does_one_for_a_transform(evaluate, monkeypatch, side):
    monkeypatch.setattr(DoubleToFloat, "_apply_transform", lambda _, x: x.clamp(max=4).float())
    monkeypatch.setattr(DoubleToFloat, "_inv_apply_transform", lambda _, x: x.clamp(max=4).double())
    keys = {"in_keys": ["observation"]} if side == "observation" else {"in_keys": [], "in_keys_inv": ["action"]}

    def make_env():
        env = Countdown(np.float64 if side == "observation" else np.float32)
        env.action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64 if side == "action" else np.float32)
        return transformed(DoubleToFloat(**keys), env=lambda: env)

    result = evaluate(make_env, linear((1, 0, 0), 0), num_trajectories=5)
    assert result.returns.tolist() == [1, 3, 6, 10, 14] and "DoubleToFloat at env.transform[0]" in only(result.notes)
    assert result.provenance["path"] == "general"


@pytest.mark.parametrize("path", ["fast", "general"])
def test_and_one_for_a_normaliser(evaluate, monkeypatch, path):
    training = trained(transformed(VecNormV2(["observation"], decay=1.0)), 40)
    real = VecNormV2._stateful_norm
    monkeypatch.setattr(VecNormV2, "_stateful_norm", lambda self, data: real(self, data) * 2)
    loc, scale = (getattr(training.transform[0], name)["observation"][0] for name in ("loc", "scale"))
    expected = plain_loop(Countdown, lambda x: 2 * (x[:1] - loc) / scale, range(2))
    result = evaluate(
        lambda: on_path(path, VecNormV2(["observation"])), linear((1, 0, 0), 0), train_env=training, num_trajectories=2
    )
    assert result.returns == pytest.approx(expected, rel=1e-5) and "untrue-shortcut" in codes(result.notes)
