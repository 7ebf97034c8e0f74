"""Starts a program that shares pipes with this one, out of reach of its interrupts, and ends it with its children.

A handle is a file descriptor on POSIX. On either system it has the same number in the program.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Sequence, Set
from typing import IO, Any

_ACCESS_VIOLATION = 0xC0000005


class _PosixProgram:
    def __init__(self, arguments: Sequence[str], handles: Set[int], log: IO[bytes]) -> None:
        self.process = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=tuple(handles),
            start_new_session=True,
        )

    def end(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on the 64-bit systems that torch runs on."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", ctypes.c_uint32), ("others", ctypes.c_uint64 * 15))


class _Job:
    """Windows kills all that is in it once it is closed, which happens too when this process is killed.

    That reaches a worker that hangs with the GIL, and the children of one that crashed. Any other ends by itself.
    """

    _EXTENDED_LIMITS, _KILL_ON_CLOSE = 9, 0x2000

    def __init__(self, process: Any) -> None:
        self._kernel = kernel = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
        kernel.CreateJobObjectW.restype = ctypes.c_void_p
        self._handle = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
        limits = _JobLimits(flags=self._KILL_ON_CLOSE)
        kernel.SetInformationJobObject(self._handle, self._EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits))
        kernel.AssignProcessToJobObject(self._handle, ctypes.c_void_p(int(process._handle)))

    def close(self) -> None:
        handle, self._handle = self._handle, ctypes.c_void_p()
        if handle:
            self._kernel.CloseHandle(handle)


class _WindowsProgram:
    def __init__(self, arguments: Sequence[str], handles: Set[int], log: IO[bytes]) -> None:
        windows: Any = subprocess
        # A virtual environment's python.exe only starts the real one. This is multiprocessing's way past it.
        python = getattr(sys, "_base_executable", sys.executable)
        launcher = {} if python == sys.executable else {"__PYVENV_LAUNCHER__": sys.executable}
        with contextlib.ExitStack() as inheritable:
            for handle in handles:
                os.set_handle_inheritable(handle, True)  # type: ignore[attr-defined]
                inheritable.callback(os.set_handle_inheritable, handle, False)  # type: ignore[attr-defined]
            self.process = subprocess.Popen(
                [python, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **launcher},
                startupinfo=windows.STARTUPINFO(lpAttributeList={"handle_list": list(handles)}),
                creationflags=windows.CREATE_NEW_PROCESS_GROUP | windows.CREATE_NO_WINDOW,
            )
        self._job = _Job(self.process) if hasattr(ctypes, "WinDLL") else None

    def end(self) -> None:
        if self._job is not None:
            self._job.close()
        self.process.kill()
        self.process.wait()


Program = _PosixProgram | _WindowsProgram


def launch(arguments: Sequence[str], handles: Set[int], log: IO[bytes]) -> Program:
    """Runs this Python with ``arguments``. What it prints goes to ``log``."""
    return (_PosixProgram if hasattr(os, "killpg") else _WindowsProgram)(arguments, handles, log)


def cause_of_death(code: int | None) -> str:
    if code is None:
        return "closed its connection"
    if code > 0xFFFF:  # a status of Windows
        return f"exited with code 0x{code:X}{' (an access violation)' if code == _ACCESS_VIOLATION else ''}"
    if code >= 0:
        return f"exited with code {code}"
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    hint = {"SIGKILL": " (perhaps for lack of memory)", "SIGSEGV": " (a segmentation fault)"}
    return f"was killed by {name}{hint.get(name, '')}"
