"""The episodes of a Stable-Baselines3 VecEnv, from what its callback sees at each step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rleval_nb.adapters import sb3
from rleval_nb.envs.reward_routes import NORMALIZED, OWN, UNKNOWN, read_route
from rleval_nb.snapshot.training import Training
from rleval_nb.training.base import EpisodeReader


class VecStep(NamedTuple):
    model: Any
    start: bool | None  # for the first step of a ``learn``, whether all episodes begin with it
    rewards: np.ndarray
    dones: np.ndarray
    infos: Sequence[Any]


class VecSteps(EpisodeReader):
    """A Monitor's figures, unless there is none or it is outside VecNormalize. Then it sums the rewards itself."""

    def __init__(self, training: Training | None, warn: Callable[[str], None]) -> None:
        super().__init__(training, warn)
        self._sums: np.ndarray | None = None
        self._is_recorded: bool | None = None
        self._summed_to, self._starts = -math.inf, None  # the model's step and its flags, at the last sum

    @staticmethod
    def accepts(batch: object) -> bool:
        return isinstance(batch, VecStep)

    def _begin(self, step: VecStep) -> None:
        normalizer = step.model.get_vec_normalize_env()
        route = read_route(step.model.get_env())
        recorded, summed = route and route.recorded, read_route(normalizer.venv) if normalizer else route
        self.rewards = summed.final if summed else UNKNOWN
        self._is_recorded = bool(recorded) and not (recorded == NORMALIZED and self.rewards == OWN)
        self.rewards = recorded if recorded and self._is_recorded else self.rewards
        model, rows = step.model, len(step.dones)
        follows = model.num_timesteps == self._summed_to + rows
        if follows and model._last_episode_starts is self._starts:
            return  # no reset has made new flags, and a learn() that was stopped leaves them one step old
        # An off-policy model makes new flags only when it resets its env, as after set_env.
        if step.start or (follows and not sb3.is_on_policy(model)):
            self._sums = np.zeros(rows)
        elif not follows:
            self._sums = np.full(rows, np.nan)

    def returns(self, selected: VecStep) -> Sequence[float]:
        if selected.start is not None or self._is_recorded is None:
            self._begin(selected)
        if self._is_recorded:
            return [float(info["episode"]["r"]) for info in selected.infos if "episode" in info]
        assert self._sums is not None
        normalizer, dones = selected.model.get_vec_normalize_env(), np.asarray(selected.dones, bool)
        self._sums += normalizer.get_original_reward() if normalizer else selected.rewards
        self._summed_to, self._starts = selected.model.num_timesteps, selected.model._last_episode_starts
        ended, self._sums[dones] = self._sums[dones], 0
        return ended[~np.isnan(ended)].tolist()
