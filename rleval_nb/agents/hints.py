"""The ``act=`` line to write, for a policy whose way of acting cannot be told."""

import inspect
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

# By the names that single-file implementations and tutorials use, with what takes the action from the result.
_METHODS = {
    "get_action_and_value": "[0]",
    **dict.fromkeys(("get_action", "act", "select_action", "choose_action", "predict", "sample_action"), ""),
}


def _other_arguments(policy: object, method: str | None) -> str:
    """Those that the method needs after the observation, such as an epsilon."""
    parameters = [*inspect.signature(getattr(policy, method)).parameters.values()][1:] if method else []
    return "".join(f", {p.name}=..." for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD)


def act_line(policy: object, returns_several: bool = False) -> str:
    if isinstance(policy, np.ndarray | torch.Tensor | Mapping):
        return "act=lambda table, observation: table[observation].argmax()"
    if isinstance(policy, tuple | list):
        return "act=lambda nets, observation: nets[1](nets[0](observation)), batched=True"
    name = next((name for name in _METHODS if callable(getattr(type(policy), name, None))), None)
    first = "[0]" if returns_several else _METHODS.get(name or "", "")
    call = f"agent.{name}" if name else "agent" if returns_several else "agent.your_method"
    line = f"act=lambda agent, observation: {call}(observation{_other_arguments(policy, name)}){first}"
    return line + ", batched=True" * isinstance(policy, nn.Module)


def how_to_act(policy: object, returns_several: bool = False) -> str:
    return f"Say how it acts, as in: Evaluator(env, policy, {act_line(policy, returns_several)})"


PLAIN_FUNCTION = "For a function from one observation to an action, write: Evaluator(env, act=function)"
