"""Whether the return is the sum of the task's own rewards, over one whole game."""

import math
from collections.abc import Iterator

from rleval_nb.checks.base import Check
from rleval_nb.records import Finding
from rleval_nb.rollout.episodes import Episode
from rleval_nb.rollout.job import Job, Outcome
from rleval_nb.rollout.setup import Setup


def _declared(setup: Setup) -> list[str]:
    return [f"{layer.name} at {layer.model_id}" for layer in setup.rewards.counted]


def _transforms(setup: Setup) -> list[str]:
    """Those that may have changed what left the last wrapper."""
    layers = [each for each in setup.layout.layers if not each.is_gym_wrapper]
    suspects = [each for each in layers if each in setup.rewards.counted or each.is_own]
    return [f"{each.name} at {each.model_id}" for each in suspects or layers if not each.passes_rewards]


def _changers(setup: Setup, episode: Episode) -> dict[str, bool]:
    """The layers that changed this return, each with whether a recorder outside it has made that the task's reward."""
    if (account := episode.account) is None or not account.paid or math.isnan(account.paid[-1].total):
        return dict.fromkeys(_declared(setup), False)
    is_recorded = account.recorder is not None
    found = {each.name: is_recorded and not each.is_reward_wrapper for each in account.changers()}
    if not is_recorded and account.differ(episode.total, account.paid[-1].total):
        found |= dict.fromkeys(_transforms(setup) or ["a transform"], False)
    return found


class Returns(Check):
    codes, title = ("changed-reward", "recorded-return", "whole-game", "vector-reward"), "The return is the task's"

    def on_rollout(self, setup: Setup, job: Job, outcome: Outcome) -> Iterator[Finding]:
        episodes = outcome.episodes
        accounts = [each.account for each in episodes if each.account is not None]
        changers = {name: is_meant for each in episodes for name, is_meant in _changers(setup, each).items()}
        if names := ", ".join(name for name, is_meant in changers.items() if not is_meant):
            text = f"The returns include reward clipping, scaling or shaping: {names}. For the task's own reward, "
            text += "switch it off in the evaluation env, or put a RewardSum or a RecordEpisodeStatistics before it."
            yield Finding("changed-reward", text)
        elif changers:
            text = f"The returns include what {', '.join(changers)} does to the reward, as the env's own statistics do."
            yield Finding("changed-reward", text, is_note=True)
        if switches := setup.layout.switches:
            text = f"The env itself was built with {', '.join(f'{name}=True' for name in switches)}, so the returns "
            yield Finding("changed-reward", f"{text}are not the game's score. Build the evaluation env with False.")
        if recorder := next((each.account.recorder for each in episodes if each.is_recorded and each.account), None):
            text = f"The returns are those of the env's {recorder.name}. The layers outside it give other rewards."
            yield Finding("recorded-return", text, is_note=True)
        if wrapper := next((each.life_wrapper for each in accounts if each.life_wrapper), None):
            text = f"{wrapper} ends an episode at a lost life. Each episode here is a whole game."
            yield Finding("whole-game", text, is_note=True)
        for key in setup.rewards.keys if episodes else ():
            if isinstance(key, str) and len(parts := episodes[0].agent_returns.get(key, ())) > 1:
                text = f"'{key}' has {len(parts)} components. The return is their mean."
                yield Finding("vector-reward", f"{text} To weigh them otherwise, make the reward a number in the env.")
