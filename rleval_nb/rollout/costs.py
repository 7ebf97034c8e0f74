"""Finds the part that takes most of an evaluation's time."""

from collections.abc import Mapping

ENV, POLICY = "the env", "the policy"


def slowest(seconds: Mapping[str, float], total: float) -> tuple[str | None, float]:
    """With its share, if that is over half. In ``seconds``, the env's include those of the transforms that it names."""
    parts = {name: value for name, value in seconds.items() if name not in (ENV, POLICY)}
    parts |= {ENV: seconds.get(ENV, 0.0) - sum(parts.values()), POLICY: seconds.get(POLICY, 0.0)}
    name = max(parts, key=parts.__getitem__)
    return (name, round(min(1.0, parts[name] / total), 2)) if parts[name] > total / 2 else (None, 0.0)
