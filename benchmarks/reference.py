"""Runs the notebooks in full, each in a real kernel, and checks that each policy has learnt."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
TIME_LIMIT = 600
# By how much the final mean return must exceed that of the untrained policy.
MARGINS = {"quickstart": 200, "sac_mujoco": 5, "recurrent": 100, "dqn_trainer": 50}
MARGINS |= {"sb3_ppo": 500, "single_file_ppo": 200, "study": 50}
# The final mean return that a notebook says it trains to.
STATED = {"sb3_ppo": -300, "single_file_ppo": 475}

# The first Evaluator call of each notebook gets the untrained policy. This notes what it was given.
_BEFORE = """
import rleval_nb as _package
from rleval_nb.adapters.copies import copy_state as _copy_state

_made = []

class _Noting(_package.Evaluator):
    def __init__(self, env, policy, **options):
        kept = {name: options[name] for name in ("train_env", "act", "batched") if name in options}
        kept |= {"train_env": policy.get_env()} if hasattr(policy, "get_env") else {}
        _made.append((self, env, _copy_state(policy), kept))
        super().__init__(env, policy, **options)

_package.Evaluator = _Noting
"""
_AFTER = """
import json as _json, pathlib as _pathlib

_scores = []
for _evaluator, _env, _untrained, _options in [each for each in _made if each[0].run.name == _made[0][0].run.name]:
    with _Noting.__base__(_env, _untrained, **_options) as _check:
        _run = _evaluator.run
        _scores.append([_check.evaluate().mean, _run.latest.mean, len(_run.results), len(_run.failures)])
for _evaluator, *_ in _made:
    _evaluator.shutdown()
_ = _pathlib.Path("scores.json").write_text(_json.dumps(_scores))
"""


def execute(name: str, folder: Path, parameters: str = "") -> tuple[nbformat.NotebookNode, list[list[float]]]:
    """Returns the executed notebook, and for each run: untrained score, final score, results, failures."""
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", 4)
    (cell,) = (cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ()))
    cell.source += f"\n{parameters}"
    notebook.cells = [nbformat.v4.new_code_cell(_BEFORE), *notebook.cells, nbformat.v4.new_code_cell(_AFTER)]
    headless = {"MUJOCO_GL": "osmesa"} if sys.platform == "linux" and "DISPLAY" not in os.environ else {}
    client = NotebookClient(
        notebook, timeout=TIME_LIMIT, store_widget_state=False, resources={"metadata": {"path": folder}}
    )
    client.execute(env={**headless, **os.environ})
    return notebook, json.loads((folder / "scores.json").read_text())


def main(names: list[str]) -> int:
    passed = True
    print("| Notebook | Untrained | Final | Margin | Seconds | |\n| --- | --- | --- | --- | --- | --- |")
    for name in names or MARGINS:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            _, runs = execute(name, Path(folder))
        seconds = time.perf_counter() - start
        untrained, final, _, failures = (sum(column) / len(runs) for column in zip(*runs, strict=True))
        ok = final - untrained >= MARGINS[name] and seconds <= TIME_LIMIT and not failures
        ok &= final >= STATED.get(name, final)
        passed &= ok
        verdict = "ok" if ok else "FAILED"
        print(
            f"| {name} | {untrained:.1f} | {final:.1f} | {MARGINS[name]} | {seconds:.0f} | {verdict} |",
            flush=True,
        )
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
