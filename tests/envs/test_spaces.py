"""Every Gymnasium space, for observations and for actions, against a plain loop."""

import copy
import zlib
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorStack
from tensordict.nn import TensorDictModule
from torchrl.envs import GymWrapper, RewardSum, TransformedEnv
from torchrl.modules import RandomPolicy

from rleval_nb import EvaluationError, Evaluator
from tests.helpers import Acting, Countdown, batched, codes, lengths, linear

SIZES = st.integers(1, 3)
SHAPES = st.tuples(SIZES) | st.tuples(SIZES, SIZES)
BOXES = st.builds(
    partial(spaces.Box, 0, 9), SHAPES | st.just(()), st.sampled_from([np.float32, np.float64, np.int64, np.uint8])
)
DISCRETES = st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3))
ARRAYS = st.one_of(
    BOXES,
    DISCRETES,
    SHAPES.map(spaces.MultiBinary),
    st.integers(1, 3).map(spaces.MultiBinary),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(
            2 + np.arange(np.prod(shape)).reshape(shape), start=np.full(shape, start)
        ),
        SHAPES,
        st.integers(-2, 2),
    ),
)
NAMES = st.sampled_from(["a", "b", "observation", "action", "reward", "done", "next", "x.y"])


def nested(inner):
    return st.one_of(
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(NAMES, inner, min_size=1, max_size=3).map(spaces.Dict),
    )


def any_container(inner):
    return nested(inner) | inner.map(spaces.Sequence) | st.lists(inner, min_size=1, max_size=3).map(spaces.OneOf)


OTHERS = st.one_of(
    st.integers(1, 5).map(spaces.Text),
    BOXES.map(partial(spaces.Sequence, stack=True)),
    st.builds(spaces.Graph, BOXES.filter(lambda box: box.shape), st.none() | DISCRETES),
)
ANY = st.recursive(ARRAYS | OTHERS, any_container, max_leaves=4)


def digest(value, exact=True):
    """Depends on every number in it and, if ``exact``, on each type and shape."""
    if isinstance(value, dict):
        parts = [(name, digest(value[name], exact)) for name in sorted(value)]
    elif isinstance(value, tuple):
        parts = [digest(each, exact) for each in value]
    elif value is None or isinstance(value, str):
        parts = value
    else:
        parts = np.asarray(value).tolist() if exact else np.asarray(value, np.float32).tolist()
    return zlib.crc32(repr((parts, (type(value), getattr(value, "dtype", 0)) if exact else 0)).encode())


def sample(space, seed):
    space = copy.deepcopy(space)
    space.seed(seed)
    return space.sample()


class Echo(gym.Env):
    """Shows samples, and pays a digest of the action."""

    def __init__(self, observation_space, action_space, exact=True):
        self.observation_space, self.action_space, self.exact = observation_space, action_space, exact

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 4)
        return sample(self.observation_space, int(self.np_random.integers(2**31))), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.left, seed = self.left - 1, int(self.np_random.integers(2**31))
        return sample(self.observation_space, seed), digest(action, self.exact) % 1_000, self.left <= 0, False, {}


def by_hand(env, act, seeds):
    returns = []
    for seed in seeds:
        (observation, _), total, done = env.reset(seed=seed), 0, False
        while not done:
            observation, reward, done, _, _ = env.step(act(observation))
            total += reward
        returns.append(total)
    return returns


def played(make_env, policy=None, **options):
    with Evaluator(make_env, policy, num_trajectories=4, seed=5, **options) as evaluator:
        result = evaluator.evaluate()
    assert result.warnings == [] and set(codes(result.notes)) <= {"python-warning"}
    return result.returns.tolist()


@settings(max_examples=60)
@given(ANY, ANY, st.sampled_from([None, 3, "container"]))
def test_act_gets_and_gives_any_space_exactly(observation_space, action_space, rows):
    def act(observation):
        return sample(action_space, digest(observation))

    make = partial(Echo, observation_space, action_space)
    source = (lambda: gym.vector.SyncVectorEnv([make] * 2)) if rows == "container" else make
    assert played(source, act=act, num_envs=rows if rows == 3 else None) == by_hand(make(), act, range(5, 9))


def row_of(values, row):
    if isinstance(values, dict):
        return {name: row_of(each, row) for name, each in values.items()}
    return tuple(row_of(each, row) for each in values) if isinstance(values, tuple) else values[row]


def stacked(space, actions):
    if isinstance(space, spaces.Dict):
        return {name: stacked(each, [action[name] for action in actions]) for name, each in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stacked(each, [action[index] for action in actions]) for index, each in enumerate(space))
    return torch.as_tensor(np.array(actions)) if space.is_np_flattenable and space.shape is not None else actions


@settings(max_examples=40)
@given(ANY, ANY)
def test_a_batched_act_gets_tensors_in_the_spaces_structure(observation_space, action_space):
    def act(observation):
        return sample(action_space, digest(observation, exact=False))

    def act_on_all(observations):
        return stacked(action_space, [act(row_of(observations, row)) for row in range(4)])

    make = partial(Echo, observation_space, action_space, exact=False)
    with Evaluator(make, act=act_on_all, batched=True, num_trajectories=4) as evaluator:
        assert evaluator.evaluate().returns.tolist() == by_hand(make(), act, range(4))


@settings(max_examples=25)
@given(ARRAYS, ARRAYS, st.sampled_from(["raw", "SyncVectorEnv"]))
def test_a_module_plays_any_space_of_arrays(observation_space, action_space, kind):
    def act(observation):
        return sample(action_space, digest(np.ravel(observation), exact=False))

    make = partial(Echo, observation_space, action_space, exact=False)
    module = Acting(lambda self, rows: stacked(action_space, [act(row) for row in rows]))
    assert played(lambda: batched(kind, make), module) == by_hand(make(), act, range(5, 9))


BOX = spaces.Box(0, 9, (2,))


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(3), BOX]),
        spaces.Dict(a=BOX, b=spaces.Discrete(3, start=1)),
        spaces.Dict(a=BOX, b=spaces.Dict(c=spaces.MultiBinary(2), d=BOX)),
        spaces.Dict(a=spaces.Tuple([BOX, spaces.Text(3)]), b=spaces.Graph(BOX, None)),
    ],
    ids=str,
)
def test_a_module_takes_and_gives_one_dict_or_tuple(space):
    def act(observation):
        return sample(space, digest(observation, exact=False))

    def on_all(self, observations):
        return stacked(space, [act(row_of(observations, row)) for row in range(4)])

    make = partial(Echo, space, space, exact=False)
    with Evaluator(make, Acting(on_all), num_trajectories=4) as evaluator:
        assert evaluator.evaluate().returns.tolist() == by_hand(make(), act, range(4))


def test_a_tensordict_policy_and_metrics_fn_get_an_entry_for_each_leaf(evaluate):
    make = partial(Echo, spaces.Tuple([spaces.Discrete(5), spaces.Text(4)]), spaces.Text(9, min_length=0))

    def repeat(td):
        texts = [
            text[:1] * count
            for count, text in zip(td["observation", "0"].tolist(), td["observation", "1"], strict=True)
        ]
        return td.set("action", NonTensorStack(*texts))

    result = evaluate(make, repeat, num_trajectories=4, metrics_fn=lambda td: {"top": td["observation", "0"].max()})
    assert result.returns.tolist() == by_hand(make(), lambda o: o[1][:1] * int(o[0]), range(4))
    assert 0 < result["eval/top"] <= 4 and result.warnings == []
    first = TensorDictModule(lambda x: x[:, None], [("observation", "0")], ["action"])
    make = partial(Echo, spaces.Tuple([spaces.Discrete(3), BOX]), spaces.MultiDiscrete([3]))
    assert evaluate(make, first, num_trajectories=4).returns.tolist() == by_hand(
        make(), lambda o: np.array(o[:1]), range(4)
    )


@pytest.mark.parametrize("kind", ["AsyncVectorEnv", "SameStep", "wrapped"])
def test_vector_envs_give_each_row_its_own_observation(evaluate, kind):
    space = spaces.Dict(a=spaces.MultiDiscrete([3, 4]), b=spaces.Tuple([spaces.Discrete(4, start=2), BOX]))
    make = partial(Echo, space, space, exact=False)

    def act(observation):
        return sample(space, digest(observation, exact=False))

    def source():
        is_wrapped = kind == "wrapped"
        env = batched("SyncVectorEnv" if is_wrapped else kind, make)
        return gym.wrappers.vector.RecordEpisodeStatistics(env) if is_wrapped else env

    assert evaluate(source, act=act, num_trajectories=5).returns.tolist() == by_hand(make(), act, range(5))


def test_actions_are_checked_in_each_leaf(evaluate):
    class Lenient(Echo):
        def step(self, action):
            return super().step(sample(self.action_space, 0))

    make = partial(Lenient, BOX, spaces.Dict(move=BOX, say=spaces.Discrete(2, start=5)))
    result = evaluate(make, act=lambda o: {"move": o, "say": 0})
    assert (
        codes(result.warnings) == ["action-outside"]
        and "'say' was outside the action space, 5 to 6" in result.warnings[0]
    )
    with pytest.raises(EvaluationError, match=r"lacks \['say'\]"):
        evaluate(make, act=lambda o: {"move": o})


def test_a_random_policy_counts_from_the_start(evaluate):
    make = partial(Echo, BOX, spaces.Discrete(2, start=5))
    result = evaluate(make, policy_factory=lambda env: RandomPolicy(env.action_spec), exploration_type="random")
    assert result.warnings == []


def test_a_reward_sum_may_be_among_the_rewards(evaluate):
    result = evaluate(lambda: TransformedEnv(GymWrapper(Countdown()), RewardSum(reward_spec=True)), linear())
    assert result.returns.tolist() == lengths(20)


UNEQUAL = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])


@pytest.mark.parametrize("rows", [2, 4])
def test_a_tuple_action_may_be_one_tensor_with_rows_first_or_a_tuple(evaluate, rows):
    class Paying(Echo):
        def step(self, action):
            observation, _, *rest = super().step(tuple(map(int, action)))
            return observation, action[0] + 10 * action[1], *rest

    def high(observations):
        return (observations > 4).long()

    make = partial(Paying, BOX, UNEQUAL)
    for options in (
        {"policy": Acting(lambda self, x: high(x))},
        {"policy": Acting(lambda self, x: high(x).unbind(1))},
        {"policy": TensorDictModule(high, ["observation"], ["action"])},
        {"act": high, "batched": True},
    ):
        result = evaluate(make, num_trajectories=rows, **options)
        assert result.returns.tolist() == by_hand(make(), lambda o: tuple(o > 4), range(rows))


def test_a_tuple_observation_is_stacked_only_where_torchrl_can(evaluate):
    def seen(space):
        module = Acting(
            lambda self, x: torch.full((len(x), 1), float(x.ndim)) if torch.is_tensor(x) else 0 * x[0][:, :1]
        )
        make = partial(Echo, space, spaces.Box(0, 9, (1,)), exact=False)
        return evaluate(make, module, num_trajectories=2, metrics_fn=lambda td: {"a": td["action"].max()})["eval/a"]

    assert seen(spaces.Tuple([spaces.Tuple([BOX, BOX])] * 2)) == 4
    assert seen(spaces.Tuple([BOX, spaces.Box(0, 5, (2,))])) == 0


@pytest.mark.parametrize("space", [spaces.Dict(u=BOX), spaces.MultiDiscrete([[2, 3]]), spaces.MultiBinary(1)], ids=str)
def test_a_factory_gets_specs_where_torchrl_has_them(evaluate, space):
    def factory(env):
        return TensorDictModule(lambda x: env.action_spec.zero([len(x)]), ["observation"], [env.action_key])

    make, zero = partial(Echo, BOX, space, exact=False), gym.vector.utils.create_empty_array(space, 1)
    result = evaluate(make, policy_factory=factory, num_trajectories=3)
    assert result.returns.tolist() == by_hand(make(), lambda o: row_of(zero, 0), range(3))
