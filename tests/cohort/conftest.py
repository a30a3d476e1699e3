import pytest
from support.cohorts import InlinePool
from support.synthetic import create_ultrasound_dataset, save_image

import lobule


@pytest.fixture
def inline_workers(monkeypatch):
    monkeypatch.setattr("lobule.cohort.process_pool.ProcessPool", InlinePool)


@pytest.fixture
def skip_reports(monkeypatch):
    """Replace the reports and DICOM objects, which take most of a small case's time, with a placeholder."""

    def render_outputs(findings, options):
        return {
            **findings.render_masks(),
            **findings.render_exports(options.export),
            "report.html": b"report",
        }

    for module in ("case", "editor"):
        monkeypatch.setattr(f"lobule.cohort.{module}.render_outputs", render_outputs)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def scans(tmp_path, phantom):
    """A directory with the distinct images a.png and b.png, which each have one lesion."""
    save_image(tmp_path / "scans/a.png", phantom.image)
    save_image(tmp_path / "scans/b.png", phantom.image[:, ::-1])
    return tmp_path / "scans"


@pytest.fixture(scope="session")
def cohort(tmp_path_factory, phantom):
    """Images with one stem, a mask, a corrupt file and a DICOM file. Tests must not change it."""
    directory = tmp_path_factory.mktemp("cohort")
    for index in range(6):
        save_image(directory / f"p{index}/scan.png", phantom.image[index:])
    save_image(directory / "p1/mask.png", phantom.mask)
    (directory / "p2/scan.jpg").write_bytes(b"corrupt")
    create_ultrasound_dataset(phantom.image).save_as(directory / "p5/z.dcm")
    return directory


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory, cohort):
    """The output directory of a local run of `cohort`."""
    return lobule.analyze_cohort(cohort, tmp_path_factory.mktemp("uninterrupted")).directory
