"""Two lines replace EvalCallback."""

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from rleval_nb import Task
from tests.helpers import Countdown, codes, generator_states
from tests.sb3.helpers import OFF_POLICY, ON_POLICY, SMALL, Masked, Reach, cartpole, pendulum, predicted
from tests.training.test_returns import Counting, label, paid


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


@pytest.mark.parametrize("monitor", ["inside", "outside", "none"])
def test_the_training_returns_are_the_tasks_own(evaluator_for, monitor):
    sims = [Counting(0), Counting(3)]
    venv = VecNormalize(DummyVecEnv([lambda sim=sim: Monitor(sim) if monitor == "inside" else sim for sim in sims]))
    model = PPO("MlpPolicy", VecMonitor(venv) if monitor == "outside" else venv, **ON_POLICY, **SMALL)
    evaluator = evaluator_for(Counting, model, num_trajectories=1)
    model.learn(64, callback=evaluator.callback())
    model.learn(64, callback=evaluator.callback(), reset_num_timesteps=False)
    assert sorted(returns_in(evaluator.run.training())) == paid(sims) and label(evaluator) == "training return"


def returns_in(frame, name="return"):
    return frame[frame.name == name].value.tolist()


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_the_loggers_scalars_become_curves(evaluator_for, name):
    make_env, make_model = TRAININGS[name]
    theirs = Rows(model := make_model())
    evaluator = evaluator_for(make_env, model, num_trajectories=1, every=64)
    model.learn(192, callback=evaluator.callback(), log_interval=1)
    frame, logged = evaluator.run.training(), [row["train/loss"] for _, row in theirs.having("train/loss")]
    losses = returns_in(frame, "train/loss")
    assert set(logged) < set(losses) and len(losses) == len(set(losses)) == (3 if name == "PPO" else (192 - 20) // 4)
    assert "rollout/ep_rew_mean" in set(frame.name) and not frame.name.str.startswith("eval/").any()
    assert model.logger.output_formats == [theirs]


@pytest.mark.parametrize(("rule", "step"), [({"target": -1_000}, 10), ({"patience": 2}, 28)])
def test_learn_ends_when_should_stop_says_so(evaluator_for, rule, step):
    model = PPO("MlpPolicy", pendulum(), **ON_POLICY, **SMALL)
    rows, tasks = Rows(model), {"plain": pendulum, "x" * 40: Task(pendulum, seed=9)}
    evaluator = evaluator_for(tasks, model, every=9, num_trajectories=2)
    model.learn(10_000, callback=[evaluator.callback(**rule), Waiting(evaluator)])
    assert (model.num_timesteps, evaluator.run.stop_reason, evaluator.run.final.step) == (step, *rule, step)
    assert rows.rows[-1][1][f"eval/{'x' * 40}/reward"] == evaluator.run.final.tasks["x" * 40].mean


def test_the_zips_of_checkpointcallback_are_scored(evaluator_for, tmp_path):
    model = PPO("MlpPolicy", pendulum(), learning_rate=0.1, **ON_POLICY, **SMALL)
    model.learn(96, callback=CheckpointCallback(40, str(tmp_path)))
    results = evaluator_for(pendulum, model, num_trajectories=2, num_envs=1).evaluate_checkpoints(f"{tmp_path}/*.zip")
    expected = [predicted(PPO.load(tmp_path / f"rl_model_{step}_steps.zip"), pendulum(), range(2)) for step in (40, 80)]
    assert [each.returns.tolist() for each in results] == expected and expected[0] != expected[1]


def test_patience_spares_the_warm_up_and_starts_afresh_with_the_next_learn(evaluator_for):
    model = DQN("MlpPolicy", cartpole(), learning_rate=0, **OFF_POLICY, **SMALL)
    evaluator = evaluator_for(cartpole, model, every=5, num_trajectories=1)
    for stop in (31, 41):  # after the evaluations at 25 and 30, and then at 35 and 40
        model.learn(999, callback=[evaluator.callback(patience=2), Waiting(evaluator)], reset_num_timesteps=False)
        assert model.num_timesteps == stop


def test_a_checkpoint_that_is_loaded_with_its_own_statistics_has_no_warning(evaluator_for, tmp_path):
    model = PPO("MlpPolicy", VecNormalize(make_vec_env(pendulum)), **ON_POLICY, **SMALL)
    model.learn(96, callback=CheckpointCallback(60, str(tmp_path), save_vecnormalize=True))
    evaluator = evaluator_for(pendulum, model, num_trajectories=1)

    def load(path):
        return PPO.load(path, VecNormalize.load(next(tmp_path.glob("*.pkl")), make_vec_env(pendulum)))

    results = [evaluator.evaluate_checkpoints(tmp_path / "*.zip", each)[0] for each in (load, PPO.load, None)]
    assert [codes(each.warnings) for each in results] == [[], ["newer-statistics"], ["newer-statistics"]]
    assert [round(each.normalizers[0].count) for each in results] == [61, 97, 97]


def test_a_number_that_is_logged_again_counts_again(evaluator_for):
    class Crashes(BaseCallback):
        def _on_step(self):
            return True

        def _on_rollout_end(self):
            self.logger.record("crashes", next(counts))

    counts, model = iter([0, 0, 5, 0]), PPO("MlpPolicy", pendulum(), **ON_POLICY, **SMALL)
    evaluator = evaluator_for(pendulum, model, num_trajectories=1)
    model.learn(4 * model.n_steps, callback=[Crashes(), evaluator.callback()])
    assert returns_in(evaluator.run.training(), "crashes") == [0, 0, 5, 0]


@pytest.mark.parametrize("between", ["nothing", "another env", "steps without the callback"])
def test_an_off_policy_models_sums_go_on_only_where_its_episodes_do(evaluator_for, between):
    sims = [Counting(0), Counting(3)]
    model = SAC("MlpPolicy", DummyVecEnv([lambda: sims[0]]), learning_starts=999, buffer_size=99, **SMALL)
    evaluator = evaluator_for(Counting, model, num_trajectories=1)
    model.learn(10, callback=evaluator.callback())
    if between == "another env":
        model.set_env(DummyVecEnv([lambda: sims[1]]))
    elif between != "nothing":
        model.learn(2, reset_num_timesteps=False)
    model.learn(30, callback=evaluator.callback(), reset_num_timesteps=False)
    if between == "steps without the callback":
        del sims[0].paid[1]
    assert returns_in(evaluator.run.training()) == sims[0].paid + sims[1].paid


def test_a_learn_that_was_stopped_just_after_an_episode_goes_on_with_its_sum(evaluator_for):
    class Stops(BaseCallback):
        def _on_step(self):
            return not (sim.paid and sim.steps == 1)

    sim = Counting()
    model = PPO("MlpPolicy", DummyVecEnv([lambda: sim]), **ON_POLICY, **SMALL)
    evaluator = evaluator_for(Counting, model, num_trajectories=1)
    model.learn(99, callback=[Stops(), evaluator.callback()])
    model.learn(30, callback=evaluator.callback(), reset_num_timesteps=False)
    assert returns_in(evaluator.run.training()) == sim.paid and len(sim.paid) > 2


@pytest.mark.parametrize("kind", [PPO, SAC])
@pytest.mark.parametrize("wrap", [VecNormalize, lambda env: env], ids=["normalised", "raw"])
def test_a_zip_that_trained_under_a_normaliser_is_not_scored_raw_in_silence(evaluator_for, tmp_path, kind, wrap):
    options = SMALL | (ON_POLICY if kind is PPO else {"buffer_size": 99})
    saver = CheckpointCallback(9, str(tmp_path), save_vecnormalize=kind is SAC)
    kind("MlpPolicy", wrap(make_vec_env(pendulum)), **options).learn(9, callback=saver)
    evaluator = evaluator_for(pendulum, kind("MlpPolicy", pendulum(), **options), num_trajectories=1)
    (result,) = evaluator.evaluate_checkpoints(tmp_path / "*_9_steps.zip")
    assert codes(result.warnings) == ["unknown-normalizer"] * (wrap is VecNormalize)


def test_a_target_without_every_is_warned_of(evaluator_for):
    model = PPO("MlpPolicy", pendulum(), **ON_POLICY, **SMALL)
    with pytest.warns(RuntimeWarning, match="too late for target or patience. Pass every="):
        model.learn(1, callback=evaluator_for(pendulum, model, num_trajectories=1).callback(target=5))
