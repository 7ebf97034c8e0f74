"""Any state, with a function that acts on a copy of it."""

import threading
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from rleval_nb import EvaluationError, Evaluator, Snapshot, load_run
from tests.conftest import need
from tests.helpers import Countdown, Gate, Painted, batched, codes, lengths, linear, on_path

CONTAINERS = ["raw", "SyncVectorEnv", "AsyncVectorEnv", "SameStep"]


class Agent(nn.Module):
    """As single-file implementations have it, with no forward."""

    def __init__(self, bias=1.0):
        super().__init__()
        self.actor, self.dropout, self.gain = linear(bias=bias), nn.Dropout(0.9), 1.0

    def get_action_and_value(self, x, deterministic=False):
        mean = self.gain * self.dropout(self.actor(x))
        return mean if deterministic else mean + torch.randn_like(mean), None, None


def greedy(agent, observations, deterministic):
    assert not torch.is_grad_enabled()
    return agent.get_action_and_value(observations, deterministic)[0]


class Learner:
    def __init__(self, pay):
        self.space, self.generator = gym.spaces.Discrete(2), np.random.default_rng(0)
        self.net, self.rms = linear(bias=0.0), SimpleNamespace(mean=np.zeros(1), count=0)
        self.optimiser = torch.optim.Adam(self.net.parameters())
        self.teach(pay)

    def teach(self, pay):
        self.net.bias.data[:], self.rms.mean, self.offset = pay / 2, np.full(1, pay / 4), pay / 4

    def __call__(self, observation):
        return self.net(torch.as_tensor(observation)).numpy() + self.rms.mean + self.offset


Pair = namedtuple("Pair", "first second")


def _table(pay):
    return defaultdict(lambda: np.zeros(1), {(np.int64(i), j): np.full(1, pay) for i in range(9) for j in range(9)})


def _nested(pay):
    return defaultdict(lambda: defaultdict(float), {b"%d" % step: defaultdict(float, go=pay) for step in range(9)})


@dataclass(slots=True, frozen=True)
class Slotted:
    net: nn.Module
    pay: float


class Climber:
    """Two of its arrays are one at first, and its tensor has whole numbers."""

    def __init__(self, pay):
        self.best = self.trial = np.ones(1)
        self.more = torch.tensor([0])
        if pay > 1:
            self.best, self.trial, self.more = np.full(1, pay - 0.5), np.zeros(1), torch.tensor([0.5])


class Closing(nn.Module):
    """Reaches its own parts through a closure and a default."""

    def __init__(self, pay):
        super().__init__()
        self.net = Agent(pay / 2)
        self.halve = lambda o: greedy(self.net, o, True)
        self.rest = lambda o, net=self.net: greedy(net, o, True)


# How to make each so that it pays so much at each step, and how it acts.
STATES = {
    "a module": (Agent, lambda agent, o: greedy(agent, torch.as_tensor(o), True)),
    "an array": (lambda pay: np.full((9, 1), pay), lambda table, o: table[int(o[0])]),
    "a tensor": (lambda pay: torch.full((9,), pay), lambda table, o: table[int(o[0])]),
    "a defaultdict": (_table, lambda table, o: table[int(o[0]), int(o[1]) % 9] + table["unseen"]),
    "nested defaultdicts": (_nested, lambda table, o: table[b"%d" % o[0]]["go"] + table[b"0"]["unseen"]),
    "JSON": (lambda pay: {"gains": [pay, None], "name": "x"}, lambda settings, o: [settings["gains"][0]]),
    "networks": (lambda pay: (linear(bias=pay / 2), linear([2], 0)), lambda n, o: n[1](n[0](torch.as_tensor(o)))),
    "a named tuple": (lambda pay: Pair(Agent(pay), [0.0]), lambda pair, o: pair.first.actor.bias + pair.second[0]),
    "an object": (Learner, lambda learner, o: learner(o)),
    "slots": (lambda pay: Slotted(linear(bias=pay / 2), pay / 2), lambda state, o: state.net.bias + state.pay),
    "aliases": (Climber, lambda climber, o: climber.best + climber.more.numpy()),
    "closures": (Closing, lambda state, o: state.halve(torch.as_tensor(o)) + state.rest(torch.as_tensor(o))),
}


@pytest.mark.parametrize("name", STATES)
def test_a_state_is_played_stored_and_restored(evaluator_for, tmp_path, name):
    make, act = STATES[name]
    evaluator = evaluator_for(Countdown, make(1.0), act=act, num_trajectories=3, run_dir=tmp_path)
    first, best = evaluator.evaluate(), evaluator.evaluate(make(4.0))
    assert (first.returns.tolist(), best.returns.tolist()) == (lengths(3), [4 * each for each in lengths(3)])
    assert first.warnings == first.notes == best.warnings == best.notes == []
    stored = load_run(tmp_path).snapshot(best)
    assert evaluator.evaluate(stored).returns.tolist() == best.returns.tolist()
    assert evaluator.confirm(best, 2).returns.tolist() == [8, 12]
    stored.load_into(fresh := make(0.0))
    with torch.no_grad():
        fresh = fresh.eval() if isinstance(fresh, nn.Module) else fresh
        assert np.ravel(act(fresh, np.zeros(3, np.float32))).tolist() == [4]
    assert not isinstance(fresh, Learner) or fresh.optimiser.param_groups[0]["params"][0] is fresh.net.weight


def test_the_state_is_copied_at_the_request(evaluator_for):
    gate, learner = Gate(), Learner(0)
    evaluator = evaluator_for(gate.env, act=learner, num_trajectories=1, busy_policy="queue")
    for pay in (4, 8, 12):
        learner.teach(pay)
        evaluator.trigger_eval()
    learner.teach(-4)
    gate.opened.set(), evaluator.wait()
    assert [result.mean for result in evaluator.run.results] == [8, 16, 24]


@pytest.mark.parametrize("kind", CONTAINERS)
@pytest.mark.parametrize("num_envs", [None, 3])
def test_what_act_changes_is_undone_after_each_episode_and_memory_starts_empty(evaluate, kind, num_envs):
    def act(state, observation, memory):
        state["calls"][0] += 1
        memory["calls"] = memory.get("calls", 0) + 100
        return np.float32([state["calls"][0] + memory["calls"]])

    state = {"calls": np.zeros(1)}
    result = evaluate(lambda: batched(kind, Countdown), state, act=act, num_trajectories=5, num_envs=num_envs)
    assert result.returns.tolist() == [101 * n * (n + 1) / 2 for n in lengths(5)]
    assert state["calls"] == 0 and result.warnings == []


def test_act_gets_the_very_objects_that_the_env_gives_and_the_env_those_of_act(evaluate):
    class Sloppy(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 1, (2,)), gym.spaces.Discrete(2, start=7)

        def reset(self, *, seed=None, options=None):
            self.given = {"not": "its space"}, {"steps": 0}
            return self.given

        def step(self, action):
            assert action is seven
            self.given = [1, [2]], {"steps": self.given[1]["steps"] + 1}
            return self.given[0], 1, self.given[1]["steps"] == 3, False, self.given[1]

    def act(observation, *, info):
        seen.append((observation, info))
        return seven

    env, seen, seven = Sloppy(), [], np.int8(7)
    assert evaluate(lambda: env, act=act, num_trajectories=1).mean == 3
    assert seen[:3] == [({"not": "its space"}, {"steps": 0}), ([1, [2]], {"steps": 1}), ([1, [2]], {"steps": 2})]
    assert type(seen[1][1]) is dict


@pytest.mark.parametrize("kind", CONTAINERS)
def test_batched_gets_tensors_in_the_policys_dtype_with_a_memory_for_each_round(evaluate, kind):
    class Tipping(Countdown):
        def __init__(self):
            super().__init__(np.float64)

        def reset(self, **options):
            return super().reset(**options)[0], {"tip": 10.0}

        def step(self, action):
            return *super().step(action)[:4], {"tip": 0.0}

    def act(agent, observations, info, memory, deterministic):
        assert observations.shape == (2, 3) and [each["tip"] for each in info] == info["tip"].tolist()
        memory["steps"] = memory.get("steps", 0) + 1
        return greedy(agent, observations, deterministic) * memory["steps"] + info["tip"][:, None]

    result = evaluate(lambda: batched(kind, Tipping), Agent(), act=act, batched=True, num_trajectories=5, num_envs=2)
    assert result.returns.tolist() == [10 + n * (n + 1) / 2 for n in lengths(5)] and result.warnings == []


@pytest.mark.parametrize("path", ["fast", "general"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_torchrl_env_gives_a_tensordict(evaluate, path, is_batched):
    for act in (lambda net, td: net(td["observation"]), lambda net, td: td.set("action", net(td["observation"]))):
        result = evaluate(lambda: on_path(path), linear(), act=act, batched=is_batched, num_trajectories=4, num_envs=4)
        assert result.returns.tolist() == lengths(4) and result.warnings == []


def test_draws_follow_the_episodes_seed_and_leave_trainings_alone(evaluate):
    def act(generator, observation):
        return generator.normal(size=1) + torch.randn(1).numpy()

    generator, before = np.random.default_rng(0), torch.get_rng_state()
    options = {"act": act, "num_trajectories": 4, "max_steps": 2, "exploration_type": "random"}
    alone, together = (evaluate(Countdown, generator, num_envs=size, **options) for size in (1, 4))
    assert alone.returns.tolist() == together.returns.tolist() and len(set(alone.returns)) == 4
    assert generator.normal() == np.random.default_rng(0).normal() and torch.get_rng_state().equal(before)
    own = evaluate(Countdown, generator, **{**options, "act": lambda generator, _: generator.normal(size=1)})
    assert len(set(own.returns)) == 4 and alone.warnings == []


def test_other_state_stays_in_memory_with_a_note(evaluator_for, tmp_path):
    state = {"pay": np.ones(1), "history": deque([1.0])}
    evaluator = evaluator_for(
        Countdown, state, act=lambda s, o: s["pay"] + s["history"][-1], num_trajectories=1, run_dir=tmp_path
    )
    state["history"].append(9.0), state["pay"].fill(2)
    result = evaluator.evaluate()
    state["history"].append(0.0)
    assert (result.mean, result.warnings, codes(result.notes)) == (22, [], ["unstored-state"])
    assert "'policy.history'" in result.notes[0] and evaluator.confirm(result, 1).mean == 22
    evaluator.run.snapshot(result).load_into(state)
    assert state["history"] == deque([1, 9])
    with pytest.warns(UserWarning, match=r"lacks the extra state of 'policy\.history'"):
        stored = load_run(tmp_path).snapshot(result)
    assert codes(evaluator.evaluate(stored).warnings) == ["missing-extra-state"]


def test_a_part_that_was_not_there_at_first_stays_in_memory(evaluator_for, tmp_path):
    nets = []
    evaluator = evaluator_for(Countdown, nets, act=lambda nets, o: nets[-1].bias, num_trajectories=1, run_dir=tmp_path)
    nets.append(linear(bias=3))
    result = evaluator.evaluate()
    assert (result.mean, codes(result.notes), evaluator.confirm(result, 1).mean) == (6, ["unstored-state"], 6)


def test_a_large_table_keeps_its_order_and_types_in_a_few_tensors(evaluator_for, tmp_path):
    table = {(np.int16(index), "x"): np.float32([index, 1]) for index in range(5_000, 0, -1)}
    state = table, Counter(a=2), [shared := torch.ones(2), shared]
    path = evaluator_for(Countdown, state, act=lambda state, o: [0]).snapshot().save(tmp_path / "table.safetensors")
    Snapshot.load(path).load_into(fresh := ({}, Counter(), []))
    assert repr(fresh) == repr(state) and path.stat().st_size < 500_000


def test_load_into_changes_nothing_unless_all_fits(evaluator_for):
    snapshot = evaluator_for(Countdown, (np.ones(3), linear()), act=lambda state, o: [0]).snapshot()
    for target in ((np.zeros(3), linear([1, 2])), (np.zeros(3),), (np.zeros(4), linear()), np.zeros(3)):
        with pytest.raises(EvaluationError, match="not fit|cannot be written"):
            snapshot.load_into(target)
        assert not np.any(target[0])


def test_a_modules_snapshot_and_state_dict_pass_between_both_ways_of_acting(evaluator_for):
    plain = evaluator_for(Countdown, linear(bias=2), num_trajectories=1)
    acting = evaluator_for(Countdown, linear(bias=3), act=lambda net, o: net(o), batched=True, num_trajectories=1)
    assert [acting.evaluate(each).mean for each in (plain.snapshot(), linear(bias=5).state_dict())] == [4, 10]
    assert plain.evaluate(acting.snapshot()).mean == 6


def test_a_method_brings_its_object_as_the_state(evaluator_for):
    learner = Learner(4)
    evaluators = [
        evaluator_for(Countdown, policy, act=learner.__call__, num_trajectories=1) for policy in (None, learner)
    ]
    snapshots = [each.snapshot() for each in evaluators]
    learner.teach(0)
    assert [each.evaluate(snapshot).mean for each, snapshot in zip(evaluators, snapshots, strict=True)] == [8, 8]


def test_a_partial_method_brings_its_object_and_keeps_its_keywords(evaluator_for):
    class Moody(Learner):
        def act(self, observation, deterministic=True):
            return self(observation) * (1 if deterministic else 10)

    evaluator = evaluator_for(Countdown, act=partial((moody := Moody(4)).act, deterministic=False), num_trajectories=1)
    snapshot = evaluator.snapshot()
    moody.teach(0)
    assert evaluator.evaluate(snapshot).mean == 80


@pytest.mark.parametrize("size", [3, 100])
@pytest.mark.parametrize("row", [np.ones, lambda count: [1.0] * count])
def test_each_episode_has_its_own_table_whose_factory_draws_from_the_copy(evaluate, size, row):
    class Tabular:
        def __init__(self):
            self.generator = np.random.default_rng(0)
            self.table = defaultdict(lambda: self.generator.random(1), {index: row(1) for index in range(size)})

        def act(self, observation):
            self.table[0][0] += 1
            return [self.table[0][0] + 0 * self.table["unseen"][0]]

    agent = Tabular()
    for num_envs in (1, 2):
        result = evaluate(Countdown, act=agent.act, num_trajectories=5, num_envs=num_envs)
        assert result.returns.tolist() == [n * (n + 3) / 2 for n in lengths(5)] and result.warnings == []
    assert (len(agent.table), agent.table[0][0]) == (size, 1)
    assert agent.generator.random() == np.random.default_rng(0).random()


def test_a_table_with_keys_that_no_file_holds_stays_in_memory(evaluator_for, tmp_path):
    table = {Pair(0, 0): 0.0}
    evaluator = evaluator_for(Countdown, table, act=lambda t, o: [t[1, 1]], num_trajectories=1, run_dir=tmp_path)
    table[Pair(1, 1)] = 3.0
    result = evaluator.evaluate()
    assert (result.mean, codes(result.notes), evaluator.confirm(result, 1).mean) == (6, ["unstored-state"], 6)
    with pytest.warns(UserWarning, match="unstored-state"), pytest.raises(EvaluationError, match="the whole policy"):
        load_run(tmp_path).snapshot(result).load_into({})


def _paying(table, observation):
    return table


@pytest.mark.parametrize("way", ["closure", "default", "partial", "another object's method"])
def test_a_table_outside_the_policy_is_named_once_it_changes(evaluator_for, tmp_path, way):
    class Owner:
        def act(self, policy, observation):
            return self.table

    table = (owner := Owner()).table = np.ones(1)
    options = {
        "closure": {"act": lambda o: table},
        "default": {"act": lambda o, own=table: own},
        "partial": {"act": partial(_paying, table)},
        "another object's method": {"policy": [0], "act": owner.act},
    }[way] | {"num_trajectories": 1}
    evaluator = evaluator_for(Countdown, **options)
    stored = Snapshot.load(evaluator.snapshot().save(tmp_path / "first"))
    assert evaluator.evaluate().warnings == []
    table[:] = 2
    for result in (evaluator.evaluate(), evaluator_for(Countdown, **options).evaluate(stored)):
        assert codes(result.warnings) == ["uncaptured-state"] and "Pass it as the policy" in result.warnings[0]
    with pytest.raises(EvaluationError, match="act had no policy|not fit|cannot be written"):
        stored.load_into(table)


def test_a_module_or_a_generator_that_the_state_shares_with_training_is_named(evaluate):
    live, generator, env, seen = linear(), np.random.default_rng(0), gym.make("CartPole-v1"), []

    def warnings(env, policy, act):
        return codes(evaluate(env, policy, act=act, num_trajectories=2, exploration_type="random").warnings)

    assert warnings(Countdown, [lambda: live.bias], lambda state, o: state[0]()) == ["uncaptured-state"]
    drawing = defaultdict(lambda: generator.random(1))
    assert "global-generator" in warnings(Countdown, drawing, lambda table, o: table[0])
    assert "global-generator" in warnings("CartPole-v1", None, lambda o: env.action_space.sample())
    assert warnings("CartPole-v1", None, lambda o: env.action_space.sample() if o[0] > 9 else 0) == []
    live.register_forward_hook(lambda module, inputs, output: seen.append(output))
    with pytest.raises(EvaluationError, match="forward hook <lambda> on its Linear shares state"):
        Evaluator(Countdown, live, act=lambda net, o: net(o), batched=True)
    evaluate(Countdown, (live, seen), act=lambda state, o: state[0](o), batched=True)
    assert seen == []


def test_a_space_as_the_state_is_a_random_baseline_that_repeats(evaluator_for):
    space = gym.spaces.Discrete(2)
    evaluator = evaluator_for("CartPole-v1", space, act=lambda space, o: space.sample(), exploration_type="random")
    first, second = evaluator.evaluate(), evaluator.evaluate()
    assert first.returns.tolist() == second.returns.tolist() and len(set(first.returns)) > 5 and first.warnings == []


@pytest.mark.parametrize("make", [np.ones, torch.ones, lambda size: {index: np.ones(size) for index in range(99)}])
def test_a_table_that_stands_still_or_diverges_is_named(evaluator_for, make):
    table = make(1)
    evaluator = evaluator_for(Countdown, table, act=lambda table, o: [1], num_trajectories=1)
    values = table[37] if isinstance(table, dict) else table
    for step in (1, 2, 3):
        values += 1
        assert evaluator.evaluate(step=step).warnings == []
    assert [codes(evaluator.evaluate(step=step).warnings) for step in (1, 2)] == [[], ["static-weights"]]
    values[:] = np.nan
    assert codes(evaluator.evaluate(step=3).warnings) == ["nan-state"]


@pytest.mark.parametrize("is_used_first", [False, True])
def test_what_training_left_in_an_agent_is_named_until_act_resets_it(evaluator_for, is_used_first):
    class Planner:
        steps = 0

        def reset(self):
            self.steps = 0

        def act(self, observation):
            self.steps += 1
            return [self.steps < 50]

    def afresh(planner, observation, memory):
        if not memory:
            planner.reset()
            memory["has_begun"] = True
        return planner.act(observation)

    for act, expected in ((Planner.act, (0, ["leftover-state"])), (afresh, (2, []))):
        planner = Planner()
        planner.steps = 99 * is_used_first
        evaluator = evaluator_for(Countdown, planner, act=act, num_trajectories=1)
        evaluator.evaluate() if not is_used_first else None
        planner.steps = 99
        assert ((result := evaluator.evaluate()).mean, codes(result.warnings)) == expected


def test_an_agents_reset_is_never_run_and_what_acting_never_reads_raises_no_warning(evaluator_for, tmp_path):
    class Scribe:
        def __init__(self, folder):
            self.folder, self.buffer, self.table, self.last = folder, np.full(9, np.nan), {Pair(0, 0): 0.0}, None
            self.epsilon = 1.0

        def reset(self):
            self.last = None
            self.table.clear()
            (self.folder / "log").touch()

        def act(self, observation):
            self.last = observation[0]
            return [self.table[0, 0]]

    evaluator = evaluator_for(Countdown, act=(scribe := Scribe(tmp_path)).act, num_trajectories=1)
    for step in range(1, 12):
        scribe.table[0, 0], scribe.epsilon, scribe.last = step, max(0, 4 - step), 7.0
        result = evaluator.evaluate(step=step)
        assert (result.mean, result.warnings, result.notes) == (2 * step, [], [])
    evaluator.snapshot().load_into(other := Scribe(folder := Path("elsewhere")))
    assert (str(folder / "x"), other.table, list(tmp_path.iterdir())) == ("elsewhere/x", {(0, 0): 11}, [])


def test_a_draw_that_only_training_makes_is_not_blamed_on_act(evaluate):
    generator, stop = np.random.default_rng(0), threading.Event()
    drew = threading.Condition()

    def train():
        while not stop.is_set():
            with drew:
                generator.random()
                drew.notify_all()
            stop.wait(1e-5)

    def act(observation, deterministic):
        with drew:  # so that training draws during each call
            drew.wait()
        return [1 if deterministic else generator.random()]

    (training := threading.Thread(target=train)).start()
    try:
        greedy_result, random_result = (
            evaluate(Countdown, act=act, num_trajectories=2, exploration_type=each) for each in ("mode", "random")
        )
    finally:
        stop.set(), training.join()
    assert greedy_result.warnings == [] and "global-generator" in codes(random_result.warnings)


def test_act_is_not_asked_about_an_episodes_last_observation(evaluate):
    def make():
        return gym.wrappers.vector.RecordEpisodeStatistics(gym.make_vec("FrozenLake-v1", 3, "sync"))

    table = {state: 1 for state in range(16) if state not in (5, 7, 11, 12, 15)}
    alone, together = (evaluate(env, table, act=dict.__getitem__) for env in ("FrozenLake-v1", make))
    assert together.lengths.tolist() == alone.lengths.tolist() and len(set(alone.lengths)) > 2


def test_the_checks_see_through_act(evaluator_for, evaluate):
    live, table, count = Agent().eval(), np.ones(1), [0]

    def counting(observation):
        count[0] += 1
        return [count[0]]

    def warnings(policy, act, **options):
        return codes(evaluate(Countdown, policy, act=act, num_trajectories=3, **options).warnings)

    assert warnings(live, lambda agent, o: greedy(live, o, True), batched=True) == ["uncaptured-state"]
    assert "uncaptured-state" in warnings(None, counting)
    assert warnings(live, lambda agent, o: agent.get_action_and_value(o)[0], batched=True) == ["sampling-policy"]
    assert "global-generator" in warnings(table, lambda table, o: np.random.rand(1))
    mixing = evaluate(Countdown, act=lambda o: o[:, 1:2].mean(0).expand(len(o), 1), batched=True, num_trajectories=3)
    assert (mixing.returns.tolist(), codes(mixing.notes)) == ([0, 3, 8], ["mixed-rows"])
    with pytest.raises(EvaluationError, match="'action' is not finite in episode 0"):
        evaluate(Countdown, act=lambda o: [np.nan])
    assert codes(evaluate("Pendulum-v1", act=lambda o: [9.0], max_steps=2).notes) == ["action-outside"]

    evaluator = evaluator_for((gate := Gate()).env, act=lambda o: table, num_trajectories=1)
    evaluator.trigger_eval(), gate.wait_until_entered()
    table[:] = 2
    gate.opened.set()
    assert codes(evaluator.wait().warnings)[0] == "uncaptured-state"


@pytest.mark.parametrize("backend", ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)])
def test_replays_and_confirmations_on_each_back_end(evaluator_for, request, tmp_path, backend):
    need("av")
    if backend == "ray":
        request.getfixturevalue("ray_cluster")
    state = _table(0.0), Agent(0.0)

    def act(state, observation):
        return state[0][int(observation[0]), 0] + state[1].actor.bias.numpy()

    evaluator = evaluator_for(Painted, state, act=act, num_trajectories=3, backend=backend, run_dir=tmp_path)
    state[0].update(_table(2.0)), state[1].actor.bias.data.fill_(1)
    result = evaluator.evaluate()
    state[0].clear()
    replay = evaluator.replay(result, 1)
    assert result.returns.tolist() == [6, 9, 12] and evaluator.confirm(result, 2).returns.tolist() == [6, 9]
    assert (replay.rewards.tolist(), len(replay.frames), replay.warnings, result.warnings) == ([3, 3, 3], 4, [], [])


@pytest.mark.parametrize(
    ("policy", "line"),
    [
        (Agent(), "act=lambda agent, observation: agent.get_action_and_value(observation)[0], batched=True"),
        (np.ones((500, 6)), "act=lambda table, observation: table[observation].argmax()"),
        (defaultdict(lambda: np.ones(6)), "act=lambda table, observation: table[observation].argmax()"),
        ((linear(), linear([1])), "act=lambda nets, observation: nets[1](nets[0](observation)), batched=True"),
        (
            type("Own", (), {"select_action": lambda self, o: 0})(),
            "act=lambda agent, observation: agent.select_action(",
        ),
    ],
)
def test_the_error_shows_the_line_to_write(evaluate, policy, line):
    with pytest.raises(TypeError) as raised:
        Evaluator(Countdown, policy)
    assert line in str(raised.value)
    arguments = str(raised.value).partition("Evaluator(env, policy, ")[2]
    env = Countdown if "batched" in line else "Taxi-v4"
    assert len(evaluate(env, policy, max_steps=2, **eval(f"dict({arguments}")).returns) == 20


def test_mistakes_are_named_with_their_cure(evaluator_for, evaluate):
    class Squashed(nn.Module):
        def forward(self, x):
            return x, x

        def get_action(self, x): ...

    for arguments, error, text in (
        ({"policy": [0], "act": lambda o: 0}, TypeError, r"called as act\(policy, observation\)"),
        ({"policy": [0], "act": lambda o, info: 0}, TypeError, r"called as act\(policy, observation\)"),
        ({"act": lambda table, o: 0}, TypeError, r"act\(observation\), since there is no policy"),
        ({"policy": "CartPole-v1"}, TypeError, "The env comes first"),
        ({"policy": Learner(1).__call__}, EvaluationError, r"act=agent\.method"),
        ({"policy": type("Own", (), {"act": lambda self, o, epsilon: 0})()}, TypeError, r"observation, epsilon=\.\.\."),
        ({"act": 3}, TypeError, "act must be callable"),
        ({"policy": linear(), "batched": True}, TypeError, "goes with act="),
        ({"policy_factory": linear, "act": abs}, ValueError, "cannot be combined with policy_factory"),
        ({"policy": {"a": [threading.Lock()]}, "act": max}, EvaluationError, r"'policy\.a\.0' \(a lock\)"),
    ):
        with pytest.raises(error, match=text):
            Evaluator(Countdown, **arguments)
    for env, arguments, text in (
        (Countdown, {"policy": lambda observation: observation[0] > 0}, r"Evaluator\(env, act=function\)"),
        (Countdown, {"policy": Squashed()}, r"agent\.get_action\(observation\)\[0\], batched=True"),
        (Countdown, {"policy": linear(), "act": lambda net, o: net(o)}, "pass batched=True"),
        (Countdown, {"act": lambda o: None}, "returned None, where the env takes one of Box"),
        ("CartPole-v1", {"act": lambda o: (1, -0.7)}, r"a tuple of 2.*take \[0\]"),
        ("CartPole-v1", {"act": lambda o: o[:, :2], "batched": True}, r"shape \(20, 2\).*argmax"),
        ("CartPole-v1", {"act": lambda o: 0.7}, "whole numbers"),
        (Countdown, {"policy": linear(bias=np.nan), "act": lambda net, o: [0]}, "'bias' holds NaN"),
    ):
        with pytest.raises(EvaluationError, match=text):
            evaluate(env, **arguments)
    with pytest.raises(TypeError, match="write step="):
        evaluator_for(Countdown, np.ones(1), act=lambda table, o: table).evaluate(1_000)
    with pytest.raises(TypeError, match="takes no weights"):
        evaluator_for(Countdown, act=lambda o: [1]).evaluate(linear())
