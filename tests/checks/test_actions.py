"""Actions are whole where they must be, counted from the space's start, inside it, and not masked out."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from tensordict import TensorDict
from torchrl.data import Binary
from torchrl.envs import GymWrapper, TransformedEnv

from rleval_nb import EvaluationError
from tests.helpers import KINDS, Acting, Countdown, Opaque, Unknown, batched, codes, only, wrapped


def paying(space, **members):
    """Lasts ``2 + seed`` steps, and pays the sum of the action."""

    class Paying(Countdown):
        def __init__(self):
            super().__init__()
            self.action_space = space

        def step(self, action):
            return *super().step([np.sum(action)])[:4], self.info()

        def reset(self, **options):
            return super().reset(**options)[0], self.info()

        def info(self):
            return {}

    return type("Paying", (Paying,), members)


def always(*values):
    return Acting(lambda _, x: torch.tensor(values).expand(len(x), -1))


@pytest.mark.parametrize(
    "space", [Discrete(2), MultiDiscrete([3, 3]), MultiDiscrete([3, 4]), MultiBinary(2), Box(0, 5, (2,), int)], ids=str
)
def test_a_fraction_is_not_cut_to_a_whole_action(evaluate, space):
    zeros = [0.0] * len(space.shape)
    with pytest.raises(EvaluationError, match=r"'action' is 0.9, where the env takes whole numbers"):
        evaluate(paying(space), always(0.9, *zeros), num_trajectories=2)
    assert evaluate(paying(space), always(1.0, *zeros), num_trajectories=2).returns.tolist() == [2, 3]


@pytest.mark.parametrize("kind", [*KINDS, "fast"])
def test_scores_count_from_the_start_of_the_space(evaluate, kind):
    result = evaluate(partial(batched, kind, paying(Discrete(3, start=5))), always(0.0, 0.0, 1.0), num_trajectories=2)
    assert (result.returns.tolist(), result.warnings) == ([14, 21], [])


@pytest.mark.parametrize("one_hot", [False, True])
def test_a_whole_number_is_the_action_itself(evaluate, one_hot):
    def make_env():
        base = GymWrapper(paying(Discrete(3, start=-1))(), categorical_action_encoding=not one_hot)
        return TransformedEnv(base, Opaque())

    assert evaluate(make_env, always(-1), num_trajectories=2).returns.tolist() == [-2, -3]


@pytest.mark.parametrize(
    ("space", "action"), [(Discrete(3, start=1), (0,)), (MultiDiscrete([2, 9]), (2, 2)), (MultiBinary(2), (0, 2))]
)
def test_a_discrete_action_outside_its_space_is_a_warning(evaluate, space, action):
    text = only(evaluate(paying(space), always(*action), num_trajectories=2).warnings)
    assert "in 5 of 5 steps" in text and text.endswith("[action-outside]")


def test_an_action_outside_its_box_is_a_note_that_counts_live_steps_only(evaluate):
    env, step = paying(Box(-2, 2, (1,))), Acting(lambda _, x: x[:, :1])
    assert evaluate(env, step, num_trajectories=2).notes == []  # the shorter row goes no further
    assert "-2 to 2, in 3 of 14 steps, as far as 4 in size" in only(evaluate(env, step, num_trajectories=4).notes)


def mask(env):
    return np.array([True, env.steps != 1, True])


MASKED = {
    "info": paying(Discrete(3), info=lambda env: {"action_mask": mask(env)}),
    "method": paying(Discrete(3), action_masks=mask),
}


@pytest.mark.parametrize("kind", ["raw", "general", "AsyncVectorEnv"])
@pytest.mark.parametrize("source", MASKED)
def test_a_masked_action_is_counted(evaluate, kind, source):
    env = partial(batched, kind, MASKED[source])
    assert "in 2 of 5 steps" in only(evaluate(env, always(0.0, 1.0, 0.0), num_trajectories=2).notes)
    assert evaluate(env, always(1.0, 0.0, 0.0), num_trajectories=2).notes == []


def test_a_mask_among_the_entries(evaluate):
    class Masking(Unknown):
        def transform_observation_spec(self, spec):
            spec["action_mask"] = Binary(3, dtype=torch.bool)
            return spec

        def _reset(self, _, outcome):
            return self._call(outcome)

        def _call(self, outcome):
            return outcome.update(TensorDict(action_mask=torch.tensor([True, False, True])))

    def make_env():
        return TransformedEnv(GymWrapper(paying(Discrete(3))()), Masking())

    assert codes(evaluate(make_env, wrapped(always(0.0, 1.0, 0.0)), num_trajectories=2).notes) == ["masked-action"]


def test_an_action_without_rows_is_refused_unless_there_is_only_one(evaluate):
    env, policy = paying(Discrete(3)), Acting(lambda _, x: x.argmax() * 0 + 1)
    with pytest.raises(EvaluationError, match=r"shape \(\) for 2 episodes.*num_envs=1"):
        evaluate(env, policy, num_trajectories=2)
    result = evaluate(env, policy, num_trajectories=2, num_envs=1)
    assert (result.returns.tolist(), result.notes) == ([2, 3], [])
