"""What the tests of stored runs share."""

import warnings

from tests.helpers import linear


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def score(evaluator, *biases, first_step=1):
    return [evaluator.evaluate(linear(bias=bias), step) for step, bias in enumerate(biases, first_step)]


def steps(run):
    return [result.step for result in run.results]


def bias_of(run, result):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unrestored-statistics")
        run.snapshot(result).load_into(policy := linear())
    return policy.bias.item()
