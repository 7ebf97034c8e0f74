"""Runs jobs where it is called, keeping its envs and its agent between them."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import numpy as np

from rleval_nb.adapters import compiling
from rleval_nb.adapters.isolation import Draws
from rleval_nb.checks.base import Remedied
from rleval_nb.checks.inspection import Inspection, Schedule, attempt
from rleval_nb.checks.registry import CHECKS
from rleval_nb.envs import recorders
from rleval_nb.envs.instances import Instances, Sharing
from rleval_nb.envs.loans import Taken
from rleval_nb.envs.registry import is_env
from rleval_nb.errors import BLAMES_STATISTICS, Cancelled, EvaluationError, Rerouted, message_of, misfit
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.matching import Match, match_statistics
from rleval_nb.normalizers.statistics import by_model
from rleval_nb.records import Finding
from rleval_nb.rollout import costs, inputs
from rleval_nb.rollout.episodes import EnvironmentLoop
from rleval_nb.rollout.info_metrics import InfoMetrics
from rleval_nb.rollout.job import Job, OnEpisode, Outcome, WorkerConfig
from rleval_nb.rollout.setup import Remedy, Setup
from rleval_nb.rollout.transitions import Transitions
from rleval_nb.rollout.video import Camera
from rleval_nb.workers.building import build_setup


def _played_again(reason: str) -> Finding:
    text = f"The episodes were played again, because {reason}. Any Monitor or recorder in the env has seen some twice."
    return Finding("played-again", text, is_note=True)


class Runner:
    """Plays one task. In a process or a Ray actor it has no ``sharing``."""

    def __init__(self, config: WorkerConfig, sharing: Sharing | None) -> None:
        self._config, self._draws = config, Draws(owns_process=sharing is None)
        self._instances = Instances(config.env, self._draws, is_env=is_env, sharing=sharing)
        self._instances.reset_options = config.reset_options
        self._setup: Setup | None = None
        self._schedule = Schedule()
        self._remedies: dict[Remedy, Finding] = {}

    @property
    def beats(self) -> int:
        return self._instances.beats

    def close(self) -> None:
        self._setup = None
        self._instances.close()

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        if self._draws.owns_process:
            return self._with_remedies(job, on_episode, is_cancelled)

        def meanwhile() -> None:
            self._instances.beats += 1  # waiting for the compiler is no hang
            if is_cancelled():
                raise Cancelled

        play = partial(self._with_remedies, job, on_episode, is_cancelled)
        outcome, was_overlapped = compiling.apart(play, meanwhile, self.close)
        outcome.findings += [_played_again("torch.compile was at work meanwhile")] if was_overlapped else []
        return outcome

    def _note_of_another_way(self) -> list[Finding]:
        has_recorder = self._setup is not None and self._setup.layout.has_recorder
        return [_played_again("a check called for another way")] if has_recorder else []

    def _with_remedies(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        notes, was_taken, may_join = list[Finding](), False, self._instances.may_join
        while True:
            try:
                outcome = self._attempt(job, on_episode, is_cancelled)
                outcome.findings += notes
                return outcome
            except Taken:
                if was_taken:
                    raise
                was_taken = True
                self.close()
            except Rerouted as rerouted:
                notes = self._note_of_another_way()
                if rerouted.rebuilds:
                    self.close()
            except Remedied as remedied:
                notes = self._note_of_another_way()
                assert remedied.remedy not in self._remedies
                self._remedies[remedied.remedy] = remedied.note
                if remedied.remedy is not Remedy.PLAY_ALONE:
                    self.close()
            except BaseException:
                self._instances.may_join = may_join  # joining was not to blame
                raise

    def _attempt(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        isolated = self._draws.isolated(job.settings.exploration_type, self._config.aggregates_log_probs)
        try:
            with np.errstate(all="ignore"), isolated, self._draws.keeping_seeds(), ExitStack() as cleanup:
                cleanup.callback(self._instances.release)
                self._instances.is_cancelled = is_cancelled
                config = self._config.for_job(job)
                is_other = self._setup and (self._setup.config.recorded != config.recorded or self._instances.is_stale)
                if is_other or self._instances.vec_wrappers != job.contents.vec_wrappers:
                    self.close()
                self._instances.vec_wrappers = job.contents.vec_wrappers
                self._setup = self._setup or self._set_up(config)
                try:
                    return self._run(self._setup, job, on_episode, cleanup)
                except Exception:
                    if not self._instances.has_joined:
                        raise
                self._instances.may_join = False  # the user's code was only ever meant for a batch of one
                raise Rerouted(rebuilds=True)
        except (EvaluationError, Cancelled, Remedied, Rerouted):
            raise
        except BaseException as error:
            try:
                self.close()  # an env that raised may be broken
            except Exception as second:
                error.add_note(f"Closing the envs then raised {message_of(second)}")
            raise

    def _set_up(self, config: WorkerConfig) -> Setup:
        setup, findings = build_setup(config, self._instances, self._remedies)
        checks = [check() for check in CHECKS]
        self._findings = findings + [f for check in checks for f in attempt(check, partial(check.on_setup, setup))]
        return setup

    def _freeze(self, setup: Setup, job: Job) -> Match:
        contents, env = job.contents, self._instances.first
        has_training = contents.sources.get("statistics") == "train_env"
        match = match_statistics(env, contents.statistics, contents.states, has_training, contents.unreached)
        statistics = by_model(match.applied)
        affines = {
            model_id: {key: s.affine for key, s in found.items() if (model_id, key) not in setup.rewards.bypassed}
            for model_id, found in statistics.items()
        }
        loaded = self._instances.freeze(
            Frozen(
                statistics, affines, contents.states, setup.rewards.taps, Remedy.REAL_TRANSFORMS not in self._remedies
            )
        )
        for model_id in contents.states.keys() - loaded - statistics.keys():
            known = ", ".join(f"'{layer.model_id}' ({layer.name})" for layer in setup.layout.layers) or "none"
            raise misfit(model_id, f"weights_dict names '{model_id}', which the evaluation env lacks. It has: {known}.")
        return match

    def _path(self, setup: Setup, job: Job) -> dict[str, object]:
        if setup.obstacle is not None:
            return {"path": "general", "path_reason": setup.obstacle}
        reasons = setup.why_alone(job), setup.envs.path_reason, setup.agent.path_reason
        reason = ", and ".join(filter(None, reasons)) or None
        return {"path": "fast env" if reason else "fast", "path_reason": reason}

    def _inspection(self, setup: Setup, job: Job, match: Match) -> Inspection | None:
        if job.replay is not None:
            return None
        played = replace(job.settings, seed=0, num_trajectories=0), setup.config.recorded, tuple(self._remedies)
        loaded = [(each.model_id, each.kind, each.key) for each in match.applied], sorted(job.contents.states)
        return Inspection(CHECKS, setup, job, self._schedule, (setup.layout.description, played, loaded))

    def _run(self, setup: Setup, job: Job, on_episode: OnEpisode, cleanup: ExitStack) -> Outcome:
        config, instances, layout, envs, cap = setup.config, self._instances, setup.layout, setup.envs, setup.cap(job)
        if job.repeats is not None and job.replay is None and job.repeats["env"] != layout.description:
            raise EvaluationError(
                f"That result is from the env {job.repeats['env']}, and this evaluator's is {layout.description}. "
                "Confirm it with an evaluator of its own env, or score it here with evaluate(run.snapshot(result))."
            )
        if job.repeats is not None and job.repeats.get("reset_options") != config.recorded_options:
            theirs, own = job.repeats.get("reset_options"), config.recorded_options
            raise EvaluationError(
                f"That result was played with reset_options={theirs}, and this evaluator has {own}. "
                "Use an evaluator with the same ones."
            )
        start = time.perf_counter()
        loading = cleanup.enter_context(setup.agent.playing(job.contents.policy, job.settings.exploration_type))
        try:
            match = self._freeze(setup, job)
        except Exception as error:
            vars(error).setdefault(BLAMES_STATISTICS, "env")
            raise
        size, rows_run_apart = setup.batch_size(job)
        probes, inspection = inputs.probes(layout, match.applied), self._inspection(setup, job, match)
        steps = Transitions(envs.specs.reward_dtype) if config.keeps_steps else None
        camera = None if job.replay is None else Camera(envs, job.replay % size, job.replay_length, cleanup)
        watchers = inspection.observers if inspection else []
        wanted = {} if camera else config.info_metrics
        figures = InfoMetrics(wanted, envs.infos, lambda: bool(config.success_key) and not loop.rules.saw_success)
        optional = (steps, camera, figures if wanted or config.success_key else None)
        loop: EnvironmentLoop = setup.loop(job, [*probes.values(), *filter(None, optional), *watchers])
        has_dumps = config.dump_video and any(layer.dumps for layer in layout.layers)
        dumps, episodes = has_dumps and job.share[0] == 0 and job.replay is None, []
        if has_dumps:
            recorders.clear(instances.first)
        with recorders.hidden(instances.first, has_dumps and not dumps, wrappers=False):
            for first, live in job.rounds(size, rows_run_apart):
                for episode in loop.play(first, live):
                    episodes.append(episode)
                    on_episode(episode.index, episode.total, episode.length)
                played = [each for each in episodes[-len(live) :] if each.index >= first]
                figures.hand_over(played, first, len(live))
                if steps is not None:
                    steps.hand_over(played, first, cap)
        seeding = "each episode" if layout.seeds_each_row else f"whole batches of {size}"
        outcome = Outcome(
            settings={"env": layout.description, "seeding": seeding},
            provenance={**self._path(setup, job), "batch_size": size, "device": str(setup.agent.device)},
            statistics=match.applied,
            findings=[*self._findings, *loading, *match.findings, *self._remedies.values()],
            episodes=sorted(episodes, key=lambda episode: episode.index),
            inputs={key: probe.moments for key, probe in probes.items()},
            saw_success=loop.rules.saw_success,
            saw_metrics=figures.seen,
            entries=figures.offered,
            recording=camera.finish(episodes[0]) if camera else None,
        )
        if inspection and episodes:
            inspection.conclude(outcome)
        outcome.slowest = costs.slowest(instances.seconds, time.perf_counter() - start)
        if dumps:
            recorders.dump(instances.first, job.step)
        instances.built_vmas = False
        return outcome
