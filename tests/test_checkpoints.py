"""A folder of saved weights becomes a curve."""

import io
import pickle
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchrl.envs import VecNormV2

from tests.helpers import Countdown, Gate, codes, linear, trained, transformed, wrapped


def saved(folder, **biases):
    for name, bias in biases.items():
        torch.save(linear(bias=bias).state_dict(), folder / f"{name}.pt")
    return str(folder / "*.pt")


def scores(results):
    return [(result.step, result.mean / 2) for result in results]


def curve(run):
    frame = run.to_pandas()
    return frame[frame.on_curve].step.tolist()


@pytest.fixture
def evaluator(evaluator_for):
    return evaluator_for(Countdown, linear(bias=-1), num_trajectories=1)


def test_each_format_is_read_and_steps_sort_as_numbers(evaluator_for, evaluator, tmp_path):
    saved(tmp_path, v2_step_1000=4, v2_step_9=1)
    save_file(linear(bias=2).state_dict(), tmp_path / "step_20.safetensors")
    other = evaluator_for(Countdown, linear(bias=3))
    other.tick(300)
    other.snapshot().save(tmp_path / "best.h5")
    results = evaluator.evaluate_checkpoints(tmp_path)
    assert scores(results) == [(9, 1), (20, 2), (300, 3), (1000, 4)] and not any(each.warnings for each in results)
    assert (
        curve(evaluator.run) == [9, 20, 300, 1000] and evaluator.run.final.provenance["checkpoint"] == "v2_step_1000.pt"
    )
    assert evaluator.confirm(num_trajectories=1).mean == 8 and evaluator.evaluate().mean == -2


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_gives_no_number_is_named_and_nothing_is_unpickled(evaluator, tmp_path):
    pattern, marker = saved(tmp_path, a1=1, a9=2, final=3), tmp_path / "ran"
    (tmp_path / "a2.pt").write_bytes((tmp_path / "a1.pt").read_bytes()[:200])
    (tmp_path / "a3.pt").write_bytes(pickle.dumps(Bomb(marker), 2))
    torch.save({"weight": Bomb(marker)}, tmp_path / "a4.pt")
    torch.save(linear((1, 2)).state_dict(), tmp_path / "a5.pt")
    torch.save({"adam": {"param_groups": []}, "actor": linear().state_dict(), "epoch": 3}, tmp_path / "a6.pt")
    (tmp_path / "a7.pt").touch()
    with (tmp_path / "a8.pt").open("wb") as file:
        np.save(file, np.array([Bomb(marker)]))
    with pytest.warns(RuntimeWarning, match=r"\.pt'.*\[evaluation-failed\]") as caught:
        assert scores(evaluator.evaluate_checkpoints(pattern)) == [(1, 1), (9, 2)]
    expected = {"final": "no number", "a2": "damaged", "a3": "never unpickled", "a4": "never unpickled"}
    expected |= {"a5": "do not fit", "a6": "weights_only=True)['actor']", "a7": "damaged", "a8": "allow_pickle"}
    for failure, (name, cause) in zip(evaluator.run.failures, expected.items(), strict=True):
        assert f"'{name}.pt'" in failure.message and cause in failure.message
    assert not marker.exists() and len([each for each in caught if each.category is RuntimeWarning]) == 8


def test_load_and_step_are_the_users_and_one_file_is_in_memory_at_a_time(evaluator):
    loaded = []

    def load(path):
        assert not any(each() for each in loaded)
        loaded.append(weakref.ref(policy := linear(bias=len(path.name))))
        return {"a": policy, "bb": {"policy": policy}, "ccc": None}.get(path.name, policy)

    results = evaluator.evaluate_checkpoints(["a", "bb", "ccc", "dddd", "./a"], load, lambda path: 10 - len(path.name))
    assert scores(results) == [(6, 4), (8, 2), (9, 1)] and "load gave no weights" in evaluator.run.failures[0].message


def test_a_table_is_read_from_numpys_file(evaluator_for, tmp_path):
    np.save(tmp_path / "q_5.npy", np.array([3.0]))
    evaluator = evaluator_for(Countdown, np.zeros(1), act=lambda table, _: table, num_trajectories=1)
    assert scores(evaluator.evaluate_checkpoints([tmp_path / "q_5.npy"])) == [(5, 3)]


def test_weights_without_their_statistics_are_warned_of(evaluator_for, tmp_path):
    def make_env():
        return transformed(VecNormV2(["observation"], decay=1.0))

    training, policy = trained(make_env(), 1_000), linear((0, 1, 0))
    evaluator = evaluator_for(make_env, policy, train_env=training, num_trajectories=1, mute=["out-of-range"])
    then = evaluator_for(make_env, policy, train_env=training, num_trajectories=1).evaluate().mean
    evaluator.snapshot().save(tmp_path / "1.pt")
    torch.save(
        {"policy": policy.state_dict(), "env.transform[0]": training.transform[0].state_dict()}, tmp_path / "2.pt"
    )
    torch.save(policy.state_dict(), tmp_path / "3.pt")
    torch.save(policy.state_dict(), tmp_path / "4.pt")
    training.rollout(300, break_when_any_done=False)
    with pytest.warns(RuntimeWarning, match="checkpoint has no normaliser statistics"):
        results = evaluator.evaluate_checkpoints(tmp_path)
    assert [codes(each.warnings) for each in results] == [[], [], ["newer-statistics"], ["newer-statistics"]]
    assert [each.mean == then for each in results] == [True, True, False, False] and curve(evaluator.run) == [
        1,
        2,
        3,
        4,
    ]


def test_checkpoints_do_not_push_training_off_the_curve(evaluator, tmp_path):
    evaluator.evaluate(step=10), evaluator.evaluate(step=20)
    evaluator.evaluate_checkpoints(saved(tmp_path, a5=1, a15=1))
    assert curve(evaluator.run) == [10, 20] and evaluator.evaluate().step == 20


def test_cancel_ends_the_series_and_a_terminal_has_a_bar(evaluator_for, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    class Cancelling(Countdown):
        def step(self, action):
            if action[0] == 2:
                evaluator.cancel()
            return super().step(action)

    monkeypatch.setattr(sys, "stderr", Terminal())
    evaluator = evaluator_for(Cancelling, linear(), num_trajectories=1)
    assert scores(evaluator.evaluate_checkpoints(saved(tmp_path, a1=1, a2=2, a3=3))) == [(1, 1)]
    assert "1/3" in sys.stderr.getvalue() and not evaluator.run.failures


def test_paths_that_name_nothing_usable_are_refused(evaluator, tmp_path):
    with pytest.raises(FileNotFoundError, match="No file matches"):
        evaluator.evaluate_checkpoints(f"{tmp_path}/*.pt")
    with pytest.raises(ValueError, match="No checkpoint has a step.*best.pt.*step="):
        evaluator.evaluate_checkpoints(saved(tmp_path, best=1))
    with pytest.raises(TypeError, match="paths must be"):
        evaluator.evaluate_checkpoints(7)


@pytest.mark.parametrize(
    ("names", "steps"),
    [
        (
            ["m_1.5M.pt", "m_500k.pt", "m_1e5.pt", "run2_100.pt", "m.pt.7", "a1e3.h5"],
            [3, 7, 100, 100_000, 500_000, 1_500_000],
        ),
        (
            ["step1.5M.pt", "step500k.pt", "m_2m.pt", "m_1e+05.pt", "m_3ksteps.pt", "m_7mlp.pt"],
            [7, 3_000, 100_000, 500_000, 1_500_000, 2_000_000],
        ),
        (["Ant-v1.500k.zip", "seed3.250k.pt", "step1e5.pt", "m_2e5steps.pt"], [100_000, 200_000, 250_000, 500_000]),
        (
            ["step_20_reward_1.5.pt", "epoch=2-step=300-v1.ckpt", "n_steps_3_4000.pt", "3step_50.pt"],
            [20, 50, 300, 4000],
        ),
        (["step_1_500_000.pt", "step_2,000.pt", "step_10_475.0.pt", "m_70_steps_r9.pt"], [10, 70, 2_000, 1_500_000]),
        (["500/td3_actor.pt", "60/td3_actor.pt"], [60, 500]),
        (["checkpoint-100/policy.pt", "checkpoint-20/policy.pt"], [20, 100]),
    ],
)
def test_steps_in_names_as_people_write_them(evaluator, names, steps):
    assert [each.step for each in evaluator.evaluate_checkpoints(names, load=lambda _: linear())] == steps


def test_files_with_the_same_step_are_warned_of(evaluator, tmp_path):
    with pytest.warns(RuntimeWarning, match=r"'a_10_seed1.pt', 'a_20_seed1.pt' all have the step 1\..*step="):
        evaluator.evaluate_checkpoints(saved(tmp_path, a_10_seed1=1, a_20_seed1=2))


def test_a_result_of_training_that_is_still_pending_keeps_the_curve(evaluator_for, tmp_path, monkeypatch):
    evaluator = evaluator_for((gate := Gate()).env, linear(), num_trajectories=1, every=1_000)
    evaluator.tick(1_000)
    monkeypatch.setattr(evaluator, "_meanwhile", gate.opened.set)
    evaluator.evaluate_checkpoints(saved(tmp_path, a100=1, a200=2))
    assert curve(evaluator.run) == [1_000]


def test_a_cancel_while_a_file_is_read_ends_the_series(evaluator):
    def load(path):
        if path.name == "2":
            evaluator.cancel()
        return linear()

    assert [each.step for each in evaluator.evaluate_checkpoints(["1", "2", "3"], load)] == [1]


def test_a_checkpoint_does_not_take_the_place_of_the_weights_given_last(evaluator_for):
    evaluator = evaluator_for(Countdown, policy_factory=lambda env: wrapped(linear()), num_trajectories=1)
    evaluator.evaluate(wrapped(linear(bias=9)), step=10)
    results = evaluator.evaluate_checkpoints(["5"], lambda _: wrapped(linear(bias=1)).state_dict())
    assert scores([*results, evaluator.evaluate(step=20)]) == [(5, 1), (20, 9)]


@pytest.mark.parametrize("name", ["td3", "Walker2d", "CartPole-v1"])
def test_a_digit_in_the_name_of_the_whole_series_is_no_step(evaluator, name):
    with pytest.warns(RuntimeWarning, match="final.*no number"):
        results = evaluator.evaluate_checkpoints([f"{name}_{end}.pt" for end in (20, "final")], lambda _: linear())
    assert [each.step for each in results] == [20]
