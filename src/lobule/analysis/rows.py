"""The content of findings.json as flat table rows. docs/tables.md defines each column."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from lobule.core.descriptors import LesionDescriptors
from lobule.measure.kinetics import DELAYED_TYPES

StoredFindings = Mapping[str, Any]  # the content of findings.json
TableRow = dict[str, Any]

SIDES = ("right", "left")
POSITION_COLUMNS = ("x_mm", "y_mm", "z_mm")
VOXEL_COLUMNS = ("voxel_column_mm", "voxel_row_mm", "voxel_slice_mm")
DESCRIPTOR_COLUMNS = tuple(descriptor.name for descriptor in fields(LesionDescriptors))
LESION_COLUMNS = (
    *("id", "side", "confidence", "unit", "long_axis", "short_axis"),
    *("area", "depth", "angle_to_skin", "orientation", "cut_off", "frame"),
    *("volume_ml", *POSITION_COLUMNS, "ftv_ml", "ftv_washout_ml", "adc"),
    *("pe", "ser", "initial", "delayed", "worst", *DELAYED_TYPES),
    *("mask_source", "malignancy", *DESCRIPTOR_COLUMNS),
)
BREAST_COLUMNS = (
    *("side", "breast_ml", "fgt_ml", "percent", "bpe", "flags"),
    *("series", "fat_suppressed", "bpe_series", "bpe_time_s"),
)
# The suffix of each per-side column of the case table, and its key in `density`.
SIDE_MEASUREMENTS = {
    "breast_ml": "breast_ml",
    "fgt_ml": "fgt_ml",
    "density_percent": "percent",
    "bpe_percent": "bpe",
}
# The suffix of each index lesion column of the case table, and its column in the lesion table.
INDEX_LESION_MEASUREMENTS = {
    **{name: name for name in ("id", "side", "confidence", "malignancy")},
    **{name: name for name in ("shape", "margin", "echo_pattern", "posterior_features", "orientation")},
    **{name: name for name in ("volume_ml", "ftv_ml", "ser")},
    "pe_percent": "pe",
    "initial_phase": "initial",
    "delayed_phase": "delayed",
    "adc_um2_per_ms": "adc",
}
# These suffixes are filled only for a lesion that is measured in millimeters.
INDEX_LESION_SIZES = {"long_axis_mm": "long_axis", "short_axis_mm": "short_axis", "area_mm2": "area"}
SUMMARY_COLUMNS = (
    *("status", "modality", "lesions", "unit", "largest_long_axis", "ftv_ml"),
    *("supplied", "flags", "warnings", "error"),
)
MEASUREMENT_COLUMNS = (
    *("warning_codes", "quality_flags"),
    *(f"{side}_{suffix}" for side in SIDES for suffix in SIDE_MEASUREMENTS),
    *("total_lesion_volume_ml", "total_lesion_area_mm2", "max_malignancy"),
    *(f"index_lesion_{suffix}" for suffix in (*INDEX_LESION_MEASUREMENTS, *INDEX_LESION_SIZES)),
    *("phase_count", "early_phase", "early_time_s", "late_phase", "late_time_s"),
    *("scanner_manufacturer", "scanner_model", "field_strength_t", *VOXEL_COLUMNS),
)


def create_lesion_rows(findings: StoredFindings) -> list[TableRow]:
    """Return a row with `LESION_COLUMNS` for each lesion of `findings`."""
    rows = []
    for lesion in findings["lesions"]:
        values = {**lesion, **(lesion.get("descriptors") or {})}
        values |= {"frame": findings.get("frame"), "mask_source": lesion.get("source")}
        if kinetics := lesion.get("kinetics"):
            values |= kinetics | (kinetics["shares"] or {})
            values |= dict(zip(POSITION_COLUMNS, lesion["centroid_mm"], strict=True))
        rows.append({column: values.get(column) for column in LESION_COLUMNS})
    return rows


def create_breast_rows(findings: StoredFindings) -> list[TableRow]:
    """Return a row with `BREAST_COLUMNS` for each side in the density of `findings`."""
    provenance = findings["provenance"]
    rows = []
    for side, density in findings["density"].items():
        values = {"side": side, **density, "flags": " ".join(density["flags"]), **provenance["density"]}
        if dce := provenance["dce"]:
            values |= {"bpe_series": dce["series"][dce["early"]], "bpe_time_s": dce["times_s"][dce["early"]]}
        rows.append({column: values.get(column) for column in BREAST_COLUMNS})
    return rows


def create_case_row(findings: StoredFindings, status: str) -> TableRow:
    """Return the `SUMMARY_COLUMNS` and `MEASUREMENT_COLUMNS` of `findings`. Unknown values are None."""
    provenance, scanner = findings["provenance"], findings.get("scanner") or {}
    row: TableRow = dict.fromkeys((*SUMMARY_COLUMNS, *MEASUREMENT_COLUMNS))
    row |= {
        "status": status,
        "modality": findings["modality"],
        "ftv_ml": findings["ftv_ml"],
        "supplied": " ".join(dict.fromkeys([*provenance["supplied"], *provenance.get("edited", ())])),
        "flags": " ".join(findings["flags"]),
        "warnings": " ".join(findings["warnings"]),
        "error": (findings.get("rejection") or {}).get("message"),
        "warning_codes": " ".join(dict.fromkeys(findings.get("warning_codes", ()))),
        "quality_flags": " ".join(dict.fromkeys(flag["code"] for flag in findings.get("quality", ()))),
        "scanner_manufacturer": scanner.get("manufacturer"),
        "scanner_model": scanner.get("model"),
        "field_strength_t": scanner.get("field_strength_t"),
    }
    row |= dict(zip(VOXEL_COLUMNS, findings.get("voxel_size_mm") or (), strict=False))
    for side, density in findings["density"].items():
        row |= {f"{side}_{suffix}": density[key] for suffix, key in SIDE_MEASUREMENTS.items()}
    if dce := provenance.get("dce"):
        row["phase_count"] = len(dce["times_s"])
        for phase in ("early", "late"):
            if (index := dce[phase]) is not None:
                row |= {f"{phase}_phase": index, f"{phase}_time_s": dce["times_s"][index]}
    if "lesions" not in findings["not_run"]:
        row |= _summarize_lesions(findings)
    return row


def _summarize_lesions(findings: StoredFindings) -> TableRow:
    lesions = create_lesion_rows(findings)
    row: TableRow = {"lesions": len(lesions)}
    size_column = "volume_ml" if findings["modality"] == "mri" else "area"
    total_size = round(sum(lesion[size_column] for lesion in lesions), 3)
    if size_column == "volume_ml":
        row["total_lesion_volume_ml"] = total_size
    elif all(lesion["unit"] == "mm" for lesion in lesions):
        row["total_lesion_area_mm2"] = total_size
    if not lesions:
        return row

    longest = max(lesions, key=lambda lesion: lesion["long_axis"])
    row |= {"unit": longest["unit"], "largest_long_axis": longest["long_axis"]}
    scores = [lesion["malignancy"] for lesion in lesions if lesion["malignancy"] is not None]
    row["max_malignancy"] = max(scores, default=None)
    index_lesion = max(lesions, key=lambda lesion: lesion[size_column])
    columns = INDEX_LESION_MEASUREMENTS | (INDEX_LESION_SIZES if index_lesion["unit"] == "mm" else {})
    return row | {f"index_lesion_{suffix}": index_lesion[column] for suffix, column in columns.items()}
