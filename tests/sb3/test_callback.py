"""Two lines replace EvalCallback."""

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from tests.helpers import Countdown, generator_states
from tests.sb3.helpers import OFF_POLICY, ON_POLICY, SMALL, Masked, Reach, cartpole, pendulum, predicted


class Rows(KVWriter):
    def __init__(self, model):
        self.rows = []
        model.set_logger(Logger(None, [self]))

    def write(self, key_values, key_excluded, step=0):
        self.rows.append((step, dict(key_values)))

    def having(self, key):
        return [(step, row) for step, row in self.rows if key in row]


class Waiting(BaseCallback):
    def __init__(self, evaluator):
        super().__init__()
        self.evaluator = evaluator

    def _on_step(self):
        self.evaluator.wait()
        return True


TRAININGS = {
    "PPO": (
        pendulum,
        lambda: PPO("MlpPolicy", VecNormalize(make_vec_env(pendulum, 2)), use_sde=True, **ON_POLICY, **SMALL),
    ),
    "DQN": (cartpole, lambda: DQN("MlpPolicy", cartpole(), **OFF_POLICY, **SMALL)),
    "SAC": (pendulum, lambda: SAC("MlpPolicy", pendulum(), **OFF_POLICY, policy_kwargs={"net_arch": [16]}, **SMALL)),
    "MaskablePPO": (Masked, lambda: MaskablePPO("MlpPolicy", Masked(), **ON_POLICY, **SMALL)),
}


@pytest.mark.parametrize("name", TRAININGS)
def test_training_ends_with_the_same_bits(evaluator_for, name):
    make_env, make_model = TRAININGS[name]

    def ending(model):
        return [each.tolist() for each in model.policy.state_dict().values()], generator_states()

    expected, model = ending(make_model().learn(128)), make_model()
    options = {"every": 32, "num_trajectories": 3, "exploration_type": "random", "busy_policy": "queue"}
    evaluator = evaluator_for(lambda: make_vec_env(make_env), model, **options)
    assert ending(model.learn(128, callback=evaluator.callback())) == expected
    assert [result.step for result in evaluator.run.results] == [32, 64, 96, 128, 128]


def test_the_final_policy_is_evaluated_whatever_the_busy_policy(evaluator_for):
    model = PPO("MlpPolicy", make_vec_env(pendulum, 2), learning_rate=0.1, **ON_POLICY, **SMALL)
    evaluator = evaluator_for(pendulum, model, every=64, num_trajectories=2, num_envs=1, busy_policy="skip")
    model.learn(100, callback=evaluator.callback())
    final = evaluator.run.final
    assert (
        not evaluator.pending and final.step == 128 and final.returns.tolist() == predicted(model, pendulum(), range(2))
    )
    model.learn(64, callback=evaluator.callback(), reset_num_timesteps=False)
    assert evaluator.run.final.step == 192
    model.learn(64, callback=evaluator.callback())
    frame = evaluator.run.to_pandas()
    assert set(frame[frame.on_curve].step) == {64}


def test_results_reach_the_logger_under_the_keys_of_evalcallback(evaluator_for):
    peer, model = (PPO("MultiInputPolicy", Reach(), **ON_POLICY, **SMALL) for _ in range(2))
    theirs, ours = Rows(peer), Rows(model)
    peer.learn(32, callback=EvalCallback(Monitor(Reach()), eval_freq=32, verbose=0))
    evaluator = evaluator_for(Reach, model, every=40, num_trajectories=5)
    model.learn(96, callback=[evaluator.callback(), Waiting(evaluator)])
    rows, results = ours.having("eval/mean_reward"), evaluator.run.results
    assert [step for step, _ in rows] == [40, 80, 96]
    for (step, row), result in zip(rows, results, strict=True):
        assert row.keys() == theirs.having("eval/mean_reward")[0][1].keys()
        assert list(row.values()) == [np.mean(result.returns), 5, 0.6, step]
    assert [step for step, _ in ours.having("train/loss")] == [64, 96]


def test_a_failing_evaluation_does_not_stop_learn(evaluator_for):
    class Broken(Countdown):
        def step(self, action):
            raise OSError("the simulator is gone")

    model = PPO("MlpPolicy", pendulum(), **ON_POLICY, **SMALL)
    evaluator = evaluator_for(Broken, model, every=1_000)
    with pytest.warns(RuntimeWarning, match="simulator is gone"):
        model.learn(64, callback=evaluator.callback())
    assert [failure.step for failure in evaluator.run.failures] == [64]


def test_the_callback_refuses_another_model(evaluator_for):
    watched, other = (PPO("MlpPolicy", pendulum(), **ON_POLICY) for _ in range(2))
    with pytest.raises(ValueError, match="watches another policy"):
        other.learn(32, callback=evaluator_for(pendulum, watched).callback())
    evaluator = evaluator_for(pendulum, watched.policy, num_trajectories=1)
    watched.learn(32, callback=evaluator.callback())
    assert evaluator.run.final.step == 32


def test_with_a_policy_factory_it_brings_the_models_weights(evaluator_for):
    model = PPO("MlpPolicy", pendulum(), **ON_POLICY, **SMALL)
    factory = {"policy_factory": lambda env: PPO("MlpPolicy", pendulum(), **SMALL)}
    evaluator = evaluator_for(pendulum, num_trajectories=2, num_envs=1, **factory)
    model.learn(64, callback=evaluator.callback())
    assert evaluator.run.latest.returns.tolist() == predicted(model, pendulum(), range(2))
