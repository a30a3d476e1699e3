import pytest

from lobule.core.errors import InputError
from lobule.io.masks.segments import Segment, SegmentSelector

NAMES = ["Breast", "Dense", "Tumour", "Implant", "Segment_5"]


def select_names(names, *arguments):
    segments = [Segment(name, 1) for name in names]
    return [segment.name for segment in SegmentSelector(*arguments).select_segments(segments)]


@pytest.mark.parametrize(
    ("structure", "of_a_data_set", "of_a_correction"),
    [
        ("lesion", ["Tumour"], ["Tumour", "Segment_5"]),
        ("fgt", ["Dense"], ["Dense"]),
        ("breast", NAMES[:4], ["Breast", "Dense"]),
    ],
)
def test_selector_chooses_segments_by_structure(structure, of_a_data_set, of_a_correction):
    assert select_names(NAMES, structure) == of_a_data_set
    assert select_names(NAMES, structure, True) == of_a_correction
    assert select_names(["Segment_1", "ignore"], structure) == ["Segment_1"]


def test_anatomy_alone_means_no_lesion_only_in_a_correction():
    assert select_names(NAMES[:2], "lesion", True) == []
    with pytest.raises(InputError, match="like 'lesion', found 'Breast', 'Dense'"):
        select_names(NAMES[:2], "lesion")
    with pytest.raises(InputError, match="like 'fgt', found 'Breast'"):
        select_names(NAMES[:1], "fgt", True)


@pytest.mark.parametrize(
    ("name", "structure"),
    [
        *[(name, "ignore") for name in ("non-tumour", "NonTumor", "no lesion", "not_tumor", "tumor-free")],
        *[(name, "ignore") for name in ("No breast lesion", "peritumoral", "Background")],
        *[
            (name, "breast")
            for name in ("non-dense", "nondense", "Non-fibroglandular", "breast without tumor")
        ],
        *[(name, "lesion") for name in ("non-mass enhancement", "non-invasive carcinoma", "Nodule 2")],
        ("non-enhancing tumor", "lesion"),
        ("Segment_1", None),
    ],
)
def test_structure_excludes_negated_words(name, structure):
    assert Segment(name, 1).structure == structure


@pytest.mark.parametrize("is_correction", [False, True])
def test_negated_segments_are_never_selected(is_correction):
    assert select_names(["non-dense", "dense"], "fgt", is_correction) == ["dense"]
    assert select_names(["non-tumour", "tumour"], "lesion", is_correction) == ["tumour"]
    with pytest.raises(InputError, match="found 'no lesion'"):
        select_names(["no lesion"], "lesion", is_correction)
