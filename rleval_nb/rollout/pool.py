"""The evaluation envs of one worker."""

from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

import gymnasium as gym
from torchrl.envs import DoubleToFloat, EnvBase, GymWrapper, TransformedEnv

from rleval_nb.adapters import envs, vmas
from rleval_nb.errors import EvaluationError
from rleval_nb.findings import Finding
from rleval_nb.rollout.isolation import Draws, Stream


class _Spaces(gym.Env[Any, Any]):
    """The spaces of one row of a vector env. TorchRL refuses to wrap Gymnasium's default kind."""

    def __init__(self, env: gym.vector.VectorEnv) -> None:
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space


class EnvPool:
    """Builds envs as rows need them, and closes the ones that it built."""

    def __init__(self, source: Any, draws: Draws, is_training_env: Callable[[Any], bool]) -> None:
        self._source = source
        self._draws = draws
        self._is_training_env = is_training_env
        self._envs: list[Any] = []
        self._wrapped: dict[int, EnvBase] = {}
        self._gym_envs: dict[int, Any] = {}
        self._specs: EnvBase | None = None
        self._guards_seeds = True
        self.is_borrowed = isinstance(source, envs.ENV_TYPES)
        self.findings: list[Finding] = []

    def _build(self) -> Any:
        if isinstance(self._source, str | gym.envs.registration.EnvSpec):
            return gym.make(self._source, disable_env_checker=True)
        restore_vmas = vmas.save_shared_state()
        with self._draws.using(Stream(0)), self._draws.guarding_seeds() if self._guards_seeds else nullcontext():
            env = self._source()
        self._guards_seeds = self._draws.undid_seeding  # watching is slow, so stop if nothing showed
        if not isinstance(env, envs.ENV_TYPES):
            raise EvaluationError(
                f"The env factory returned a {type(env).__name__}. Return a TorchRL or a Gymnasium env."
            )
        if vmas.simulator_of(envs.unwrap(env).base) and not self._draws.owns_process:
            restore_vmas()
            self.findings.append(
                Finding(
                    "vmas-generators",
                    "Building a VMAS env swaps the global random generators for a moment, which disturbs any "
                    "training that runs just then. Use backend='process', or evaluate once before training.",
                )
            )
        return env

    def _add(self) -> bool:
        env = self._source if self.is_borrowed else self._build()
        if self._is_training_env(env):
            raise EvaluationError(
                "The evaluation env is the training env, or shares a transform with it, so evaluating would change "
                "training. Pass a function that builds a new env with new transforms."
            )
        if self._envs and envs.unwrap(env).core is envs.unwrap(self._envs[0]).core:
            self.is_borrowed = True  # the factory hands out one and the same env
            return False
        if self._envs and not envs.identities(env).isdisjoint(envs.identities(self._envs[0])):
            self.close()
            raise EvaluationError(
                "The env factory puts one and the same transform into each env, so episodes would mix. "
                "Create the transforms inside the factory."
            )
        if not self.is_borrowed:
            envs.unshare_buffers(env)
        self._envs.append(env)
        return True

    @property
    def first(self) -> Any:
        return self.take(1)[0]

    @property
    def rows_per_env(self) -> int | None:
        """The size of the env's own batch, or None if it is a single env."""
        if isinstance(self.first, gym.vector.VectorEnv):
            return self.first.num_envs
        return self.first.batch_size.numel() if isinstance(self.first, EnvBase) and self.first.ndim else None

    @property
    def specs(self) -> EnvBase:
        """A TorchRL env with the first env's specs."""
        if self._specs is None:
            first = self.first
            self._specs = self.as_torchrl(_Spaces(first) if isinstance(first, gym.vector.VectorEnv) else first)
        return self._specs

    def can_grow(self) -> bool:
        return not self.is_borrowed and (len(self._envs) > 1 or self._add())

    def take(self, count: int, check: Callable[[], None] = lambda: None) -> list[Any]:
        while len(self._envs) < count and self._add():
            check()
        return self._envs[:count]

    def as_torchrl(self, env: Any) -> EnvBase:
        """The env itself, or a TorchRL view of a Gymnasium env, with float32 observations."""
        if isinstance(env, EnvBase):
            return env
        if id(env) not in self._wrapped:
            wrapped = GymWrapper(env, categorical_action_encoding=True)
            vars(wrapped)["close"] = lambda **_: None  # or collecting it would close an env that is not its own
            self._wrapped[id(env)] = TransformedEnv(wrapped, DoubleToFloat(), auto_unwrap=False)
        return self._wrapped[id(env)]

    def gym_env(self, env: Any) -> Any:
        """The outermost Gymnasium wrapper of one of the envs."""
        if id(env) not in self._gym_envs:
            self._gym_envs[id(env)] = envs.unwrap(env).gym_env
        return self._gym_envs[id(env)]

    def release(self) -> None:
        """Hands a borrowed env back as it came, apart from its frozen normalisers."""
        if self.is_borrowed:
            for env in self._envs:
                envs.restore(env)

    def close(self) -> None:
        built, self._envs = self._envs, []
        self._wrapped.clear()
        self._gym_envs.clear()
        self._specs = None
        for env in () if self.is_borrowed else built:
            with suppress(Exception):  # one broken env must not keep the others open
                envs.close(env)
