"""Decides where in the stack of transforms each reward is read."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from rleval_nb.envs.layout import LayerInfo, Layout
from rleval_nb.records import Key, is_reward


@dataclass
class RewardPlan:
    keys: list[Key]
    taps: dict[Key, str] = field(default_factory=dict)  # read just before this layer, instead of at the end
    bypassed: set[tuple[str, Key]] = field(default_factory=set)  # running normalisers that let it through
    counted: list[LayerInfo] = field(default_factory=list)  # those that say they change it, before it is read


def _reaches_policy(layers: Sequence[LayerInfo], key: Key, policy_keys: Collection[Key]) -> bool:
    derived = {key}
    for layer in layers:
        if len(layer.in_keys) == len(layer.out_keys):
            derived |= {b for a, b in zip(layer.in_keys, layer.out_keys, strict=True) if a in derived}
        elif derived.intersection(layer.in_keys):
            derived.update(layer.out_keys)
    return not derived.isdisjoint(policy_keys)


def _plan_key(plan: RewardPlan, layers: Sequence[LayerInfo], key: Key, policy_keys: Collection[Key]) -> None:
    for position, layer in enumerate(layers):
        later = layers[position + 1 :]
        # Under a frame skip, a sum sees only some of the frames that a step is paid for.
        if layer.role == "sum" and key in layer.in_keys and not any(each.role == "skip" for each in later):
            # An unknown transform may change the reward without declaring it.
            if any(each.role == "other" or key in each.out_keys for each in later):
                plan.taps[key] = layer.model_id
            break
        if key not in layer.out_keys or layer.role == "carrier":
            continue
        if layer.role != "running":
            plan.counted.append(layer)
        elif layer.is_gym_wrapper:
            continue  # Gymnasium's is always bypassed
        elif layer.substitutable and not _reaches_policy(later, key, policy_keys):
            plan.bypassed.add((layer.model_id, key))
        else:
            plan.taps[key] = layer.model_id
            break


def plan_rewards(
    layout: Layout, wanted: Sequence[Key] | None, env_keys: Sequence[Key], policy_keys: Collection[Key]
) -> RewardPlan:
    plan = RewardPlan(list(wanted or (["reward"] if "reward" in env_keys else env_keys)))
    for key in plan.keys:
        _plan_key(plan, layout.layers, key, policy_keys)
        # The reward may have had another name when a normaliser saw it.
        for position, layer in enumerate(layout.layers):
            for old in (old for old, (new, _) in layer.moves.items() if new == key and is_reward(old)):
                earlier = RewardPlan([old])
                _plan_key(earlier, layout.layers[:position], old, ())
                plan.bypassed |= earlier.bypassed
                plan.counted += earlier.counted
    return plan
