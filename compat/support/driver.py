"""The tests' side of the driver protocol, which README.md describes."""

import functools
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from support import java
from support.cluster import ROOT, TARGET, environment
from support.columns import parse_columns
from support.waiting import PATIENCE, wait_for

CLIENTS = ("python", "rust", "java")
EARLIEST = -2

Row = dict[str, Any]


class ClientError(Exception):
    """What the client reported. `code` is the Fluss error code, if it gave one."""

    def __init__(self, code: int | None, message: str) -> None:
        super().__init__(f"code {code}: {message}")
        self.code, self.message = code, message


@functools.cache
def command(client: str) -> list[str]:
    """Builds the client's driver if need be."""
    if client == "python":
        return [sys.executable, str(ROOT / "compat/python/driver.py")]
    if client == "java":
        return java.command()
    target = TARGET / "compat"
    build = ["cargo", "build", "--quiet", "--locked", "--target-dir", str(target)]
    subprocess.run(build, cwd=ROOT / "compat/rust", check=True, timeout=3600)
    return [str(target / "debug/fluss-driver")]


class Driver:
    """One driver process. A request that gets no answer in time ends it."""

    def __init__(self, client: str, command_line: Sequence[str] | None = None) -> None:
        self.name = client
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the driver)
        self.process = subprocess.Popen(
            command_line or command(client),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=environment(),
        )
        self.replies: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def _read_replies(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self.replies.put(line)
        self.replies.put(b"")

    def is_running(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        self.process.kill()
        self.process.wait(PATIENCE)

    def output(self) -> str:
        size = os.fstat(self.log.fileno()).st_size
        text = os.pread(self.log.fileno(), 4000, max(0, size - 4000)).decode(errors="replace")
        return f"--- the {self.name} driver\n{text}"

    def call(self, op: str, patience: float = PATIENCE, **fields: Any) -> Any:
        """Leaves out the fields that are None."""
        assert self.process.stdin
        request = {"op": op} | {name: value for name, value in fields.items() if value is not None}
        self.process.stdin.write(json.dumps(request).encode() + b"\n")
        self.process.stdin.flush()
        try:
            line = self.replies.get(timeout=patience)
        except queue.Empty:
            self.close()
            raise TimeoutError(f"the {self.name} client did not finish {op} in {patience:.0f} s") from None
        assert line, f"the {self.name} driver exited during {op}"
        reply = json.loads(line)
        if "error" in reply:
            raise ClientError(reply["error"]["code"], reply["error"]["message"])
        return reply["ok"]

    def connect(self, bootstrap: str, **fields: Any) -> "Driver":
        self.call("connect", bootstrap=bootstrap, **fields)
        return self

    def create_table(
        self,
        table: str,
        columns: str,
        key: str = "",
        partition_by: str = "",
        bucket_key: str = "",
        options: Mapping[str, str] | None = None,
        aggregates: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> None:
        """`columns` and the keys are spelled as for `tabletd table create`."""
        parsed = parse_columns(columns)
        for column in parsed:
            if aggregates and column["name"] in aggregates:
                column["agg"] = aggregates[column["name"]]
        keys = {"key": key, "partition_by": partition_by, "bucket_key": bucket_key}
        fields |= {name: names.split(",") if names else [] for name, names in keys.items()}
        self.call("create_table", table=table, columns=parsed, options=options or {}, **fields)

    def upsert(self, table: str, rows: Iterable[Row], columns: Sequence[str] | None = None) -> None:
        self.call("write", table=table, writes=[{"upsert": row} for row in rows], columns=columns)

    def delete(self, table: str, keys: Iterable[Row], columns: Sequence[str] | None = None) -> None:
        self.call("write", table=table, writes=[{"delete": key} for key in keys], columns=columns)

    def append(self, table: str, rows: Iterable[Row]) -> None:
        self.call("write", table=table, writes=[{"append": row} for row in rows])

    def lookup(self, table: str, keys: Iterable[Row]) -> list[Row | None]:
        return list(self.call("lookup", table=table, keys=list(keys)))

    def subscribe(self, table: str, start: Sequence[Row] | None = None, columns: Sequence[str] | None = None) -> int:
        """Without `start`, to every bucket of every partition from its beginning."""
        if start is None:
            info = self.call("table_info", table=table)
            names = self.call("list_partitions", table=table) if info["partition_by"] else []
            places = [{"partition": name} for name in names] if info["partition_by"] else [{}]
            start = [place | {"bucket": b, "offset": EARLIEST} for place in places for b in range(info["buckets"])]
        return int(self.call("subscribe", PATIENCE, table=table, columns=columns, **{"from": start}))

    def take(self, scanner: int, count: int) -> list[Row]:
        """Polls until at least `count` changes have come."""
        changes: list[Row] = []

        def has_enough() -> bool:
            changes.extend(self.call("poll", scanner=scanner, timeout_ms=200))
            return len(changes) >= count

        try:
            wait_for(f"{count} changes", has_enough)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; got {len(changes)}, the last being {changes[-3:]}") from None
        return changes

    def changes(
        self, table: str, count: int, start: Sequence[Row] | None = None, columns: Sequence[str] | None = None
    ) -> list[Row]:
        """At least `count` changes, by partition and bucket, and within those as they came."""
        scanner = self.subscribe(table, start, columns)
        changes = self.take(scanner, count)
        self.call("unsubscribe", scanner=scanner)
        return sorted(changes, key=lambda change: (change["partition"] or "", change["bucket"]))
