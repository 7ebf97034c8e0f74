"""The policy sees what a frozen copy of the training normaliser would give it, and rewards stay raw."""

import threading
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.envs import (
    CatTensors,
    Compose,
    DoubleToFloat,
    EnvCreator,
    GymWrapper,
    ObservationNorm,
    ParallelEnv,
    RenameTransform,
    RewardClipping,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNorm,
    VecNormV2,
)
from torchrl.weight_update import WeightStrategy

from rleval_nb import EvaluationError, Evaluator
from tests.helpers import (
    PATIENCE,
    Countdown,
    Opaque,
    Unknown,
    forcing,
    frozen_pendulum_returns,
    gaussian_actor,
    lengths,
    linear,
    normalised_pendulum,
    on_path,
    pendulum,
    plain_loop,
    torchrl_loop,
    trained,
    transformed,
    wrapped,
)

PATHS = pytest.mark.parametrize("path", ["fast", "fast env", "general"])
SHORT = {"num_trajectories": 2, "max_steps": 15}


def vecnorm(**options):
    return VecNormV2(["observation"], **options)


def tail(path):
    return forcing(path)


def countdown_returns(loc, scale, count):
    """For a policy that earns its first normalised feature, the step."""
    return [sum((step - float(loc)) / float(scale) for step in range(n)) for n in lengths(count)]


FIRST_FEATURE = partial(linear, (1, 0, 0), 0)


@PATHS
@pytest.mark.parametrize("cls", [VecNormV2, VecNorm])
def test_the_policy_gets_the_very_bits_of_a_frozen_copy(evaluate, path, cls):
    # The decay and eps of training count, not those of the evaluation env.
    training, seen = trained(pendulum(cls(["observation"], decay=0.99, eps=1e-2))), []

    def policy(tensordict):
        seen.append(tensordict["observation"][0].clone())
        return tensordict.set("action", torch.ones(*tensordict.shape, 1))

    result = evaluate(lambda: pendulum(cls(["observation"]), *tail(path)), policy, train_env=training, **SHORT)
    reference = pendulum(training.transform[0].frozen_copy())
    start = reference.reset(seed=0)
    expected = reference.rollout(15, lambda td: td.set("action", torch.ones(1)), auto_reset=False, tensordict=start)
    assert torch.equal(torch.stack(seen[:15]), expected["observation"])
    (summary,) = result.normalizers
    assert (summary.model_id, summary.key) == ("env.transform[0]", "observation")
    assert np.array_equal(summary.loc, training.transform[0].loc["observation"])
    assert np.array_equal(summary.scale, training.transform[0].scale["observation"])


def test_evaluation_changes_no_statistics_and_a_snapshot_does_not_follow_training(evaluator_for):
    training, evaluation, policy = trained(normalised_pendulum()), normalised_pendulum(), gaussian_actor()
    evaluator = evaluator_for(evaluation, policy, train_env=training, **SHORT)
    before = training.transform[0].frozen_copy()
    snapshot = evaluator.snapshot()
    evaluator.evaluate()
    assert evaluation.transform[0].frozen and not training.transform[0].frozen
    assert (training.transform[0].loc == before.loc).all()
    training.rollout(50)
    result = evaluator.evaluate(snapshot)
    assert result.normalizers[0].count == 201
    assert result.returns == pytest.approx(frozen_pendulum_returns(before, policy, 2, 15), rel=1e-5)


@PATHS
def test_several_normalisers_with_other_keys_and_positions(evaluate, path):
    def stack(loc, *extra):
        constant = ObservationNorm(loc, 2.0, in_keys=["observation"])
        return [*extra, constant, VecNormV2(["observation"], ["scaled"]), VecNorm(["scaled"], ["twice"])]

    training = trained(pendulum(*stack(0.5)))
    policy = wrapped(nn.Linear(3, 1), "twice")
    result = evaluate(lambda: pendulum(*stack(9.0, StepCounter()), *tail(path)), policy, train_env=training, **SHORT)
    constant, first, second = training.transform
    reference = pendulum(constant.clone(), first.frozen_copy(), second.frozen_copy())
    assert result.returns == pytest.approx(torchrl_loop(reference, policy, [0, 1], 15), rel=1e-5)
    assert [each.model_id for each in result.normalizers] == [f"env.transform[{i}]" for i in (1, 2, 3)]


@PATHS
def test_an_uninitialised_observation_norm_takes_the_training_one(evaluate, path):
    def norm():
        return ObservationNorm(in_keys=["observation"], standard_normal=True)

    training, policy = pendulum(norm()), nn.Linear(3, 1)
    training.transform[0].init_stats(100)
    result = evaluate(lambda: pendulum(norm(), *tail(path)), policy, train_env=training, **SHORT)
    assert result.returns == pytest.approx(torchrl_loop(training, wrapped(policy), [0, 1], 15), rel=1e-5)
    with pytest.raises(EvaluationError, match="ObservationNorm on 'observation'.*no statistics"):
        evaluate(lambda: pendulum(norm()), policy)


@PATHS
def test_float64_statistics_on_either_side_of_the_cast(evaluate, path):
    env = partial(Countdown, np.float64)
    training = trained(transformed(vecnorm(), DoubleToFloat(), env=env))
    result = evaluate(
        lambda: on_path(path, DoubleToFloat(), vecnorm(), env=env), wrapped(FIRST_FEATURE()), train_env=training
    )
    norm = training.transform[0]
    assert result.returns == pytest.approx(
        countdown_returns(norm.loc["observation"][0], norm.scale["observation"][0], 20), abs=1e-4
    )


def gym_stack():
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(gym.make("Pendulum-v1")))


def run_gym(env, steps=100):
    env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(steps):
        env.step(env.action_space.sample())
    return env


@pytest.mark.parametrize("make_env", [gym_stack, lambda: TransformedEnv(GymWrapper(gym_stack()), Opaque())])
def test_gymnasium_normalisers(evaluate, make_env):
    training, policy = run_gym(gym_stack()), nn.Linear(3, 1)
    moments = training.env.obs_rms

    def act(observation):
        return policy(torch.as_tensor((observation.numpy() - moments.mean) / np.sqrt(moments.var + 1e-8)).float())

    result = evaluate(make_env, policy, train_env=training, **SHORT)
    assert result.returns == pytest.approx(plain_loop(lambda: gym.make("Pendulum-v1"), act, [0, 1], 15), rel=1e-5)
    assert [each.key for each in result.normalizers] == ["observation", "reward"]


@pytest.mark.parametrize("where", ["outside", "inside", "inside async"])
def test_gymnasium_vector_normalisers(evaluate, where):
    def make_env():
        if where == "outside":
            inner = gym.vector.SyncVectorEnv([Countdown] * 2)
            return gym.wrappers.vector.NormalizeReward(gym.wrappers.vector.NormalizeObservation(inner))
        cls = partial(gym.vector.AsyncVectorEnv, context="fork") if "async" in where else gym.vector.SyncVectorEnv
        return cls([lambda: gym.wrappers.NormalizeObservation(Countdown())] * 2)

    training = run_gym(make_env())
    result = evaluate(make_env, FIRST_FEATURE(), train_env=training, num_trajectories=3)
    moments = [training.env.obs_rms] if where == "outside" else training.get_attr("obs_rms")
    training.close()
    mean = np.mean([each.mean[0] for each in moments])
    var = np.mean([each.var[0] + (each.mean[0] - mean) ** 2 for each in moments])
    assert result.returns == pytest.approx(countdown_returns(mean, np.sqrt(var), 3), abs=1e-4)


@PATHS
@pytest.mark.parametrize("cls", [VecNormV2, VecNorm])
@pytest.mark.parametrize("with_sum", [False, True])
def test_a_running_normaliser_never_touches_the_return(evaluate, path, cls, with_sum):
    def stack():
        return [cls(["observation", "reward"]), *([RewardSum()] if with_sum else [])]

    result = evaluate(lambda: on_path(path, *stack()), linear(), train_env=trained(transformed(*stack())))
    assert result.returns.tolist() == lengths(20)
    assert not any("reward" in text for text in result.warnings)


@PATHS
def test_a_reward_normaliser_on_one_side_only_is_fine(evaluate, path):
    training = trained(transformed(VecNormV2(["reward"])))
    assert evaluate(partial(on_path, path), linear(), train_env=training).returns.tolist() == lengths(20)
    assert evaluate(lambda: on_path(path, VecNormV2(["reward"])), linear()).returns.tolist() == lengths(20)


@PATHS
def test_a_policy_that_reads_rewards_gets_them_normalised(evaluate, path):
    training, seen = trained(transformed(VecNormV2(["reward"]))), []

    class Spy(nn.Module):
        def forward(self, total):
            seen.append(total[0].item())
            return torch.ones_like(total)

    policy = wrapped(Spy(), "episode_reward")
    result = evaluate(
        lambda: on_path(path, VecNormV2(["reward"]), RewardSum()), policy, train_env=training, num_trajectories=1
    )
    norm = training.transform[0]
    assert result.returns.tolist() == [2]
    assert seen[:2] == pytest.approx([0, ((1 - norm.loc["reward"]) / norm.scale["reward"]).item()])


def build(transforms):
    return transformed(*(make() for make in transforms))


def in_workers(cls, *transforms):
    options = {"mp_start_method": "fork"} if cls is ParallelEnv else {}
    return cls(2, partial(build, transforms), **options)


@pytest.mark.parametrize("kind", ["fast", "general", "SerialEnv", "ParallelEnv"])
def test_reward_transforms_count_up_to_the_first_sum(evaluate, kind):
    stack = [partial(RewardScaling, 0, 2), RewardSum, partial(RewardClipping, -0.5, 0.5)]

    def make_env():
        if kind in ("fast", "general"):
            return on_path(kind, *(make() for make in stack))
        return TransformedEnv(in_workers(SerialEnv if kind == "SerialEnv" else ParallelEnv, *stack), Opaque())

    result = evaluate(make_env, linear(), num_trajectories=3)
    assert result.returns.tolist() == [2 * n for n in lengths(3)]
    (warning,) = result.warnings
    assert "RewardScaling" in warning and "RewardClipping" not in warning


def test_without_a_sum_all_reward_transforms_count_and_are_named(evaluate):
    def make_env():
        return transformed(RewardClipping(-0.25, 0.25), env=lambda: gym.wrappers.ClipReward(Countdown(), -0.5, 0.5))

    result = evaluate(make_env, linear(), num_trajectories=2)
    assert result.returns.tolist() == [0.5, 0.75]
    assert "ClipReward" in result.warnings[0] and "RewardClipping" in result.warnings[0]


@pytest.mark.parametrize("evaluation", [None, SerialEnv, ParallelEnv])
@pytest.mark.parametrize("cls", [SerialEnv, ParallelEnv])
def test_normalisers_inside_workers_are_pooled_and_frozen(evaluate, cls, evaluation):
    training = in_workers(cls, partial(vecnorm, decay=1.0))
    training.reset(list_of_kwargs=[{"seed": 0}, {"seed": 3}])
    training.step(TensorDict(action=torch.zeros(2, 1), batch_size=[2]))

    def make_env():
        return TransformedEnv(in_workers(evaluation, vecnorm), Opaque()) if evaluation else transformed(vecnorm())

    result = evaluate(make_env, FIRST_FEATURE(), train_env=training, num_trajectories=3)
    training.close()
    # Together the workers saw the steps 0, 1, 0, 1 and the seeds 0, 0, 3, 3.
    assert result.normalizers[0].loc.tolist() == [0.5, 1.5, 1] and result.normalizers[0].scale[1] == 1.5
    assert result.returns == pytest.approx(countdown_returns(0.5, 0.5, 3))
    assert any("pooled" in text for text in result.warnings)


@pytest.mark.parametrize("reduce", [False, True])
def test_statistics_with_the_shape_of_the_training_batch_are_pooled(evaluate, reduce):
    # Three rows, like the three features, so that shapes alone cannot tell.
    training = TransformedEnv(SerialEnv(3, transformed), vecnorm(decay=1.0, reduce_batch_dims=reduce))
    training.reset(list_of_kwargs=[{"seed": seed} for seed in (0, 3, 6)])
    training.step(TensorDict(action=torch.zeros(3, 1), batch_size=[3]))
    result = evaluate(lambda: transformed(vecnorm()), FIRST_FEATURE(), train_env=training)
    assert result.normalizers[0].loc.tolist() == [0.5, 3, 1]
    assert result.normalizers[0].scale[:2] == pytest.approx([0.5, 6**0.5])
    assert any("pooled" in text for text in result.warnings) != reduce


def test_a_collector_is_read_where_it_really_steps(evaluate):
    env, policy = TransformedEnv(normalised_pendulum(), Compose(), auto_unwrap=False), gaussian_actor()
    collector = Collector(env, policy, frames_per_batch=50, max_frames_per_traj=100)
    next(iter(collector))
    inner = next(module for module in collector.env.modules() if isinstance(module, VecNormV2))
    result = evaluate(normalised_pendulum, policy, train_env=collector, **SHORT)
    assert result.normalizers[0].count > 50
    assert result.returns == pytest.approx(frozen_pendulum_returns(inner, policy, 2, 15), rel=1e-5)
    collector.shutdown()


@pytest.mark.parametrize("cls", [MultiSyncCollector, MultiAsyncCollector])
@pytest.mark.usefixtures("quick_workers")
def test_a_multi_process_collector(evaluator_for, cls):
    policy = gaussian_actor()
    collector = cls([normalised_pendulum] * 2, policy, frames_per_batch=100, total_frames=400)
    try:
        evaluator, frames = evaluator_for(normalised_pendulum, policy, train_env=collector, **SHORT), 0
        for batch in collector:
            frames += batch.numel()
            result = evaluator.evaluate(step=frames)
        assert frames == 400 and result.normalizers[0].count >= 150
        if cls is MultiSyncCollector:
            locs = [state["observation"] for state in collector.get_distant_attr("env.transform[0].loc")]
            assert result.normalizers[0].loc == pytest.approx(torch.stack(locs).mean(0).numpy(), abs=1e-5)
    finally:
        collector.shutdown()
    with pytest.raises(EvaluationError, match=r"cannot be reached.*weights_dict=\{'env.transform\[0\]'"):
        evaluator.evaluate()


def test_a_collector_that_is_already_collecting_by_itself_is_not_disturbed(evaluate):
    policy = gaussian_actor()
    collector = MultiAsyncCollector([normalised_pendulum], policy, frames_per_batch=50, total_frames=150)
    try:
        batches = iter(collector)
        next(batches)
        with pytest.raises(EvaluationError, match="already collecting.*weights_dict"):
            evaluate(normalised_pendulum, policy, train_env=collector)
        assert len(list(batches)) == 2
    finally:
        collector.shutdown()


def test_a_shared_env_creator_is_read_but_never_written(evaluate):
    creator = EnvCreator(normalised_pendulum)
    training, policy = trained(creator()), gaussian_actor()
    before = training.transform[0].frozen_copy()
    result = evaluate(creator, policy, train_env=training, **SHORT)
    assert result.returns == pytest.approx(frozen_pendulum_returns(before, policy, 2, 15), rel=1e-5)
    assert (training.transform[0].loc == before.loc).all() and not training.transform[0].frozen


FORMS = {
    "module": lambda norm: {"env.transform[1]": norm},
    "state dict": lambda norm: {"env.transform[1]": norm.state_dict()},
    "extra state": lambda norm: {"env.transform[1]": norm.get_extra_state()},
    "WeightStrategy": lambda norm: {"env.transform[1]": WeightStrategy().extract_weights(norm)},
    "extract_weights": lambda norm: {"env.transform[1]": Evaluator.extract_weights(norm)},
    "Compose": lambda norm: {"env.transform": Compose(StepCounter(), norm.clone())},
    "Compose state dict": lambda norm: {"env.transform": Compose(StepCounter(), norm.clone()).state_dict()},
}


@pytest.mark.parametrize("form", FORMS)
def test_weights_dict_wins_over_train_env(evaluator_for, form):
    norm, policy = trained(normalised_pendulum(), 300).transform[0], gaussian_actor()
    evaluator = evaluator_for(
        lambda: pendulum(StepCounter(), vecnorm()),
        gaussian_actor(),
        train_env=trained(normalised_pendulum(), 40),
        **SHORT,
    )
    result = evaluator.evaluate(weights_dict={"policy": policy, **FORMS[form](norm)})
    assert result.returns == pytest.approx(frozen_pendulum_returns(norm, policy, 2, 15), rel=1e-5)
    assert result.provenance["statistics"] == "weights_dict"


def test_an_entry_of_weights_dict_holds_until_it_is_given_again_with_a_warning(evaluator_for):
    evaluator = evaluator_for(normalised_pendulum, gaussian_actor(), **SHORT)
    first = evaluator.evaluate(weights_dict={"env.transform[0]": trained(normalised_pendulum()).transform[0]})
    second = evaluator.evaluate()
    assert second.returns.tolist() == first.returns.tolist()
    assert not first.warnings and "earlier request" in second.warnings[0]


def test_other_transforms_take_weights_too(evaluator_for):
    evaluator = evaluator_for(lambda: transformed(RewardScaling(0, 1)), linear(), num_trajectories=2)
    assert evaluator.evaluate(weights_dict={"env.transform[0]": RewardScaling(0, 3)}).returns.tolist() == [6, 9]


@pytest.mark.parametrize(
    ("weights_dict", "message"),
    [
        (lambda norm: {"env.transform[0]": TensorDict.from_module(norm)}, "holds no statistics.*from_module"),
        (lambda norm: {"env.transform[3]": norm}, r"no normaliser there.*env.transform\[0\]"),
        (lambda norm: {"env.transform[0]": norm, "env.transform[3]": {"a": torch.ones(1)}}, "lacks"),
        (lambda norm: {"critic": norm}, "unknown model id 'critic'"),
    ],
)
def test_a_wrong_entry_of_weights_dict_is_named(evaluator_for, weights_dict, message):
    with pytest.raises(EvaluationError, match=message):
        evaluator_for(normalised_pendulum, gaussian_actor()).evaluate(
            weights_dict=weights_dict(trained(normalised_pendulum(), 10).transform[0])
        )


@pytest.mark.parametrize(
    ("make_env", "training", "message"),
    [
        (
            normalised_pendulum,
            lambda: None,
            r"VecNormV2 on 'observation' \(env.transform\[0\]\) has no statistics.*train_env",
        ),
        (lambda: pendulum(VecNorm(["observation"])), lambda: None, "has no statistics"),
        (gym_stack, lambda: None, "NormalizeObservation.*has no statistics"),
        (normalised_pendulum, normalised_pendulum, "count is 0.*Step the training env"),
        (pendulum, lambda: trained(normalised_pendulum(), 5), "VecNormV2 on 'observation'.*lacks.*Add the same"),
        (lambda: pendulum(vecnorm(stateful=False)), lambda: None, "stateful=True"),
        (normalised_pendulum, lambda: pendulum(vecnorm(stateful=False)), "stateful=True"),
        (
            normalised_pendulum,
            lambda: trained(pendulum(vecnorm(), vecnorm()), 5),
            r"without guessing.*weights_dict=\{'env.transform\[0\]'",
        ),
        (
            lambda: pendulum(VecNormV2(["observation"], ["other"])),
            lambda: trained(normalised_pendulum(), 5),
            "without guessing",
        ),
        (
            normalised_pendulum,
            lambda: trained(transformed(vecnorm(), env=partial(gym.make, "CartPole-v1")), 5),
            r"shape \(4,\) where \(3,\)",
        ),
    ],
)
def test_statistics_that_are_missing_or_do_not_match_give_no_number(evaluate, make_env, training, message):
    with pytest.raises(EvaluationError, match=message):
        evaluate(make_env, gaussian_actor(), train_env=training(), **SHORT)


def test_weights_dict_settles_what_would_be_a_guess(evaluator_for):
    training = trained(pendulum(RenameTransform(["observation"], ["state"]), VecNormV2(["state"])))
    evaluator = evaluator_for(normalised_pendulum, gaussian_actor(), train_env=training, **SHORT)
    result = evaluator.evaluate(weights_dict={"env.transform[0]": training.transform[1]})
    assert np.array_equal(result.normalizers[0].loc, training.transform[1].loc["state"])


def test_the_evaluation_envs_own_statistics_are_used_with_a_warning(evaluate):
    env, policy = trained(normalised_pendulum()), gaussian_actor()
    expected = frozen_pendulum_returns(env.transform[0], policy, 2, 15)
    result = evaluate(env, policy, **SHORT)
    assert result.returns == pytest.approx(expected, rel=1e-5)
    assert "evaluation env's own" in result.warnings[0]


def test_a_subclass_runs_itself(evaluate):
    class Clipped(VecNormV2):
        def _step(self, tensordict, next_tensordict):
            return (
                super()._step(tensordict, next_tensordict).apply(lambda x: x.clamp(-0.3, 0.3) if x.shape == (3,) else x)
            )

    training, policy = trained(pendulum(Clipped(["observation", "reward"]))), gaussian_actor()
    result = evaluate(lambda: pendulum(Clipped(["observation", "reward"])), policy, train_env=training, **SHORT)
    reference = pendulum(RenameTransform(["reward"], ["raw"], create_copy=True), training.transform[0].frozen_copy())
    assert result.returns == pytest.approx(torchrl_loop(reference, policy, [0, 1], 15, "raw"), rel=1e-5)
    assert result.provenance["path_reason"] == "the transform Clipped runs once for each episode"


def test_a_gymnasium_subclass_runs_itself_too(evaluate):
    class Clipped(gym.wrappers.NormalizeObservation):
        def observation(self, observation):
            return super().observation(observation).clip(-0.3, 0.3)

    training, policy = run_gym(Clipped(gym.make("Pendulum-v1"))), nn.Linear(3, 1)
    result = evaluate(lambda: Clipped(gym.make("Pendulum-v1")), policy, train_env=training, **SHORT)
    training.update_running_mean = False
    assert result.returns == pytest.approx(plain_loop(lambda: training, policy, [0, 1], 15), rel=1e-5)


def test_a_normaliser_of_the_users_own_is_pointed_out(evaluate):
    mine = Unknown()
    mine.register_buffer("mean", torch.zeros(3))
    assert "state in Unknown" in evaluate(Countdown, linear(), train_env=transformed(mine)).warnings[0]


def test_statistics_are_read_under_the_normalisers_lock(evaluator_for):
    training = trained(normalised_pendulum(), 10)
    evaluator, norm = (
        evaluator_for(normalised_pendulum, gaussian_actor(), train_env=training, **SHORT),
        training.transform[0],
    )
    asked, real, snapshots = threading.Event(), norm.lock, []

    class Announcing:
        def acquire(self, **options):
            asked.set()
            return real.acquire(**options)

        release = real.release

    norm.lock = Announcing()
    reader = threading.Thread(target=lambda: snapshots.append(evaluator.snapshot()))
    with real:  # training, halfway through an update
        reader.start()
        assert asked.wait(PATIENCE)
        norm._count += 5
    reader.join()
    assert evaluator.evaluate(snapshots[0]).normalizers[0].count == 16


@PATHS
def test_inputs_are_followed_through_renaming_and_joining(evaluate, path):
    def stack():
        copy = RenameTransform(["observation"], ["copy"], create_copy=True)
        return [copy, vecnorm(), RenameTransform(["observation"], ["later"]), CatTensors(["copy", "later"], "joined")]

    training = trained(transformed(*stack()))
    policy = TensorDictModule(linear([0] * 6), ["joined"], ["action"])
    (summary,) = evaluate(lambda: on_path(path, *stack()), policy, train_env=training, num_trajectories=3).normalizers
    fed = (np.array([step for n in lengths(3) for step in range(n)]) - summary.loc[0]) / summary.scale[0]
    assert summary.inputs[:, 0] == pytest.approx([fed.mean(), fed.std(), fed.min(), fed.max()], rel=1e-4)


@pytest.mark.parametrize("make_env", [normalised_pendulum, lambda: pendulum(VecNorm(["observation"])), gym_stack])
def test_load_into_restores_weights_and_statistics(evaluator_for, make_env):
    training = run_gym(make_env()) if make_env is gym_stack else trained(make_env())
    evaluator = evaluator_for(make_env, nn.Linear(3, 1), train_env=training, **SHORT)
    result, policy, env = evaluator.evaluate(), nn.Linear(3, 1), make_env()
    evaluator.run.snapshot(result).load_into(policy, env)
    if make_env is gym_stack:
        again = plain_loop(lambda: env.env, policy, [0, 1], 15)
    else:
        again = torchrl_loop(env, wrapped(policy), [0, 1], 15)
    assert again == pytest.approx(result.returns, rel=1e-5)
