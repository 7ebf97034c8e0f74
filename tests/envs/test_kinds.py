"""Seeds, episodes and returns, for every kind of env."""

import gc
import tracemalloc
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import (
    CatFrames,
    Compose,
    EnvCreator,
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    ToTensorImage,
    TransformedEnv,
    VecNormV2,
    VmasEnv,
    default_info_dict_reader,
)

from rleval_nb import EvaluationError
from rleval_nb.rollout import setup
from tests.conftest import need
from tests.helpers import (
    PATHS,
    Countdown,
    Native,
    Opaque,
    Passing,
    Unknown,
    Walk,
    lengths,
    linear,
    on_path,
    plain_loop,
    torchrl_loop,
    trained,
    transformed,
    walk_returns,
    wrapped,
)

AGENT = Path(__file__).parents[3] / "shared" / "data" / "ppo_mountaincar.npz"


def vector(cls=gym.vector.SyncVectorEnv, mode="SameStep"):
    return cls([Countdown] * 3, autoreset_mode=mode, **({} if cls is gym.vector.SyncVectorEnv else {"context": "fork"}))


def with_own(env):
    return TransformedEnv(env, Passing(), auto_unwrap=False)


def general(env):
    return TransformedEnv(env, Opaque(), auto_unwrap=False)


FACTORIES = {
    "gymnasium": Countdown,
    "torchrl": transformed,
    "torchrl, general": partial(on_path, "general"),
    "SerialEnv": lambda: SerialEnv(3, transformed),
    "SerialEnv, own transforms": lambda: with_own(SerialEnv(3, partial(on_path, "fast env"))),
    "ParallelEnv, own transform": lambda: with_own(ParallelEnv(2, transformed, mp_start_method="fork")),
    "wrapped SyncVectorEnv, own transform": lambda: with_own(GymWrapper(vector())),
    "wrapped AsyncVectorEnv, own transform": lambda: with_own(GymWrapper(vector(gym.vector.AsyncVectorEnv))),
    "SerialEnv, general": lambda: general(SerialEnv(3, transformed)),
    "nested SerialEnv": lambda: SerialEnv(1, lambda: GymWrapper(vector())),
    "ParallelEnv": lambda: ParallelEnv(2, transformed, mp_start_method="fork"),
    "SyncVectorEnv": partial(vector, mode="NextStep"),
    "AsyncVectorEnv": partial(vector, gym.vector.AsyncVectorEnv, "NextStep"),
    "wrapped SyncVectorEnv": lambda: GymWrapper(vector()),
    "wrapped SyncVectorEnv, general": lambda: general(GymWrapper(vector())),
    "wrapped, no autoreset, general": lambda: general(GymWrapper(vector(mode="Disabled"))),
    "wrapped AsyncVectorEnv": lambda: GymWrapper(vector(gym.vector.AsyncVectorEnv, "Disabled")),
}


@pytest.mark.parametrize("kind", FACTORIES)
def test_episode_i_starts_from_seed_plus_i_and_nothing_after_its_end_counts(evaluator_for, kind):
    # The policy earns its episode's seed at each step.
    evaluator = evaluator_for(FACTORIES[kind], wrapped(linear((0, 1, 0), 0)), num_trajectories=7, seed=11)
    for _ in range(2):
        result = evaluator.evaluate()
        assert result.seeds.tolist() == list(range(11, 18))
        assert result.lengths.tolist() == lengths(7, 11)
        assert result.returns.tolist() == [seed * n for seed, n in enumerate(lengths(7, 11), 11)]
        assert result.terminated.all() and not result.truncated.any()
        assert result.warnings == []


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("count", "num_envs"), [(1, 1), (5, 2), (3, 8), (40, None)])
def test_any_number_of_episodes_with_any_batch_size(evaluate, path, count, num_envs):
    result = evaluate(partial(on_path, path), linear(), num_trajectories=count, num_envs=num_envs)
    assert result.returns.tolist() == lengths(count)
    assert result.provenance["path"] == path
    assert (result.interval is None) == (count == 1)


@pytest.mark.parametrize("path", PATHS)
def test_the_policys_batch_keeps_its_shape(evaluate, path):
    shapes = []

    def policy(tensordict):
        shapes.append(tensordict.shape)
        return tensordict.set("action", torch.ones(*tensordict.shape, 1))

    evaluate(partial(on_path, path), policy, num_trajectories=6, num_envs=4)
    assert shapes[:11] == [(4,)] * 11  # rounds of 5 and 6 steps, before the checks


@pytest.mark.parametrize("env", ["Pendulum-v1", lambda: GymEnv("Pendulum-v1"), lambda: general(GymEnv("Pendulum-v1"))])
def test_pendulum_matches_a_plain_gymnasium_loop(evaluate, env):
    policy = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    result = evaluate(env, policy, num_trajectories=3, seed=5, max_steps=50)
    assert result.returns == pytest.approx(plain_loop(lambda: gym.make("Pendulum-v1"), policy, [5, 6, 7], 50), rel=1e-4)
    assert result.truncated.all()


class Argmax(nn.Linear):
    def forward(self, observation):
        return super().forward(observation).argmax(-1)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        lambda: GymEnv("CartPole-v1"),
        lambda: GymEnv("CartPole-v1", categorical_action_encoding=True),
        lambda: general(GymEnv("CartPole-v1")),
    ],
)
def test_an_action_index_works_with_either_encoding(evaluate, env):
    policy = Argmax(4, 2)
    policy.load_state_dict({"weight": torch.tensor([[0, 0, 0, 0], [0, 0, 1.0, 0]]), "bias": torch.zeros(2)})
    expected = plain_loop(lambda: gym.make("CartPole-v1"), policy, range(4))
    assert len(set(expected)) > 1
    assert evaluate(env, policy, num_trajectories=4).returns.tolist() == expected


@pytest.mark.skipif(not AGENT.exists(), reason="the published MountainCar agent is not beside this checkout")
@pytest.mark.parametrize("path", PATHS)
def test_the_published_agent_gets_its_returns_through_train_env(evaluate, path):
    agent = np.load(AGENT)
    layers = [nn.Linear(*agent[f"weight{i}"].shape[::-1]) for i in range(2)] + [Argmax(64, 3)]
    for i, layer in enumerate(layers):
        layer.load_state_dict({name: torch.tensor(agent[f"{name}{i}"]) for name in ("weight", "bias")})
    policy = wrapped(nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2]))
    training = gym.wrappers.NormalizeObservation(gym.make("MountainCar-v0"))
    training.obs_rms.mean, training.obs_rms.var, training.obs_rms.count = agent["obs_mean"], agent["obs_var"], 1e6

    def make_env():
        return on_path(path, VecNormV2(["observation"]), env=partial(gym.make, "MountainCar-v0"))

    result = evaluate(make_env, policy, train_env=training, num_trajectories=10)
    assert result.returns.tolist() == [-110, -112, -112, -110, -84, -91, -112, -110, -115, -86]
    assert evaluate("MountainCar-v0", policy).returns.tolist() == [-200] * 20
    if path == "fast":
        assert evaluate(make_env, policy, train_env=training, num_trajectories=100).mean == pytest.approx(-111.12)


def test_an_instance_is_used_but_never_closed_and_left_usable(evaluator_for):
    env = transformed()
    evaluator = evaluator_for(env, linear(), num_trajectories=4)
    assert evaluator.evaluate().returns.tolist() == lengths(4)
    evaluator.shutdown()
    assert not env.is_closed
    assert env.reset(seed=9)["observation"].tolist() == [0, 9, 1]


def test_a_factory_that_returns_one_and_the_same_env(evaluate):
    env = Countdown()
    assert evaluate(lambda: env, linear(), num_trajectories=4).returns.tolist() == lengths(4)


@pytest.mark.parametrize("as_factory", [False, True])
def test_the_training_env_is_refused_as_the_evaluation_env(evaluate, as_factory):
    env = transformed()
    with pytest.raises(EvaluationError, match="is the training env"):
        evaluate((lambda: env) if as_factory else env, linear(), train_env=env)


def test_a_transform_that_training_or_other_rows_share_is_refused(evaluate):
    shared = Compose(VecNormV2(["observation"]))

    def make_env():
        return TransformedEnv(GymWrapper(Countdown()), shared)

    training = trained(make_env())
    with pytest.raises(EvaluationError, match="shares a transform"):
        evaluate(make_env, linear(), train_env=training)
    assert not shared[0].frozen
    with pytest.raises(EvaluationError, match="inside the factory"):
        evaluate(make_env, linear())


@pytest.mark.parametrize("used", [False, True])
def test_cloned_transforms_get_buffers_of_their_own(evaluate, used):
    def stacked():
        return transformed(CatFrames(2, dim=-1, in_keys=["observation"]))

    training, policy = stacked(), wrapped(nn.Linear(6, 1))
    start = training.reset(seed=50) if used else None
    result = evaluate(
        lambda: TransformedEnv(GymWrapper(Countdown()), training.transform.clone()), policy, num_trajectories=3
    )
    assert result.returns == pytest.approx(torchrl_loop(stacked(), policy, range(3), 9), rel=1e-5)
    if used:
        assert training.rand_step(start)["next", "observation"].tolist() == [0, 50, 1, 1, 50, 1]


def test_a_sum_under_a_frame_skip_loses_no_frames(evaluate):
    result = evaluate(
        lambda: transformed(RewardSum(), FrameSkipTransform(2), Unknown(), env=Endless),
        linear(),
        num_trajectories=1,
        max_steps=3,
    )
    assert result.returns.tolist() == [6]


def test_an_env_that_resets_itself(evaluate):
    result = evaluate(
        lambda: GymEnv("Pendulum-v1", auto_reset=True, max_episode_steps=4),
        policy := nn.Linear(3, 1),
        num_trajectories=2,
    )
    assert result.returns == pytest.approx(plain_loop(lambda: gym.make("Pendulum-v1"), policy, [0, 1], 4), rel=1e-5)


def test_a_live_module_inside_the_env_is_pointed_out(evaluate):
    encoder = TensorDictModule(nn.Linear(3, 3), ["observation"], ["observation"])
    result = evaluate(lambda: transformed().append_transform(encoder), linear(), num_trajectories=1)
    assert "no snapshot holds" in result.warnings[0]


def test_an_env_creator_stays_as_it_is(evaluate):
    creator = EnvCreator(transformed)
    metadata = creator.meta_data
    assert evaluate(creator, linear(), num_trajectories=3).returns.tolist() == lengths(3)
    assert type(creator) is EnvCreator and creator.meta_data is metadata


def test_a_natively_batched_env_is_seeded_once_per_round(evaluator_for):
    env = Native(3)
    evaluator = evaluator_for(env, linear(), num_trajectories=7, seed=10)
    _, result = evaluator.evaluate(), evaluator.evaluate()  # the first plays its first round again
    assert result.returns.tolist() == [2, 3, 4, 2, 3, 4, 2]
    assert result.seeds.tolist() == [10, 10, 10, 13, 13, 13, 16] and env.seeded_with == 16
    assert result.settings["seeding"] == "whole batches of 3"


@pytest.mark.parametrize(
    "env",
    [Walk, lambda: SerialEnv(2, Walk), lambda: ParallelEnv(2, Walk, mp_start_method="fork")],
    ids=["one", "serial", "parallel"],
)
def test_torch_envs_get_a_seed_for_each_episode(evaluate, env):
    expected = walk_returns(5)
    assert evaluate(env, linear(), num_trajectories=5).returns == pytest.approx(expected)


def test_a_stateless_env_runs_as_one_batch(evaluate):
    def make_env():
        return TransformedEnv(PendulumEnv(), StepCounter(10))

    def policy(tensordict):
        return tensordict.set("action", -tensordict["thdot"][..., None])

    env, expected = make_env(), []
    for seed in range(4):
        env.set_seed(seed)
        expected.append(env.rollout(20, policy)["next", "reward"].sum().item())
    assert evaluate(make_env, policy, num_trajectories=4).returns == pytest.approx(expected, rel=1e-5)


class Mixed(Countdown):
    """Countdown with a dict observation: the step, an image of the seed, and optionally text."""

    def __init__(self, text=False):
        super().__init__()
        spaces = {"step": gym.spaces.Box(0, 9, (1,)), "pixels": gym.spaces.Box(0, 255, (4, 4, 3), np.uint8)}
        self.observation_space = gym.spaces.Dict({**spaces, **({"word": gym.spaces.Text(20)} if text else {})})

    def observe(self):
        values = {"step": np.float32([self.steps]), "pixels": np.full((4, 4, 3), self.start, np.uint8)}
        return {**values, **({"word": "x" * (self.start + 1)} if "word" in self.observation_space.spaces else {})}


class Brightness(nn.Module):
    def forward(self, pixels, step):
        return pixels.float().mean((1, 2, 3))[:, None] + 0 * step


def test_dict_and_pixel_observations(evaluate):
    expected = [seed * n for seed, n in enumerate(lengths(4))]
    assert evaluate(Mixed, Brightness(), num_trajectories=4).returns.tolist() == expected
    policy = TensorDictModule(Brightness(), ["pixels", "step"], ["action"])
    scaled = evaluate(lambda: transformed(ToTensorImage(), env=Mixed), policy, num_trajectories=4)
    assert scaled.returns * 255 == pytest.approx(expected)


def test_a_plain_module_must_say_which_entry_it_takes(evaluate):
    with pytest.raises(EvaluationError, match=r"\['pixels', 'step'\].*TensorDictModule"):
        evaluate(Mixed, linear())


@pytest.mark.parametrize("batched", [False, True])
def test_non_tensor_observations(evaluate, batched):
    def policy(tensordict):
        return tensordict.set("action", torch.tensor([[float(len(word))] for word in tensordict["word"]]))

    def make_env():
        return GymWrapper(Mixed(text=True))

    def metrics_fn(batch):
        return {"letters": len(batch[2, 0]["word"])}

    env = (lambda: SerialEnv(2, make_env)) if batched else make_env
    result = evaluate(env, policy, num_trajectories=3, metrics_fn=metrics_fn)
    assert result.returns.tolist() == [(seed + 1) * n for seed, n in enumerate(lengths(3))]
    assert result["eval/letters"] == 3


def test_a_plain_modules_nested_output_joins_the_envs_group(evaluate):
    need("vmas")

    class Nested(torch.nn.Module):
        def forward(self, observation):
            return {"agents": {"action": torch.zeros(*observation.shape[:2], 2)}}

    def make_env():
        return VmasEnv("transport", num_envs=2, max_steps=2)

    result = evaluate(make_env, Nested(), metrics_fn=lambda batch: {"size": batch["agents", "observation"].shape[-1]})
    assert result["eval/size"] == make_env().observation_spec["agents", "observation"].shape[-1]


@pytest.mark.parametrize("grouped", [False, True])
def test_vmas_gives_returns_for_each_agent_and_group(evaluator_for, grouped):
    need("vmas")
    groups = (
        {"left": ["agent_0"], "right": ["agent_1", "agent_2"]}
        if grouped
        else {"agents": [f"agent_{i}" for i in range(3)]}
    )

    def make_env():
        return VmasEnv("navigation", num_envs=3, max_steps=8, n_agents=3, shared_rew=False, group_map=groups)

    def policy(tensordict):
        for group in groups:
            tensordict[group, "action"] = -tensordict[group, "observation"][..., 4:6].clamp(-1, 1)
        return tensordict

    env = make_env()
    env.set_seed(4)
    rollout = env.rollout(8, policy)
    expected = {group: rollout["next", group, "reward"].sum(1)[..., 0].numpy() for group in groups}
    evaluator = evaluator_for(make_env, policy, num_trajectories=3, seed=4)
    assert "VMAS" in evaluator.evaluate().warnings[0]
    state = torch.get_rng_state()
    result = evaluator.evaluate()
    assert torch.equal(state, torch.get_rng_state()) and not result.warnings
    for group, returns in expected.items():
        assert result.agent_returns[group] == pytest.approx(returns, abs=1e-5)
        assert result[f"eval/reward/{group}"] == pytest.approx(returns.mean(), abs=1e-5)
        assert result[f"eval/reward/{group}/0"] == pytest.approx(returns[:, 0].mean(), abs=1e-5)
    assert result.returns == pytest.approx(np.concatenate(list(expected.values()), 1).mean(1), abs=1e-5)


def test_named_dimensions_are_kept(evaluate):
    env, seen = Native(3, names=["world"]), []
    result = evaluate(env, linear(), num_trajectories=4, metrics_fn=lambda batch: seen.append(batch.names) or {})
    assert result.returns.tolist() == [2, 3, 4, 2]
    assert env.observation_spec.names == ["world"] and seen == [["episode", "time"]]


@pytest.mark.parametrize(
    "kind", ["torchrl", "torchrl, general", "SerialEnv, general", "wrapped SyncVectorEnv, general"]
)
def test_metrics_fn_gets_a_padded_batch(evaluate, kind):
    seen = []

    def metrics_fn(batch):
        seen.append(batch)
        return {"steps": batch["collector", "mask"].sum(), "half": 0.5}

    result = evaluate(FACTORIES[kind], linear(), num_trajectories=5, max_steps=5, metrics_fn=metrics_fn)
    (batch,) = seen
    assert batch.shape == (5, 5) and batch.names == ["episode", "time"]
    assert batch["collector", "mask"].sum(1).tolist() == batch["next", "reward"].sum((1, 2)).tolist() == [2, 3, 4, 5, 5]
    assert batch["observation"][2, :, 0].tolist() == [0, 1, 2, 3, 0]
    assert batch["next", "observation"][2, :, 0].tolist() == [1, 2, 3, 4, 0]
    assert batch["next", "done"][:, :, 0].nonzero()[:, 1].tolist() == [1, 2, 3, 4, 4]
    assert (result["eval/steps"], result["eval/half"]) == (19, 0.5)


class Endless(Countdown):
    def step(self, action):
        self.steps += 1
        return self.observe(), 1.0, False, False, {}


@pytest.mark.parametrize("path", PATHS)
def test_memory_does_not_grow_with_episode_length(evaluator_for, path):
    def peak(steps):
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        evaluator = evaluator_for(partial(on_path, path, env=Endless), linear(), num_trajectories=1, max_steps=steps)
        evaluator.evaluate()
        gc.collect()
        tracemalloc.reset_peak()
        evaluator.evaluate()
        return tracemalloc.get_traced_memory()[1] - before

    tracemalloc.start()
    try:
        peak(600)  # fills Python's own caches, which would otherwise count as growth
        assert peak(600) < peak(30) + 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("counter", "max_steps", "cap"), [(None, 4, 4), (100, 4, 4), (4, 100, 4), (4, None, 4)])
def test_the_lower_cap_holds_and_both_flags_are_kept(evaluate, path, counter, max_steps, cap):
    def make_env():
        return on_path(path, *([StepCounter(counter)] if counter else []))

    result = evaluate(make_env, linear(), num_trajectories=5, max_steps=max_steps)
    assert result.lengths.tolist() == [2, 3, cap, cap, cap]
    assert result.terminated.tolist() == [True, True, True, False, False]
    assert result.truncated.tolist() == [False, False, True, True, True]


def test_an_endless_episode_ends_at_the_limit_with_a_warning(evaluate):
    result = evaluate(Endless, linear(), num_trajectories=1)
    assert result.lengths.tolist() == [10_000] and result.truncated.all()
    assert "10,000 steps" in result.warnings[0] and "max_steps" in result.warnings[0]


def test_an_envs_own_cap_may_exceed_the_limit(evaluate, monkeypatch):
    monkeypatch.setattr(setup, "ENDLESS_STEPS", 5)
    result = evaluate(lambda: gym.wrappers.TimeLimit(Endless(), 9), linear(), num_trajectories=1)
    assert result.lengths.tolist() == [9] and not result.warnings


class Goal(Countdown):
    """Succeeds at step 3 only, which is the last step for seed 1."""

    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"is_success": np.array(self.steps == 3)}


def goal_with_reader():
    return GymWrapper(Goal()).set_info_dict_reader(default_info_dict_reader(["is_success"]))


@pytest.mark.parametrize(
    "env",
    [
        Goal,
        partial(on_path, "general", env=Goal),
        goal_with_reader,
        lambda: gym.vector.AsyncVectorEnv([Goal] * 2, context="fork"),
        lambda: gym.wrappers.vector.DictInfoToList(gym.vector.SyncVectorEnv([Goal] * 2)),
        lambda: SerialEnv(2, partial(transformed, env=Goal)),
        lambda: general(SerialEnv(2, partial(transformed, env=Goal))),
        lambda: ParallelEnv(2, partial(transformed, env=Goal), mp_start_method="fork"),
        lambda: general(GymWrapper(gym.vector.SyncVectorEnv([Goal] * 2, autoreset_mode="SameStep"))),
        lambda: general(GymWrapper(gym.vector.SyncVectorEnv([Goal] * 2, autoreset_mode="Disabled"))),
    ],
)
def test_success_ever_and_at_the_end(evaluator_for, env):
    evaluator = evaluator_for(env, linear(), num_trajectories=5, success_key="is_success")
    result = evaluator.evaluate()
    assert (result["eval/success_rate"], result["eval/success_rate_at_end"]) == (0.8, 0.2)
    assert evaluator.run.to_pandas()["succeeded"].tolist() == [False, True, True, True, True]


def test_success_is_not_measured_without_a_key(evaluator_for):
    evaluator = evaluator_for(Goal, linear(), num_trajectories=2)
    assert not any("success" in key for key in evaluator.evaluate())
    assert "Success: not measured" in repr(evaluator)
    assert evaluator.run.to_pandas()["succeeded"].isna().all()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("argument", ["success_key", "reward_keys", "done_keys"])
def test_an_entry_that_does_not_exist_is_named(evaluate, path, argument):
    with pytest.raises(EvaluationError, match=f"typo.*{argument}|{argument}.*typo"):
        evaluate(partial(on_path, path), linear(), num_trajectories=2, **{argument: "typo"})


@pytest.mark.parametrize("path", PATHS)
def test_reward_keys_chooses_the_entry(evaluate, path):
    result = evaluate(
        lambda: on_path(path, RewardSum()), linear(), num_trajectories=2, reward_keys=("next", "episode_reward")
    )
    assert result.returns.tolist() == [1 + 2, 1 + 2 + 3]


class Broken(Countdown):
    def __init__(self, entry):
        super().__init__()
        self.entry = entry

    def step(self, action):
        observation, reward, *rest = super().step(action)
        if (self.start, self.steps) == (3, 2):
            observation[0] = np.inf if self.entry == "observation" else observation[0]
            reward = np.nan if self.entry == "reward" else reward
        return observation, reward, *rest


class BrokenPolicy(nn.Module):
    def forward(self, observation):
        return 1 / ((observation[:, :1] - 1).abs() + (observation[:, 1:2] - 3).abs())


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("entry", ["observation", "reward", "action"])
def test_a_non_finite_value_names_the_episode_step_and_entry(evaluate, path, entry):
    policy = BrokenPolicy() if entry == "action" else linear()
    with pytest.raises(EvaluationError, match=rf"'{entry}' is not finite in episode 3 \(seed 3\) at step 1"):
        evaluate(partial(on_path, path, env=partial(Broken, entry)), policy, num_trajectories=5, num_envs=2)
