"""The fast path, the general path and TorchRL's own rollout agree."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from tensordict.nn import AddStateIndependentNormalScale, NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import envs as rl
from torchrl.data import Unbounded
from torchrl.modules import MLP, IndependentNormal, OneHotCategorical, ProbabilisticActor, QValueActor, TanhNormal

from rleval_nb import EvaluationError, Evaluator
from rleval_nb.agents.shortcuts import networks
from tests.helpers import Countdown, Opaque, gaussian_actor, on_path, pendulum, torchrl_loop, trained, wrapped

OBSERVATION = ["observation"]
PIECES = {
    "VecNormV2": lambda: [rl.VecNormV2(OBSERVATION, decay=0.9, eps=0.1)],
    "VecNorm": lambda: [rl.VecNorm(OBSERVATION, eps=0.1)],
    "divide": lambda: [rl.ObservationNorm(0.5, 3.0, in_keys=OBSERVATION, standard_normal=True)],
    "multiply": lambda: [rl.ObservationNorm(0.5, 0.3, in_keys=OBSERVATION)],
    "scale actions": lambda: [rl.ObservationNorm(0.1, 2.0, in_keys=[], in_keys_inv=["action"])],
    "clip": lambda: [rl.ClipTransform(OBSERVATION, low=-1.0, high=1.5)],
    "clip actions": lambda: [rl.ClipTransform(in_keys_inv=["action"], low=-0.2, high=0.3)],
    "cast": lambda: [rl.DTypeCastTransform(torch.float32, torch.float64, in_keys=OBSERVATION), rl.DoubleToFloat()],
    "rename": lambda: [rl.RenameTransform(OBSERVATION, ["moved"]), rl.CatTensors(["moved"], "observation")],
    "count": lambda: [rl.StepCounter(4), rl.CatTensors(["observation", "step_count"], "observation", del_keys=False)],
    "sum": lambda: [rl.RewardSum(), rl.CatTensors(["observation", "episode_reward"], "observation", del_keys=False)],
    "track": lambda: [rl.InitTracker(), rl.CatTensors(["observation", "is_init"], "observation", del_keys=False)],
    "prime": lambda: [
        rl.TensorDictPrimer(extra=Unbounded((2,)), default_value=0.7),
        rl.CatTensors(["observation", "extra"], "observation", del_keys=False),
    ],
    "scale rewards": lambda: [rl.RewardScaling(0.5, 2.0)],
    "clip rewards": lambda: [rl.RewardClipping(-0.4, 0.4)],
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(PIECES)), max_size=5, unique=True))
def test_any_stack_of_known_transforms(names):
    def make_env(path="fast"):
        return on_path(path, *(transform for name in names for transform in PIECES[name]()))

    if {"clip rewards", "scale rewards"} <= set(names):  # TorchRL cannot scale a clipped reward
        assume(names.index("scale rewards") < names.index("clip rewards"))
    torch.manual_seed(0)
    training = trained(make_env(), 20)
    policy = wrapped(nn.Linear(training.observation_spec["observation"].shape[-1], 1))
    results = {}
    for path in ("fast", "general"):
        with Evaluator(
            partial(make_env, path), policy, train_env=training, num_trajectories=4, num_envs=3
        ) as evaluator:
            results[path] = evaluator.evaluate()
        assert results[path].provenance["path"] == path
    for transform in training.transform:
        if isinstance(transform, rl.VecNormV2 | rl.VecNorm):
            transform.freeze()
    with torch.no_grad():
        rollouts = [training.rollout(9, policy, auto_reset=False, tensordict=training.reset(seed=s)) for s in range(4)]
    expected = [r["next", "episode_reward"][-1] if "sum" in names else r["next", "reward"].sum() for r in rollouts]
    for result in results.values():
        assert result.returns == pytest.approx([value.item() for value in expected], rel=1e-4, abs=1e-4)
        assert result.lengths.tolist() == [len(rollout) for rollout in rollouts]


def normal_actor(cls, tail, **kwargs):
    network = nn.Sequential(MLP(3, 2 if isinstance(tail, NormalParamExtractor) else 1, num_cells=[8, 8]), tail)
    module = TensorDictModule(network, OBSERVATION, ["loc", "scale"])
    return ProbabilisticActor(
        module, ["loc", "scale"], distribution_class=cls, distribution_kwargs=kwargs, return_log_prob=True
    )


def discrete_actor(cls):
    return ProbabilisticActor(
        TensorDictModule(nn.Linear(4, 2), OBSERVATION, ["logits"]), ["logits"], distribution_class=cls
    )


class PaddedEncoder(nn.Module):
    """Averages over a padded token too, which torch's fused kernel sets to zero."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(1, 8), nn.Linear(8, 1)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2).eval()

    def forward(self, observation):
        tokens = self.embed(observation.reshape(-1, 3, 1))
        padding = torch.tensor([False, False, True]).expand(len(tokens), 3)
        return self.head(self.encoder(tokens, src_key_padding_mask=padding).mean(1)).reshape(*observation.shape[:-1], 1)


class Narrow(NormalParamExtractor):
    def forward(self, parameters):
        return tuple(each.bfloat16() for each in super().forward(parameters))


ONE_HOT, INDEX = partial(rl.GymEnv, "CartPole-v1"), partial(rl.GymEnv, "CartPole-v1", categorical_action_encoding=True)
ACTIVATIONS = [nn.ReLU, nn.LeakyReLU, nn.ELU, nn.Sigmoid, nn.SiLU, nn.Identity, partial(nn.LayerNorm, 8)]
POLICIES = {
    "TanhNormal": (pendulum, gaussian_actor, "fast"),
    "uneven bounds": (
        pendulum,
        lambda: normal_actor(TanhNormal, NormalParamExtractor(), low=torch.tensor([-1.0]), high=torch.tensor([2.0])),
        "fast",
    ),
    "IndependentNormal": (pendulum, lambda: normal_actor(IndependentNormal, AddStateIndependentNormalScale(1)), "fast"),
    "Normal": (pendulum, lambda: normal_actor(torch.distributions.Normal, NormalParamExtractor()), "fast"),
    "tanh_loc": (pendulum, lambda: normal_actor(TanhNormal, NormalParamExtractor(), tanh_loc=True), "fast env"),
    "activations": (
        pendulum,
        lambda: wrapped(
            nn.Sequential(
                nn.Linear(3, 8),
                *(layer for make in ACTIVATIONS for layer in (make(), nn.Linear(8, 8))),
                nn.Linear(8, 1),
            )
        ),
        "fast",
    ),
    "GELU": (pendulum, lambda: wrapped(MLP(3, 1, num_cells=[8], activation_class=nn.GELU)), "fast env"),
    "padded tokens": (pendulum, lambda: wrapped(PaddedEncoder()), "fast env"),
    "scripted": (pendulum, lambda: wrapped(torch.jit.script(nn.Sequential(nn.Linear(3, 1), nn.Tanh()))), "fast env"),
    "wide": (pendulum, lambda: wrapped(MLP(3, 1, num_cells=[600, 600])), "fast"),
    "OneHotCategorical": (ONE_HOT, lambda: discrete_actor(OneHotCategorical), "fast"),
    "Categorical": (INDEX, lambda: discrete_actor(torch.distributions.Categorical), "fast"),
    "one-hot Q": (ONE_HOT, lambda: QValueActor(nn.Linear(4, 2), spec=ONE_HOT().action_spec), "fast"),
    "index Q": (INDEX, lambda: QValueActor(nn.Linear(4, 2), spec=INDEX().action_spec), "fast"),
    "one-hot observations": (
        partial(rl.GymEnv, "FrozenLake-v1"),
        lambda: wrapped(lambda x: nn.functional.one_hot(1 + x.argmax(-1) % 2, 4)),
        "fast env",
    ),
}


needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")


@pytest.mark.parametrize("kind", [pytest.param(k, marks=needs_torchscript) if k == "scripted" else k for k in POLICIES])
def test_policies_agree_on_both_paths(evaluator_for, kind):
    make_env, make_policy, path = POLICIES[kind]
    policy, options = make_policy(), {"num_trajectories": 3, "max_steps": 25}
    fast = evaluator_for(make_env, policy, **options)
    general = evaluator_for(lambda: rl.TransformedEnv(make_env(), Opaque(), auto_unwrap=False), policy, **options)
    for weights in (policy, make_policy()):  # new weights must reach the shortcuts
        expected = torchrl_loop(make_env(), weights, range(3), 25)
        results = fast.evaluate(weights), general.evaluate(weights)
        assert [result.provenance["path"] for result in results] == [path, "general"]
        assert (results[0].provenance["path_reason"] is None) == (path == "fast")
        assert all(result.returns == pytest.approx(expected, rel=1e-4) for result in results)
        assert results[0].lengths.tolist() == results[1].lengths.tolist()


@pytest.mark.parametrize(
    "kind", ["TanhNormal", "uneven bounds", "IndependentNormal", "Normal", "OneHotCategorical", "Categorical"]
)
def test_sampling_draws_the_same_actions_on_both_paths(evaluator_for, kind):
    make_env, make_policy, _ = POLICIES[kind]
    policy, options = make_policy(), {"num_trajectories": 7, "max_steps": 25, "exploration_type": "random"}
    fast = evaluator_for(make_env, policy, **options)
    general = evaluator_for(lambda: rl.TransformedEnv(make_env(), Opaque(), auto_unwrap=False), policy, **options)
    expected = general.evaluate().returns
    for result in (fast.evaluate(), fast.evaluate()):  # the first also checks the shortcuts
        assert result.returns == pytest.approx(expected, rel=1e-4)
        assert "Probabilistic" not in (result.provenance["path_reason"] or "")


def test_sampling_in_bfloat16_draws_what_torchrl_draws(evaluate):
    policy, options = normal_actor(IndependentNormal, Narrow()), {"exploration_type": "random"}
    whole = evaluate(lambda: on_path("general"), policy, **options)  # this runs TorchRL's own sampler
    assert evaluate(Countdown, policy, **options).returns.tolist() == whole.returns.tolist()


@needs_torchscript
def test_a_scripted_module_comes_with_a_warning_about_its_attributes(evaluate):
    (warning,) = evaluate(Countdown, wrapped(torch.jit.script(nn.Linear(3, 1))), num_trajectories=1).warnings
    assert "TorchScript" in warning and "buffers" in warning


@needs_torchscript
def test_a_bare_scripted_module_is_told_to_name_its_keys(evaluate):
    with pytest.raises(EvaluationError, match=r"TorchScript.*TensorDictModule"):
        evaluate(Countdown, torch.jit.script(nn.Linear(3, 1)))


def test_a_shortcut_that_disagrees_with_torchrl_is_dropped(evaluate, monkeypatch):
    monkeypatch.setitem(networks._LAYERS, nn.Tanh, lambda _: lambda x: -x)
    policy = gaussian_actor()
    result = evaluate(pendulum, policy, num_trajectories=2, max_steps=10)
    assert result.returns == pytest.approx(torchrl_loop(pendulum(), policy, range(2), 10), rel=1e-5)
    assert result.provenance["path"] == "fast env"


def test_an_env_that_reuses_its_buffers_and_writes_to_its_action(evaluate):
    class Reusing(Countdown):
        def observe(self):
            self.buffer = getattr(self, "buffer", super().observe())
            self.buffer[:] = super().observe()
            return self.buffer

        def step(self, action):
            outcome = super().step(action)
            action[:] = 0
            return outcome

    def metrics_fn(batch):
        return {"steps": batch["observation"][0, :, 0].sum(), "actions": batch["action"].sum()}

    policy = wrapped(lambda x: torch.ones(len(x), 1))
    result = evaluate(Reusing, policy, num_trajectories=1, seed=2, metrics_fn=metrics_fn)
    assert (result.mean, result["eval/steps"], result["eval/actions"]) == (4, 0 + 1 + 2 + 3, 4)


def test_a_vector_env_that_takes_one_seed_is_seeded_as_a_whole(evaluate):
    def make_env():
        return gym.make_vec("CartPole-v1", 3, vectorization_mode="vector_entry_point")

    env, ends = make_env(), []
    env.reset(seed=5)
    for _ in range(30):
        ends.append(env.step(torch.zeros(3, dtype=torch.long).numpy())[2])
    expected = [1 + [step[row] for step in ends].index(True) for row in range(3)]
    result = evaluate(make_env, wrapped(lambda x: torch.zeros(len(x), dtype=torch.long)), num_trajectories=3, seed=5)
    assert result.lengths.tolist() == expected and result.settings["seeding"] == "whole batches of 3"
