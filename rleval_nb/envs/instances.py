"""The evaluation envs of one worker."""

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property
from typing import Any, NamedTuple

import gymnasium as gym
from torchrl.envs import EnvBase

from rleval_nb.adapters import compiling, sb3, stacks
from rleval_nb.adapters.isolation import Draws, Stream
from rleval_nb.adapters.logs import Logs
from rleval_nb.envs import claims, guards, recorders, torchrl_views, vec_envs, vec_wrappers, vmas
from rleval_nb.envs.home import workers_at_home
from rleval_nb.envs.loans import Loans, Watch
from rleval_nb.envs.vec_wrappers import Recipe
from rleval_nb.errors import Cancelled, EvaluationError, Rerouted
from rleval_nb.normalizers import freezing
from rleval_nb.records import Finding, Key

IS_TRAINING_ENV = (
    "The evaluation env is the training env, or shares a transform with it, so evaluating would change training. "
    "Pass a function that builds a new env with new transforms or wrappers."
)


class Sharing(NamedTuple):
    """What a worker in training's own process knows of training's envs."""

    is_training_env: Callable[[object], bool]
    loans: Loans


class Instances:
    """Builds envs as rows need them, and closes the ones that it built."""

    def __init__(self, source: Any, draws: Draws, *, is_env: Callable[[object], bool], sharing: Sharing | None) -> None:
        self._source, self.draws, self._is_env, self._sharing = source, draws, is_env, sharing
        self.logs = Logs()
        self.loan: Finding | None = None  # what became of an env that training may be using
        self.metered: Sequence[Key] | None = None  # the rewards to keep accounts of
        self.obstacle: str | None = None  # what playing has shown to need the real env, with its real transforms
        self.seconds = defaultdict[str, float](float)  # by the part that took them, in this evaluation
        self.may_join = True  # batches of one
        self.may_step_rows_together = True  # on one env, if that says that it keeps no state
        self.wants_gymnasium = False  # whether the agent takes observations as Gymnasium gives them
        self.vec_wrappers: Recipe = ()  # training's
        self.reset_options: Mapping[str, Any] | None = None
        self._lent: object = None  # the user's own env, which the first stands for
        self._is_copy = False  # of that one
        self._guarded: set[int] = set()
        self._watch: Watch | None = None
        self._envs: list[Any] = []
        self._wrapped: dict[int, EnvBase] = {}
        self._ready: set[int] = set()  # those that have this evaluation's statistics
        self._guards_seeds = True
        self.is_borrowed = is_env(source)
        self.frozen = freezing.Frozen({}, {}, {}, {})
        self.is_cancelled: Callable[[], bool] = lambda: False
        self.beats = 0  # how often it has asked
        self.built_vmas = False
        self._claim: threading.Semaphore | None = None

    def _is_users(self, env: object) -> bool:
        return self._sharing is not None and (self._sharing.is_training_env(env) or self._sharing.loans.knows(env))

    def _build(self) -> Any:
        if isinstance(self._source, str | gym.envs.registration.EnvSpec):
            return gym.make(self._source, disable_env_checker=True)
        vmas_state = list(vmas.shared_state())
        seeds = self.draws.guarding_seeds() if self._guards_seeds else nullcontext()
        with self.draws.using(Stream(0)), self.logs.guarding(), sb3.sparing_generators(), seeds:
            try:
                env = workers_at_home(self._source(), self._is_users)
                if self._envs and isinstance(env, EnvBase):
                    stacks.start_workers(stacks.unwrap(env))
            except gym.error.UnregisteredEnv as error:
                cure = "Import the package that registers it inside the env's factory, or in init_fn."
                raise EvaluationError(f"The worker does not know the env's id: {error} {cure}") from error
        self._guards_seeds = self.draws.undid_seeding  # watching is slow, so stop if nothing showed
        if not self._is_env(env):
            cure = "Return a TorchRL or a Gymnasium env, or a VecEnv. Put PettingZoo's in TorchRL's PettingZooWrapper."
            raise EvaluationError(f"The env factory returned a {type(env).__name__}. {cure}")
        if vmas.simulator_of(stacks.unwrap(env).base) and not self.draws.owns_process:
            vmas.shared_state()[: len(vmas_state)], self.built_vmas = vmas_state, True
        return env

    def _add(self) -> bool:
        is_optional = bool(self._envs) and stacks.batch_rows(self._envs[0]) is not None
        try:
            return self._add_one()
        except Exception:
            if not is_optional:
                raise
        self.may_join = False  # a factory of a batch need not bear a second call
        raise Rerouted(rebuilds=True)

    def _add_one(self) -> bool:
        env = self._source if self._is_env(self._source) else self._build()
        if self._sharing and self._sharing.is_training_env(env):
            raise EvaluationError(IS_TRAINING_ENV)
        core = vec_envs.core_of(env)
        if not self._envs and self._sharing and self._sharing.loans.knows(env):
            self._lent, self.is_borrowed = env, True
            core, self.loan = self._sharing.loans.lend(core)
            self._is_copy = core is not vec_envs.core_of(env)
        try:
            env = vec_envs.following(env, core, self.vec_wrappers)
        except EvaluationError:
            if not self.is_borrowed:
                stacks.close(env)
            raise
        if self._envs and stacks.unwrap(env).core is stacks.unwrap(self._envs[0]).core:
            self.is_borrowed = True  # the factory hands out one and the same env
            return False
        if self._envs and not stacks.identities(env).isdisjoint(stacks.identities(self._envs[0])):
            self.close()
            raise EvaluationError(
                "The env factory puts one and the same transform into each env, so episodes would mix. "
                "Create the transforms inside the factory."
            )
        if not self.is_borrowed:
            stacks.unshare_buffers(env)
        self._envs.append(env)
        return True

    def take(self, count: int, frozen: bool = True) -> list[Any]:
        """Up to ``count`` envs. Unless ``frozen`` is False, they have this evaluation's statistics."""
        while len(self._envs) < count and self._add():
            self.check_cancelled()
        self._claim = self._claim or claims.claim(stacks.unwrap(self._envs[0]).core)
        if self._sharing and self._plays_lent and self._watch is None:
            self._watch = self._sharing.loans.watch(self._lent)
            self._watch.check()
        for env in self._envs[:count] if frozen else ():
            if id(env) not in self._ready:
                freezing.install(env, "env", self.frozen)
                self._ready.add(id(env))
        for env in self._envs[:count] if self._ready else ():
            self._guard(env)
        return self._envs[:count]

    def _guard(self, env: object) -> None:
        """After the normalisers are frozen, so that its meters stand outside them."""
        if id(env) not in self._guarded:
            guards.install(env, self.metered)
            self._guarded.add(id(env))

    @property
    def _plays_lent(self) -> bool:
        return self._lent is not None and not self._is_copy

    @property
    def is_native(self) -> bool:
        """Whether it is a Gymnasium env or a VecEnv that is to be stepped without TorchRL."""
        is_raw = isinstance(self.first, stacks.ENV_TYPES) and not isinstance(self.first, EnvBase)
        return is_raw and (self.wants_gymnasium or not self._suits_torchrl)

    @cached_property
    def _suits_torchrl(self) -> bool:
        return torchrl_views.takes_env(self.first)

    @property
    def is_stale(self) -> bool:
        """Whether the first env copies the user's or its statistics, or should, and so has to be made afresh."""
        if self._lent is not None and vec_wrappers.keeps_statistics(self._lent, self.vec_wrappers):
            return True
        return bool(self._sharing and self._lent is not None and self._sharing.loans.sign_of_use(self._lent))

    @property
    def built(self) -> Sequence[Any]:
        return self._envs

    @property
    def has_joined(self) -> bool:
        """Whether several batches of one stand for the factory's one."""
        return len(self._envs) > 1 and stacks.batch_rows(self._envs[0]) is not None

    @property
    def first(self) -> Any:
        return self.take(1, frozen=False)[0]

    @cached_property
    def view(self) -> EnvBase:
        """The first env as a TorchRL env, for its specs. One that TorchRL cannot describe stays as it is."""
        first = self.first
        if not self.is_native and not isinstance(first, gym.vector.VectorEnv):
            return self.as_torchrl(first)
        if isinstance(first, gym.Env | gym.vector.VectorEnv) and not self.wants_gymnasium:
            with suppress(Exception) if self.is_native else nullcontext():
                # TorchRL refuses to wrap Gymnasium's default kind of vector env.
                return torchrl_views.view_of(torchrl_views.Sampler(*vec_envs.single_spaces(first)))
        return first

    def freeze(self, frozen: freezing.Frozen) -> set[str]:
        """Begins an evaluation. Returns the ids of the states that found their transform."""
        loaded = freezing.install(first := self.first, "env", frozen)
        self.frozen, self._ready = frozen, {id(first)}
        self.seconds.clear()
        self._guard(first)
        return loaded

    def check_cancelled(self) -> None:
        self.beats += 1
        if self.is_cancelled():
            raise Cancelled
        if self._sharing is not None:
            compiling.check()
        if self._watch is not None:
            self._watch.check()

    def can_grow(self) -> bool:
        # A recorder expects whole episodes, one after the other.
        dumps = any(
            recorders.has_dump(each.target) for stack in stacks.local_stacks(self.first) for each in stack.layers
        )
        return self.may_join and not self.is_borrowed and not dumps and (len(self._envs) > 1 or self._add())

    def as_torchrl(self, env: object) -> EnvBase:
        """The env itself, or a TorchRL view of a Gymnasium env, with float32 observations."""
        if not isinstance(env, gym.Env | gym.vector.VectorEnv):
            return env
        if id(env) not in self._wrapped:
            self._wrapped[id(env)] = torchrl_views.view_of(env)
        return self._wrapped[id(env)]

    def release(self) -> None:
        """Ends an evaluation. A borrowed env goes back as it came, apart from its frozen normalisers."""
        self.is_cancelled, self._ready = lambda: False, set()
        claim, watch, self._claim, self._watch = self._claim, self._watch, None, None
        if claim is not None:
            try:
                for env in self._envs if self.is_borrowed else ():
                    self._guarded.clear()
                    stacks.restore(env)
                    if self._sharing and self._plays_lent:
                        if env is not self._lent:  # VecEnv wrappers have been put on it, or taken off
                            stacks.restore(self._lent)
                        self._sharing.loans.returned(self._lent)
            finally:
                claim.release()
                if watch is not None:
                    watch.released.set()

    def close(self) -> None:
        built, self._envs = self._envs, []
        self._wrapped.clear()
        self._guarded.clear()
        for name in ("view", "_suits_torchrl"):
            vars(self).pop(name, None)
        with ExitStack() as closing:  # one broken env must not keep the others open
            for env in built if self._is_copy or not self.is_borrowed else ():
                closing.callback(stacks.close, env)
