"""Why a Stable-Baselines3 model may have trained on normalised observations that the evaluator knows nothing of."""

from typing import Any

import gymnasium as gym
import numpy as np

from rleval_nb.adapters import sb3
from rleval_nb.adapters.copies import parts_of
from rleval_nb.adapters.spaces import Leaves


def of_model(
    policy: Any, knows_training: bool, other_cure: str = ", or load the model with that as its env"
) -> str | None:
    """``policy`` is a model or its policy."""
    leaves = Leaves(policy.observation_space, "observation")
    if not any(isinstance(leaf.space, gym.spaces.Box) and leaf.space.dtype != np.uint8 for leaf in leaves):
        return None
    if (model := sb3.model_of(policy)) and sb3.has_lost_its_normalizer(model):
        reason = "The model was trained under a VecNormalize, which it does not have now"
    elif knows_training:
        return None
    else:
        reason = "The model has no env, so any VecNormalize that it trained under is unknown"
    cure = f"Pass train_env=VecNormalize.load(path, venv){other_cure}. If it trained on raw observations, mute this."
    return f"{reason}, and it was given raw observations. {cure}"


def models_among(parts: list[Any]) -> list[Any]:
    """Or else the outermost policy, whose actor is a policy too."""
    models = [each for each in parts if isinstance(each, sb3.BaseAlgorithm)]
    return models or [each for each in parts if isinstance(each, sb3.BasePolicy)][:1]


def of_state(state: object, knows_training: bool) -> str | None:
    """For the state of ``act``, which gets no model's wrappers by default."""
    parts = parts_of(state)
    if any(type(each).__name__ == "RunningMeanStd" for each in parts):  # to normalise by hand
        return None
    for policy in models_among(parts):
        model = sb3.model_of(policy)
        if getattr(model and model.get_vec_normalize_env(), "norm_obs", False):
            return (
                "The policy holds a model that trains under a VecNormalize, and act was given raw observations. Pass "
                "train_env=model.get_env(): act then gets them normalised, and the snapshot holds the statistics."
            )
        if doubt := of_model(policy, knows_training or (model and model.get_env()) is not None, other_cure=""):
            return doubt
    return None
