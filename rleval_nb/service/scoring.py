"""Turns what the workers sent into an evaluation record."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from rleval_nb.adapters.normalizers import KINDS
from rleval_nb.diagnosis import diagnose
from rleval_nb.errors import EvaluationError, message_of
from rleval_nb.records import EPISODE, Evaluation, Finding, Normalizer, key_label
from rleval_nb.result import BUILT_IN_METRICS, SUCCESS_RATES
from rleval_nb.rollout.isolation import Draws
from rleval_nb.rollout.job import Outcome
from rleval_nb.service.tasks import Task
from rleval_nb.snapshot.snapshot import Snapshot


def padded(episodes: Sequence[TensorDictBase]) -> TensorDictBase:
    """One batch named (episode, time), with TorchRL's mask of the real steps."""
    longest = max(map(len, episodes))
    rows = []
    for index, steps in enumerate(episodes):
        length = len(steps)
        # Repeating the last step works for every kind of entry. Tensors are then zeroed.
        row = steps[torch.arange(longest).clamp_max(length - 1)].clone()
        for value in row.values(True, True):
            if isinstance(value, torch.Tensor):
                value[length:] = 0
        row.set(("collector", "mask"), torch.arange(longest) < length)
        row.set(("collector", "traj_ids"), torch.full((longest,), index))
        rows.append(row)
    batch: Any = torch.stack(rows)
    batch.names = ["episode", "time"]
    return batch


@dataclass(frozen=True)
class Scorer:
    settings: Mapping[str, Any]  # besides those of the plan and the env
    provenance: Mapping[str, Any]
    metrics_fn: Callable[[TensorDictBase], Mapping[str, Any]] | None
    feature_names: Mapping[str, tuple[str, ...]]
    log_prefix: str
    aggregates_log_probs: bool

    def _metrics(self, task: Task, outcome: Outcome, findings: list[Finding]) -> dict[str, float]:
        if self.metrics_fn is None:
            return {}
        try:
            batch = padded([episode.steps for episode in outcome.episodes])
            with Draws(owns_process=False).isolated(task.plan.exploration_type, self.aggregates_log_probs):
                returned = dict(self.metrics_fn(batch).items())
        except Exception as error:
            findings.append(Finding(f"metrics_fn failed, so this result has no custom metrics: {message_of(error)}"))
            return {}
        taken = BUILT_IN_METRICS | (SUCCESS_RATES.keys() if self.settings["success_key"] else set())
        metrics = {}
        for key, value in returned.items():
            name = key if isinstance(key, str) else "/".join(map(str, key)) if isinstance(key, tuple) else str(key)
            try:
                number = value.item() if hasattr(value, "item") else value
                if name in taken:
                    raise ValueError("a built-in metric has that name")
                if not isinstance(number, int | float):
                    raise ValueError("it is not a number")
                metrics[name] = number
            except (ValueError, RuntimeError) as error:
                findings.append(Finding(f"The metric '{name}' from metrics_fn was left out: {error}."))
        return metrics

    def _normalizers(self, outcome: Outcome, findings: list[Finding]) -> list[Normalizer]:
        normalizers = []
        for each in outcome.statistics:
            kind, affine, label = KINDS[each.kind], each.affine.as_divisor(), key_label(each.key)
            names = self.feature_names.get(label)
            if names is not None and len(names) != affine.loc.size:
                text = f"feature_names has {len(names)} names for '{label}', which has {affine.loc.size} features."
                findings.append(Finding(text))
                names = None
            moments = outcome.inputs.get((each.model_id, each.key))
            own = kind.data_scale(each.raw, each.config)
            normalizers.append(
                Normalizer(
                    each.model_id,
                    each.key,
                    each.count,
                    affine.loc.copy(),
                    affine.scale.copy(),
                    each.kind,
                    each.source,
                    each.frozen and each.source != "evaluation env",
                    kind.floor(each.config),
                    None if own is None else own.astype(np.float32),
                    moments.summary() if moments else None,
                    names,
                )
            )
        if unused := sorted(self.feature_names.keys() - {key_label(each.key) for each in normalizers}):
            findings.append(Finding(f"feature_names names {unused}, which no normaliser covers.", quiet=True))
        return normalizers

    def score(
        self, task: Task, outcome: Outcome, findings: list[Finding], seconds: float, previous: Evaluation | None
    ) -> Evaluation:
        assert isinstance(task.snapshot, Snapshot)
        contents = task.snapshot._contents
        if (key := self.settings["success_key"]) and not outcome.saw_success:
            raise EvaluationError(
                f"success_key={key!r} appeared neither among the env's entries nor in its info dicts. "
                "Check the name, and make the env report it on failures too."
            )
        findings = [*contents.findings, *outcome.findings, *findings]
        metrics = self._metrics(task, outcome, findings)
        normalizers = self._normalizers(outcome, findings)
        advances = previous and not (previous.counted or task.counted or contents.sources["weights"] == "snapshot")
        findings += diagnose(normalizers, task.step, previous if advances and not task.confirms else None)
        findings = list(dict.fromkeys(findings))
        sources = ", ".join(dict.fromkeys(each.source for each in normalizers)) or None
        episodes = outcome.episodes
        return Evaluation(
            step=task.step,
            episodes=np.array([episode.record for episode in episodes], EPISODE),
            settings={**outcome.settings, **task.plan.settings, **self.settings},
            provenance={
                "weights": contents.sources["weights"],
                "statistics": sources,
                **outcome.provenance,
                **self.provenance,
            },
            agent_returns={g: np.stack([e.agent_returns[g] for e in episodes]) for g in episodes[0].agent_returns},
            metrics=metrics,
            normalizers=tuple(normalizers),
            warnings=tuple(finding.text for finding in findings if not finding.quiet),
            notes=tuple(finding.text for finding in findings if finding.quiet),
            counted=task.counted,
            confirms=task.confirms.id if task.confirms else None,
            log_prefix=self.log_prefix,
            time=time.time(),
            seconds=seconds,
        )


def as_evaluated(snapshot: Snapshot, outcome: Outcome, step: int) -> Snapshot:
    """The snapshot with exactly the statistics that were applied, addressed by key to fit any env."""
    contents = snapshot._contents
    constant = ("evaluation env", None)
    statistics = tuple(replace(s, addressed=False) for s in outcome.statistics if (s.source, s.count) != constant)
    covered = {each.model_id for each in outcome.statistics}
    states = {model_id: state for model_id, state in contents.states.items() if model_id not in covered}
    return Snapshot(replace(contents, statistics=statistics, states=states), step)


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
