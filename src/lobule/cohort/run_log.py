"""The record of each case's input, settings and files, by which a rerun skips finished cases."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from lobule.cohort.content import CaseContent
from lobule.core.errors import OutputError
from lobule.core.formats import require_format
from lobule.io.output_directory import write_atomically
from lobule.io.tables.result_table import get_case_key

RUN_LOG_FILE = ".receipts.jsonl"
RECORD_FORMAT = 1


@dataclass(frozen=True)
class RunRecord:
    """The state of one case, or of one skipped file. Its field names are stored keys. It holds no path.

    Attributes:
        key: `Job.key` of the input.
        inputs: A checksum of the input files' sizes and times.
        settings: A checksum of the version, models and options.
        case: The case name; None for a skipped file.
        cause: Why the file was skipped.
        fingerprint: `provenance.input_sha256` of the findings.
        status: The status of the findings.
        findings: The checksum of findings.json; empty until all of the case's files are written.
        files: The case's files other than findings.json.
        checksums: The checksums that each file may have without having been edited: one, or during a
            replacement the old and the new. Version 0.1 stored none.
        options: `CaseOptions.to_dict()`; None in version 0.1.
        content: The fields of `CaseContent` other than the fingerprint.
        is_named: Whether a manifest named the case.
        is_listed: Whether the tables were written after this record.
    """

    key: str = ""
    inputs: str = ""
    settings: str = ""
    case: str | None = None
    cause: str = ""
    fingerprint: str = ""
    status: str = ""
    findings: str = ""
    files: Sequence[str] = ()
    format: int = RECORD_FORMAT
    checksums: Mapping[str, Sequence[str]] = field(default_factory=dict)
    options: dict[str, Any] | None = None
    content: Mapping[str, Any] = field(default_factory=dict)
    is_named: bool = False
    is_listed: bool = True

    def get_content(self) -> CaseContent:
        return CaseContent(self.fingerprint, **self.content)

    def with_content(self, content: CaseContent) -> "RunRecord":
        values = {name: value for name, value in asdict(content).items() if value}
        return replace(self, fingerprint=values.pop("fingerprint", ""), content=values)


class RunLog:
    """An append-only log of `RunRecord`s. The last line of a case or skipped file is its record.

    Raises:
        OutputError: A line has a later format.
    """

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / RUN_LOG_FILE
        self._records: dict[str, RunRecord] = {}
        self._ids_by_key: dict[str, str] = {}
        with suppress(FileNotFoundError), self._path.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError):  # A kill or a full disk can truncate a line.
                    stored = dict(json.loads(line))
                    require_format(stored, "receipt", RECORD_FORMAT, self._path, OutputError)
                    self.set_record(RunRecord(**stored))

    def __iter__(self) -> Iterator[RunRecord]:
        """Iterate over the records of cases."""
        return iter([record for record in self._records.values() if record.case is not None])

    def get_job_record(self, key: str) -> RunRecord | None:
        """Return the record of the job with `key`."""
        record = self._records.get(self._ids_by_key.get(key, ""))
        return record if record is not None and record.key == key else None

    def get_case_record(self, case: str) -> RunRecord | None:
        """Return the record of `case`."""
        return self._records.get(get_case_key(case))

    def set_record(self, record: RunRecord) -> None:
        """Update `record` in memory only."""
        # A case name cannot contain "/".
        record_id = f"/{record.key}" if record.case is None else get_case_key(record.case)
        if record.key:
            previous = self.get_job_record(record.key)
            if previous is not None and previous.case is None:
                del self._records[self._ids_by_key[record.key]]
            elif previous is not None:
                self._records[self._ids_by_key[record.key]] = replace(previous, key="")
            self._ids_by_key[record.key] = record_id
        self._records[record_id] = record

    def append_record(self, record: RunRecord) -> None:
        """Update `record` in memory and in the file."""
        record = replace(record, is_listed=False)
        with self._path.open("ab") as file:
            file.write(_encode_record(record))
        self.set_record(record)

    def compact_file(self) -> None:
        """Rewrite the file with one line for each record. Call it after the tables are written."""
        self._records = {
            record_id: record if record.is_listed else replace(record, is_listed=True)
            for record_id, record in sorted(self._records.items())
        }
        write_atomically(self._path, b"".join(map(_encode_record, self._records.values())))


def _encode_record(record: RunRecord) -> bytes:
    # The leading line break separates the record from a truncated line before it.
    return b"\n" + json.dumps(vars(record), sort_keys=True).encode()
