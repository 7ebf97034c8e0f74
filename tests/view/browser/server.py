"""One Jupyter server on loopback, which serves JupyterLab, Notebook 7 and Voilà."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import nbformat
import psutil

ROOT = Path(__file__).parents[3]
OLD_KERNEL = Path(sys.prefix) / "ipykernel6"  # `make test` installs it there
# Searching torch's objects for garbage would cost each kernel over a second, while it imports and when it exits.
LAUNCHER = """
import atexit, gc, runpy
gc.set_threshold(100_000)
atexit.register(gc.freeze)
runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)
"""


def _write_kernel(home, name, python_path):
    folder = home / "data" / "kernels" / name
    folder.mkdir(parents=True)
    command = [sys.executable, "-c", LAUNCHER, "-f", "{connection_file}"]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, python_path))}
    (folder / "kernel.json").write_text(
        json.dumps({"argv": command, "display_name": name, "language": "python", "env": environment})
    )


def _write_voila_template(home):
    """Voilà's own page, less the icon fonts that it takes from a CDN."""
    name = "voila/templates/lab/index.html.j2"
    if (stock := Path(sys.prefix) / "share/jupyter" / name).exists():
        (path := home / "data" / name).parent.mkdir(parents=True)
        path.write_text(re.sub(r'<link [^>]*href="https://[^>]*>', "", stock.read_text()))


class Server:
    def __init__(self, home):
        self.folder, self.token = home / "notebooks", secrets.token_hex(16)
        self.folder.mkdir()
        _write_kernel(home, "current", [ROOT])
        _write_kernel(home, "ipykernel6", [OLD_KERNEL, ROOT])
        _write_voila_template(home)
        self.settings = settings = home / "config/lab/user-settings/@jupyterlab"
        for name, values in {
            "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
            "notebook-extension/tracker": {"windowingMode": "none"},
        }.items():
            (settings / name).parent.mkdir(parents=True, exist_ok=True)
            (settings / f"{name}.jupyterlab-settings").write_text(json.dumps(values))
        for name, values in {
            "notebook": {"JupyterNotebookApp": {"expose_app_in_browser": True}},
            # Voilà then uses the MathJax that it ships, and not a CDN's.
            "server": {"ServerApp": {"tornado_settings": {"mathjax_url": "null", "mathjax_config": "null"}}},
        }.items():
            (home / f"config/jupyter_{name}_config.json").write_text(json.dumps(values))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        folders = {f"JUPYTER_{name.upper()}_DIR": str(home / name) for name in ("config", "data", "runtime")}
        options = [
            *("--no-browser", "--allow-root", "--expose-app-in-browser", "--ip=127.0.0.1", f"--port={port}"),
            *(f"--IdentityProvider.token={self.token}", f"--ServerApp.root_dir={self.folder}"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        ]
        self.log = (home / "lab.log").open("w")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env={**os.environ, **folders, "JUPYTER_PATH": str(home / "data"), "IPYTHONDIR": str(home / "ipython")},
            stdout=self.log,
            stderr=self.log,
        )
        while self.process.poll() is None:
            try:
                self.api("status")
                return
            except OSError:
                time.sleep(0.1)
        raise RuntimeError((home / "lab.log").read_text())

    def write_notebook(self, cells, kernel):
        """Into a new folder, which is its kernel's working directory."""
        (path := self.folder / secrets.token_hex(4) / "training.ipynb").parent.mkdir()
        document = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(textwrap.dedent(c).strip()) for c in cells]
        )
        document.metadata.kernelspec = {"name": kernel, "display_name": kernel, "language": "python"}
        nbformat.write(document, path)
        return path

    def api(self, path, method="GET"):
        request = urllib.request.Request(f"{self.url}/api/{path}?token={self.token}", method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.loads(response.read() or "null")

    def stop_kernels(self):
        for session in self.api("sessions"):
            self.api(f"sessions/{session['id']}", "DELETE")
        for kernel in self.api("kernels"):  # Voilà's have no session
            self.api(f"kernels/{kernel['id']}", "DELETE")

    def stop(self):
        family = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        self.process.wait(30)
        self.log.close()
        assert not psutil.wait_procs(family, timeout=30)[1]
