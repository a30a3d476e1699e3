import pytest
from support.synthetic import read_csv

import lobule

pytestmark = pytest.mark.usefixtures("inline_workers")


def test_cohort_gives_typed_dataframes_and_findings(scans, output):
    (scans / "bad.png").write_text("corrupt")
    (scans / "m.csv").write_text("case,image,age,spacing_mm\n007,a.png,61,0.1\nNA,b.png,,\n=1,bad.png,40,\n")
    cohort = lobule.analyze_cohort(scans / "m.csv", output)
    cases = cohort.cases.set_index("case")
    assert list(cohort) == cases.index.tolist() == ["007", "NA", "=1"]
    assert cases["status"].tolist() == ["ok", "ok", "failed"]
    assert cases["age"].sum() == 101
    (lesion,) = cohort["007"].lesions
    assert cohort["007"].mask.array.max() == lesion.id
    assert cases.loc["007", "index_lesion_long_axis_mm"] == lesion.long_axis
    assert cases.loc["007", "total_lesion_area_mm2"] == lesion.area
    assert cohort.lesions["solidity"][0] == lesion.descriptors.solidity
    # A size in pixels never enters a column whose name says millimeters.
    assert cases.loc["NA", ["index_lesion_long_axis_mm", "total_lesion_area_mm2"]].isna().all()
    assert cohort.breasts.empty and "percent" in cohort.breasts
    assert "<table" in cohort._repr_html_()
    with pytest.raises(lobule.LobuleError, match="failed"):
        cohort["=1"]


def test_load_cohort_refuses_other_directory(scans):
    with pytest.raises(lobule.LobuleError, match="expected an output directory"):
        lobule.load_cohort(scans)


def test_radiomics_table_follows_corrections(run, scans, output):
    pytest.importorskip("zrad")
    assert run("analyze", scans, "-o", output, "--radiomics", "--spacing-mm", 0.1).status == 0
    features = lobule.load_cohort(output).radiomics
    assert features[["case", "lesion"]].to_numpy().tolist() == [["a", 1], ["b", 1]]
    assert features.select_dtypes("float").shape[1] > 20
    assert run("analyze", "-o", output, "--case", "a", "--remove-lesion", 1).status == 0
    assert [row["case"] for row in read_csv(output / "radiomics_features.csv")] == ["b"]
    assert not (output / "removed_rows.csv").exists()
