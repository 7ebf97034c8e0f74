"""Each kind of model acts as its own predict does."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3, HerReplayBuffer
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torchrl.envs import GymEnv

from rleval_nb import EvaluationError, load_run
from tests.helpers import codes, generator_states
from tests.programs import output_of
from tests.sb3.helpers import (
    OFF_POLICY,
    ON_POLICY,
    SMALL,
    Masked,
    Noise,
    Reach,
    cartpole,
    mixed,
    pendulum,
    pixels,
    predicted,
)

NARROW = {"policy_kwargs": {"net_arch": [16]}}


class Scaled(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 8)
        self.layer, self.gain = torch.nn.Linear(3, 8), 1.0

    def forward(self, observations):
        return self.gain * self.layer(observations)


MODELS = {
    "PPO": (pendulum, partial(PPO, "MlpPolicy", **ON_POLICY)),
    "PPO, gSDE": (pendulum, partial(PPO, "MlpPolicy", use_sde=True, **ON_POLICY)),
    "PPO, CNN": (pixels, partial(PPO, "CnnPolicy", **ON_POLICY)),
    "PPO, multi-input": (mixed, partial(PPO, "MultiInputPolicy", **ON_POLICY)),
    "PPO, MultiDiscrete": (
        lambda: Noise(Box(0, 9, (3,)), MultiDiscrete([3, 4])),
        partial(PPO, "MlpPolicy", **ON_POLICY),
    ),
    "PPO, MultiBinary": (lambda: Noise(MultiBinary(5), MultiBinary(3)), partial(PPO, "MlpPolicy", **ON_POLICY)),
    "A2C": (cartpole, partial(A2C, "MlpPolicy")),
    "TRPO": (pendulum, partial(TRPO, "MlpPolicy", n_steps=32, batch_size=32)),
    "DQN": (cartpole, partial(DQN, "MlpPolicy", **OFF_POLICY)),
    "QRDQN": (cartpole, partial(QRDQN, "MlpPolicy", **OFF_POLICY)),
    "SAC": (pendulum, partial(SAC, "MlpPolicy", **OFF_POLICY, **NARROW)),
    "SAC, gSDE": (pendulum, partial(SAC, "MlpPolicy", use_sde=True, **OFF_POLICY, **NARROW)),
    "SAC, HER": (Reach, partial(SAC, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer, **OFF_POLICY, **NARROW)),
    "TD3": (pendulum, partial(TD3, "MlpPolicy", **OFF_POLICY, **NARROW)),
    "DDPG": (lambda: Noise(Box(0, 1, (3,))), partial(DDPG, "MlpPolicy", **OFF_POLICY, **NARROW)),
    "TQC": (pendulum, partial(TQC, "MlpPolicy", **OFF_POLICY, **NARROW)),
    "CrossQ": (pendulum, partial(CrossQ, "MlpPolicy", **OFF_POLICY, **NARROW)),
    "RecurrentPPO": (pendulum, partial(RecurrentPPO, "MlpLstmPolicy", **ON_POLICY)),
    "MaskablePPO": (Masked, partial(MaskablePPO, "MlpPolicy", **ON_POLICY)),
}


def trained(name):
    make_env, make_model = MODELS[name]
    arguments = copy.deepcopy(make_model.keywords)  # a model writes to its policy_kwargs
    return make_env, make_model(make_env(), **arguments, **SMALL).learn(32)


@pytest.mark.parametrize("name", MODELS)
def test_each_episode_is_that_of_the_models_own_loop(evaluate, name):
    make_env, model = trained(name)
    model.policy.set_training_mode(True)
    before, options = generator_states(), {"num_trajectories": 4, "seed": 7}
    together, alone = evaluate(make_env, model, **options), evaluate(make_env, model, num_envs=1, **options)
    sampled = [evaluate(make_env, model, exploration_type="random", **options) for _ in range(2)]
    assert model.policy.training and generator_states() == before
    expected = predicted(model, make_env(), range(7, 11))
    assert alone.returns.tolist() == expected
    np.testing.assert_allclose(together.returns, expected, rtol=1e-4, atol=1e-4)
    assert together.provenance["batch_size"] == 4 and sampled[0].returns.tolist() == sampled[1].returns.tolist()
    assert together.warnings == together.notes == sampled[0].warnings == []


def test_a_bare_policy_and_other_weights(evaluator_for):
    (make_env, model), other = trained("TD3"), TD3("MlpPolicy", pendulum(), seed=1, buffer_size=10, **NARROW)
    for policy in (model, model.policy):
        evaluator = evaluator_for(make_env, policy, num_trajectories=2, num_envs=1)
        assert (own := evaluator.evaluate()).returns.tolist() == predicted(model, make_env(), range(2))
        for weights in (other, other.policy, other.policy.state_dict()):
            assert evaluator.evaluate(weights).returns.tolist() == predicted(other, make_env(), range(2))
        assert own.warnings == []


def test_dqn_explores_at_the_rate_of_the_snapshot(evaluator_for):
    model = DQN("MlpPolicy", make_env := Noise(Box(0, 1, (1,)), gym.spaces.Discrete(2)), **OFF_POLICY, **SMALL)
    model.q_net.q_net[-1].bias.data[:] = torch.tensor([100.0, 0])
    make_env = partial(Noise, make_env.observation_space, make_env.action_space)
    evaluator = evaluator_for(
        lambda: gym.wrappers.TimeLimit(make_env(), 1), model, num_trajectories=640, exploration_type="random"
    )
    for rate in (0, 0.5, 1):
        model.exploration_rate = rate
        assert evaluator.evaluate().mean == pytest.approx(rate / 2, abs=0.06 * bool(rate))


def test_gsde_samples_new_noise_for_each_episode(evaluate):
    model = PPO("MlpPolicy", Noise(Box(1, 1.0001, (3,)), Box(-99, 99, (1,))), use_sde=True, **SMALL)
    result = evaluate(
        lambda: Noise(Box(1, 1.0001, (3,)), Box(-99, 99, (1,))), model, max_steps=1, exploration_type="random"
    )
    assert result.returns.std() > 0.5


def test_the_users_own_predict_and_extractor_are_followed(evaluator_for):
    class Cautious(PPO):
        share = 1.0

        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return self.share * super().predict(observation, state, episode_start, deterministic)[0] + 0.5, state

    model = Cautious("MlpPolicy", pendulum(), policy_kwargs={"features_extractor_class": Scaled}, **SMALL)
    evaluator = evaluator_for(pendulum, model, num_trajectories=2, num_envs=1)
    model.share, model.policy.features_extractor.gain = 50.0, 3.0
    result = evaluator.evaluate()
    assert result.returns.tolist() == predicted(model, pendulum(), range(2)) and result.warnings == []


def test_the_arrays_and_modules_of_an_own_predict_are_in_the_snapshot(evaluator_for, tmp_path):
    class Shifted(PPO):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return self.shifted(super().predict(observation, state, episode_start, deterministic)[0]), state

        def shifted(self, actions):
            return actions + self.offset + self.head.bias.item()

    def make():
        model = Shifted("MlpPolicy", pendulum(), **SMALL)
        model.offset, model.head = np.zeros(1, np.float32), torch.nn.Linear(1, 1)
        return model

    evaluator = evaluator_for(pendulum, model := make(), num_trajectories=2, num_envs=1, run_dir=tmp_path)
    model.offset += 1
    model.head.bias.data += 0.5
    result, expected = evaluator.evaluate(), predicted(model, pendulum(), range(2))
    load_run(tmp_path).snapshot(result).load_into(fresh := make())
    assert result.returns.tolist() == expected == predicted(fresh, pendulum(), range(2)) and result.warnings == []


@pytest.mark.parametrize("way", ["own predict", "act", "factory"])
def test_the_librarys_own_draws_and_seeds_stay_off_the_global_generators(evaluator_for, way):
    class Own(DQN):
        def predict(self, observation, state=None, episode_start=None, deterministic=False):
            return super().predict(observation, state, episode_start, deterministic)

    model = Own("MlpPolicy", cartpole(), **OFF_POLICY, **SMALL)
    model.exploration_rate, before = 1.0, generator_states()
    options = {
        "own predict": {"policy": model},
        "act": {"policy": model, "act": lambda model, observation: model.predict(observation)[0]},
        "factory": {"policy_factory": lambda env: Own("MlpPolicy", cartpole(), **OFF_POLICY, **SMALL)},
    }[way]
    evaluator = evaluator_for(cartpole, exploration_type="random", **options)
    first, second = evaluator.evaluate(model), evaluator.evaluate(model)
    assert (generator_states(), first.warnings, first.returns.tolist()) == (before, [], second.returns.tolist())
    assert first.returns.tolist() != predicted(model, cartpole(), range(20))


def test_a_model_can_be_the_state_of_act(evaluate):
    make_env, model = trained("SAC")
    result = evaluate(make_env, model, act=lambda m, o: m.predict(o, deterministic=True)[0], num_trajectories=2)
    assert result.returns.tolist() == predicted(model, make_env(), range(2)) and result.warnings == []


def test_what_does_not_fit_the_model_is_named(evaluate):
    model = trained("PPO")[1]
    with pytest.raises(EvaluationError, match=r"takes the observations Box.*\(3,\).*gives Box.*\(4,\)"):
        evaluate(cartpole, model)
    with pytest.raises(EvaluationError, match="cannot play a TorchRL env"):
        evaluate(lambda: GymEnv("Pendulum-v1"), model)
    with pytest.raises(EvaluationError, match=r"needs action masks.*ActionMasker"):
        evaluate(lambda: Noise(Box(0, 1, (3,)), gym.spaces.Discrete(6)), trained("MaskablePPO")[1])
    rescaled = evaluate(
        lambda: gym.wrappers.RescaleAction(pendulum(), np.float32(0), np.float32(1)), model, max_steps=1
    )
    assert set(codes(rescaled.warnings)) == {"different-layer"}
    model.policy.action_net.bias.data[:] = torch.nan
    with pytest.raises(EvaluationError, match=r"'action_net\.bias' holds NaN"):
        evaluate(pendulum, model)


def test_the_library_is_not_imported_without_a_model():
    program = """
        import sys, torch
        from rleval_nb import Evaluator
        with Evaluator("CartPole-v1", torch.nn.Linear(4, 2)) as a, Evaluator("Taxi-v4", act=lambda state: 0) as b:
            a.evaluate(), b.evaluate()
        print("stable_baselines3" in sys.modules)
    """
    assert output_of(program) == "False\n"
