"""Another thread reads the weights only while they are whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torchrl._utils import compile_with_warmup

from rleval_nb.snapshot.safe_points import SafePoints
from tests.helpers import PATIENCE, Countdown, linear


class TestSafePoints:
    @pytest.fixture
    def watched(self):
        module, ends = linear(), []
        points = SafePoints(lambda: ends.append(1))
        points.start()
        points.new_cell(module)
        yield module, points, ends
        points.stop()

    @staticmethod
    def optimiser(module):
        module(torch.ones(3)).sum().backward()
        return torch.optim.SGD(module.parameters(), 0.1)

    def test_untouched_weights_can_be_read(self, watched):
        module, points, _ = watched
        assert points.read_aside(module, lambda: "copy") == "copy"

    def test_hand_written_updates_are_never_trusted(self, watched):
        module, points, _ = watched
        module.bias.data += 1
        assert points.read_aside(module, lambda: "copy") is None

    def test_a_compiled_update_after_an_eager_warm_up_is_not_trusted(self, watched):
        module, points, ends = watched
        step = compile_with_warmup(self.optimiser(module).step, warmup=1, backend="eager")
        step()
        assert points.read_aside(module, lambda: "copy") == "copy"
        step(), step()
        assert ends == [1] and points.read_aside(module, lambda: "copy") is None

    def test_a_read_that_an_update_without_hooks_overtakes_is_thrown_away(self, watched):
        module, points, _ = watched
        self.optimiser(module).step()
        assert points.read_aside(module, lambda: module.weight.data.add_(1)) is None

    def test_reading_is_refused_during_an_optimiser_step_and_allowed_after_it(self, watched):
        module, points, ends = watched
        during = []
        self.optimiser(module).step(lambda: during.append(points.read_aside(module, lambda: "copy")))
        assert during == [None] and ends == [1] and points.read_aside(module, lambda: "copy") == "copy"

    def test_a_read_that_a_step_overtakes_is_thrown_away(self, watched):
        module, points, _ = watched
        optimiser = self.optimiser(module)
        optimiser.step()
        assert points.read_aside(module, lambda: optimiser.step() or "copy") is None

    def test_parameters_that_a_loss_has_swapped_out_are_not_read(self, watched):
        from tensordict import TensorDict

        module, points, _ = watched
        self.optimiser(module).step()
        with TensorDict.from_module(linear(), as_module=True).to_module(module):
            assert points.read_aside(module, lambda: "copy") is None
        assert points.read_aside(module, lambda: "copy") == "copy"

    def test_an_interrupted_step_is_forgotten_at_the_next_cell(self, watched):
        module, points, _ = watched

        def interrupt():
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.optimiser(module).step(interrupt)
        points.new_cell(module)
        assert points.read_aside(module, lambda: "copy") == "copy"


def test_a_click_waits_for_a_pools_thread_only_while_that_trains(evaluator_for):
    table, ticked, updated = np.ones(1, np.float32), threading.Event(), threading.Event()
    evaluator = evaluator_for(Countdown, table, act=lambda table, _: table, num_trajectories=1)
    evaluator.dashboard()

    def train():
        evaluator.tick(1)
        table[0] = 100  # half of an update
        ticked.set(), updated.wait(PATIENCE)
        table[0] = 3

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        ticked.wait(), evaluator._buttons.clicks.append(0.0), evaluator.wait()
        assert not evaluator.run.results
        updated.set(), training.result()
        while not evaluator.run.results:  # the thread is back at its queue a moment after its task
            evaluator.wait()
        assert evaluator.run.latest.mean == 6
