"""Access control, locking and input validation of the review server."""

import base64
import json
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest
from support.browser import decode_image

from lobule.core.errors import InputError, OutputError
from lobule.review.server import start_server


@pytest.fixture
def url(cohort):
    with start_server(cohort) as server_url:
        yield urlsplit(server_url)


def send_request(url, path, content=None, **headers):
    """Request `path`, which is sent as it is. A relative one follows the token. Return status and body."""
    connection = HTTPConnection(url.netloc)
    body = None if content is None else json.dumps(content)
    connection.request("POST" if body else "GET", path if path[:1] == "/" else url.path + path, body, headers)
    response = connection.getresponse()
    result = response.status, response.read()
    connection.close()
    return result


def describe_case(url, case):
    return json.loads(send_request(url, f"api/case?case={case}")[1])


def test_server_listens_on_loopback_only(url):
    listeners = [
        item.laddr for item in psutil.Process().net_connections() if item.status == psutil.CONN_LISTEN
    ]
    assert [address.ip for address in listeners if address.port == url.port] == ["127.0.0.1"]


def test_server_requires_token_host_and_origin(url):
    assert send_request(url, "")[0] == send_request(url, "", Host=f"localhost:{url.port}")[0] == 200
    for path in ("/", "/api/cases", "/files/index.html", url.path[:-2] + "/", "/%C3%A9/"):
        assert send_request(url, path)[0] == 403
    assert send_request(url, "api/cases", Host=f"example.org:{url.port}")[0] == 403
    assert send_request(url, "api/cases", Origin="http://example.org")[0] == 403
    content = {"case": "still", "note": "text", "previous_note": ""}
    for headers in ({}, {"Origin": "null"}, {"Origin": "http://127.0.0.1:1"}):
        assert send_request(url, "api/note", content, **headers)[0] == 403
    assert describe_case(url, "still")["note"] == ""
    assert send_request(url, "api/note", content, Origin=f"http://{url.netloc}")[0] == 200


def test_token_changes_on_restart(cohort):
    with start_server(cohort) as first_url:
        first = urlsplit(first_url)
    with start_server(cohort, port=first.port):
        assert send_request(first, "api/cases")[0] == 403


def test_server_serves_only_reports_inside_cohort(cohort, url):
    outside = cohort.parent / "report.html"
    outside.write_text("private")
    (cohort / "cine/report.html").unlink()
    (cohort / "cine/report.html").symlink_to(outside)
    assert send_request(url, "files/still/report.html") == (200, (cohort / "still/report.html").read_bytes())
    for path in (
        "../report.html",
        "%2e%2e%2freport.html",
        outside,
        "cine/report.html",
        "sources.csv",
        "%00/report.html",
    ):
        assert send_request(url, f"files/{path}")[0] == 404
    assert send_request(url, "api/case?case=..")[0] == 400


def test_server_holds_cohort_lock(cohort, url, run, ultrasound_template):
    with pytest.raises(OutputError), start_server(cohort):
        pass
    assert run("analyze", ultrasound_template.parent / "manifest.csv", "-o", cohort).status == 2


def test_start_server_names_unavailable_port(url, ultrasound_template):
    with (
        pytest.raises(InputError, match=f"port {url.port}"),
        start_server(ultrasound_template, port=url.port),
    ):
        pass


def test_review_refuses_directory_without_cohort(run, tmp_path):
    result = run("review", tmp_path)
    assert (result.status, result.out, list(tmp_path.iterdir())) == (2, "", [])


def test_invalid_edits_are_refused_and_change_nothing(url):
    before = describe_case(url, "still")
    stroke = {"type": "stroke", "kind": "lesions", "positions": [[200, 400]], "radius": 1}
    for action in (
        {"type": "point", "position": [float("nan"), 0]},
        {"type": "point", "position": [-500, 0]},
        {"type": "box", "corners": [[-50, -50], [-20, -20]]},
        {"type": "remove", "lesion_id": 9},
        stroke | {"kind": "fgt"},
        stroke | {"index": 1},
        stroke | {"positions": [[-500, 0]]},
    ):
        content = {"case": "still", "version": before["version"], "action": action}
        status, body = send_request(url, "api/edit", content, Origin=f"http://{url.netloc}")
        assert (status, list(json.loads(body))) == (400, ["error"]), action
    assert describe_case(url, "still") == before


def test_slice_is_blank_outside_scan_area(url, screen):
    uri = json.loads(send_request(url, "api/slice?case=still")[1])["image"]
    pixels = decode_image(base64.b64decode(uri.partition(",")[2]))[..., 0]
    assert screen.image[:40].any() and not pixels[:40].any()
    assert (pixels[screen.mask] == screen.image[screen.mask]).all()


def test_failure_to_render_outputs_is_reported_on_exit(cohort, monkeypatch):
    monkeypatch.setattr("lobule.cohort.editor.render_outputs", None)
    with pytest.raises(OutputError, match="outputs are outdated"), start_server(cohort) as server_url:
        url = urlsplit(server_url)
        action = {"type": "remove", "lesion_id": 1}
        content = {"case": "still", "version": describe_case(url, "still")["version"], "action": action}
        assert send_request(url, "api/edit", content, Origin=f"http://{url.netloc}")[0] == 200
    assert json.loads((cohort / "still/findings.json").read_bytes())["lesions"] == []
