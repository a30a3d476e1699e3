from support.synthetic import read_csv

from lobule.io.tables.writer import write_table


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "-2.5", -3, 'a,"b"\nc']
    write_table(tmp_path / "t.csv", [{"=x": cell} for cell in cells])
    written = [row["'=x"] for row in read_csv(tmp_path / "t.csv")]
    assert written == ["'=1+1", "'+A1", "'-2+3", "'@SUM(A1)", "-2.5", "-3", 'a,"b"\nc']
