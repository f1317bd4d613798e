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


def connect(address: str) -> Any:
    # Nodes are reached directly, whatever proxy the environment names.
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
