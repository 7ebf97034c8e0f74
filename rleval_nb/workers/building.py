"""Puts a worker's envs and agent together."""

from collections.abc import Collection
from dataclasses import replace

from rleval_nb.adapters import references, sb3
from rleval_nb.adapters.isolation import Stream
from rleval_nb.agents import registry as agents
from rleval_nb.agents.base import Context
from rleval_nb.agents.copying import from_factory
from rleval_nb.envs.instances import Instances
from rleval_nb.envs.layout import describe
from rleval_nb.envs.registry import open_batch
from rleval_nb.envs.rewards import plan_rewards
from rleval_nb.envs.traits import read_traits
from rleval_nb.errors import EvaluationError
from rleval_nb.records import Finding, is_reward
from rleval_nb.rollout.job import WorkerConfig
from rleval_nb.rollout.setup import Remedy, Setup


def build_setup(
    config: WorkerConfig, instances: Instances, remedies: Collection[Remedy]
) -> tuple[Setup, list[Finding]]:
    draws, findings, shared = instances.draws, list[Finding](), references.reachable(config.policy_factory)
    held = [] if instances.is_borrowed else references.reachable(config.env)
    instances.wants_gymnasium = config.agent is not None and config.agent.takes_gymnasium
    with instances.logs.guarding():  # a batched env builds its own only now
        layout, view = describe(instances.first), instances.view
    if Remedy.REAL_TRANSFORMS in remedies:
        instances.obstacle = "a shortcut gave other values than its real transform"
        layers = (
            replace(each, substitutable=all(map(is_reward, each.in_keys))) if each.substitutable else each
            for each in layout.layers
        )
        layout = replace(layout, layers=tuple(layers))
    with draws.using(Stream(0)), sb3.sparing_generators(), draws.guarding_seeds():
        if config.policy_factory is None:
            kind, policy = config.agent, config.agent and config.agent.copy(config.policy)
        else:
            policy, findings = from_factory(config.policy_factory, view, shared)
            kind = agents.kind_of(policy)
    if kind is None:
        raise EvaluationError(f"policy_factory returned a {type(policy).__name__}. Return a module or a callable.")
    instances.wants_gymnasium = kind.takes_gymnasium
    envs, obstacle = open_batch(instances)
    context = Context(
        env=view,
        specs=envs.specs,
        has_mask_method=layout.has_mask_method,
        draws=draws,
        device=config.device,
        success_key=config.success_key,
        from_factory=config.policy_factory is not None,
        keeps_steps=config.keeps_steps,
        shared=shared,
    )
    agent = kind(policy, context)
    envs.provide(agent.extras)
    agent.may_take_shortcuts = Remedy.REAL_POLICY not in remedies
    rewards = plan_rewards(layout, config.reward_keys, envs.specs.rewards, agent.reads)
    instances.metered = rewards.keys if layout.may_change_rewards else None
    setup = Setup(
        config=config,
        envs=envs,
        obstacle=obstacle,
        layout=layout,
        agent=agent,
        rewards=rewards,
        captured_by_factory=held,
        traits=read_traits(instances.first) or (),
        remedies=remedies,
    )
    return setup, findings
