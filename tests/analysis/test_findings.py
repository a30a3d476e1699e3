import io
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import SimpleITK as sitk
from matplotlib.figure import Figure

import lobule
from lobule.core.errors import InputError
from lobule.io.arrays import create_ultrasound_study
from lobule.tasks.cases import UltrasoundCase


def create_trapezoid_screen(phantom, text):
    """Return a screen with a trapezoid scan area, and `text` in the corner of that area's bounding box."""
    rows, columns = np.indices(phantom.image.shape)
    height, width = phantom.image.shape
    inset = 0.25 * width * (1 - rows / height)
    screen = np.pad(phantom.image * ((columns > inset) & (columns < width - inset)), 40)
    for position in ((42, 60), (200, 20)):
        cv2.putText(screen, text, position, cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255)
    return screen


def create_axes():
    return Figure().subplots()


def test_outputs_omit_text_outside_scan_area(phantom, tmp_path):
    with_text, without_text = (create_trapezoid_screen(phantom, text) for text in ("DOE", ""))
    findings, expected = lobule.analyze(with_text), lobule.analyze(without_text)
    assert findings.lesions and (with_text != without_text).any()
    assert findings.render_thumbnail() == expected.render_thumbnail()
    exported = sitk.GetArrayFromImage(
        sitk.ReadImage(findings.save(tmp_path, export="radiomics") / "image.nrrd")
    )
    assert not exported[with_text != without_text].any()
    assert (exported == without_text).mean() > 0.98

    cine = lobule.analyze(replace(create_ultrasound_study(with_text), frame_count=2)).cine
    assert all(np.array_equal(pixels, exported) for pixels, _ in cine)


def test_evaluation_overlay_omits_text_outside_scan_area(phantom):
    with_text, without_text = (create_trapezoid_screen(phantom, text) for text in ("DOE", ""))
    case = UltrasoundCase(SimpleNamespace(read_still=lambda: create_ultrasound_study(with_text)))
    assert not case.load_display_image()[with_text != without_text].any()


def test_to_dataframe_has_row_for_each_lesion(mri_findings):
    table = mri_findings.to_dataframe()
    assert table["id"].tolist() == [1, 2]
    assert table["pe"].tolist() == [lesion.kinetics.pe for lesion in mri_findings.lesions]
    assert list(replace(mri_findings, lesions=[]).to_dataframe()) == list(table)


@pytest.mark.parametrize("lesion_id", [1, 2])
def test_plot_shows_patient_right_on_left(mri_findings, lesion_id):
    axes = mri_findings.plot(create_axes(), lesion_id=lesion_id)
    label_x = {text.get_text(): text.get_position()[0] for text in axes.texts}
    is_on_left = label_x[str(lesion_id)] < axes.images[0].get_array().shape[1] / 2
    assert is_on_left == (mri_findings.lesions[lesion_id - 1].side == "right")
    assert label_x["R"] < label_x["L"]


def test_loaded_findings_plot_stored_thumbnail(phantom, tmp_path):
    loaded = lobule.load_findings(lobule.analyze(phantom.image).save(tmp_path))
    axes = loaded.plot(create_axes())
    axes.figure.savefig(io.BytesIO())
    assert axes.images[0].get_array().ndim == 3
    with pytest.raises(InputError, match="study="):
        loaded.plot(create_axes(), lesion_id=1)


def test_html_summary_escapes_text(mri_findings):
    html = replace(mri_findings, case="<script>", warnings=["<i>"])._repr_html_()
    assert "<script>" not in html and "<i>" not in html
    assert "data:image/jpeg" in html and str(mri_findings.lesions[0].long_axis) in html


def test_import_lobule_is_lazy():
    code = "import sys, lobule; assert not {'numpy', 'pandas', 'torch'} & set(sys.modules); lobule.Lesion"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_save_keeps_mask_that_was_edited_in_place(phantom, tmp_path):
    findings = lobule.analyze(phantom.image)
    path = findings.save(tmp_path) / "lesions.png"
    findings.save(tmp_path)
    replace(findings.mask, array=np.roll(findings.mask.array, 9)).save(path)
    with pytest.raises(lobule.LobuleError, match="edited in place"):
        findings.save(tmp_path)
    lobule.analyze(phantom.image, lesions=path).save(tmp_path)
    assert lobule.load_findings(tmp_path).lesions[0].box == findings.lesions[0].box.shift(9, 0)
