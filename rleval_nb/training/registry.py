"""The kinds of batch, the most special first."""

from rleval_nb.training.base import EpisodeReader
from rleval_nb.training.gym_infos import GymInfos
from rleval_nb.training.torchrl_batches import TorchRLBatches
from rleval_nb.training.vec_steps import VecSteps

KINDS: list[type[EpisodeReader]] = [VecSteps, TorchRLBatches, GymInfos]


def kind_of(batch: object) -> type[EpisodeReader]:
    if (kind := next((each for each in KINDS if each.accepts(batch)), None)) is None:
        raise TypeError(
            f"batch must be a TorchRL batch, or the info of an env with RecordEpisodeStatistics, not a "
            f"{type(batch).__name__}. For an episode's return that you have summed, pass scalars={{'return': value}}."
        )
    return kind
