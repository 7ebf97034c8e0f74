import pytest

from tests.helpers import Countdown, linear


@pytest.fixture
def stored(evaluator_for, tmp_path):
    return lambda **options: evaluator_for(
        Countdown, linear(), **{"num_trajectories": 3, "run_dir": tmp_path, **options}
    )
