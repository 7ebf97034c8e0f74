"""The parts behind an evaluator, and the steps that its public calls share."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tensordict import TensorDictBase

from rleval_nb import options
from rleval_nb.buttons import Buttons
from rleval_nb.checkpoints import Series
from rleval_nb.engine import endings, subscribers
from rleval_nb.engine.backlog import Origin
from rleval_nb.engine.engine import Engine, Refused, WasCancelled
from rleval_nb.engine.requests import Request, Score, T, Tasks
from rleval_nb.engine.scoring import Scorer
from rleval_nb.engine.stopping import Stopper
from rleval_nb.envs.instances import IS_TRAINING_ENV
from rleval_nb.envs.registry import is_env
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Evaluation, Event, Takeover
from rleval_nb.result import Result
from rleval_nb.run import opening
from rleval_nb.runs import Run
from rleval_nb.snapshot.capture import Given, Sources
from rleval_nb.snapshot.snapshot import Snapshot
from rleval_nb.training.tracker import Tracker
from rleval_nb.view.display import Presenter
from rleval_nb.view.progress_bar import files_bar, progress_bar
from rleval_nb.workers.backends import Backend

WeightsDict = Mapping[str, object]


def _make_way(
    evaluator: weakref.ref[Wiring], engine: weakref.ref[Engine], warner: subscribers.Warner, event: Event
) -> None:
    if isinstance(event, Takeover):
        ending = ("a newer evaluator took over", endings.TAKEOVER_SECONDS)
        if (earlier := evaluator()) is not None:
            earlier._end(*ending, restores=False)
        elif (busy := engine()) is not None:
            endings.end(busy, *ending)
            busy.journal.release(restores=False)
        warner.warn(has_dashboard=False)


class Wiring:
    def __init__(
        self,
        sources: Sources,
        tasks: Tasks,
        scorer: Scorer,
        backend: Backend,
        *,
        busy_policy: str,
        run_dir: str | os.PathLike[str] | None,
        opening_fields: Mapping[str, Any],
        on_result: Callable[[TensorDictBase], object] | None,
        logger: subscribers.Logger | None,
        kernel_hook: bool,
    ) -> None:
        self._sources, self._tasks = sources, tasks
        self._ticked: int | None = None
        envs = [config.env for config in scorer.configs.values()]
        if not sources.has_train_env and any(is_env(env) and sources.is_training_env(env) for env in envs):
            raise EvaluationError(IS_TRAINING_ENV)  # it is the model's own
        worker, headline = (
            backend.worker_factory(scorer.configs, sources.is_training_env),
            scorer.configs[tasks[0].task],
        )
        declared = tasks[0].recorded | headline.recorded | {"reset_options": headline.recorded_options}

        # All arguments are good, so an earlier evaluator can now be asked to make way.
        with opening.opened(run_dir, declared, scorer.mute, best_by=scorer.best_by, **opening_fields) as journal:
            idle_seconds = 120 if backend.name == "thread" else 900
            engine = Engine(journal, scorer, worker=worker, busy_policy=busy_policy, idle_seconds=idle_seconds)
            self._journal, self._engine, self._run, self._warner = journal, engine, Run(journal), subscribers.Warner()
            self._tracker, self._stopper = Tracker(journal, sources), Stopper(engine, tasks, scorer.best_by)
            sources.rewinds.on_back = self._stopper.restart
            self._buttons = Buttons(engine, sources, self._stopper, tasks=tasks, kernel_hook=kernel_hook)
            self._presenter = Presenter(journal, weakref.ref(self._buttons))
            if on_result is not None:
                journal.subscribe(partial(subscribers.call_back, on_result), "on_result")
            if logger is not None:
                journal.subscribe(partial(subscribers.log, logger), "The logger")
            journal.subscribe(self._stopper, "should_stop")
            journal.subscribe(partial(_make_way, weakref.ref(self), weakref.ref(engine), self._warner), "Shutting down")
            journal.subscribe(self._warner, "The warnings")
            weakref.finalize(self, engine.rest).atexit = False
            if backend.name != "thread":
                engine.start()
            self._warn()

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
        self._buttons.serve_clicks_at_rest()
        if self._engine.is_hanging:
            self._warn()

    def _call(self, request: Request[T]) -> T:
        with progress_bar(self._journal) as redraw:
            value = self._engine.call(request, partial(self._meanwhile, redraw))
        self._journal.gather()
        self._warn()
        return value

    def _score_series(self, series: Series) -> list[Result]:
        self._presenter.display_once()
        if (doubt := series.shared_steps()) is not None:
            self._journal.report(doubt)
        engine, cancels, results = self._engine, self._buttons.cancels, list[Result]()
        # Training's pending results decide whether these make the curve. A loop on another thread may never run out.
        engine.wait_until(partial(engine.has_served, engine.submitted), None, self._meanwhile)
        with files_bar(len(series)) as advance, suppress(WasCancelled):
            for read in series.requests(self._sources, self._tasks, self._journal.history.curve):
                try:
                    results.append(self._run._result(self._score_file(read, cancels).summary()))
                except WasCancelled:
                    raise
                except EvaluationError:
                    pass
                self._warn()
                advance()
        self._presenter.refresh_summary()
        return results

    def _score_file(self, read: Callable[[], Score], cancels: int) -> Evaluation:
        """A cancel while the file is read finds no request, so it shows only in the count."""
        request = read()
        if self._buttons.cancels != cancels:
            raise WasCancelled
        return self._engine.call(request, self._meanwhile)

    def _submit(self, origin: Origin, given: Given, step: int | None) -> None:
        try:
            self._engine.admit(origin)
        except Refused:
            self._sources.remember(given)
            raise
        if not given.is_live:
            self._buttons.follow(Given())  # lets go of the last copy, before the next is made
        request = Score.of(self._sources, given, step, self._tasks)
        if not given.is_live:
            self._buttons.follow(replace(request, is_repeat=True))
        self._engine.submit(request, origin)

    def _begin_learning(self, model: object) -> None:
        self._sources.follow(model)
        self._stopper.begin(getattr(model, "learning_starts", -1))

    def _end_learning(self, step: int) -> None:
        self._stopper.rest()
        given, _ = self._given(None, step, None, "tick")
        self._buttons.follow(given)
        with suppress(Refused):  # it is never skipped, and its failure is a warning
            self._submit("callback", given, step)
        self._wait(None)
        self._warn()

    def _wait(self, timeout: float | None) -> None:
        self._buttons.serve_clicks_at_rest()
        self._engine.wait_until(lambda: not self._engine.pending, timeout, self._meanwhile)
        self._journal.gather()
        self._presenter.refresh_summary()

    def _end(self, reason: str, timeout: float | None, waits: bool = True, restores: bool = True) -> None:
        had_dashboard = self._presenter.is_displayed
        self._stopper.rest()
        if waits:
            self._buttons.serve_clicks_at_rest()
        try:
            endings.end(self._engine, reason, timeout, self._buttons.serve_clicks_at_rest, waits)
        finally:
            self._buttons.clicks.clear()
            self._journal.release(restores)
            self._presenter.close()
        self._warn(had_dashboard)
