"""The arithmetic of a stock Stable-Baselines3 policy's ``predict``, to the bit, without what surrounds it."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from rleval_nb.adapters import sb3
from rleval_nb.adapters.torch_internals import is_plain

_ACTOR_CRITICS = ("ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy")


def _mean_action(policy: Any) -> Callable[..., torch.Tensor] | None:
    """Building a normal distribution takes longer than a small network does."""
    from stable_baselines3.common.policies import BaseModel

    actor, features = getattr(policy, "actor", policy), BaseModel.extract_features
    kind = type(getattr(actor, "action_dist", None)).__name__ if sb3.is_stock(type(actor)) else None
    if type(policy).__name__ in _ACTOR_CRITICS and kind == "DiagGaussianDistribution":
        network, extractor = policy.mlp_extractor.forward_actor, policy.pi_features_extractor
        return lambda observation, **_: policy.action_net(network(features(policy, observation, extractor)))
    if kind == "SquashedDiagGaussianDistribution" and hasattr(actor, "latent_pi"):
        return lambda observation, **_: actor.mu(
            actor.latent_pi(features(actor, observation, actor.features_extractor))
        ).tanh()
    return None


def lean(policy: Any, is_deterministic: bool) -> Any:
    """A twin that shares its modules, or the policy itself if its class is the user's."""
    if not sb3.is_stock(type(policy)) or {"predict", "_predict"} & vars(policy).keys():
        return policy
    policy.set_training_mode(False)
    vars(twin := copy.copy(policy))["set_training_mode"] = lambda _: None  # which would visit every module at each step
    actor = getattr(policy, "actor", policy)
    if is_deterministic and is_plain(actor) and (mean_action := _mean_action(policy)) is not None:
        vars(twin)["_predict"] = mean_action
    return twin
