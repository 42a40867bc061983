"""The leader's side: serves byte ranges of its checkpoints to whoever has the launch's token."""

import datetime
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tensorfold.models.spec import ModelFiles
from tensorfold.ranks.weights import wire
from tensorfold.transport.network import with_port


class WeightServer:
    """It listens only while ranks load, and only where a rank that lacks weights will call."""

    def __init__(self, models: Sequence[ModelFiles]) -> None:
        self._paths = {
            (model.digest, file.name): Path(model.folder, file.name) for model in models for file in model.files
        }
        self._token = secrets.token_hex(32)
        self._key, self._certificate = _new_certificate()
        self._servers: dict[str, tuple[Any, int]] = {}  # each with its port, by address

    def open_on(self, addresses: Sequence[str]) -> wire.Access:
        for address in set(addresses) - self._servers.keys():
            read = grpc.unary_stream_rpc_method_handler(
                self._read, msgspec.msgpack.Decoder(wire.Wanted).decode, msgspec.msgpack.encode
            )
            handlers = [grpc.method_handlers_generic_handler(wire.SERVICE, {wire.METHOD: read})]
            server = grpc.server(ThreadPoolExecutor(8), handlers, options=[("grpc.so_reuseport", 0)])
            credentials = grpc.ssl_server_credentials([(self._key, self._certificate)])
            self._servers[address] = server, server.add_secure_port(with_port(address, 0), credentials)
            server.start()
        return wire.Access([(each, self._servers[each][1]) for each in addresses], self._certificate, self._token)

    def close(self) -> None:
        for server, _ in self._servers.values():
            server.stop(None).wait()

    def _read(self, wanted: wire.Wanted, call: Any) -> Iterator[wire.Piece]:
        offered = dict(call.invocation_metadata()).get(wire.TOKEN_HEADER, "")
        if not secrets.compare_digest(offered.encode(), self._token.encode()):
            call.abort(grpc.StatusCode.UNAUTHENTICATED, "this is not the launch's token")
        if (path := self._paths.get((wanted.checkpoint_digest, wanted.file_name))) is None:
            call.abort(grpc.StatusCode.NOT_FOUND, "the leader serves no such file")
        assert path is not None
        with path.open("rb") as file:
            for start, end in wanted.ranges:
                for first in range(start, end, wire.PIECE_BYTES):
                    content = os.pread(file.fileno(), min(wire.PIECE_BYTES, end - first), first)
                    yield wire.Piece(first, content, hashlib.sha256(content).hexdigest())


def _new_certificate() -> tuple[bytes, bytes]:
    """Ranks trust this one alone. Its dates are wide, since hosts' clocks may be far apart."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={wire.SERVER_NAME}")
    dates = datetime.datetime(1970, 1, 1), datetime.datetime(2200, 1, 1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *dates)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(wire.SERVER_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_bytes = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_bytes, certificate.public_bytes(pem)
