"""`lobule send` and `analyze` of a URL, against a real Orthanc and against servers that misbehave."""

import io
import json
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from email.utils import formatdate
from types import SimpleNamespace

import pydicom
import pytest
from dicomweb_client.web import DICOMwebClient
from pynetdicom import AE, AllStoragePresentationContexts, evt
from support.synthetic import create_ultrasound_dataset, read_csv
from support.synthetic_pacs import PASSWORD, USER, Orthanc, create_certificate, create_tls_context, serve_http
from support.synthetic_results import simulate_coarse_study

import lobule
from lobule.analysis.send import find_objects, send, send_objects
from lobule.io.pacs import server as pacs
from lobule.simulation.dicom import create_study_datasets

JSON = {"Content-Type": "application/dicom+json"}


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    monkeypatch.setattr(pacs, "RETRY_DELAYS", (0, 0))
    for name in ("TOKEN", "CA", "TIMEOUT", "ALLOW_PLAIN", "AE_TITLE"):
        monkeypatch.delenv(f"LOBULE_PACS_{name}", raising=False)
    monkeypatch.setenv("LOBULE_PACS_USER", USER)
    monkeypatch.setenv("LOBULE_PACS_PASSWORD", PASSWORD)


@pytest.fixture(scope="module")
def orthanc(tmp_path_factory):
    server = Orthanc(tmp_path_factory.mktemp("orthanc"))
    server.start_server()
    yield server
    server.stop_server()


@pytest.fixture(scope="module")
def results(tmp_path_factory, screen):
    """Two ultrasound cases, `a` and `b`, of two studies."""
    directory = tmp_path_factory.mktemp("results")
    for seed, name in enumerate("ab"):
        create_ultrasound_dataset(screen.image, seed).save_as(directory / f"{name}.dcm")
        lobule.analyze(directory / f"{name}.dcm").save(directory / name)
    return directory


def encode_dataset(dataset):
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def upload_datasets(orthanc, datasets):
    for dataset in datasets:
        orthanc.send_request("POST", "instances", data=encode_dataset(dataset))
    return dataset.StudyInstanceUID


def delete_results(orthanc):
    for series in (
        *orthanc.find_resources({"Modality": "SEG"}, "Series"),
        *orthanc.find_resources({"Modality": "SR"}, "Series"),
    ):
        orthanc.send_request("DELETE", f"series/{series}")


def test_mri_study_round_trips_through_orthanc(orthanc, run, tmp_path, monkeypatch):
    study = upload_datasets(orthanc, create_study_datasets(simulate_coarse_study().study))
    url, output = f"{orthanc.web}/studies/{study}", tmp_path / "out"
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    assert run("analyze", url, "-o", output, "--no-correct-motion").status == 0
    assert [row["path"] for row in read_csv(output / "sources.csv")] == [url]
    assert list((tmp_path / "temporary").glob("lobule-*")) == []
    for protocols in ((orthanc.web, orthanc.dimse), (orthanc.dimse, orthanc.web)):
        delete_results(orthanc)
        for protocol in protocols:
            assert run("send", output, "--to", protocol).status == 0
            assert orthanc.list_results(study) == ["SEG", "SR"]
    assert len(orthanc.find_resources({"StudyInstanceUID": study}, "Study")) == 1
    # The study now holds the results too, which change nothing.
    (seg,) = output.glob("*/seg.dcm")
    assert json.loads(run("inspect", url, "--json").out)["studies"][0]["dce_phases"] == 3
    assert lobule.analyze(url, correct_motion=False).render_files()["seg.dcm"] == seg.read_bytes()


def test_each_ultrasound_image_of_a_study_is_a_case(orthanc, run, tmp_path, screen):
    images = [create_ultrasound_dataset(screen.image, seed) for seed in (7, 8)]
    images[1].StudyInstanceUID, images[1].PatientID = images[0].StudyInstanceUID, images[0].PatientID
    for image in images:
        image.NumberOfStudyRelatedInstances = 15  # as in files that another PACS exported
    images[1].compress(pydicom.uid.RLELossless)
    study = upload_datasets(orthanc, images)
    result = run("analyze", f"{orthanc.web}/studies/{study}/", f"{orthanc.web}/studies/1.2.3", "-o", tmp_path)
    assert (result.status, "studies/1.2.3: the server has no such study" in result.err) == (1, True)
    assert [delivery.error for delivery in send(tmp_path, orthanc.web)] == [None] * 4
    assert orthanc.list_results(study) == ["SEG", "SEG", "SR", "SR"]


def test_send_reports_bad_credentials_without_printing_them(orthanc, results, run, monkeypatch):
    monkeypatch.setenv("LOBULE_PACS_PASSWORD", "wrong-secret")
    attempts = {
        orthanc.web: "401",
        orthanc.dimse.replace("ARCHIVE", "OTHER"): "rejected the association",
        orthanc.dimse.replace("ARCHIVE@", ""): "expected an AE title",
        orthanc.web.replace("//", "//me:wrong-secret@"): "neither credentials",
        orthanc.web + "?token=wrong-secret": "neither credentials",
        orthanc.web.removeprefix("http://"): "expected a server such as",
    }
    for url, cause in attempts.items():
        result = run("send", results, "--to", url, "--json")
        assert (result.status, cause in result.err, "wrong-secret" in result.err + result.out) == (
            2,
            True,
            False,
        )


@pytest.mark.parametrize("protocol", ["web", "dimse"])
def test_send_resumes_after_server_restart(orthanc, results, protocol):
    delete_results(orthanc)
    deliveries = send_objects(find_objects(results), pacs.Server.from_url(getattr(orthanc, protocol)))
    assert next(deliveries).error is None
    orthanc.stop_server()
    try:
        lost, *others = deliveries
    finally:
        orthanc.start_server()
    assert (lost.path, "connection" in lost.error, "tried 3 times" in lost.error) == (
        results / "a/sr.dcm",
        True,
        True,
    )
    assert [delivery.error.startswith("not sent") for delivery in others] == [True, True]
    assert not any(delivery.error for delivery in send(results, getattr(orthanc, protocol)))
    studies = [pydicom.dcmread(results / f"{name}.dcm").StudyInstanceUID for name in "ab"]
    assert [orthanc.list_results(study) for study in studies] == [["SEG", "SR"]] * 2


def test_interrupted_download_fails_the_case(orthanc, run, tmp_path, screen, monkeypatch):
    image = create_ultrasound_dataset([screen.image] * 20, 11)
    for number in range(6):
        image.SOPInstanceUID = f"1.2.11.{number}"
        study = upload_datasets(orthanc, [image])
    iter_study = DICOMwebClient.iter_study

    def iter_and_stop(*arguments):
        for dataset in iter_study(*arguments):
            orthanc.stop_server()
            yield dataset

    monkeypatch.setattr(DICOMwebClient, "iter_study", iter_and_stop)
    try:
        result = run("analyze", f"{orthanc.web}/studies/{study}", "-o", tmp_path)
    finally:
        orthanc.stop_server()
        orthanc.start_server()
    assert (result.status, len(result.err.splitlines()), "connection" in result.err) == (2, 1, True)
    assert [row["status"] for row in read_csv(tmp_path / "cohort.csv")] == ["failed"]


def test_incomplete_download_fails_the_case(results, run, tmp_path):
    def create_response(request, body):
        if "?" in request.path:
            return 200, JSON, json.dumps([{"00201208": {"vr": "IS", "Value": [2]}}]).encode()
        part = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + (results / "a.dcm").read_bytes()
        return 200, {"Content-Type": "multipart/related; boundary=b"}, part + b"\r\n--b--\r\n"

    with serve_http(create_response) as url:
        study = pydicom.dcmread(results / "a.dcm").StudyInstanceUID
        assert "only 1 of the study's 2" in run("analyze", f"{url}/studies/{study}", "-o", tmp_path).err


def test_partial_content_without_an_instance_count_is_an_error(results):
    def create_response(request, body):
        if "?" in request.path:
            return 200, JSON, b"[{}]"
        part = b"--b\r\nContent-Type: application/dicom\r\n\r\n" + (results / "a.dcm").read_bytes()
        return 206, {"Content-Type": "multipart/related; boundary=b"}, part + b"\r\n--b--\r\n"

    study = pydicom.dcmread(results / "a.dcm").StudyInstanceUID
    with serve_http(create_response) as url, pytest.raises(pacs.PacsError, match="only part of the study"):
        lobule.analyze(f"{url}/studies/{study}")


@pytest.mark.parametrize(
    ("status", "sequence", "reasons"),
    [
        (200, "ReferencedSOPSequence", {}),
        (202, "ReferencedSOPSequence", {"WarningReason": 1}),
        (202, "ReferencedSOPSequence", {"WarningReason": 0xB007}),
        (409, "FailedSOPSequence", {"FailureReason": 45070}),
        (409, "FailedSOPSequence", {"FailureReason": 0x0111}),
    ],
)
def test_stow_warnings_and_duplicates_count_as_stored(results, status, sequence, reasons):
    headers = {"Content-Type": "application/dicom+json; charset=utf-8"}
    with serve_http(
        lambda request, body: (status, headers, create_stow_response(body, sequence, **reasons))
    ) as url:
        assert [delivery.error for delivery in send(results / "a", url)] == [None, None]


@pytest.mark.parametrize("status", [0xB000, 0xB007, 0x0111])
def test_c_store_warnings_and_duplicates_count_as_stored(results, status):
    with serve_c_store(status) as url:
        assert [delivery.error for delivery in send(results / "a", url)] == [None, None]


@pytest.mark.parametrize(("header", "expected"), [("7", 7), ("86400", 60), ("soon", 0), ("date", 30)])
def test_retry_after_is_honored_within_a_bound(results, monkeypatch, header, expected):
    delays = []
    monkeypatch.setattr(pacs, "time", SimpleNamespace(sleep=delays.append))

    def create_response(request, body):
        if delays:
            return 200, JSON, create_stow_response(body)
        return (
            429,
            {"Retry-After": formatdate(time.time() + 30, usegmt=True) if header == "date" else header},
            b"",
        )

    with serve_http(create_response) as url:
        assert [delivery.error for delivery in send(results / "a", url)] == [None, None]
    assert delays == [pytest.approx(expected, abs=5 if header == "date" else 0)]


def create_stow_response(body, sequence="ReferencedSOPSequence", **reasons):
    item = pydicom.Dataset()
    create_response = pydicom.Dataset()
    sent = body[body.index(b"DICM") - 128 : body.rindex(b"\r\n--")]
    item.ReferencedSOPInstanceUID = pydicom.dcmread(io.BytesIO(sent)).SOPInstanceUID
    item.update(reasons)
    setattr(create_response, sequence, [item])
    return create_response.to_json().encode()


@pytest.mark.parametrize(
    ("create_response", "cause"),
    [
        (
            lambda body: (202, JSON, create_stow_response(body, "FailedSOPSequence", FailureReason=0xC000)),
            "reason C000",
        ),
        (lambda body: (202, JSON, create_stow_response(body, WarningReason=0xB006)), "only in part"),
        (lambda body: (409, JSON, b""), "409"),
        (
            lambda body: (409, JSON, create_stow_response(body, "FailedSOPSequence", FailureReason=0xA900)),
            "A900",
        ),
        (lambda body: (200, {"Content-Type": "text/html"}, b"<p>Log in"), "did not confirm"),
        (lambda body: (200, JSON, b"{"), "not DICOMweb"),
    ],
)
def test_send_continues_after_a_refused_object(results, run, create_response, cause):
    responses = [create_response]

    def fail_first_request(request, body):
        return responses.pop()(body) if responses else (200, JSON, create_stow_response(body))

    with serve_http(fail_first_request) as url:
        result = run("send", results, "--to", url)
    seg, report, summary = result.err.splitlines()
    assert (result.status, str(results / "a/seg.dcm") in seg, cause in seg) == (1, True, True)
    assert ("a/sr.dcm: not sent" in report, summary.startswith("2 of 4")) == (True, True)


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (307, 1), (None, 3)])
def test_retries_are_bounded(results, monkeypatch, status, tries):
    monkeypatch.setenv("LOBULE_PACS_TIMEOUT", "5" if status else "0.2")
    bodies, over = [], threading.Event()

    def create_response(request, body):
        bodies.append(body)
        over.wait(0 if status else None)
        return status or 200, {"Location": "/elsewhere"}, b""

    with serve_http(create_response) as url:
        try:
            assert all(delivery.error for delivery in send(results, url))
        finally:
            over.set()
    assert bodies == bodies[:1] * tries


def test_damaged_object_is_not_sent(results, tmp_path):
    shutil.copytree(results, tmp_path / "copy")
    for path in (tmp_path / "copy/a/seg.dcm", tmp_path / "copy/b/sr.dcm"):
        path.write_bytes(path.read_bytes()[:-100])
    with serve_http(lambda request, body: (200, JSON, create_stow_response(body))) as url:
        errors = [delivery.error and delivery.error[:12] for delivery in send(tmp_path / "copy", url)]
    assert errors == ["is truncated", "not sent, as", None, "is truncated"]


@contextmanager
def serve_c_store(status, context=None):
    entity = AE()
    entity.supported_contexts = AllStoragePresentationContexts
    handlers = [(evt.EVT_C_STORE, lambda event: status)]
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=handlers, ssl_context=context)
    try:
        yield f"dicom{'s' * bool(context)}://ANY@127.0.0.1:{server.server_address[1]}"
    finally:
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "cause"), [(0xA700, "tried 3 times"), (0xB006, "in part"), (0xC000, "C000")]
)
def test_c_store_failure_statuses_are_reported(results, status, cause):
    with serve_c_store(status) as url:
        assert cause in send(results / "a", url)[0].error


def test_certificates_are_verified(results, tmp_path, monkeypatch):
    certificate, tokens = create_certificate(tmp_path), []
    monkeypatch.setenv("LOBULE_PACS_TOKEN", "abc")

    def create_response(request, body):
        tokens.append(request.headers["Authorization"])
        return 200, JSON, create_stow_response(body)

    with (
        serve_http(create_response, certificate) as web,
        serve_c_store(0, create_tls_context(certificate)) as dimse,
    ):
        assert all("not trusted" in send(results / "a", url)[0].error for url in (web, dimse))
        assert tokens == []
        monkeypatch.setenv("LOBULE_PACS_CA", str(certificate))
        assert [delivery.error for url in (web, dimse) for delivery in send(results / "a", url)] == [None] * 4
    assert tokens == ["Bearer abc"] * 2


def test_remote_credentials_require_tls(orthanc, results, run, monkeypatch):
    monkeypatch.setattr(pacs, "is_loopback", lambda host: False)
    assert "unencrypted" in run("send", results, "--to", orthanc.web).err
    monkeypatch.setenv("LOBULE_PACS_ALLOW_PLAIN", "1")
    assert run("send", results, "--to", orthanc.web).status == 0


def test_netrc_is_not_read(tmp_path, monkeypatch, results):
    (tmp_path / "netrc").write_text("default login someone password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("LOBULE_PACS_USER")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("lobule.io.pacs.web.is_loopback", lambda host: False)
    seen = []

    def create_response(request, body):
        seen.append(request.headers["Authorization"])
        return 404, {}, b""

    with serve_http(create_response) as url:
        assert "/dicom-web" in send(results, url)[0].error
    assert seen == [None]
