"""seg.dcm and sr.dcm, checked by dciodvfy and read back by dcmqi and highdicom."""

import copy
import json
import re
import subprocess
import sys
from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom.sr.codedict import codes as standard_codes
from support.synthetic import create_ultrasound_dataset
from support.synthetic_mri import GRID, LESION, create_dce_datasets, write_datasets
from support.synthetic_results import (
    list_validator_errors,
    read_slicer_table,
    read_sr_groups,
    read_with_dcmqi,
    simulate_coarse_study,
    write_true_masks,
)

import lobule
from lobule.analysis.dicom_export import encode_dicom_objects
from lobule.core.descriptors import LesionDescriptors
from lobule.core.findings import Density, MriData
from lobule.core.image import LabelMap
from lobule.io.dicom.origin import create_slice_origin
from lobule.io.dicom.results import codes
from lobule.io.dicom.seg import read_seg_planes
from lobule.io.masks.segments import SegmentSelector
from lobule.io.sources import Source
from lobule.simulation.cohort import write_dicom
from lobule.simulation.ultrasound import on_screen, simulate_ultrasound


def check_mri(directory, scratch):
    stored = json.loads((directory / "findings.json").read_text())
    assert list_validator_errors(directory / "seg.dcm") == list_validator_errors(directory / "sr.dcm") == []
    masks = {
        kind: sitk.GetArrayFromImage(sitk.ReadImage(directory / f"{kind}.nii.gz"))
        for kind in ("lesions", "breast", "fgt")
    }
    expected = {f"Lesion {element['id']}": masks["lesions"] == element["id"] for element in stored["lesions"]}
    for side, value in (("right", 1), ("left", 2)):
        expected[f"Breast, {side}"] = masks["breast"] == value
        expected[f"Fibroglandular tissue, {side}"] = masks["fgt"] == value
    seg = pydicom.dcmread(directory / "seg.dcm")
    names = {
        create_sequence.SegmentLabel: create_sequence.SegmentNumber for create_sequence in seg.SegmentSequence
    }
    assert set(names) == {name for name, mask in expected.items() if mask.any()}
    dcmqi_masks = read_with_dcmqi(directory / "seg.dcm", directory / "lesions.nii.gz", scratch / "dcmqi")
    assert all(np.array_equal(dcmqi_masks[number], expected[name]) for name, number in names.items())

    groups = read_sr_groups(directory / "sr.dcm")
    for lesion in stored["lesions"]:
        group = groups[f"Lesion {lesion['id']}"]
        assert (group["side"], names[f"Lesion {lesion['id']}"]) == (lesion["side"], lesion["id"])
        assert group["Long axis"] == (lesion["long_axis"], "mm")
        assert group["Short axis"] == (lesion["short_axis"], "mm")
        assert group["Volume"] == (lesion["volume_ml"], "ml")
        assert group["Functional tumour volume"] == (lesion["ftv_ml"], "ml")
        assert group["Early percent enhancement"] == (lesion["kinetics"]["pe"], "%")
    for side, density in stored["density"].items():
        breast, fgt = (groups.get(f"{name}, {side}", {}) for name in ("Breast", "Fibroglandular tissue"))
        assert breast.get("side", side) == fgt.get("side", side) == side
        assert breast.get("Volume", [None])[0] == density["breast_ml"]
        assert breast.get("Percent Fibroglandular Tissue", [None])[0] == density["percent"]
        assert fgt.get("Volume", [None])[0] == density["fgt_ml"]
    assert groups["Summary"]["Functional tumour volume"] == (stored["ftv_ml"], "ml")
    assert groups["Summary"]["Comment"] == ["Research use only.", *stored["warnings"]]
    assert len(read_slicer_table(directory / "sr.dcm")) == (len(stored["lesions"]) or len(stored["density"]))
    assert highdicom.seg.segread(directory / "seg.dcm").number_of_segments == len(names)
    return seg


def check_ultrasound(findings, directory):
    assert list_validator_errors(directory / "sr.dcm") == []
    groups = read_sr_groups(directory / "sr.dcm")
    assert groups["Summary"]["Number of lesions"][0] == len(findings.lesions)
    assert len(read_slicer_table(directory / "sr.dcm")) == len(findings.lesions)
    assert (directory / "seg.dcm").exists() == bool(findings.lesions)
    for lesion in findings.lesions:
        group, unit = groups[f"Lesion {lesion.id}"], {"mm": "mm", "px": "{pixels}"}[lesion.unit]
        assert (group["Long axis"], group["Short axis"]) == (
            (lesion.long_axis, unit),
            (lesion.short_axis, unit),
        )
        assert (group["Area"][0], group["side"]) == (lesion.area, lesion.side)
    if findings.lesions:
        assert list_validator_errors(directory / "seg.dcm") == []
        frames = highdicom.seg.segread(directory / "seg.dcm").pixel_array.reshape(
            -1, *findings.mask.array.shape
        )
        labels = sum(number * frame for number, frame in enumerate(frames, 1))
        assert np.array_equal(labels, Image.open(directory / "lesions.png"))


def analyze_dataset(dataset, directory, **options):
    directory.mkdir(exist_ok=True)
    dataset.save_as(directory / "in.dcm")
    findings = lobule.analyze(directory / "in.dcm", **options)
    return findings, findings.save(directory / "out")


def test_mri_seg_references_sources_around_a_missing_slice(tmp_path):
    simulated = simulate_coarse_study()
    write_dicom(simulated.study, tmp_path / "in")
    sources = {image.SOPInstanceUID: image for image in map(pydicom.dcmread, (tmp_path / "in").iterdir())}
    gap = simulated.masks["lesions"].grid.to_patient(np.argwhere(simulated.masks["lesions"].array)[0, ::-1])[
        2
    ]
    for image in sources.values():
        if abs(image.ImagePositionPatient[2] - gap) < 0.1:
            (tmp_path / image.filename).unlink()
    findings = lobule.analyze(
        lobule.read(tmp_path / "in", fill_gaps=True),
        correct_motion=False,
        **write_true_masks(tmp_path, simulated),
    )
    seg = check_mri(findings.save(tmp_path / "out"), tmp_path)
    frames = seg.PerFrameFunctionalGroupsSequence
    assert 0 < sum(not frame.DerivationImageSequence for frame in frames) <= 5
    for frame in (frame for frame in frames if frame.DerivationImageSequence):
        source = sources[frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        assert source.ImagePositionPatient == frame.PlanePositionSequence[0].ImagePositionPatient
        assert source.AcquisitionTime == "101230"  # the first phase after contrast
    assert (seg.FrameOfReferenceUID, seg.PatientID) == (source.FrameOfReferenceUID, source.PatientID)
    report = highdicom.sr.srread(tmp_path / "out/sr.dcm").content
    segments = [group.referenced_segment for group in report.get_volumetric_roi_measurement_groups()]
    assert {segment.referenced_sop_instance_uid for segment in segments} == {seg.SOPInstanceUID}


def test_seg_references_enhanced_mri_by_frame(tmp_path):
    def create_sequence(**values):
        dataset = pydicom.Dataset()
        dataset.update(values)
        return [dataset]

    frames = [
        (index, image) for index, images in enumerate(create_dce_datasets((3, 3, 3))) for image in images
    ][::-1]
    file = copy.deepcopy(frames[0][1])
    file.set_pixel_data(np.stack([image.pixel_array for _, image in frames]), "MONOCHROME2", 16)
    file.SOPClassUID = pydicom.uid.EnhancedMRImageStorage
    file.PerFrameFunctionalGroupsSequence = [
        create_sequence(
            PlanePositionSequence=create_sequence(ImagePositionPatient=image.ImagePositionPatient),
            FrameContentSequence=create_sequence(TemporalPositionIndex=index + 1),
        )[0]
        for index, image in frames
    ]
    origin = create_slice_origin(lobule.read(write_datasets(tmp_path, [file])).phases[1].volume.headers)
    breast = LabelMap(np.zeros(GRID.shape, np.uint8), GRID)
    breast.array[LESION] = 2
    density = {"left": Density(1.7, 0.0, 0.0, None, [])}
    findings = MriData(
        case="",
        modality="mri",
        lesions=[],
        density=density,
        flags=[],
        warnings=[],
        provenance={"input_sha256": "", "supplied": ["breast"], "models": {}},
    )
    for name, content in zip(
        ("seg", "sr"), encode_dicom_objects(findings, origin, {"breast": breast}), strict=True
    ):
        (tmp_path / name).write_bytes(content)
        assert list_validator_errors(tmp_path / name) == []
    groups = pydicom.dcmread(tmp_path / "seg").PerFrameFunctionalGroupsSequence
    assert len(groups) == 4
    for group in groups:
        source = group.DerivationImageSequence[0].SourceImageSequence[0]
        phase, image = frames[source.ReferencedFrameNumber - 1]
        assert (source.ReferencedSOPInstanceUID, phase) == (file.SOPInstanceUID, 1)
        assert image.ImagePositionPatient == group.PlanePositionSequence[0].ImagePositionPatient


@pytest.mark.parametrize("name", ["ISPY1_1002", "UCSF-BR-06", "siemens_axial"])
def test_real_mri_objects_validate(studies, tmp_path, name):
    seg = check_mri(lobule.analyze(studies / name).save(tmp_path / "out"), tmp_path)
    assert seg.SegmentationType == "BINARY"


@pytest.mark.parametrize("number", [1, 2, 3])
def test_real_ultrasound_objects_validate(data, tmp_path, number):
    findings = lobule.analyze(data / f"ultrasound_dicom/toshiba_breast_{number}.dcm")
    check_ultrasound(findings, findings.save(tmp_path / "out"))
    assert pydicom.dcmread(tmp_path / "out/sr.dcm").PatientName.family_name.startswith("Anonymized")


def test_seg_round_trips_unaligned_frames_without_calibration(screen, tmp_path):
    dataset = create_ultrasound_dataset(screen.image[:-1, :-3])
    del dataset.SequenceOfUltrasoundRegions
    labels = np.zeros(screen.image[:-1, :-3].shape, np.uint8)
    labels[200:220, 300:340], labels[220:250, 300:310], labels[300:311, 400:421] = 1, 2, 3
    Image.fromarray(labels).save(tmp_path / "mask.png")
    findings, directory = analyze_dataset(dataset, tmp_path, lesions=tmp_path / "mask.png")
    assert labels.size % 8 and [lesion.unit for lesion in findings.lesions] == ["px"] * 3
    check_ultrasound(findings, directory)
    assert np.array_equal(
        read_seg_planes(Source(directory / "seg.dcm"), SegmentSelector(), findings.origin)[None], labels
    )


def test_cine_refers_to_the_reported_frame(screen, tmp_path):
    normal = on_screen(simulate_ultrasound(0, lesion=False)).image
    findings, directory = analyze_dataset(create_ultrasound_dataset([normal, normal, screen.image]), tmp_path)
    check_ultrasound(findings, directory)
    frame = pydicom.dcmread(directory / "seg.dcm").PerFrameFunctionalGroupsSequence[0]
    assert (
        frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber
        == findings.frame + 1
        == 3
    )
    (group,) = highdicom.sr.srread(directory / "sr.dcm").content.get_planar_roi_measurement_groups()
    assert group.referenced_segmentation_frame.source_image_for_segmentation.referenced_frame_numbers == [3]
    assert [labels.any() for _, labels in findings.cine] == [False, False, True]


@pytest.mark.parametrize(
    ("charset", "name"), [("ISO_IR 100", "Müller^Zoë"), (["", "ISO 2022 IR 87"], "A^B=山田^花子")]
)
def test_export_copies_patient_attributes_in_any_charset(screen, tmp_path, charset, name):
    dataset = create_ultrasound_dataset(screen.image)
    dataset.SpecificCharacterSet, dataset.PatientName, dataset.PatientSex = charset, name, "FEMALE"
    dataset.AccessionNumber, dataset.IssuerOfPatientID, dataset.PatientBirthDate = (
        "A7",
        "HOSPITAL",
        "00000000",
    )
    directory = analyze_dataset(dataset, tmp_path)[1]
    keywords = (
        "PatientName",
        "PatientID",
        "IssuerOfPatientID",
        "PatientBirthDate",
        "AccessionNumber",
        "StudyInstanceUID",
    )
    for file in ("seg.dcm", "sr.dcm"):
        result = pydicom.dcmread(directory / file)
        assert [result.get(keyword) for keyword in keywords] == [dataset.get(keyword) for keyword in keywords]


def test_uids_follow_from_input_options_and_result(screen, tmp_path):
    def render_objects(findings):
        return [findings.render_files()[name] for name in ("seg.dcm", "sr.dcm")]

    def collect_uids(findings):
        read = [
            pydicom.dcmread(pydicom.filebase.DicomBytesIO(content)) for content in render_objects(findings)
        ]
        return {uid for element in read for uid in (element.SOPInstanceUID, element.SeriesInstanceUID)}

    first, second = (
        analyze_dataset(create_ultrasound_dataset(screen.image), tmp_path / name)[0] for name in "ab"
    )
    assert render_objects(first) == render_objects(replace(second, case="renamed"))
    moved = replace(first, mask=replace(first.mask, array=np.roll(first.mask.array, 1)))
    model = first.provenance["models"]["ultrasound-lesion"] | {"name": "é", "sha256": ""}
    retrained = replace(first, provenance=first.provenance | {"models": {"ultrasound-lesion": model}})
    boxed = lobule.analyze(tmp_path / "a/in.dcm", box=first.lesions[0].box.scale(1.3))
    other = analyze_dataset(create_ultrasound_dataset(screen.image, seed=5), tmp_path / "c")[0]
    assert len(set().union(*map(collect_uids, (first, moved, retrained, boxed, other)))) == 20


def test_export_is_skipped_without_source_uids(screen, tmp_path):
    dataset = create_ultrasound_dataset(screen.image)
    dataset.StudyInstanceUID = ""
    findings, directory = analyze_dataset(dataset, tmp_path)
    assert (list(directory.glob("*.dcm")), "no DICOM SEG or SR" in findings.warnings[-1]) == ([], True)


def test_sr_without_lesions_is_valid_and_states_zero(tmp_path):
    dataset = create_ultrasound_dataset(on_screen(simulate_ultrasound(0, lesion=False)).image)
    findings, directory = analyze_dataset(dataset, tmp_path)
    assert findings.lesions == []
    check_ultrasound(findings, directory)


def test_sr_has_malignancy_and_descriptors_and_equal_table_columns(screen, tmp_path):
    labels = np.zeros(screen.image.shape, np.uint8)
    labels[200:220, 300:340] = 1
    labels[300:320, 400:430] = 2
    Image.fromarray(labels).save(tmp_path / "mask.png")
    findings, _ = analyze_dataset(
        create_ultrasound_dataset(screen.image), tmp_path, lesions=tmp_path / "mask.png"
    )
    first, second = findings.lesions
    descriptors = LesionDescriptors("oval", "not circumscribed", None, "shadowing", solidity=0.9)
    lesions = [
        replace(first, confidence=0.8, malignancy=0.25, descriptors=descriptors),
        replace(second, confidence=None, malignancy=0.75, descriptors=None),
    ]
    findings = replace(findings, lesions=lesions)
    check_ultrasound(findings, findings.save(tmp_path / "edited"))
    group = read_sr_groups(tmp_path / "edited/sr.dcm")["Lesion 1"]
    assert group["Malignancy score (research use only)"] == (0.25, "1")
    assert (group["Model confidence"][0], group["Solidity"][0]) == (0.8, 0.9)
    meanings = [group[name].meaning for name in ("Shape", "Margins", "Posterior acoustic features")]
    assert meanings == ["Ovoid shape (Oval)", "Non-circumscribed margin", "Posterior shadowing"]
    assert "Echo pattern" not in group
    assert "not a diagnosis" in group["Comment"][0]
    table = read_slicer_table(tmp_path / "edited/sr.dcm")
    assert [float(row["measurementItems"][-1]["value"]) for row in table] == [0.25, 0.75]


def test_descriptor_codes_are_those_of_the_standard():
    for code in (*codes.DESCRIPTORS.values(), *codes.DESCRIPTOR_LABELS.values()):
        if code.scheme != codes.PRIVATE:
            scheme = getattr(standard_codes, code.scheme)
            name = "".join(word.capitalize() for word in re.findall(r"\w+", code.meaning))
            assert getattr(scheme, name).value == code.value


def test_dicom_export_imports_no_code_dictionaries():
    script = "import sys, lobule.analysis.dicom_export; print({'highdicom', 'pydicom.sr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
