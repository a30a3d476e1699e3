import json
from collections import Counter

import numpy as np
import pytest
from support.synthetic import save_image

import lobule
from lobule.core.errors import InputError, OutputError
from lobule.datasets.manifest import read_manifest
from lobule.datasets.splits import split_folds


def write_image(path, seed):
    return save_image(path, np.random.default_rng(seed).integers(0, 256, (64, 64), np.uint8))


@pytest.fixture
def dataset(tmp_path):
    """Twenty patients with two images each. Every fourth is malignant, and p0 shares an image with p1."""
    lines = ["case,patient_id,diagnosis,note,image"]
    for index in range(40):
        write_image(tmp_path / f"data/{index}.png", 0 if index == 2 else index)
        diagnosis = "malignant" if index // 2 % 4 == 3 else "benign"
        lines.append(f"c{index},p{index // 2},{diagnosis},kept,{index}.png")
    (tmp_path / "data/manifest.csv").write_text("\n".join(lines))
    return tmp_path / "data"


def test_split_is_by_patient_stratified_and_readable(dataset, tmp_path, run):
    result = run(
        "dataset",
        "split",
        dataset,
        "-o",
        tmp_path / "out",
        "--val",
        0.1,
        "--folds",
        3,
        "--test",
        0.2,
        "--json",
    )
    assert result.status == 0
    rows = read_manifest(tmp_path / "out")
    assert json.loads(result.out)["case_counts"] == Counter(row.split for row in rows)
    assignments = {(row.patient, row.split, row.columns["fold"]) for row in rows}
    assert len(assignments) == 20
    assert len({(split, fold) for patient, split, fold in assignments if patient in ("p0", "p1")}) == 1
    test_rows = [row for row in rows if row.split == "test"]
    assert len({row.patient for row in test_rows} - {"p0"}) == 4
    assert [row.columns["diagnosis"] for row in test_rows].count("malignant") == 2
    assert {row.columns["fold"] for row in test_rows} == {""}
    assert all(row.paths["image"].is_file() and row.columns["note"] == "kept" for row in rows)
    for number, (_, validation_rows) in enumerate(split_folds(rows, 3, seed=9), 1):
        assert {row.columns["fold"] for row in validation_rows} == {str(number)}


def test_split_keeps_existing_test_rows_unless_resplit(dataset, tmp_path):
    def get_test_cases(source, name, **options):
        rows = read_manifest(lobule.split_dataset(source, tmp_path / name, **options).manifest)
        return [row.case for row in rows if row.split == "test"]

    expected = get_test_cases(dataset, "a.csv")
    assert expected == get_test_cases(dataset, "b.csv")
    assert expected == get_test_cases(tmp_path / "a.csv", "c.csv", val=0.2, seed=1)
    assert expected != get_test_cases(tmp_path / "a.csv", "d.csv", resplit=True, seed=1)


def test_split_rejects_bad_arguments_and_leaks(dataset):
    with pytest.raises(OutputError, match="overwrite"):
        lobule.split_dataset(dataset, dataset)
    with pytest.raises(InputError, match="sum below 1"):
        lobule.split_dataset(dataset, dataset / "a.csv", test=20)
    with pytest.raises(InputError, match="did you mean 'diagnosis'"):
        lobule.split_dataset(dataset, dataset / "a.csv", stratify="diagnoses")
    (dataset / "leak.csv").write_text("case,subject,split,image\na,p,train,5.png\nb,p,test,6.png")
    with pytest.raises(InputError, match="'p', or a copy of their image, is in the splits"):
        lobule.split_dataset(dataset / "leak.csv", dataset / "a.csv")
    assert [problem.kind for problem in lobule.check_dataset(dataset / "leak.csv").problems] == [
        "patient_in_two_splits"
    ]


def test_bus_bra_uses_its_published_folds(tmp_path):
    published = {
        f"bus_{index // 2:04d}-{'lr'[index % 2]}": str(3 * (index // 2) % 5 + 1) for index in range(20)
    }
    for seed, case in enumerate(published):
        write_image(tmp_path / f"BUSBRA/Images/{case}.png", seed)
    lines = [f"{case},benign,{fold}" for case, fold in published.items()]
    (tmp_path / "BUSBRA/5-fold-cv.csv").write_text("\n".join(["ID,Pathology,kFold", *lines]))
    for number, (_, validation_rows) in enumerate(split_folds(read_manifest(tmp_path), 5, seed=0), 1):
        assert [published[row.case] for row in validation_rows] == [str(number)] * 4
    result = lobule.split_dataset(tmp_path, tmp_path / "folds.csv", folds=5)
    assert result.has_stated_folds
    assert {row.case: row.columns["fold"] for row in read_manifest(result.manifest)} == published
    rows = read_manifest(lobule.split_dataset(tmp_path, tmp_path / "test.csv").manifest)
    assert [published[row.case] for row in rows if row.split == "test"] == ["1"] * 4


def test_patient_in_two_stated_folds_is_an_error(tmp_path):
    (tmp_path / "manifest.csv").write_text("case,patient,fold\na,p,1\nb,p,2")
    with pytest.raises(InputError, match="'p' has two values of 'fold'"):
        split_folds(read_manifest(tmp_path), 2, seed=0)
