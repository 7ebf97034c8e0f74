"""What notebook life does to a run's folder, and the files that must come to no harm."""

import itertools
import shutil
import sqlite3
import threading
from contextlib import closing
from unittest import mock

import pytest
from safetensors.torch import save_file

from rleval_nb import EvaluationError, cli, load_run
from rleval_nb.run import files, spares
from rleval_nb.run.store import Store
from tests.helpers import PATIENCE, linear
from tests.programs import output_of
from tests.run.folders import bias_of, contents, score, steps


def test_the_users_own_files_are_left_alone(stored, tmp_path):
    (tmp_path / "snapshots").mkdir()
    for name in ("1", "2", "10000", "1-0123456789ab"):
        save_file(linear().state_dict(), tmp_path / "snapshots" / f"{name}.safetensors")
    for name in ("snapshots/1.tmp", "run.sqlite.tmp", "writer.lock", "notes.txt"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    for _ in range(2):
        with stored(keep_best=0, keep_mb=0) as evaluator:
            score(evaluator, 1, 2, 3)
    assert contents(tmp_path).items() > before.items() and len(contents(tmp_path)) == len(before) + 2


def test_a_file_of_ours_that_the_user_has_written_to_is_not_deleted(stored, tmp_path):
    evaluator = stored(keep_best=0, keep_mb=0)
    score(evaluator, 1)
    (path,) = tmp_path.glob("snapshots/*")
    path.write_text("mine now")
    score(evaluator, 2, first_step=2)
    assert path.read_text() == "mine now"


def test_a_snapshot_that_the_user_renames_or_moves_away_for_a_while_is_not_deleted(stored, tmp_path):
    with stored() as evaluator:
        first, _ = score(evaluator, 1, 2)
    one, two = sorted(tmp_path.glob("snapshots/*"))
    away, mine = one.rename(tmp_path / "away"), two.rename(two.with_name(f"1000{two.name}"))
    with pytest.warns(RuntimeWarning, match="2 kept.*missing-snapshots"):
        evaluator = stored()
    away.rename(one)
    score(evaluator, 3, first_step=3)
    assert bias_of(load_run(tmp_path), first) == 1 and mine.exists()


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("moment", range(6))
def test_a_folder_that_goes_again_while_it_is_written_loses_nothing(stored, tmp_path, monkeypatch, moment, is_large):
    monkeypatch.setattr(spares, "_COPIED_BYTES", 0 if is_large else 10**6)
    folder, moments, sync = tmp_path / "run", itertools.count(), files._sync
    evaluator = stored(run_dir=folder, mute=["store-failed", "store-rewritten"])
    score(evaluator, 1, 2)
    monkeypatch.setattr(files, "_sync", lambda path: (sync(path), next(moments) == moment and shutil.rmtree(folder)))
    shutil.rmtree(folder)
    score(evaluator, 3, first_step=3)
    evaluator.shutdown()
    run = load_run(folder)
    assert [bias_of(run, result) for result in run.results] == [1, 2, 3]


def test_an_evaluator_goes_on_storing_if_its_successor_is_never_made(stored, tmp_path, monkeypatch):
    score(evaluator := stored(), 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rleval_nb.wiring.Buttons", mock.Mock(side_effect=KeyboardInterrupt))
        stored(seed=9)
    score(evaluator, 2, first_step=2)
    run = load_run(tmp_path)
    assert steps(run) == [1, 2] and run.best.step == 2


def test_nothing_is_exported_over_a_run(stored, tmp_path, capsys):
    evaluator = stored(run_dir=tmp_path / "run")
    score(evaluator, 1)
    (tmp_path / "link.html").symlink_to(tmp_path / "run" / "run.sqlite")
    before = contents(tmp_path)
    for target in (*before, tmp_path / "run" / "run.sqlite-journal", tmp_path / "run/../run/run.sqlite"):
        for export in (evaluator.run.to_html, evaluator.snapshot().save):
            with pytest.raises(FileExistsError, match="part of a stored run"):
                export(target)
        assert cli.main(["report", str(tmp_path / "run"), "-o", str(target)]) == 1
    assert contents(tmp_path) == before and "Choose another name" in capsys.readouterr().err
    for _ in range(2):
        assert evaluator.run.to_html(tmp_path / "run" / "report.html").stat().st_size > 0


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("mishap", ["removed", "moved", "emptied of snapshots"])
def test_a_folder_that_goes_is_written_again_whole(stored, tmp_path, monkeypatch, mishap, is_large):
    if is_large:
        monkeypatch.setattr(spares, "_COPIED_BYTES", 0)
    folder, moved = tmp_path / "run", tmp_path / "moved"
    with stored(run_dir=folder) as earlier:
        score(earlier, 1)
    evaluator = stored(run_dir=folder)
    score(evaluator, 2, first_step=2)
    if mishap == "moved":
        folder.rename(moved)
    else:
        shutil.rmtree(folder if mishap == "removed" else folder / "snapshots")
    assert bias_of(evaluator.run, evaluator.run.results[0]) == 1
    score(evaluator, 3, first_step=3)
    for path, biases in {folder: [1, 2, 3], **({moved: [1, 2]} if mishap == "moved" else {})}.items():
        run = load_run(path)
        assert [bias_of(run, result) for result in run.results] == biases
    if mishap == "moved":
        assert stored(run_dir=moved).evaluate(step=9).id == 3 and steps(load_run(folder)) == [1, 2, 3]


def test_a_cell_that_removes_the_folder_and_starts_again_gets_a_new_run(stored, tmp_path):
    earlier = stored(run_dir=tmp_path / "run")
    score(earlier, 1, 2)
    reader = load_run(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    score(stored(run_dir=tmp_path / "run"), 1, 2, 3, first_step=100)
    earlier.shutdown()
    assert steps(load_run(tmp_path / "run")) == [100, 101, 102]
    with pytest.warns(RuntimeWarning, match=r"holds another run.*\[run-replaced\]") as caught:
        assert steps(reader) == steps(reader) == [1, 2]
    assert len(caught) == 1
    with pytest.raises(EvaluationError, match="not kept"):  # and never the new run's weights
        reader.snapshot(reader.best)


def test_a_writer_never_adds_to_another_run_that_is_put_in_its_place(stored, tmp_path):
    evaluator = stored(run_dir=tmp_path / "run")
    score(evaluator, 1)
    with stored(run_dir=tmp_path / "other") as other:
        score(other, 5, 6)
    shutil.rmtree(tmp_path / "run")
    before = contents((tmp_path / "other").rename(tmp_path / "run"))
    with pytest.warns(RuntimeWarning, match="in memory only.*another run"):
        score(evaluator, 2, first_step=2)
    assert contents(tmp_path / "run") == before and steps(evaluator.run) == [1, 2]


def test_training_does_not_wait_for_a_disk_that_hangs(stored, tmp_path, monkeypatch):
    evaluator, entered, opened, write = stored(every=1), threading.Event(), threading.Event(), Store.write
    (first,) = score(evaluator, 1)
    monkeypatch.setattr(Store, "write", lambda *given: (entered.set(), opened.wait(PATIENCE), write(*given)))
    evaluator.tick(2)
    assert entered.wait(PATIENCE)
    evaluator.tick(3), evaluator.trigger_eval(step=4)
    run = evaluator.run
    assert run.latest == run.best == run.final == first and "1 request replaced" in repr(evaluator)
    opened.set()
    evaluator.wait()
    assert steps(load_run(tmp_path)) == [1, 2, 4]


def test_a_reader_that_never_lets_go_costs_no_result(stored, tmp_path):
    evaluator = stored()
    score(evaluator, 1, 2)
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as connection:
        (cursor := connection.execute("SELECT * FROM events")).fetchone()
        with pytest.warns(RuntimeWarning, match="another program holds its database"):
            score(evaluator, 3, first_step=3)
        evaluator.shutdown()
        assert steps(run := load_run(tmp_path)) == [1, 2, 3] and bias_of(run, run.final) == 3
        cursor.close()


def test_an_idle_evaluator_catches_up_once_the_folder_works_again(stored, tmp_path, monkeypatch):
    evaluator, written, write = stored(), threading.Event(), Store.write
    monkeypatch.setattr(Store, "write", lambda *_: open(tmp_path / "no" / "such"))  # noqa: SIM115
    with pytest.warns(RuntimeWarning, match="kept in memory"):
        score(evaluator, 1)
    monkeypatch.setattr(Store, "write", lambda *given: (write(*given), written.set()))
    assert written.wait(PATIENCE) and steps(load_run(tmp_path)) == [1]


def test_a_forked_child_neither_holds_the_lock_nor_writes(tmp_path):
    code = """
        import os, sys, warnings
        from rleval_nb import Evaluator, load_run
        from tests.helpers import Countdown, Gate, linear
        from tests.programs import output_of

        warnings.simplefilter("ignore")
        gate, (waiting, ending) = Gate(), os.pipe()
        evaluator = Evaluator(gate.env, linear(), run_dir=sys.argv[1], num_trajectories=1)
        evaluator.trigger_eval(step=1)
        gate.wait_until_entered()
        if os.fork() == 0:
            gate.opened.set()
            print(evaluator.pending, evaluator.evaluate(step=99).mean, flush=True)
            os.read(waiting, 1)
            sys.exit()  # with all exit hooks
        gate.opened.set()
        evaluator.shutdown()
        output_of("import sys, tests.synthetic as s; s.journal_of('other', sys.argv[1])", sys.argv[1])
        os.write(ending, b"x")
        assert os.wait()[1] == 0
        print([result.step for result in load_run(sys.argv[1]).results])
    """
    assert output_of(code, tmp_path) == "False 2.0\n[1]\n"
