"""python -m benchmarks [speed] [checks] [overhead] [long_run] [size]. Run it on an otherwise idle machine."""

import importlib
import logging
import sys
import warnings

import torch
import torchrl  # noqa: F401  (it sets its logger's level when it is imported)

torch.set_num_threads(1)
torch.manual_seed(0)
warnings.simplefilter("ignore")
logging.getLogger("torchrl").setLevel(logging.ERROR)

print("| Figure | Measured | Target | |\n| --- | --- | --- | --- |")
for name in sys.argv[1:] or ["speed", "checks", "overhead", "long_run", "size"]:
    for figure in importlib.import_module(f"benchmarks.{name}").figures():
        assert torch.get_num_threads() == 1, f"something changed torch's thread count before '{figure.name}'"
        print(figure, flush=True)
