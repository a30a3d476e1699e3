"""Storing objects by C-STORE."""

import ssl
from contextlib import AbstractContextManager

from pydicom import uid
from pydicom.dataset import Dataset
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import UserIdentityNegotiation

from lobule.core.errors import InputError, wrap_read_errors
from lobule.io.pacs.server import PacsError, Server, TransientError, get_setting, require_stored_status

PORTS = {"dicom": 104, "dicoms": 2762}
SOP_CLASSES = (uid.SegmentationStorage, uid.ComprehensiveSRStorage)
OUT_OF_RESOURCES = 0xA7  # the high byte of a status


class DimseClient(AbstractContextManager["DimseClient"]):
    """A storage client that reuses one association until it ends."""

    def __init__(self, server: Server) -> None:
        self._server = server
        calling_title = get_setting("AE_TITLE") or "LOBULE"
        for title in (server.title, calling_title):
            if (
                not (0 < len(title.strip()) <= 16 and title.isascii() and title.isprintable())
                or "\\" in title
            ):
                example = "as in dicom://AE_TITLE@HOST:PORT"
                raise InputError(f"expected an AE title of 1 to 16 characters, {example}, found '{title}'")
        self._entity = entity = AE(calling_title)
        entity.connection_timeout = entity.acse_timeout = server.timeout
        entity.dimse_timeout = entity.network_timeout = server.timeout
        for sop_class in SOP_CLASSES:
            entity.add_requested_context(sop_class, [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
        with wrap_read_errors(server.ca_file, "certificates"):
            self._tls = (
                ssl.create_default_context(cafile=server.ca_file) if server.scheme == "dicoms" else None
            )
        self._association: Association | None = None

    def __exit__(self, *error: object) -> None:
        if self._association is not None and self._association.is_established:
            self._association.release()

    def store_instance(self, dataset: Dataset) -> None:
        """Store `dataset`, or raise PacsError."""
        if self._association is None or not self._association.is_established:
            self._association = self._open_association()
        if all(
            context.abstract_syntax != dataset.SOPClassUID for context in self._association.accepted_contexts
        ):
            raise PacsError(f"the server does not take {dataset.SOPClassUID.name}")
        try:
            status = self._association.send_c_store(dataset).get("Status")
        except RuntimeError:  # the association ended just now
            status = None
        if status is None:
            raise TransientError("the connection was lost or timed out", unusable=True)
        if status >> 8 == OUT_OF_RESOURCES:
            raise TransientError(f"the server refused it for lack of resources, with status {status:04X}")
        require_stored_status(status)

    def _open_association(self) -> Association:
        server = self._server
        identities = []
        if server.user or server.token:
            identity = UserIdentityNegotiation()
            identity.user_identity_type = 5 if server.token else 2 if server.password else 1
            identity.primary_field = (server.token or server.user).encode()
            if identity.user_identity_type == 2:
                identity.secondary_field = server.password.encode()
            identities.append(identity)
        try:
            association = self._entity.associate(
                server.host,
                server.port or PORTS[server.scheme],
                ae_title=server.title,
                ext_neg=[*identities],
                tls_args=(self._tls, server.host) if self._tls else None,
                evt_handlers=[(evt.EVT_CONN_OPEN, self._set_socket_timeout)],
            )
        except OSError:
            raise TransientError("the server's name cannot be resolved", unusable=True) from None
        if association.is_rejected:
            raise PacsError("the server rejected the association; check both AE titles", unusable=True)
        if association.rejected_contexts and not association.accepted_contexts:
            raise PacsError("the server takes neither segmentations nor structured reports", unusable=True)
        if not association.is_established:
            alternative = ", or the server's certificate is not trusted" if self._tls else ""
            raise TransientError(f"the connection was refused or timed out{alternative}", unusable=True)
        return association

    def _set_socket_timeout(self, event: evt.Event) -> None:
        """Set a socket timeout, without which pynetdicom blocks on a server that stops reading."""
        event.assoc.dul.socket.socket.settimeout(self._server.timeout)  # type: ignore[union-attr]
