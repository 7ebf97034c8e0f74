"""Whatever is asked in whatever order, every request ends once and nothing hangs."""

import warnings

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rleval_nb import Evaluator
from rleval_nb.scheduling.backlog import BUSY_POLICIES
from tests.helpers import PATIENCE, Gate, linear


class Requests(RuleBasedStateMachine):
    @initialize(policy=st.sampled_from(BUSY_POLICIES))
    def start(self, policy):
        self.gate, self.step, self.accepted, self.polled, self.policy = Gate(), 0, [], [], policy
        self.evaluator = Evaluator(self.gate.env, linear(), num_trajectories=1, every=2, busy_policy=policy)
        scheduler = self.evaluator._desk.scheduler
        submit = scheduler.submit

        def recording_submit(request):
            if (admission := submit(request)) == "accept":
                self.accepted.append(request)
            return admission

        scheduler.submit = recording_submit

    @rule(fails=st.booleans())
    def trigger(self, fails):
        try:
            self.evaluator.trigger_eval({} if fails else linear())
        except RuntimeError:
            assert self.policy == "error"

    @rule()
    def tick(self):
        self.step += 1
        self.evaluator.tick(self.step)

    @rule()
    def click(self):
        before = len(self.accepted)
        self.evaluator._controls.click()
        assert len(self.accepted) == before + 1

    @rule(opened=st.booleans())
    def move_the_gate(self, opened):
        self.gate.opened.set() if opened else self.gate.opened.clear()

    @rule()
    def cancel(self):
        self.evaluator.cancel()
        assert all(request.ending or request.committed for request in self.accepted)

    @rule()
    def shutdown(self):
        self.evaluator.shutdown(timeout=0)

    @rule()
    def wait(self):
        self.gate.opened.set()
        result = self.evaluator.wait(PATIENCE)
        assert not self.evaluator.pending
        while result is not None:
            self.polled.append(result.id)
            result = self.evaluator.poll()

    @invariant()
    def only_the_latest_policy_replaces_and_never_a_click(self):
        replaced = [request for request in self.accepted if request.ending == "replaced"]
        assert all(self.policy == "latest" and request.origin != "click" for request in replaced)

    def teardown(self):
        if not hasattr(self, "evaluator"):
            return
        self.wait()
        self.evaluator.shutdown(PATIENCE)
        endings, run = [request.ending for request in self.accepted], self.evaluator.run
        done = [request for request in self.accepted if request.ending == "done"]
        assert None not in endings
        assert [result.id for result in run.results] == [request.value.id for request in done]
        assert len(run.failures) == endings.count("failed")
        assert self.polled == [request.value.id for request in done if request.origin == "trigger"]


def test_every_request_ends_exactly_once():
    from hypothesis.stateful import run_state_machine_as_test

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run_state_machine_as_test(Requests, settings=settings(max_examples=60, stateful_step_count=25))
