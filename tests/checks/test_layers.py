"""The layers of train_env are held against those of the evaluation env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from torchrl.envs import CatFrames, ClipTransform, DoubleToFloat, GymWrapper, RewardClipping, RewardSum, VecNormV2

from tests.helpers import Countdown, Unknown, batched, codes, linear, only, trained, transformed, wrapped

OBSERVATION = ["observation"]


def mapped(function):
    return wrappers.TransformObservation(Countdown(), function, None)


def scaled(factor):
    return mapped(lambda x: x * factor)


class Shifted(gym.Wrapper):
    def __init__(self, env, shift=1.0):
        super().__init__(env)
        self.shift = shift

    def step(self, action):
        observation, *rest = self.env.step(action)
        observation = observation + np.float32(self.shift)
        return observation, *rest


class Inheriting(Shifted):
    def step(self, action):
        return super().step(action)


class InPlace(gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        np.clip(observation, 0, 1, out=observation)
        return observation, *rest


class Helped(gym.Wrapper):
    def step(self, action):
        return self.shaped(*self.env.step(action))


class Gained(gym.Wrapper):
    def step(self, action):
        return super().step(action * 1.0)


class Logged(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        observation, reward, *rest = result
        self.last = observation
        return (observation, reward * 2, *rest)


class Halved(Unknown):
    def _call(self, outcome):
        outcome["observation"] = outcome["observation"] / 2
        return outcome


class Shaping(Unknown):
    def _step(self, acted, outcome):
        return outcome.set("reward", outcome["reward"] - outcome["observation"][:1])


def clip(high=5.0):
    return ClipTransform(OBSERVATION, low=-5.0, high=high)


@pytest.fixture
def compare(evaluate):
    def run(training, evaluation, policy=None):
        return evaluate(evaluation, policy or linear(), train_env=training, num_trajectories=2)

    return run


@pytest.mark.parametrize(
    ("name", "effect", "make"),
    [
        ("TransformObservation", "observations", lambda: scaled(2)),
        ("ClipAction", "actions", lambda: wrappers.vector.ClipAction(gym.vector.SyncVectorEnv([Countdown]))),
        ("Shifted", "observations", lambda: Shifted(Countdown())),
        ("Inheriting", "observations", lambda: Inheriting(Countdown())),
        ("InPlace", "observations", lambda: InPlace(Countdown())),
        ("Gained", "actions", lambda: Gained(Countdown())),
        ("frame_skip", "actions", lambda: GymWrapper(Countdown(), frame_skip=2)),
        ("ClipTransform", "observations", lambda: transformed(clip())),
        ("Halved", "observations", lambda: transformed(Halved())),
    ],
)
def test_a_layer_that_the_evaluation_env_lacks(compare, name, effect, make):
    result = compare(make(), Countdown)
    assert f"train_env has {name} at" in only(result.warnings) and f"changes the {effect}" in result.warnings[0]
    assert result.provenance["checks"]["The env is training's"] == "failed: missing-layer"
    assert compare(make(), make).provenance["checks"]["The env is training's"] == "passed"


@pytest.mark.parametrize("kind", ["SerialEnv", "ParallelEnv", "AsyncVectorEnv"])
def test_layers_inside_trainings_workers(evaluator_for, kind):
    training = batched(kind, partial(scaled, 2))
    evaluator = evaluator_for(Countdown, linear(), train_env=training, num_trajectories=1)
    training.reset()
    assert codes(evaluator.evaluate().warnings) == ["missing-layer"]
    training.close()


@pytest.mark.parametrize(
    ("training", "evaluation", "text"),
    [
        (lambda: scaled(2), lambda: scaled(3), "func differs"),
        (partial(mapped, lambda x: x / 2), partial(mapped, lambda x: x / 8), "func differs"),
        (lambda: Shifted(Countdown(), 1), lambda: Shifted(Countdown(), 2), "shift is 2 here and 1 there"),
        (lambda: transformed(clip(5.0)), lambda: transformed(clip(9.0)), "high is 9 here and 5 there"),
        (lambda: transformed(clip(), Halved()), lambda: transformed(Halved(), clip()), "in another order"),
        (Countdown, lambda: scaled(2), "which train_env lacks"),
    ],
)
def test_a_layer_that_differs(compare, training, evaluation, text):
    assert text in only(compare(training(), evaluation).warnings)


def test_two_spellings_of_one_formula_agree(compare):
    limit, vector = 10, gym.vector.SyncVectorEnv([Countdown] * 2)
    training = wrappers.vector.TransformObservation(vector, lambda x: np.clip(x, -limit, limit) / 10)
    assert compare(training, partial(mapped, lambda o: o.clip(-10.0, 10.0) * 0.1)).warnings == []
    assert compare(training, partial(mapped, lambda o: o.clip(-10.0, 20.0) * 0.1)).warnings


def test_a_clip_on_the_other_side_of_the_normaliser(compare):
    training = trained(transformed(VecNormV2(OBSERVATION), clip()), 40)
    result = compare(training, lambda: transformed(clip(), VecNormV2(OBSERVATION)))
    assert "a normaliser and ClipTransform in another order" in only(result.warnings)


def test_layers_that_do_not_reach_the_policy_are_left_alone(compare):
    critic_only = CatFrames(2, -1, OBSERVATION, ["history"])
    layers = RewardClipping(0, 1), Shaping(), RewardSum(), DoubleToFloat(), critic_only
    training = transformed(*layers, env=lambda: Helped(Logged(wrappers.RecordEpisodeStatistics(Countdown()))))
    assert compare(training, Countdown, wrapped(linear())).warnings == []


class Centred(gym.ObservationWrapper):
    def __init__(self, env, update=True):
        super().__init__(env)
        self.update, self.mean = update, np.zeros(3, np.float32)

    def observation(self, observation):
        if self.update:
            self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


@pytest.mark.parametrize("update", [True, False])
def test_a_hand_written_normaliser_is_named_whether_it_runs_or_is_frozen(evaluator_for, update):
    training = Centred(Countdown())
    evaluator = evaluator_for(lambda: Centred(Countdown(), update), linear(), train_env=training, num_trajectories=2)
    assert bool(evaluator.evaluate().warnings) == update
    training.reset(seed=3)
    text = evaluator.evaluate().warnings[0]
    assert text.startswith("Centred at env.wrappers[0]") and "'mean'" in text


class Offset(Unknown):
    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(3))

    def _call(self, outcome):
        return outcome.set("observation", outcome["observation"] + self.offset)


def test_a_transforms_buffers_are_fine_while_they_agree_or_are_passed(evaluator_for):
    training = transformed(Offset())
    evaluator = evaluator_for(lambda: transformed(Offset()), linear(), train_env=training, num_trajectories=1)
    assert evaluator.evaluate().warnings == []
    training.transform[0].offset += 1
    assert codes(evaluator.evaluate().warnings) == ["uncaptured-transform"]
    assert evaluator.evaluate(weights_dict={"env.transform[0]": training.transform[0]}).warnings == []
