import json
import subprocess

import nibabel
import numpy as np
import pydicom
import pytest
from support.programs import find_program
from support.synthetic import compute_dice

import lobule
from lobule.io.masks.reader import read_mask
from lobule.measure.diffusion import fit_adc, select_diffusion_volumes

ROLES = {
    "ISPY1_1002": {
        "localizer": [1, 4],
        "t2": [2],
        "dce": [3],
        "dwi": [5, 6],
        "derived": [31000, 31001],
        "segmentation": [32000, 32001, 32100, 32101],
    },
    "UCSF-BR-06": {"dce": [2], "derived": [21000, 21001], "segmentation": [22101]},
    "siemens_axial": {
        "localizer": [1],
        "t1": [4],
        "t2": [5],
        "dwi": [6],
        "adc": [7],
        "dce": [8, 9, 19],
        "derived": [11, 12, 14],
    },
}
# The box, the neighbour count, and UCSF's own counts of FTV and washout voxels.
REFERENCES = {
    "ISPY1_1002": ((-141.1, -32.76, -22.59, -99.1, 15.68, 26.63), 9, 4350, 3604),
    "UCSF-BR-06": ((56.8, -78.93, -59.46, 140.8, -2.99, 27.73), 4, 41105, 30513),
}


def list_files(directory):
    return [path for path in sorted(directory.rglob("*")) if path.is_file()]


@pytest.fixture(scope="module")
def stripped(studies, tmp_path_factory):
    """Without descriptions or private tags, renamed and shuffled."""
    directory = tmp_path_factory.mktemp("stripped")
    for name in ROLES:
        (directory / name).mkdir()
        paths = list_files(studies / name)
        for number, path in zip(np.random.default_rng(0).permutation(len(paths)), paths, strict=True):
            image = pydicom.dcmread(path, force=True)
            if "PixelData" in image and image.Modality == "MR":
                image.SeriesDescription = image.ProtocolName = ""
                image.remove_private_tags()
                image.save_as(directory / name / str(number))
    return directory


@pytest.mark.parametrize("name", ROLES)
def test_inspect_assigns_roles(studies, run, name):
    (study,) = json.loads(run("inspect", studies / name, "--json").out)["studies"]
    expected = {number: role for role, numbers in ROLES[name].items() for number in numbers}
    assert {series["number"]: series["role"] for series in study["series"]} == expected
    assert study["dce_phases"] == 3
    fat = {series["number"]: series["fat_suppressed"] for series in study["series"]}
    assert all(fat[number] for number in ROLES[name]["dce"])
    assert all(fat[number] is False for number in ROLES[name].get("t1", ()))


@pytest.mark.parametrize("name", ROLES)
def test_read_finds_phases_without_descriptions(studies, stripped, name):
    pairs = zip(
        *(lobule.read(directory / name).require_phases() for directory in (studies, stripped)), strict=True
    )
    assert all(np.array_equal(first.volume.read([30]), second.volume.read([30])) for first, second in pairs)


@pytest.mark.parametrize("name", REFERENCES)
def test_ftv_matches_trial_counts(studies, stripped, run, name):
    voi, neighbors, voxels, washout = REFERENCES[name]
    results = [
        json.loads(run("ftv", directory / name, "--voi", *voi, "--min-neighbors", neighbors, "--json").out)
        for directory in (studies, stripped)
    ]
    assert results[0]["voxels"] == results[1]["voxels"] == pytest.approx(voxels, rel=0.01)
    assert results[0]["washout_voxels"] == results[1]["washout_voxels"] == pytest.approx(washout, rel=0.01)


def test_ftv_mask_matches_trial_mask(studies):
    voi, neighbors, _, _ = REFERENCES["ISPY1_1002"]
    mask = lobule.ftv(studies / "ISPY1_1002", voi, min_neighbors=neighbors).mask
    seg = next(
        path
        for path in list_files(studies / "ISPY1_1002")
        if pydicom.dcmread(path, force=True, specific_tags=["SeriesNumber"]).get("SeriesNumber") == 32100
    )
    assert compute_dice(mask.array, read_mask(seg, mask.grid)) >= 0.99


@pytest.mark.parametrize("name", ROLES)
def test_convert_matches_dcm2niix(studies, tmp_path, name):
    sidecar = lobule.convert(studies / name, tmp_path / "converted")
    subprocess.run(
        [find_program("dcm2niix"), "-z", "n", "-f", "%s_", "-o", tmp_path, studies / name],
        capture_output=True,
    )
    compared = 0
    for file, entry in sidecar["files"].items():
        actual = nibabel.as_closest_canonical(nibabel.load(tmp_path / "converted" / file))
        expected = [
            nibabel.as_closest_canonical(nibabel.load(path))
            for path in tmp_path.glob(f"{entry['series']}_*.nii")
        ]
        expected = [image for image in expected if image.shape[:3] == actual.shape]
        volumes = [
            volume for image in expected for volume in np.asarray(image.dataobj).reshape(*actual.shape, -1).T
        ]
        if volumes:
            assert all(np.allclose(image.affine, actual.affine, atol=0.02) for image in expected), file
            values = np.asarray(actual.dataobj).T
            assert any(np.array_equal(volume, values) for volume in volumes), file
            compared += 1
    assert compared == len(sidecar["files"])


def test_fit_adc_matches_scanner_map(studies):
    study = lobule.read(studies / "siemens_axial")
    volumes = select_diffusion_volumes(study)
    actual, expected = fit_adc(volumes).array, study.get_usable_series("adc")[0].volumes[0].load().array
    tissue = (expected > 0) & (volumes[0].load().array > np.percentile(volumes[0].load().array, 90))
    assert np.median(np.abs(actual - expected)[tissue] / expected[tissue]) < 0.02
