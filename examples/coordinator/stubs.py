"""Compiles the proto files on import, so the stubs cannot go stale."""

import importlib
import sys
import tempfile
from pathlib import Path
from typing import Any

PROTO = Path(__file__).resolve().parents[2] / "proto"


def load(name: str) -> Any:
    return importlib.import_module(name)


with tempfile.TemporaryDirectory() as out:
    files = sorted(str(path) for path in PROTO.glob("tabletd/v1/*.proto"))
    flags = [f"-I{PROTO}", f"--python_out={out}", f"--grpc_python_out={out}"]
    if load("grpc_tools.protoc").main(["protoc", *flags, *files]) != 0:
        raise ImportError(f"cannot compile the proto files in {PROTO}")
    sys.path.insert(0, out)
    grpc = load("grpc")
    admin = load("tabletd.v1.admin_pb2")
    admin_grpc = load("tabletd.v1.admin_pb2_grpc")
    common = load("tabletd.v1.common_pb2")
    control = load("tabletd.v1.control_pb2")
    control_grpc = load("tabletd.v1.control_pb2_grpc")
    coordination = load("tabletd.v1.coordinator_pb2")
    tables = load("tabletd.v1.tables_pb2")
    tables_grpc = load("tabletd.v1.tables_pb2_grpc")
    sys.path.remove(out)


# Nodes are reached directly, whatever proxy the environment names.
OPTIONS = [("grpc.enable_http_proxy", 0)]


def read_pems(certificates: Path) -> list[bytes]:
    names = ("ca.crt", "tls.key", "tls.crt")
    return [(certificates / name).read_bytes() for name in names]


def connect(address: str, certificates: Path | None = None) -> Any:
    """With `certificates`, the caller is a node. gRPC checks the server's name too."""
    if certificates is None:
        return grpc.insecure_channel(address, OPTIONS)
    credentials = grpc.ssl_channel_credentials(*read_pems(certificates))
    return grpc.secure_channel(address, credentials, OPTIONS)


def listen(server: Any, address: str, certificates: Path | None = None) -> int:
    """Returns the port. With `certificates`, only nodes can connect to it."""
    if certificates is None:
        return int(server.add_insecure_port(address))
    authority, key, certificate = read_pems(certificates)
    credentials = grpc.ssl_server_credentials(
        [(key, certificate)], authority, require_client_auth=True
    )
    return int(server.add_secure_port(address, credentials))
