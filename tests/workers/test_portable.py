"""The process back end, the store and the command with only what Windows has. Elsewhere, that is simulated."""

import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path, PurePosixPath, PureWindowsPath

import psutil
import pytest

from rleval_nb.run.store import uri_of
from rleval_nb.workers.launching import cause_of_death
from tests.helpers import PATIENCE
from tests.workers.test_backends import ROOT, eventually, has_ended

WINDOWS = Path(__file__).with_name("windows")
IS_SIMULATED = os.name == "posix"


@pytest.mark.timeout(300)
def test_workers_play_survive_an_interrupt_report_a_crash_and_end_with_their_parent(tmp_path):
    path = os.pathsep.join(map(str, [WINDOWS, ROOT] if IS_SIMULATED else [ROOT]))
    options = {"env": {**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "cp1252"}, "start_new_session": True}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        command = [sys.executable, WINDOWS / "unguarded.py", tmp_path / "run #1", str(server.getsockname()[1])]
        with subprocess.Popen(command, **options, **pipes) as parent:
            try:
                assert parent.stdout.readline() == "evaluated\n"
                players = psutil.Process(parent.pid).children()
                if IS_SIMULATED:
                    os.killpg(parent.pid, signal.SIGINT)
                print(file=parent.stdin, flush=True)
                assert parent.stdout.readline() == "[[4.0, 6.0, 8.0], [20.0, 30.0, 40.0]]\n"
                crash = parent.stdout.readline()
                assert "exited with code 7" in crash and r"last words: \u03bc" in crash
                with server.accept()[0] as connection:
                    stuck = [psutil.Process(int(pid)) for pid in connection.recv(64).split()]
            finally:
                parent.kill()
    assert len(stuck) == 2 and eventually(lambda: all(map(has_ended, [*players, *stuck])))


@pytest.mark.parametrize(
    ("code", "words"),
    [(0xC0000005, "0xC0000005 (an access violation)"), (0xC0000409, "code 0xC0000409"), (-50, "killed by signal 50")],
)
def test_an_exit_code_is_given_as_its_system_writes_it(code, words):
    assert cause_of_death(code).endswith(words)


def test_sqlite_gets_no_host_in_the_address_of_a_run(tmp_path):
    # https://sqlite.org/uri.html: the authority must be blank, and a drive letter follows a slash.
    assert uri_of(PureWindowsPath(r"\\server\share\my run\db")) == "file:////server/share/my%20run/db"
    assert uri_of(PureWindowsPath(r"C:\runs\db")) == "file:///C:/runs/db"
    assert uri_of(PurePosixPath("/a?b/db")) == "file:///a%3Fb/db"
    with closing(sqlite3.connect(uri_of(file := tmp_path / "50% #\u00e9.db"), uri=True)) as connection:
        connection.execute("CREATE TABLE t (x)")
    assert file.exists()
