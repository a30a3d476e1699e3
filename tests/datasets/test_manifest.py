from datetime import datetime

import openpyxl
import pytest
from support.synthetic_files import create_workbook

from lobule.core.errors import InputError
from lobule.core.mri import MriReadOptions
from lobule.datasets.manifest import read_manifest, require_labels, select_split
from lobule.datasets.splits import select_fitting_rows, select_scoring_rows, split_folds, split_training_rows
from lobule.longitudinal.manifest import read_visits
from lobule.training.recipe import load_recipe

CLEAN = "case,patient,split,spacing_mm,image\n007,p1,train,0.25,images/a.png\nb,p2,test,,images/b.png\n"


def read_text_manifest(tmp_path, text):
    (tmp_path / "m.csv").write_bytes(text.encode())
    return read_manifest(tmp_path / "m.csv")


def summarize_rows(rows):
    return [(row.case, row.patient, row.split, row.spacing_mm, row.paths) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";").replace("0.25", "0,25"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("case,patient,split,spacing_mm", "Case,PATIENT,Split,Spacing (mm)").replace(
            "train", "Train"
        ),
        "Our study, 2026\n\n" + CLEAN.replace("\nb", "\n,,,,\n\nb"),
        CLEAN.replace("train", "train."),
        CLEAN.replace("images/", "images\\"),
        CLEAN.replace("test,,", "test,NA,"),
        CLEAN.replace("images/a.png", '"""images\\a.png"""'),
        f"```\n{CLEAN}---,---,,,\n```\n",
        CLEAN + "Total,2,,,2\n",
        CLEAN + "Total (n=2),,,,\n",
        CLEAN + ",TOTAL:,,,\n",
        *[
            CLEAN.replace("patient", name)
            for name in ("patient_id", "Subject", "PatientID", "Participant ID")
        ],
        CLEAN.replace("split", "Subset"),
        "sep=;\r" + CLEAN.replace(",", ";").replace("\n", "\r"),
    ],
)
def test_read_manifest_accepts_csv_variants(tmp_path, text):
    assert summarize_rows(read_text_manifest(tmp_path, text)) == summarize_rows(
        read_text_manifest(tmp_path, CLEAN)
    )


def test_read_manifest_accepts_xlsx(tmp_path):
    book = openpyxl.Workbook()
    for line in CLEAN.splitlines():
        book.active.append([0.25 if cell == "0.25" else cell or None for cell in line.split(",")])
    book.save(tmp_path / "m.xlsx")
    assert summarize_rows(read_manifest(tmp_path / "m.xlsx")) == summarize_rows(
        read_text_manifest(tmp_path, CLEAN)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("case", "id"), "no header row with a column 'case'"),
        (CLEAN.replace("007", "B"), "line 3: the case 'b' appears twice"),
        (CLEAN.replace("007", "../x"), "cannot be a file name"),
        (CLEAN.replace("0.25", "0,25"), "line 2 has 6 cells"),
        (CLEAN.replace("0.25", "fine"), "line 2: spacing_mm is 'fine'"),
        (CLEAN.replace("0.25", "0"), "above 0"),
        (CLEAN.replace("patient", "Image"), "'image' appears twice"),
        ('case,area_mm2\na,"1,234"', "write 1234 or 1.234"),
        ("case,mask,other_mask_1\na,,b.png", "adds to 'mask', which is empty"),
        ("case,mask_labels\na,breast", "the like of 1=breast"),
        ("case,image\n", "no rows"),
        (CLEAN.replace("007", ""), "line 2: 'case' is empty"),
        (CLEAN.replace("p1", "1.23457E+11"), "a spreadsheet cut short"),
        (CLEAN.replace("images/a", '"images/a'), "line 2 opens a quotation mark"),
        (CLEAN.replace("images/a", "D:\\scans\\a"), "line 2: 'image' is a path on a Windows drive"),
        (CLEAN.replace("patient", "Spacing (mm)"), "'spacing_mm' appears twice"),
        ('case,x0,y0,x1,y1\na,1,1,"1,140",9', "write 1140 or 1.140"),
        ("case\nZo\u00eb\nZoe\u0308", "appears twice"),
    ],
)
def test_read_manifest_errors_name_the_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text_manifest(tmp_path, text)


def test_xlsx_cells_are_read_as_displayed(tmp_path):
    book = create_workbook([["case", "patient"], ["old", "draft"]])
    book.active.sheet_state, book.active = "hidden", book.create_sheet()
    sheet = book.active
    for row in (["Our study"], ["case", "patient"], [7, 123456789012], [8.0, None], [1.5, 2e16]):
        sheet.append(row)
    sheet["A3"].number_format = "000"
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("B3:B4")
    book.save(tmp_path / "m.xlsx")
    patients = {row.case: row.patient for row in read_manifest(tmp_path / "m.xlsx")}
    assert patients == {"007": "123456789012", "8": "123456789012", "1.5": "20000000000000000"}


def test_patient_names_match_in_any_case(tmp_path):
    rows = read_text_manifest(tmp_path, "case,patient,site\na,P1,Z\u00fcrich\nb,p1,ZU\u0308RICH")
    assert {(row.patient, row.site) for row in rows} == {("P1", "Zürich")}


def test_read_visits_accepts_xlsx(tmp_path):
    box = ["−141,1", 0, 0, 1, 1, 1]
    rows = [["Patient", "Visit", "Study", "X0", "Y0", "Z0", "X1", "Y1", "Z1"]]
    rows += [[12, datetime(2024, month, 1), f"s\\{month}", *box] for month in (3, 1)]
    create_workbook(rows).save(tmp_path / "v.xlsx")
    visits = read_visits(tmp_path / "v.xlsx", MriReadOptions())["12"]
    assert [(visit.name, visit.voi[0]) for visit in visits] == [
        ("2024-01-01", -141.1),
        ("2024-03-01", -141.1),
    ]
    (tmp_path / "v.csv").write_text("patient,visit,study\nP1,T0,a\np1,T1,b")
    assert list(read_visits(tmp_path / "v.csv", MriReadOptions())) == ["P1"]


@pytest.mark.parametrize("load", [read_manifest, load_recipe])
@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_other_encodings_are_named(tmp_path, load, encoding, line):
    (tmp_path / "file").write_text("case\nZoë", encoding)
    with pytest.raises(InputError, match=f"line {line} is not UTF-8.*save the file as UTF-8"):
        load(tmp_path / "file")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("rotation = 7,5", "'rotation = 7,5'; write decimals with a point"),
        ('zoom = "C:\\Users"', "Windows path"),
        ("zoom =\u00a01", r"line 2.*\\xa0"),
        ("Rotation = 7", "Rotation: unknown key"),
    ],
)
def test_load_recipe_explains_toml_errors(tmp_path, line, message):
    (tmp_path / "r.toml").write_text(f"\ufeff[augmentation]\r\n{line}\r\n", "utf-8")
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "r.toml")


def test_select_split_suggests_closest_name(tmp_path):
    with pytest.raises(InputError, match="did you mean 'test'"):
        select_split(read_text_manifest(tmp_path, CLEAN), "tset")


def test_require_labels_rejects_missing_mask(tmp_path):
    normal, unknown = read_text_manifest(tmp_path, "case,image,mask,label\na,a.png,,0\nb,b.png,,\n")
    require_labels([normal])
    with pytest.raises(InputError, match="'b'"):
        require_labels([normal, unknown])


def test_validation_is_by_patient_and_site_and_never_from_test(tmp_path):
    lines = [f"c{i},p{i // 3},s{i // 60},{'train' if i < 120 else 'test'}" for i in range(150)]
    rows = read_text_manifest(tmp_path, "\n".join(["case,patient,site,split", *lines]))
    training, validation = split_training_rows(rows, 0.2, None, 0)
    assert (len(training), len(validation)) == (96, 24)
    assert not {row.patient for row in training} & {row.patient for row in validation}
    assert [row.site for row in validation].count("s0") == 12
    assert {row.split for row in training + validation} == {"train"}
    assert {row.site for row in split_training_rows(rows, 0.2, "s1", 0)[0]} == {"s0"}


def test_patient_in_two_splits_is_refused(tmp_path):
    with pytest.raises(InputError, match="'p1' is in the splits 'test' and 'train'"):
        split_training_rows(read_text_manifest(tmp_path, CLEAN.replace("p2", "p1")), 0.2, None, 0)


def test_folds_validate_each_training_patient_once(tmp_path):
    lines = [f"c{i},p{i // 3},s{i // 60},{'train' if i < 120 else 'test'}" for i in range(150)]
    rows = read_text_manifest(tmp_path, "\n".join(["case,patient,site,split", *lines]))
    folds = split_folds(rows, 5, 0)
    assert sorted(row.case for _, validation in folds for row in validation) == sorted(
        row.case for row in rows[:120]
    )
    for training, validation in folds:
        assert (len(training), [row.site for row in validation].count("s0")) == (96, 12)
        assert not {row.patient for row in training} & {row.patient for row in validation}
    with pytest.raises(InputError, match="40 patients, found 41"):
        split_folds(rows, 41, 0)


def test_case_named_total_with_an_image_is_a_case(tmp_path):
    assert [row.case for row in read_text_manifest(tmp_path, CLEAN + "Total,p3,test,,c.png")] == [
        "007",
        "b",
        "Total",
    ]


@pytest.mark.parametrize(
    ("splits", "trained", "scored"),
    [(["test", "", ""], "12", "0"), (["test", "train", ""], "1", "02"), (["", "", ""], "012", "012")],
)
def test_blank_splits_follow_one_rule(tmp_path, splits, trained, scored):
    rows = read_text_manifest(
        tmp_path, "case,split\n" + "\n".join(f"{index},{name}" for index, name in enumerate(splits))
    )
    assert [row.case for row in select_fitting_rows(rows)] == list(trained)
    assert [row.case for row in select_scoring_rows(rows, None)] == list(scored)
