"""The operations of the review page on a cohort, independent of HTTP."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from lobule.analysis.case_files import REPORT_FILE, THUMBNAIL_FILE
from lobule.analysis.findings import Findings
from lobule.analysis.mri_findings import MriFindings
from lobule.analysis.ultrasound_findings import UltrasoundFindings
from lobule.cohort.editor import CohortEditor, VersionConflictError
from lobule.core.errors import InputError, LobuleError, OutputError
from lobule.report.index import summarize_cohort
from lobule.review.messages import (
    CaseRequest,
    EditRequest,
    NoteRequest,
    ProjectionRequest,
    SliceRequest,
    StatusRequest,
    VersionedRequest,
)
from lobule.review.mri_view import MriOverview, MriView
from lobule.review.ultrasound_view import UltrasoundView
from lobule.review.view import CaseView, JsonObject
from lobule.tasks.dce_lesion import DceLesionTask
from lobule.tasks.ultrasound_lesion import UltrasoundLesionTask
from lobule.tasks.ultrasound_malignancy import UltrasoundMalignancyTask

EDIT_TASKS = {"ultrasound": (UltrasoundLesionTask, UltrasoundMalignancyTask), "mri": (DceLesionTask,)}
FLUSH_DELAY_S = 3.0  # Reports and tables are rendered once there has been no change for this long.
MAX_CACHED_VIEW_COUNT = 3  # The previous, current and next case.


@dataclass(frozen=True, eq=False)
class OpenCase:
    findings: Findings
    view: CaseView
    overview: MriOverview | None


class ReviewSession:
    """Each public method handles one request, may run in any thread, and raises LobuleError to refuse it."""

    def __init__(self, editor: CohortEditor) -> None:
        self._editor = editor
        self._lock = threading.Lock()  # guards the attributes below
        self._case_locks: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)
        self._open_cases: dict[str, OpenCase] = {}
        self._flush_timer: threading.Timer | None = None
        self._flush_errors: dict[str, str] = {}  # by the directory whose outputs are outdated

    def list_cases(self) -> JsonObject:
        """Return all cases, the most doubtful first."""
        summary = summarize_cohort(self._editor.list_cases())
        return {"cases": summary.cases, "commonWarnings": list(map(asdict, summary.common_warnings))}

    def describe_case(self, request: CaseRequest) -> JsonObject:
        """Return the review state of a case, with its `view` or the `error` that prevents editing it."""
        with self._lock_case(request.case):
            row = self._editor.get_row(request.case)
            description: JsonObject = {"view": None, "error": row["error"], "warnings": []}
            if row["status"] != "failed":
                try:
                    open_case = self._open_case(request.case)
                    description["view"] = open_case.view.describe_case()
                    description["warnings"] = open_case.findings.warnings
                except (LobuleError, OSError) as error:
                    description["error"] = str(error)
            return description | {
                "name": request.case,
                "version": self._editor.get_version(request.case),
                "edits": self._editor.list_edits(request.case),
                "flushError": "; ".join(self._flush_errors.copy().values()),
                **self._get_review(request.case),
            }

    def render_slice(self, request: SliceRequest) -> JsonObject:
        """Return a slice, with the version of the masks that it shows."""
        with self._lock_case(request.case):
            content = self._open_case(request.case).view.render_slice(request)
            return content | {"version": self._editor.get_version(request.case)}

    def locate_projection_pixel(self, request: ProjectionRequest) -> JsonObject:
        """Return the slice indices of a pixel of the MIP."""
        with self._lock_case(request.case):
            view = self._open_case(request.case).view
            if not isinstance(view, MriView):
                raise InputError("only MRI has a projection")
            return {"indices": view.locate_projection_pixel(request.x, request.y)}

    def apply_edit(self, request: EditRequest) -> JsonObject:
        """Store a correction, and return the case's new description."""
        with self._change_case(request):
            edit = self._open_case(request.case).view.create_edit(request.action)
            self._editor.apply_edit(request.case, edit, request.version)
            self._flush_errors.pop(str(self._editor.directory / request.case), None)
            return self.describe_case(request)

    def undo_edit(self, request: VersionedRequest) -> JsonObject:
        """Revert the last correction, and return the case's new description."""
        with self._change_case(request):
            self._editor.undo_edit(request.case, request.version)
            self._flush_errors.pop(str(self._editor.directory / request.case), None)
            return self.describe_case(request)

    def set_status(self, request: StatusRequest) -> JsonObject:
        """Accept or exclude a case, or clear its status."""
        with self._change_case(request):
            self._editor.set_review(request.case, status=request.status)
            return self._get_review(request.case)

    def set_note(self, request: NoteRequest) -> JsonObject:
        """Store the note of a case."""
        with self._lock_case(request.case):
            if self._get_review(request.case)["note"] != request.previous_note:
                raise VersionConflictError("the note was changed in another tab")
            self._editor.set_review(request.case, note=request.note)
            self.schedule_flush()
            return self._get_review(request.case)

    def find_file(self, relative_path: str) -> Path | None:
        """Return the up-to-date index, report or thumbnail at `relative_path`, or None for any other path."""
        case, _, name = relative_path.rpartition("/")
        if relative_path != "index.html" and (name not in (REPORT_FILE, THUMBNAIL_FILE) or "/" in case):
            return None
        if name != THUMBNAIL_FILE:
            self._flush_outputs()
        directory = self._editor.directory.resolve()
        try:
            path = (directory / relative_path).resolve(strict=True)
        except (OSError, ValueError, RuntimeError):
            return None
        return path if path.is_relative_to(directory) and path.name == name and path.is_file() else None

    def preload_models(self) -> None:
        """Load the models that edits of this cohort use, so that the first click does not wait for them."""
        for modality in {row["modality"] for row in self._editor.list_cases()}:
            for task in EDIT_TASKS.get(modality, ()):
                with suppress(LobuleError):  # The edit that needs the model reports the error.
                    for predictor in self._editor.models.get(task.name).predictors.values():
                        predictor.load_sessions()

    def schedule_flush(self) -> None:
        """Render outdated outputs in the background after `FLUSH_DELAY_S`."""
        with self._lock:
            if self._flush_timer is not None:
                self._flush_timer.cancel()
            self._flush_timer = threading.Timer(FLUSH_DELAY_S, self._flush_outputs)
            self._flush_timer.start()

    def close(self) -> None:
        """Render all outdated outputs.

        Raises:
            OutputError: Some could not be rendered. The corrections themselves are stored.
        """
        if self._flush_timer is not None:
            self._flush_timer.cancel()
            self._flush_timer.join()
        self._flush_outputs()
        if self._flush_errors:
            causes = "; ".join(self._flush_errors.values())
            raise OutputError(
                f"corrections are saved, but outputs are outdated; run analyze again ({causes})"
            )

    def _flush_outputs(self) -> None:
        directory = str(self._editor.directory)
        try:
            errors = self._editor.flush()
        except (LobuleError, OSError) as error:
            self._flush_errors[directory] = str(error)
        else:
            self._flush_errors.pop(directory, None)
            self._flush_errors.update({str(error.source): str(error) for error in errors})

    def _get_review(self, case: str) -> JsonObject:
        row = self._editor.get_row(case)
        return {"review": row.get("review_status", ""), "note": row.get("review_note", "")}

    def _lock_case(self, case: str) -> threading.RLock:
        """Return the lock of `case`. Other cases can be prefetched while it is held."""
        self._editor.get_row(case)
        with self._lock:
            return self._case_locks[case]

    @contextmanager
    def _change_case(self, request: VersionedRequest) -> Iterator[None]:
        with self._lock_case(request.case):
            if self._editor.get_version(request.case) != request.version:
                raise VersionConflictError("the case was edited in another tab")
            yield
        self.schedule_flush()

    def _open_case(self, case: str) -> OpenCase:
        findings = self._editor.open_case(case)
        open_case = self._open_cases.get(case)
        if open_case is None or open_case.findings is not findings:
            open_case = _create_view(findings, open_case.overview if open_case else None)
        with self._lock:
            self._open_cases.pop(case, None)
            self._open_cases[case] = open_case
            if len(self._open_cases) > MAX_CACHED_VIEW_COUNT:
                del self._open_cases[next(iter(self._open_cases))]
        return open_case


def _create_view(findings: Findings, overview: MriOverview | None) -> OpenCase:
    if isinstance(findings, UltrasoundFindings):
        return OpenCase(findings, UltrasoundView(findings), None)
    assert isinstance(findings, MriFindings)
    overview = overview or MriOverview.from_findings(findings)
    return OpenCase(findings, MriView(findings, overview), overview)
