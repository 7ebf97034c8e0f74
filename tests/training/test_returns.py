"""The training return is that of whole episodes, as the envs themselves have paid them."""

from functools import partial
from itertools import chain, islice

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import NormalizeReward, RecordEpisodeStatistics, vector
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data.postprocs import MultiStep
from torchrl.envs import (
    Compose,
    FrameSkipTransform,
    GymEnv,
    GymWrapper,
    NoopResetEnv,
    RewardScaling,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    VecNormV2,
)

from tests.helpers import Countdown, linear, transformed, wrapped

pytestmark = pytest.mark.filterwarnings("error:.*unread-training", "ignore::FutureWarning", "ignore::UserWarning")


class Counting(Countdown):
    """Its episodes last 3 to 13 steps and pay 1, 2, 3 and so on, so that no part has the sum of a whole one."""

    def __init__(self, offset=0, truncates=False):
        super().__init__()
        self.action_space = gym.spaces.Box(-9, 9, (1,))
        self.episodes, self.truncates, self.paid = offset, truncates, []

    def reset(self, *, seed=None, options=None):
        self.episodes, self.steps = self.episodes + 1, 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        has_ended = self.steps == 3 + 4 * self.episodes % 11
        self.paid += [100 + self.steps * (self.steps + 1) / 2] if has_ended else []
        flags = has_ended and not self.truncates, has_ended and self.truncates
        return self.observe(), self.steps + 100.0 * (self.steps == 1), *flags, {}


WHOLE = {100 + n * (n + 1) / 2 for n in range(3, 14)}


def returns(evaluator):
    frame = evaluator.run.training()
    assert list(frame) == ["step", "name", "value"] and set(frame.name) <= {"return"}
    return frame.value.tolist()


def label(evaluator):
    return next(each.name for each in evaluator.run.figure().data if each.name.startswith("training return"))


def paid(sims):
    return sorted(total for each in sims for total in each.paid)


def serial(sims):
    return SerialEnv(len(sims), [lambda sim=sim: GymWrapper(sim) for sim in sims])


def feed(evaluator, batches):
    for step, batch in enumerate(batches, 1):
        evaluator.tick(step, batch=batch)


@pytest.fixture
def evaluator_of(evaluator_for):
    return partial(evaluator_for, Countdown, linear())


@pytest.fixture
def collector_of():
    made = []

    def make(env, frames_per_batch, kind=Collector, **options):
        policy = wrapped(linear())
        made.append(kind(env, policy, frames_per_batch=frames_per_batch, total_frames=12 * frames_per_batch, **options))
        return made[-1]

    yield make
    for collector in made:
        collector.shutdown()


@pytest.mark.parametrize("is_given", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"split_trajs": True},
        {"track_traj_ids": False},
        {"postproc": MultiStep(0.5, 3)},
        {"reset_at_each_iter": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("rows", "steps"), [(1, 7), (3, 5), (2, 1)])
def test_episodes_that_span_a_collectors_batches(evaluator_of, collector_of, rows, steps, options, is_given):
    sims = [Counting(row, truncates=row == 1) for row in range(rows)]
    collector = collector_of(serial(sims) if rows > 1 else GymWrapper(sims[0]), rows * steps, **options)
    feed(evaluator := evaluator_of(train_env=collector if is_given else None), collector)
    assert sorted(returns(evaluator)) == paid(sims)


@pytest.mark.parametrize("is_given", [True, False])
def test_a_batchs_end_that_is_only_marked_as_truncated_ends_nothing(evaluator_of, collector_of, is_given):
    sims = [Counting(row, truncates=True) for row in range(3)]
    collector = collector_of(serial(sims), 15, set_truncated=True)
    feed(evaluator := evaluator_of(train_env=collector if is_given else None), collector)
    undecided = [sim.paid.pop() for sim in sims if sim.steps == 0]
    assert sorted(returns(evaluator)) == paid(sims) and len(undecided) < 3


@pytest.mark.parametrize(
    ("kind", "options"),
    [(MultiSyncCollector, {"cat_results": 0}), (MultiSyncCollector, {"split_trajs": True}), (MultiAsyncCollector, {})],
)
@pytest.mark.usefixtures("quick_workers")
def test_collectors_in_other_processes(evaluator_of, collector_of, kind, options):
    def make_env(offset):
        return transformed(RewardScaling(0, 1), env=partial(Counting, offset))

    collector, ended = collector_of([partial(make_env, 0), partial(make_env, 5)], 14, kind, **options), 0
    evaluator = evaluator_of(train_env=collector)
    for step, batch in enumerate(collector):
        evaluator.tick(step, batch=batch)
        ended += int(batch["next", "done"].sum())
    assert len(returns(evaluator)) == ended > 10 and set(returns(evaluator)) <= WHOLE
    assert label(evaluator) == "training return (scaled or clipped rewards)"


@pytest.mark.parametrize("counter", [[], [StepCounter]])
def test_an_episode_with_a_part_that_tick_never_saw_is_left_out(evaluator_of, collector_of, counter):
    collector = collector_of(transformed(*(each() for each in counter), env=Counting), 20)
    feed(evaluator := evaluator_of(train_env=None if counter else collector), islice(collector, 1, None, 2))
    assert len(returns(evaluator)) > 5 and set(returns(evaluator)) <= WHOLE


@pytest.mark.parametrize("layer", [partial(FrameSkipTransform, 2), partial(NoopResetEnv, 2, random=False)])
def test_a_step_counter_that_does_not_count_the_batchs_frames_loses_no_episode(evaluator_of, layer):
    env = TransformedEnv(GymEnv("CartPole-v1", max_episode_steps=6), Compose(StepCounter(), layer()))
    batches = [env.rollout(25, break_when_any_done=False) for _ in range(2)]
    feed(evaluator := evaluator_of(), batches)
    expected = [6 if layer.func is FrameSkipTransform else 4]
    assert returns(evaluator)[-10:] == expected * 10


def test_rollouts_and_single_steps(evaluator_of):
    env = serial(sims := [Counting(0), Counting(4)])
    feed(evaluator := evaluator_of(), (env.rollout(9, break_when_any_done=False) for _ in range(6)))
    assert sorted(returns(evaluator)) == paid(sims) != []
    for sim in sims:
        sim.paid.clear()
    evaluator, data = evaluator_of(train_env=env), env.reset()
    for step in range(40):
        stepped, data = env.step_and_maybe_reset(env.rand_action(data))
        evaluator.tick(step, stepped)
    assert sorted(returns(evaluator)) == paid(sims)


def test_several_agents_give_their_mean(evaluator_of):
    rewards, done = torch.tensor([[1.0, 3], [5, 7], [2, 2]])[..., None], torch.tensor([[False], [True], [False]])
    batch = TensorDict({"next": {"agents": {"reward": rewards}, "done": done}}, [3])
    feed(evaluator := evaluator_of(), [batch, batch])
    assert returns(evaluator) == [8, 10] and label(evaluator) == "training return (as collected)"


@pytest.mark.parametrize(
    ("layers", "remark"),
    [("sum norm", ""), ("beside", ""), ("norm", " (normalised rewards)"), ("norm sum", " (normalised rewards)")],
)
def test_the_label_says_when_the_tasks_own_reward_cannot_be_had(evaluator_of, collector_of, layers, remark):
    kinds = {"sum": RewardSum, "norm": lambda: VecNormV2(["reward"]), "beside": lambda: VecNormV2(["reward"], ["x"])}
    sim = Counting()
    collector = collector_of(transformed(*(kinds[name]() for name in layers.split()), env=lambda: sim), 7)
    feed(evaluator := evaluator_of(train_env=collector), collector)
    assert (returns(evaluator) == sim.paid) == (not remark) and label(evaluator) == f"training return{remark}"
    assert len(returns(evaluator)) == len(sim.paid)


@pytest.mark.parametrize("ticks", ["before the reset", "after the reset"])
@pytest.mark.parametrize("recorders", ["vector", "each", "both"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasiums_vector_envs_in_each_autoreset_mode(evaluator_of, mode, recorders, ticks):
    sims, wrap = (
        [Counting(row) for row in range(3)],
        (lambda env: env) if recorders == "vector" else RecordEpisodeStatistics,
    )
    envs = gym.vector.SyncVectorEnv([partial(wrap, sim) for sim in sims], autoreset_mode=mode)
    if recorders == "vector" or (recorders, mode) == ("both", "SameStep"):  # Gymnasium refuses both in the others
        envs = vector.RecordEpisodeStatistics(envs)
    evaluator = evaluator_of()
    envs.reset()
    for step in range(60):
        _, _, ended, _, info = envs.step(np.zeros((3, 1)))
        if ticks == "before the reset":
            evaluator.tick(step, info)
        if mode == "Disabled" and ended.any():
            envs.reset(options={"reset_mask": ended})
        if ticks == "after the reset":
            evaluator.tick(step, info)
    assert sorted(returns(evaluator)) == paid(sims)


def test_sums_that_gymnasium_has_lost_for_good_are_left_out(evaluator_of):
    sims = [partial(Counting, row) for row in range(3)]
    envs, infos = vector.RecordEpisodeStatistics(gym.vector.SyncVectorEnv(sims, autoreset_mode="Disabled")), []
    envs.reset()
    for _ in range(60):
        _, _, ended, _, info = envs.step(np.zeros((3, 1)))
        infos.append(info)
        if ended.any():
            envs.reset(options={"reset_mask": ended})
    with pytest.warns(RuntimeWarning, match="left out.*wrap each sub-env"):
        (evaluator := evaluator_of()).tick(60, infos)
    assert set(returns(evaluator)) <= WHOLE


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_single_gymnasium_env(evaluator_of, is_inside):
    sim = Counting()
    env = NormalizeReward(RecordEpisodeStatistics(sim)) if is_inside else RecordEpisodeStatistics(NormalizeReward(sim))
    evaluator = evaluator_of(train_env=env)
    env.reset()
    for step in range(40):
        *_, ended, _, info = env.step(np.zeros(1))
        evaluator.tick(step, info)
        if ended:
            env.reset()
    assert (returns(evaluator) == sim.paid) == is_inside == (label(evaluator) == "training return")


def test_a_batch_that_cannot_give_returns_is_answered(evaluator_of):
    evaluator = evaluator_of()
    with pytest.raises(TypeError, match="batch must be a TorchRL batch.*not a ndarray"):
        evaluator.tick(1, np.zeros(3))
    with pytest.raises(ValueError, match=r"no \('next', 'reward'\)"):
        evaluator.tick(1, TensorDict(x=torch.zeros(3), batch_size=[3]))
    with pytest.warns(RuntimeWarning, match="Wrap the training env in RecordEpisodeStatistics"):
        evaluator.tick(1, {"final_obs": np.zeros(2)})


@pytest.mark.parametrize("layers", [[], [StepCounter, RewardSum]])
def test_the_padding_of_a_rollout_until_all_are_done_holds_no_episodes(evaluator_of, layers):
    env = serial(sims := [Counting(row) for row in range(3)])
    env = TransformedEnv(env, Compose(*(each() for each in layers)))
    feed(evaluator := evaluator_of(), [env.rollout(50, break_when_any_done=False, break_when_all_done=True)])
    assert sorted(returns(evaluator)) == paid(sims)


def test_a_reset_between_rollouts_shows_in_discrete_observations(evaluator_of):
    env = GymEnv("Taxi-v4", max_episode_steps=20)
    env.set_seed(0)
    batches = [env.rollout(30, break_when_any_done=False) for _ in range(3)]
    feed(evaluator := evaluator_of(), batches)
    assert returns(evaluator) == [batch["next", "reward"][:20].sum() for batch in batches]


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ({"reset_at_each_iter": True}, (3, 9)),
        ({"track_traj_ids": False}, (3, 9)),
        ({}, (27,)),
        ({"split_trajs": True}, None),
    ],
)
def test_marked_ends_in_other_layouts(evaluator_of, collector_of, options, shape):
    sims = [Counting(row) for row in range(3)]
    collector = collector_of(serial(sims), 27, set_truncated=True, **options)
    feed(evaluator := evaluator_of(train_env=collector), (each.reshape(shape) if shape else each for each in collector))
    assert sorted(returns(evaluator)) == paid(sims)


def test_a_warm_up_and_two_collectors_in_turn_are_not_joined(evaluator_of, collector_of):
    sims = [Counting(row) for row in range(3)]
    first = collector_of(GymWrapper(sims[1]), 4, set_truncated=True)
    second = collector_of(GymWrapper(sims[2]), 4)
    batches = chain([GymWrapper(sims[0]).rollout(9, break_when_any_done=False)], islice(first, 1), second)
    feed(evaluator := evaluator_of(train_env=first), batches)
    assert sorted(returns(evaluator)) == paid(sims)


def test_batches_that_were_collected_beforehand_and_a_postproc_that_scales(evaluator_of, collector_of):
    collector = collector_of(GymWrapper(sim := Counting()), 7, postproc=RewardScaling(0, 2, [("next", "reward")]))
    feed(evaluator := evaluator_of(train_env=collector), [batch.clone() for batch in collector])
    assert returns(evaluator) == [2 * each for each in sim.paid] and "scaled" in label(evaluator)


def test_single_steps_that_could_be_taken_for_time_are_warned_of(evaluator_of):
    env = serial([Counting(0), Counting(4)])
    with pytest.warns(RuntimeWarning, match="do not follow each other in time.*train_env"):
        evaluator_of().tick(1, env.step(env.rand_action(env.reset())))


@pytest.mark.parametrize("how", ["a list of infos", "a reset of all"])
def test_other_loops_with_autoreset_disabled(evaluator_of, how):
    sims = [Counting(row) for row in range(3)]
    envs = gym.vector.SyncVectorEnv([lambda sim=sim: sim for sim in sims], autoreset_mode="Disabled")
    envs, evaluator = vector.RecordEpisodeStatistics(envs), evaluator_of()
    envs = vector.DictInfoToList(envs) if how == "a list of infos" else envs
    envs.reset()
    for step in range(60):
        _, _, ended, _, info = envs.step(np.zeros((3, 1)))
        evaluator.tick(step, info)
        if ended.any():
            envs.reset(options={"reset_mask": ended} if how == "a list of infos" else None)
    assert sorted(returns(evaluator)) == paid(sims)


def test_the_same_batch_at_the_same_step_counts_once(evaluator_of, collector_of):
    evaluator = evaluator_of()
    for step, batch in enumerate(collector_of(GymWrapper(sim := Counting()), 7)):
        for _ in range(3):
            evaluator.tick(step, batch)
    evaluator.tick(99, scalars={"return": [0.1, 2]})
    assert returns(evaluator) == [*sim.paid, 0.1, 2]


@pytest.mark.parametrize(
    ("skipped", "step_of"),
    [(2, lambda index: 2 * index), (2, lambda index: index), (1, lambda index: index - 1), (3, lambda i: 999 + i)],
    ids=["frames", "batches", "updates", "resumed"],
)
def test_a_warm_up_that_ends_within_the_first_episode_leaves_that_one_out(evaluator_of, collector_of, skipped, step_of):
    collector = collector_of(GymWrapper(sim := Counting()), 2)
    evaluator = evaluator_of(train_env=collector)
    for index, batch in islice(enumerate(collector, 1), skipped, None):
        evaluator.tick(step_of(index), batch)
    assert returns(evaluator) == sim.paid[1:] != []


def test_the_same_info_at_the_same_step_counts_once(evaluator_of):
    evaluator, info = evaluator_of(), {}
    for step, episode in [(1, None), (1, {"r": 3}), (1, {"r": 3}), (2, {"r": 4})]:
        info["episode"] = episode
        evaluator.tick(step, info), evaluator.tick(step, info)
    assert returns(evaluator) == [3, 3, 4]


def test_a_shuffled_batch_is_warned_of(evaluator_of, collector_of):
    batch = next(iter(collector_of(GymWrapper(Counting()), 50)))
    with pytest.warns(RuntimeWarning, match="before it is shuffled"):
        evaluator_of().tick(1, batch[torch.randperm(50, generator=torch.Generator().manual_seed(0))])


def test_losses_in_the_place_of_the_batch_are_warned_of_at_once(evaluator_of):
    with pytest.warns(RuntimeWarning, match="go in scalars="):
        evaluator_of().tick(1, {"loss": 0.5})


def test_an_env_without_a_recorder_is_soon_warned_of(evaluator_of):
    with pytest.warns(RuntimeWarning, match="Wrap the training env"):
        feed(evaluator_of(train_env=Counting()), [{}] * 1_500)
