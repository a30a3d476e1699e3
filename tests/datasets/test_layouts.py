import json

import numpy as np
import openpyxl
import pytest
import SimpleITK as sitk
from support import synthetic_mri
from support.synthetic import save_image
from support.synthetic_mri import GRID, PHASES

from lobule.core.errors import InputError
from lobule.core.grid import Grid
from lobule.core.image import Image
from lobule.datasets.manifest import read_manifest
from lobule.datasets.samples import read_label, read_phases, read_study
from lobule.datasets.splits import select_fitting_rows, select_scoring_rows
from lobule.io.volumes import encode_nifti

PLANE = Grid.from_plane((20, 30))
PIXELS = np.arange(600, dtype=np.uint8).reshape(PLANE.shape)
LEFT, RIGHT = np.zeros((2, *PLANE.shape), bool)
LEFT[2:6, 2:6] = RIGHT[10:15, 20:25] = True
BREAST, DENSE, VESSELS = np.zeros((3, *GRID.shape), np.uint8)
BREAST[2:14, 5:35, 5:40] = DENSE[4:8, 10:20, 10:20] = VESSELS[9:11, 22:24, 10:30] = 1


def write_nifti(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_nifti(Image(array, GRID)))


def write_seg_nrrd(path, layers, segments):
    """`segments` are a name, a value and a layer each, or only a name as old versions of Slicer wrote."""
    images = [Image(layer, GRID).to_sitk() for layer in layers]
    image = sitk.Compose(images) if len(images) > 1 else images[0]
    for index, segment in enumerate(segments):
        for key, value in zip(("Name", "LabelValue", "Layer"), segment, strict=False):
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)


def read_row_mask(row):
    return row.read_mask(row.read().grid)


@pytest.mark.parametrize(
    ("name", "prefix"), [("BUSI", "busi_"), ("BrEaST", "breast_"), ("BUS-UCLM", "uclm_")]
)
def test_real_samples_agree_with_their_converted_copies(data, name, prefix):
    converted = {row.case: row for row in read_manifest(data / "ultrasound")}
    rows = read_manifest(data / "layouts" / name)
    assert len(rows) == {"BUSI": 4, "BrEaST": 2, "BUS-UCLM": 3}[name]
    for row in rows:
        kind, _, number = row.case.removeprefix("case").strip(")").partition(" (")
        copy = converted[prefix + kind + (f"_{number:0>3}" if number else "")]
        assert read_row_mask(row).mean() == pytest.approx(read_row_mask(copy).mean(), rel=0.02)
        assert (row.site, row.columns["diagnosis"]) == (copy.site, copy.columns["diagnosis"])
        assert row.spacing_mm == pytest.approx(copy.spacing_mm, abs=1e-5)


def test_busi_joins_an_images_masks(tmp_path):
    directory = tmp_path / "archive/Dataset_BUSI_with_GT/benign"
    save_image(directory / "benign (1).png", PIXELS)
    save_image(directory / "benign (1)_mask.png", LEFT)
    save_image(directory / "benign (1)_mask_1.png", np.dstack([RIGHT * np.uint8(255)] * 3))
    save_image(directory / "benign (10).png", PIXELS)
    first, incomplete = read_manifest(tmp_path)
    assert first.case == "benign (1)"
    assert np.array_equal(read_row_mask(first), LEFT | RIGHT)
    with pytest.raises(InputError, match=r"\(10\)_mask.png"):
        read_row_mask(incomplete)


def test_bus_bra_takes_patient_from_case_column(tmp_path):
    for name in ("0001-l", "0001-r", "0002-s"):
        save_image(tmp_path / f"Images/bus_{name}.png", PIXELS)
        save_image(tmp_path / f"Masks/mask_{name}.png", LEFT)
    (tmp_path / "bus_data.csv").write_text(
        "ID,Case,Pathology,Device\nbus_0001-l,7,benign,GE\nbus_0001-r,7,benign,GE\nbus_0002-s,8,malignant,GE\n"
    )
    rows = read_manifest(tmp_path)
    assert [(row.patient, row.columns["diagnosis"][0]) for row in rows] == [
        ("7", "b"),
        ("7", "b"),
        ("8", "m"),
    ]
    assert np.array_equal(read_row_mask(rows[2]), LEFT)
    assert read_manifest(tmp_path / "bus_data.csv") == rows


def test_breast_is_calibrated_and_its_normal_cases_need_no_mask(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["CaseID", "Image_filename", "Pixel_size", "Classification"])
    for number, diagnosis in enumerate(["benign", "normal", "malignant"], 1):
        book.active.append([number, f"case00{number}.png", 0.0078125, diagnosis])
        save_image(tmp_path / f"images/case00{number}.png", PIXELS)
    book.save(tmp_path / "BrEaST-Lesions-USG-clinical-data.xlsx")
    save_image(tmp_path / "images/case001_tumor.png", np.dstack([LEFT * np.uint8(255)] * 4))
    save_image(tmp_path / "images/case001_other1.png", np.dstack([RIGHT * np.uint8(255)] * 4))
    benign, normal, incomplete = read_manifest(tmp_path)
    assert benign.read().grid.spacing == (0.078125, 0.078125)
    assert np.array_equal(read_row_mask(benign), LEFT | RIGHT)
    assert normal.is_labeled and not read_row_mask(normal).any()
    with pytest.raises(InputError, match="case003_tumor"):
        read_row_mask(incomplete)


def test_bus_uclm_reads_red_and_excludes_mismatched_masks(tmp_path):
    colors = np.dstack([LEFT, RIGHT, LEFT & False]) * np.uint8(255)
    for name, mask in {"ALWI_000": colors, "HESN_000": colors[1:], "HESN_001": colors}.items():
        save_image(tmp_path / f"images/{name}.png", PIXELS)
        save_image(tmp_path / f"masks/{name}.png", mask)
    (tmp_path / "INFO.csv").write_bytes("\ufeffImage;Label\nALWI_000.png;Malignant\n".encode())
    rows = read_manifest(tmp_path)
    assert [row.patient for row in rows] == ["ALWI", "HESN", "HESN"]
    assert np.array_equal(read_row_mask(rows[0]), LEFT | RIGHT)
    assert select_fitting_rows(rows) == select_scoring_rows(rows, None) == [rows[0], rows[2]]


def test_mama_mia_maps_phases_sites_and_splits(tmp_path):
    phases = {
        "DUKE_001": [*PHASES[:2], PHASES[0], PHASES[2]],
        "ISPY1_1001": PHASES[:2],
        "NACT_01": PHASES[:2],
    }
    for case, volumes in phases.items():
        for index, volume in enumerate(volumes):
            write_nifti(tmp_path / f"images/{case}/{case.lower()}_{index:04d}.nii.gz", volume)
    for case in ("duke_001", "ispy1_1001"):
        write_nifti(tmp_path / f"segmentations/expert/{case}.nii.gz", DENSE)
    (tmp_path / "train_test_splits.csv").write_text("train_split,test_split\nDUKE_001,ISPY1_1001\nNACT_01,\n")
    rows = read_manifest(tmp_path)
    assert [(row.site, row.split) for row in rows] == [
        ("duke", "train"),
        ("ispy1", "test"),
        ("nact", "unlabelled"),
    ]
    assert synthetic_mri.matches_phases([phase.array for phase in read_phases(rows[0])])
    assert "late" not in rows[1].paths
    assert np.array_equal(read_label(rows[0], "mask", GRID).array, DENSE)
    (tmp_path / "images/DUKE_001/duke_001_0000.nii.gz").unlink()
    with pytest.raises(InputError, match="DUKE_001_0000"):
        read_phases(read_manifest(tmp_path)[0])


@pytest.mark.parametrize(
    ("layers", "segments", "masks"),
    [
        ([VESSELS + 2 * DENSE], [("Vessels", 1, 0), ("Dense", 2, 0)], "Segmentation_Masks_NRRD"),
        ([3 * VESSELS + DENSE], [("Dense", 1, 0), ("Vessels", 3, 0)], "manifest-1/Duke"),
        ([VESSELS | DENSE, DENSE], [("Dense", 1, 1), ("Vessels", 1, 0)], "Segmentation_Masks_NRRD"),
        (
            [VESSELS, DENSE],
            [("Vessels",), ("Dense",)],
            "downloads/PKG - Duke-Supplement-v3/Duke-Breast-Cancer-MRI-Supplement-v3/Segmentation_Masks_NRRD",
        ),
    ],
)
def test_duke_masks_are_selected_by_segment_name(tmp_path, layers, segments, masks):
    synthetic_mri.write_datasets(
        tmp_path / "manifest-1/Duke/Breast_MRI_001/study/series", *synthetic_mri.create_dce_datasets()
    )
    (tmp_path / "manifest-1/Duke/Breast_MRI_002/study").mkdir(parents=True)
    start = f"{masks}/Breast_MRI_001/Segmentation_Breast_MRI_001"
    write_seg_nrrd(tmp_path / f"{start}_Breast.seg.nrrd", [BREAST], [("Breast", 1, 0)])
    write_seg_nrrd(tmp_path / f"{start}_Dense_and_Vessels.seg.nrrd", layers, segments)
    row, bare = read_manifest(tmp_path)
    assert (row.patient, bare.split) == ("DUKE_001", "unlabelled")
    grid = read_study(row).get_anatomical_volume()[1].grid
    assert np.array_equal(read_label(row, "breast_mask", grid).array, BREAST)
    assert np.array_equal(read_label(row, "fgt_mask", grid).array, DENSE)


def test_segment_that_is_absent_is_named(tmp_path):
    write_seg_nrrd(tmp_path / "a.seg.nrrd", [VESSELS], [("Vessels", 1, 0)])
    (tmp_path / "manifest.csv").write_text("case,fgt_mask\na,a.seg.nrrd")
    with pytest.raises(InputError, match="like 'fgt', found 'Vessels'"):
        read_manifest(tmp_path)[0].read_mask(GRID, "fgt_mask")


def read_nnunet_layout(directory, channels, labels, ending):
    description = {"channel_names": dict(enumerate(channels)), "labels": labels, "file_ending": ending}
    (directory / "dataset.json").write_text(json.dumps(description))
    return read_manifest(directory)


@pytest.mark.parametrize(
    ("channels", "columns"),
    [
        (["T2", "post1", "pre", "post2", "T1"], {"t2": 0, "early": 1, "pre": 2, "late": 3, "t1": 4}),
        (["T1", "T1", "ADC"], {"pre": 0, "early": 1}),
        (["MRI"], {"t1": 0}),
    ],
)
def test_nnunet_channels_map_to_columns(tmp_path, channels, columns):
    for index in range(len(channels)):
        write_nifti(tmp_path / f"imagesTr/a_b_{index:04d}.nii.gz", PHASES[0])
    (row,) = read_nnunet_layout(tmp_path, channels, {"background": 0, "target": 1}, ".nii.gz")
    files = {name: f"a_b_{index:04d}.nii.gz" for name, index in columns.items()}
    assert {name: path.name for name, path in row.paths.items()} == files | {"mask": "a_b.nii.gz"}


def test_nnunet_labels_are_selected_by_name(tmp_path):
    for name in ("imagesTr/a_0000.png", "imagesTs/b_0000.png"):
        save_image(tmp_path / name, np.dstack([PIXELS] * 3))
    save_image(tmp_path / "labelsTr/a.png", (LEFT + 2 * RIGHT).astype(np.uint8))
    row, bare = read_nnunet_layout(tmp_path, "RGB", {"background": 0, "tumor": 1, "ignore": 2}, ".png")
    assert (row.split, bare.split) == ("train", "unlabelled")
    assert np.array_equal(read_row_mask(row), LEFT)
    row, _ = read_nnunet_layout(tmp_path, "RGB", {"background": 0, "whole tumor": [1, 2]}, ".png")
    assert np.array_equal(read_row_mask(row), LEFT | RIGHT)
    save_image(tmp_path / "labelsTr/a.png", LEFT)
    with pytest.raises(InputError, match="holds the value 255"):
        read_row_mask(row)
    assert np.array_equal(
        read_row_mask(read_nnunet_layout(tmp_path, "RGB", {"background": 0, "tumor": 1}, ".png")[0]), LEFT
    )


def test_directory_must_hold_exactly_one_data_set(tmp_path):
    save_image(tmp_path / "case001.png", PIXELS)
    with pytest.raises(InputError, match=r"no manifest\.csv.*BUSI"):
        read_manifest(tmp_path)
    save_image(tmp_path / "a/normal/normal (1).png", PIXELS)
    save_image(tmp_path / "b/BUSBRA/Images/bus_0001-l.png", PIXELS)
    with pytest.raises(InputError, match="holds 2 data sets"):
        read_manifest(tmp_path)


def test_real_bus_bra_has_published_folds(data):
    rows = read_manifest(data / "layouts/BUS-BRA")
    cells = {name: rows[0].columns[name] for name in ("patient", "diagnosis", "birads", "fold", "fold_10")}
    assert cells == {"patient": "3", "diagnosis": "malignant", "birads": "4", "fold": "4", "fold_10": "7"}
    assert len(rows) == 4 and all(read_row_mask(row).any() for row in rows)
