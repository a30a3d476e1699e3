"""A local Orthanc, and a mock HTTP server. Both are started by the tests."""

import json
import socket
import ssl
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import requests

from support.programs import find_program, report_missing_program

USER, PASSWORD = "tester", "open-sesame"
PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")


class Orthanc:
    def __init__(self, directory):
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
            http, dicom = (element.getsockname()[1] for element in sockets)
        self.rest, self.dimse = f"http://127.0.0.1:{http}", f"dicom://ARCHIVE@127.0.0.1:{dicom}"
        self.web, self.settings = f"{self.rest}/dicom-web", directory / "orthanc.json"
        settings = {
            "StorageDirectory": str(directory),
            "IndexDirectory": str(directory),
            "SyncStorageArea": False,
            "Plugins": [str(PLUGIN)],
            "HttpPort": http,
            "RemoteAccessAllowed": False,
            "AuthenticationEnabled": True,
            "RegisteredUsers": {USER: PASSWORD},
            "DicomPort": dicom,
            "DicomAet": "ARCHIVE",
            "DicomCheckCalledAet": True,
            "DicomAlwaysAllowStore": False,
            "DicomCheckModalityHost": True,
            "DicomModalities": {"lobule": ["LOBULE", "127.0.0.1", dicom]},
        }
        self.settings.write_text(json.dumps(settings))
        self.session = requests.Session()
        self.session.auth, self.session.trust_env = (USER, PASSWORD), False

    def start_server(self):
        if not PLUGIN.exists():
            report_missing_program("Orthanc's DICOMweb plugin")
        command = [find_program("Orthanc"), self.settings]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while self.process.poll() is None:
            with suppress(requests.ConnectionError):
                return self.send_request("GET", "system")
            time.sleep(0.05)
        raise RuntimeError("Orthanc did not start")

    def stop_server(self):
        self.process.kill()
        self.process.wait()

    def send_request(self, method, path, **options):
        response = self.session.request(method, f"{self.rest}/{path}", timeout=60, **options)
        response.raise_for_status()
        return response.json()

    def list_results(self, study):
        """Return the modality of each SEG and SR in a study."""
        return [
            modality
            for modality in ("SEG", "SR")
            for _ in self.find_resources({"StudyInstanceUID": study, "Modality": modality})
        ]

    def find_resources(self, query, level="Instance"):
        return self.send_request("POST", "tools/find", json={"Level": level, "Query": query})


@contextmanager
def serve_http(create_response, certificate=None):
    """`create_response(request, body)` returns the status, the headers and the content. Yields the URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, content = create_response(
                self, self.rfile.read(int(self.headers["Content-Length"] or 0))
            )
            with suppress(OSError):
                self.send_response(status)
                for name, value in headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        do_POST = do_GET

        def log_message(self, *arguments):
            """Standard error is under test."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if certificate:
            server.socket = create_tls_context(certificate).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http{'s' * bool(certificate)}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def create_tls_context(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_suffix(".key"))
    return context


def create_certificate(directory):
    command = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = "-addext subjectAltName=IP:127.0.0.1 -keyout server.key -out server.pem"
    subprocess.run(
        [find_program("openssl"), *f"{command} {names}".split()],
        cwd=directory,
        check=True,
        capture_output=True,
    )
    return directory / "server.pem"
