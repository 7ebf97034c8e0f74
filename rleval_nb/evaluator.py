"""The evaluator's public calls."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import composite_lp_aggregate
from torch import nn
from torchrl.envs import EnvBase, ExplorationType

from rleval_nb import options, task
from rleval_nb.checkpoints import Series
from rleval_nb.engine import subscribers
from rleval_nb.engine.backlog import BUSY_POLICIES
from rleval_nb.engine.engine import Refused
from rleval_nb.engine.requests import CONFIRMATION_EPISODES, Confirm, Replay, Request, Score
from rleval_nb.engine.scoring import Scorer, episode_table
from rleval_nb.errors import EvaluationError, require_extra
from rleval_nb.normalizers.registry import kind_of
from rleval_nb.records import Finding, Key, Notice, Tags
from rleval_nb.result import ReplayResult, Result
from rleval_nb.rollout.job import Outcome, WorkerConfig
from rleval_nb.runs import Run
from rleval_nb.snapshot.capture import Given, Sources, WeightsLike
from rleval_nb.snapshot.checkpoint_files import Paths
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.view import kernel
from rleval_nb.view.summary import as_text
from rleval_nb.wiring import WeightsDict, Wiring
from rleval_nb.workers.backends import BACKENDS, Backend

if TYPE_CHECKING:
    from stable_baselines3.common.callbacks import BaseCallback

    from rleval_nb.view.dashboard import Dashboard


class Evaluator(Wiring):
    """Scores copies of a policy in the background while it trains. Display it for a live dashboard.

    Args:
        env: A function that builds a TorchRL env, a Gymnasium env or a VecEnv (best), a Gymnasium id, or an env.
            Or a Task, or a dict from names to any of these. Each snapshot is scored on all. The first is the headline.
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
        reset_options: What Gymnasium's ``reset`` gets as ``options``.
        info_metrics: Maps a key of ``info``, or an entry of the env, to "sum", "mean", "min", "max" or "last" over an
            episode's steps. Each becomes a key of the result, with an interval in the views.
        timeout: The seconds after which the evaluation of a task fails.
        best_by: The result's key, without the prefix, that ``run.best`` and ``should_stop`` go by. Higher is better.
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
        reset_options: Mapping[str, Any] | None = None,
        info_metrics: Mapping[Any, str] | None = None,
        timeout: float | None = None,
        best_by: str = "reward",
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
        tasks = task.resolve(
            env,
            workers.name,
            num_trajectories=num_trajectories,
            max_steps=max_steps,
            seed=seed,
            exploration_type=exploration_type,
            success_key=success_key,
            reset_options=reset_options,
            info_metrics=info_metrics,
            timeout=timeout,
        )
        num_envs = options.optional_number("num_envs", num_envs, 1)
        acts_on_rows = agent is not None and agent.acts_on_rows(policy)
        settings = [task.settings_of(name, each, num_envs, acts_on_rows) for name, each in tasks.items()]
        self._every = options.optional_number("every", every, 1)
        labels = {"name": None if name is None else str(name), "tags": options.check_tags(tags)}
        kept = {"keep_best": options.check_keep_best(keep_best), "keep_mb": options.check_keep_mb(keep_mb)}
        common = partial(
            WorkerConfig,
            policy=agent and agent.template(policy),
            agent=agent,
            policy_factory=policy_factory,
            device=None if device is None else str(torch.device(device)),
            reward_keys=options.next_keys("reward_keys", reward_keys, "reward"),
            done_keys=options.next_keys("done_keys", done_keys, "done"),
            keeps_steps=metrics_fn is not None,
            dump_video=dump_video,
            aggregates_log_probs=bool(composite_lp_aggregate()),
        )
        scorer = Scorer(
            configs={name: task.config_of(each, common) for name, each in tasks.items()},
            backend=workers.name,
            metrics_fn=metrics_fn,
            feature_names=options.check_feature_names(feature_names),
            log_prefix=str(log_prefix),
            mute=muted,
            best_by=options.check_best_by(best_by, str(log_prefix), settings[0].task),
        )
        super().__init__(
            Sources(policy, train_env),
            settings,
            scorer,
            workers,
            busy_policy=busy_policy,
            run_dir=run_dir,
            opening_fields=labels | kept,
            on_result=on_result,
            logger=logger,
            kernel_hook=kernel_hook,
        )

    @property
    def run(self) -> Run:
        """Every result and failure so far."""
        return self._run

    @property
    def pending(self) -> bool:
        """Whether anything is running or waiting."""
        return self._engine.pending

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
        return Result(self._call(Score.of(self._sources, given, step, self._tasks)))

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

    def tick(self, step: int, batch: object = None, scalars: Mapping[Any, Any] | TensorDictBase | None = None) -> None:
        """The one line in a training loop: notes the ``step``, evaluates if ``every`` says so, and serves a click.

        It does not wait: results go to ``run``, and failures become warnings.

        Args:
            step: A whole number.
            batch: A TorchRL batch, or the ``info`` of an env with RecordEpisodeStatistics. Give each once, in order.
                The episodes that end in it become the training return.
            scalars: Names with numbers or tensors, such as losses. Each gets a curve, and ``run.training()`` has them.

        Raises:
            TypeError, ValueError: An argument is of a wrong kind. A single value that cannot be read is a warning.
        """
        if type(step) is not int or not 0 <= step <= options.MAX_WHOLE:
            step = options.whole_number("step", step, 0)
        every, buttons = self._every, self._buttons
        previous, self._ticked, self._sources.step = self._ticked, step, step
        if previous is None or step < previous:
            resumes = previous is None and step > 0 and batch is None and scalars is None
            previous = 0
            self._tracker.rewind(step + resumes)
        self._sources.rewinds.note("tick", step)
        if batch is not None:
            self._tracker.add_batch(step, batch)
        if scalars is not None:
            self._tracker.add_scalars(step, scalars)
        if self._warner.unheard:
            self._warn()
        if every is not None and step // every > previous // every:
            buttons.follow(Given())
            if not buttons.serve_clicks():  # a click at this instant is the same evaluation
                with suppress(Refused):
                    self._submit("tick", Given(), step)
        elif buttons.is_attached or buttons.clicks:
            buttons.serve_clicks()

    def should_stop(self, target: float | None = None, patience: int | None = None) -> bool:
        """Whether the training loop should end. It never waits, and ``run.stop_reason`` says why it should.

        It is also true once "Stop training" is pressed, which the dashboard shows from the first call on.

        Args:
            target: A value of ``best_by``. A result that reaches it is scored again in the background on 100 fresh
                seeds, and is confirmed if the lower end of that interval reaches it too.
            patience: How many evaluations in a row may bring no new best.
        """
        target, patience = options.check_target(target), options.optional_number("patience", patience, 1)
        self._buttons.look_for_commands()
        step = self._engine.count if self._sources.step is None else self._sources.step
        stops = self._stopper.should_stop(target, patience, step, kernel.main_cell)
        if self._warner.unheard:
            self._warn()
        return stops

    def callback(self, target: float | None = None, patience: int | None = None) -> BaseCallback:
        """A callback for the ``learn`` of the Stable-Baselines3 model that this evaluates.

        It ticks with the training returns and the logger's scalars, ends training when ``should_stop(target,
        patience)`` says so, waits for the final policy's score, and writes results to the model's logger.
        """
        require_extra("stable_baselines3", "sb3", "callback()")
        from rleval_nb.sb3_callback import Calls, EvaluatorCallback

        rule = options.check_target(target), options.optional_number("patience", patience, 1)
        if self._every is None and rule != (None, None):
            text = "Without every=, only the final policy is scored, too late for target or patience. Pass every=."
            self._journal.report(Finding("ignored-argument", text), once=True)
        calls = Calls(self._begin_learning, self.tick, partial(self.should_stop, *rule), self._end_learning)
        return EvaluatorCallback(self._journal, calls)

    def evaluate_checkpoints(
        self, paths: Paths, load: Callable[[Path], object] | None = None, step: Callable[[Path], int] | None = None
    ) -> list[Result]:
        """Scores saved weights in the order of their steps, one file in memory at a time, and returns the results.

        A file that gives no number is a warning and an entry of ``run.failures``. A notebook gets the dashboard.

        Args:
            paths: A pattern such as "ckpt/*.pt", a folder, or a list of files.
            load: Gives what ``weights`` or ``weights_dict`` takes. The default reads a Snapshot, safetensors, a state
                dict with ``weights_only=True``, the policy in a Stable-Baselines3 zip, or a NumPy array.
            step: Gives a file's step. The default is the number that its name calls a step, or else the last.

        Raises:
            FileNotFoundError, ValueError: There is no file, or none has a step.
        """
        return self._score_series(Series(paths, load, step))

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

    def cancel(self) -> None:
        """Drops whatever is running or waiting, within one env step."""
        self._buttons.cancel()

    def shutdown(self, timeout: float | None = 5) -> None:
        """Releases the workers, and turns the dashboard into a summary. A later request still works.

        What is pending gets ``timeout`` seconds, and is then dropped. It warns of that, and of all else unheard.
        """
        self._end("shutdown() was called", options.check_timeout(timeout))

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
            All tasks are scored, and it is that of the task which ``result`` is of.

        Raises:
            EvaluationError: There is no result yet, its snapshot was not kept, or the evaluation failed.
        """
        chosen = None if result is None else self._run._find(result)
        episodes = options.whole_number("num_trajectories", num_trajectories, 1)
        confirmation = self._call(Confirm.of(self._journal, chosen, episodes, self._tasks))
        is_later_task = chosen is not None and chosen is not self._journal.history.by_id[chosen.id]
        if (own := confirmation.on_task(chosen.task if chosen and is_later_task else None)) is None:
            raise EvaluationError(self._journal.history.failures[-1].message)
        return Result(own)

    def replay(self, result: Result, episode: int) -> ReplayResult:
        """Plays the episode of ``result`` with this index again, from its snapshot and seed.

        Returns:
            Its ``frames``, ``rewards`` and ``video``, and ``warnings`` if its return differs from the recorded one.

        Raises:
            EvaluationError: The snapshot was not kept, or the env cannot render.
            IndexError, ImportError: There is no such episode, or the video extra is not installed.
        """
        chosen, index = self._run._find(result), options.whole_number("episode", episode, 0)
        request = Replay.of(self._journal, chosen, index, self._tasks)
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
        """As ``evaluate`` on the headline, from another first ``seed`` if one is given. Nothing is recorded or logged.

        Returns:
            As in TorchRL, a row for each episode: "episode_reward", "episode_length", "truncated" and "env_index".

        Raises:
            RuntimeError: An evaluation is pending.
        """
        if self._engine.has_asked:
            raise RuntimeError(
                "evaluate_episodes() cannot run while an async evaluation is pending. Call wait() first."
            )
        first = self._tasks[0].seed if seed is None else options.whole_number("seed", seed, 0)
        tasks = [replace(self._tasks[0], seed=first)]
        score = Score.of(self._sources, *self._given(weights, step, weights_dict), tasks)
        step = self._engine.count if score.counted else score.step
        outcome: Outcome = self._call(Request(snapshot=score.snapshot, step=step, counted=False, tasks=tasks))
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
        if self._engine.has_asked or self._engine.unread:
            raise RuntimeError(f"{refusal}. Call wait() and poll() first.")

    def state_dict(self) -> dict[str, Any]:
        """The step counters, for a checkpoint. Raises RuntimeError while anything is pending or unread."""
        self._check_settled("Evaluator checkpointing requires no pending, queued, or unread results")
        return {"step_counter": self._engine.count, "step": self._sources.step, "ticked": self._ticked or 0}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Restores the counters from a ``state_dict``. Raises RuntimeError while anything is pending or unread."""
        self._check_settled("Evaluator state cannot be restored while evaluation work is pending, queued, or unread")
        count, ticked = (options.whole_number(name, state_dict.get(name, 0), 0) for name in ("step_counter", "ticked"))
        step = options.optional_number("step", state_dict.get("step"), 0)
        self._engine.count, self._sources.step, self._ticked = count, step, ticked
        if step is not None:
            self._sources.rewinds.restore(step, {"tick": ticked})
        self._tracker.rewind(ticked + 1)

    def dashboard(self) -> Dashboard:
        """The live widget, which is also what displaying the evaluator shows."""
        return self._presenter.dashboard()

    def _ipython_display_(self) -> None:
        self._presenter.display()

    def __repr__(self) -> str:
        return as_text(
            self._journal.history, "hanging" if self._engine.is_hanging else "evaluating" if self.pending else "idle"
        )
