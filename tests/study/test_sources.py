"""Finding and grouping runs, and reading a DataFrame."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest

from rleval_nb import Study, load_run
from rleval_nb.study import sources
from tests.programs import output_of
from tests.study.sweeps import add_results, frame_of, run_with, told
from tests.synthetic import SAMPLE, write_sb3_log

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).* \[[a-z-]+\]$:UserWarning")


def groups_of(study):
    return study.scores().groupby("group", sort=False).run.agg(list).to_dict()


def test_runs_are_found_at_any_depth_and_grouped_by_name_or_else_by_their_parent_folder(tmp_path):
    for path in ("ppo/2", "ppo/10", "deep/down/sac/0", ".trash/ppo/0"):
        run_with([1], folder=tmp_path / path)
    run_with([1], "TD3", tmp_path / "ppo" / "named")
    assert groups_of(Study(tmp_path)) == {"sac": ["deep/down/sac/0"], "ppo": ["ppo/2", "ppo/10"], "TD3": ["ppo/named"]}
    assert groups_of(Study([str(tmp_path / "ppo/2"), tmp_path / "ppo/10/run.sqlite"])) == {"ppo": ["2", "10"]}


@pytest.mark.parametrize(
    ("layout", "groups"),
    [
        ("{env}/{algo}/0", ["ppo", "sac"]),
        ("{algo}/{env}/0", ["ppo", "sac"]),
        ("{algo}/seeds/{env}-0", ["ppo/seeds", "sac/seeds"]),
    ],
)
def test_folders_of_one_name_are_one_group_only_across_tasks(tmp_path, layout, groups):
    for algo in ("ppo", "sac"):
        for env in ("Ant-v5", "Hopper-v5"):
            run_with([1], folder=tmp_path / layout.format(env=env, algo=algo), env=f"{env} > TimeLimit(1000)")
    scores = Study(tmp_path).scores()
    assert scores[["group", "task"]].values.tolist() == [[g, env] for g in groups for env in ("Ant-v5", "Hopper-v5")]


def test_a_tag_groups_runs_and_one_without_it_is_named():
    runs = [run_with([n], "same", tags=tags) for n, tags in enumerate([{"lr": 0.1}, {"lr": 1}, {"lr": 1.0}, {}])]
    study = Study(runs, by="lr")
    with told() as warned:
        assert study.aggregate().estimate.to_dict() == {"0.1": 0, "1": 1.5}
    assert "'same #4'" in warned["runs-left-out"] and study.compare(1, 0.1).difference == 1.5
    with pytest.raises(ValueError, match="No run has the tag 'rate'. Their tags are: 'lr'"):
        Study(runs, by="rate")


@pytest.mark.parametrize("folder", [SAMPLE, SAMPLE.with_name("run_format_2")])
def test_each_stored_format_gives_its_final_result(folder):
    final = load_run(folder).final
    assert Study(folder, step="final").scores().iloc[0][["group", "step", "score"]].tolist() == [
        "sample",
        final.step,
        final.mean,
    ]


def test_an_unreadable_run_is_listed_and_stops_nothing(tmp_path):
    for name in "abcde":
        run_with([1, 2], "ppo", tmp_path / name)
    (tmp_path / "a" / "run.sqlite").write_text("no database, and long enough to be looked at" * 9)
    for name, change in (("b", "UPDATE events SET kind = 'evaluatiom'"), ("c", "DELETE FROM events")):
        with closing(sqlite3.connect(tmp_path / name / "run.sqlite")) as connection, connection:
            connection.execute(f"{change} WHERE position = 2")
    (write_sb3_log(tmp_path / "f", [[1]]) / "evaluations.npz").write_bytes(b"PK")
    study = Study(tmp_path)
    with told() as warned:
        assert study.aggregate().estimate["ppo"] == 2
    assert "Left out: 'a', 'b', 'c', 'f'" in warned["runs-left-out"] and groups_of(study) == {"ppo": ["d", "e"]}
    assert study.to_html(tmp_path / "report.html").read_text().count('data-kind="unreadable">') == 4


def test_it_follows_the_folder_and_reads_only_what_has_changed(tmp_path, monkeypatch):
    study = Study(tmp_path)
    assert study.scores().empty
    with pytest.raises(FileNotFoundError, match="There is no run in"):
        study.aggregate()
    first, _ = (run_with([1], name, tmp_path / name) for name in "ab")
    for number, path in enumerate(tmp_path.glob("*/run.sqlite")):
        os.utime(path, (number, number))
    assert study.scores().score.tolist() == [1, 1]
    read, real = [], sources._read
    monkeypatch.setattr(sources, "_read", lambda file: read.append(file.parent.name) or real(file))
    add_results(first._journal, [7], [1000])
    assert study.scores().score.tolist() == [7, 1] and read == ["a"]


def test_a_study_and_its_report_import_no_torch(tmp_path):
    write_sb3_log(tmp_path / "ppo" / "Ant-v5_1", [[1, 2]])
    code = """
        import sys
        from rleval_nb import Study
        study = Study(sys.argv[1:3], short="last")
        study.aggregate(), study.table("latex"), study.figure("improvement"), study.to_html(sys.argv[3])
        print("torch" in sys.modules)
    """
    assert output_of(code, SAMPLE, tmp_path / "ppo", tmp_path / "report.html").endswith("False\n")


def test_a_dataframes_rows_are_averaged_in_any_order_and_its_columns_match_in_any_case():
    rows = [("a", 0, 20, "3"), ("a", 0, 10, 0), ("a", 0, 20, 5), ("a", 1, 2e1, 8), (None, None, None, None)]
    frame = pd.DataFrame(rows, columns=["Group", " RUN", "Step", "Return"])
    for each in (frame, frame.dropna().set_index(["Group", " RUN"])):
        assert Study(each).scores()[["group", "step", "score"]].values.tolist() == [["a", 20, 4], ["a", 20, 8]]
    assert Study(frame.rename(columns={"Group": "algo"}), by="Algo").aggregate().estimate["a"] == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="run"), "no column 'run'. It has: 'group', 'task', 'return'"),
        (lambda f: f.assign(Return=1), "2 columns for 'return'"),
        (lambda f: f.assign(**{"return": [1, "n/a", 3]}), "column 'return', row 1 has 'n/a'"),
        (lambda f: f.assign(**{"return": [1, 2, np.nan]}), "column 'return', row 2 has nan"),
        (lambda f: f.assign(**{"return": [np.inf, 2, -np.inf]}), "row 0 has inf.* 1 more"),
        (lambda f: f.assign(**{"return": [[1], 2, 3]}), r"row 0 has \[1\]"),
        (lambda f: f.assign(step=[1, -2, 3]), "column 'step', row 1 has -2"),
        (lambda f: f.assign(group=["a", None, "a"]), "column 'group', row 1"),
        (lambda f: f[:0], "no rows"),
    ],
)
def test_a_bad_dataframe_is_refused_with_the_column_and_the_row(change, message):
    with pytest.raises(ValueError, match=message):
        Study(change(frame_of(a=[1, 2, 3])))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda f: Study("nowhere/at/all"), FileNotFoundError, "does not exist"),
        (lambda f: Study([]), TypeError, "non-empty list"),
        (lambda f: Study({"a": [1]}), TypeError, "DataFrame"),
        (lambda f: Study(f, step="best"), ValueError, "'final'"),
        (lambda f: Study(f, step=1.5), ValueError, "whole number"),
        (lambda f: Study(f, short="keep"), ValueError, "'refuse', 'last', 'drop'"),
        (lambda f: Study(f, ranges={"task 0": (1, 1)}), ValueError, "range of 'task 0'"),
        (lambda f: Study(f, ranges=(0, 1)), TypeError, "dict"),
        (lambda f: Study(f).aggregate("max"), ValueError, "'iqm'"),
        (lambda f: Study(f).compare("a", "c"), ValueError, "The groups are: 'a', 'b'"),
        (lambda f: Study(f).figure("returns"), ValueError, "'curves'"),
        (lambda f: Study(f).figure("curves", task="x"), ValueError, "'task 0'"),
        (lambda f: Study(f).table("html"), ValueError, "'latex'"),
    ],
)
def test_bad_arguments_name_the_cure(call, error, message):
    with pytest.raises(error, match=message):
        call(frame_of(a=[1, 2], b=[3, 4]))


def test_settings_in_one_folder_are_warned_of_and_a_dict_parts_them(tmp_path):
    for number, name in enumerate(("a2c_seed0", "a2c_seed1", "ppo_seed0", "ppo_seed1")):
        run_with([number], folder=tmp_path / "flat" / name)
        run_with([number], folder=tmp_path / "tagged" / str(number), tags={"lr": number // 2, "seed": number})
    for folder, cause in (("flat", "their folders' names"), ("tagged", "the tag 'lr'")):
        with told() as warned:
            Study(tmp_path / folder).aggregate()
        assert cause in warned["mixed-group"]
    with told() as warned:
        study = Study({name.upper(): (tmp_path / "flat").glob(f"{name}_*") for name in ("ppo", "a2c")})
        assert study.aggregate().estimate.to_dict() == {"PPO": 2.5, "A2C": 0.5}
    assert not warned
    with pytest.raises(ValueError, match="a2c_seed0 is given for both 'all' and 'a2c'"):
        Study({"all": tmp_path / "flat", "a2c": tmp_path / "flat" / "a2c_seed0"})
    for time in ("12-00-05", "12-00-35", "12-01-05", "12-01-36"):
        run_with([1], folder=tmp_path / "timed" / f"2025-01-01_{time}")
    assert "mixed-group" not in repr(Study(tmp_path / "timed"))


def test_a_given_folder_without_a_run_is_named(tmp_path):
    run_with([1], "a", tmp_path / "a"), (tmp_path / "b").mkdir()
    with told() as warned:
        Study([tmp_path / "a", tmp_path / "b"]).scores()
    assert f"There is no run in {tmp_path / 'b'}" in warned["runs-left-out"]


@pytest.mark.parametrize(
    ("name", "values", "is_suspect"),
    [
        ("global_step", [1.5, 2.5, 3.5, 4.5], True),
        ("env", list("abab"), True),
        ("lr", [0.1, 0.2, 0.1, 0.2], True),
        ("seq_len", [8, 16, 8, 16], True),
        ("index", [0, 1, 2, 3], False),
        ("host", list("aabb"), False),
        ("episode", [0, 1, 0, 1], False),
        ("cost", [0.1, 0.2, 0.3, 0.4], False),
    ],
)
def test_averaging_over_what_may_be_a_step_a_task_or_a_setting_is_warned_of(name, values, is_suspect):
    frame = pd.DataFrame({"group": "a", "run": [0, 0, 1, 1], "return": [1, 3, 5, 7], name: values})
    with told() as warned:
        assert Study(frame).scores().score.tolist() == [2, 6]
    assert (f"differ in '{name}'" in warned.get("averaged-rows", "")) == is_suspect
