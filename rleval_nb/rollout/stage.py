"""What both paths know about one evaluation: the policy, the env's entries, and how to read them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, unravel_key
from torchrl.data import Categorical, OneHot

from rleval_nb.errors import Cancelled, EvaluationError, message_of
from rleval_nb.records import Key, key_label, key_parts
from rleval_nb.rollout.actor import Actor, Memory
from rleval_nb.rollout.batch import ActionFormat
from rleval_nb.rollout.isolation import Draws, Stream
from rleval_nb.rollout.rewards import RewardPlan

# Entries that transforms add for bookkeeping, and that a plain module is not meant to get.
_BOOKKEEPING = {"step_count", "episode_reward", "is_init"}


@dataclass(frozen=True)
class Entries:
    """The keys and shapes of an env, for one row."""

    observations: list[Key]
    floats: list[Key]
    rewards: list[Key]
    dones: list[Key]
    actions: list[ActionFormat]
    device: torch.device

    @classmethod
    def of(cls, env: Any) -> "Entries":
        observations = {unravel_key(k): spec for k, spec in env.observation_spec.items(True, True)}
        actions = []
        for key in env.action_keys:
            spec = env.full_action_spec[key]
            choices = int(spec.n) if type(spec) in (OneHot, Categorical) else None
            actions.append(ActionFormat(key, tuple(spec.shape[env.ndim :]), choices, type(spec) is OneHot))
        floats = [key for key, spec in observations.items() if getattr(spec.dtype, "is_floating_point", False)]
        device = env.device or torch.device("cpu")
        return cls(list(observations), floats, list(env.reward_keys), list(env.done_keys), actions, device)


def _plain_inputs(actor: Actor, observations: Sequence[Key]) -> list[Key]:
    """The entries that a plain module's arguments stand for."""
    parameters = inspect.signature(actor.policy.forward).parameters.values()
    names = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    if names and all(name in observations for name in names):
        return list(names)
    candidates = [key for key in observations if key_parts(key)[-1] not in _BOOKKEEPING]
    if len(names) <= 1 and len(candidates) == 1:
        return candidates
    raise EvaluationError(
        f"The policy is a plain module, and the env gives {[key_label(key) for key in candidates]}. Say which "
        "it takes: TensorDictModule(policy, in_keys=[...], out_keys=['action'])."
    )


@dataclass
class Stage:
    actor: Actor
    memory: Memory
    entries: Entries
    rewards: RewardPlan
    draws: Draws
    done_keys: dict[str, list[Key]]
    custom_done_keys: Sequence[Key]
    success_key: Key | None
    keeps_steps: bool
    is_cancelled: Callable[[], bool]
    ends_with_placeholder: bool = False  # the last observation of an episode is NaN on purpose
    saw_success: bool = False
    plain_inputs: list[Key] = field(init=False)

    def __post_init__(self) -> None:
        offered = [key for key in self.entries.observations if key != self.success_key]
        self.plain_inputs = [] if self.actor.takes_tensordict else _plain_inputs(self.actor, offered)
        self.dtype = self.actor.dtype
        self.actions, self.env_device = self.entries.actions, self.entries.device
        # A sum of rewards is checked as a reward.
        self.observation_keys = [key for key in self.entries.floats if key_parts(key)[-1] not in _BOOKKEEPING]

    def check_cancelled(self) -> None:
        if self.is_cancelled():
            raise Cancelled

    def call_plain(self, get: Callable[[Key], Any]) -> dict[Key, Any]:
        """Calls a module that maps observations to actions."""
        inputs = [get(key) for key in self.plain_inputs]
        if self.dtype is not None:
            inputs = [x.to(self.dtype) if x.is_floating_point() and x.dtype != self.dtype else x for x in inputs]
        with self.actor.sparing():
            output = self.actor.policy(*inputs)
        if isinstance(output, Mapping | TensorDictBase):
            return dict(output.items())
        outputs = output if isinstance(output, tuple) else (output,)
        if len(outputs) != len(self.actions):
            raise EvaluationError(
                f"The policy returned {len(outputs)} values, and the env takes {len(self.actions)}. "
                "Name them: TensorDictModule(policy, in_keys=[...], out_keys=[...])."
            )
        return {action.key: value for action, value in zip(self.actions, outputs, strict=True)}

    def act(self, policy: Callable[[Any], None], inputs: Any, stream: Stream, rows: int) -> None:
        """Runs a path's form of the policy, and explains its errors."""
        self.draws.stream = stream
        try:
            policy(inputs)
        except EvaluationError:
            raise
        except Exception as error:
            given = "a tensordict" if self.actor.takes_tensordict else "a tensor"
            alone = " If it cannot treat them independently, pass num_envs=1." if rows > 1 else ""
            raise EvaluationError(
                f"The policy raised {message_of(error)}\nIt was given {given} with a batch of {rows} episodes.{alone}"
            ) from error

    def success_in(self, infos: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """Reads the flag from Gymnasium's info dicts, which may have it on some steps only."""
        assert self.success_key is not None
        name = key_parts(self.success_key)[-1]
        self.saw_success = self.saw_success or any(name in info for info in infos)
        return np.array([bool(info.get(name, False)) for info in infos])
