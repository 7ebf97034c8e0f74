"""Generated stacks of transforms give, on every route, the episodes that TorchRL's own rollout gives."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torchrl import envs as rl
from torchrl.data import Composite, Unbounded
from torchrl.envs.gym_like import BaseInfoDictReader

from rleval_nb import Evaluator
from rleval_nb.adapters import stacks
from tests.helpers import Unknown, wrapped

OBSERVATION, EPISODES, CAP = ["observation"], 5, 7


class Reckoning(Unknown):
    """The user's own: it keeps state, and would be wrong for a batch."""

    def _reset(self, tensordict, tensordict_reset):
        self.total = torch.zeros_like(tensordict_reset["observation"][..., :1])
        return tensordict_reset

    def _step(self, tensordict, next_tensordict):
        self.total = self.total + tensordict["observation"][..., :1]
        return next_tensordict.set("observation", next_tensordict["observation"] + self.total.sin())


class Damping(rl.Transform):
    def __init__(self):
        super().__init__(in_keys=[], out_keys=[], in_keys_inv=["action"], out_keys_inv=["action"])

    def _inv_apply_transform(self, state):
        return state.tanh()


class Stopping(Unknown):
    def _step(self, tensordict, next_tensordict):
        ends = next_tensordict["terminated"] | (next_tensordict["observation"][..., :1] > 0.6)
        return next_tensordict.update({"terminated": ends, "done": ends | next_tensordict["done"]})


class Shaping(Unknown):
    """It changes some rewards, and leaves others as they are."""

    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("reward", next_tensordict["reward"] + next_tensordict["observation"][..., :1].relu())


def joined(key):
    return rl.CatTensors(["observation", key], "observation", del_keys=False)


PIECES = {
    "CatFrames": lambda: [rl.CatFrames(3, -1, OBSERVATION)],
    "padded CatFrames": lambda: [rl.CatFrames(2, -1, OBSERVATION, padding="constant", padding_value=0.5)],
    "TimeMaxPool": lambda: [rl.TimeMaxPool(OBSERVATION, T=2)],
    "reshape": lambda: [rl.UnsqueezeTransform(-1, in_keys=OBSERVATION), rl.FlattenObservation(-2, -1, OBSERVATION)],
    "clip": lambda: [rl.ClipTransform(OBSERVATION, low=-0.5, high=0.7)],
    "rename": lambda: [rl.RenameTransform(OBSERVATION, ["moved"]), rl.CatTensors(["moved"], "observation")],
    "target": lambda: [rl.TargetReturn(1.0), joined("target_return")],
    "norm": lambda: [rl.ObservationNorm(0.1, 0.8, in_keys=OBSERVATION)],
    "count": lambda: [rl.StepCounter(5), joined("step_count")],
    "track": lambda: [rl.InitTracker(), joined("is_init")],
    "own state": lambda: [Reckoning()],
    "own actions": lambda: [Damping()],
    "own end": lambda: [Stopping()],
    "own reward": lambda: [Shaping()],
    "reward clip": lambda: [rl.ClipTransform(["reward"], low=-0.3)],
}


class Drift(gym.Env):
    """It starts where its seed says, follows the action, and pays for its place. Episodes differ in length."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (2,)), gym.spaces.Box(-99, 99, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.left = self.np_random.uniform(-1, 1, 2).astype("f4"), self.np_random.integers(2, 10)
        return self.place, {"left": np.float32(self.left)}

    def step(self, action):
        self.place, self.left = (0.7 * self.place[::-1] + 0.3 * action.clip(-2, 2)).astype("f4"), self.left - 1
        return self.place, float(self.place[0]), bool(self.left <= 0), False, {"left": np.float32(self.left)}


class TorchDrift(rl.EnvBase):
    """Its state is in the tensordict, so it can step a batch."""

    batch_locked = False

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded((2,)), place=Unbounded((2,)))
        self.state_spec = Composite(place=Unbounded((2,)))
        self.action_spec, self.reward_spec, self.generator = Unbounded((1,)), Unbounded((1,)), torch.Generator()

    def _set_seed(self, seed):
        self.generator.manual_seed(seed)

    def _reset(self, tensordict=None):
        place = 2 * torch.rand(2, generator=self.generator) - 1
        return TensorDict(observation=place.clone(), place=place)

    def _step(self, tensordict):
        place = 0.7 * tensordict["place"].flip(-1) + 0.3 * tensordict["action"].clamp(-2, 2)
        ends = place[..., :1].abs() < 0.1
        entries = {"observation": place.clone(), "place": place, "reward": place[..., :1].clone(), "terminated": ends}
        return TensorDict(entries, tensordict.batch_size)


class LockedDrift(TorchDrift):
    batch_locked = True


def over(base, transforms):
    return rl.TransformedEnv(base, rl.Compose(*transforms()), auto_unwrap=False)


def single(**options):
    return rl.GymWrapper(Drift(), **options)


def with_left(env):
    """The info's entry joins the observation."""
    return over(env, lambda: [rl.UnsqueezeTransform(-1, in_keys=["left"], out_keys=["more"]), joined("more")])


def with_reader():
    reader = rl.default_info_dict_reader(["left"], spec=[Unbounded(())])
    return with_left(single().set_info_dict_reader(reader))


class OwnReader(BaseInfoDictReader):
    info_spec = Composite(left=Unbounded(()))

    def __call__(self, info, data):
        return data.set("left", torch.tensor(info["left"] % 3))


def with_own_reader():
    return with_left(single().set_info_dict_reader(OwnReader()))


def vector(count, cls=gym.vector.SyncVectorEnv, **options):
    return rl.GymWrapper(cls([Drift] * count, autoreset_mode="SameStep", **options))


def parallel(count, make_env):
    return rl.ParallelEnv(count, make_env, mp_start_method="fork")


def whole(make_env):
    return make_env()


pendulum = partial(rl.GymEnv, "Pendulum-v1")
# The env beneath the transforms, and what makes a batch of those with the inner transforms.
ROUTES = {
    "nested": (single, whole),
    "frame_skip": (partial(single, frame_skip=2), whole),
    "info reader": (with_reader, whole),
    "own info reader": (with_own_reader, whole),
    "own env": (LockedDrift, whole),
    "stateless env": (TorchDrift, whole),
    "SerialEnv": (single, partial(rl.SerialEnv, 3)),
    "SerialEnv of one": (single, partial(rl.SerialEnv, 1)),
    "ParallelEnv of a stock simulator": (pendulum, partial(parallel, 3)),
    "ParallelEnv of one": (pendulum, partial(parallel, 1)),
}
VECTORS = {
    "SyncVectorEnv": partial(vector, 3),
    "SyncVectorEnv of one": partial(vector, 1),
    "AsyncVectorEnv": partial(vector, 2, gym.vector.AsyncVectorEnv, context="fork"),
    "ParallelEnv": partial(parallel, 2, single),
}
STACKS = st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=4, unique=True)


def pieces(names):
    return lambda: [transform for name in names for transform in PIECES[name]()]


def seeded_rollout(env, policy, seed):
    env.set_seed(seed)
    torch.manual_seed(seed)
    is_gym = hasattr(env, "_env")
    with torch.no_grad():
        return env.rollout(CAP, policy, auto_reset=False, tensordict=env.reset(**{"seed": seed} if is_gym else {}))


def troubled(result):
    return {name for name, verdict in result.provenance["checks"].items() if not verdict.startswith(("passed", "does"))}


def assert_same_episodes(make_env, make_reference, paths=("fast", "fast env"), **options):
    torch.manual_seed(0)
    policy, batches = wrapped(nn.Linear(make_reference().observation_spec["observation"].shape[-1], 1)), []
    expected = [seeded_rollout(make_reference(), policy, seed) for seed in range(EPISODES)]
    options |= {"num_trajectories": EPISODES, "max_steps": CAP, "metrics_fn": lambda batch: batches.append(batch) or {}}
    with Evaluator(make_env, policy, **options) as evaluator:
        results = evaluator.evaluate(), evaluator.evaluate()  # the first also tries the batched transforms
    for result, batch in zip(results, batches, strict=True):
        assert result.provenance["path"] in paths, result.provenance["path_reason"]
        assert not {"It repeats", "Rows are apart", "The shortcut is true"} & troubled(result), result.notes
        assert result.lengths.tolist() == [len(each) for each in expected]
        assert result.returns == pytest.approx([each["next", "reward"].sum().item() for each in expected], abs=1e-4)
        for row, rollout in zip(batch, expected, strict=True):
            for key in ("observation", ("next", "observation"), ("next", "terminated")):
                torch.testing.assert_close(row[key][: len(rollout)], rollout[key], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=6)
@given(names=STACKS, split=st.integers(0, 4))
def test_stacks_inside_and_outside_a_container(route, names, split):
    inside = [name for name in names[:split] if name != "own state" or "ParallelEnv" not in route]  # tested below
    (base, batched), inner, outer = ROUTES[route], pieces(inside), pieces(names[split:])
    assert_same_episodes(
        lambda: over(batched(lambda: over(base(), inner)), outer),
        lambda: over(over(base(), inner), outer),
        ["general"] if "env" in route.split() else ["fast", "fast env"],
        num_envs=3,
    )


@pytest.mark.parametrize("route", VECTORS)
@settings(max_examples=4)
@given(names=STACKS)
def test_stacks_over_a_vector_env_or_worker_processes(route, names):
    assert_same_episodes(lambda: over(VECTORS[route](), pieces(names)), lambda: over(single(), pieces(names)))


@pytest.mark.parametrize("route", ["SyncVectorEnv", "SyncVectorEnv of one", "AsyncVectorEnv"])
def test_a_vector_envs_info_is_among_its_entries(route):
    assert_same_episodes(lambda: with_left(VECTORS[route]()), with_reader)


def test_a_transform_in_a_worker_process_sees_the_previous_step_as_it_left_the_worker(evaluate):
    def make_env():
        return over(parallel(1, lambda: over(pendulum(), pieces(["own state"]))), pieces(["norm"]))

    policy, env = wrapped(nn.Linear(3, 1)), make_env()
    try:
        expected = [seeded_rollout(env, policy, seed)["next", "reward"].sum().item() for seed in range(1)]
    finally:
        stacks.close(env)
    assert evaluate(make_env, policy, num_trajectories=1, max_steps=CAP).returns == pytest.approx(expected, abs=1e-4)


def test_a_transform_changes_the_shape_of_what_workers_with_real_transforms_give():
    inner, outer = pieces(["clip"]), pieces(["CatFrames"])
    assert_same_episodes(
        lambda: over(parallel(3, lambda: over(single(), inner)), outer),
        lambda: over(over(single(), inner), outer),
        ["general"],
    )


@settings(max_examples=6)
@given(names=STACKS, split=st.integers(0, 4))
def test_stacks_around_a_frame_skip(names, split):
    def make_env():
        return over(pendulum(), lambda: [*pieces(names[:split])(), rl.FrameSkipTransform(2), *pieces(names[split:])()])

    # TorchRL's would skip past the end, and through a clone that keeps an earlier episode's state.
    names = [name for name in names if name not in ("count", "own end", "own state")]
    assert_same_episodes(make_env, make_env)


@pytest.mark.parametrize("name", ["own reward", "reward clip"])
def test_an_episodes_rewards_have_the_same_bits_whatever_the_others_get(name):
    def make_env():
        return over(pendulum(), pieces([name]))

    assert_same_episodes(make_env, make_env)


class Secretive(TorchDrift):
    """It says that its state is in the tensordict, but pays a late prize that it has kept to itself."""

    def _reset(self, tensordict=None):
        self.prize = torch.rand((), generator=self.generator)
        return super()._reset().set("place", torch.zeros(2))

    def _step(self, tensordict):
        place = tensordict["place"] + 1
        ends = place[..., :1] >= CAP
        entries = {"observation": place.clone(), "place": place, "reward": ends * self.prize, "terminated": ends}
        return TensorDict(entries, tensordict.batch_size)


class Counting(TorchDrift):
    def _reset(self, tensordict=None):
        self.steps = 0
        return super()._reset()

    def _step(self, tensordict):
        self.steps += 1
        return super()._step(tensordict).apply(lambda x: x if x.dtype == torch.bool else x / self.steps)


@pytest.mark.parametrize("names", [[], ["own actions"]], ids=["bare", "transformed"])
@pytest.mark.parametrize("batched", [whole, partial(rl.SerialEnv, 2)], ids=["single", "SerialEnv"])
@pytest.mark.parametrize("env", [Secretive, Counting])
def test_an_env_that_keeps_state_on_itself_after_all(env, batched, names):
    def make_env():
        return over(env(), pieces(names))

    assert_same_episodes(lambda: batched(make_env), make_env, ["general"])


def test_one_that_does_not_is_stepped_once_for_all_rows(evaluator_for, monkeypatch):
    shapes, step = [], TorchDrift._step
    monkeypatch.setattr(TorchDrift, "_step", lambda env, data: shapes.append(data.shape) or step(env, data))
    for names in ([], ["own actions"]):
        make_env = partial(lambda names: over(TorchDrift(), pieces(names)), names)
        evaluator = evaluator_for(make_env, wrapped(nn.Linear(2, 1)), num_trajectories=4, max_steps=CAP)
        evaluator.evaluate(), evaluator.evaluate(), shapes.clear(), evaluator.evaluate()
        assert set(shapes) == {(4,)}


class Noisy(Unknown):
    def _step(self, tensordict, next_tensordict):
        return next_tensordict.set("observation", next_tensordict["observation"] + torch.rand(()))


@pytest.mark.parametrize("batched", [whole, partial(rl.SerialEnv, 3)], ids=["single", "SerialEnv"])
@pytest.mark.parametrize(
    "transforms",
    [
        lambda: [Noisy(), rl.CatFrames(2, -1, OBSERVATION)],
        lambda: [rl.TensorDictPrimer(noise=Unbounded((2,)), random=True), joined("noise")],
    ],
    ids=["own", "primer"],
)
def test_a_transform_that_draws_does_so_from_its_episodes_seed(transforms, batched):
    assert_same_episodes(lambda: batched(lambda: over(single(), transforms)), lambda: over(single(), transforms))
