"""The form of actions and rewards, which is the same on every path."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import GymWrapper

from rleval_nb import EvaluationError
from tests.helpers import Countdown, lengths, linear, on_path

paths = pytest.mark.parametrize("path", ["fast", "fast env", "general"])


class Answering(nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def forward(self, observation):
        return self.answer(len(observation))


@paths
@pytest.mark.parametrize("answer", [lambda n: torch.full((n,), 2.0), lambda n: {"action": torch.full((n, 1), 2.0)}])
def test_an_action_may_lack_its_last_dimension_or_come_by_name(evaluate, path, answer):
    result = evaluate(lambda: on_path(path), Answering(answer), num_trajectories=3)
    assert result.returns.tolist() == [2 * n for n in lengths(3)]


@paths
@pytest.mark.parametrize(
    ("policy", "text"),
    [
        (Answering(lambda n: torch.ones(n, 4)), r"'action' has shape \(4,\) for each env, where the env takes \(1,\)"),
        (Answering(lambda n: (torch.ones(n, 1),) * 2), "returned 2 values, and the env takes 1"),
        (TensorDictModule(linear(), ["observation"], ["act"]), "wrote no 'action'"),
        (lambda tensordict: tensordict["observation"], "returned a Tensor"),
    ],
)
def test_an_action_of_the_wrong_form_is_refused(evaluate, path, policy, text):
    with pytest.raises(EvaluationError, match=text):
        evaluate(lambda: on_path(path), policy, num_trajectories=3)


def test_a_reward_with_components_gives_their_mean_and_a_warning(evaluate):
    class TwoGoals(Countdown):
        reward_space = gym.spaces.Box(-10, 10, (2,))

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.float32([1, 3]), *rest

    result = evaluate(lambda: GymWrapper(TwoGoals()), linear(), num_trajectories=2)
    assert result.returns.tolist() == [2 * n for n in lengths(2)]
    assert [text.split()[-1] for text in result.warnings] == ["[vector-reward]"]


def test_an_env_instance_runs_alone_with_a_note(evaluate):
    result = evaluate(Countdown(), linear(), num_trajectories=3, num_envs=3)
    assert result.returns.tolist() == lengths(3) and result.notes[0].startswith("num_envs=3 became 1")
