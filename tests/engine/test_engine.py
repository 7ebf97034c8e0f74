"""Whatever is asked in whatever order, every request ends once and nothing hangs."""

import threading
from concurrent.futures import CancelledError
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from rleval_nb import EvaluationError
from rleval_nb.engine.backlog import BUSY_POLICIES
from rleval_nb.engine.engine import Engine, Refused
from rleval_nb.engine.requests import Request
from rleval_nb.errors import Cancelled
from rleval_nb.records import Evaluation, Failure, Notice, Status
from rleval_nb.rollout.job import Job, Outcome, Settings
from rleval_nb.workers.progress import Progress
from tests.helpers import PATIENCE
from tests.synthetic import evaluation_of, journal_of

SETTINGS = Settings(num_trajectories=1, seed=0, max_steps=None, exploration_type="deterministic", batch_size=1)


class Made(Request):
    """Its result is its step. Its snapshot says where it fails, if anywhere."""

    def jobs(self, journal):
        return [Job(self.snapshot, self.step, SETTINGS)]

    def conclude(self, played, scorer, journal, lost):
        return evaluation_of([self.step], self.step)

    def publish(self, conclusion, journal):
        if self.snapshot == "in publishing":
            raise OSError("no luck")
        return journal.add_evaluation(conclusion)


class HeldWorker:
    def __init__(self):
        self.entered, self.opened, self.closed = threading.Event(), threading.Event(), threading.Event()

    def start(self):
        pass

    def run(self, job, on_episode, is_cancelled):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        if is_cancelled():
            raise Cancelled
        if job.contents == "in the worker":
            raise OSError("no luck")
        on_episode(0, 1.5, 2)
        return Outcome({}, {}, [], [])

    def progress(self):
        return Progress(0)

    def close(self):
        self.closed.set()


class Bench:
    def __init__(self, policy="queue", idle_seconds=PATIENCE):
        self.journal, self.worker, self.events = journal_of(), HeldWorker(), []
        self.journal.subscribe(self.events.append, "The test")
        self.engine = Engine(
            self.journal, None, worker=lambda: self.worker, busy_policy=policy, idle_seconds=idle_seconds
        )

    def submit(self, step, origin="tick", fails=None):
        return self.engine.submit(Made(snapshot=fails, step=step, counted=False, tasks=[SETTINGS]), origin)

    def drain(self):
        self.worker.opened.set()
        self.engine.wait_until(lambda: not self.engine.pending, PATIENCE, lambda: None)
        assert not self.engine.pending

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]


@pytest.fixture
def bench():
    bench = Bench()
    yield bench
    bench.worker.opened.set()
    bench.engine.stop()
    assert bench.engine.join(PATIENCE)


class Requests(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(BUSY_POLICIES))
    def start(self, policy):
        self.bench, self.policy, self.accepted, self.cancelled = Bench(policy), policy, [], set()

    @rule(
        origin=st.sampled_from(["trigger", "tick", "click", "call"]),
        fails=st.sampled_from([None, None, "in the worker", "in publishing"]),
    )
    def submit(self, origin, fails):
        try:
            self.accepted.append((self.bench.submit(len(self.accepted), origin, fails), origin, fails))
        except Refused:
            assert self.policy in ("skip", "error") and origin in ("trigger", "tick")

    @rule(opened=st.booleans())
    def move_the_gate(self, opened):
        self.bench.worker.opened.set() if opened else self.bench.worker.opened.clear()

    @rule(how=st.sampled_from(["all", "the last", "shutdown"]))
    def cancel(self, how):
        futures = [future for future, _, _ in self.accepted][-1 if how == "the last" else 0 :]
        self.cancelled.update(futures)
        engine = self.bench.engine
        if how == "the last":
            for future in futures:
                future.cancel()
        else:
            engine.cancel() if how == "all" else engine.stop()
        assert all(future.done() or future.running() for future in futures)

    @rule()
    def wait(self):
        self.bench.drain()

    def teardown(self):
        if not hasattr(self, "bench"):
            return
        bench, results, failures, unread, warned = self.bench, [], [], [], 0
        bench.drain()
        bench.engine.stop()
        assert bench.engine.join(PATIENCE)
        for step, (future, origin, fails) in enumerate(self.accepted):
            assert future.done()
            if future.cancelled():  # only the latest policy replaces, and never a click or a call
                assert future in self.cancelled or (self.policy == "latest" and origin in ("trigger", "tick"))
            elif fails:
                assert isinstance(future.exception().__cause__, OSError)
                failures.append(step)
                warned += origin != "call"
            else:
                assert future.result().step == step
                results.append(step)
                unread += [step] * (origin == "trigger")
        assert [event.step for event in bench.seen(Evaluation)] == results
        assert [event.step for event in bench.seen(Failure)] == failures
        assert [each.step for each in bench.engine.unread] == unread
        assert len(bench.seen(Notice)) == warned and replace(bench.journal.status, cancelled=None) == Status()


def test_every_request_ends_exactly_once():
    run_state_machine_as_test(Requests, settings=settings(max_examples=150, stateful_step_count=25))


def test_cancelling_a_future_cancels_that_request_alone(bench):
    running, waiting, last = (bench.submit(step) for step in range(3))
    assert bench.worker.entered.wait(PATIENCE)
    assert waiting.cancel() and bench.journal.status.waiting == 1
    assert running.cancel() and bench.journal.status.step == 2
    bench.drain()
    with pytest.raises(CancelledError):
        running.result()
    assert last.result().step == 2 and not last.cancel() and len(bench.seen(Evaluation)) == 1


def test_one_subscription_gives_progress_results_and_trouble_in_order(bench):
    bench.submit(7), bench.submit(8, fails="in the worker")
    bench.drain()
    kinds = [type(event) for event in bench.events]
    assert kinds == [Status, Status, Status, Evaluation, Status, Failure, Notice, Status]
    assert bench.events[2] == Status("evaluating", 7, 1, [(1.5, 2)], waiting=1)
    assert bench.events[6].finding.text == "The evaluation at step 8 failed: OSError: no luck (see run.failures)"


def test_a_subscriber_that_always_raises_is_reported_and_costs_nothing(bench):
    bench.journal.subscribe(lambda _: 1 / 0, "The broken one")
    future = bench.submit(3)
    bench.drain()
    assert future.result().step == 3
    assert [notice.finding.text for notice in bench.seen(Notice)] == [
        "The broken one raised ZeroDivisionError: division by zero.",
        "The broken one raised ZeroDivisionError: division by zero. The result at step 3 is kept.",
    ]


def test_a_fault_in_publishing_reaches_the_caller(bench):
    bench.worker.opened.set()
    with pytest.raises(EvaluationError, match="step 4 failed: OSError: no luck"):
        bench.engine.call(Made(snapshot="in publishing", step=4, counted=False, tasks=[SETTINGS]), lambda: None)


def test_an_idle_worker_winds_down_and_the_next_request_starts_one():
    bench = Bench(idle_seconds=0)
    bench.worker.opened.set()
    for step in range(2):
        assert bench.submit(step).result(PATIENCE).step == step
        assert bench.worker.closed.wait(PATIENCE)
        bench.worker.closed.clear()
