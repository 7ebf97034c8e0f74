"""A Stable-Baselines3 or sb3-contrib model, or its policy, which acts through ``predict``."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rleval_nb.adapters import restoring, sb3, states, weights
from rleval_nb.adapters.copies import copy_state
from rleval_nb.adapters.outside import outside_state
from rleval_nb.adapters.spaces import Leaves
from rleval_nb.adapters.torch_internals import uncompiled
from rleval_nb.adapters.weights import Weights
from rleval_nb.agents import copying, sb3_doubts
from rleval_nb.agents.base import Context
from rleval_nb.agents.forms import GymForm
from rleval_nb.agents.memory import reseed
from rleval_nb.agents.shortcuts import sb3_policies
from rleval_nb.agents.torch_base import TorchAgent
from rleval_nb.envs.base import EPISODE_START, MASKS, Spaces
from rleval_nb.envs.batch import Batch, Infos
from rleval_nb.errors import EvaluationError, listed, message_of
from rleval_nb.records import Finding

_MODEL = "<model>.parts"  # among the policy's attributes: what else the model's predict reads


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
        copied = weights.copy_weights(_network(policy))
        if not isinstance(policy, sb3.BaseAlgorithm):
            return copied
        return replace(copied, attributes=copied.attributes | {_MODEL: states.as_plain(states.model_parts(policy))})

    @staticmethod
    def check_fit(given: Weights, policy: Any) -> None:
        weights.check_fit(given, _network(policy))
        if _MODEL in given.attributes and isinstance(policy, sb3.BaseAlgorithm):
            restoring.load_plain(given.attributes[_MODEL], copy_state(states.model_parts(policy)))

    @staticmethod
    def load(given: Weights, policy: Any) -> None:
        weights.load_weights(given, _network(policy))
        if _MODEL in given.attributes and isinstance(policy, sb3.BaseAlgorithm):
            vars(policy).update(restoring.load_plain(given.attributes[_MODEL], states.model_parts(policy)))

    @staticmethod
    def normalizer_doubt(policy: Any, knows_training: bool) -> str | None:
        return sb3_doubts.of_model(policy, knows_training)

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
        # DQN's own predict explores in all rows or in none, so a stock model's policy is called in its place.
        self._model = policy if _has_own_predict(policy) else None
        self._predictor = network if self._model is None else policy
        self._form, self._space = GymForm(spaces), spaces.actions.space
        takes_masks = MASKS in inspect.signature(self._predictor.predict).parameters
        is_recurrent = hasattr(network, "lstm_actor") or not sb3.is_stock(type(self._predictor).predict)
        self.extras = [MASKS] * takes_masks + [EPISODE_START] * is_recurrent
        if takes_masks and not context.has_mask_method:
            raise EvaluationError(
                f"The {type(network).__name__} needs action masks, and the evaluation env has no action_masks(). "
                "Wrap it as in training, for example in sb3_contrib's ActionMasker. To play without masks, use act=."
            )

    def _other_actions(self) -> Iterator[Finding]:
        if self._space != self.policy.action_space:
            text = f"The model acts in {self.policy.action_space}, and the evaluation env takes {self._space}. "
            yield Finding("different-layer", f"{text}Give it training's wrappers, such as RescaleAction.")

    @contextmanager
    def playing(self, given: Weights | None, exploration_type: str) -> Iterator[list[Finding]]:
        parts: Any = given.attributes.get(_MODEL) if given else None
        self._is_deterministic, self._parts = exploration_type != "random", parts
        self._epsilon = parts["attributes"].get("exploration_rate", 0.0) if parts and self._model is None else 0.0
        exploring = nullcontext() if self._model is None else sb3.exploring_apart()
        try:
            with super().playing(given, exploration_type) as findings, exploring:
                yield [*findings, *self._other_actions(), *self._uncaptured()]
        finally:
            self._parts = None

    def _uncaptured(self) -> Iterator[Finding]:
        if self._model is not None and self._parts and (names := self._parts["unstored"]):
            text = (
                f"The model's predict reads {listed(names)}, which no snapshot holds, so it stays as it was when the "
            )
            yield Finding("uncaptured-attribute", f"{text}evaluator was created. If training changes it, use act=.")

    def inherited(self) -> list[str]:
        return [name for name in super().inherited() if name != _MODEL]

    def start(self, batch: Batch) -> None:
        super().start(batch)
        self._memory, self._is_first = None, True
        if self._model is not None:  # whose predict may change it
            self._predictor, parts = copy.copy(self._model), copy_state(states.model_parts(self._model), self.device)
            vars(self._predictor).update(restoring.load_plain(self._parts, parts) if self._parts else parts)
            reseed(self._predictor.action_space)
        self._lean = sb3_policies.lean(self.policy, self._is_deterministic) if self._model is None else self._predictor
        self.took_shortcuts = self._lean is not self._predictor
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
        observations, predictor = self._form.arrays(batch), self._lean if self.may_take_shortcuts else self._predictor
        actions, self._memory = predictor.predict(observations, deterministic=self._is_deterministic, **more)
        self._is_first = False
        batch.put("action", self._exploring(actions) if self._epsilon and not self._is_deterministic else actions)
