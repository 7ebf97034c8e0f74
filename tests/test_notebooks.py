"""Every notebook runs in a real kernel, on a short budget."""

import re

import nbformat
import pytest

from benchmarks.reference import MARGINS, NOTEBOOKS, execute
from tests.conftest import need

SHORT = {
    "quickstart": "total_frames, frames_per_batch = 500, 250",
    "sac_mujoco": "total_frames, frames_per_batch, updates_per_batch = 1_000, 500, 2",
    "recurrent": "total_frames, frames_per_batch = 800, 400",
    "dqn_trainer": "total_frames, frames_per_batch, seeds = 100, 50, 2",
    "sb3_ppo": "total_timesteps, n_steps = 1_024, 128",
    "single_file_ppo": "total_steps, horizon = 512, 32",
    "study": "total_steps, seeds, episodes = 200, 2, 1",
}
EXPECTED = {
    "quickstart": "confirmed at",
    "sac_mujoco": "far outside the training range",
    "recurrent": "LSTM on CartPole",
    "dqn_trainer": "Comparison(verdict=",
    "sb3_ppo": "Restored:",
    "single_file_ppo": "on fresh seeds",
    "study": "| Group    | ",
}
# The short budget's own doing, and the mistake that a notebook makes on purpose.
ALLOWED = {"dqn_trainer": {"[few-runs]"}, "sac_mujoco": {"[different-layer]", "[out-of-range]"}}


def test_every_notebook_is_covered_and_stored_without_outputs():
    paths = list(NOTEBOOKS.glob("*.ipynb"))
    assert {path.stem for path in paths} == SHORT.keys() == MARGINS.keys()
    assert not any(cell.get("outputs") for path in paths for cell in nbformat.read(path, 4).cells)


@pytest.mark.parametrize("name", SHORT)
def test_a_notebook_gives_results_and_no_stray_warning(name, tmp_path):
    for module in ("mujoco", "av") if name == "sac_mujoco" else ():
        need(module)
    notebook, runs = execute(name, tmp_path, SHORT[name])
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    stray = [o.text for o in outputs if o.get("name") == "stderr" or "[torchrl]" in o.get("text", "")]
    warned = re.findall(r"Warning: .*?(\[[a-z0-9-]+\])?$", "".join(stray), re.MULTILINE)
    assert len(warned) >= len(stray) and set(warned) == ALLOWED.get(name, set()), stray
    assert runs and all(results > 0 and failures == 0 for _, _, results, failures in runs)
    assert EXPECTED[name] in "".join(
        o.get("text") or o.data.get("text/markdown") or o.data["text/plain"] for o in outputs
    )
