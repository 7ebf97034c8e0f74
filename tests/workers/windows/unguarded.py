"""A user's script without a __main__ guard. It prints a line for each thing that test_portable.py checks."""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time

import torch
from torchrl.weight_update import MultiProcessWeightSyncScheme

from rleval_nb import EvaluationError, Evaluator, load_run
from tests.helpers import Countdown, linear

folder, port = sys.argv[1], int(sys.argv[2])
signal.signal(signal.SIGINT, lambda *_: None)
torch.set_num_threads(1)


class Doubling(Countdown):
    def step(self, action):
        return super().step(2 * action)


def crash():
    print("last words: \N{GREEK SMALL LETTER MU}", flush=True)
    os._exit(7)


def hang_beside_a_child():
    child = multiprocessing.Process(target=time.sleep, args=(600,))
    child.start()
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(b"%d %d" % (os.getpid(), child.pid))
    threading.Event().wait()


schemes = {"policy": MultiProcessWeightSyncScheme()}
with Evaluator(Doubling, linear(), num_trajectories=3, weight_sync_schemes=schemes, run_dir=folder) as evaluator:
    evaluator.evaluate()
    print("evaluated", flush=True)
    input()  # it is interrupted meanwhile
    evaluator.evaluate(linear(bias=5))
print([result.returns.tolist() for result in load_run(folder).results], flush=True)

with Evaluator(Doubling, linear(), backend="process", init_fn=crash) as evaluator:
    try:
        evaluator.evaluate()
    except EvaluationError as error:
        print(ascii(f"{error} {error.__notes__}"), flush=True)

Evaluator(Doubling, linear(), backend="process", init_fn=hang_beside_a_child).evaluate()
