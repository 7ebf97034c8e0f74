"""The policy that plays is the snapshot, for each episode alike, and each row has it to itself."""

from collections import deque
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import InitTracker
from torchrl.modules import LSTMModule

from tests.helpers import (
    Acting,
    Countdown,
    batched,
    codes,
    gaussian_actor,
    lengths,
    linear,
    normalised_pendulum,
    on_path,
    only,
    pendulum,
    torchrl_loop,
    trained,
    wrapped,
)

paths = pytest.mark.parametrize("path", ["fast", "fast env", "general"])
PLANNED = [11, 111, 112, 122]  # by 1, 10, 100, 1, ... over 2 to 5 steps


class Planner:
    def __init__(self):
        self.queue = deque()

    def __call__(self, observation):
        self.queue.extend(() if self.queue else (1.0, 10.0, 100.0))
        return torch.full((len(observation), 1), self.queue.popleft())


class Lazy(nn.Module):
    def forward(self, observation):
        self.planner = getattr(self, "planner", None) or Planner()
        return self.planner(observation)


class OnTensordict(Planner):
    def __call__(self, tensordict):
        return tensordict.set("action", super().__call__(tensordict["observation"]))


PLANNERS = {
    "a helper": lambda: {"policy": Acting(lambda self, x: self.planner(x), planner=Planner())},
    "a new attribute": lambda: {"policy": Lazy()},
    "inside a stock module": lambda: {"policy": wrapped(Planner())},
    "no module": lambda: {"policy": OnTensordict()},
    "from a factory": lambda: {"policy_factory": lambda _: Lazy()},
}


@pytest.mark.parametrize("form", PLANNERS)
def test_a_queue_of_actions_does_not_outlive_its_episode(evaluator_for, form):
    evaluator = evaluator_for(Countdown, num_trajectories=4, num_envs=2, **PLANNERS[form]())
    for result in (evaluator.evaluate(), evaluator.evaluate()):
        assert (result.returns.tolist(), result.warnings) == (PLANNED, [])


def test_what_training_left_in_a_queue_or_a_hidden_state_is_named(evaluator_for, evaluate):
    policy = Acting(lambda self, x: self.planner(x), planner=Planner())
    policy(torch.ones(1, 3))
    assert "'planner.queue'" in only(evaluate(Countdown, policy, num_trajectories=1).warnings)

    def remember(self, x):
        self.hidden = self.hidden + 1
        return self.hidden.expand(len(x), 1)

    policy = Acting(remember, hidden=torch.zeros(1))
    evaluator = evaluator_for(Countdown, policy, num_trajectories=1)
    policy(torch.ones(1, 3))
    assert "training left in 'hidden'" in only(evaluator.evaluate().warnings)


def test_memory_that_training_fills_after_a_clean_start_is_named_at_once(evaluator_for):
    def count(self, x):
        self.steps += 1
        return torch.full((len(x), 1), float(self.steps))

    evaluator = evaluator_for(Countdown, policy := Acting(count, steps=0), num_trajectories=1)
    assert evaluator.evaluate().warnings == []
    policy(torch.ones(1, 3))
    assert codes(evaluator.evaluate().warnings) == ["leftover-state"]


def test_a_policys_own_reset_clears_what_training_left(evaluate):
    class Summing(nn.Module):
        def reset(self):
            self.total = None

        def forward(self, x):
            self.total = x[:, 2:] + (0 if self.total is None else self.total)
            return self.total

    (policy := Summing()).reset(), policy(torch.rand(8, 3))
    result = evaluate(Countdown, policy, num_trajectories=3)
    assert (result.returns.tolist(), result.warnings) == ([3, 6, 10], [])


def test_a_queue_outside_the_policy_is_named(evaluate):
    queue = deque()

    def plan(x):
        if not queue:
            queue.extend((1.0, 10.0))
        return torch.full((len(x), 1), queue.popleft())

    text = evaluate(Countdown, wrapped(plan), num_trajectories=1).warnings
    assert "outside itself, in 'plan's queue'" in text[0] and "sampling-policy" not in codes(text)


def test_a_view_of_the_weights_stays_one(evaluator_for):
    def build(_):
        policy = Acting(lambda self, x: self.views["bias"].expand(len(x), 1))
        policy.layer = linear()
        policy.views = policy.layer.state_dict()
        return policy

    (trained_policy := build(None)).layer.bias.data.fill_(4)
    assert evaluator_for(Countdown, policy_factory=build, num_trajectories=1).evaluate(trained_policy).mean == 8


def test_a_generator_of_the_policys_own_differs_between_rounds_and_repeats(evaluator_for):
    policy = Acting(lambda self, x: torch.tensor(self.rng.random((len(x), 1))), rng=np.random.default_rng(0))
    options = {"num_trajectories": 4, "num_envs": 2, "max_steps": 1, "exploration_type": "random"}
    first, second = (evaluator_for(Countdown, policy, **options).evaluate() for _ in range(2))
    assert len({*first.returns, *second.returns}) == 4 and not (first.warnings or first.notes)


def test_a_draw_from_a_global_generator_that_only_training_makes_is_no_fault(evaluate):
    policy = Acting(lambda self, x: x[:, 2:] * (np.random.rand() if self.training else 1))
    assert evaluate(Countdown, policy, num_trajectories=2).warnings == []


class Centre(nn.Module):
    def __init__(self, learns_in_eval, persistent=True):
        super().__init__()
        self.learns_in_eval = learns_in_eval
        self.register_buffer("offset", torch.full((1,), 10.0), persistent)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, observation):
        self.calls += 1
        if self.training or self.learns_in_eval:
            self.offset *= 0.5
        return observation[:, :1] - self.offset


def test_a_buffer_that_learns_during_evaluation_is_named_and_one_that_only_counts_is_not(evaluate):
    assert "'offset'" in only(evaluate(Countdown, Centre(True), num_trajectories=2).warnings)
    result = evaluate(Countdown, Centre(False), num_trajectories=2)
    assert (result.returns.tolist(), result.warnings) == ([-19, -27], [])


GAINS = {"used": np.ones(1, np.float32), "unused": 1}
SETTINGS = SimpleNamespace(gain=1.0)


def gain():
    return float(GAINS["used"][0])


class Outside(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.schedule, self.seen = [1.0], []

    def scaled(self, x):
        self.seen.append(len(x))
        settings = SETTINGS
        return x * gain() * settings.gain * self.factor * self.schedule[-1]

    def forward(self, observation):
        return self.scaled(observation[:, 2:])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("GAINS['used']", lambda patch, _: patch.setitem(GAINS, "used", np.float32([2]))),
        ("SETTINGS.gain", lambda patch, _: patch.setattr(SETTINGS, "gain", 2.0)),
        ("policy.factor", lambda patch, _: patch.setattr(Outside, "factor", 2.0)),
    ],
)
def test_what_the_policy_reads_from_outside_is_named_once_it_has_changed(evaluator_for, monkeypatch, name, change):
    evaluator = evaluator_for(Countdown, policy := Outside(), num_trajectories=2)
    snapshot = evaluator.snapshot()
    monkeypatch.setitem(GAINS, "unused", 2), policy(torch.ones(1, 3))
    assert evaluator.evaluate(snapshot).warnings == evaluator.evaluate().warnings == []
    change(monkeypatch, policy)
    assert f"reads '{name}'" in only(evaluator.evaluate(snapshot).warnings)
    result = evaluator.evaluate()
    assert (result.returns.tolist(), result.warnings) == ([4, 6], [])


def test_a_list_that_training_changes_is_named(evaluator_for):
    evaluator = evaluator_for(Countdown, policy := Outside(), num_trajectories=1)
    policy.schedule.append(2.0)
    assert "reads 'policy.schedule'" in only(evaluator.evaluate().warnings)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Acting(lambda _, x: torch.distributions.Normal(x[:, 2:], 1.0).sample()),
        lambda: Acting(lambda _, x: nn.functional.dropout(torch.ones(len(x), 64)).mean(1, keepdim=True)),
        lambda: Acting(lambda self, x: torch.tensor(self.rng.random()).expand(len(x), 1), rng=np.random.default_rng(0)),
        lambda: Acting(lambda _, x: (torch.rand(len(x), 1) > 0.01).float()),
    ],
    ids=["torch", "dropout", "a generator of its own", "seldom"],
)
def test_sampling_is_named_unless_it_was_asked_for(evaluate, make):
    assert codes(evaluate(Countdown, make(), num_trajectories=2).warnings) == ["sampling-policy"]
    assert evaluate(Countdown, make(), num_trajectories=2, exploration_type="random").warnings == []


def test_a_draw_that_the_action_does_not_use_is_no_sampling(evaluate):
    both = Acting(lambda _, x: (x[:, 2:], torch.randn(len(x), 1)))
    assert evaluate(Countdown, TensorDictModule(both, ["observation"], ["action", "sample"])).warnings == []


@paths
@pytest.mark.parametrize("mix", [lambda x: x[:, 1:2] - x[:, 1].mean() + 1, lambda x: x[:, 2:].cumsum(0)])
def test_a_policy_that_mixes_its_rows_plays_alone(evaluator_for, path, mix):
    evaluator = evaluator_for(partial(on_path, path), Acting(lambda _, x: mix(x)), num_trajectories=3)
    for result in (evaluator.evaluate(), evaluator.evaluate()):
        assert (result.returns.tolist(), result.warnings, codes(result.notes)) == (lengths(3), [], ["mixed-rows"])
        assert result.provenance["batch_size"] == 1


def test_where_it_cannot_the_result_says_so(evaluate):
    policy = Acting(lambda _, x: x[:, 2:].cumsum(0))
    result = evaluate(partial(batched, "SyncVectorEnv", Countdown), policy, num_trajectories=2)
    assert codes(result.warnings) == ["mixed-rows"] and "num_envs=1" in result.warnings[0]


def test_nor_can_a_policy_that_needs_several_rows(evaluate):
    policy = nn.Sequential(nn.BatchNorm1d(3, track_running_stats=False), linear((0, 1, 0)))
    assert "mixed-rows" in codes(evaluate(Countdown, policy, num_trajectories=3).warnings)


def test_a_squeeze_is_no_mixing(evaluate):
    result = evaluate(Countdown, Acting(lambda _, x: x[:, 2:].squeeze()), num_trajectories=3)
    assert (result.returns.tolist(), result.notes, result.provenance["batch_size"]) == (lengths(3), [], 3)


def test_mixing_behind_weights_that_start_at_zero_is_found_at_the_second_look(evaluator_for):
    policy = nn.Sequential(Acting(lambda _, x: x.cumsum(0)), last := linear((0, 0, 0), 0))
    evaluator = evaluator_for(Countdown, policy, num_trajectories=3)
    assert evaluator.evaluate().notes == []
    last.weight.data[0, 2] = 1
    assert evaluator.evaluate().returns.tolist() == lengths(3)


def test_an_lstm_in_recurrent_mode_does_not_take_episodes_for_steps(evaluate):
    def build(**options):
        torch.manual_seed(0)
        lstm = LSTMModule(3, 8, in_key="observation", out_key="memory", **options)
        return lstm, TensorDictSequential(lstm, wrapped(nn.Linear(8, 1), "memory"))

    lstm, stepwise = build()
    expected = torchrl_loop(pendulum(InitTracker(), lstm.make_tensordict_primer()), stepwise, range(3), 10)
    result = evaluate("Pendulum-v1", build(default_recurrent_mode=True)[1], num_trajectories=3, max_steps=10)
    assert result.returns == pytest.approx(expected, rel=1e-5)


def standstills(evaluator_for, *points):
    """For each step and bias: "w" for a warning, "n" for a note, and else a dot."""
    evaluator, marks = evaluator_for(Countdown, policy := linear(), num_trajectories=1), ""
    for step, bias in points:
        policy.bias.data.fill_(bias)
        result = evaluator.evaluate(step=step)
        marks += "w" if result.warnings else "n" if result.notes else "."
        assert set(codes(result.warnings + result.notes)) <= {"static-weights"}
    return marks


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        ([(1, 1), (2, 2), (1, 3), (2, 3), (3, 3), (4, 4)], "...ww."),
        ([(0, 0), (1, 1), *((step, 2) for step in range(2, 8))], "......ww"),
        ([(step, step // 8) for step in range(7, 18)], "......nnn.."),
        ([*((step, 1) for step in range(7)), (7, 2)], ".....nn."),
        ([(step, step // 4) for step in range(16)], "." * 16),
    ],
    ids=["a restart", "no restart", "a resumed run", "a warm-up", "rare updates"],
)
def test_weights_that_stand_still(evaluator_for, points, expected):
    assert standstills(evaluator_for, *points) == expected


def test_old_weights_with_the_statistics_of_now(evaluator_for):
    training, policy = trained(normalised_pendulum(decay=1.0), 50), gaussian_actor()
    evaluator = evaluator_for(normalised_pendulum, policy, train_env=training, num_trajectories=1, max_steps=2)
    checkpoints, snapshots = {}, {}
    for step in (100, 200, 300):
        training.rollout(10), policy.load_state_dict(gaussian_actor().state_dict())
        checkpoints[step] = {name: value.clone() for name, value in policy.state_dict().items()}
        assert evaluator.evaluate(checkpoints[step], step).warnings == []
        snapshots[step] = evaluator.snapshot()
    assert evaluator.evaluate(snapshots[100]).warnings == []
    for weights, step in ((checkpoints[100], None), (gaussian_actor().state_dict(), 150), (checkpoints[200], 200)):
        assert "newer-statistics" in codes(evaluator.evaluate(weights, step).warnings)
    with pytest.warns(UserWarning, match=r"load_into\(policy, env\). \[unrestored-statistics\]"):
        snapshots[100].load_into(policy)
