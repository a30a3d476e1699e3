import re
from dataclasses import fields

from support.pages import ROOT

from lobule.core import findings, provenance

SCHEMA = (ROOT / "docs/findings.md").read_text("utf-8")


def list_undocumented(names, page=SCHEMA):
    return sorted(name for name in set(names) if f"`{name}`" not in page)


def test_schema_lists_every_key():
    classes = (
        *(findings.UltrasoundData, findings.MriData, findings.Lesion, findings.MriLesion, findings.Kinetics),
        *(
            findings.Density,
            findings.FrameFindings,
            findings.QualityFlag,
            findings.Rejection,
            provenance.Scanner,
        ),
    )
    dictionaries = provenance.Provenance, provenance.DceProvenance, provenance.DensityProvenance
    assert list_undocumented(field.name for class_ in classes for field in fields(class_)) == []
    assert list_undocumented(key for dictionary in dictionaries for key in dictionary.__annotations__) == []


def test_manual_lists_every_code():
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src").rglob("*.py"))
    warning_codes = re.findall(r'WarningMessage\(\s*"(\w+)"', source)
    assert len(warning_codes) > 10
    assert list_undocumented(warning_codes) == []
    assert list_undocumented(findings.QUALITY_CODES, (ROOT / "docs/measurements.md").read_text("utf-8")) == []
