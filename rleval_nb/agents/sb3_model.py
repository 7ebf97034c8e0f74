"""A Stable-Baselines3 or sb3-contrib model, or its policy, which acts through ``predict``."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rleval_nb.adapters import draws, sb3, weights
from rleval_nb.adapters.copies import copy_state
from rleval_nb.adapters.outside import outside_state
from rleval_nb.adapters.references import is_library
from rleval_nb.adapters.spaces import Leaves
from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.adapters.weights import Weights
from rleval_nb.agents import copying
from rleval_nb.agents.base import Context
from rleval_nb.agents.forms import GymForm
from rleval_nb.agents.torch_base import TorchAgent
from rleval_nb.envs.base import EPISODE_START, MASKS, Spaces
from rleval_nb.envs.batch import Batch, Infos
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import Finding

_MODEL = "<model>."  # begins the names of the model's own attributes, among those of its policy
_EPSILON, _LOST = f"{_MODEL}exploration_rate", f"{_MODEL}has_lost_its_normalizer"


def _network(policy: Any) -> Any:
    return uncompiled(policy.policy if isinstance(policy, sb3.BaseAlgorithm) else policy)


def _has_own_predict(policy: Any) -> bool:
    return isinstance(policy, sb3.BaseAlgorithm) and not sb3.is_stock(type(policy).predict)


def _shapes(space: gym.Space[Any]) -> dict[object, object]:
    """``predict`` transposes an image by itself."""
    leaves = Leaves(space, "observation")
    return {leaf.path: sorted(shape) if len(shape := leaf.space.shape or ()) == 3 else shape for leaf in leaves}


def _check_spaces(network: Any, spaces: Spaces) -> None:
    observations, actions = spaces.observations.space, spaces.actions.space
    if _shapes(observations) != _shapes(network.observation_space):
        raise EvaluationError(
            f"The model takes the observations {network.observation_space}, and the evaluation env gives "
            f"{observations}. Give it training's wrappers. For a loaded model, pass train_env=, or load it with env=."
        )
    if type(actions) is not type(network.action_space) or actions.shape != network.action_space.shape:
        cure = "Give it training's wrappers."
        raise EvaluationError(
            f"The model acts in {network.action_space}, and the evaluation env takes {actions}. {cure}"
        )


class SB3Agent(TorchAgent):
    takes_gymnasium = True
    final_info = ("is_success",)  # which EvalCallback reports
    input_form = "the env's observations"

    @staticmethod
    def accepts(policy: object) -> bool:
        return isinstance(policy, (sb3.BaseAlgorithm, sb3.BasePolicy))

    @staticmethod
    def has_state(policy: object) -> bool:
        return True

    @staticmethod
    def training_env(policy: object) -> object:
        return model.get_env() if (model := sb3.model_of(policy)) else None

    @staticmethod
    def capture(policy: Any) -> Weights:
        own = dict(vars(policy)) if isinstance(policy, sb3.BaseAlgorithm) else {}
        names = own if _has_own_predict(policy) else own.keys() & {_EPSILON.removeprefix(_MODEL)}
        attributes = {_MODEL + name: own[name] for name in names if isinstance(own[name], int | float | np.number)}
        attributes[_LOST] = bool((model := sb3.model_of(policy)) and sb3.has_lost_its_normalizer(model))
        copied = weights.copy_weights(_network(policy))
        return replace(copied, attributes=copied.attributes | attributes)

    @staticmethod
    def check_fit(given: Weights, policy: Any) -> None:
        weights.check_fit(given, _network(policy))

    @staticmethod
    def load(given: Weights, policy: Any) -> None:
        weights.load_weights(given, _network(policy))
        if _EPSILON in given.attributes and isinstance(policy, sb3.BaseAlgorithm):
            policy.exploration_rate = given.attributes[_EPSILON]

    @staticmethod
    def copy(policy: Any) -> object:
        try:
            duplicate = copy_state(policy if _has_own_predict(policy) else _network(policy))
        except Exception as error:
            copying.refuse(f"copying it raised {message_of(error)}")
        copying.check_apart(_network(policy), _network(duplicate))
        return duplicate

    @classmethod
    def template(cls, policy: object) -> object:
        return cls.copy(policy)

    @staticmethod
    def outside(policy: Any, given: Weights | None) -> dict[str, int]:
        return outside_state(_network(policy), given)

    def __init__(self, policy: Any, context: Context) -> None:
        super().__init__(network := _network(policy), context)
        if (spaces := context.specs.spaces) is None:
            raise EvaluationError(
                "A Stable-Baselines3 model cannot play a TorchRL env. Pass a Gymnasium id, or a function that builds "
                "a Gymnasium env or a VecEnv."
            )
        _check_spaces(network, spaces)
        # DQN's own predict draws from NumPy's global generator, so a stock model's policy is called in its place.
        self._predictor = policy if _has_own_predict(policy) else network
        self._form, self._space = GymForm(spaces), spaces.actions.space
        self._is_stock = self._predictor is network and all(is_library(type(each)) for each in network.modules())
        takes_masks = MASKS in inspect.signature(self._predictor.predict).parameters
        is_recurrent = hasattr(network, "lstm_actor") or not sb3.is_stock(type(self._predictor).predict)
        self.extras = [MASKS] * takes_masks + [EPISODE_START] * is_recurrent
        if takes_masks and not context.has_mask_method:
            raise EvaluationError(
                f"The {type(network).__name__} needs action masks, and the evaluation env has no action_masks(). "
                "Wrap it as in training, for example in sb3_contrib's ActionMasker."
            )

    def _other_actions(self) -> Iterator[Finding]:
        if self._space != self.policy.action_space:
            text = f"The model acts in {self.policy.action_space}, and the evaluation env takes {self._space}. "
            yield Finding("different-layer", f"{text}Give it training's wrappers, such as RescaleAction.")

    @contextmanager
    def playing(self, given: Weights | None, exploration_type: str) -> Iterator[list[Finding]]:
        attributes: dict[str, Any] = {} if given is None else given.attributes
        self._is_deterministic, self._has_lost = exploration_type != "random", bool(attributes.get(_LOST))
        self._epsilon = 0.0 if self._predictor is not self.policy else attributes.get(_EPSILON, 0.0)
        if self._predictor is not self.policy:
            vars(self._predictor).update({k.removeprefix(_MODEL): v for k, v in attributes.items() if _MODEL in k})
        with super().playing(given, exploration_type) as findings:
            yield [*findings, *self._other_actions()]

    def inherited(self) -> list[str]:
        return [name for name in super().inherited() if not name.startswith(_MODEL)]

    def normalizer_doubt(self, knows_training: bool) -> str | None:
        leaves = Leaves(self.policy.observation_space, "observation")
        if not any(isinstance(leaf.space, gym.spaces.Box) and leaf.space.dtype != np.uint8 for leaf in leaves):
            return None
        if self._has_lost:
            return "The model was trained under a VecNormalize, which it does not have now"
        return None if knows_training else "The model has no env, so any VecNormalize that it trained under is unknown"

    def start(self, batch: Batch) -> None:
        super().start(batch)
        self._memory, self._is_first = None, True
        if not self._is_deterministic:  # gSDE's noise would be training's last, in every episode
            for each in (self.policy, getattr(self.policy, "actor", None)):
                if getattr(each, "use_sde", False) and hasattr(each, "reset_noise"):
                    each.reset_noise(batch.shape(())[0])  # type: ignore[union-attr]

    def _exploring(self, actions: np.ndarray) -> np.ndarray:
        explores = (torch.rand(len(actions)) < self._epsilon).numpy()
        return np.where(explores, torch.randint(self.policy.action_space.n, actions.shape).numpy(), actions)

    def act(self, batch: Batch, infos: Callable[[], Infos]) -> None:
        more = {name: batch.get(name) for name in self.extras}
        if EPISODE_START in more:
            more |= {EPISODE_START: more[EPISODE_START] | self._is_first, "state": self._memory}
        with draws.unredirected() if self._is_stock and self._is_deterministic else self._sparing():
            observations = self._form.arrays(batch)
            actions, self._memory = self._predictor.predict(observations, deterministic=self._is_deterministic, **more)
        self._is_first = False
        batch.put("action", self._exploring(actions) if self._epsilon and not self._is_deterministic else actions)
