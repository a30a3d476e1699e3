"""The entry point of `lobule compare`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from lobule.core.errors import InputError
from lobule.core.extras import require_extra
from lobule.core.progress import ProgressCallback, ignore_progress, scale_progress
from lobule.datasets.manifest import read_manifest
from lobule.evaluation.comparison.baselines import create_clustering_baseline, fit_trivial_baseline
from lobule.evaluation.comparison.experiment import load_experiment
from lobule.evaluation.comparison.page import OUTPUT_FILES, RECORD_FILE, write_comparison
from lobule.evaluation.comparison.plan import plan_comparison
from lobule.evaluation.comparison.results import ArmResult, ArmRun, Comparison
from lobule.evaluation.prompts import Prompting
from lobule.evaluation.scoring import score_predictions, score_sources
from lobule.evaluation.sources import PredictionSource, select_scored_rows
from lobule.io.output_directory import check_overwrite
from lobule.models.store import ModelDirectory
from lobule.tasks.registry import infer_task


def compare(
    entries: str | Path | Sequence[str | Path],
    dataset: str | Path,
    output: str | Path,
    *,
    split: str | None = None,
    folds: int | None = None,
    from_model: str | Path | None = None,
    minutes: float | None = None,
    preset: str | None = None,
    overrides: Sequence[str] = (),
    sweep: str | None = None,
    seed: int = 0,
    seeds: int = 1,
    prompted: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Score several arms on the same patients, and test each against the first. A rerun resumes.

    Only arms that are trained need the `train` extra.

    Args:
        entries: A study's name or file, or a list of recipes, models and directories of predictions.
        dataset: A manifest, its directory, or a public data set's directory.
        output: The output directory.
        split: The split to score. Default: the rows that are not trained on.
        folds: Cross-validate each recipe with this many folds of patients.
        from_model: The model that the arms fine-tune.
        minutes: The time limit of each training run.
        preset: A preset of every recipe, such as `cpu`.
        overrides: Settings for every recipe, such as `optimisation.steps=500`.
        sweep: `KEY=VALUE,VALUE`, to train each recipe with each value.
        seed: The seed of the split, the box prompts, and the first training run.
        seeds: Train each recipe with this many consecutive seeds, and pool them in intervals and tests.
        prompted: Whether the directories' predictions were made from boxes.
        device: Where to train: `auto`, `cpu` or `cuda`.
        overwrite: Replace the tables and figures of a different comparison in `output`.
        on_progress: Called with the fraction done and a short text.

    Returns:
        Each arm's result, with the tables `scores` and `tests`.

    Raises:
        InputError: If the arms are not comparable, or the data do not suit them.
        OutputError: If `output` holds a different comparison or training run.
    """
    output_directory = Path(output)
    experiment = load_experiment(
        [str(entry) for entry in ([entries] if isinstance(entries, str | Path) else entries)]
    )
    arms = experiment.expand_arms(sweep)
    has_recipes = any(arm.recipe for arm in arms)
    if seeds < 1 or (seeds > 1 and not has_recipes):
        raise InputError(f"seeds is {seeds}, expected 1, or more if an arm is a recipe to train")
    if has_recipes:
        with require_extra("train", "compare"):
            from lobule.evaluation.comparison.training import ArmTrainer
    overrides = list(overrides) if preset is None else [f"preset={preset}", *overrides]
    plan = plan_comparison(arms, read_manifest(dataset), overrides, from_model, split, folds, seed)

    task = plan.task
    sources = {}
    for arm in arms:
        if arm.predictions:
            sources[arm.name] = PredictionSource.from_directory(
                Path(arm.predictions), plan.scored_rows, task, prompted
            )
            task = sources[arm.name].task
    task = task or infer_task(plan.scored_rows[0])
    if sources and plan.needs_boxes not in (None, prompted):
        raise InputError(
            "all arms must be given boxes, or none; --prompted says that the directories' masks were"
        )
    prompted = prompted if plan.needs_boxes is None else plan.needs_boxes
    prompting = Prompting("box" if prompted else None, seed)
    rows = select_scored_rows(task, plan.scored_rows)
    identity = {"arms": [arm.name for arm in arms], "cases": [row.case for row in rows]}
    if not overwrite:
        check_overwrite(output_directory, RECORD_FILE, identity, OUTPUT_FILES)
    for arm in arms:
        if arm.model:
            models = {row.case: plan.models[arm.name] for row in rows}
            sources[arm.name] = PredictionSource.from_models(models, rows, prompting)
        elif arm.baseline == "clustering":
            sources[arm.name] = create_clustering_baseline(task, rows)
        elif arm.baseline and plan.training_rows:
            sources[arm.name] = fit_trivial_baseline(
                task, plan.training_rows, rows, plan.input_names, prompting
            )

    results = []
    with ExitStack() as stack:
        if has_recipes:
            trainer = ArmTrainer(plan, arms, output_directory, seeds, folds, minutes, device)
            stack.enter_context(trainer.claim_directories())
        evaluations = {}
        if names := [arm.name for arm in arms if arm.predictions]:
            # The directories are scored together, within the first arm's share of the progress.
            on_scoring_progress = scale_progress(on_progress, 0, len(arms), "scoring")
            scored = score_sources([sources[name] for name in names], {}, on_scoring_progress)
            evaluations = dict(zip(names, scored, strict=True))
        for arm_index, arm in enumerate(arms):
            on_arm_progress = scale_progress(on_progress, arm_index, len(arms), arm.name)
            runs = []
            for seed_index in range(seeds if arm.recipe else 0):
                run_seed = plan.recipes[arm.name].seed + seed_index
                on_run_progress = on_arm_progress
                if seeds > 1:
                    on_run_progress = scale_progress(on_arm_progress, seed_index, seeds, f"seed {run_seed}")
                directories = trainer.train_arm(arm, seed_index, on_run_progress)
                on_run_progress(1, "scoring")
                source = PredictionSource.from_models(directories, rows, prompting)
                model = ModelDirectory.open(directories[rows[0].case])
                runs.append(ArmRun(score_predictions(source, {}), model, run_seed))
                sources.setdefault(arm.name, source)
            if not runs and arm.name in sources:
                on_arm_progress(1, "scoring")
                evaluation = evaluations.get(arm.name) or score_predictions(sources[arm.name], {})
                runs.append(ArmRun(evaluation, plan.models[arm.name].directory if arm.model else None))
            if runs:
                results.append(ArmResult(arm, sources[arm.name], runs))
    settings = {
        "seed": seed,
        "seeds": seeds,
        "minutes": minutes,
        "folds": folds,
        "overrides": overrides,
        "prompted": prompted,
        **identity,
        "left_out": [row.case for row in plan.excluded_rows],
    }
    comparison = Comparison(experiment.description, task.name, results, settings)
    write_comparison(comparison, output_directory)
    return comparison
