import pytest
from support.synthetic import compute_dice

import lobule

# The side, and the trial's box, neighbour count and FTV in ml.
REFERENCES = {
    "ISPY1_1002": ("right", (-141.1, -32.76, -22.59, -99.1, 15.68, 26.63), 9, 5.310),
    "UCSF-BR-06": ("left", (56.8, -78.93, -59.46, 140.8, -2.99, 27.73), 4, 40.643),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_analyze_finds_tumor_without_prompt(studies, name):
    side, voi, neighbor_count, ftv_ml = REFERENCES[name]
    study = lobule.read(studies / name)
    findings = lobule.analyze(study, min_neighbors=neighbor_count)
    assert (findings.lesions[0].side, list(findings.density)) == (side, [side])
    assert (
        compute_dice(
            findings.mask.array == 1, lobule.ftv(study, voi, min_neighbors=neighbor_count).mask.array
        )
        >= 0.7
    )
    assert set(findings.flags) <= {"unknown_timing", "cut_off"}
    assert findings.ftv_ml == pytest.approx(ftv_ml, rel=0.15)


def test_density_does_not_depend_on_fat_suppression(studies):
    unsuppressed, suppressed = (
        lobule.analyze(lobule.read(studies / "siemens_axial", roles=dict.fromkeys(others, "other"))).density
        for others in ((8, 9, 19), (4, 9, 19))
    )
    for side in ("right", "left"):
        assert unsuppressed[side].percent == pytest.approx(suppressed[side].percent, abs=3)
        assert unsuppressed[side].breast_ml == pytest.approx(suppressed[side].breast_ml, rel=0.15)
