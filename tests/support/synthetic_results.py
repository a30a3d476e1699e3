"""A simulated DICOM study with its true masks, and readers of results that share no code with Lobule."""

import json
import subprocess
from functools import cache

import highdicom
import numpy as np
import pydicom
import SimpleITK as sitk

from lobule.io.volumes import encode_nifti
from lobule.simulation.mri import simulate_mri
from support.programs import find_program


@cache
def simulate_coarse_study():
    """Both breasts and one lesion, in few enough voxels to analyze often."""
    return simulate_mri(
        1005,
        sequences=["dce"],
        pixel_mm=2.0,
        sagittal=False,
        lesions=1,
        implant=False,
        mastectomy=False,
        fat_suppressed=True,
        artefacts=0.5,
    )


def save_mask(path, mask):
    path.write_bytes(encode_nifti(mask))
    return path


def write_true_masks(directory, simulated):
    """Write the true masks as arguments of `analyze`, which makes a test independent of the models."""
    kinds = ("lesions", "breast", "fgt")
    return {kind: save_mask(directory / f"{kind}.nii.gz", simulated.masks[kind]) for kind in kinds}


def list_validator_errors(path):
    report = subprocess.run(
        [find_program("dciodvfy"), path], capture_output=True, text=True, errors="replace"
    ).stderr
    assert "Segmentation" in report or "ComprehensiveSR" in report
    return [line for line in report.splitlines() if "Error" in line]


def read_with_dcmqi(seg, reference, directory):
    """Each segment by its number, on the grid of the NIfTI file `reference`."""
    directory.mkdir()
    command = [find_program("segimage2itkimage"), "--inputDICOM", seg, "--outputDirectory", directory]
    subprocess.run(command, check=True, capture_output=True)
    target, segments = sitk.ReadImage(reference), {}
    for path in directory.glob("*.nrrd"):
        image = sitk.ReadImage(path)
        placed = sitk.GetArrayFromImage(
            sitk.Resample(image, target, sitk.Transform(), sitk.sitkNearestNeighbor)
        )
        assert np.count_nonzero(placed) == np.count_nonzero(sitk.GetArrayViewFromImage(image))
        segments[int(placed.max())] = placed > 0
    return segments


def find_groups(report):
    sections = [item for item in report.ContentSequence if item.ValueType == "CONTAINER"]
    return [item for section in sections for item in section.ContentSequence if item.ValueType == "CONTAINER"]


def iter_group_items(container):
    for item in container.ContentSequence:
        yield from iter_group_items(item) if item.ValueType == "CONTAINER" else [item]


def read_slicer_table(path):
    """Return the groups that dcmqi gives 3D Slicer, after checking what Slicer assumes of them."""
    output_path = path.with_name("sr_table.json")
    command = [find_program("tid1500reader"), "--inputDICOM", path, "--outputMetadata", output_path]
    subprocess.run(command, check=True, capture_output=True)
    groups = json.loads(output_path.read_bytes()).get("Measurements") or []
    output_path.unlink()
    columns = [[(item["quantity"], item["units"]) for item in group["measurementItems"]] for group in groups]
    assert columns == columns[:1] * len(groups)
    segments = pydicom.dcmread(path.with_name("seg.dcm")).SegmentSequence[: len(groups)] if groups else []
    assert [group["TrackingUniqueIdentifier"] for group in groups] == [item.TrackingUID for item in segments]
    return groups


def read_sr_groups(path):
    """By the name of each group: its measurements as {meaning: (value, unit)}, its side and its comments."""
    groups = {}
    for container in find_groups(highdicom.sr.srread(path)):
        group = {"Comment": []}
        for item in iter_group_items(container):
            name = item.name.meaning
            if name == "Comment":
                group[name].append(item.value)
            elif name == "Finding Site":
                group["side"] = next(
                    (side.value.meaning.lower() for side in item.get("ContentSequence", [])), None
                )
            else:
                group[name] = (item.value, item.unit.value) if item.ValueType == "NUM" else item.value
        groups[group["Tracking Identifier"]] = group
    return groups
