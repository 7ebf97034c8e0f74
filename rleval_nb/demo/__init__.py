"""The quickstart notebook, opened in JupyterLab or run as a script."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_NAME = "quickstart.ipynb"


def _notebook() -> Path:
    # A wheel has its own copy. An editable install uses the checkout's.
    packaged = Path(__file__).with_name(_NAME)
    return packaged if packaged.exists() else Path(__file__).parents[2] / "notebooks" / _NAME


def open_in_lab(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / _NAME).exists():  # keep the user's edits
        shutil.copyfile(_notebook(), folder / _NAME)
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [sys.executable, "-m", "jupyterlab", _NAME, *as_root]
    if os.name != "posix":
        return subprocess.call(command, cwd=folder)
    os.chdir(folder)
    return os.execv(sys.executable, command)  # so that JupyterLab gets Ctrl-C to itself


def train(folder: Path) -> int:
    folder.mkdir(parents=True, exist_ok=True)
    cells = json.loads(_notebook().read_text(encoding="utf-8"))["cells"]
    namespace: dict[str, Any] = {"__name__": "quickstart"}
    print("Training PPO on CartPole-v1. This takes about a minute.", flush=True)
    with contextlib.chdir(folder):
        for cell in cells:
            if cell["cell_type"] == "code":
                exec(compile("".join(cell["source"]), _NAME, "exec"), namespace)
    namespace["evaluator"].shutdown()
    print(namespace["evaluator"].run)
    print(f"Wrote {folder / 'report.html'}")
    return 0
