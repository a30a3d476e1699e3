"""Exporting the accepted cases of a cohort as a data set for fine-tuning."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lobule.analysis.findings import Findings, require_study_data
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.cohort.editor import CohortEditor
from lobule.cohort.edits import MANIFEST_MASK_COLUMNS
from lobule.core.errors import InputError, LobuleError, OutputError
from lobule.core.image import Image
from lobule.core.progress import ProgressCallback, ignore_progress
from lobule.io.output_directory import OVERWRITE_ADVICE, require_empty_directory, stage_output
from lobule.io.raster import encode_png
from lobule.io.tables.writer import write_table

MANIFEST_FILE = "manifest.csv"
COPIED_COLUMNS = ("site", "split", "diagnosis")


@dataclass(frozen=True)
class ReviewedDataset:
    """The result of `export_reviewed`.

    Attributes:
        manifest: The manifest's path.
        cases: The exported cases.
        errors: Why each other accepted case could not be exported, by case.
    """

    manifest: Path
    cases: list[str]
    errors: dict[str, LobuleError]


def export_reviewed(
    directory: str | Path,
    output_directory: str | Path,
    *,
    overwrite: bool = False,
    on_progress: ProgressCallback = ignore_progress,
) -> ReviewedDataset:
    """Write the images and masks of the accepted cases, with a manifest that `train` takes.

    The files are copies, so later corrections do not change a data set that a model was trained on.

    Args:
        directory: An output directory of `analyze`, with `review_status` set in its cohort.csv.
        output_directory: Where manifest.csv and a directory for each case are written.
        overwrite: Write even if `output_directory` is not empty.
        on_progress: Called with the completed fraction and the current case.

    Raises:
        LobuleError: No accepted case can be exported, or a directory is in use.
    """
    output_directory = Path(output_directory)
    if output_directory.resolve() == Path(directory).resolve():
        raise OutputError("is the cohort's directory; choose another one for the data set", output_directory)
    if not overwrite:
        require_empty_directory(output_directory, OVERWRITE_ADVICE)
    manifest_rows, errors = [], {}
    with CohortEditor(directory) as editor:
        rows = [row for row in editor.list_cases() if row["review_status"].lower() == "accepted"]
        if not rows:
            raise InputError("no case has the review_status 'accepted' in cohort.csv", directory)
        for index, row in enumerate(rows):
            on_progress(index / len(rows), case := row["case"])
            try:
                cells = _export_case(editor.open_case(case), output_directory / case)
            except LobuleError as error:
                errors[case] = error
                continue
            # Duplicates share a patient, so that no split separates them.
            identity_row = editor.get_row(row["duplicate_of"]) if row["duplicate_of"] else row
            patient = row.get("patient") or identity_row.get("patient") or identity_row["patient_pseudonym"]
            cells |= {name: row[name] for name in COPIED_COLUMNS if name in row}
            manifest_rows.append({"case": case, "patient": patient or identity_row["case"]} | cells)
    if not manifest_rows:
        raise next(iter(errors.values()))
    write_table(output_directory / MANIFEST_FILE, manifest_rows)
    return ReviewedDataset(
        output_directory / MANIFEST_FILE, [str(row["case"]) for row in manifest_rows], errors
    )


def _export_case(findings: Findings, directory: Path) -> dict[str, object]:
    """Write the files of `findings` into `directory`, and return their manifest cells."""
    if findings.rejection is not None:
        raise InputError(f"was rejected: {findings.rejection.message}", findings.case)
    cells: dict[str, object] = {}
    if isinstance(findings, UltrasoundFindings):
        # The pixels are blank outside the scan area, which removes the patient banner.
        images = {"image": findings.pixels, "mask": (findings.mask.array > 0) * np.uint8(255)}
        files = {f"{column}.png": encode_png(array) for column, array in images.items()}
        if (size := findings.voxel_size_mm) and np.isclose(size[0], size[1], rtol=0.01):
            cells["spacing_mm"] = size[0]
    else:
        from lobule.io.volumes import encode_nifti

        assert isinstance(findings, MriFindings)
        volumes = _list_mri_volumes(findings)
        files = {f"{column}.nii.gz": encode_nifti(image) for column, image in volumes.items()}
    with stage_output(directory, "") as staging_directory:
        for name, content in files.items():
            (staging_directory / name).write_bytes(content)
    if findings.mask is not None:
        cells["label"] = int(bool(findings.lesions))
    return {name.partition(".")[0]: f"./{directory.name}/{name}" for name in files} | cells


def _list_mri_volumes(findings: MriFindings) -> dict[str, Image]:
    """Return the unregistered volumes and the masks of `findings`, by manifest column."""
    study, dce = require_study_data(findings.context).study, findings.provenance.get("dce")
    volumes: dict[str, Image] = {"t1": findings.anatomy}
    if dce is not None:
        indices = {"pre": 0, "early": dce["early"], "late": dce["late"]}
        volumes = {
            name: study.phases[index].volume.load() for name, index in indices.items() if index is not None
        }
    return volumes | {MANIFEST_MASK_COLUMNS[kind]: mask for kind, mask in findings.masks.items()}
