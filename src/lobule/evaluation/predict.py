"""`lobule predict`: one file for each output of a model, for each row of a manifest."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lobule.core.errors import LobuleError, OutputError, wrap_read_errors
from lobule.core.parallel import map_ordered
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.datasets.manifest import CHANNELS, ManifestRow, read_manifest, select_split
from lobule.evaluation.outputs import create_handlers
from lobule.evaluation.prompts import Prompting
from lobule.evaluation.sources import run_model
from lobule.io.output_directory import DEFAULT_ADVICE, OVERWRITE_ADVICE, write_atomically
from lobule.io.sources import Source
from lobule.models.store import compute_checksum
from lobule.tasks.model import ModelLike, load_case_model, load_model

# The fingerprint of each written file's input, so that a rerun replaces only its own files.
RECORD_FILE = ".lobule-inputs.json"


@dataclass(frozen=True)
class Predictions:
    """The result of `predict`.

    Attributes:
        written: The file of the first output, for each case that succeeded.
        failures: The error of each case that failed.
    """

    written: list[Path]
    failures: list[LobuleError]


def predict(
    model: ModelLike,
    dataset: str | Path,
    output: str | Path,
    *,
    split: str | None = None,
    prompted: bool = False,
    prompt: str | None = None,
    use_masks: bool = False,
    seed: int = 0,
    device: str = "cpu",
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> Predictions:
    """Write a model's outputs for each row of a manifest.

    A mask is `CASE.png` (0 and 255), or `CASE.nii.gz` for a volume, NIfTI, NRRD or MHA. A classifier writes
    `CASE.json`, with the probability of each slice or lesion.

    Args:
        model: A bundled model's name, a model directory, or a loaded model.
        dataset: A manifest, its directory, or a public data set's directory.
        output: The output directory.
        split: The split to predict. Default: all rows.
        prompted: The same as `prompt="box"`.
        prompt: Give the model a jittered `box` around each reference lesion, or a random `point` in it.
        use_masks: Give a lesion classifier the reference masks in place of predicted ones.
        seed: The seed of the prompts.
        device: `cpu` or `cuda`.
        overwrite: Replace files that were predicted from other inputs.
        on_progress: Called with the fraction done and a short text.

    Returns:
        The written files, and the errors of the cases that failed.

    Raises:
        InputError: If the manifest is unreadable, or the model does not take the prompts.
        OutputError: If a file in `output` is an input, or came from another input and `overwrite` is false.
    """
    prompting = Prompting.from_options(prompted, prompt, seed, use_masks)
    output_directory = Path(output)
    manifest = read_manifest(dataset)
    rows = select_split(manifest, split)
    loaded = load_model(model, None, device) if len(rows) == 1 else load_case_model(model, device)
    prompting.validate_model(loaded)
    handlers = create_handlers(loaded.task)
    paths = {
        row.case: [
            output_directory / (row.case + handler.output.file_suffix + handler.get_extension(row))
            for handler in handlers
        ]
        for row in rows
    }
    fingerprints = _read_record(output_directory / RECORD_FILE)
    existing = [(row, path) for row in rows for path in paths[row.case] if path.exists()]
    _check_existing_files(existing, manifest, fingerprints, overwrite)
    output_directory.mkdir(parents=True, exist_ok=True)

    def predict_row(row: ManifestRow) -> Path | LobuleError:
        try:
            prediction = run_model(loaded, loaded.task.open_case(row, loaded.inputs), prompting)
            contents = [handler.encode_prediction(prediction, row) for handler in handlers]
            fingerprint = _compute_input_fingerprint(row)
        except LobuleError as error:
            return error
        for path, content in zip(paths[row.case], contents, strict=True):
            write_atomically(path, content)
            fingerprints[path.name] = fingerprint
        return paths[row.case][0]

    predictions = Predictions([], [])
    try:
        for count, result in enumerate(map_ordered(predict_row, rows, 1 if loaded.is_exclusive else None), 1):
            if isinstance(result, Path):
                predictions.written.append(result)
            else:
                predictions.failures.append(result)
            on_progress(count / len(rows), f"{count} of {len(rows)}")
    finally:
        # Copied, because after an interruption other threads may still add entries.
        write_atomically(
            output_directory / RECORD_FILE, json.dumps(dict(fingerprints), sort_keys=True).encode()
        )
    return predictions


def _read_record(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    with wrap_read_errors(path, "JSON"):
        return dict(json.loads(path.read_bytes()))


def _compute_input_fingerprint(row: ManifestRow) -> str:
    """Hash the content of the row's input files, and the location of any input directory."""
    inputs = [row.paths[name] for name in CHANNELS if name in row.paths]
    keys = [Source(path).compute_checksum() if path.is_file() else str(path.resolve()) for path in inputs]
    return compute_checksum(" ".join(keys).encode(errors="replace"))


def _check_existing_files(
    existing: Sequence[tuple[ManifestRow, Path]],
    manifest: Sequence[ManifestRow],
    fingerprints: Mapping[str, str],
    overwrite: bool,
) -> None:
    inputs = {path.resolve() for row in manifest for path in row.paths.values()} if existing else set()
    for row, path in existing:
        if path.resolve() in inputs:
            raise OutputError(f"is one of the manifest's own files; {DEFAULT_ADVICE}", path)
        if not overwrite and fingerprints.get(path.name) != _compute_input_fingerprint(row):
            raise OutputError(f"was not predicted from this input; {OVERWRITE_ADVICE}", path)
