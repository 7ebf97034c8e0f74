"""A blocking call, as a real terminal shows it."""

import contextlib
import io
import os
import signal
import sys
import threading

import pytest

from rleval_nb.view import progress_bar
from tests.helpers import PATIENCE, Countdown, linear

termios = pytest.importorskip("termios")


class Terminal:
    def __init__(self, size):
        self._screen, end = os.openpty()
        termios.tcsetwinsize(end, size)
        self.file = os.fdopen(end, "w", encoding="utf-8")
        self._shown, self._grown = b"", threading.Condition()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while chunk := os.read(self._screen, 4096):
                with self._grown:
                    self._shown += chunk
                    self._grown.notify_all()
        os.close(self._screen)

    @property
    def lines(self):
        return self._shown.decode(errors="replace").split("\r")

    def await_line(self, *parts):
        with self._grown:
            assert self._grown.wait_for(lambda: any(all(p in x for p in parts) for x in self.lines), PATIENCE), parts

    def close(self):
        """Gives what stays on the screen."""
        self.file.close()
        self._reader.join()
        assert b"\n" not in self._shown
        left = ""
        for line in self.lines:
            left = line + left[len(line) :]
        return left.strip()


@pytest.fixture
def terminal(request, monkeypatch):
    monkeypatch.setattr(progress_bar, "DELAY_SECONDS", 0.01)
    yield (opened := Terminal(getattr(request, "param", (24, 100))))
    opened.close()


def awaiting(terminal, lines):
    """An env whose episode with each of these seeds lasts until the terminal shows its line. None is any other seed."""

    class Awaiting(Countdown):
        def step(self, action):
            if line := lines.get(self.start, lines.get(None)):
                terminal.await_line(*line)
            return super().step(action)

    return Awaiting


@pytest.mark.parametrize("terminal", [(24, 100), (0, 0)], indirect=True, ids=["sized", "sizeless"])
def test_each_task_and_a_confirmation_count_their_episodes(evaluator_for, terminal):
    easy = {1: ("Evaluating easy (task 1 of 2) at step 1,000", "1/3"), 2: ("easy", "2/3")}
    hard = {0: ("Evaluating hard (task 2 of 2)", "0/3"), 2: ("hard", "2/3")}
    tasks = {"easy": awaiting(terminal, easy), "hard": awaiting(terminal, hard)}
    evaluator = evaluator_for(tasks, linear(), num_trajectories=3, num_envs=1)
    with contextlib.redirect_stderr(terminal.file):
        result = evaluator.evaluate(step=1000)
        easy[None] = ("Confirming easy (task 1 of 2)", "0/4")
        evaluator.confirm(result, 4)
    terminal.await_line(*easy[None])
    assert terminal.close() == ""


def test_the_clock_runs_in_one_long_episode_and_an_interrupt_clears_the_line(evaluator_for, terminal):
    interrupted = threading.Event()

    class Long(Countdown):
        def step(self, action):
            terminal.await_line("0/1 [00:01")
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(PATIENCE)
            return super().step(action)

    evaluator = evaluator_for(Long, linear(), num_trajectories=1)
    with contextlib.redirect_stderr(terminal.file), pytest.raises(KeyboardInterrupt):
        evaluator.evaluate()
    interrupted.set()
    assert terminal.close() == ""


def test_a_quick_call_and_a_pipe_get_no_bar(evaluator_for, terminal, monkeypatch):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=2)
    monkeypatch.setattr(progress_bar, "DELAY_SECONDS", 0)
    with contextlib.redirect_stderr(io.StringIO()):
        evaluator.evaluate()
        assert sys.stderr.getvalue() == ""
    monkeypatch.setattr(progress_bar, "DELAY_SECONDS", PATIENCE)
    with contextlib.redirect_stderr(terminal.file):
        evaluator.evaluate()
    terminal.close()
    assert terminal.lines == [""]
