"""Every draw from torch goes to a private generator, and arithmetic does not pay for that."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from rleval_nb.adapters import draws as redirection
from rleval_nb.adapters.isolation import Draws, Stream
from tests.helpers import Countdown, gaussian_actor, wrapped

SCRIPTED = torch.jit.CompilationUnit("def noisy(x):\n    return x + torch.rand_like(x)\n")


class Noisy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {})) + torch.rand(3)


class Doubled(torch.autograd.Function):
    forward, setup_context = staticmethod(lambda x: 2 * x), staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: 2 * gradient)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(3),
        lambda: torch.randn_like(torch.ones(3)),
        lambda: torch.randint(100, (3,)),
        lambda: torch.randint(5, 100, (3,)),
        lambda: torch.randint_like(torch.ones(3), 100),
        lambda: torch.randperm(9),
        lambda: torch.normal(0.0, 1.0, (3,)),
        lambda: torch.ones(9).multinomial(3),
        lambda: torch.bernoulli(torch.full((30,), 0.5)),
        lambda: torch.poisson(torch.full((9,), 9.0)),
        lambda: torch.rand(3, generator=torch.default_generator),
        lambda: torch.distributions.Beta(torch.ones(3), 2).sample(),
        lambda: torch.distributions.Gamma(torch.ones(3), 2).sample(),
        lambda: nn.functional.dropout(torch.ones(30)),
        lambda: nn.functional.gumbel_softmax(torch.ones(3)),
        lambda: torch.native_dropout(torch.ones(30), 0.5, True)[0],
        lambda: nn.Linear(3, 3).weight,
        lambda: torch.ones(3).uniform_(),
        lambda: torch.dropout(torch.ones(30), 0.5, True),
        lambda: nn.functional.rrelu(-torch.ones(9), training=True),
        lambda: nn.functional.fractional_max_pool2d(torch.arange(900.0).view(1, 30, 30), 2, 11),
        lambda: nn.functional.scaled_dot_product_attention(*[torch.ones(1, 9, 2)] * 3, dropout_p=0.5),
        lambda: torch.ones(3).apply_(lambda _: torch.rand(()).item()),
        lambda: SCRIPTED.noisy(torch.ones(3)),
        lambda: torch.ones(3).as_subclass(Noisy).tanh(),
        lambda: nn.LSTM(2, 9, 2, dropout=0.5)(torch.ones(3, 2))[0],
        lambda: torch.vmap(torch.rand_like, randomness="different")(torch.ones(2, 3)),
        lambda: torch.func.grad(lambda x: (Doubled.apply(x) * torch.rand(3)).sum())(torch.ones(3)),
        lambda: nn.functional.alpha_dropout(torch.ones(30), training=True),
    ],
)
@pytest.mark.parametrize("context", [nullcontext, torch.inference_mode])
def test_every_way_to_draw_is_private_and_seeded(draw, context):
    draws, before, values = Draws(owns_process=False), torch.get_rng_state(), []
    with draws.isolated("random", False):
        for seed in (1, 1, 2):
            with draws.using(Stream(seed)), context():
                values.append(draw().tolist())
    assert values[0] == values[1] != values[2]
    assert torch.equal(before, torch.get_rng_state())


class DrawsLate(nn.Module):
    """Plain arithmetic, until the third step of a Countdown."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 1)

    def forward(self, observation):
        action = nn.functional.relu(self.layer(observation)).tanh() * 0
        return action + torch.rand(1) if observation.tolist()[0][0] == 2 else action


@pytest.mark.parametrize("wrap", [wrapped, lambda module: module])
def test_only_the_draws_of_an_own_module_are_redirected(evaluator_for, monkeypatch, wrap):
    evaluator = evaluator_for(Countdown, wrap(DrawsLate()), num_trajectories=1, seed=1)
    evaluator.evaluate()
    seen, private, before = [], redirection._private, torch.get_rng_state()
    monkeypatch.setattr(redirection, "_private", lambda *arguments: seen.append(1) or private(*arguments))
    expected = torch.rand(1, generator=Stream.for_policy(1).generator(torch.device("cpu"))).item()
    assert evaluator.evaluate().mean == expected
    assert seen == [1] and torch.equal(before, torch.get_rng_state())


def test_a_samplers_own_generator_is_never_swapped_into_the_global_one(evaluate, monkeypatch):
    actor, swaps = gaussian_actor(generator=torch.Generator().manual_seed(3)), []
    monkeypatch.setattr(torch, "set_rng_state", swaps.append)
    result = evaluate(Countdown, actor, num_trajectories=2, exploration_type="random", metrics_fn=lambda _: {})
    assert result.lengths.tolist() == [2, 3] and not swaps
    assert actor[-1]._generator is not None


def test_another_thread_draws_from_the_global_generator_meanwhile():
    torch.manual_seed(4)
    with Draws(owns_process=False).isolated("random", False), ThreadPoolExecutor(1) as pool:
        torch.rand(3)
        drawn = pool.submit(torch.rand, 3).result()
    assert torch.equal(drawn, torch.rand(3, generator=torch.Generator().manual_seed(4)))


def test_nothing_is_compiled_on_an_evaluations_thread():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with Draws(owns_process=False).isolated("random", False):
        assert torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1)) == 2 and not graphs
    assert torch.compile(lambda x: x - 1, backend=backend)(torch.ones(1)) == 0 and len(graphs) == 1
