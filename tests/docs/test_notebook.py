import json

import matplotlib
import pytest
from matplotlib import pyplot
from support.cohorts import InlinePool
from support.pages import ROOT

NOTEBOOK = json.loads((ROOT / "docs/tutorials/cohort.ipynb").read_text("utf-8"))
CODE_CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """The notebook's variables after all its cells have run."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lobule.cohort.process_pool.ProcessPool", InlinePool)
    matplotlib.use("agg")
    variables = {}
    for cell in CODE_CELLS:
        exec("".join(cell["source"]), variables)
    yield variables
    pyplot.close("all")


def test_notebook_produces_table_overlay_and_roc_curve(namespace):
    table = namespace["table"]
    assert (len(table), table.label.sum()) == (12, 9)
    assert len(namespace["overlay"].images) == 1
    curve = namespace["roc"].lines[0].get_xydata()
    assert (curve[0].tolist(), curve[-1].tolist()) == ([0, 0], [1, 1])
    assert curve[curve[:, 0] == 0, 1].max() > 0.6
    assert [(lesion.id, lesion.source) for lesion in namespace["corrected"].lesions] == [(2, "prompt")]


def test_analysis_cell_has_at_most_ten_lines():
    (cell,) = [cell for cell in CODE_CELLS if "analysis" in cell["metadata"].get("tags", ())]
    assert sum(bool(line.strip()) for line in cell["source"]) <= 10
