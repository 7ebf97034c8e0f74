"""What a snapshot reads from the training env."""

from contextlib import suppress
from dataclasses import replace

from rleval_nb.envs import vec_wrappers
from rleval_nb.envs.reward_routes import Route, read_route
from rleval_nb.envs.traits import TrainingLayers, Traits
from rleval_nb.normalizers.statistics import TrainingStatistics
from rleval_nb.snapshot.contents import Contents


class Training:
    """Raises EvaluationError for an env whose wrappers cannot be followed."""

    def __init__(self, train_env: object) -> None:
        self.source, self.statistics = train_env, TrainingStatistics(train_env)
        self._vec_wrappers = vec_wrappers.wrappers_of(self.statistics.env, "Training")
        self._layers = TrainingLayers(self.statistics.env)
        self._read_layers()  # while any workers can still be asked
        self._route: Route | None = None
        self.reward_route()

    def reward_route(self) -> Route | None:
        """For the training thread. None if it has never been readable."""
        with suppress(Exception):
            if not self.statistics.collects_alone:
                self._route = read_route(self.statistics.env) or self._route
        return self._route

    def _read_layers(self) -> tuple[Traits, ...] | None:
        """None where they cannot be read, which costs only the check that compares them."""
        with suppress(Exception):
            return self._layers.read(not self.statistics.collects_alone)
        return None

    def added_to(self, contents: Contents) -> Contents:
        reading = self.statistics.read()
        return replace(
            contents,
            statistics=tuple(reading.statistics),
            sources={**contents.sources, "statistics": "train_env"},
            unreached=reading.unreached,
            vec_wrappers=vec_wrappers.recipe_of(self._vec_wrappers),
            training_layers=self._read_layers(),
        )
