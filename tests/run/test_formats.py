"""Runs that earlier releases stored, and the way from one format to the next."""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import save_file

from rleval_nb import Snapshot, load_run
from rleval_nb.records import Stop, Training, Unknown
from rleval_nb.run.reader import Reader
from tests.helpers import Countdown, linear, normalised_pendulum
from tests.programs import output_of
from tests.run.folders import bias_of, contents, steps
from tests.synthetic import SAMPLE, evaluation_of, journal_of


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "old")


def version_of(folder):
    with closing(sqlite3.connect(folder / "run.sqlite")) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def test_the_stored_sample_of_format_1_opens_whole_and_continues(evaluator_for, tmp_path):
    # It holds Countdown under constant actions 1, 3 and 2 at steps 10, 20 and 30, and one event of each other kind.
    shutil.copytree(SAMPLE, tmp_path / "run")
    run = load_run(tmp_path / "run")
    first, best, last, confirmation = run.results
    assert [result.returns.tolist() for result in (first, best, last)] == [[2, 3, 4], [6, 9, 12], [4, 6, 8]]
    assert (run.name, run.best.step, run.latest.step, confirmation.confirms) == ("sample", 20, 30, best.id)
    assert (first["eval/steps"], first["eval/success_rate"], run.failures[0].step) == (9, 2 / 3, 25)
    (normalizer,) = first.normalizers
    assert (normalizer.key, normalizer.count, normalizer.feature_names) == ("observation", 3, ("step", "seed", "one"))
    assert normalizer.loc == pytest.approx([1, 0, 1]) and normalizer.scale[0] == pytest.approx((2 / 3) ** 0.5)
    history = Reader(tmp_path / "run").history
    assert (history.pinned, history.baseline.id) == ({first.id}, first.id)
    assert history.recordings[best.id, 1].rewards.tolist() == [3, 3, 3]
    run.snapshot(best).load_into(policy := linear(), env := normalised_pendulum())
    assert policy.bias.item() == 3 and env.transform[0].loc["observation"].tolist() == [1, 0, 1]
    assert evaluator_for(Countdown, linear(), run_dir=tmp_path / "run").evaluate().id == 5


def test_reading_format_1_changes_nothing(old, tmp_path):
    before, run = contents(old), load_run(old)
    assert [bias_of(run, result) for result in run.results] == [1, 3, 2, 3]
    assert (run.final.step, run.tags, Snapshot.load(old / "snapshots" / "2.safetensors").step) == (30, {}, 20)
    run.to_html(tmp_path / "report.html")
    with pytest.raises(FileExistsError):
        run.to_html(old / "snapshots" / "1.safetensors")
    assert contents(old) == before and version_of(old) == 1


def test_a_migrated_run_thins_its_own_old_files_and_no_others(evaluator_for, old):
    reader = load_run(old)
    for name in ("4", "5", "10000"):  # the ids of its confirmation and of its next result, and a step
        save_file(linear().state_dict(), old / "snapshots" / f"{name}.safetensors")
    before = contents(old / "snapshots")
    evaluator = evaluator_for(Countdown, linear(), run_dir=old, keep_best=0, keep_mb=0)
    assert contents(old / "snapshots") == before and version_of(old) == 2
    evaluator.evaluate(step=40)
    gone = {path.stem for path, content in before.items() if not path.exists() or path.read_bytes() != content}
    assert gone == {"2", "3"} and steps(reader) == [10, 20, 30, 20, 40] and reader.name == "sample"


def test_the_migration_survives_kill_9_at_every_line(tmp_path):
    code = """
        import itertools, os, shutil, signal, sys, threading
        from rleval_nb import load_run
        from rleval_nb.run.reader import Reader
        from tests.synthetic import SAMPLE, evaluation_of, journal_of

        def migrate(folder, lines):
            def trace(frame, event, _):
                if not frame.f_code.co_filename.endswith(("writer.py", "store.py", "format_1.py", "snapshots.py")):
                    return None
                seen.add((frame.f_code, frame.f_lineno, frame.f_back.f_lineno))
                if len(seen) > lines:
                    os.kill(os.getpid(), signal.SIGKILL)
                return trace

            seen = set()
            threading.settrace(trace)
            journal_of(None, folder)
            os._exit(0)

        def whole(folder):
            history = Reader(folder).history
            assert [each.mean for each in history.evaluations[:4]] == [3, 9, 6, 12], history.evaluations
            assert sorted(history.files) == [1, 2, 3] and len(os.listdir(folder / "snapshots")) == 3
            return history

        journal_of()
        for lines in itertools.count():
            folder = shutil.copytree(SAMPLE, SAMPLE.__class__(sys.argv[1], str(lines)))
            if os.fork() == 0:
                migrate(folder, lines)
            status = os.wait()[1]
            is_migrated = whole(folder).opening.token is not None
            journal = journal_of(None, folder)
            journal.add_evaluation(evaluation_of([1], 40))
            journal.release()
            assert whole(folder).latest.id == 5
            print(is_migrated)
            if status == 0:
                break
    """
    migrated = output_of(code, tmp_path).split()
    assert migrated.count("False") > 50 and migrated.count("True") > 5


def test_the_stored_sample_of_format_2_opens_whole_and_continues(evaluator_for, tmp_path):
    # Countdown under constant actions 1, 3 and 2 at steps 10, 20 and 30, resumed with 2.5 at 20. It has every kind.
    folder = shutil.copytree(SAMPLE.with_name("run_format_2"), tmp_path / "run")
    run, history = load_run(folder), Reader(folder).history
    first, best, thinned, confirmation, rescored, resumed, tasks = run.results
    assert [each.returns.tolist() for each in (first, best, resumed)] == [[2, 3, 4], [6, 9, 12], [5, 7.5, 10]]
    assert (run.name, run.tags, run.failures[0].step) == ("sample", {"algo": "ppo", "seed": 1, "lr": 0.001}, 25)
    assert (run.best.id, run.final.id, confirmation.confirms) == (best.id, resumed.id, best.id)
    assert [each.id for each in history.curve.results] == [first.id, resumed.id]
    assert [bias_of(run, each) for each in (first, best, resumed)] == [1, 3, 2.5] and rescored.mean == 3
    assert thinned.id not in history.kept_ids and history.pinned == {first.id} == {history.baseline.id}
    assert first.normalizers[0].loc == pytest.approx([1, 0, 1]) and first.warnings[0].endswith("[few-samples]")
    assert history.recordings[best.id, 1].rewards.tolist() == [3, 3, 3]
    assert (history.missed, history.dropped[0].steps) == ({"skipped": 2, "replaced": 1}, (35,))
    headline = history.by_id[tasks.id]
    assert (headline.task, headline.other_tasks[0].task, headline.other_tasks[0].mean) == ("easy", "hard", 1.5)
    assert headline.info["cost"].tolist() == [0.5, 1.5, 2.5] and headline.normalizers[0].size == 1024
    training, stop = history.events[-2:]
    assert (training.name, training.values.tolist(), stop.reason) == ("return", [1, 2], "target")
    assert evaluator_for(Countdown, linear(), run_dir=folder).evaluate(step=40).id == 8


def test_what_a_later_version_adds_is_carried_along(tmp_path):
    folder, extra = tmp_path / "run", Unknown("novelty", json.dumps({"x": 1}), b"\x01")
    journal, other = journal_of(folder=folder), evaluation_of([1, 2], task="hard", info={"cost": np.ones(2)})
    journal.add_evaluation(replace(evaluation_of([3]), other_tasks=(other,)))
    for event in (extra, Training("loss", np.arange(2), np.ones(2, np.float32)), stop := Stop("patience", 7)):
        journal.add(event)
    journal.release()
    journal = journal_of(folder=folder)
    shutil.rmtree(folder)
    journal.save(), journal.release()
    _, evaluation, carried, training, stopped, _ = Reader(folder).history.events
    assert (carried, stopped, training.steps.tolist()) == (extra, stop, [0, 1])
    assert evaluation.other_tasks[0].info["cost"].tolist() == [1, 1]
