"""What identifies a case's images and patient, independently of file names."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import TYPE_CHECKING

from lobule.analysis.analyze import Study
from lobule.analysis.findings import Findings
from lobule.cohort.dicom_index import compute_study_key
from lobule.core.errors import OutputError
from lobule.core.mri import MriStudy

if TYPE_CHECKING:
    from lobule.io.dicom.origin import Origin

# Patient IDs are short enough to enumerate, so they are hashed with the birth date and a slow function.
PSEUDONYM_ITERATIONS = 10_000
PSEUDONYM_SALT = b"lobule patient pseudonym"
PLACEHOLDER_PATIENT_IDS = {"", "anonymous", "anonymized", "anonymised", "anon", "unknown", "none", "removed"}


@dataclass(frozen=True)
class CaseContent:
    """Checksums and counts of a case's input. None of them identifies the patient.

    Attributes:
        fingerprint: `provenance.input_sha256` of the findings.
        volumes: MRI: a checksum of each usable volume.
        slice_count: MRI: the number of slices in those volumes; 0 in results of version 0.1.
        phase_count: MRI: the number of usable DCE phases.
        study_key: MRI: `SeriesInfo.study_key` of a DICOM study.
        patient: The pseudonym of a DICOM patient.
        day: The study date in days, plus a secret offset that is constant for the patient.
    """

    fingerprint: str = ""
    volumes: Sequence[str] = ()
    slice_count: int = 0
    phase_count: int = 0
    study_key: str = ""
    patient: str = ""
    day: int | None = None

    @property
    def identifiers(self) -> list[str]:
        """Two inputs that share any of these hold the same images, in whole or in part."""
        return [identifier for identifier in (self.fingerprint, self.study_key, *self.volumes) if identifier]

    def is_same_acquisition(self, other: "CaseContent") -> bool:
        """Return whether the masks of `other` apply to this input."""
        if self.study_key and other.study_key and self.fingerprint != other.fingerprint:
            return self.study_key == other.study_key
        return not set(self.identifiers).isdisjoint(other.identifiers)

    def require_complete(self, stored: "CaseContent") -> None:
        """Raise OutputError if this input is only a part of the `stored` one."""
        if self.fingerprint == stored.fingerprint or not self.is_same_acquisition(stored):
            return
        unit, actual, expected = "slices", self.slice_count, stored.slice_count
        if not expected:
            unit, actual, expected = "DCE phases", self.phase_count, stored.phase_count
        if actual < expected:
            raise OutputError(
                f"the input has {actual} usable {unit}, but this study's results are from {expected}; "
                "give the whole study, or use --overwrite"
            )


def describe_content(study: Study, needs_fingerprint: bool) -> CaseContent:
    """Return the `CaseContent` of `study` except the patient. An MRI fingerprint is optional."""
    if not isinstance(study, MriStudy):
        return CaseContent(study.fingerprint)
    volumes = [volume for series in study.series if not series.problem for volume in series.volumes]
    checksums = set()
    for volume in volumes:
        middle_slice = volume.read([volume.grid.shape[0] // 2])
        if middle_slice.min() != middle_slice.max():  # Unrelated studies can share a blank slice.
            checksums.add(hashlib.sha256(middle_slice.tobytes()).hexdigest()[:16])
    header = next((header for volume in volumes for header in volume.headers.values()), None)
    return CaseContent(
        study.compute_fingerprint() if needs_fingerprint else "",
        sorted(checksums),
        sum(volume.grid.shape[0] for volume in volumes),
        0 if study.dce_problem else len(study.phases),
        "" if header is None else compute_study_key(header),
    )


def identify_visit(findings: Findings) -> tuple[str, int | None]:
    """Return `CaseContent.patient` and `CaseContent.day`: empty without a DICOM Patient ID."""
    origin = findings.origin
    if origin is None or _get_text(origin, "PatientID").lower() in PLACEHOLDER_PATIENT_IDS:
        return "", None
    secret = "\\".join(_get_text(origin, keyword) for keyword in ("PatientID", "PatientBirthDate"))
    key = hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), PSEUDONYM_SALT, PSEUDONYM_ITERATIONS)
    day = None
    with suppress(ValueError):
        study_date = date.fromisoformat(_get_text(origin, "StudyDate").replace(".", ""))
        day = study_date.toordinal() + int.from_bytes(key[-4:])
    return f"patient-{key[:6].hex()}", day


def _get_text(origin: "Origin", keyword: str) -> str:
    return str(origin.identity.get(keyword) or "").strip()
