"""Training's VecEnv wrappers are followed, and a VecEnv can be the evaluation env."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.utils import set_random_seed
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecCheckNan,
    VecEnvWrapper,
    VecExtractDictObs,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
    sync_envs_normalization,
)

from rleval_nb import EvaluationError, Evaluator, Snapshot, load_run
from rleval_nb.adapters.copies import copy_state
from tests.conftest import need
from tests.helpers import Countdown, codes, generator_states, lengths, linear
from tests.programs import output_of
from tests.sb3.helpers import (
    ON_POLICY,
    SMALL,
    Masked,
    Noise,
    frozen_like,
    mixed,
    normalised_ppo,
    normalised_returns,
    pendulum,
    pixels,
    predicted,
    predicted_in_vec_env,
)

FORKED = partial(SubprocVecEnv, start_method="fork")
CLOSE = partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-4)  # a Monitor rounds, and so does a batch


@pytest.fixture(scope="module")
def model():
    return normalised_ppo(clip_obs=1.5, epsilon=0.01)


def stack(n=3, **options):
    return partial(VecFrameStack, n_stack=n, **options)


STACKS = {
    "normalise": (pendulum, [partial(VecNormalize, clip_obs=1.2, epsilon=0.1)]),
    "rewards only": (pendulum, [partial(VecNormalize, norm_obs=False)]),
    "normalise, stack": (pendulum, [VecNormalize, stack()]),
    "stack, normalise": (pendulum, [stack(), VecCheckNan, VecNormalize]),
    "images": (pixels, [stack(2)]),
    "channels first": (lambda: Noise(Box(0, 1, (2, 3))), [VecNormalize, stack(channels_order="first")]),
    "some keys": (mixed, [partial(VecNormalize, norm_obs_keys=["reward"])]),
    "one key": (mixed, [partial(VecExtractDictObs, key="reward"), VecNormalize]),
    "a dict's frames": (
        lambda: gym.wrappers.FilterObservation(mixed(), ["image", "reward"]),
        [partial(VecNormalize, norm_obs_keys=["reward"]), stack(2)],
    ),
}


@pytest.mark.parametrize("name", STACKS)
def test_trainings_wrappers_are_followed_in_their_order(evaluate, name):
    make_env, wrappers = STACKS[name]
    training, twin = make_vec_env(make_env, 2, seed=0), make_vec_env(make_env)
    for wrapper in wrappers:
        training = wrapper(training)
    is_dict = isinstance(training.observation_space, gym.spaces.Dict)
    kind = "MultiInputPolicy" if is_dict else "CnnPolicy" if name == "images" else "MlpPolicy"
    model = PPO(kind, training, **ON_POLICY, **SMALL).learn(64)
    model.policy.action_net.weight.data *= 100
    for wrapper in wrappers:
        is_normaliser = getattr(wrapper, "func", wrapper) is VecNormalize
        twin = frozen_like(twin, model.get_vec_normalize_env()) if is_normaliser else wrapper(twin)
    result = evaluate(make_env, model, num_trajectories=4)
    CLOSE(result.returns, predicted_in_vec_env(model, twin, range(4)))
    assert result.warnings == []
    assert name == "channels first" or all(
        each.inputs is not None for each in result.normalizers if each.key != "reward"
    )


def test_the_statistics_are_those_of_the_request_and_are_shown(evaluator_for):
    model = normalised_ppo()
    training, evaluator = model.get_env(), evaluator_for(pendulum, model, num_trajectories=3)
    mean, scale, expected = (
        training.obs_rms.mean,
        np.sqrt(training.obs_rms.var + 1e-8),
        normalised_returns(model, range(3)),
    )
    snapshot = evaluator.snapshot()
    model.learn(512)
    result = evaluator.evaluate(snapshot)
    CLOSE(result.returns, expected)
    shown, reward = result.normalizers
    assert (shown.key, shown.kind, round(shown.count), result.warnings) == ("observation", "VecNormalize", 1_026, [])
    assert shown.loc.tolist() == mean.tolist() and shown.scale.tolist() == scale.tolist()
    assert reward.loc == 0 and training.training and len(evaluator.run.figure("normalizers").data) > 0


def test_the_statistics_get_the_findings(evaluate, model):
    shifted = evaluate(lambda: gym.wrappers.TransformObservation(pendulum(), lambda o: o + 50, None), normalised_ppo())
    assert "out-of-range" in codes(shifted.warnings)
    untrained = PPO("MlpPolicy", VecNormalize(make_vec_env(pendulum)), **SMALL)
    result = evaluate(pendulum, untrained, num_trajectories=2)
    CLOSE(result.returns, normalised_returns(untrained, range(2)))
    assert codes(result.warnings) == ["few-samples"]


class Counting(DummyVecEnv):
    """It is no plain container, so it has to be stepped whole."""

    def step_wait(self):
        return super().step_wait()


ENVS = {
    "one env": lambda: make_vec_env(pendulum),
    "three envs": lambda: VecMonitor(DummyVecEnv([pendulum] * 3)),
    "processes": lambda: make_vec_env(pendulum, 2, vec_env_cls=FORKED),
    "as for EvalCallback": lambda: VecNormalize(make_vec_env(pendulum), training=False, norm_reward=False),
    "of the user's own": lambda: Counting([pendulum] * 5),
    "Gymnasium's": lambda: gym.vector.SyncVectorEnv([pendulum] * 2),
}


@pytest.mark.parametrize("name", ENVS)
@pytest.mark.parametrize("given", ["factory", "instance"])
def test_a_vec_env_plays_each_episode_from_its_seed(evaluator_for, model, name, given):
    env = ENVS[name] if given == "factory" else ENVS[name]()
    evaluator, before = evaluator_for(env, model, num_trajectories=5, seed=3), generator_states()
    results = [evaluator.evaluate(), evaluator.evaluate()]
    assert generator_states() == before
    for result in results:
        CLOSE(result.returns, normalised_returns(model, range(3, 8)))
        assert result.warnings == [] and result.truncated.all() and not result.terminated.any()
    if given == "instance":
        assert not isinstance(env, VecNormalize) or env.obs_rms.count < 1
        evaluator.shutdown()
        env.close()


def test_a_factory_of_one_env_runs_side_by_side_and_leaves_the_generators_alone(evaluate, model, tmp_path):
    def make():
        set_random_seed(5)
        return make_vec_env(pendulum, monitor_dir=tmp_path)

    (log := tmp_path / "0.monitor.csv").write_text("training's")
    before, result = generator_states(), evaluate(make, model, num_trajectories=6)
    assert (result.provenance["batch_size"], result.warnings, generator_states()) == (6, [], before)
    assert log.read_text() == "training's"


def test_masks_come_from_other_processes_too(evaluate):
    model = MaskablePPO("MlpPolicy", Masked(), **ON_POLICY, **SMALL)
    result = evaluate(lambda: FORKED([Masked] * 2), model, num_trajectories=5)
    assert result.returns.tolist() == predicted(model, Masked(), range(5))


def test_any_policy_can_play_a_vec_env_and_follow_one(evaluate):
    assert evaluate(lambda: make_vec_env(Countdown, 2), linear(), num_trajectories=5).returns.tolist() == lengths(5)
    training = VecNormalize(make_vec_env(Countdown), epsilon=0.0)
    training.obs_rms.mean[:], training.obs_rms.var[:], training.obs_rms.count = -1, 16, 5_000
    for policy, act in ((linear((0, 0, 1), 0), None), (None, lambda observation: observation[2:])):
        result = evaluate(Countdown, policy, act=act, train_env=training, num_trajectories=3)
        assert result.returns.tolist() == [length / 2 for length in lengths(3)]


def test_training_in_other_processes_is_read_and_compared(evaluate):
    model = normalised_ppo(lambda: gym.wrappers.FrameStackObservation(pendulum(), 1), vec_env_cls=FORKED)
    make_env = lambda: gym.wrappers.ReshapeObservation(pendulum(), (1, 3))  # noqa: E731
    result = evaluate(make_env, model, num_trajectories=2)
    CLOSE(result.returns, normalised_returns(model, range(2), make_env))
    assert "missing-layer" in codes(result.warnings)
    model.learn(512).get_env().close()


def test_an_unknown_wrapper_is_refused_by_name(evaluate, model):
    class Doubling(VecEnvWrapper):
        def reset(self):
            return 2 * self.venv.reset()

        def step_wait(self):
            observations, *rest = self.venv.step_wait()
            return 2 * observations, *rest

    class Custom(VecNormalize):
        pass

    for wrapper in (Doubling, Custom):
        with pytest.raises(EvaluationError, match=f"Training has the VecEnv wrapper {wrapper.__name__}, "):
            Evaluator(pendulum, PPO("MlpPolicy", wrapper(make_vec_env(pendulum))))
    with pytest.raises(EvaluationError, match="evaluation env has the VecEnv wrapper Doubling"):
        evaluate(lambda: Doubling(make_vec_env(pendulum)), model)
    with pytest.raises(EvaluationError, match="is the training env"):
        Evaluator(model.get_env(), model)


def test_a_loaded_model_has_an_unknown_normaliser_until_it_is_given(evaluator_for, evaluate, model, tmp_path):
    model.save(tmp_path / "model.zip"), model.get_env().save(tmp_path / "statistics.pkl")
    load, expected = partial(PPO.load, tmp_path / "model.zip"), normalised_returns(model, range(2))

    def normalised():
        return VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env(pendulum))

    for loaded in (load(), load().policy, load(env=pendulum())):
        assert codes(evaluate(pendulum, loaded, num_trajectories=1).warnings) == ["unknown-normalizer"]
    evaluator = evaluator_for(pendulum, late := load(env=make_vec_env(pendulum)), num_trajectories=2)
    evaluator.evaluate()
    late.set_env(normalised())
    snapshot = evaluator_for(pendulum, model).snapshot()
    for result in (
        evaluator.evaluate(),
        evaluate(pendulum, load(), train_env=normalised(), num_trajectories=2),
        evaluate(pendulum, model.policy, num_trajectories=2),
        evaluator_for(pendulum, load(), num_trajectories=2).evaluate(Snapshot.load(snapshot.save(tmp_path / "s"))),
        evaluator_for(pendulum, load(), num_trajectories=2).evaluate(model),
    ):
        CLOSE(result.returns, expected)
        assert result.warnings == []
    for loaded in (load(), load(env=pendulum())):
        own = evaluate(normalised, loaded, num_trajectories=2)
        CLOSE(own.returns, expected)
        assert codes(own.warnings) == ["own-statistics"]


def test_a_loaded_checkpoint_is_told_that_it_got_the_statistics_of_now(evaluator_for, model, tmp_path):
    model.save(tmp_path / "model.zip")
    result = evaluator_for(pendulum, model, num_trajectories=1).evaluate(PPO.load(tmp_path / "model.zip"))
    assert codes(result.warnings) == ["newer-statistics"]


def test_an_evaluation_envs_own_statistics_are_read_each_time(evaluator_for, model):
    env = VecNormalize(make_vec_env(pendulum), training=False, clip_obs=1.5, epsilon=0.01)
    env.obs_rms.update(np.random.default_rng(0).normal(0, 9, (2_000, 3)))
    evaluator = evaluator_for(env, copy_state(model.policy), num_trajectories=2)
    evaluator.evaluate()
    sync_envs_normalization(model.get_env(), env)
    CLOSE(evaluator.evaluate().returns, normalised_returns(model, range(2)))


def test_act_gets_a_models_normaliser_only_as_train_env(evaluate, model):
    def act(state, observation):
        return (state[0] if isinstance(state, tuple) else state).predict(observation, deterministic=True)[0]

    options = {"act": act, "num_trajectories": 2}
    for state in (model, model.policy, (model, 0)):
        raw, given = (evaluate(pendulum, state, train_env=env, **options) for env in (None, model.get_env()))
        CLOSE(raw.returns, predicted(model, pendulum(), range(2)))
        CLOSE(given.returns, normalised_returns(model, range(2)))
        assert (codes(raw.warnings), given.warnings) == (["unknown-normalizer"], [])
    with pytest.raises(EvaluationError, match=r"'policy\.1' \(a VecNormalize\).*train_env="):
        Evaluator(pendulum, (model, model.get_env()), **options)


def test_the_best_score_is_had_again_in_a_fresh_process(model, tmp_path):
    with Evaluator(pendulum, model, num_trajectories=3, run_dir=tmp_path) as evaluator:
        best = evaluator.evaluate()
    program = """
        import sys
        from rleval_nb import load_run
        from tests.sb3.helpers import *
        model = PPO("MlpPolicy", VecNormalize(make_vec_env(pendulum)), seed=1)
        run = load_run(sys.argv[1])
        run.snapshot(run.best).load_into(model)
        print(*predicted_in_vec_env(model, model.get_env(), range(3)))
    """
    CLOSE(list(map(float, output_of(program, tmp_path).split())), best.returns)

    snapshot, fresh = load_run(tmp_path).snapshot(best), PPO("MlpPolicy", VecNormalize(make_vec_env(pendulum)))
    snapshot.load_into(fresh, freeze=False)
    restored, original = fresh.get_env(), model.get_env()
    assert restored.training and vars(restored.ret_rms) == vars(original.ret_rms) and restored.clip_obs == 1.5
    plain = PPO("MlpPolicy", pendulum())
    with pytest.raises(EvaluationError, match="VecNormalize on 'observation'"):
        snapshot.load_into(plain)
    assert not plain.policy.action_net.weight.equal(model.policy.action_net.weight)
    plain.env = None
    with pytest.warns(UserWarning, match="unrestored-statistics"):
        snapshot.load_into(plain)


@pytest.mark.parametrize("backend", ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)])
def test_replays_and_confirmations_on_each_back_end(evaluator_for, request, tmp_path, backend):
    need("av")
    if backend == "ray":
        request.getfixturevalue("ray_cluster")
    model = normalised_ppo()
    evaluator = evaluator_for(pendulum, model, num_trajectories=3, backend=backend, run_dir=tmp_path)
    result, expected = evaluator.evaluate(), normalised_returns(model, [0, 1, 2, 1_000_000, 1_000_001])
    model.learn(512)
    replay = evaluator.replay(result, 1)
    CLOSE([*result.returns, *evaluator.confirm(result, 2).returns], expected)
    assert replay.warnings == [] and len(replay.frames) == 16 and replay.rewards.sum() == pytest.approx(expected[1])
