"""Runs on disk."""

import errno
import json
import os
import random
import signal
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest
import torch
from torch import nn

from rleval_nb import EvaluationError, Evaluator, compare, load_run
from rleval_nb.run import files
from rleval_nb.run.store import Store
from tests.helpers import Countdown, gaussian_actor, lengths, linear, normalised_pendulum, trained
from tests.programs import output_of, python
from tests.run.folders import contents, score
from tests.synthetic import SAMPLE


def test_a_result_is_stored_before_anyone_is_told(stored, tmp_path):
    seen = []
    evaluator = stored(on_result=lambda _: seen.append(load_run(tmp_path).latest), metrics_fn=lambda _: {"x": 1.5})
    result = evaluator.evaluate(step=9)
    assert seen == [result] and seen[0].returns.tolist() == lengths(3) and seen[0].settings == result.settings
    with pytest.raises(EvaluationError):
        evaluator.evaluate({}, step=10)
    run = load_run(tmp_path)
    assert run.failures == evaluator.run.failures and run.failures[0].step == 10
    assert f"<dt>torch</dt><dd>{torch.__version__}</dd>" in run.to_html(tmp_path / "report.html").read_text()


@pytest.mark.parametrize("on_disk", [False, True])
def test_the_best_three_the_latest_and_the_pinned_are_kept(stored, tmp_path, on_disk):
    evaluator = stored(run_dir=tmp_path if on_disk else None, keep_mb=0)
    results = score(evaluator, 0)
    evaluator.run.pin(results[0])
    results += score(evaluator, 7, 1, 7, 8, 7, 2, first_step=2)
    run = load_run(tmp_path) if on_disk else evaluator.run
    for index, bias in {0: 0, 1: 7, 3: 7, 4: 8, 6: 2}.items():
        policy = linear()
        run.snapshot(results[index]).load_into(policy)
        assert policy.bias.item() == bias
    for index in (2, 5):
        for action in (run.snapshot, evaluator.run.pin):
            with pytest.raises(EvaluationError, match="not kept.*keep_best"):
                action(results[index])
    assert run.best.id == results[4].id
    assert len(list(tmp_path.glob("snapshots/*"))) == 5 * on_disk


def test_best_is_the_earliest_on_ties_and_a_foreign_result_is_refused(stored):
    evaluator, other = stored(run_dir=None), stored(run_dir=None)
    first, _ = score(evaluator, 1, 1)
    assert evaluator.run.best.id == first.id
    with pytest.raises(ValueError, match="not from the run"):
        evaluator.run.snapshot(other.evaluate())


def test_a_snapshot_reproduces_its_returns_in_a_new_process(evaluator_for, tmp_path):
    training = trained(normalised_pendulum(decay=0.99))
    result = evaluator_for(
        normalised_pendulum, gaussian_actor(), train_env=training, run_dir=tmp_path, num_trajectories=2
    ).evaluate()
    code = """
        import json, sys
        from rleval_nb import Evaluator, load_run
        from tests.helpers import gaussian_actor, normalised_pendulum, torchrl_loop
        run, policy, env = load_run(sys.argv[1]), gaussian_actor(), normalised_pendulum()
        run.snapshot(run.best).load_into(policy, env)
        with Evaluator(normalised_pendulum, policy, train_env=env, num_trajectories=2) as evaluator:
            print(json.dumps([evaluator.evaluate().returns.tolist(), torchrl_loop(env, policy, [0, 1], 200)]))
    """
    by_evaluator, by_torchrl = json.loads(output_of(code, tmp_path))
    assert by_evaluator == result.returns.tolist() and by_torchrl == pytest.approx(result.returns, rel=1e-3)


class WithState(nn.Linear):
    def __init__(self, state=None):
        super().__init__(3, 1)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_of_tensors_and_json_is_stored(evaluator_for, tmp_path):
    state = {"mean": torch.ones(2), "sizes": (1, [2.5, None]), 3: {"tensor": "text"}, "array": np.arange(2)}
    result = evaluator_for(Countdown, WithState(state), run_dir=tmp_path, num_trajectories=1).evaluate()
    load_run(tmp_path).snapshot(result).load_into(policy := WithState())
    assert repr(policy.state) == repr(state) and not result.warnings


def test_other_extra_state_stays_in_memory_with_a_warning(evaluator_for, tmp_path):
    evaluator = evaluator_for(Countdown, WithState({1, 2}), run_dir=tmp_path, num_trajectories=1)
    result = evaluator.evaluate()
    assert "neither tensors nor JSON" in result.warnings[0]
    evaluator.run.snapshot(result).load_into(policy := WithState())
    assert policy.state == {1, 2}
    with pytest.warns(UserWarning, match="lacks the extra state of 'policy'"):
        load_run(tmp_path).snapshot(result)
    with pytest.warns(UserWarning, match="lacks the extra state of 'policy'") as caught:
        evaluator_for(Countdown, WithState({3}), run_dir=tmp_path, num_trajectories=1).confirm(num_trajectories=1)
    assert caught.pop(UserWarning).filename == __file__


def test_every_announced_result_survives_kill_9(tmp_path):
    # One parent imports torch, and forks a real evaluator for each line that it reads.
    code = """
        import itertools, os, sys
        from rleval_nb import Evaluator
        from tests.helpers import Countdown, linear
        for _ in sys.stdin:
            if os.fork() == 0:
                announce = lambda result: os.write(1, b"%d %d\\n" % (os.getpid(), result["eval/step"]))
                evaluator = Evaluator(Countdown, linear(), run_dir=sys.argv[1], num_trajectories=1, on_result=announce)
                for step in itertools.count(len(evaluator.run.results)):
                    evaluator.evaluate(linear(bias=step % 7), step)
            os.wait()
            os.write(1, b"dead\\n")
    """
    choices, announced = random.Random(0), set()
    with python(code, tmp_path, stdin=subprocess.PIPE) as parent:
        for _ in range(25):
            print(file=parent.stdin, flush=True)
            lines = [parent.stdout.readline() for _ in range(choices.randint(1, 3))]
            sum(range(choices.randint(0, 400_000)))  # any moment of the next few milliseconds
            os.kill(int(lines[0].split()[0]), signal.SIGKILL)
            lines += iter(parent.stdout.readline, "dead\n")
            announced |= {int(line.split()[1]) for line in lines}
            run = load_run(tmp_path)
            assert announced <= {result.step for result in run.results}
            for result in (run.best, run.latest):
                run.snapshot(result).load_into(policy := linear())
                assert policy.bias.item() == result.step % 7
    assert [result.id for result in run.results] == list(range(1, len(run.results) + 1))


def test_a_rerun_cell_takes_the_run_over_and_draws_a_new_segment(stored, tmp_path):
    earlier = stored(name="ppo")
    score(earlier, 1, 2, 3)
    later = stored()
    score(later, 1, 2)
    with pytest.warns(RuntimeWarning, match="taken over"):
        earlier.evaluate()
    run = load_run(tmp_path)
    assert [result.step for result in run.results] == [1, 2, 3, 1, 2] and run.name == "ppo"
    assert run.to_pandas().groupby("id")["segment"].first().tolist() == [0, 0, 0, 1, 1]
    lines = [trace.x for trace in run.figure("returns").data if trace.mode == "lines+markers"]
    assert lines == [(1, 2, 3), (1, 2)] and later.run.best.step == 3


def test_different_settings_are_recorded_and_never_paired(stored, tmp_path):
    (old,) = score(stored(), 5)
    evaluator = stored(max_steps=3)
    assert evaluator.run.best is None
    (new,) = score(evaluator, 1)
    run = load_run(tmp_path)
    assert run.best.id == new.id and [result.settings["max_steps"] for result in run.results] == [None, 3]
    assert run.snapshot(old).step == 1
    with pytest.warns(UserWarning, match="settings differ .max_steps"):
        assert not compare(old, new).paired


def test_a_second_writer_is_refused_until_the_first_shuts_down(stored, tmp_path):
    code = """
        import sys
        from rleval_nb import load_run
        from tests.synthetic import journal_of
        print(len(load_run(sys.argv[1]).results))
        try:
            journal_of("other", sys.argv[1])
        except RuntimeError as error:
            print(error)
    """
    evaluator = stored(name="mine")
    evaluator.evaluate()
    assert output_of(code, tmp_path).startswith("1\nAnother process is writing")
    evaluator.shutdown()
    assert output_of(code, tmp_path) == "1\n"
    evaluator.evaluate()
    assert (len(load_run(tmp_path).results), load_run(tmp_path).name) == (2, "mine")


def test_a_reader_follows_the_writer_and_cannot_pin(stored, tmp_path):
    evaluator = stored()
    run = load_run(tmp_path)
    assert run.results == [] and run.best is None and run.to_pandas().empty
    result = evaluator.evaluate()
    assert run.latest == result
    with pytest.raises(RuntimeError, match="read-only"):
        run.pin(result)


def test_a_full_disk_warns_once_keeps_the_results_and_catches_up(stored, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    evaluator = stored()
    score(evaluator, 1)
    with monkeypatch.context() as patch:
        patch.setattr(Store, "write", full), patch.setattr(files, "drafting", full)
        with pytest.warns(RuntimeWarning, match="No space left.*kept in memory") as caught:
            score(evaluator, 9, 2, first_step=2)
    assert len(caught) == 1 and len(evaluator.run.results) == 3 and len(load_run(tmp_path).results) == 1
    evaluator.shutdown()
    run = load_run(tmp_path)
    assert len(run.results) == 3 and run.snapshot(run.best).step == 2


def test_a_real_write_limit_and_a_read_only_folder_let_training_go_on(tmp_path):
    code = """
        import os, resource, signal, sys, tempfile, warnings
        from rleval_nb import Evaluator, load_run
        from tests.helpers import Countdown, linear

        def attempt(folder):
            with warnings.catch_warnings(record=True) as caught:
                with Evaluator(Countdown, linear(), run_dir=folder) as evaluator:
                    for _ in range(30):
                        evaluator.evaluate()
            print(len(evaluator.run.results), any("kept in memory" in str(each.message) for each in caught))

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        attempt(sys.argv[1])
        print(0 < len(load_run(sys.argv[1]).results) < 30)
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o555)
            user = os.geteuid()
            os.seteuid(user or 65534)  # root may write anywhere
            attempt(folder)
            os.seteuid(user)
    """
    assert output_of(code, tmp_path).split() == ["30", "True", "True", "30", "True"]


def sql(statement):
    def apply(path):
        with closing(sqlite3.connect(path)) as connection, connection:
            connection.executescript(statement)

    return apply


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (sql("UPDATE events SET body = replace(body, '\"step\":1', '\"step\":7')"), "damaged: event 2"),
        (sql("DELETE FROM events WHERE position = 2"), "damaged: event 2"),
        (sql("CREATE TRIGGER t AFTER INSERT ON events BEGIN DELETE FROM events; END"), "damaged"),
        (lambda path: path.write_text("some notes\n" * 100), "foreign"),
        (sql("PRAGMA application_id = 0"), "foreign"),
        (sql("PRAGMA user_version = 3"), "newer format 3.*Upgrade"),
    ],
)
def test_a_bad_store_says_which_and_is_left_untouched(stored, tmp_path, spoil, message):
    with stored() as evaluator:
        score(evaluator, 1, 2)
    (tmp_path / "writer.lock").unlink(missing_ok=True)
    spoil(tmp_path / "run.sqlite")
    before = contents(tmp_path)
    for open_it in (stored, lambda: load_run(tmp_path)):
        with pytest.raises(RuntimeError, match=message):
            open_it()
    assert contents(tmp_path) == before


def test_a_snapshot_is_never_unpickled_and_no_link_is_followed(stored, tmp_path):
    folder, outside = tmp_path / "run", tmp_path / "outside.safetensors"
    first, second = score(stored(run_dir=folder), 1, 2)
    one, two = sorted(folder.glob("snapshots/*"))
    torch.save(linear().state_dict(), one)
    two.rename(outside)
    two.symlink_to(outside)
    with pytest.raises(RuntimeError, match="damaged"):
        load_run(folder).snapshot(first)
    with pytest.raises(RuntimeError, match="is a link"):
        load_run(folder).snapshot(second)


def test_a_missing_run_or_a_file_as_run_dir(tmp_path):
    with pytest.raises(FileNotFoundError, match="no run in"):
        load_run(tmp_path / "nothing")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(RuntimeError, match="must be a folder"):
        Evaluator(Countdown, linear(), run_dir=tmp_path / "file")


def test_reading_and_reporting_import_no_torch(tmp_path):
    code = """
        import sys
        from rleval_nb import compare, load_run, report
        run = load_run(sys.argv[1])
        report([run, run], sys.argv[2]), run.figure("normalizers")
        run.to_pandas(), compare(run.best, run.latest), repr(run)
        print("torch" in sys.modules)
    """
    assert output_of(code, SAMPLE, tmp_path / "report.html") == "False\n"
