"""Every kind of policy, and every way to give weights."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from tensordict import TensorDict
from tensordict.nn import CompositeDistribution, TensorDictModule, TensorDictSequential, set_composite_lp_aggregate
from torch import nn
from torchrl.envs import GymEnv, InitTracker, SerialEnv, TransformedEnv
from torchrl.modules import (
    MLP,
    AdditiveGaussianModule,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    RandomPolicy,
)
from torchrl.objectives import ClipPPOLoss, DQNLoss

from rleval_nb import EvaluationError, Evaluator
from tests.helpers import (
    Countdown,
    forcing,
    gaussian_actor,
    lengths,
    linear,
    on_path,
    pendulum,
    torchrl_loop,
    wrapped,
)

PATHS = pytest.mark.parametrize("path", ["fast", "fast env", "general"])


def env_on(path, name="Pendulum-v1", *transforms):
    env = TransformedEnv(GymEnv(name))
    for transform in (*transforms, *forcing(path)):
        env.append_transform(transform)
    return env


def noisy_layers():
    network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    network(torch.randn(32, 3) * 3)
    return network


def composite_actor():
    with set_composite_lp_aggregate(True):
        return ProbabilisticActor(
            TensorDictSequential(
                TensorDictModule(nn.Linear(3, 1), ["observation"], [("params", "action", "loc")]),
                TensorDictModule(lambda x: x[..., :1].abs() + 1, ["observation"], [("params", "action", "scale")]),
            ),
            ["params"],
            distribution_class=CompositeDistribution,
            distribution_kwargs={"distribution_map": {"action": torch.distributions.Normal}},
            return_log_prob=True,
        )


def explorer(cls):
    return TensorDictSequential(wrapped(nn.Linear(3, 1)), cls(spec=GymEnv("Pendulum-v1").action_spec))


CONTINUOUS = {
    "ProbabilisticActor": gaussian_actor,
    "Gaussian noise": partial(explorer, AdditiveGaussianModule),
    "Ornstein-Uhlenbeck noise": partial(explorer, OrnsteinUhlenbeckProcessModule),
    "old weight_norm": lambda: wrapped(nn.utils.weight_norm(nn.Linear(3, 1))),
    "new weight_norm": lambda: wrapped(nn.utils.parametrizations.weight_norm(nn.Linear(3, 1))),
    "a pure lambda": lambda: TensorDictSequential(
        wrapped(nn.Linear(3, 1)), TensorDictModule(lambda action: -action, ["action"], ["action"])
    ),
    "select_out_keys": lambda: gaussian_actor().select_out_keys("action"),
}


@PATHS
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", CONTINUOUS)
def test_a_policy_scores_as_in_torchrl(evaluate, path, kind):
    policy = CONTINUOUS[kind]()
    result = evaluate(partial(env_on, path), policy, num_trajectories=2, max_steps=12)
    assert result.returns == pytest.approx(torchrl_loop(pendulum(InitTracker()), policy, [0, 1], 12), rel=1e-5)


@PATHS
def test_a_composite_actor_keeps_the_log_prob_mode_that_it_was_built_under(evaluate, path):
    policy = composite_actor()
    result = evaluate(partial(env_on, path), policy, num_trajectories=2, max_steps=5)
    with set_composite_lp_aggregate(True):
        assert result.returns == pytest.approx(torchrl_loop(pendulum(), policy, [0, 1], 5), rel=1e-5)


@PATHS
def test_a_q_value_actor_inside_a_loss_is_greedy(evaluator_for, path):
    spec = GymEnv("CartPole-v1").action_spec
    actor = QValueActor(MLP(4, 2, num_cells=[8]), spec=spec)
    loss = DQNLoss(actor, action_space=spec)
    evaluator = evaluator_for(
        partial(env_on, path, "CartPole-v1"),
        TensorDictSequential(loss.value_network, EGreedyModule(spec)),
        num_trajectories=3,
    )
    for _ in range(2):
        assert evaluator.evaluate().returns.tolist() == torchrl_loop(GymEnv("CartPole-v1"), actor, range(3), 500)
        with torch.no_grad():
            for parameter in loss.parameters():
                parameter.normal_()


def test_the_functional_parameters_of_a_loss_are_weights(evaluator_for):
    actor = gaussian_actor()
    loss = ClipPPOLoss(actor, TensorDictModule(nn.Linear(3, 1), ["observation"], ["state_value"]))
    evaluator = evaluator_for("Pendulum-v1", gaussian_actor(), num_trajectories=2, max_steps=5)
    expected = torchrl_loop(pendulum(), actor, [0, 1], 5)
    for weights in (loss.actor_network, loss.actor_network_params):
        assert evaluator.evaluate(weights).returns == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TypeError, match=r"loss\.actor_network"):
        Evaluator("Pendulum-v1", loss)


@PATHS
def test_dropout_and_batch_norm_run_in_eval_mode_on_the_copy_only(evaluate, path):
    network = noisy_layers()
    before = copy.deepcopy(network).eval()
    result = evaluate(partial(env_on, path), network, num_trajectories=2, max_steps=8)
    reference = wrapped(lambda x: before(x[None])[0])
    assert result.returns == pytest.approx(torchrl_loop(pendulum(), reference, [0, 1], 8), rel=1e-5)
    assert network.training and torch.equal(network[1].running_mean, before[1].running_mean)


def test_a_lazy_policy_works_once_it_has_weights(evaluator_for):
    policy = wrapped(MLP(out_features=1, num_cells=[4]))
    evaluator = evaluator_for("Pendulum-v1", policy, num_trajectories=2, max_steps=5)
    with pytest.raises(EvaluationError, match="still lazy. Call the policy once"):
        evaluator.evaluate()
    expected = torchrl_loop(pendulum(), policy, [0, 1], 5)
    result = evaluator.evaluate()
    assert result.returns == pytest.approx(expected, rel=1e-5) and result.provenance["path"] == "fast"


@pytest.mark.parametrize("how", ["torch.compile", "module.compile", "inner"])
def test_a_compiled_policy_is_copied_uncompiled_and_stays_compiled(evaluator_for, how):
    runs = []

    def backend(graph, _inputs):
        return lambda *args: runs.append(1) or graph(*args)

    class Network(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2

    torch._dynamo.reset()
    network = Network(3, 1)
    policy = network if how == "module.compile" else torch.compile(network, backend=backend)
    if how == "module.compile":
        network.compile(backend=backend)
    policy = nn.Sequential(policy) if how == "inner" else policy
    policy(torch.zeros(2, 3))
    evaluator = evaluator_for(Countdown, policy, num_trajectories=2)
    network.load_state_dict(linear().state_dict())
    for weights in (None, policy.state_dict()):
        assert evaluator.evaluate(weights).returns.tolist() == [4, 6]
    policy(torch.zeros(2, 3))
    assert len(runs) == 2


def recurrent(cls, layers=2, size=4):
    core = cls(input_size=3, hidden_size=size, num_layers=layers, in_key="observation", out_key="features")
    head = nn.Linear(size, 1)
    nn.init.normal_(head.weight, std=3)
    return core, TensorDictSequential(core, wrapped(head, "features"))


@PATHS
@pytest.mark.parametrize("cls", [LSTMModule, GRUModule])
@pytest.mark.parametrize(("num_envs", "primed"), [(1, False), (2, False), (4, False), (2, True)])
def test_a_recurrent_policy_starts_fresh_and_remembers(evaluate, path, cls, num_envs, primed):
    # 2 and 4 are also dimensions of the state.
    core, policy = recurrent(cls)

    def memory():
        return InitTracker(), core.make_tensordict_primer()

    expected = torchrl_loop(on_path("fast", *memory()), policy, range(5), 10)
    result = evaluate(
        lambda: on_path(path, *(memory() if primed else ())), policy, num_trajectories=5, num_envs=num_envs
    )
    assert result.returns == pytest.approx(expected, abs=1e-5)
    assert result.provenance["path"] == path


@PATHS
@pytest.mark.parametrize("where", ["nowhere", "inside", "outside"])
def test_a_recurrent_policy_in_a_batched_env(evaluate, path, where):
    core, policy = recurrent(LSTMModule)

    def memory(place):
        return [InitTracker(), core.make_tensordict_primer()] if place == where else []

    def make_env():
        env = TransformedEnv(SerialEnv(2, lambda: on_path(path, *memory("inside"))))
        for transform in memory("outside"):
            env.append_transform(transform)
        return env

    expected = torchrl_loop(on_path("fast", InitTracker(), core.make_tensordict_primer()), policy, range(5), 10)
    assert evaluate(make_env, policy, num_trajectories=5).returns == pytest.approx(expected, abs=1e-5)


class Branching(nn.Module):
    def forward(self, observation):
        return torch.full((len(observation), 1), 10.0 if observation[:, 0].max() >= 2 else 1.0)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, observation):
        self.calls += 1
        return torch.full((len(observation), 1), float(self.calls))


@pytest.mark.parametrize("wrap", [wrapped, lambda module: module])
def test_branches_and_python_state_are_never_frozen(evaluator_for, wrap):
    assert evaluator_for(Countdown, wrap(Branching()), num_trajectories=3).evaluate().returns.tolist() == [2, 12, 22]
    evaluator = evaluator_for(Countdown, wrap(Counting()), num_trajectories=3, num_envs=2)
    for _ in range(2):
        assert evaluator.evaluate().returns.tolist() == [1 + 2, 1 + 2 + 3, 1 + 2 + 3 + 4]


@PATHS
def test_a_policy_for_one_episode_at_a_time_is_told_what_to_do(evaluate, path):
    class OneAtATime(nn.Module):
        def forward(self, observation):
            return torch.full((1, 1), 2.0 if observation[:, 0] > 0 else 1.0)

    with pytest.raises(EvaluationError, match=r"ambiguous\n.*a tensor with a batch of 2.*num_envs=1"):
        evaluate(partial(on_path, path), OneAtATime(), num_trajectories=2)
    assert evaluate(partial(on_path, path), OneAtATime(), num_trajectories=2, num_envs=1).returns.tolist() == [3, 5]


def test_plain_attributes_are_part_of_the_snapshot(evaluator_for):
    policy = Counting()
    evaluator = evaluator_for(Countdown, policy, num_trajectories=1)
    policy.calls = 10
    assert evaluator.evaluate().returns.tolist() == [11 + 12]


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.moments, self.gain = torch.zeros(1), RunningMeanStd(), 1.0

    def forward(self, observation):
        return (self.shift + float(self.moments.mean)).expand(len(observation), 1) * self.gain


@pytest.mark.parametrize("given", ["policy", "policy_factory"])
def test_unregistered_arrays_come_with_a_module_and_other_numbers_warn(evaluator_for, given):
    options = {given: Shifted() if given == "policy" else lambda _: Shifted()}
    evaluator, trained = evaluator_for(Countdown, num_trajectories=1, **options), Shifted()
    trained.shift, trained.moments.mean = torch.ones(1), np.array(2.0)
    result = evaluator.evaluate(trained)
    assert (result.mean, result.warnings) == (6, [])
    trained.gain = 5.0
    assert "other values for 'gain'" in evaluator.evaluate(trained).warnings[0]


def test_state_that_no_snapshot_holds_is_pointed_out(evaluate):
    class Table:
        def __init__(self):
            self.action = torch.ones(1, 1)

        def __call__(self, tensordict):
            return tensordict.set("action", self.action)

    actor = wrapped(linear())
    for options in ({"policy": Table()}, {"policy_factory": lambda _: lambda tensordict: actor(tensordict)}):
        assert "no snapshot holds" in evaluate(Countdown, num_trajectories=1, **options).warnings[0]


@PATHS
def test_a_random_baseline(evaluate, path):
    result = evaluate(
        partial(env_on, path),
        RandomPolicy(pendulum().action_spec),
        num_trajectories=3,
        max_steps=200,
        metrics_fn=lambda batch: {"spread": batch["action"].std(0).mean()},
    )
    assert result["eval/spread"] == pytest.approx(4 / 12**0.5, rel=0.15)


class Gain(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.load_state_dict(linear().state_dict(), strict=False)
        self.settings = {"gain": 1.0}

    def get_extra_state(self):
        return self.settings

    def set_extra_state(self, state):
        self.settings = state

    def forward(self, observation):
        return super().forward(observation) * self.settings["gain"]


def test_extra_state_travels_with_the_weights_or_comes_from_the_policy_with_a_warning(evaluator_for):
    policy, other = wrapped(Gain()), wrapped(Gain())
    evaluator = evaluator_for(Countdown, policy, num_trajectories=1)
    policy.module.settings["gain"], other.module.settings["gain"] = 3.0, 5.0
    snapshot = evaluator.snapshot()
    policy.module.settings["gain"] = 4.0
    for weights, expected in ((snapshot, 6), (None, 8), (other, 10), (other.state_dict(), 10)):
        result = evaluator.evaluate(weights)
        assert (result.mean, result.warnings) == (expected, [])
    result = evaluator.evaluate(TensorDict.from_module(other))
    assert result.mean == 8 and "extra state of 'module'" in result.warnings[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("bias"), "missing 'bias'"),
        (lambda state: state.update(spare=torch.ones(1)), "unexpected 'spare'"),
        (lambda state: state.update(weight=torch.ones(1, 1)), r"'weight' has shape \(1, 1\) where \(1, 3\)"),
        (lambda state: state["weight"].fill_(torch.nan), "'weight' holds NaN"),
    ],
)
def test_bad_weights_are_named_and_the_next_request_works(evaluator_for, change, message):
    evaluator, state = evaluator_for(Countdown, linear(), num_trajectories=2), linear(bias=7).state_dict()
    change(state)
    with pytest.raises(EvaluationError, match=message):
        evaluator.evaluate(state)
    assert evaluator.evaluate().returns.tolist() == lengths(2)


def hooked():
    network, seen = linear(), []
    network.register_forward_hook(lambda _module, _inputs, output: seen.append(output))
    return network


def through_a_lambda():
    network = linear()
    return wrapped(lambda x: network(x))


def self_referring():
    network = nn.Sequential(linear())
    network.forward = lambda x: network[0](x)
    return network


def closure_over_an_actor():
    actor = wrapped(linear())
    return lambda tensordict: actor(tensordict)


@pytest.mark.parametrize(
    "make", [hooked, through_a_lambda, self_referring, closure_over_an_actor, lambda: wrapped(linear().forward)]
)
def test_a_policy_that_cannot_be_copied_apart_is_refused(make):
    with pytest.raises(EvaluationError, match="cannot be copied apart.*policy_factory"):
        Evaluator(Countdown, make())


def test_a_pure_hook_is_kept(evaluate):
    network = linear()
    network.register_forward_hook(lambda _module, _inputs, output: output * 2)
    assert evaluate(Countdown, network, num_trajectories=2).returns.tolist() == [4, 6]


def test_policy_factory_uses_the_weights_given_last(evaluator_for):
    def factory(env):
        return linear([0] * env.observation_spec["observation"].shape[-1], 2)

    evaluator, live = evaluator_for(Countdown, policy_factory=factory, num_trajectories=1), linear(bias=3)
    first = evaluator.evaluate()
    assert first.mean == 4 and "policy_factory's own" in first.warnings[0]
    assert evaluator.evaluate(live).mean == 6
    live.bias.data.fill_(5)
    assert evaluator.evaluate().mean == 10


@pytest.mark.parametrize("whole", [True, False])
def test_a_factory_that_hands_out_the_live_policy_cannot_overwrite_it(evaluator_for, whole):
    live = linear()

    def factory(_env):
        new = linear()
        new.bias = live.bias
        return live if whole else new

    evaluator = evaluator_for(Countdown, policy_factory=factory, num_trajectories=1)
    assert evaluator.evaluate(linear(bias=9)).mean == 18
    assert live.bias.item() == 1 and live.training


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@PATHS
@pytest.mark.parametrize("make", [gaussian_actor, lambda: recurrent(LSTMModule)[1]])
def test_cuda_agrees_with_the_cpu(evaluate, path, make):
    policy, options = make(), {"num_trajectories": 2, "max_steps": 10}
    expected = evaluate(partial(env_on, path), policy, **options).returns
    state = torch.cuda.get_rng_state()
    result = evaluate(partial(env_on, path), policy.cuda(), **options)
    evaluate(partial(env_on, path), policy, exploration_type="random", **options)
    assert result.returns == pytest.approx(expected, rel=1e-3) and result.provenance["device"].startswith("cuda")
    assert torch.equal(state, torch.cuda.get_rng_state())
