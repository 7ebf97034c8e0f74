"""The evaluator: the public calls, and the wiring of the parts behind them."""

from __future__ import annotations

import os
import platform
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import composite_lp_aggregate
from torch import nn
from torchrl.envs import ExplorationType

from rleval_nb import options
from rleval_nb.adapters.normalizers import kind_of
from rleval_nb.controls import CONFIRMATION_EPISODES, Controls
from rleval_nb.records import Key, Opening, key_label
from rleval_nb.replay import Replay
from rleval_nb.result import Result
from rleval_nb.rollout.job import Blueprint
from rleval_nb.run.journal import Journal
from rleval_nb.run.run import Run
from rleval_nb.scheduling.backlog import BUSY_POLICIES
from rleval_nb.scheduling.scheduler import Scheduler, rest_all
from rleval_nb.service.desk import Desk
from rleval_nb.service.pipeline import Pipeline
from rleval_nb.service.scoring import Scorer, episode_table
from rleval_nb.service.tasks import Plan
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.policy_copy import copy_apart
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.view.activity import Activity
from rleval_nb.view.display import Presenter
from rleval_nb.view.summary import as_text

if TYPE_CHECKING:
    from rleval_nb.view.dashboard import Dashboard

WeightsLike: TypeAlias = nn.Module | TensorDictBase | Mapping[str, Any] | Snapshot

_LIBRARIES = ("rleval-nb", "torch", "torchrl", "tensordict", "gymnasium", "numpy", "mujoco")


def _versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {"python": platform.python_version(), **{name: d.version for name, d in found.items() if d}}


class Evaluator:
    """Scores copies of a policy in the background while it trains. Display it for a live dashboard.

    docs/interface.md describes every argument. The main ones:

    Args:
        env: A function that builds a TorchRL or Gymnasium env (best), a Gymnasium id, or an env.
        policy: The live policy, which is only ever read. Or pass ``policy_factory(env)``.
        train_env: The training env or collector, whose normalisers each snapshot captures.
        every: With ``tick``, evaluate each time the step crosses a multiple of this.
        num_trajectories: Episodes per evaluation. Episode ``i`` starts from ``seed + i``.
        backend: "thread", "process" or "ray".
        busy_policy: What a request does while one runs: "latest", "skip", "queue" or "error".
        run_dir: A folder that stores the run. Giving it again continues the run.
    """

    def __init__(
        self,
        env: Any,
        policy: Callable[..., Any] | None = None,
        *,
        policy_factory: Callable[[Any], Any] | None = None,
        train_env: Any = None,
        every: int | None = None,
        num_trajectories: int = 20,
        max_steps: int | None = None,
        seed: int = 0,
        num_envs: int | None = None,
        backend: str = "thread",
        num_workers: int = 1,
        busy_policy: str = "latest",
        run_dir: str | os.PathLike[str] | None = None,
        name: str | None = None,
        logger: Any = None,
        success_key: Key | None = None,
        keep_best: int = 3,
        feature_names: Mapping[Any, Sequence[str]] | Sequence[str] | None = None,
        kernel_hook: bool = True,
        exploration_type: ExplorationType | str = ExplorationType.DETERMINISTIC,
        device: torch.device | str | None = None,
        reward_keys: Key | list[Key] = ("next", "reward"),
        done_keys: Key | list[Key] = ("next", "done"),
        metrics_fn: Callable[[TensorDictBase], Mapping[str, Any]] | None = None,
        on_result: Callable[[TensorDictBase], None] | None = None,
        log_prefix: str = "eval",
        dump_video: bool = True,
        weight_sync_schemes: Mapping[str, Any] | None = None,
        init_fn: Callable[[], None] | None = None,
        num_gpus: float = 0,
        ray_kwargs: Mapping[str, Any] | None = None,
        frames_per_batch: int | None = None,
        collector_cls: type | str | None = None,
        collector_kwargs: Mapping[str, Any] | None = None,
        episode_sampling: str | None = None,
    ) -> None:
        if (policy is None) == (policy_factory is None):
            raise ValueError("Pass either policy or policy_factory, and not both.")
        options.check_callables(
            policy=policy, policy_factory=policy_factory, metrics_fn=metrics_fn, on_result=on_result, init_fn=init_fn
        )
        if logger is not None and not hasattr(logger, "log_scalar"):
            raise TypeError("logger must be a TorchRL logger, such as CSVLogger. For anything else, use on_result.")
        options.warn_about_collector(collector_cls, collector_kwargs, episode_sampling)
        options.one_of("busy_policy", busy_policy, BUSY_POLICIES)
        options.one_of("backend", backend, options.BACKENDS)
        workers = options.Backend(
            "process" if weight_sync_schemes and backend == "thread" else backend,
            options.whole_number("num_workers", num_workers, 1),
            weight_sync_schemes,
            init_fn,
            {"num_gpus": num_gpus, **(ray_kwargs or {})},
        )
        episodes = options.whole_number("num_trajectories", num_trajectories, 1)
        plan = Plan(
            episodes,
            options.whole_number("seed", seed, 0),
            options.optional_number("max_steps", max_steps, 1),
            options.exploration_name(exploration_type),
            options.optional_number("num_envs", num_envs, 1) or options.default_width(episodes),
            width_was_given=num_envs is not None,
        )
        blueprint = Blueprint(
            options.checked_env(env, workers.name),
            None if policy is None else copy_apart(policy),
            policy_factory,
            options.device_name(device),
            options.next_keys("reward_keys", reward_keys, "reward"),
            options.next_keys("done_keys", done_keys, "done"),
            None if success_key is None else options.next_key("success_key", success_key),
            dump_video,
            bool(composite_lp_aggregate()),
        )
        settings = {
            "reward_keys": blueprint.reward_keys and [key_label(key) for key in blueprint.reward_keys],
            "done_keys": blueprint.done_keys and [key_label(key) for key in blueprint.done_keys],
            "success_key": blueprint.success_key and key_label(blueprint.success_key),
        }
        names = options.check_feature_names(feature_names)
        provenance = {"backend": workers.name}
        scorer = Scorer(settings, provenance, metrics_fn, names, str(log_prefix), blueprint.aggregates_log_probs)
        self._every = options.optional_number("every", every, 1)
        self._ticked = 0
        keep_best = options.whole_number("keep_best", keep_best, 0)
        sources = Sources(policy, train_env)
        make_worker = workers.worker_factory(blueprint, sources.is_training_env)

        # All arguments are good, so an earlier evaluator can now be asked to make way.
        rest_all()
        folder = None if run_dir is None else Path(run_dir)

        def opening(earlier_name: str | None) -> Opening:
            label = name if name is not None else earlier_name or (folder.resolve().name if folder else "run")
            return Opening(str(label), {**plan.settings, **settings}, _versions(), time.time())

        journal = Journal.for_writing(folder, keep_best, opening)
        activity = Activity()
        pipeline = Pipeline(journal, sources, scorer, make_worker, activity, logger, on_result)
        scheduler = Scheduler(busy_policy, pipeline.open_session, workers.idle_seconds, activity.changed)
        self._desk = Desk(sources, plan, pipeline, scheduler)
        self._controls = Controls(self._desk, workers.name, kernel_hook)
        self._presenter = Presenter(journal, activity, weakref.ref(self._controls))
        self._run = Run(journal)
        shutdown, own_scheduler = weakref.WeakMethod(self.shutdown), weakref.ref(scheduler)

        def make_way() -> None:
            if method := shutdown() or getattr(own_scheduler(), "shutdown", None):
                method(5)

        journal.on_handover = make_way
        weakref.finalize(self, scheduler.rest)
        if workers.name != "thread":
            scheduler.start()
        pipeline.check_store()
        self._desk.warn()

    @property
    def run(self) -> Run:
        """Every result and failure so far."""
        return self._run

    @property
    def pending(self) -> bool:
        """Whether anything is running or waiting."""
        return self._desk.scheduler.pending

    def _given(self, weights: Any, step: Any, weights_dict: Any) -> tuple[Given, int | None]:
        given = Given.from_arguments(weights, weights_dict)
        if (step := options.optional_number("step", step, 0)) is not None:
            self._desk.step = step
        return given, step

    def _meanwhile(self) -> None:
        self._controls.serve_clicks()

    def evaluate(
        self,
        weights: WeightsLike | None = None,
        step: int | None = None,
        *,
        weights_dict: Mapping[str, Any] | None = None,
    ) -> Result:
        """Evaluates and waits. Raises EvaluationError if there is no number."""
        task = self._desk.capture(*self._given(weights, step, weights_dict))
        result = Result(self._desk.call(task, self._meanwhile))
        self._desk.warn()
        return result

    def trigger_eval(
        self,
        weights: WeightsLike | None = None,
        step: int | None = None,
        *,
        weights_dict: Mapping[str, Any] | None = None,
    ) -> bool:
        """Copies the weights and evaluates them in the background. Returns whether that was accepted."""
        self._desk.warn()
        admission = self._desk.request("trigger", *self._given(weights, step, weights_dict))
        self._controls.note_request()
        self._controls.serve_clicks()
        if admission == "busy":
            raise RuntimeError("Evaluation already pending. Check `pending` first, or choose another busy_policy.")
        if admission == "full":
            self._desk.warn()
        return admission == "accept"

    def tick(self, step: int) -> None:
        """The one line in a training loop: notes the step, applies ``every``, and serves a waiting click."""
        if type(step) is not int or step < 0:
            step = options.whole_number("step", step, 0)
        desk, every, controls = self._desk, self._every, self._controls
        previous, self._ticked, desk.step = self._ticked, step, step
        if desk.pipeline.alerts:
            desk.warn()
        if every is not None and step // every > (previous // every if step >= previous else 0):
            desk.for_clicks = Given()
            controls.note_request()
            if not controls.serve_clicks():  # a click at this instant is the same evaluation
                desk.request("tick", Given(), step)
        elif controls.is_attached or controls.clicks:
            controls.serve_clicks()

    def _next_unread(self) -> Result | None:
        try:
            return Result(self._desk.pipeline.unread.popleft())
        except IndexError:
            return None

    def poll(self, timeout: float | None = 0) -> Result | None:
        """The oldest unread result of a ``trigger_eval``, or None if none comes within ``timeout`` seconds."""
        desk = self._desk
        desk.scheduler.wait_until(lambda: bool(desk.pipeline.unread) or not self.pending, timeout, self._meanwhile)
        desk.warn()
        return self._next_unread()

    def wait(self, timeout: float | None = None) -> Result | None:
        """Blocks until nothing is running or waiting, or the time is up. Then acts as ``poll``."""
        self._wait(timeout)
        self._desk.warn()
        return self._next_unread()

    def _wait(self, timeout: float | None) -> None:
        self._meanwhile()
        self._desk.scheduler.wait_until(lambda: not self.pending, timeout, self._meanwhile)
        self._presenter.refresh_fallback()

    def cancel(self) -> None:
        """Drops whatever is running or waiting."""
        self._controls.cancel()

    def shutdown(self, timeout: float | None = 5) -> None:
        """Cancels, releases the workers, and turns the dashboard into a summary. A later request still works."""
        self._controls.cancel()
        stopped = self._desk.scheduler.shutdown(timeout)
        self._presenter.close()
        self._desk.journal.release()
        if not stopped:
            warnings.warn(
                "The evaluation thread is still busy in the env or a callback, and was left to finish. "
                "A thread cannot be killed; backend='process' can.",
                RuntimeWarning,
                stacklevel=2,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                self._wait(None)
                self._desk.warn()
        finally:
            self.shutdown()

    def snapshot(self) -> Snapshot:
        """Captures the weights and statistics as they are now, without evaluating them."""
        return self._desk.sources.capture(Given(), self._desk.step)

    def confirm(self, result: Result | None = None, num_trajectories: int = CONFIRMATION_EPISODES) -> Result:
        """Scores a kept snapshot, the best by default, on seeds that the run has not used."""
        chosen = None if result is None else self._run._find(result)
        task = self._desk.confirmation(chosen, options.whole_number("num_trajectories", num_trajectories, 1))
        return Result(self._desk.call(task, self._meanwhile))

    def replay(self, result: Result, episode: int) -> Replay:
        """Plays one episode of a result again from its snapshot and seed, with frames."""
        task = self._desk.replay(self._run._find(result), options.whole_number("episode", episode, 0))
        replay = Replay(self._desk.call(task, self._meanwhile))
        for text in replay.warnings:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return replay

    def evaluate_episodes(
        self,
        weights: WeightsLike | None = None,
        step: int | None = None,
        *,
        weights_dict: Mapping[str, Any] | None = None,
        seed: int | None = None,
    ) -> TensorDictBase:
        """As in TorchRL: a row for each episode. Nothing is recorded, logged or called back."""
        if self.pending:
            raise RuntimeError("evaluate_episodes() cannot run while an evaluation is pending. Call wait() first.")
        task = self._desk.capture(*self._given(weights, step, weights_dict))
        plan = task.plan if seed is None else replace(task.plan, seed=options.whole_number("seed", seed, 0))
        outcome = self._desk.call(replace(task, plan=plan, is_recorded=False), self._meanwhile)
        for text in dict.fromkeys(finding.text for finding in outcome.findings if not finding.quiet):
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        return episode_table(outcome)

    @staticmethod
    def extract_weights(policy: nn.Module) -> TensorDictBase:
        """A detached CPU copy of a module's parameters and buffers, with a normaliser's statistics."""
        weights = TensorDict.from_module(policy).data.clone().cpu()
        if kind_of(policy) and type(policy).get_extra_state is not nn.Module.get_extra_state:
            weights["__extra_state__"] = TensorDict(policy.get_extra_state() or {}).clone().cpu()
        return weights

    def _check_settled(self, action: str) -> None:
        if self.pending or self._desk.pipeline.unread:
            raise RuntimeError(f"{action} needs no pending evaluation and no unread result. Call wait() and poll().")

    def state_dict(self) -> dict[str, Any]:
        """The step counters, for a checkpoint. To keep the results, use ``run_dir``."""
        self._check_settled("Checkpointing the evaluator")
        return {"step_counter": self._desk.requests, "step": self._desk.step, "ticked": self._ticked}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._check_settled("Restoring the evaluator")
        self._desk.requests = options.whole_number("step_counter", state_dict.get("step_counter", 0), 0)
        self._desk.step = options.optional_number("step", state_dict.get("step"), 0)
        self._ticked = options.whole_number("ticked", state_dict.get("ticked", 0), 0)

    def dashboard(self) -> Dashboard:
        """The live widget, which is also what displaying the evaluator shows."""
        return self._presenter.dashboard()

    def _ipython_display_(self) -> None:
        self._presenter.display()

    def __repr__(self) -> str:
        return as_text(self._desk.journal.history, "evaluating" if self.pending else "idle")
