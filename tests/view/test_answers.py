"""The words that a dashboard and a report begin with."""

import functools
import os
import signal

import pytest

from rleval_nb import EvaluationError
from rleval_nb.checks.registry import all_codes
from rleval_nb.view.answers import answers
from rleval_nb.view.explanations import explanations
from tests.helpers import Countdown, Gate, linear
from tests.page import Page
from tests.synthetic import run_of


def trend(returns, steps=None):
    return answers(run_of(returns, steps)._journal.history)[1]


@pytest.mark.parametrize(
    ("last", "value", "text"),
    [
        # The differences have a standard error of 1 / sqrt(3), and t is 4.303.
        ([14, 25, 36], "Improving", "+5.00 since step 1,000 (95%: 2.52 to 7.48), on the same seeds."),
        ([4, 15, 26], "Getting worse", "-5.00 since step 1,000 (95%: -7.48 to -2.52), on the same seeds."),
        ([11, 22, 33], "No clear change", "+2.00 since step 1,000 (95%: -0.484 to 4.48), on the same seeds."),
    ],
)
def test_the_trend_is_a_paired_comparison(last, value, text):
    assert trend([[0, 0, 0], [10, 20, 30], last])[1:3] == (value, text)


def test_the_trend_looks_back_a_quarter_of_the_run_and_past_results_of_the_same_step():
    assert trend([[n, n] for n in range(101)]).text.startswith("+25.0 since step 75,000")
    assert trend([[1, 1], [5, 5], [6, 6]], [10, 20, 20]).text.startswith("+5.00 since step 10 ")
    assert (trend([[1, 2]]).value, trend([[1], [2]]).value) == ("–", "Cannot tell")


def test_the_trend_passes_no_verdict_across_steps_that_went_back():
    assert trend([[1, 1], [500, 500], [500, 500], [150, 150]], [0, 1000, 2000, 1000]).value == "Restarted"
    resumed = trend([[1, 1], [9, 9], [9, 9], [5, 5], [4, 4]], [0, 1000, 2000, 1500, 1600])
    assert resumed.value == "Getting worse" and "since step 1,500" in resumed.text


def test_a_new_evaluator_of_a_stored_run_leads_with_its_own_first_score(evaluator_for, tmp_path):
    evaluator_for(Countdown, linear(bias=9), num_trajectories=1, run_dir=tmp_path).evaluate(step=100)
    (again := evaluator_for(Countdown, linear(), num_trajectories=1, run_dir=tmp_path)).evaluate()
    level = answers(again._journal.history)[0]
    assert level.value == "2.00" and "off the curve" in level.text and level.facts[1][:2] == ("On the curve", "18.0")


class Breaking(Countdown):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def step(self, action):
        if action[0] > self.limit:
            raise ValueError("too much")
        return super().step(action)


def test_a_failure_stands_until_an_evaluation_has_worked_on_all_tasks(evaluator_for):
    tasks = {"robust": functools.partial(Breaking, 5), "frail": functools.partial(Breaking, 2)}
    evaluator, said = evaluator_for(tasks, linear(), num_trajectories=2), []
    for bias in (9, 1, 3, 3, 9, 3, 1):
        try:
            evaluator.evaluate(linear(bias=bias), step=7)
        except EvaluationError:
            assert bias == 9
        said.append(answers(evaluator._journal.history)[2].value)
    whole, part, none = "Evaluation failed", "A task failed", "No warnings"
    assert said == [whole, none, part, part, whole, part, none]


def test_old_weights_that_still_work_do_not_make_a_failure_good(evaluator_for):
    evaluator = evaluator_for(functools.partial(Breaking, 2), linear(), num_trajectories=2)
    first = evaluator.evaluate(step=100)
    with pytest.raises(EvaluationError):
        evaluator.evaluate(linear(bias=3), step=200)
    evaluator.confirm(num_trajectories=2), evaluator.evaluate(evaluator.run.snapshot(first))
    assert answers(evaluator._journal.history)[2].value == "Evaluation failed"


def test_an_interrupted_call_says_what_was_cancelled_until_the_next_result(evaluator_for):
    class Interrupting(Countdown):
        def step(self, action):
            if action[0] == 2 and not gate.opened.is_set():
                os.kill(os.getpid(), signal.SIGINT)
                gate.opened.wait()
            return super().step(action)

    gate, evaluator = Gate(), evaluator_for(Interrupting, linear(), num_trajectories=1)
    page = Page(evaluator)
    with pytest.raises(KeyboardInterrupt):
        evaluator.evaluate(linear(bias=2), step=5_000)
    gate.opened.set()
    page.wait_for(lambda state: state["status"]["cancelled"] == "the evaluation at step 5,000")
    evaluator.evaluate()
    page.wait_for(lambda state: state["status"]["cancelled"] is None)


def test_every_code_has_its_meaning_and_its_cure():
    assert explanations().keys() == all_codes()
    for meaning, cure in explanations().values():
        assert "".join(meaning).endswith(".") and "".join(cure).endswith(".")
        assert "](" not in "".join(meaning + cure)
