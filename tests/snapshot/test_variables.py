"""A notebook's variable that has got another policy is a warning. One that still leads to the same weights is none."""

import ast
from types import SimpleNamespace
from unittest.mock import Mock

import IPython
import numpy as np
import pytest
import torch
from torch import nn

from rleval_nb import Evaluator
from tests.helpers import Countdown, codes, linear
from tests.page import Page


class Agent:
    def __init__(self):
        self.networks = nn.ModuleDict({"actor": linear()})

    @property
    def trap(self):
        raise AssertionError("The search ran the user's code.")


@pytest.fixture
def run_cell(monkeypatch):
    """Runs code as a notebook would, and gives the variables."""
    variables = {"Evaluator": Evaluator, "Agent": Agent, "env": Countdown, "linear": linear, "nn": nn, "np": np}
    variables |= {"torch": torch, "made": []}
    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(user_ns=variables, events=Mock()))
    variables["unrelated"] = SimpleNamespace(_modules=["a"])
    exec("def watch(*args, **kwargs): made.append(Evaluator(env, *args, num_trajectories=1, **kwargs))", variables)

    def run(code):
        for statement in ast.parse(code).body:  # IPython compiles each by itself
            exec(compile(ast.Module([statement], []), "<cell>", "exec"), variables)
        return variables

    yield run
    for evaluator in variables["made"]:
        evaluator.shutdown()


@pytest.mark.parametrize(
    ("model", "watched", "name"),
    [
        ("policy = linear()", "policy", "policy"),
        ("agent = Agent()", "agent.networks.actor", "agent.networks.actor"),
        ("net = linear()", "nn.Sequential(net, nn.Identity())", "net"),
        ("net = linear()", "policy := nn.Sequential(net)", "net"),
        ("nets = {'actor': linear(), 'critic': linear()}", "nets['actor']", "nets.actor"),
        ("table = np.ones(1, 'f')", "table, act=lambda table, _: table", "table"),
        ("a, b = linear(), np.ones(1, 'f')", "(a, b), act=lambda both, _: both[1]", "a"),
        ("class Net(nn.Linear): pass\nnet = Net(3, 1)", "net", "net"),
    ],
)
def test_running_the_models_cell_again_is_a_warning(run_cell, model, watched, name):
    (evaluator,) = run_cell(f"{model}\nwatch({watched})")["made"]
    before = evaluator.evaluate()
    run_cell(model)
    after = evaluator.evaluate()
    assert (before.warnings, codes(after.warnings)) == ([], ["stale-policy"])
    assert after.warnings[0].startswith(f"'{name}' was given another object") and after.mean == before.mean


@pytest.mark.parametrize(
    "later",
    [
        "del policy",
        "policy = 'ppo'",
        "policy = nn.Sequential(policy)",
        "body.load_state_dict(nn.Sequential(linear(bias=2), nn.Linear(1, 1)).state_dict())",
        "best = linear()",
        "body = nn.Sequential(nn.Linear(3, 7))",
        "for layer in [nn.Linear(1, 1)]: pass",
        "policy = linear(); watch(policy)",  # the next seed of a sweep
    ],
)
def test_other_uses_of_a_name_are_no_warning(run_cell, later):
    model = "body = nn.Sequential(linear(), nn.Linear(1, 1))\nbest = policy = nn.Sequential(body)\n"
    model += "for layer in body: pass\nwatch(policy)"
    evaluator = run_cell(f"{model}\n{later}")["made"][0]
    assert evaluator.evaluate().warnings == []


def test_weights_that_are_given_are_not_the_watched_ones(run_cell):
    variables = run_cell("policy = linear(); watch(policy); policy = linear(bias=3)")
    result = variables["made"][0].evaluate(variables["policy"])
    assert (result.mean, result.warnings) == (6, [])


def test_a_click_on_an_earlier_evaluator_of_a_sweep_is_a_warning(run_cell):
    earlier, _ = run_cell("for bias in (1, 2): policy = linear(bias=bias); watch(policy)")["made"]
    Page(earlier).send("evaluate")
    earlier.wait()
    assert earlier.run.latest.mean == 2 and "display the newer evaluator." in earlier.run.latest.warnings[0]
