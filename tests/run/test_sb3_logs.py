"""Stable-Baselines3's evaluations.npz and Monitor files, as runs."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest

from rleval_nb import EvaluationError, Study, compare, load_run
from rleval_nb.run import sb3_logs
from tests.conftest import need
from tests.study.sweeps import run_with
from tests.synthetic import write_sb3_log

ZOO = Path(__file__).parents[3] / "shared" / "data" / "zoo"
COMMENT = '#{"t_start": 100.5, "env_id": "Toy-v0"}'
CLEAN = f"{COMMENT}\nr,l,t\r\n-1200.5,10,1.25\r\n3.0,2000,2.500001\r\n"

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")


def with_monitor(folder, text):
    (write_sb3_log(folder, [[1, 3]]) / "0.monitor.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def test_what_eval_callback_and_monitor_write_is_read_as_they_read_it(tmp_path):
    need("stable_baselines3")
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import EvalCallback
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.monitor import load_results

    folder = tmp_path / "a2c" / "seed_1"
    training = make_vec_env("CartPole-v1", 2, seed=0, monitor_dir=str(folder))
    callback = EvalCallback(make_vec_env("CartPole-v1", seed=1), eval_freq=50, log_path=folder / "eval", verbose=0)
    A2C("MlpPolicy", training, seed=0, device="cpu").learn(300, callback=callback)
    training.close()
    run = load_run(folder / "eval")
    assert [each.returns.tolist() for each in run.results] == callback.evaluations_results
    assert (run.best.mean, run.final.step) == (callback.best_mean_reward, 300)
    theirs = load_results(str(folder))
    assert run.training()[["step", "value"]].values.T.tolist() == [theirs.l.cumsum().tolist(), theirs.r.tolist()]
    expected = ["a2c", "CartPole-v1", "a2c/seed_1", 300, pytest.approx(callback.last_mean_reward), False]
    assert Study(tmp_path).scores().values.tolist() == [expected]


def test_old_shapes_successes_and_a_diverged_evaluation(tmp_path):
    returns = np.array([[1, 3], [5, 9], [np.nan, 1]], np.float32)[..., None]
    run = load_run(write_sb3_log(tmp_path, returns, successes=[[0.0, 0], [1, 0], [0, 0]]) / "evaluations.npz")
    assert [(each.step, each.mean, each["eval/success_rate"]) for each in run.results] == [(1000, 2, 0), (2000, 7, 0.5)]
    assert [each.step for each in run.failures] == [3000] and run.training().empty
    assert not compare(*run.results).paired  # nothing says that the seeds were the same
    with pytest.raises(EvaluationError, match="holds no weights"):
        run.snapshot(run.best)
    assert "unread-successes" in load_run(write_sb3_log(tmp_path, [[1, 2]], successes=[[1]])).final.notes[0]


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"results": np.array([Trap()])}, "'results' holds Python objects"),
        ({"results": [["a"]]}, "not a table of numbers"),
        ({"timesteps": [1, 2]}, "2 timesteps, and 1 rows"),
        ({"timesteps": [-1]}, "not a list of steps"),
        ({"ep_lengths": [[1, 2]]}, "a length for each"),
        ({"padding": np.zeros(200_000)}, "more than the limit of 1 MB"),
        (None, "damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name_and_never_unpickled(tmp_path, monkeypatch, arrays, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sb3_logs, "MAX_BYTES", 2**20)
    write_sb3_log(tmp_path, [[1]], **arrays or {})
    if arrays is None:
        (tmp_path / "evaluations.npz").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(RuntimeError, match=f"evaluations.npz cannot be read: .*{message}"):
        load_run(tmp_path)
    assert not (tmp_path / "unpickled").exists()


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("r,l,t", '"R", "L", "T"'),
        CLEAN.replace("\r\n", "\r").replace("\n", "\r"),
        '"#{""t_start"": 100.5"," ""env_id"": ""Toy-v0""}",\nr,l,t\n-1200.5,10,1.25\n,,\n\n3,2000,2.500001\n,,\n',
        "My run;;\n\nr;l;t;note\n-1200,5;10;1,25;a\n3;2000;2,500001;\n",
        'r,l,t\n"-1200,5",10,"1,25"\n3,2000,"2,500001"\n',
        "\tt\tr\tl\n\t1.25\t-1.2005E+03\t10.0\n\t2.500001\t 3 \t2000\n",
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_monitor_file_from_a_spreadsheet_gives_the_same_curve(tmp_path, text):
    curve = load_run(with_monitor(tmp_path, text)).training()
    assert curve.values.tolist() == [[10, "return", -1200.5], [2010, "return", 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("-1200.5", '"-1,200.5"'), "r on line 3 is '-1,200.5'"),
        (CLEAN.replace("2000", '"2,000"'), "l on line 4 is '2,000'"),
        ("r;l;t\n1;2.000;3\n", "l on line 2 is '2.000'"),
        ("r;l;t\n1,234;200;1\n", "r on line 2 is '1,234'"),
        (CLEAN + "Total,,\n", "r on line 5 is 'Total'"),
        (CLEAN + "1,2\n", "t on line 5 is ''"),
        (CLEAN + "1,2,3,4\n", "Expected 3 fields"),
        (CLEAN.encode("utf-16"), "UTF-8"),
    ],
)
def test_any_other_names_the_cause_and_leaves_the_evaluations(tmp_path, text, message):
    run = load_run(with_monitor(tmp_path, text))
    with pytest.warns(RuntimeWarning, match=message):
        assert run.final.mean == 2
    with pytest.raises(RuntimeError, match=f"0.monitor.csv.*{message}"):
        run.training()


def test_several_monitors_go_by_the_time_of_day_and_a_resumed_one_keeps_its_order(tmp_path):
    with_monitor(tmp_path, CLEAN)
    (tmp_path / "1.monitor.csv").write_text('#{"t_start": 102}\nr,l,t\n7,5,0.5\n')
    (tmp_path / "2.monitor.csv").write_text('#{"t_start": 90}\nr,l,t\n')
    assert load_run(tmp_path).training()[["step", "value"]].values.tolist() == [[10, -1200.5], [15, 7], [2015, 3]]
    with pytest.warns(RuntimeWarning, match="t goes back on line 5"):
        assert load_run(with_monitor(tmp_path, CLEAN + "4,1,0.1\n")).training().value.tolist() == [-1200.5, 7, 3, 4]
    with pytest.raises(RuntimeError, match="t_start is gone"):
        load_run(with_monitor(tmp_path, "r,l,t\n1,1,1\n")).training()


def test_it_follows_the_files_as_they_are_written_again(tmp_path):
    run, study = load_run(with_monitor(tmp_path, CLEAN)), Study(tmp_path)
    (tmp_path / "evaluations.npz").write_bytes(b"PK")  # EvalCallback is half way through
    assert run.final.mean == 2 and study.scores().score.tolist() == [2]
    write_sb3_log(with_monitor(tmp_path, CLEAN + "5,1,3\n"), [[1, 3], [6, 8]])
    assert [each.mean for each in run.results] == [2, 7] and run.training().step.tolist() == [10, 2010, 2011]
    write_sb3_log(with_monitor(tmp_path, f"{COMMENT}\nr,l,t\n9,1,1\n"), [[0, 0]])
    assert (run.final.step, run.final.mean, run.training().value.tolist()) == (1000, 0, [9])
    assert study.scores().score.tolist() == [0]


def test_the_zoos_layout_gives_the_group_and_the_task(tmp_path):
    for algo, name, score in (("ppo", "ALE-Pong-v5_1", 1), ("ppo", "ALE-Pong-v5_12", 3), ("sac", "ALE-Pong-v5_1", 9)):
        write_sb3_log(tmp_path / algo / name, [[score]])
    study = Study(tmp_path)
    assert set(study.scores().task) == {"ALE-Pong-v5"} and study.aggregate().estimate.to_dict() == {"ppo": 2, "sac": 9}


def test_a_run_that_crashed_before_its_first_evaluation_is_short(tmp_path):
    for path in ("ppo/Toy-v0_1", "ppo/Toy-v0_2", "sac/Toy-v0_1", "td3/seed0", "td3/seed1", "notes/old"):
        with_monitor(tmp_path / path, CLEAN)
    for path in ("ppo/Toy-v0_2", "sac/Toy-v0_1", "td3/seed1", "notes/old"):
        (tmp_path / path / "evaluations.npz").unlink()
    study = Study(tmp_path)
    assert study.scores().query("short").run.tolist() == ["ppo/Toy-v0_2", "sac/Toy-v0_1", "td3/seed1"]
    assert Study({"a": (tmp_path / "td3").iterdir()}).scores().short.sum() == 1
    assert study.aggregate().estimate.isna().all() and study.to_html(tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("log", "monitor"),
    [("seed0", "seed0_eval"), ("seed0_eval", "seed0"), ("0/best_model", "0/monitor_dir"), ("Toy-v0_1/x", "Toy-v0_1")],
)
def test_a_healthy_runs_other_monitor_folder_is_no_run(tmp_path, log, monitor):
    write_sb3_log(tmp_path / log, [[1]])
    (with_monitor(tmp_path / monitor, CLEAN) / "evaluations.npz").unlink()
    assert Study(tmp_path).scores().short.tolist() == [False]


def test_an_algorithm_in_a_folders_name_is_no_env_and_a_second_log_is_named(tmp_path):
    for name in ("PPO-CartPole-v1/0", "A2C-CartPole-v1/0", "A2C-CartPole-v1/0/eval"):
        write_sb3_log(tmp_path / name, [[1]])
    expected = [["A2C-CartPole-v1", "CartPole-v1"], ["PPO-CartPole-v1", "CartPole-v1"]]
    assert Study(tmp_path).scores()[["group", "task"]].values.tolist() == expected
    assert "Left out: A2C-CartPole-v1/0/eval. Its run is scored by" in repr(Study(tmp_path))


def test_the_folders_of_one_run_are_one_run_and_the_evaluations_monitor_is_not_trainings(tmp_path):
    home = tmp_path / "ppo" / "CartPole-v1" / "seed0"
    with_monitor(home / "eval", "r,l,t\n99,1,1\n")
    assert load_run(home).training().empty
    assert Study(tmp_path).scores().values.tolist() == [["ppo", "CartPole-v1", "ppo/CartPole-v1/seed0", 1000, 2, False]]
    (home / "train").mkdir(), (home / "train" / "monitor.csv").write_text(CLEAN)
    assert load_run(home).training().value.tolist() == [-1200.5, 3] and len(Study(tmp_path).scores()) == 1
    run_with([7], folder=home)
    assert Study(tmp_path).scores().score.tolist() == [7]
    assert "[unknown-task]" in repr(Study(write_sb3_log(tmp_path / "a" / "b" / "c" / "d", [[1]])))


def test_no_flipped_bit_gives_another_error_than_ours(tmp_path):
    whole = (path := write_sb3_log(tmp_path, np.ones((100, 10))) / "evaluations.npz").read_bytes()
    refused = 0
    for place in [*range(whole.index(b"results.npy"), whole.index(b"results.npy") + 120), *range(-220, 0)]:
        (damaged := bytearray(whole))[place] ^= 1
        path.write_bytes(damaged)
        refused += Study(tmp_path).scores().empty
    assert refused > 100


@pytest.mark.skipif(not ZOO.exists(), reason="the logs of DLR-RM/rl-trained-agents are absent")
def test_the_published_logs_of_the_zoo(tmp_path):
    scores = Study(ZOO, step="final").scores().set_index("run")
    for path in ZOO.glob("*/*/evaluations.npz"):
        with np.load(path) as arrays:
            own = scores.loc[path.parent.relative_to(ZOO).as_posix()]
            assert (own.step, own.score) == (arrays["timesteps"][-1], pytest.approx(arrays["results"][-1].mean()))
        lines = sum(len(each.read_text().splitlines()) - 2 for each in path.parent.glob("*.monitor.csv"))
        assert len(load_run(path.parent).training()) == lines
    assert all(Study(ZOO).figure(name).layout.title.subtitle.text for name in ("curves", "aggregates", "profiles"))
    assert len(scores) == 6 and "parking-v0" in Study(ZOO).to_html(tmp_path / "report.html").read_text()
