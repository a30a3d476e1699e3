"""index.html, the list of a cohort's cases, and the order in which they need review."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from lobule.io.tables.writer import as_cell
from lobule.report.html import render_template

Row = Mapping[str, object]

# In order of review priority.
STATE_LABELS = {
    "failed": "failed",
    "rejected": "rejected",
    "partial": "partly analyzed",
    "flagged": "flagged",
    "warning": "with warnings",
    "ok": "without warnings of their own",
}
STATES = tuple(STATE_LABELS)


@dataclass(frozen=True)
class CommonWarning:
    """A warning that more than half of a modality's analyzed cases have. It does not affect their order."""

    text: str
    modality: str
    case_count: int
    total_count: int


@dataclass(frozen=True)
class CohortSummary:
    """The cases in order of review priority, as JSON objects for a page."""

    cases: list[dict[str, Any]]
    common_warnings: list[CommonWarning]


def render_index(rows: Iterable[Row]) -> str:
    """Return the HTML of the index, from the `rows` of cohort.csv."""
    summary = summarize_cohort(rows)
    state_counts = Counter(STATE_LABELS[case["state"]] for case in summary.cases)
    return render_template(
        "index.html", cases=summary.cases, common_warnings=summary.common_warnings, state_counts=state_counts
    )


def summarize_cohort(rows: Iterable[Row]) -> CohortSummary:
    """Sort cases by state, then by the frequency of their rarest warning, then by ascending confidence.

    Args:
        rows: The rows of cohort.csv. Manifest columns and review notes are omitted from the result, because
            they may identify the patient.

    Returns:
        The sorted cases and the warnings that most of them have.
    """
    entries = [(row, _get_text(row, "modality"), _split_warnings(row), _split_flags(row)) for row in rows]
    total_counts = Counter(modality for row, modality, _, _ in entries if not _get_text(row, "error"))
    counts = Counter(
        (modality, text) for _, modality, warnings, flags in entries for text in warnings + flags
    )

    def is_common(modality: str, text: str) -> bool:
        return counts[modality, text] > max(1, total_counts[modality] / 2)

    common_warnings = {}
    keyed_cases = []
    for row, modality, warnings, flags in entries:
        rare_flags = [flag for flag in flags if not is_common(modality, flag)]
        rare_warnings = [text for text in warnings if not is_common(modality, text)]
        notes = list(rare_warnings)
        for text in warnings:
            if is_common(modality, text):
                warning = CommonWarning(text, modality, counts[modality, text], total_counts[modality])
                common_warnings[modality, text] = warning
                if warning.case_count < warning.total_count:
                    notes.append(text)
        state = _get_text(row, "status")
        if state == "ok":
            state = "flagged" if rare_flags else "warning" if rare_warnings else "ok"
        case = _summarize_case(row, state if state in STATES else "partial", " ".join(notes or rare_flags))
        min_count = min((counts[modality, text] for text in rare_warnings), default=math.inf)
        # A case without a lesion has no confidence. It may be a miss, so it sorts first.
        sort_key = STATES.index(case["state"]), min_count, _get_number(row, "index_lesion_confidence") or 0
        keyed_cases.append((sort_key, case))
    keyed_cases.sort(key=lambda keyed_case: keyed_case[0])
    return CohortSummary([case for _, case in keyed_cases], list(common_warnings.values()))


def _summarize_case(row: Row, state: str, notes: str) -> dict[str, Any]:
    name = _get_text(row, "case")
    supplied = ", ".join(_get_text(row, "supplied").split())
    return {
        "name": name,
        "url": None if state == "failed" else f"./{quote(name, safe='', errors='replace')}/",
        "state": state,
        "review": _get_text(row, "review_status"),
        "modality": _get_text(row, "modality"),
        "lesions": _get_number(row, "lesions"),
        "largest": _get_number(row, "largest_long_axis"),
        "unit": _get_text(row, "unit"),
        "ftv": _get_number(row, "ftv_ml"),
        "densityRight": _get_number(row, "right_density_percent"),
        "densityLeft": _get_number(row, "left_density_percent"),
        "notes": _get_text(row, "error") or notes,
        "supplied": supplied and f"Supplied or edited by the user: {supplied}.",
    }


def _split_flags(row: Row) -> list[str]:
    return _get_text(row, "flags").split()


def _split_warnings(row: Row) -> list[str]:
    """Return the distinct sentences of the `warnings` cell, or none if the case was not analyzed."""
    if _get_text(row, "error"):
        return []
    sentences = re.split(r"(?<=\.) (?=[A-Z])", _get_text(row, "warnings"))
    return list(dict.fromkeys(filter(None, sentences)))


def _get_text(row: Row, column: str) -> str:
    """Return a cell without the apostrophe that prevents a spreadsheet from evaluating it."""
    cell = row.get(column)
    text = "" if cell is None else str(cell)
    return text[1:] if text.startswith("'") and as_cell(text[1:]) == text else text


def _get_number(row: Row, column: str) -> float | None:
    try:
        number = float(str(row.get(column)))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
