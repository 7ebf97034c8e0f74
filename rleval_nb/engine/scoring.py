"""Turns what the workers sent into an evaluation record."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters import compiling
from rleval_nb.adapters.fingerprints import checksum
from rleval_nb.adapters.isolation import Draws
from rleval_nb.checks.base import Check
from rleval_nb.checks.inspection import attempt, verdicts
from rleval_nb.checks.registry import CHECKS
from rleval_nb.engine.python_warnings import warnings_as_notes
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.normalizers.registry import kind_named
from rleval_nb.records import EPISODE, SUCCESS_FIELDS, Evaluation, Finding, Normalizer, key_label
from rleval_nb.result import BUILT_IN_METRICS, SUCCESS_RATES, all_metrics
from rleval_nb.rollout.job import Configs, Job, Outcome, WorkerConfig
from rleval_nb.rollout.transitions import padded
from rleval_nb.run.history import History


def _final_rates(outcome: Outcome) -> dict[str, float]:
    """Of each flag, over the episodes that ended with it."""
    flags = [episode.final_info for episode in outcome.episodes]
    names = dict.fromkeys(name for each in flags for name in each if name not in outcome.saw_metrics)
    return {name: float(np.mean([each[name] for each in flags if name in each])) for name in names}


def _new_checks() -> list[Check]:
    return [check() for check in CHECKS]


def _refuse_unseen(config: WorkerConfig, outcome: Outcome, appeared: set[str]) -> None:
    """``appeared`` takes in the earlier results: a policy that has become safe may give no cost at all."""
    unseen = [f"info_metrics' key {key!r}" for key in map(key_label, config.info_metrics) if key not in appeared]
    if config.success_key and not outcome.saw_success:
        unseen.insert(0, f"success_key={key_label(config.success_key)!r}")
    if unseen:
        raise EvaluationError(
            f"{unseen[0]} appeared neither among the env's entries nor in its info dicts. Check the name, and make the "
            f"env report it on failures too. It gives: {', '.join(map(repr, outcome.entries))}."
            + " Give a nested key as a tuple."
            * any("." in each for each in outcome.entries)
        )


@dataclass(frozen=True, kw_only=True)
class Scorer:
    configs: Configs
    backend: str
    metrics_fn: Callable[[TensorDictBase], Mapping[str, object]] | None
    feature_names: Mapping[str, tuple[str, ...]]
    log_prefix: str
    mute: frozenset[str]
    best_by: str
    checks: dict[str | None, list[Check]] = field(default_factory=lambda: defaultdict(_new_checks))  # by task
    appeared: dict[str | None, set[str]] = field(default_factory=lambda: defaultdict(set))  # info_metrics' keys

    def _metrics(self, config: WorkerConfig, job: Job, outcome: Outcome) -> dict[str, float]:
        if self.metrics_fn is None:
            return {}
        compiling.wait(bool)
        try:
            batch = padded([episode.steps for episode in outcome.episodes])
            with Draws(owns_process=False).isolated(job.settings.exploration_type, config.aggregates_log_probs):
                returned = dict(self.metrics_fn(batch).items())
        except Exception as error:
            text = f"metrics_fn failed, so this result has no custom metrics: {message_of(error)}"
            outcome.findings.append(Finding("metrics-failed", text))
            return {}
        taken = BUILT_IN_METRICS | (SUCCESS_RATES.keys() if config.success_key else set())
        taken |= set(map(key_label, config.info_metrics))
        metrics = {}
        for key, value in returned.items():
            name = "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
            try:
                number = value.item() if hasattr(value, "item") else value
                if name in taken:
                    raise ValueError("a built-in metric has that name")
                if not isinstance(number, int | float):
                    raise ValueError("it is not a number")
                metrics[name] = number
            except (ValueError, RuntimeError) as error:
                text = f"The metric '{name}' from metrics_fn was left out: {error}."
                outcome.findings.append(Finding("bad-metric", text))
        return metrics

    def _normalizers(self, outcome: Outcome) -> Iterator[Normalizer]:
        for each in outcome.statistics:
            kind, affine, label = kind_named(each.kind), each.affine.as_divisor(), key_label(each.key)
            names = self.feature_names.get(label)
            if names is not None and len(names) != affine.loc.size:
                text = f"feature_names has {len(names)} names for '{label}', which has {affine.loc.size} features."
                outcome.findings.append(Finding("bad-feature-names", text))
                names = None
            moments = outcome.inputs.get((each.model_id, each.key))
            own = kind.data_scale(each.raw, each.config)
            yield Normalizer(
                model_id=each.model_id,
                key=each.key,
                count=each.count,
                loc=affine.loc.copy(),
                scale=affine.scale.copy(),
                kind=each.kind,
                source=each.source,
                frozen_in_training=each.frozen and each.source != "evaluation env",
                floor=kind.floor(each.config),
                data_scale=None if own is None else own.astype(np.float32),
                inputs=moments.summary() if moments else None,
                feature_names=names,
                window=kind.window(each.config),
            )
        if unused := sorted(self.feature_names.keys() - {key_label(each.key) for each in outcome.statistics}):
            text = f"feature_names names {unused}, which no normaliser covers."
            outcome.findings.append(Finding("bad-feature-names", text, is_note=True))

    def check_best_by(self, draft: Evaluation, history: History, lost: Sequence[str | None]) -> None:
        """Raises for a key that never appears. A result that only happens to lack it stands, and comes last."""
        if (key := self.best_by) == "reward" or key in (found := all_metrics(draft)):
            return
        declared = {*draft.info, *(SUCCESS_RATES if draft.measures_success else ())}
        has_cause = any(text.endswith("[metrics-failed]") for text in draft.warnings)
        has_cause |= key in declared or any(key.startswith(f"{task}/") for task in lost)
        if not has_cause and not any(key in all_metrics(each) for each in reversed(history.evaluations)):
            cure = "For a success rate pass success_key=, and for a key of info pass info_metrics=."
            cure += " To go by the lowest, report its negative." * key.startswith("-")
            raise EvaluationError(
                f"best_by={key!r} is not among the result's keys: {', '.join(map(repr, found))}. {cure}"
            )

    def score(
        self, job: Job, outcome: Outcome, previous: Evaluation | None, checkpoint: str | None = None, **place: Any
    ) -> Evaluation:
        """``previous`` is an evaluation before it, if both have real training steps. ``place`` are more fields."""
        task = job.settings.task
        config, previous = self.configs[task].for_job(job), previous and previous.on_task(task)
        self.appeared[task].update(outcome.saw_metrics)
        _refuse_unseen(config, outcome, self.appeared[task])
        episodes, weights = outcome.episodes, job.contents.policy
        unmeasured = {name: [e.index for e in episodes if name in e.unmeasured] for name in SUCCESS_FIELDS}
        sources = ", ".join(dict.fromkeys(each.source for each in outcome.statistics)) or None
        provenance = {"weights": job.contents.sources["weights"], "statistics": sources, **outcome.provenance}
        provenance |= {"checkpoint": checkpoint} if checkpoint else {}
        if config.info_metrics:
            provenance["info_metrics"] = {key_label(key): how for key, how in config.info_metrics.items()}
        # Results of the first release have no entry for them, and their curve has to go on.
        options = {} if config.recorded_options is None else {"reset_options": config.recorded_options}
        with warnings_as_notes() as notes:
            draft = Evaluation(
                step=job.step,
                episodes=np.array([episode.record for episode in episodes], EPISODE),
                settings={**outcome.settings, **job.settings.recorded, **config.recorded, **options},
                provenance={**provenance, "backend": self.backend},
                agent_returns={g: np.stack([e.agent_returns[g] for e in episodes]) for g in episodes[0].agent_returns},
                metrics=_final_rates(outcome) | self._metrics(config, job, outcome),
                info={name: np.array([e.figures[name] for e in episodes]) for name in episodes[0].figures},
                task=task,
                normalizers=tuple(self._normalizers(outcome)),
                log_prefix=self.log_prefix,
                time=time.time(),
                seconds=outcome.seconds,
                slowest_part=outcome.slowest[0],
                slowest_share=outcome.slowest[1],
                unmeasured={name: indices for name, indices in unmeasured.items() if indices},
                weights_checksum=checksum(numbers) if weights and (numbers := weights.numbers()) else None,
                **place,
            )
            checks = self.checks[task]
            checked = [f for check in checks for f in attempt(check, partial(check.on_result, draft, previous))]
        findings = dict.fromkeys([*job.contents.findings, *outcome.findings, *notes, *checked])
        draft = replace(
            draft, provenance={**draft.provenance, "checks": verdicts(CHECKS, outcome.checked, [*findings])}
        )
        heard = [finding for finding in findings if finding.code not in self.mute]
        warnings = tuple(str(finding) for finding in heard if not finding.is_note)
        return replace(draft, warnings=warnings, notes=tuple(str(finding) for finding in heard if finding.is_note))


def episode_table(outcome: Outcome) -> TensorDictBase:
    """What TorchRL's evaluate_episodes returns."""
    episodes = np.array([episode.record for episode in outcome.episodes], EPISODE)
    return TensorDict(
        episode_reward=torch.tensor(episodes["return"].tolist(), dtype=torch.float32),
        episode_length=torch.tensor(episodes["length"].tolist()),
        truncated=torch.tensor(episodes["truncated"].tolist()),
        env_index=torch.arange(len(episodes)) % outcome.provenance["batch_size"],
        batch_size=[len(episodes)],
    )
