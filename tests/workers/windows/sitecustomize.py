"""With this folder on PYTHONPATH, rleval_nb's code sees Windows, in each process. Libraries see this system."""

import builtins
import copyreg
import importlib
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
from types import ModuleType, SimpleNamespace

NEW_GROUP, NO_WINDOW = 0x200, 0x8000000
_ABSENT = object()
_PARENT = os.getppid()  # Windows goes on naming a dead one
_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}
_OS = """
fork forkpty register_at_fork killpg setsid setpgid getpgid getpgrp getuid geteuid pread pwrite mkfifo pipe2 wait
waitid sched_getaffinity nice O_CLOEXEC O_DIRECTORY O_NOFOLLOW O_NONBLOCK WNOHANG
"""
_SIGNAL = "SIGKILL SIGHUP SIGALRM SIGCHLD SIGPIPE SIGQUIT SIGSTOP SIGUSR1 alarm setitimer pthread_kill pthread_sigmask"


def _is_called_by_us():
    return f"{os.sep}rleval_nb{os.sep}" in sys._getframe(2).f_code.co_filename


def _disguise(module, lacking="", **on_windows):
    on_windows |= dict.fromkeys(lacking.split(), _ABSENT)

    class Disguised(ModuleType):
        def __getattribute__(self, name):
            if name not in on_windows or not _is_called_by_us():
                return super().__getattribute__(name)
            if on_windows[name] is _ABSENT:
                raise AttributeError(f"On Windows, {module.__name__} has no {name}")
            return on_windows[name]

    module.__class__ = Disguised
    copyreg.pickle(Disguised, lambda module: (importlib.import_module, (module.__name__,)))


def _import(name, *args, original=builtins.__import__, **kwargs):
    if name in _MODULES and _is_called_by_us():
        raise ModuleNotFoundError(name)
    return original(name, *args, **kwargs)


def _popen(command, *, stdin, stdout, stderr, env, startupinfo, creationflags):
    """It takes none of POSIX's options. A handle is inherited only if it is listed and inheritable."""
    handles = startupinfo.lpAttributeList["handle_list"]
    assert all(map(os.get_inheritable, handles)) and len(set(handles)) == len(handles)
    command = [env.pop("__PYVENV_LAUNCHER__", command[0]), *command[1:]]
    options = {"pass_fds": handles, "start_new_session": bool(creationflags & NEW_GROUP)}
    return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, **options)


multiprocessing.set_start_method("spawn")
builtins.__import__ = _import
_disguise(os, _OS, name="nt", set_handle_inheritable=os.set_inheritable, getppid=lambda: _PARENT)
_disguise(sys, platform="win32")
_disguise(signal, _SIGNAL)
_disguise(select, "poll epoll")
_disguise(socket, "AF_UNIX")
_flags = {"CREATE_NEW_PROCESS_GROUP": NEW_GROUP, "CREATE_NO_WINDOW": NO_WINDOW}
_disguise(subprocess, Popen=_popen, STARTUPINFO=SimpleNamespace, **_flags)
