"""The files of a case directory, and the checks that protect them from being overwritten."""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lobule.core.errors import InputError, OutputError, format_suggestion
from lobule.core.findings import FINDINGS_FORMAT
from lobule.core.formats import require_format
from lobule.core.provenance import MaskKind
from lobule.io.output_directory import OVERWRITE_ADVICE, stage_output

FINDINGS_FILE = "findings.json"
REPORT_FILE = "report.html"
THUMBNAIL_FILE = "thumbnail.jpg"
ULTRASOUND_MASK_FILE = "lesions.png"
CINE_MASK_FILE = "frames.npz"
MASK_FILES: dict[str, MaskKind] = {
    ULTRASOUND_MASK_FILE: "lesions",
    CINE_MASK_FILE: "lesions",
    "lesions.nii.gz": "lesions",
    "breast.nii.gz": "breast",
    "fgt.nii.gz": "fgt",
}
CHECKSUMS_FILE = ".checksums.json"
SEG_FILE = "seg.dcm"
SR_FILE = "sr.dcm"
RADIOMICS_IMAGE = "image.nrrd"
RADIOMICS_MASK = "mask.nrrd"
OUTPUT_FILES = (
    FINDINGS_FILE,
    REPORT_FILE,
    THUMBNAIL_FILE,
    *MASK_FILES,
    SEG_FILE,
    SR_FILE,
    RADIOMICS_IMAGE,
    RADIOMICS_MASK,
)
EXPORTS = ("radiomics",)
OTHER_INPUT = f"holds the results of another input; {OVERWRITE_ADVICE}"


class UserMasksError(OutputError):
    """Writing would replace masks that the user supplied or edited."""


def encode_findings(findings: Mapping[str, Any]) -> bytes:
    """Return the bytes of findings.json for the result of `to_dict`."""
    return (json.dumps(findings, indent=2, allow_nan=False) + "\n").encode()


def write_case(
    directory: Path,
    findings: Mapping[str, Any],
    files: Mapping[str, bytes],
    input_paths: Collection[Path] = (),
) -> bytes:
    """Write findings.json and `files` into `directory`, all or none, and return the JSON's bytes."""
    encoded = encode_findings(findings)
    # Remove an earlier run's outputs. Without a findings.json, files with those names are the user's.
    stale_files = OUTPUT_FILES if (directory / FINDINGS_FILE).exists() else ()
    stale_files = tuple(name for name in stale_files if (directory / name).resolve() not in input_paths)
    with stage_output(directory, FINDINGS_FILE, stale_files) as staging_directory:
        for name, content in {FINDINGS_FILE: encoded, **files}.items():
            (staging_directory / name).write_bytes(content)
    return encoded


def check_exports(export: Collection[str]) -> None:
    """Raise InputError if `export` has a name that is not in `EXPORTS`."""
    for name in export:
        if name not in EXPORTS:
            raise InputError(f"there is no export '{name}'; {format_suggestion(name, EXPORTS)}")


def check_user_masks_retained(directory: Path, user_kinds: Collection[str]) -> None:
    """Raise UserMasksError if `directory` has a supplied or edited mask whose kind is not in `user_kinds`."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = dict(json.loads((directory / FINDINGS_FILE).read_bytes()))
        require_format(stored, "findings", FINDINGS_FORMAT, directory, OutputError)
        stored_kinds = dict.fromkeys(
            [*stored["provenance"]["supplied"], *stored["provenance"].get("edited", ())]
        )
        if lost_options := [f"--{kind}" for kind in stored_kinds if kind not in user_kinds]:
            cause = f"holds corrected masks; give {' and '.join(lost_options)} again, or use --overwrite"
            raise UserMasksError(cause, directory)


def contains_other_results(directory: Path, fingerprint: str) -> bool:
    """Return whether saving the input with `fingerprint` would replace files that are not its own results."""
    try:
        stored = json.loads((directory / FINDINGS_FILE).read_bytes())["provenance"]["input_sha256"]
    except (OSError, ValueError, KeyError, TypeError):
        return directory.is_file() or any((directory / name).exists() for name in OUTPUT_FILES)
    return not fingerprint or bool(stored != fingerprint)


def encode_checksums(files: Mapping[str, bytes]) -> bytes:
    """Return the content of `CHECKSUMS_FILE` for the case files `files`."""
    names = [name for name in (FINDINGS_FILE, *MASK_FILES) if name in files]
    return json.dumps({name: hashlib.sha256(files[name]).hexdigest() for name in names}).encode()


def check_masks_unedited(directory: Path, input_paths: Collection[Path]) -> None:
    """Raise UserMasksError if a mask changed after `save` wrote it, unless it is in `input_paths`."""
    with suppress(OSError, ValueError):
        checksums = json.loads((directory / CHECKSUMS_FILE).read_bytes())
        changed = [
            name
            for name, checksum in checksums.items()
            if (path := directory / name).is_file()
            and path.resolve() not in input_paths
            and hashlib.sha256(path.read_bytes()).hexdigest() != checksum
        ]
        # If findings.json changed too, another writer has replaced the case, and the checksums are stale.
        if changed and FINDINGS_FILE not in changed:
            cause = f"{changed[0]} was edited in place; pass it to analyze as a mask, or pass overwrite=True"
            raise UserMasksError(cause, directory)
