"""Runs jobs where it is called, keeping its envs and its agent between them."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch

from rleval_nb.adapters import references
from rleval_nb.adapters.isolation import Draws, Stream
from rleval_nb.agents import registry as agents
from rleval_nb.agents.base import Context
from rleval_nb.agents.copying import from_factory
from rleval_nb.checks.base import Check
from rleval_nb.checks.registry import CHECKS
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.layout import describe
from rleval_nb.envs.registry import is_env, open_batch
from rleval_nb.envs.rewards import plan_rewards
from rleval_nb.errors import BLAMES_STATISTICS, Cancelled, EvaluationError, message_of, misfit
from rleval_nb.normalizers.freezing import Frozen
from rleval_nb.normalizers.matching import Match, match_statistics
from rleval_nb.normalizers.statistics import by_model
from rleval_nb.records import Finding
from rleval_nb.rollout import inputs
from rleval_nb.rollout.job import Job, OnEpisode, Outcome, WorkerConfig
from rleval_nb.rollout.setup import Setup
from rleval_nb.rollout.transitions import Transitions
from rleval_nb.rollout.video import Camera
from rleval_nb.workers.progress import Progress


class Runner:
    """The thread back end's Worker, and the inside of each process and Ray actor."""

    def __init__(
        self,
        config: WorkerConfig,
        *,
        owns_process: bool,
        init_fn: Callable[[], object] | None = None,
        is_training_env: Callable[[object], bool] = lambda _: False,
    ) -> None:
        self._config, self._init_fn, self._draws = config, init_fn, Draws(owns_process)
        self._instances = Instances(config.env, self._draws, is_env=is_env, is_training=is_training_env)
        self._setup: Setup | None = None

    def start(self) -> None:
        pass

    def progress(self) -> Progress:
        return Progress(self._instances.beats)

    def close(self) -> None:
        self._setup = None
        self._instances.close()

    def run(self, job: Job, on_episode: OnEpisode, is_cancelled: Callable[[], bool]) -> Outcome:
        torch.get_num_threads()  # until it asks, a new thread ignores set_num_threads and keeps every core busy
        if self._init_fn is not None:
            self._init_fn()
            self._init_fn = None
        isolated = self._draws.isolated(job.settings.exploration_type, self._config.aggregates_log_probs)
        try:
            with np.errstate(all="ignore"), isolated, ExitStack() as cleanup:
                cleanup.callback(self._instances.release)
                self._instances.is_cancelled = is_cancelled
                config = self._config.for_job(job)
                if self._setup is not None and self._setup.config.recorded != config.recorded:
                    self.close()
                self._setup = self._setup or self._set_up(config)
                return self._run(self._setup, job, on_episode, cleanup)
        except (EvaluationError, Cancelled):
            raise
        except BaseException as error:
            try:
                self.close()  # an env that raised may be broken
            except Exception as second:
                error.add_note(f"Closing the envs then raised {message_of(second)}")
            raise

    def _set_up(self, config: WorkerConfig) -> Setup:
        instances, findings = self._instances, list[Finding]()
        held = [] if instances.is_borrowed else references.reachable(config.env)
        layout, view = describe(instances.first), instances.view
        with self._draws.using(Stream(0)), self._draws.guarding_seeds():
            if config.policy_factory is None:
                kind, policy = config.agent, config.agent and config.agent.copy(config.policy)
            else:
                policy, findings = from_factory(config.policy_factory, view)
                kind = agents.kind_of(policy)
        if kind is None:
            raise EvaluationError(f"policy_factory returned a {type(policy).__name__}. Return a module or a callable.")
        envs, self._obstacle = open_batch(instances)
        context = Context(
            env=view,
            specs=envs.specs,
            device=config.device,
            success_key=config.success_key,
            from_factory=config.policy_factory is not None,
            keeps_steps=config.keeps_steps,
        )
        agent = kind(policy, context)
        rewards = plan_rewards(layout, config.reward_keys, envs.specs.rewards, agent.reads)
        setup = Setup(config=config, envs=envs, layout=layout, agent=agent, rewards=rewards, captured_by_factory=held)
        self._findings = [*rewards.findings, *findings, *(f for check in CHECKS for f in check().on_setup(setup))]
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
        loaded = self._instances.freeze(Frozen(statistics, affines, contents.states, setup.rewards.taps))
        for model_id in contents.states.keys() - loaded - statistics.keys():
            known = ", ".join(f"'{layer.model_id}' ({layer.name})" for layer in setup.layout.layers) or "none"
            raise misfit(model_id, f"weights_dict names '{model_id}', which the evaluation env lacks. It has: {known}.")
        return match

    def _path(self, setup: Setup) -> dict[str, object]:
        if self._obstacle is not None:
            return {"path": "general", "path_reason": self._obstacle}
        if slow := ", ".join(dict.fromkeys(setup.agent.slow_parts)):
            return {"path": "fast env", "path_reason": f"part of the policy runs in torch: {slow}"}
        return {"path": "fast", "path_reason": None}

    def _run(self, setup: Setup, job: Job, on_episode: OnEpisode, cleanup: ExitStack) -> Outcome:
        config, instances, layout, envs, cap = setup.config, self._instances, setup.layout, setup.envs, setup.cap(job)
        if job.repeats is not None and job.replay is None and job.repeats["env"] != layout.description:
            raise EvaluationError(
                f"That result is from the env {job.repeats['env']}, and this evaluator's is {layout.description}. "
                "Confirm it with an evaluator of its own env, or score it here with evaluate(run.snapshot(result))."
            )
        loading = cleanup.enter_context(setup.agent.playing(job.contents.policy, job.settings.exploration_type))
        try:
            match = self._freeze(setup, job)
        except Exception as error:
            vars(error).setdefault(BLAMES_STATISTICS, "env")
            raise
        size, rows_run_apart = envs.batch_size(job.settings.batch_size)
        probes, checks = inputs.probes(layout, match.applied), [check() for check in CHECKS]
        steps = Transitions() if config.keeps_steps else None
        camera = None if job.replay is None else Camera(instances.first, job.replay % size, job.replay_length, cleanup)
        loop = setup.loop(job, [*probes.values(), *filter(None, (steps, camera)), *filter(Check.watches_steps, checks)])
        recorders = instances.recorders() if config.dump_video else []
        for recorder in recorders:
            recorder.obs = []  # frames of an evaluation that did not finish
        episodes = []
        for first, live in job.rounds(size, rows_run_apart):
            for episode in loop.play(first, live):
                episode.steps = steps and steps.of_row(episode.index - first, capped=episode.length == cap)
                episodes.append(episode)
                on_episode(episode.index, episode.total, episode.length)
        for recorder in recorders if job.share[0] == 0 and job.replay is None else ():
            recorder.dump(step=job.step)
        seeding = "each episode" if layout.seeds_each_row else f"whole batches of {size}"
        outcome = Outcome(
            settings={"env": layout.description, "seeding": seeding},
            provenance={**self._path(setup), "batch_size": size, "device": str(setup.agent.device)},
            statistics=match.applied,
            findings=[*self._findings, *loading, *match.findings],
            episodes=sorted(episodes, key=lambda episode: episode.index),
            inputs={key: probe.moments for key, probe in probes.items()},
            saw_success=loop.rules.saw_success,
            entries=list(envs.specs.observations),
            recording=camera.finish() if camera else None,
        )
        outcome.findings += [finding for check in checks for finding in check.on_rollout(setup, job, outcome)]
        instances.built_vmas = False
        return outcome
