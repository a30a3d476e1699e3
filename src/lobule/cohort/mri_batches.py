"""`convert` and `ftv` over many studies. A study that fails does not stop the others."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from lobule.analysis.convert import convert
from lobule.analysis.ftv import COUNT_FIELDS, Ftv, ftv
from lobule.cohort.tables import CohortTables
from lobule.core.errors import InputError, LobuleError
from lobule.core.mri import MriReadOptions
from lobule.datasets.boxes import read_boxes
from lobule.io.discovery import Contents, complete_study, read_mri
from lobule.io.tables.result_table import CaseTable, get_case_key
from lobule.measure.ftv import FtvRule

FTV_COLUMNS = (
    *("case", "status", *COUNT_FIELDS, "voi", "omit"),
    *(threshold.name for threshold in fields(FtvRule)),
    *("background_level", "early", "late", "early_s", "late_s", "series", "warnings", "error"),
)


@dataclass(frozen=True)
class Conversion:
    """A converted study. `is_partial` is true if one of its series could not be used."""

    directory: Path
    sidecar: dict[str, Any]
    is_partial: bool


def convert_studies(
    contents: Contents, output_directory: Path, options: MriReadOptions, **settings: Any
) -> Iterator[Conversion | LobuleError]:
    """Convert each MRI study in `contents` into a subdirectory, and yield its result or its error.

    Args:
        contents: The discovered input.
        output_directory: With several studies, it also gets sources.csv, which links cases to inputs.
        options: How to read the studies.
        **settings: Keyword arguments of `convert`.
    """
    # Masks that lie apart from their images are no studies, but a patient with only subtractions is.
    studies = [
        study for study in contents.mri if any(series.role != "segmentation" for series in study.series)
    ] or contents.mri
    tables = CohortTables(output_directory) if len(studies) > 1 else None
    name_counts: Counter[str] = Counter()
    for discovered in studies:
        name_counts[get_case_key(discovered.name)] += 1
        count = name_counts[get_case_key(discovered.name)]
        name = discovered.name if count == 1 else f"{discovered.name}-{count}"
        try:
            study = complete_study(replace(discovered, name=name), options)
            sidecar = convert(study, output_directory / name, **settings)
        except LobuleError as error:
            yield error
            continue
        if tables is not None:
            tables.link(name, study.location, sidecar["input_sha256"])
        is_partial = bool(study.dce_problem) or any(series.problem for series in study.series)
        yield Conversion(output_directory / name, sidecar, is_partial)


def measure_manifest_ftv(
    manifest: Path, output_directory: Path | None, options: MriReadOptions, overwrite: bool, **settings: Any
) -> Iterator[tuple[str, Ftv | LobuleError]]:
    """Measure FTV for each row of a manifest of boxes, and yield its case with its result or its error.

    Args:
        manifest: The table of studies and boxes.
        output_directory: Gets a subdirectory for each case, and ftv.csv. None writes nothing.
        options: How to read the studies.
        overwrite: Replace results of other studies or settings.
        **settings: Keyword arguments of `ftv`. A row's cells take precedence.

    Raises:
        InputError: The manifest is malformed.
    """
    rows = read_boxes(manifest)
    table = None
    if output_directory is not None:
        table = CaseTable(output_directory / "ftv.csv", FTV_COLUMNS, ("case", "status", "volume_ml"))
    for row in rows:
        outcome: Ftv | LobuleError
        try:
            outcome = replace(
                ftv(read_mri(row.study, options), row.voi, **settings | row.settings), case=row.case
            )
            if output_directory is not None:
                outcome.save(output_directory / row.case, overwrite=overwrite)
            record = outcome.to_row()
        except LobuleError as error:
            outcome = error
            record = {"status": "failed", "error": error.cause}
        # Where only the new result could not be written, the earlier files remain, and so does their row.
        if table is not None and (isinstance(outcome, Ftv | InputError) or not table.get_rows(row.case)):
            table.replace_rows(row.case, [record])
            table.get_rows(row.case)[0].update(table.get_user_cells(row.columns))
        yield row.case, outcome
    if table is not None:
        table.path.parent.mkdir(parents=True, exist_ok=True)
        table.write_file()
