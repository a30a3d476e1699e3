"""The rows that have a speed target, each beside the work that its target refers to."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import peers
from commands import (
    create_analyze_rows,
    create_compare_rows,
    create_dicom_rows,
    create_predict_rows,
    create_rows,
    create_sized_sources,
)
from inputs import BenchmarkInputs
from table import BenchmarkRow
from timing import LOBULE, OUTPUT_DIRECTORY, time_command

import lobule
from lobule.datasets.manifest import read_manifest, select_split

IMPORTED_STUDY = "zhang_5"  # It has a mass, and the stand-in is not trained on it.


def create_headline_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    """Yield the rows of one ultrasound image, a cine, `compare`, `predict` and one MRI study."""

    def time_baseline(row: BenchmarkRow, cine: Path) -> None:
        command = ["env", f"PYTHONPATH={inputs.baseline}", sys.executable, "-m", "lobule"]
        row.peer = "The version in `--baseline`"
        row.peer_s = time_command(*command, "analyze", cine, "-o", OUTPUT_DIRECTORY, repeats=1)[0]

    def get_study_with_lesion() -> Path:
        study = inputs.prepare_visit(0)
        assert lobule.analyze(study).lesions, f"no lesion was found in {study}"
        return study

    yield from create_dicom_rows(inputs)
    cine = {"cine of 300 frames": partial(inputs.prepare_cine, 300)}
    # The previous row has loaded the models.
    yield from create_analyze_rows(inputs, cine, time_baseline if inputs.baseline else None, warm_up=False)
    yield from create_compare_rows(inputs, {"24 ultrasound images": lambda: 24})
    test_count = 24 if inputs.quick else len(select_split(read_manifest(inputs.ultrasound), "test"))
    yield from create_predict_rows(inputs, [test_count], partial(peers.time_nnunet_2d, inputs, image_count=6))
    study = {"MRI study `siemens_axial`, with a drawn mass": get_study_with_lesion}
    yield from create_analyze_rows(inputs, study, partial(peers.time_nnunet_3d, inputs), warm_up=False)


def create_density_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    return create_rows(
        inputs,
        "`predict mri-breast`",
        {"the T1 volume of `siemens_axial`": lambda: inputs.prepare_channels("siemens_axial") / "t1.csv"},
        lambda manifest: ["predict", "mri-breast", manifest, "-o", OUTPUT_DIRECTORY],
        partial(lobule.predict, "mri-breast"),
        partial(peers.time_duke_density, inputs),
    )


def create_change_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    def time_analyze(visit_count: int, row: BenchmarkRow, visits: list[Path]) -> None:
        row.peer = "`analyze` of the first visit" if visit_count == 1 else "`analyze` of each visit"
        row.peer_s = sum(
            time_command(LOBULE, "analyze", visit, "-o", OUTPUT_DIRECTORY, repeats=1)[0]
            for visit in visits[:visit_count]
        )

    def list_reuse_arguments(visits: list[Path]) -> list[object]:
        return ["change", *visits, "--results", inputs.prepare_analyzed_visits(), "-o", OUTPUT_DIRECTORY]

    sources = {"two visits made from `siemens_axial`": lambda: list(map(inputs.prepare_visit, (0, 1)))}
    yield from create_rows(
        inputs,
        "`change`",
        sources,
        lambda visits: ["change", *visits, "-o", OUTPUT_DIRECTORY],
        peer=partial(time_analyze, 2),
    )
    yield from create_rows(
        inputs, "`change --results`", sources, list_reuse_arguments, peer=partial(time_analyze, 1)
    )


def create_cohort_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    return create_rows(
        inputs,
        "`analyze`",
        create_sized_sources(
            "{} copies of `UCSF-BR-06`", inputs.prepare_mri_cohort, 2 if inputs.quick else 10
        ),
        lambda cohort: ["analyze", cohort, "-o", OUTPUT_DIRECTORY],
    )


def create_imported_nnunet_rows(inputs: BenchmarkInputs) -> Iterator[BenchmarkRow]:
    mask_directory = inputs.root / "imported-masks"

    def list_arguments(manifest: Path) -> list[object]:
        shutil.rmtree(mask_directory, ignore_errors=True)
        return ["predict", inputs.prepare_imported_nnunet() / "model", manifest, "-o", mask_directory]

    return create_rows(
        inputs,
        "`predict`, an imported 3D nnU-Net",
        {f"MRI study `{IMPORTED_STUDY}`": lambda: inputs.prepare_channels(IMPORTED_STUDY) / "dce.csv"},
        list_arguments,
        peer=partial(
            peers.time_imported_nnunet, inputs, mask_path=mask_directory / f"{IMPORTED_STUDY}.nii.gz"
        ),
    )
