"""Runs jobs on one worker, keeping its envs and its policy between them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torchrl.envs import EnvBase
from torchrl.record import VideoRecorder

from rleval_nb.adapters import envs, torch_internals
from rleval_nb.errors import Cancelled, EvaluationError
from rleval_nb.findings import Finding
from rleval_nb.records import is_reward
from rleval_nb.rollout import cautions, freezing, general
from rleval_nb.rollout.actor import Actor, Memory
from rleval_nb.rollout.batch import Batch
from rleval_nb.rollout.episodes import Probe, Rules, plan_rounds, play
from rleval_nb.rollout.fast.batch import FastPath
from rleval_nb.rollout.inputs import MAX_FEATURES, Moments
from rleval_nb.rollout.isolation import Draws, Stream
from rleval_nb.rollout.job import Job, OnEpisode, Outcome, WorkerConfig
from rleval_nb.rollout.layout import Layout, describe, follow
from rleval_nb.rollout.pool import EnvPool
from rleval_nb.rollout.rewards import RewardPlan, plan_rewards
from rleval_nb.rollout.stage import Entries, Stage
from rleval_nb.rollout.video import Camera
from rleval_nb.snapshot import references
from rleval_nb.snapshot.matching import match_statistics
from rleval_nb.snapshot.snapshot import by_model
from rleval_nb.snapshot.statistics import Statistics, read_env

ENDLESS_STEPS = 10_000  # the cap where nothing else gives one


@dataclass(frozen=True)
class _Setup:
    """What stays the same from job to job."""

    layout: Layout
    entries: Entries
    actor: Actor
    memory: Memory
    rewards: RewardPlan
    fast: FastPath
    findings: list[Finding]


def _recorders(env: Any) -> list[VideoRecorder]:
    return [layer.target for layer in envs.unwrap(env).layers if isinstance(layer.target, VideoRecorder)]


def _probes(layout: Layout, statistics: list[Statistics]) -> dict[Any, Probe]:
    probes = {}
    for each in statistics:
        shape = each.affine.loc.shape
        place = follow(layout, each.model_id, each.out_key)
        if place and not is_reward(each.key) and each.affine.loc.size <= MAX_FEATURES:
            key, offset = place
            if offset is None or shape:
                columns = None if offset is None else slice(offset, offset + shape[-1])
                probes[each.model_id, each.key] = Probe(key, columns, shape, Moments(each.affine.loc.size))
    return probes


class Runner:
    def __init__(
        self, config: WorkerConfig, owns_process: bool, is_training_env: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self._config = config
        self._draws = Draws(owns_process)
        self._pool = EnvPool(config.env, self._draws, is_training_env)
        self._setup: _Setup | None = None

    def close(self) -> None:
        self._setup = None
        self._pool.close()

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        try:
            with ExitStack() as cleanup:
                cleanup.enter_context(np.errstate(all="ignore"))
                cleanup.enter_context(
                    self._draws.isolated(job.settings.exploration_type, self._config.aggregates_log_probs)
                )
                cleanup.callback(self._pool.release)
                setup = self._setup = self._setup or self._set_up()
                cleanup.callback(setup.actor.finish)
                aggregates = (
                    None if setup.actor.module is None else torch_internals.log_prob_aggregation(setup.actor.module)
                )
                if aggregates not in (None, self._config.aggregates_log_probs):
                    cleanup.enter_context(self._draws.isolated(job.settings.exploration_type, bool(aggregates)))
                return self._run(setup, job, on_episode, is_cancelled, cleanup)
        except (EvaluationError, Cancelled):
            raise
        except BaseException:
            self.close()  # an env that raised may be broken
            raise

    def _set_up(self) -> _Setup:
        config, pool = self._config, self._pool
        held = [] if pool.is_borrowed else references.reachable(config.env)
        layout = describe(pool.first)
        entries = Entries.of(pool.specs)
        with self._draws.using(Stream(0)), self._draws.guarding_seeds():
            actor = Actor(config, lambda: pool.first if isinstance(pool.first, EnvBase) else pool.specs)
        rewards = plan_rewards(layout, config.reward_keys, entries.rewards, actor.in_keys)
        findings = [*rewards.findings, *actor.findings, *cautions.about_live_modules(pool.first, held)]
        if not self._draws.owns_process:
            findings += cautions.about_generators(pool.first, actor.policy, None if pool.is_borrowed else config.env)
        fast = FastPath(pool)
        return _Setup(layout, entries, actor, Memory(actor, entries.observations), rewards, fast, findings)

    def _freeze(self, setup: _Setup, job: Job, findings: list[Finding]) -> tuple[list[Statistics], freezing.Frozen]:
        contents = job.contents
        slots = read_env(self._pool.first, "env", "evaluation env").statistics
        has_training = contents.sources.get("statistics") == "train_env"
        match = match_statistics(slots, contents.statistics, contents.states, has_training, contents.unreached)
        findings += match.findings
        statistics = by_model(match.applied)
        affines = {
            model_id: {key: s.affine for key, s in found.items() if (model_id, key) not in setup.rewards.bypassed}
            for model_id, found in statistics.items()
        }
        frozen = freezing.Frozen(statistics, affines, contents.states, setup.rewards.taps)
        loaded = freezing.install(self._pool.first, "env", frozen) | statistics.keys()
        for model_id in contents.states.keys() - loaded:
            known = ", ".join(f"'{layer.model_id}' ({layer.name})" for layer in setup.layout.layers) or "none"
            raise EvaluationError(f"weights_dict names '{model_id}', which the evaluation env lacks. It has: {known}.")
        return match.applied, frozen

    def _batch(self, setup: _Setup, job: Job, stage: Stage, frozen: freezing.Frozen) -> tuple[Batch, int, bool]:
        """The batch, its width, and whether each row has an env to itself."""
        pool = self._pool
        ready = {id(pool.first)}

        def take(count: int) -> list[Any]:
            taken = pool.take(count, stage.check_cancelled)
            for env in taken:
                if id(env) not in ready:
                    ready.add(id(env))
                    freezing.install(env, "env", frozen)
            return taken

        rows = pool.rows_per_env
        if rows is not None:
            width = rows
        elif setup.fast.is_stateless:
            width = job.settings.batch_size
        else:
            # A recorder expects whole episodes, one after the other.
            width = (
                job.settings.batch_size
                if job.settings.batch_size > 1 and not _recorders(pool.first) and pool.can_grow()
                else 1
            )
        if setup.fast.obstacle is None:
            return setup.fast.batch(stage, frozen, take, job.settings.exploration_type), width, rows is None
        if rows is not None:
            return general.Batched(stage, pool.as_torchrl(pool.first)), width, False
        if setup.fast.is_stateless:
            return general.Stateless(stage, width, pool.first), width, False
        return general.Copies(stage, width, lambda n: [pool.as_torchrl(env) for env in take(n)]), width, True

    def _run(
        self, setup: _Setup, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool], cleanup: ExitStack
    ) -> Outcome:
        config, layout, pool = self._config, setup.layout, self._pool
        findings = [*setup.findings, *setup.actor.load(job.contents.policy)]
        statistics, frozen = self._freeze(setup, job, findings)
        stage = Stage(
            setup.actor,
            setup.memory,
            setup.entries,
            setup.rewards,
            self._draws,
            general.flag_keys(setup.entries.dones),
            config.done_keys or (),
            config.success_key,
            config.keeps_steps,
            is_cancelled,
            ends_with_placeholder=any(layer.resets_itself for layer in layout.layers),
        )
        batch, width, rows_run_apart = self._batch(setup, job, stage, frozen)
        probes = _probes(layout, statistics)
        cap = job.settings.max_steps or (None if layout.has_cap else ENDLESS_STEPS)
        rules = Rules(setup.rewards.keys, cap, layout.seeds_each_row, config.keeps_steps, list(probes.values()))
        camera = None
        if job.replay is not None:
            row = job.replay % width
            camera = Camera(batch, row, 0 if pool.rows_per_env is None else row, job.replay_length, cleanup)
            rules = replace(rules, watch=camera.watch)
        if config.dump_video:
            for recorder in _recorders(pool.first):
                recorder.obs = []  # frames of an evaluation that did not finish

        episodes = []
        for this_round in plan_rounds(job, width, rows_run_apart):
            setup.actor.start_round()
            for episode in play(batch, this_round, job.settings.seed, rules):
                episodes.append(episode)
                on_episode(episode.index, episode.total, episode.length)
        episodes.sort(key=lambda episode: episode.index)

        if config.dump_video and job.share[0] == 0 and job.replay is None:
            for recorder in _recorders(pool.first):
                recorder.dump(step=job.step)
        seeding = "each episode" if layout.seeds_each_row else f"whole batches of {width}"
        provenance = {**setup.fast.provenance(), "batch_size": width, "device": str(setup.actor.device)}
        outcome = Outcome({"env": layout.description, "seeding": seeding}, provenance, statistics, findings, episodes)
        outcome.inputs = {key: probe.moments for key, probe in probes.items()}
        outcome.saw_success = stage.saw_success
        outcome.video = camera.finish() if camera else None
        findings += [*pool.findings, *cautions.about_outcome(job, outcome, setup.rewards.keys, cap)]
        pool.findings.clear()
        if self._draws.undid_seeding and not self._draws.owns_process:
            findings.append(cautions.UNDID_SEEDING)
        return outcome
