"""The evaluator: the public calls, and the wiring of the parts behind them."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import composite_lp_aggregate
from torch import nn
from torchrl.envs import EnvBase, ExplorationType

from rleval_nb import options
from rleval_nb.buttons import Buttons
from rleval_nb.engine import endings, subscribers
from rleval_nb.engine.backlog import BUSY_POLICIES, Origin
from rleval_nb.engine.engine import Engine, Refused
from rleval_nb.engine.requests import CONFIRMATION_EPISODES, Confirm, Replay, Request, Score, T
from rleval_nb.engine.scoring import Scorer, episode_table
from rleval_nb.envs.instances import IS_TRAINING_ENV
from rleval_nb.envs.registry import is_env
from rleval_nb.errors import EvaluationError, require_extra
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Event, Finding, Key, Notice, Tags, Takeover
from rleval_nb.result import ReplayResult, Result
from rleval_nb.rollout.job import Outcome, Settings, WorkerConfig
from rleval_nb.run import opening
from rleval_nb.runs import Run
from rleval_nb.snapshot.capture import Given, Sources, WeightsLike
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.view.display import Presenter
from rleval_nb.view.progress_bar import progress_bar
from rleval_nb.view.summary import as_text
from rleval_nb.workers.backends import BACKENDS, Backend

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback

    from rleval_nb.view.dashboard import Dashboard

WeightsDict = Mapping[str, object]


def _make_way(
    evaluator: weakref.ref[Evaluator], engine: weakref.ref[Engine], warner: subscribers.Warner, event: Event
) -> None:
    if isinstance(event, Takeover):
        ending = ("a newer evaluator took over", endings.TAKEOVER_SECONDS)
        if (earlier := evaluator()) is not None:
            earlier._end(*ending, restores=False)
        elif (busy := engine()) is not None:
            endings.end(busy, *ending)
            busy.journal.release(restores=False)
        warner.warn(has_dashboard=False)


class Evaluator:
    """Scores copies of a policy in the background while it trains. Display it for a live dashboard.

    Args:
        env: A function that builds a TorchRL env, a Gymnasium env or a VecEnv (best), a Gymnasium id, or an env.
        policy: The live policy, which is only read: a TensorDictModule, an nn.Module, a callable on a tensordict, or
            a Stable-Baselines3 model. With ``act``, any state, such as a table or a tuple of networks, or None.
        act: Called as ``act(copy_of_policy, observation)``, or ``act(observation)`` without a policy, for one action.
            If it names them, it also gets ``info``, ``deterministic`` and ``memory``, a dict for the episode.
        batched: Whether ``act`` takes and gives tensors with a row for each episode.
        policy_factory: In place of ``policy``, a function from the TorchRL env to a new policy.
        train_env: The training env or collector, whose normalisers each snapshot captures, and whose layers
            are compared with the evaluation env's. For a Stable-Baselines3 model, the default is its env.
        every: With ``tick``, evaluate each time the step crosses a multiple of this.
        num_trajectories, max_steps, seed: The number of episodes and their cap. Episode i starts from ``seed + i``.
        num_envs: How many episodes run side by side. The default is equal rounds of at most 32, and one at a
            time for an ``act`` that is not batched.
        backend, num_workers: "thread", "process" or "ray", and how many processes or actors share the episodes.
        busy_policy: A trigger_eval or tick while an evaluation runs waits and replaces the one that was waiting
            ("latest"), waits in line ("queue"), is dropped ("skip"), or makes trigger_eval raise ("error").
        run_dir, name: A folder that stores the run, and its label. Giving the folder again continues the run.
        logger, on_result: Get each result on the background thread: through ``log_scalar``, and as a TensorDict.
        success_key: The entry of the env, or the key of its ``info``, that marks success.
        tags: A dict of strings and numbers that describes the run. None leaves those of a stored run.
        keep_best, keep_mb: Snapshots are kept of so many best results, the latest and the pinned, and of others
            while those fit in so many megabytes. None means 3 and 100, or what a stored run was last given.
        feature_names: ``{key: names}`` for normalised keys. A plain list is for "observation".
        kernel_hook: Whether clicks may pass a busy cell.
        mute: The codes of findings to leave out. Each warning and note ends with its ``[code]``.
        exploration_type, device: TorchRL's ExplorationType or its name, and where the copy of the policy runs.
        reward_keys, done_keys: The entries to sum, and entries that end an episode earlier than the env's own.
        metrics_fn: Maps a padded ("episode", "time") batch, with ("collector", "mask"), to a dict of numbers.
        log_prefix: The start of each key of a result.
        dump_video: Whether each transform with a ``dump``, such as a VideoRecorder, is dumped after each evaluation.
        weight_sync_schemes: TorchRL's schemes by model id, to carry weights to worker processes.
        init_fn, num_gpus, ray_kwargs: A function that runs first in each worker, and the options of each Ray actor.
        frames_per_batch, collector_cls, collector_kwargs, episode_sampling: Unused, for programs written for TorchRL.

    Raises:
        TypeError, ValueError: An argument is wrong. The message names it.
        EvaluationError: ``policy`` cannot be copied apart from the original, training has an unknown VecEnv wrapper,
            or ``env`` is the model's own.
        RuntimeError: ``run_dir`` is damaged, foreign, or being written by another process.
    """

    def __init__(
        self,
        env: object,
        policy: object = None,
        *,
        act: Callable[..., object] | None = None,
        batched: bool = False,
        policy_factory: Callable[[EnvBase], object] | None = None,
        train_env: object = None,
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
        tags: Tags | None = None,
        logger: subscribers.Logger | None = None,
        success_key: Key | None = None,
        keep_best: int | None = None,
        keep_mb: float | None = None,
        feature_names: Mapping[Any, Sequence[str]] | Sequence[str] | None = None,
        kernel_hook: bool = True,
        mute: Iterable[str] = (),
        exploration_type: ExplorationType | str = ExplorationType.DETERMINISTIC,
        device: torch.device | str | None = None,
        reward_keys: Key | list[Key] = ("next", "reward"),
        done_keys: Key | list[Key] = ("next", "done"),
        metrics_fn: Callable[[TensorDictBase], Mapping[str, object]] | None = None,
        on_result: Callable[[TensorDictBase], object] | None = None,
        log_prefix: str = "eval",
        dump_video: bool = True,
        weight_sync_schemes: Mapping[str, object] | None = None,
        init_fn: Callable[[], object] | None = None,
        num_gpus: float = 0,
        ray_kwargs: Mapping[str, object] | None = None,
        frames_per_batch: int | None = None,
        collector_cls: type | str | None = None,
        collector_kwargs: Mapping[str, object] | None = None,
        episode_sampling: str | None = None,
    ) -> None:
        policy = options.acting(
            policy, act, batched, policy_factory=policy_factory, weight_sync_schemes=weight_sync_schemes
        )
        agent = options.agent_for(policy, policy_factory)
        options.check_callables(metrics_fn=metrics_fn, on_result=on_result, init_fn=init_fn)
        if logger is not None and not hasattr(logger, "log_scalar"):
            raise TypeError("logger must be a TorchRL logger, such as CSVLogger. For anything else, use on_result.")
        muted = options.check_mute(mute)
        for text in options.ignored_arguments(collector_cls, collector_kwargs, episode_sampling):
            if "ignored-argument" not in muted:
                warnings.warn(str(Finding("ignored-argument", text)), stacklevel=2)
        options.one_of("busy_policy", busy_policy, BUSY_POLICIES)
        options.one_of("backend", backend, BACKENDS)
        backend = "process" if weight_sync_schemes and backend == "thread" else backend
        workers = Backend(
            name=backend,
            workers=options.whole_number("num_workers", num_workers, 1, options.MAX_WORKERS[backend]),
            schemes=weight_sync_schemes,
            init_fn=init_fn,
            ray_options={"num_gpus": num_gpus, **(ray_kwargs or {})},
        )
        settings = self._settings = Settings(
            num_trajectories=(episodes := options.whole_number("num_trajectories", num_trajectories, 1)),
            seed=options.whole_number("seed", seed, 0),
            max_steps=options.optional_number("max_steps", max_steps, 1),
            exploration_type=options.exploration_name(exploration_type),
            num_envs=(num_envs := options.optional_number("num_envs", num_envs, 1)),
            batch_size=num_envs
            or (1 if agent and agent.acts_on_rows(policy) else options.default_batch_size(episodes)),
        )
        self._every, self._ticked = options.optional_number("every", every, 1), 0
        kept = {"keep_best": options.check_keep_best(keep_best), "keep_mb": options.check_keep_mb(keep_mb)}
        labels = {"name": None if name is None else str(name), "tags": options.check_tags(tags)}
        config = WorkerConfig(
            env=options.checked_env(env, workers.name),
            policy=agent and agent.template(policy),
            agent=agent,
            policy_factory=policy_factory,
            device=None if device is None else str(torch.device(device)),
            reward_keys=options.next_keys("reward_keys", reward_keys, "reward"),
            done_keys=options.next_keys("done_keys", done_keys, "done"),
            success_key=None if success_key is None else options.next_key("success_key", success_key),
            keeps_steps=metrics_fn is not None,
            dump_video=dump_video,
            aggregates_log_probs=bool(composite_lp_aggregate()),
        )
        scorer = Scorer(
            config=config,
            backend=workers.name,
            metrics_fn=metrics_fn,
            feature_names=options.check_feature_names(feature_names),
            log_prefix=str(log_prefix),
            mute=muted,
        )
        self._sources = Sources(policy, train_env)
        if train_env is None and is_env(env) and self._sources.is_training_env(env):  # the model's own
            raise EvaluationError(IS_TRAINING_ENV)
        worker = workers.worker_factory(config, self._sources.is_training_env)

        # All arguments are good, so an earlier evaluator can now be asked to make way.
        with opening.opened(run_dir, settings.recorded | config.recorded, muted, **labels, **kept) as journal:
            idle_seconds = 120 if backend == "thread" else 900
            engine = Engine(journal, scorer, worker=worker, busy_policy=busy_policy, idle_seconds=idle_seconds)
            self._journal, self._engine, self._run, self._warner = journal, engine, Run(journal), subscribers.Warner()
            self._buttons = Buttons(engine, self._sources, settings=settings, kernel_hook=kernel_hook)
            self._presenter = Presenter(journal, weakref.ref(self._buttons))
            if on_result is not None:
                journal.subscribe(partial(subscribers.call_back, on_result), "on_result")
            if logger is not None:
                journal.subscribe(partial(subscribers.log, logger), "The logger")
            journal.subscribe(partial(_make_way, weakref.ref(self), weakref.ref(engine), self._warner), "Shutting down")
            journal.subscribe(self._warner, "The warnings")
            weakref.finalize(self, engine.rest).atexit = False
            if backend != "thread":
                engine.start()
            self._warn()

    @property
    def run(self) -> Run:
        """Every result and failure so far."""
        return self._run

    @property
    def pending(self) -> bool:
        """Whether anything is running or waiting."""
        return self._engine.pending

    def _warn(self, had_dashboard: bool = False) -> None:
        if not self._engine.on_own_thread:
            self._warner.warn(had_dashboard or self._presenter.is_displayed)

    def _given(
        self, weights: object, step: object, weights_dict: WeightsDict | None, call: str | None = None
    ) -> tuple[Given, int | None]:
        given, number = self._sources.given(weights, weights_dict), options.optional_number("step", step, 0)
        if number is not None and not isinstance(given.policy, Snapshot):
            self._sources.step = number
        if call and number is not None and not self._sources.is_old(given):
            self._sources.rewinds.note(call, number)
        return given, number

    def _meanwhile(self, redraw: Callable[[], object] = bool) -> None:
        redraw()
        self._buttons.serve_clicks()
        if self._engine.is_hanging:
            self._warn()

    def _call(self, request: Request[T]) -> T:
        with progress_bar(self._journal) as redraw:
            value = self._engine.call(request, partial(self._meanwhile, redraw))
        self._warn()
        return value

    def _submit(self, origin: Origin, given: Given, step: int | None) -> None:
        try:
            self._engine.admit(origin)
        except Refused:
            self._sources.remember(given)
            raise
        if not given.is_live:
            self._buttons.follow(Given())  # lets go of the last copy, before the next is made
        request = Score.of(self._sources, given, step, self._settings)
        if not given.is_live:
            self._buttons.follow(replace(request, is_repeat=True))
        self._engine.submit(request, origin)

    def evaluate(
        self, weights: WeightsLike | None = None, step: int | None = None, *, weights_dict: WeightsDict | None = None
    ) -> Result:
        """Evaluates, waits, and returns the Result. An interrupt cancels it.

        Args:
            weights: Another policy, a TensorDict, a state dict or a Snapshot. None means ``policy`` as it is now.
            step: The training step. None means the last one given. Until one is given, steps count requests.
            weights_dict: Weights by model id, such as "policy" or "env.transform[0]". It wins over ``train_env``.

        Raises:
            EvaluationError: There is no number. The message says why, and ``run.failures`` keeps it.
        """
        given, step = self._given(weights, step, weights_dict, "evaluate")
        return Result(self._call(Score.of(self._sources, given, step, self._settings)))

    def trigger_eval(
        self, weights: WeightsLike | None = None, step: int | None = None, *, weights_dict: WeightsDict | None = None
    ) -> bool:
        """Copies the weights and evaluates them in the background. It takes the arguments of ``evaluate``.

        Returns:
            Whether the busy policy accepted it. ``poll`` and ``wait`` give the result. A failure becomes a warning.

        Raises:
            RuntimeError: An evaluation is pending, and ``busy_policy`` is "error".
        """
        self._warn()
        admission, (given, step) = "accept", self._given(weights, step, weights_dict, "trigger_eval")
        if given.is_live:
            self._buttons.follow(given)
        try:
            self._submit("trigger", given, step)
        except Refused as refusal:
            admission = refusal.admission
        self._buttons.serve_clicks()
        if admission == "busy":
            raise RuntimeError("Evaluation already pending. Check `pending` first, or choose another busy_policy.")
        if admission == "full":
            self._warn()
        return admission == "accept"

    def tick(self, step: int) -> None:
        """The one line in a training loop: notes the ``step``, evaluates if ``every`` says so, and serves a click.

        It does not wait: results go to ``run``, and failures become warnings. A step that is no whole number raises.
        """
        if type(step) is not int or not 0 <= step <= options.MAX_WHOLE:
            step = options.whole_number("step", step, 0)
        every, buttons = self._every, self._buttons
        previous, self._ticked, self._sources.step = self._ticked, step, step
        self._sources.rewinds.note("tick", step)
        if self._warner.unheard:
            self._warn()
        if every is not None and step // every > (previous // every if step >= previous else 0):
            buttons.follow(Given())
            if not buttons.serve_clicks():  # a click at this instant is the same evaluation
                with suppress(Refused):
                    self._submit("tick", Given(), step)
        elif buttons.is_attached or buttons.clicks:
            buttons.serve_clicks()

    def callback(self) -> BaseCallback:
        """A callback for the ``learn`` of the Stable-Baselines3 model that this evaluates.

        It ticks at each step, waits for the final policy's score, and writes results to the model's logger.
        """
        require_extra("stable_baselines3", "sb3", "callback()")
        from rleval_nb.sb3_callback import EvaluatorCallback

        return EvaluatorCallback(self._journal, begin=self._sources.follow, tick=self.tick, end=self._end_learning)

    def _end_learning(self, step: int) -> None:
        given, _ = self._given(None, step, None, "tick")
        self._buttons.follow(given)
        with suppress(Refused):  # it is never skipped, and its failure is a warning
            self._submit("callback", given, step)
        self._wait(None)
        self._warn()

    def poll(self, timeout: float | None = 0) -> Result | None:
        """The oldest unread result of a ``trigger_eval``, or None if none comes within ``timeout`` seconds."""
        engine = self._engine
        engine.wait_until(lambda: bool(engine.unread) or not engine.pending, timeout, self._meanwhile)
        self._warn()
        with suppress(IndexError):
            return self._run._result(engine.unread.popleft())
        return None

    def wait(self, timeout: float | None = None) -> Result | None:
        """Blocks until idle, or for ``timeout`` seconds, and returns ``poll()``. A tick's result is ``run.latest``."""
        self._wait(timeout)
        return self.poll()

    def _wait(self, timeout: float | None) -> None:
        self._buttons.serve_clicks()
        self._engine.wait_until(lambda: not self.pending, timeout, self._meanwhile)
        self._presenter.refresh_fallback()

    def cancel(self) -> None:
        """Drops whatever is running or waiting, within one env step."""
        self._buttons.cancel()

    def shutdown(self, timeout: float | None = 5) -> None:
        """Releases the workers, and turns the dashboard into a summary. A later request still works.

        What is pending gets ``timeout`` seconds, and is then dropped. It warns of that, and of all else unheard.
        """
        self._end("shutdown() was called", options.check_timeout(timeout))

    def _end(self, reason: str, timeout: float | None, waits: bool = True, restores: bool = True) -> None:
        had_dashboard = self._presenter.is_displayed
        if waits:
            self._buttons.serve_clicks()
        try:
            endings.end(self._engine, reason, timeout, self._buttons.serve_clicks, waits)
        finally:
            self._buttons.clicks.clear()
            self._journal.release(restores)
            self._presenter.close()
        self._warn(had_dashboard)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Waits, unless the block raised, and shuts down."""
        try:
            if error_type is None:
                self._wait(None)
        finally:
            self._end("its with block was left on an error", 5, waits=False)

    def snapshot(self) -> Snapshot:
        """The weights and statistics as they are now. Raises EvaluationError if they cannot be read."""
        return self._sources.capture(Given(), self._sources.step)

    def confirm(self, result: Result | None = None, num_trajectories: int = CONFIRMATION_EPISODES) -> Result:
        """Scores the snapshot of ``result``, the best by default, under its settings on ``num_trajectories`` new seeds.

        Returns:
            A Result that is in ``run.results``, but stays out of the curve, of ``best`` and of loggers.

        Raises:
            EvaluationError: There is no result yet, its snapshot was not kept, or the evaluation failed.
        """
        chosen = None if result is None else self._run._find(result)
        episodes = options.whole_number("num_trajectories", num_trajectories, 1)
        return Result(self._call(Confirm.of(self._journal, chosen, episodes)))

    def replay(self, result: Result, episode: int) -> ReplayResult:
        """Plays the episode of ``result`` with this index again, from its snapshot and seed.

        Returns:
            Its ``frames``, ``rewards`` and ``video``, and ``warnings`` if its return differs from the recorded one.

        Raises:
            EvaluationError: The snapshot was not kept, or the env cannot render.
            IndexError, ImportError: There is no such episode, or the video extra is not installed.
        """
        request = Replay.of(self._journal, self._run._find(result), options.whole_number("episode", episode, 0))
        if (recording := self._call(request)).mismatch:
            self._journal.publish(Notice(recording.mismatch))
        self._warn()
        return ReplayResult(recording, self._journal.mute)

    def evaluate_episodes(
        self,
        weights: WeightsLike | None = None,
        step: int | None = None,
        *,
        weights_dict: WeightsDict | None = None,
        seed: int | None = None,
    ) -> TensorDictBase:
        """As ``evaluate``, from another first ``seed`` if one is given. No result is recorded or logged.

        Returns:
            As in TorchRL, a row for each episode: "episode_reward", "episode_length", "truncated" and "env_index".

        Raises:
            RuntimeError: An evaluation is pending.
        """
        if self.pending:
            raise RuntimeError(
                "evaluate_episodes() cannot run while an async evaluation is pending. Call wait() first."
            )
        first = self._settings.seed if seed is None else options.whole_number("seed", seed, 0)
        settings = replace(self._settings, seed=first)
        score = Score.of(self._sources, *self._given(weights, step, weights_dict), settings)
        step = self._engine.count if score.counted else score.step
        outcome: Outcome = self._call(Request(snapshot=score.snapshot, step=step, counted=False, settings=settings))
        for finding in dict.fromkeys(finding for finding in outcome.findings if not finding.is_note):
            self._journal.publish(Notice(finding))
        self._warn()
        return episode_table(outcome)

    @staticmethod
    def extract_weights(policy: nn.Module) -> TensorDictBase:
        """A detached CPU copy of the parameters and buffers of ``policy``, or of a normaliser's statistics."""
        weights = TensorDict.from_module(policy).data.clone().cpu()
        if kind_of(policy) and type(policy).get_extra_state is not nn.Module.get_extra_state:
            weights["__extra_state__"] = TensorDict(policy.get_extra_state() or {}).clone().cpu()
        return weights

    def _check_settled(self, refusal: str) -> None:
        if self.pending or self._engine.unread:
            raise RuntimeError(f"{refusal}. Call wait() and poll() first.")

    def state_dict(self) -> dict[str, Any]:
        """The step counters, for a checkpoint. Raises RuntimeError while anything is pending or unread."""
        self._check_settled("Evaluator checkpointing requires no pending, queued, or unread results")
        return {"step_counter": self._engine.count, "step": self._sources.step, "ticked": self._ticked}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Restores the counters from a ``state_dict``. Raises RuntimeError while anything is pending or unread."""
        self._check_settled("Evaluator state cannot be restored while evaluation work is pending, queued, or unread")
        count, ticked = (options.whole_number(name, state_dict.get(name, 0), 0) for name in ("step_counter", "ticked"))
        step = options.optional_number("step", state_dict.get("step"), 0)
        self._engine.count, self._sources.step, self._ticked = count, step, ticked
        if step is not None:
            self._sources.rewinds.restore(step, {"tick": ticked})

    def dashboard(self) -> Dashboard:
        """The live widget, which is also what displaying the evaluator shows."""
        return self._presenter.dashboard()

    def _ipython_display_(self) -> None:
        self._presenter.display()

    def __repr__(self) -> str:
        return as_text(
            self._journal.history, "hanging" if self._engine.is_hanging else "evaluating" if self.pending else "idle"
        )
