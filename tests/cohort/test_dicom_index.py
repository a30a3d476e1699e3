import json
import pickle
import shutil
from contextlib import closing

import psutil
import pytest
from support.synthetic_mri import (
    PHASES,
    create_datasets,
    create_dce_datasets,
    load_phases,
    matches_phases,
    write_datasets,
)

from lobule.cohort import dicom_index
from lobule.cohort.discovery import find_jobs
from lobule.core.mri import MriReadOptions
from lobule.io.dicom import headers
from lobule.io.discovery import find_contents


@pytest.fixture
def tree(tmp_path):
    """Studies mixed in one directory, spread over several, zipped, and of two patients under one UID."""
    root = tmp_path / "in"
    write_datasets(root / "a", *create_dce_datasets(study="one"), *create_dce_datasets(study="two")[:1])
    write_datasets(root / "b/c", *create_dce_datasets(study="two")[1:])
    for patient_id in "xy":
        write_datasets(root / "d", *create_dce_datasets(study="three", PatientID=patient_id))
    shutil.make_archive(
        root / "e", "zip", write_datasets(tmp_path / "loose", *create_dce_datasets(study="four"))
    )
    (root / "a/notes.txt").write_text("no image")
    return root


def find_mri_jobs(tree):
    with closing(dicom_index.DicomIndex(tree.parent)) as index:
        jobs = find_jobs(tree, None, MriReadOptions(), index)
    index.save(tree.parent)
    return [job for job in jobs if job.is_mri]


def test_batched_parallel_index_equals_single_pass(tree, monkeypatch):
    expected_checksums = {job.key: job.state_checksum for job in find_mri_jobs(tree)}
    (tree.parent / dicom_index.INDEX_FILE).unlink()
    monkeypatch.setattr(dicom_index, "BATCH_SIZE", 25)
    monkeypatch.setattr(dicom_index, "MAX_CACHED_FILES", 10)
    jobs = find_mri_jobs(tree)
    assert {job.key: job.state_checksum for job in jobs} == expected_checksums
    expected_sources = {study.name: set(study.sources) for study in find_contents(tree).mri}
    studies = [job.read(MriReadOptions()) for job in jobs]
    assert len(expected_sources) == 5
    assert {study.name: set(study.sources) for study in studies} == expected_sources
    assert all(matches_phases(load_phases(study)) for study in studies)
    assert min(job.voxel_count for job in jobs) >= PHASES[0].size
    assert len(pickle.dumps(jobs[-1])) < 2500  # Its 48 headers would be ten times larger.


def test_rerun_reads_headers_only_in_changed_directories(tree, monkeypatch):
    before, read_directories, read_headers = find_mri_jobs(tree), set(), headers.read_headers

    def record_read(source):
        read_directories.add(source.parent)
        return read_headers(source)

    monkeypatch.setattr(headers, "read_headers", record_read)
    assert [(job.key, job.state_checksum, job.voxel_count) for job in find_mri_jobs(tree)] == [
        (job.key, job.state_checksum, job.voxel_count) for job in before
    ]
    assert not read_directories
    write_datasets(tree / "b/c", create_datasets(PHASES[0], 9, study="two"))
    pairs = zip(before, find_mri_jobs(tree), strict=True)
    assert sum(old.state_checksum != new.state_checksum for old, new in pairs) == 1
    assert read_directories == {tree / "b/c"}


def test_index_file_has_no_identifier_and_is_rebuilt_if_corrupt(tree):
    study, path = find_mri_jobs(tree)[0].read(MriReadOptions()), tree.parent / dicom_index.INDEX_FILE
    text = path.read_text()
    assert not any(identifier in text for identifier in (str(tree), study.sources[0].name, "1.2."))
    assert {json.loads(line)["format"] for line in text.splitlines()} == {1}
    path.write_text(text[:-20])
    assert len(find_mri_jobs(tree)) == 5
    assert path.read_text() == text


def test_indexing_many_zips_keeps_few_open(tmp_path):
    write_datasets(tmp_path / "files", create_datasets(PHASES[0], 1)[:1])
    (tmp_path / "files/LICENSE").touch()
    for index in range(30):
        shutil.make_archive(tmp_path / f"in/{index}", "zip", tmp_path / "files")
    assert find_mri_jobs(tmp_path / "in")
    assert sum(file.path.endswith(".zip") for file in psutil.Process().open_files()) < 10
