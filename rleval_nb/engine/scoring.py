"""Turns what the workers sent into an evaluation record."""

import time
from collections.abc import Callable, Iterator, Mapping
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
from rleval_nb.result import BUILT_IN_METRICS, SUCCESS_RATES
from rleval_nb.rollout.job import Job, Outcome, WorkerConfig
from rleval_nb.rollout.transitions import padded


def _final_rates(outcome: Outcome) -> dict[str, float]:
    """Of each flag, over the episodes that ended with it."""
    flags = [episode.final_info for episode in outcome.episodes]
    names = dict.fromkeys(name for each in flags for name in each)
    return {name: float(np.mean([each[name] for each in flags if name in each])) for name in names}


@dataclass(frozen=True, kw_only=True)
class Scorer:
    config: WorkerConfig
    backend: str
    metrics_fn: Callable[[TensorDictBase], Mapping[str, object]] | None
    feature_names: Mapping[str, tuple[str, ...]]
    log_prefix: str
    mute: frozenset[str]
    checks: list[Check] = field(default_factory=lambda: [check() for check in CHECKS])

    def _metrics(self, job: Job, outcome: Outcome) -> dict[str, float]:
        if self.metrics_fn is None:
            return {}
        compiling.wait(bool)
        try:
            batch = padded([episode.steps for episode in outcome.episodes])
            with Draws(owns_process=False).isolated(job.settings.exploration_type, self.config.aggregates_log_probs):
                returned = dict(self.metrics_fn(batch).items())
        except Exception as error:
            text = f"metrics_fn failed, so this result has no custom metrics: {message_of(error)}"
            outcome.findings.append(Finding("metrics-failed", text))
            return {}
        taken = BUILT_IN_METRICS | (SUCCESS_RATES.keys() if self.config.for_job(job).success_key else set())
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

    def score(self, job: Job, outcome: Outcome, previous: Evaluation | None, **place: Any) -> Evaluation:
        """``previous`` is an evaluation before it, if both have real training steps. ``place`` are more fields."""
        config = self.config.for_job(job)
        if (key := config.success_key) and not outcome.saw_success:
            entries = ", ".join(f"'{key_label(each)}'" for each in outcome.entries)
            raise EvaluationError(
                f"success_key={key_label(key)!r} appeared neither among the env's entries nor in its info dicts. "
                f"Check the name, and make the env report it on failures too. It gives: {entries}."
            )
        episodes, weights = outcome.episodes, job.contents.policy
        unmeasured = {name: [e.index for e in episodes if name in e.unmeasured] for name in SUCCESS_FIELDS}
        sources = ", ".join(dict.fromkeys(each.source for each in outcome.statistics)) or None
        provenance = {"weights": job.contents.sources["weights"], "statistics": sources, **outcome.provenance}
        with warnings_as_notes() as notes:
            draft = Evaluation(
                step=job.step,
                episodes=np.array([episode.record for episode in episodes], EPISODE),
                settings={**outcome.settings, **job.settings.recorded, **config.recorded},
                provenance={**provenance, "backend": self.backend},
                agent_returns={g: np.stack([e.agent_returns[g] for e in episodes]) for g in episodes[0].agent_returns},
                metrics=_final_rates(outcome) | self._metrics(job, outcome),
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
            checked = [f for check in self.checks for f in attempt(check, partial(check.on_result, draft, previous))]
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
