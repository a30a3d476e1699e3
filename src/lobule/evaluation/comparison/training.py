"""Training the arms of a comparison. This is the only module of `compare` that needs PyTorch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lobule.core.progress import ProgressCallback
from lobule.evaluation.comparison.experiment import Arm
from lobule.evaluation.comparison.plan import ComparisonPlan
from lobule.training.cache import CACHE_DIRECTORY, remove_cache
from lobule.training.distributed import require_single_process
from lobule.training.folds import claim_directory, create_work_record, train_folds, train_unless_complete
from lobule.training.schema import Recipe

ARM_RECORD_FILE = "arm.json"


@dataclass(frozen=True)
class ArmTrainer:
    """Trains each arm once for each seed. The other attributes are arguments of `compare`."""

    plan: ComparisonPlan
    arms: Sequence[Arm]
    output_directory: Path
    seed_count: int
    folds: int | None
    minutes: float | None
    device: str

    @contextmanager
    def claim_directories(self) -> Iterator[None]:
        """Reserve every arm's directory, and delete the shared training cache afterwards.

        Raises:
            OutputError: If a directory holds a run with other settings or data.
        """
        require_single_process("compare")
        for arm in (arm for arm in self.arms if arm.recipe):
            for seed_index in range(self.seed_count):
                recipe = self._get_recipe(arm, seed_index)
                record = create_work_record(recipe, self.plan.training_rows, self.plan.parents[arm.name])
                record |= {"minutes": self.minutes, "folds": self.folds}
                claim_directory(self._get_directory(arm, seed_index), ARM_RECORD_FILE, record)
        # The cache of a killed run may describe files that have since changed.
        remove_cache(self.output_directory / CACHE_DIRECTORY)
        try:
            yield
        finally:
            remove_cache(self.output_directory / CACHE_DIRECTORY)

    def train_arm(self, arm: Arm, seed_index: int, on_progress: ProgressCallback) -> Mapping[str, Path]:
        """Train `arm` unless that is complete, and return the model directory for each scored case."""
        recipe = self._get_recipe(arm, seed_index)
        directory = self._get_directory(arm, seed_index)
        cache_directory = self.output_directory / CACHE_DIRECTORY
        options = (self.plan.parents[arm.name], self.minutes, on_progress, cache_directory, self.device)
        if self.folds:
            return train_folds(recipe, self.plan.training_rows, directory, self.folds, *options)
        train_unless_complete(recipe, self.plan.training_rows, directory, *options)
        return {row.case: directory for row in self.plan.scored_rows}

    def _get_directory(self, arm: Arm, seed_index: int) -> Path:
        # The first seed's directory does not depend on the seed count, so that seeds can be added later.
        parent_name = f"arms-{seed_index + 1}" if seed_index else "arms"
        return self.output_directory / parent_name / arm.directory_name

    def _get_recipe(self, arm: Arm, seed_index: int) -> Recipe:
        recipe = self.plan.recipes[arm.name]
        recipe = recipe.model_copy(update={"seed": recipe.seed + seed_index})
        first = self.arms[0]
        # With folds, a stage from another fold's model would have been trained on the scored patients.
        if arm is first or self.folds or not first.recipe:
            return recipe
        if self.plan.parents[arm.name] != self.plan.parents[first.name]:
            return recipe
        first_recipe = self._get_recipe(first, seed_index)
        return recipe.reuse_stages(first_recipe, arm.reuse, self._get_directory(first, seed_index))
