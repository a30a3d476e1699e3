import json
import zipfile

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid
from support.cohorts import InlinePool, read_statuses
from support.synthetic import create_ultrasound_dataset, read_csv, save_image


@pytest.fixture(autouse=True)
def inline_workers(monkeypatch):
    monkeypatch.setattr("lobule.cohort.process_pool.ProcessPool", InlinePool)


@pytest.fixture
def scans(tmp_path, screen, phantom):
    directory = tmp_path / "scans"
    save_image(directory / "a/scan.png", screen.image)
    save_image(directory / "b/Scan.jpg", phantom.image)
    dataset = create_ultrasound_dataset(screen.image)
    dataset.PatientName, dataset.PatientBirthDate, dataset.AccessionNumber = (
        "Secret^Name",
        "19500101",
        "ACC77",
    )
    (directory / "Secret Name").mkdir()
    dataset.save_as(directory / "Secret Name/Secret")
    return directory


def test_analyze_directory_writes_cases_and_skips_other_files(run, scans, tmp_path, screen):
    (scans / "notes.txt").write_text("not an image")
    (scans / "._scan.png").write_bytes(b"from a Mac")
    save_image(scans / "scan_mask.png", screen.mask)
    output = tmp_path / "out"
    result = run("analyze", scans, "-o", output)
    assert (result.status, result.out) == (0, "")
    pseudonym, *plain = read_statuses(output)
    assert pseudonym.startswith("us-")
    assert plain == ["scan", "Scan-2"]
    assert {path.name for path in (output / "scan").iterdir()} == {
        "findings.json",
        "lesions.png",
        "report.html",
        "thumbnail.jpg",
    }
    findings = json.loads((output / pseudonym / "findings.json").read_text())
    assert {"case", "modality", "lesions", "density", "ftv_ml", "warnings", "provenance"} < set(findings)
    assert (findings["format"], findings["case"]) == (1, pseudonym)
    assert float(read_csv(output / "lesions.csv")[0]["long_axis"]) == findings["lesions"][0]["long_axis"]
    assert np.unique(Image.open(output / pseudonym / "lesions.png")).tolist() == [0, 1]


def test_identity_appears_only_in_sources_csv_and_dicom_objects(run, scans, tmp_path):
    (scans / "Secret Name/Secret.dcm").write_bytes((scans / "Secret Name/Secret").read_bytes()[:2000])
    (scans / "Secret.zip").write_bytes(b"broken")
    run("analyze", scans, "-o", tmp_path / "out")
    for path in (tmp_path / "out").rglob("*"):
        content = path.name.encode() + (path.read_bytes() if path.is_file() else b"")
        assert any(word in content for word in (b"Secret", b"19500101", b"ACC77")) == (
            path.name in ("sources.csv", "seg.dcm", "sr.dcm")
        )


def test_zip_results_equal_directory_results(run, scans, tmp_path):
    with zipfile.ZipFile(tmp_path / "scans.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in scans.rglob("*"):
            archive.write(path, path.relative_to(scans))
    for name in ("scans", "scans.zip"):
        assert run("analyze", tmp_path / name, "-o", tmp_path / f"{name}-out").status == 0
    assert read_csv(tmp_path / "scans-out/lesions.csv") == read_csv(tmp_path / "scans.zip-out/lesions.csv")


def test_each_invalid_file_is_one_error_and_others_finish(run, scans, tmp_path, screen):
    dicom, png = (scans / "Secret Name/Secret").read_bytes(), (scans / "a/scan.png").read_bytes()
    bad = {"cut.dcm": dicom[:-5000], "header.dcm": dicom[:400], "cut.png": png[:9000], "empty.jpg": b""}
    bad |= {"text.dcm": b"hello" * 99, "cut.nii.gz": b"\x1f\x8b\x08", "cut.zip": b"PK\x03\x04"}
    for name, content in bad.items():
        (scans / name).write_bytes(content)
    dataset = create_ultrasound_dataset(screen.image)
    dataset.compress(uid.JPEG2000Lossless)
    dataset.save_as(scans / "packed.dcm")
    (scans / "packed.dcm").write_bytes((scans / "packed.dcm").read_bytes()[:-5000])
    dataset.Modality = "CT"
    dataset.save_as(scans / "ct.dcm")
    save_image(scans / "blank.png", np.zeros((99, 99), np.uint8))
    names = [*bad, "packed.dcm", "ct.dcm", "blank.png"]
    result = run("analyze", scans, "-o", tmp_path / "out")
    assert result.status == 1
    assert [sum(f"{scans / name}:" in line for line in result.err.splitlines()) for name in names] == [
        1
    ] * len(names)
    assert "modality is CT" in result.err
    assert sorted(read_statuses(tmp_path / "out").values()) == ["failed"] * len(names) + ["ok"] * 3
    assert sum(path.is_dir() for path in (tmp_path / "out").iterdir()) == 3


@pytest.mark.parametrize("name", ["absent.png", "empty", "notes.txt", "bad.png"])
def test_unusable_input_exits_with_2(run, tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("text")
    (tmp_path / "bad.png").write_text("text")
    result = run("analyze", tmp_path / name, "-o", tmp_path / "out")
    assert result.status == 2
    assert len(result.err.splitlines()) == 1
    assert name in result.err


def test_later_runs_add_cases_and_keep_other_files(run, scans, tmp_path):
    output = tmp_path / "out"
    run("analyze", scans / "a", "-o", output)
    first = (output / "scan/findings.json").read_bytes()
    (output / "scan/my-notes.txt").write_text("mine")
    for directory in ("b", "a", "b"):
        assert run("analyze", scans / directory, "-o", output).status == 0
    assert list(read_statuses(output)) == ["scan", "Scan-2"]
    assert (output / "scan/findings.json").read_bytes() == first
    assert (output / "scan/my-notes.txt").read_text() == "mine"


def test_repaired_file_replaces_its_failed_row(run, scans, tmp_path):
    path = scans / "Secret Name/Secret"
    original = path.read_bytes()
    for content in (original[:2000], original):
        path.write_bytes(content)
        run("analyze", path, "-o", tmp_path / "out")
    assert list(read_statuses(tmp_path / "out").values()) == ["ok"]


def test_results_inside_the_input_are_not_analyzed_again(run, scans):
    for _ in range(2):
        assert run("analyze", scans, "-o", scans / "out", "--export", "radiomics").status == 0
    assert len(read_statuses(scans / "out")) == 3


def test_foreign_table_is_not_replaced(run, scans):
    (scans / "cohort.csv").write_text("case,image\nx,a/scan.png\n")
    assert run("analyze", scans / "cohort.csv", "-o", scans).status == 2
    assert (scans / "cohort.csv").read_text() == "case,image\nx,a/scan.png\n"


def test_index_lists_every_case_and_keeps_foreign_page(run, scans, tmp_path):
    for name in ("a", "b"):
        run("analyze", scans / name, "-o", tmp_path / "out")
    assert all(f'"{case}"' in (tmp_path / "out/index.html").read_text("utf-8") for case in ("scan", "Scan-2"))
    (tmp_path / "out/index.html").write_text("<title>Mine</title>")
    assert run("analyze", scans / "a", "-o", tmp_path / "out").status == 0
    assert (tmp_path / "out/index.html").read_text() == "<title>Mine</title>"


def test_manifest_names_and_columns_appear_in_tables(run, scans, tmp_path):
    output, manifest = tmp_path / "out", scans / "m.csv"
    manifest.write_text("case,image,spacing_mm,status,Note\nx,a/scan.png,0.08,new,=1+1\n")
    result = run("analyze", manifest, "-o", output, "--json")
    assert json.loads(result.out)["cases"][0]["lesions"][0]["unit"] == "mm"
    (row,) = read_csv(output / "cohort.csv")
    assert (row["case"], row["status"], row["manifest_status"], row["Note"]) == ("x", "ok", "new", "'=1+1")

    manifest.write_text("case,image\nx,b/Scan.jpg\n")
    assert "--overwrite" in run("analyze", manifest, "-o", output).err
    assert read_csv(output / "cohort.csv") == [row]
    assert run("analyze", manifest, "-o", output, "--overwrite").status == 0


def test_markup_in_case_name_is_escaped(run, scans, tmp_path):
    (scans / "m.csv").write_text("case,image\n&lt;b'x,a/scan.png\n")
    run("analyze", scans / "m.csv", "-o", tmp_path / "out")
    report = (tmp_path / "out/&lt;b'x/report.html").read_text()
    assert "&amp;lt;b&#39;x" in report
    assert "Research use only" in report


def test_radiomics_export_has_blanked_image_and_mask_on_one_grid(run, scans, tmp_path, screen):
    output = tmp_path / "out"
    run("analyze", scans / "Secret Name", "-o", output, "--export", "radiomics")
    (row,) = read_csv(output / "radiomics.csv")
    image, mask = (sitk.ReadImage(output / row[column]) for column in ("Image", "Mask"))
    assert image.GetSpacing() == mask.GetSpacing() == pytest.approx((0.08, 0.08))
    pixels = sitk.GetArrayFromImage(image)
    assert np.array_equal(pixels[screen.mask], screen.image[screen.mask])
    assert screen.image[0].any() and not pixels[0].any()  # The banner is blanked.
    shapes = sitk.LabelShapeStatisticsImageFilter()
    shapes.Execute(mask)
    area = float(read_csv(output / "lesions.csv")[0]["area"])
    assert shapes.GetPhysicalSize(int(row["Label"])) == pytest.approx(area, abs=0.01)


def test_models_and_recipes_list_bundled_entries(run):
    assert "ultrasound-lesion" in run("models").out
    assert json.loads(run("models", "ultrasound-lesion").out)["task"] == "ultrasound-lesion"
    assert "[augmentation]" in run("recipes", "ultrasound-lesion").out
