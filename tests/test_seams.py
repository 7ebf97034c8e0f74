"""A new kind of policy, env, normaliser or check is one class and one entry in a registry."""

from unittest import mock

import gymnasium as gym
import numpy as np
import pytest
import torch

from rleval_nb import EvaluationError, Evaluator, load_run
from rleval_nb.adapters.weights import Weights
from rleval_nb.agents import registry as agents
from rleval_nb.agents.base import Agent
from rleval_nb.checks import registry as checks
from rleval_nb.checks.base import Check
from rleval_nb.envs import registry as envs
from rleval_nb.envs.base import ActionSpec, EnvBatch, Specs
from rleval_nb.envs.batch import ArrayBatch, Step
from rleval_nb.normalizers import registry as normalizers
from rleval_nb.normalizers.base import Affine, NormalizerKind
from rleval_nb.records import Finding
from tests.helpers import Countdown, lengths, linear, on_path, wrapped


class Table:
    """The action for each step. It is not a module, and cannot be called."""

    def __init__(self, *actions):
        self.actions = np.array(actions, np.float32)


class TableAgent(Agent):
    accepts = staticmethod(lambda policy: isinstance(policy, Table))
    capture = staticmethod(lambda policy: Weights({"actions": torch.tensor(policy.actions)}))
    load = staticmethod(lambda weights, policy: np.copyto(policy.actions, weights.tensors["actions"].numpy()))

    def act(self, batch, infos):
        steps = batch.array("observation")[:, 0].astype(int) % len(self.policy.actions)
        batch.put("action", self.policy.actions[steps] + [info.get("bonus", 0) for info in infos()])


class Corridor:
    """Of no library that the evaluator knows. It is ``2 + seed`` long, and pays the action at each step."""

    def enter(self, seed):
        self.position, self.length = 0, 2 + seed

    def close(self):
        pass


class Corridors(EnvBatch):
    specs = Specs(observations={"observation": True}, actions=[ActionSpec("action", (1,))])
    accepts = staticmethod(lambda env: isinstance(env, Corridor))

    def look(self, **entries):
        ended = np.array([[env.position >= env.length] for env in self.envs])
        positions = np.float32([[env.position] for env in self.envs])
        return ArrayBatch(observation=positions, done=ended, terminated=ended, **entries)

    def reset(self, seeds, live):
        self.envs = self.instances.take(len(seeds))
        for env, seed in zip(self.envs, seeds, strict=True):
            env.enter(seed)
        return self.look()

    def step(self, batch, live):
        for env in self.envs:
            env.position += 1
        return Step(self.look(reward=batch.array("action")), self.look())

    def infos(self):
        return [{"far": env.position == 4} for env in self.envs]


class Centring(gym.ObservationWrapper):
    def __init__(self, env, mean=0.0, count=0):
        super().__init__(env)
        self.mean, self.count, self.learns = np.full(3, mean, np.float32), count, True

    def observation(self, observation):
        if self.learns:
            self.count += 1
            self.mean += (observation - self.mean) / self.count
        return observation - self.mean


class CentringKind(NormalizerKind):
    name, types = "Centring", (Centring,)

    def keys(self, target):
        return [("observation", "observation")]

    def read(self, target):
        return {"observation": {"mean": target.mean.copy(), "count": np.array(target.count)}}

    def freeze(self, target):
        target.learns = False

    def write(self, target, raws, config):
        target.mean = raws["observation"]["mean"].copy()

    def affine(self, raw, config):
        return Affine(raw["mean"], np.ones_like(raw["mean"]))


class Idle(Check):
    codes, moved = ("idle-policy", "worse"), False

    def on_action(self, batch, live):
        self.moved |= batch.array("action")[live].any()

    def on_rollout(self, setup, job, outcome):
        if not self.moved:
            yield Finding("idle-policy", "Every action was 0. Check the weights.")

    def on_result(self, evaluation, previous):
        if previous and evaluation.mean < previous.mean:
            yield Finding("worse", f"It was {previous.mean:g}.", is_note=True)


@pytest.fixture(autouse=True)
def registered():
    additions = [(agents.KINDS, TableAgent), (envs.KINDS, Corridors), (normalizers.KINDS, CentringKind())]
    additions.append((checks.CHECKS, Idle))
    for registry, kind in additions:
        registry.append(kind)
    yield
    for registry, kind in additions:
        registry.remove(kind)


@pytest.mark.parametrize("path", ["fast", "general"])
def test_a_toy_agent_is_captured_played_stored_and_restored(evaluator_for, tmp_path, path):
    table = Table(1, 10)
    evaluator = evaluator_for(lambda: on_path(path), table, num_trajectories=3, run_dir=tmp_path, busy_policy="queue")
    evaluator.trigger_eval()
    table.actions[:] = 2
    evaluator.trigger_eval(), evaluator.trigger_eval(Table(0, 1)), evaluator.wait()
    run = load_run(tmp_path)
    assert [result.returns.tolist() for result in run.results] == [[11, 12, 22], [4, 6, 8], [1, 1, 2]]
    run.snapshot(run.best).load_into(table)
    assert table.actions.tolist() == [1, 10]


@pytest.mark.parametrize("path", ["fast", "general"])
def test_an_agent_sees_the_info_of_the_reset_and_of_each_step(evaluate, path):
    class Tipping(Countdown):
        def reset(self, **options):
            return super().reset(**options)[0], {"bonus": 100}

        def step(self, action):
            return *super().step(action)[:4], {"bonus": self.steps}

    result = evaluate(lambda: on_path(path, env=Tipping), Table(0), num_trajectories=3)
    assert result.returns.tolist() == [101, 103, 106]


def test_a_toy_agent_travels_to_a_process(evaluate):
    assert evaluate(Countdown, Table(1, 10), num_trajectories=2, backend="process").returns.tolist() == [11, 12]


@pytest.mark.parametrize("policy", [Table(2), linear([0], 2), wrapped(linear([0], 2))], ids=["toy", "bare", "torchrl"])
def test_a_toy_env_gets_the_common_rules_with_any_agent(evaluate, policy):
    options = {"num_trajectories": 5, "num_envs": 3, "max_steps": 5, "success_key": "far"}
    result = evaluate(Corridor, policy, metrics_fn=lambda batch: {"top": batch["observation"].max()}, **options)
    assert result.returns.tolist() == [4, 6, 8, 10, 10] and result.settings["env"] == "Corridor"
    assert (result.terminated.tolist(), result.truncated.tolist()) == ([1, 1, 1, 1, 0], [0, 0, 0, 1, 1])
    assert (result["eval/success_rate"], result["eval/success_rate_at_end"], result["eval/top"]) == (0.6, 0.2, 4)


def test_a_toy_agent_and_env_get_the_check_for_finiteness(evaluate):
    with pytest.raises(EvaluationError, match=r"'action' is not finite in episode 1 \(seed 1\) at step 2"):
        evaluate(Corridor, Table(1, 1, np.nan), num_trajectories=2)


@pytest.mark.parametrize("path", ["fast", "general"])
def test_a_toy_normaliser_is_read_frozen_shown_and_restored(evaluator_for, tmp_path, path):
    training = Centring(Countdown(), mean=0.5, count=5_000)
    evaluator = evaluator_for(
        lambda: on_path(path, env=lambda: Centring(Countdown())),
        linear((1, 0, 0), 0),
        train_env=training,
        num_trajectories=4,
        run_dir=tmp_path,
    )
    result = evaluator.evaluate()
    assert result.returns.tolist() == [sum(step - 0.5 for step in range(n)) for n in lengths(4)]
    (shown,) = result.normalizers
    assert (shown.count, shown.loc[0], shown.inputs[3, 0], result.warnings) == (5_000, 0.5, 3.5, [])
    load_run(tmp_path).snapshot(result).load_into(linear(), fresh := Centring(Countdown()))
    assert (fresh.mean[0], fresh.learns, training.learns) == (0.5, False, True)


def test_a_toy_check_warns_notes_and_can_be_muted(evaluator_for):
    evaluator = evaluator_for(Corridor, Table(1), num_trajectories=1)
    assert evaluator.evaluate(step=1).warnings == []
    with pytest.warns(RuntimeWarning, match=r"Every action was 0.*\[idle-policy\]$"):
        assert evaluator.evaluate(Table(0), step=2).notes == ["It was 2. [worse]"]
    assert evaluator.evaluate(step=3).warnings == []
    with Evaluator(Corridor, Table(0), mute=["idle-policy"]) as muted:
        assert muted.evaluate().warnings == []


class Repeats(Check):
    codes = ("unrepeatable",)

    def on_rollout(self, setup, job, outcome):
        (again,) = setup.loop(job).play(0, np.arange(outcome.provenance["batch_size"]) == 0)
        if again.total != outcome.episodes[0].total:
            yield Finding("unrepeatable", f"Episode 0 gave {outcome.episodes[0].total:g}, and then {again.total:g}.")


@pytest.mark.parametrize("path", ["fast", "general"])
def test_a_toy_check_can_play_episodes_of_its_own(evaluate, monkeypatch, path):
    class Tiring(Countdown):
        played = 0

        def step(self, action):
            self.played += 1
            return super().step(action / self.played)

    monkeypatch.setattr("rleval_nb.workers.runner.CHECKS", [Repeats])
    assert evaluate(lambda: on_path(path), Table(12), num_trajectories=2).warnings == []
    result = evaluate(lambda: on_path(path, env=Tiring), Table(12), num_trajectories=2)
    assert result.returns.tolist() == [12 + 6, 12 + 6 + 4]
    assert result.warnings == ["Episode 0 gave 18, and then 7. [unrepeatable]"]


def test_a_kind_that_lacks_a_required_method_gives_no_number(evaluate):
    class Forgetful(Agent):
        accepts, capture, act = staticmethod(TableAgent.accepts), staticmethod(TableAgent.capture), TableAgent.act

    with mock.patch.object(agents, "KINDS", [Forgetful]), pytest.raises(EvaluationError, match="abstract.*load"):
        evaluate(Corridor, Table(1))
