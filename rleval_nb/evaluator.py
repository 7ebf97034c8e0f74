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
    """Scores copies of a policy in the background while it trains. Display it in a notebook for a live dashboard.

    As a context manager, it waits for pending evaluations at the end of the block, and then shuts down.

    Args:
        env: This is what the policy is scored on. Give a Gymnasium id, or a function that builds a Gymnasium env, a
            TorchRL env or a ``VecEnv``. The worker calls it once for each episode that runs side by side. An env
            instance works too: it plays alone, is never closed, and is copied if training may be using it. You can also
            give a ``Task``, or a dict from names to any of these, whose first entry is the headline task.
        policy: This is the live policy, which is only ever read. It can be a Stable-Baselines3 model, a
            ``TensorDictModule``, a callable on a tensordict, or an ``nn.Module`` from a batch of observations to
            actions. With ``act``, it is any state, such as a table or a tuple of networks, or None.
        act: This function returns one action. It is called as ``act(copy_of_policy, observation)``, or without a policy
            as ``act(observation)``. It also gets ``info``, ``deterministic`` and ``memory`` if it names them.
        batched: If true, ``act`` takes and returns tensors with a row for each episode.
        policy_factory: In place of ``policy``, this function builds a new policy from the TorchRL env.
        train_env: This is the training env or collector. Each snapshot captures its normalisers, and its wrappers are
            compared with the evaluation env's. For a Stable-Baselines3 model, the default is the model's env.
        every: ``tick`` starts an evaluation each time the step crosses a multiple of this number.
        num_trajectories: Each evaluation plays this many episodes.
        max_steps: An episode is cut off after this many steps, unless the env ends it sooner.
        seed: Episode ``i`` starts from the seed ``seed + i``.
        num_envs: This many episodes run side by side. The default is equal rounds of at most 32, or one at a time for
            an ``act`` that is not batched. A batched env keeps its own size, unless that is one.
        backend: Episodes are played on a ``"thread"``, in a worker ``"process"``, or by ``"ray"`` actors.
        num_workers: This many processes or Ray actors share the episodes.
        busy_policy: This decides what becomes of a request while another runs. With ``"latest"`` it waits, and replaces
            the one that was waiting. With ``"queue"`` it waits in line. With ``"skip"`` it is dropped. With
            ``"error"``, ``trigger_eval`` raises and ``tick`` skips.
        run_dir: The run is stored in this folder. Giving the same folder again continues the run.
        name: This labels the run in the dashboard and in reports. A study groups runs by it.
        tags: This dict of strings and numbers describes the run. None keeps the tags of a stored run.
        logger: This TorchRL logger gets each result but confirmations through ``log_scalar``, at the snapshot's step.
            It is called on the background thread.
        success_key: This key of ``info``, or entry of a TorchRL env, marks success.
        reset_options: Gymnasium's ``reset`` gets these as its ``options``.
        info_metrics: This maps keys of ``info``, or entries of a TorchRL env, to ``"sum"``, ``"mean"``, ``"min"``,
            ``"max"`` or ``"last"`` over an episode's steps. Each becomes a key of the result.
        timeout: The evaluation of a task fails after this many seconds.
        best_by: ``run.best`` and ``should_stop`` go by this key of the result, without its prefix. Higher is better.
        keep_best: The snapshots of this many best results are kept. None means 3, or a stored run's own setting.
        keep_mb: Further snapshots are kept while they fit in this many megabytes. None means 100, or a stored run's own
            setting.
        feature_names: This dict names the features of each normalised key. A plain list is for ``"observation"``.
        kernel_hook: If true, the dashboard's buttons work while a cell is running.
        mute: Warnings and notes with these codes are left out.
        exploration_type: This is a TorchRL ``ExplorationType`` or its name. Pass ``"random"`` to sample actions.
        device: The copy of the policy runs on this device. The default is the policy's own.
        reward_keys: These entries are summed as the reward. The default stands for the env's own, however nested.
        done_keys: These entries end an episode. They can only end it earlier than the env does.
        metrics_fn: This function returns a dict of custom metrics. It gets a padded tensordict with the dimensions
            ``("episode", "time")``, in which ``("collector", "mask")`` marks the real steps.
        on_result: This function gets each result but confirmations as a flat ``TensorDict``, on the background thread.
        log_prefix: Each key of a result starts with this.
        dump_video: If true, each transform with a ``dump``, such as a ``VideoRecorder``, is dumped after an evaluation.
        weight_sync_schemes: This maps model ids to TorchRL's schemes, which then carry the weights to worker processes.
        init_fn: This function runs first in each worker.
        num_gpus: Each Ray actor reserves this many GPUs.
        ray_kwargs: Each Ray actor gets these further options.
        frames_per_batch: This is unused, and accepted for programs written for TorchRL's evaluator.
        collector_cls: This is unused too. A class of your own gives a warning.
        collector_kwargs: These are unused too. One that could have changed the result gives a warning.
        episode_sampling: This is unused too. ``"first_done"`` gives a warning.

    Raises:
        TypeError: An argument has the wrong type. The message names it.
        ValueError: An argument has a value that is not allowed. The message names it.
        EvaluationError: ``policy`` cannot be copied apart from the original, training has an unknown ``VecEnv``
            wrapper, or ``env`` is the model's own env.
        RuntimeError: ``run_dir`` is damaged, belongs to another program, or is being written by another process.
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
        """This is the ``Run``, which holds every result and failure so far."""
        return self._run

    @property
    def pending(self) -> bool:
        """This is true while any request is running or waiting."""
        return self._engine.pending

    def evaluate(
        self, weights: WeightsLike | None = None, step: int | None = None, *, weights_dict: WeightsDict | None = None
    ) -> Result:
        """Evaluates the policy, waits, and returns the ``Result``. A keyboard interrupt cancels the evaluation.

        Args:
            weights: This is another policy, a ``TensorDict``, a state dict or a ``Snapshot``. None means ``policy`` as
                it is now or, with ``policy_factory``, the weights given last. A ``Snapshot`` brings its own normaliser
                statistics and step. Other weights get the current statistics of ``train_env``, and any extra state that
                they lack comes from ``policy``, with a warning.
            step: This is the training step, which may repeat. None means the last step given to any call, unless that
                came with a ``Snapshot``. Until one is given, steps count the requests.
            weights_dict: This maps model ids, such as ``"policy"`` or ``"env.transform[0]"``, to their weights. It
                takes precedence over ``train_env``.

        Raises:
            EvaluationError: The evaluation gave no score. The message says why, and ``run.failures`` keeps it.
        """
        given, step = self._given(weights, step, weights_dict, "evaluate")
        return Result(self._call(Score.of(self._sources, given, step, self._tasks)))

    def trigger_eval(
        self, weights: WeightsLike | None = None, step: int | None = None, *, weights_dict: WeightsDict | None = None
    ) -> bool:
        """Copies the weights, starts to evaluate them in the background, and returns at once.

        ``poll`` and ``wait`` give the result. A failure becomes a warning at a later call.

        Args:
            weights: These are the weights to score, as for ``evaluate``.
            step: This is the training step, as for ``evaluate``.
            weights_dict: These are weights by model id, as for ``evaluate``.

        Returns:
            It returns whether the busy policy accepted the request.

        Raises:
            RuntimeError: An evaluation is pending, and ``busy_policy`` is ``"error"``.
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
        """Tells the evaluator how far training is, and starts an evaluation if ``every`` or a click asks for one.

        It never waits. Results go to ``run``, and failures become warnings. It makes one request however many multiples
        of ``every`` the step has crossed.

        Args:
            step: This is the training step, as a whole number.
            batch: This is a TorchRL batch, or the ``info`` of an env with ``RecordEpisodeStatistics``. The episodes
                that end in it give the training return. Give each batch once, in order.
            scalars: This maps names to numbers or tensors, such as losses. Each name gets a curve.

        Raises:
            TypeError: An argument has the wrong type. A single value that cannot be read is only a warning.
            ValueError: The step is negative or not whole.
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
        """Returns whether the training loop should end. It never waits, and ``run.stop_reason`` gives the reason.

        It is also true once you press "Stop training", which the dashboard shows from the first call on.

        Args:
            target: Training should end once ``best_by`` is confirmed at this value. A result that reaches it is scored
                again in the background on 100 fresh seeds, and the lower end of that interval must reach it too.
            patience: Training should end once this many evaluations in a row have brought no new best.
        """
        target, patience = options.check_target(target), options.optional_number("patience", patience, 1)
        self._buttons.look_for_commands()
        step = self._engine.count if self._sources.step is None else self._sources.step
        stops = self._stopper.should_stop(target, patience, step, kernel.main_cell)
        if self._warner.unheard:
            self._warn()
        return stops

    def callback(self, target: float | None = None, patience: int | None = None) -> BaseCallback:
        """Returns a callback for the ``learn`` method of the Stable-Baselines3 model that is being evaluated.

        The callback ticks with the training returns and the logger's scalars, and writes results to the model's logger.
        At the end of training it evaluates the final policy, and waits for that score.

        Args:
            target: Training ends once this score is confirmed, as for ``should_stop``.
            patience: Training ends after this many evaluations without a new best, as for ``should_stop``.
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

        A file that gives no score becomes a warning and an entry of ``run.failures``. A notebook shows the dashboard.

        Args:
            paths: This is a pattern such as ``"ckpt/*.pt"``, a folder, or a list of files.
            load: This function reads a ``Path``, and returns what ``evaluate`` takes as ``weights`` or
                ``weights_dict``. The default reads a ``Snapshot``, safetensors, a state dict with
                ``weights_only=True``, the policy in a Stable-Baselines3 zip, or a NumPy array.
            step: This function gives the step of a ``Path``. The default takes the number that the file's name calls a
                step, or else its last number.

        Raises:
            FileNotFoundError: No file was found.
            ValueError: No file has a step.
        """
        return self._score_series(Series(paths, load, step))

    def poll(self, timeout: float | None = 0) -> Result | None:
        """Returns the oldest unread result of a ``trigger_eval``, or None if there is none.

        The results of ticks and clicks are only in ``run``.

        Args:
            timeout: It waits this many seconds for a result. None waits for as long as anything is pending.
        """
        engine = self._engine
        engine.wait_until(lambda: bool(engine.unread) or not engine.pending, timeout, self._meanwhile)
        self._warn()
        with suppress(IndexError):
            return self._run._result(engine.unread.popleft())
        return None

    def wait(self, timeout: float | None = None) -> Result | None:
        """Waits until nothing is running or waiting, and returns ``poll()``. For a tick's result, use ``run.latest``.

        Args:
            timeout: It waits at most this many seconds. None sets no limit.
        """
        self._wait(timeout)
        return self.poll()

    def cancel(self) -> None:
        """Drops every request that is running or waiting. A running one ends within one env step."""
        self._buttons.cancel()

    def shutdown(self, timeout: float | None = 5) -> None:
        """Releases the workers, and turns the dashboard into a static summary. A later request still works.

        It also raises any warnings that have not been raised yet.

        Args:
            timeout: Pending evaluations get this many seconds, and are then dropped with a warning.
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
        """Returns a ``Snapshot`` of the weights and normaliser statistics as they are now, without evaluating it.

        Raises:
            EvaluationError: They cannot be read.
        """
        return self._sources.capture(Given(), self._sources.step)

    def confirm(self, result: Result | None = None, num_trajectories: int = CONFIRMATION_EPISODES) -> Result:
        """Scores a result's snapshot again, with the same settings, on seeds that the run has not used.

        Args:
            result: This is the result to confirm. The default is ``run.best``.
            num_trajectories: The confirmation plays this many episodes.

        Returns:
            It returns a ``Result`` for the task that ``result`` belongs to, although all tasks are scored. That result
            is in ``run.results``, but stays out of the learning curve, ``run.best`` and loggers.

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
        """Plays one episode again from its snapshot and its seed, and returns a ``ReplayResult`` with the video.

        Args:
            result: The episode belongs to this result.
            episode: This is the episode's index in the result, from 0.

        Raises:
            EvaluationError: The snapshot was not kept, or the env cannot render. ``run.failures`` does not list this.
            IndexError: There is no such episode.
            ImportError: The ``video`` extra is not installed.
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
        """Plays the headline task and returns its episodes, as TorchRL's evaluator does. Nothing is recorded or logged.

        Args:
            weights: These are the weights to score, as for ``evaluate``.
            step: This is the training step, as for ``evaluate``.
            weights_dict: These are weights by model id, as for ``evaluate``.
            seed: The first episode starts from this seed. The default is the task's own.

        Returns:
            It returns a tensordict with a row for each episode, and the entries ``"episode_reward"``,
            ``"episode_length"``, ``"truncated"`` and ``"env_index"``.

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
        """Returns a detached CPU copy of a module's parameters and buffers, as a ``TensorDict``.

        Args:
            policy: This is the module to copy. For a normaliser, the copy includes its statistics.
        """
        weights = TensorDict.from_module(policy).data.clone().cpu()
        if kind_of(policy) and type(policy).get_extra_state is not nn.Module.get_extra_state:
            weights["__extra_state__"] = TensorDict(policy.get_extra_state() or {}).clone().cpu()
        return weights

    def _check_settled(self, refusal: str) -> None:
        if self._engine.has_asked or self._engine.unread:
            raise RuntimeError(f"{refusal}. Call wait() and poll() first.")

    def state_dict(self) -> dict[str, Any]:
        """Returns the evaluator's step counters, for you to save with a training checkpoint.

        Raises:
            RuntimeError: An evaluation is pending, or a result of ``trigger_eval`` is unread.
        """
        self._check_settled("Evaluator checkpointing requires no pending, queued, or unread results")
        return {"step_counter": self._engine.count, "step": self._sources.step, "ticked": self._ticked or 0}

    def load_state_dict(self, state_dict: Mapping[str, object]) -> None:
        """Restores the step counters when training resumes from a checkpoint.

        Args:
            state_dict: This is what ``state_dict`` returned.

        Raises:
            RuntimeError: An evaluation is pending, or a result of ``trigger_eval`` is unread.
        """
        self._check_settled("Evaluator state cannot be restored while evaluation work is pending, queued, or unread")
        count, ticked = (options.whole_number(name, state_dict.get(name, 0), 0) for name in ("step_counter", "ticked"))
        step = options.optional_number("step", state_dict.get("step"), 0)
        self._engine.count, self._sources.step, self._ticked = count, step, ticked
        if step is not None:
            self._sources.rewinds.restore(step, {"tick": ticked})
        self._tracker.rewind(ticked + 1)

    def dashboard(self) -> Dashboard:
        """Returns the live widget, which is also what displaying the evaluator shows."""
        return self._presenter.dashboard()

    def _ipython_display_(self) -> None:
        self._presenter.display()

    def __repr__(self) -> str:
        return as_text(
            self._journal.history, "hanging" if self._engine.is_hanging else "evaluating" if self.pending else "idle"
        )
