import pickle
import shutil

import pytest
from support.synthetic_mri import create_dce_datasets, write_datasets

import lobule
from lobule.cohort.discovery import find_jobs
from lobule.core.mri import MriReadOptions


@pytest.fixture
def exports(tmp_path):
    """One study as DICOM, and as NIfTI with a sidecar."""
    write_datasets(tmp_path / "dicom", *create_dce_datasets())
    lobule.convert(tmp_path / "dicom", tmp_path / "nifti")
    return tmp_path


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("kind", ["dicom", "nifti"])
def test_pickled_job_reads_whole_study(exports, kind, is_zipped):
    path = exports / kind
    if is_zipped:
        path = exports / shutil.make_archive(str(path), "zip", path)
    (job,) = find_jobs(path, None, MriReadOptions())
    actual, expected = pickle.loads(pickle.dumps(job)).read(MriReadOptions()), lobule.read(path)
    assert (actual.name, actual.compute_fingerprint()) == (expected.name, expected.compute_fingerprint())
    assert [phase.time for phase in actual.phases] == [phase.time for phase in expected.phases]


@pytest.mark.parametrize(("kind", "pattern"), [("dicom", "*"), ("nifti", "study.json")])
def test_state_checksum_covers_every_file_of_study(exports, kind, pattern):
    def compute_checksum():
        (job,) = find_jobs(exports / kind, None, MriReadOptions())
        return job.compute_state_checksum()

    before = compute_checksum()
    assert compute_checksum() == before
    with max((exports / kind).rglob(pattern)).open("ab") as file:
        file.write(b"  ")
    assert compute_checksum() != before


def test_job_path_within_zip_is_valid_input(tmp_path):
    for name in ("p1", "p2"):
        for index, series in enumerate(create_dce_datasets(study=name)):
            write_datasets(tmp_path / f"tree/{name}/series{index}", series)
    archive = tmp_path / shutil.make_archive(tmp_path / "all", "zip", tmp_path / "tree")
    job = find_jobs(archive, None, MriReadOptions())[0]
    assert job.path == str(archive / "p1")
    (reopened,) = find_jobs(archive / "p1", None, MriReadOptions())
    assert (reopened.key, reopened.state_checksum) == (job.key, job.state_checksum)
