"""The episodes that RecordEpisodeStatistics or a Monitor reports in an ``info``."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from rleval_nb.adapters.living import instances_of
from rleval_nb.adapters.torch_internals import as_array
from rleval_nb.envs.reward_routes import UNKNOWN
from rleval_nb.snapshot.training import Training
from rleval_nb.training.base import EpisodeReader

_PATIENCE = 20_000  # infos without an episode, before that is mentioned
_PATIENCE_UNRECORDED = 1_500  # if the env has no recorder that is known. One of the user's own may still report
_NO_RECORDER = (
    "No training episode has been found in the infos given to tick. Wrap the training env in RecordEpisodeStatistics, "
    "beneath any wrapper that changes rewards, and pass the info of each step, not that of a reset. Losses and other "
    "numbers go in scalars=."
)
_LOST_SUMS = (
    "Some training episodes were left out. With autoreset disabled, resetting one sub-env makes Gymnasium's vector "
    "RecordEpisodeStatistics forget the sums of the others. Pass the info of each step, or wrap each sub-env instead."
)


def _records(info: Any) -> Iterator[tuple[Mapping[str, Any], np.ndarray | None]]:
    """Each recorder's entry that has an episode, for a vector env with the rows that have one."""
    if not isinstance(info, Mapping):
        yield from (found for each in (() if info is None else info) for found in _records(each))
    elif "final_info" in info and (inner := list(_records(info["final_info"]))):
        yield from inner  # a sub-env's own recorder, which is beneath any of the vector env
    elif isinstance(episode := info.get("episode"), Mapping) and "r" in episode:
        ended = np.asarray(as_array(info["_episode"]), bool) if "_episode" in info else None
        yield from [(episode, ended)] if ended is None or ended.any() else ()


def _flags_of(recorder: Any) -> object:
    """A SyncVectorEnv makes a new array of them only when all its envs are reset."""
    return vars(recorder.unwrapped).get("_terminations")


def _as_vector(infos: Sequence[Any]) -> Mapping[str, Any]:
    """Undoes DictInfoToList, as far as the episodes go."""
    found = [info.get("episode") if info else None for info in infos]
    episode = {name: np.array([each.get(name, 0) if each else 0 for each in found], float) for name in ("r", "t")}
    return {"episode": episode, "_episode": np.array([bool(each) for each in found])}


class _Forgotten:
    """What a vector RecordEpisodeStatistics has dropped of running episodes, with autoreset disabled.

    The vector env takes "reset_mask" out of the options before the wrapper looks for it, so the wrapper starts all sums
    afresh. It does so with a new array, and the old one still holds them.
    """

    def __init__(self, recorder: Any) -> None:
        self._recorder, self._sums, self._count = weakref.ref(recorder), recorder.episode_returns, 0
        self._carried, self._flags = np.zeros(recorder.num_envs), _flags_of(recorder)
        self._ended: np.ndarray | None = None  # the rows that await their reset

    def owns(self, episode: Mapping[str, Any], ended: np.ndarray | None) -> bool:
        """Whether it has made this record. One from the sub-envs' own recorders has masks of its own."""
        if (recorder := self._recorder()) is None or ended is None or "_r" in episode or "t" not in episode:
            return False
        return len(ended) == recorder.num_envs and episode["t"][ended][-1] in recorder.time_queue

    def _follow_reset(self, recorder: Any) -> None:
        if recorder.episode_returns is not self._sums:
            flags, self._flags = self._flags, _flags_of(recorder)
            was_reset = True if self._ended is None or flags is not self._flags else self._ended
            self._carried = np.where(was_reset, 0, self._carried + self._sums)
            self._sums, self._ended = recorder.episode_returns, None

    def look(self) -> None:
        """For an info in which nothing has ended."""
        if (recorder := self._recorder()) is not None:
            self._follow_reset(recorder)

    def restored(self, returns: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """NaN where a step was missed that would have been needed."""
        if (recorder := self._recorder()) is None:
            return np.full(ended.sum(), np.nan)
        is_reset = not recorder.episode_lengths.any()  # since this step
        if not is_reset:
            self._follow_reset(recorder)
        if recorder.episode_count != self._count + ended.sum():
            self._carried = np.full(len(ended), np.nan)
        whole, self._ended, self._count = (self._carried + returns)[ended], ended, recorder.episode_count
        if not np.array_equal(self._sums[ended], returns[ended]):  # it is not the array that had this step
            self._carried = np.full(len(ended), np.nan)
        self._follow_reset(recorder)
        return whole


class GymInfos(EpisodeReader):
    """Takes the info of one env or of a vector env, or a list of those."""

    def __init__(self, training: Training | None, warn: Callable[[str], None]) -> None:
        super().__init__(training, warn)
        route = training.reward_route() if training else None
        self.rewards = (route and route.recorded) or UNKNOWN
        self._unseen, self._patience = 0, _PATIENCE_UNRECORDED if route and not route.recorded else _PATIENCE
        self._step, self._last = -1, list[Mapping[str, Any]]()  # the last records
        recorders = instances_of(RecordEpisodeStatistics) if route is None or route.recorded else []
        forgetful = (each for each in recorders if vars(each).get("_autoreset_mode") is AutoresetMode.DISABLED)
        self._forgotten = [_Forgotten(each) for each in forgetful]

    @staticmethod
    def accepts(batch: object) -> bool:
        is_list = isinstance(batch, list | tuple) and all(isinstance(each, Mapping | None) for each in batch)
        return is_list or (isinstance(batch, Mapping) and not isinstance(batch.get("next"), Mapping))

    def is_repeated(self, batch: Any, step: int) -> bool:
        """By its records, since an env may hand out one dict again and again."""
        if step != self._step:
            self._step, self._last = step, []
        return bool(self._last) and [id(each) for each, _ in _records(batch)] == list(map(id, self._last))

    def _of_record(self, episode: Mapping[str, Any], ended: np.ndarray | None) -> list[float]:
        returns = np.asarray(as_array(episode["r"]), float)
        if ended is None or not self._forgotten:
            return (returns.ravel() if ended is None else returns[ended]).tolist()
        restored = self._forgotten[0].restored(returns, ended)
        if (is_lost := np.isnan(restored) & ~np.isnan(returns[ended])).any():
            self.warn(_LOST_SUMS)
        return restored[~is_lost].tolist()

    def returns(self, selected: Any) -> Sequence[float]:
        if records := list(_records(selected)):
            self._last = [each for each, _ in records]
            is_by_env = isinstance(selected, Sequence) and all(ended is None for _, ended in records)
            if is_by_env and any(e.owns(*r) for e in self._forgotten for r in _records(_as_vector(selected))):
                records = list(_records(_as_vector(selected)))
            if self._unseen >= 0:  # the first episodes show which recorder is training's
                self._unseen, self._forgotten = -1, [each for each in self._forgotten if each.owns(*records[-1])][:1]
            return [total for each in records for total in self._of_record(*each)]
        for each in self._forgotten:
            each.look()
        if self._unseen >= 0:
            self._unseen += 1
            is_telling = isinstance(selected, Mapping) and ("final_obs" in selected or "loss" in selected)
            if is_telling or self._unseen == self._patience:
                self.warn(_NO_RECORDER)
        return ()
