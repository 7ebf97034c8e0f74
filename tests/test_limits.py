"""Input past a limit is refused at once."""

import pytest

from rleval_nb import Evaluator, load_run
from tests.helpers import Countdown, linear
from tests.programs import output_of

MOST = 2**63 - 1


@pytest.mark.parametrize("excess", [1, 10**5_000], ids=["one", "huge"])
@pytest.mark.parametrize(
    ("name", "limit"),
    {"num_trajectories": 10**6, "num_envs": 2**16, "seed": MOST, "max_steps": MOST, "every": MOST}.items(),
)
def test_an_argument_past_its_limit_is_refused_before_anything_is_made(tmp_path, name, limit, excess):
    with pytest.raises(ValueError, match=f"{name} must be at most {limit:,}"):
        Evaluator(Countdown, linear(), run_dir=tmp_path / "run", **{name: limit + excess})
    assert not list(tmp_path.iterdir())
    Evaluator(Countdown, linear(), **{name: limit})


def test_calls_have_the_same_limits_and_the_largest_numbers_are_stored(evaluator_for, tmp_path):
    evaluator = evaluator_for(Countdown, linear(), num_trajectories=2, seed=MOST - 1, run_dir=tmp_path)
    evaluator.evaluate(step=MOST)
    for call in (
        lambda: evaluator.tick(MOST + 1),
        lambda: evaluator.trigger_eval(step=1e19),
        lambda: evaluator.evaluate_episodes(seed=MOST + 1),
        lambda: evaluator.confirm(num_trajectories=10**6 + 1),
        lambda: evaluator.load_state_dict({"step": MOST + 1}),
    ):
        with pytest.raises(ValueError, match="must be at most"):
            call()
    assert load_run(tmp_path).to_pandas()[["step", "seed"]].to_numpy().tolist() == [[MOST, MOST - 1], [MOST, MOST]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"keep_mb": -1}, ValueError, "keep_mb must be at least 0"),
        ({"keep_mb": "100"}, TypeError, "keep_mb must be a number"),
        ({"tags": ["ppo"]}, TypeError, "tags must be a dict"),
        ({"tags": {"net": [64, 64]}}, TypeError, "'net'.*string or a number"),
        ({"tags": {"lr": float("nan")}}, ValueError, "'lr'.*finite"),
    ],
)
def test_bad_options_of_a_run(options, error, message):
    with pytest.raises(error, match=message):
        Evaluator(Countdown, linear(), **options)


def test_too_many_workers_are_refused_in_a_process_that_cannot_start_any():
    code = """
        import os, resource, sys
        from rleval_nb import Evaluator
        from tests.helpers import Countdown, linear

        def forbid(event, _):
            if event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "_thread.start_new_thread", "socket.connect"):
                os._exit(3)

        resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        sys.addaudithook(forbid)  # root is not bound by that limit
        for backend, workers in (("process", 257), ("ray", 4_097), ("process", 10**9)):
            try:
                Evaluator(Countdown, linear(), backend=backend, num_workers=workers)
            except ValueError as error:
                print(error)
    """
    assert [line.split(", not")[0] for line in output_of(code).splitlines()] == [
        f"num_workers must be at most {limit}" for limit in ("256", "4,096", "256")
    ]
