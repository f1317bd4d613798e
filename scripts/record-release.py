#!/usr/bin/env python3
"""Records a release for tests/cluster/releases.rs, as docs/formats.md describes.

Usage: scripts/record-release.py BINARY
"""

import asyncio
import base64
import json
import os
import re
import shutil
import socket
import struct
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tabletd"
# RocksDB writes the host's name and its own path into its files.
HOST = "tabletd-release"
WORK = Path("/tmp") / HOST
# A reopened cluster tries these addresses first. No test's cluster uses them.
SUBNET, GRPC, HTTP, FLUSS = "127.255.0", 29120, 29121, 29123
COORDINATOR, SERVERS = 101, [1, 2, 3]
UPLOAD_S = 2
ROLES = ["reader", "writer", "admin"]

FOR_EVER = "--option table.log.ttl=-1"
# One day that no test will outlive, and two that have expired.
LIVE_DAY, RETIRED_DAY, OLD_DAY = "29990101", "20130102", "20130101"

# Each column's type, with an ordinary value and an extreme one.
TYPES: dict[str, tuple[str, Any, Any]] = {
    "flag": ("BOOLEAN", True, False),
    "tiny": ("TINYINT", 7, -128),
    "small": ("SMALLINT", 300, -32768),
    "plain": ("INT", 70000, -(2**31)),
    "big": ("BIGINT", 2**40, -(2**63)),
    "single": ("FLOAT", 2.5, "-inf"),
    "wide": ("DOUBLE", -0.1, "NaN"),
    "price": ("DECIMAL(10,2)", "9.50", "-99999999.99"),
    "huge": ("DECIMAL(38,4)", "1.0001", "-" + "9" * 34 + ".9999"),
    "text": ("STRING", "naïve 表 🦀", ""),
    "code": ("CHAR(3)", "abc", "é"),
    "blob": ("BYTES", "AAEC/w==", ""),
    "fixed": ("BINARY(2)", "AAE=", "//8="),
    "born": ("DATE", "2026-01-23", "1066-10-14"),
    "alarm": ("TIME(3)", "10:13:47.123", "23:59:59.999"),
    "millis": ("TIMESTAMP(3)", "2026-01-23T10:13:47.123", "1969-12-31T23:59:59.999"),
    "micros": ("TIMESTAMP(6)", "2026-01-23T10:13:47.123456", "1900-01-01T00:00:00"),
    "instant": ("TIMESTAMP_LTZ(6)", "2026-01-23T10:13:47.5Z", "1969-01-01T00:00:00Z"),
    "tags": ("ARRAY<STRING>", ["short", None, "longer than a slot"], []),
    "grid": ("ARRAY<ARRAY<INT>>", [[1, None], None, []], [[]]),
    "rates": ("MAP<STRING, DECIMAL(20,2)>", {"a": "1.50", "b": None}, {}),
    "pair": ("ROW<n INT, at TIMESTAMP(6)>", {"n": 1, "at": "2001-02-03T04:05:06"}, {}),
}
# A lake cannot have this one.
NANOS = "TIMESTAMP(9)", "2026-01-23T10:13:47.123456789", "1969-12-31T23:59:59.000000001"


def password(user: str) -> str:
    return f"password of {user}"


LOGIN = "Basic " + base64.b64encode(f"admin:{password('admin')}".encode()).decode()


def run(*command: str | Path, stdin: str = "", statuses: tuple[int, ...] = (0,)) -> str:
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, check=False
    )
    if done.returncode not in statuses:
        sys.exit(f"{command} failed: {done.stdout}{done.stderr}")
    return done.stdout


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {what}")
        time.sleep(0.1)


def address(node: int, port: int = GRPC) -> str:
    return f"{SUBNET}.{node}:{port}"


def grpcurl(*args: str | Path) -> str:
    login = f"authorization: {LOGIN}"
    return run(CACHE / "tools/bin/grpcurl", "-plaintext", "-H", login, *args)


class Cluster:
    """A coordinator and three servers, with a journal of what they were asked."""

    def __init__(self, binary: Path) -> None:
        self.binary = binary
        self.nodes: dict[int, subprocess.Popen[bytes]] = {}
        self.journal: list[str] = []

    def start(self, *settings: str) -> None:
        for node in [COORDINATOR, *SERVERS]:
            if node == COORDINATOR:
                name, role = "coordinator", "coordinator --id 1 --bootstrap"
            else:
                name = f"server-{node}"
                role = f"server --id {node} --coordinator {address(COORDINATOR)}"
            flags = f"""{role} --dir {WORK / name} --remote {WORK / "remote"}
                --users {WORK / "users"} --listen {address(node)}
                --http-listen {address(node, HTTP)}
                --fluss-listen {address(node, FLUSS)}""".split()
            for setting in ["memory.budget=256MiB", f"node-secret={HOST}-1", *settings]:
                flags += ["--set", setting]
            with (WORK / f"{name}.output").open("a") as output:
                self.nodes[node] = subprocess.Popen(
                    [self.binary, *flags], stdout=output, stderr=output
                )
        for node in self.nodes:
            self.wait_ready(node)
        self.wait_green()

    def wait_ready(self, node: int) -> None:
        probe = [str(self.binary), "probe", "--ready", address(node, HTTP)]
        wait_until(f"node {node}", lambda: subprocess.call(probe) == 0)

    def wait_green(self) -> None:
        self.cli("status --wait-green 90s")

    def terminate(self, *nodes: int) -> None:
        for node in nodes:
            self.nodes[node].terminate()
        for node in nodes:
            self.nodes.pop(node).wait()

    def kill(self, *nodes: int) -> None:
        for node in nodes:
            self.nodes[node].kill()
            self.nodes.pop(node).wait()

    def cli(self, words: str, *last: str) -> list[Any]:
        lines = run(self.binary, *words.split(), *last, "--json").splitlines()
        return [json.loads(line) for line in lines]

    def do(self, words: str, *last: str) -> None:
        self.cli(words, *last)
        self.journal.append(json.dumps({"run": [*words.split(), *last]}))

    def ask(self, words: str) -> None:
        printed = run(self.binary, *words.split(), "--json", statuses=(0, 1))
        # As text, since Python would spell some numbers differently.
        lines = ",".join(printed.replace(str(WORK / "remote"), "REMOTE").splitlines())
        self.journal.append(
            f'{{"run": {json.dumps(words.split())}, "prints": [{lines}]}}'
        )

    def call(self, method: str, request: dict[str, Any]) -> Any:
        reply = grpcurl("-d", json.dumps(request), address(1), f"tabletd.v1.{method}")
        return json.loads(reply)

    def send(self, batch: dict[str, Any]) -> None:
        reply = self.call("Tables/Upsert", batch)
        assert all(outcome.get("ok") for outcome in reply["outcomes"]), reply
        step = {"call": "Tables/Upsert", "request": batch, "prints": [reply]}
        self.journal.append(json.dumps(step))

    def create(self, table: str, columns: str, flags: str) -> None:
        self.do(f"table create {table} {FOR_EVER} {flags} --columns", columns)

    def put(self, table: str, *rows: dict[str, Any]) -> None:
        self.do(f"put {table}", json.dumps(rows))

    def tables(self) -> list[str]:
        return [table["name"] for table in self.cli("table list")]

    def buckets(self, table: str) -> Any:
        return self.call("Admin/DescribeTable", {"table": table})["buckets"]

    def take_journal(self) -> str:
        lines, self.journal = self.journal, []
        return "".join(f"{line}\n" for line in lines)


def typed_rows(first_id: int, types: dict[str, Any], **more: str) -> list[Any]:
    ordinary, extreme = ({name: t[i] for name, t in types.items()} for i in (1, 2))
    rows = enumerate([ordinary, extreme, {}], first_id)
    return [{"id": key, **row, **more} for key, row in rows]


def typed_columns(types: dict[str, Any]) -> str:
    return ", ".join(["id INT", *(f"{name} {t[0]}" for name, t in types.items())])


def summing_batch(table: str, writer: int, sequence: int, **more: str) -> Any:
    rows = [{"id": str(key), "total": str(key * 10), **more} for key in range(1, 9)]
    return {
        "table": table,
        "writer": {"id": writer, "sequence": sequence},
        "rows": [
            {"values": {name: {"string_value": text} for name, text in row.items()}}
            for row in rows
        ],
    }


ALL_TYPES = {**TYPES, "nanos": NANOS}
TRIMMED_BATCH = summing_batch("sums", 71, 3)
TAIL_BATCH = summing_batch("sums", 72, 5)
RETIRED_BATCH = summing_batch("sales", 73, 1, day=RETIRED_DAY)


async def append_arrow_batch() -> None:
    """Only Fluss's clients store Arrow messages."""
    import fluss

    config = fluss.Config({"bootstrap.servers": address(1, FLUSS)})
    config.security_protocol = "sasl"
    config.security_sasl_username = "admin"
    config.security_sasl_password = password("admin")
    connection = await fluss.FlussConnection.create(config)
    table = await connection.get_table(fluss.TablePath("fluss", "clicks"))
    writer = table.new_append().create_writer()
    for at in range(3):
        writer.append({"page": "/arrow", "at": at})
    await writer.flush()


def drain_to_lake(cluster: Cluster, table: str) -> None:
    cluster.do(f"lake sync {table} --timeout 90s")
    wait_until(
        "rows to be only in the lake",
        lambda: cluster.cli(f"lake status {table}")[0]["local_historical_rows"] == 0,
    )


def hold_snapshot(cluster: Cluster, name: str) -> None:
    state = cluster.buckets("types")[0]
    bucket, day_ms = {"bucket": state["bucket"]}, 86_400_000
    snapshots = [{**bucket, "snapshot_id": state["snapshots"][-1]["id"]}]
    lease = {"lease_id": name, "duration_ms": day_ms, "snapshots": snapshots}
    cluster.call("Admin/LeaseSnapshots", lease)
    producer = {"producer_id": name, "offsets": [{**bucket, "offset": 1}]}
    cluster.call("Admin/RegisterProducer", producer)


def write_what_snapshots_hold(cluster: Cluster) -> None:
    cluster.create("types", typed_columns(ALL_TYPES), "--key id --comment everything")
    cluster.put("types", *typed_rows(1, ALL_TYPES), {"id": 4})
    cluster.do("delete types id=4")
    cluster.do("table alter types --add-column", "added STRING COMMENT 'came later'")
    cluster.put("types", {"id": 5, "added": "schema 2"})

    cluster.do("database create shop")
    cluster.create(
        "shop.orders",
        "day DATE, customer BIGINT, item STRING, amount DECIMAL(10,2) NOT NULL",
        "--key day,customer,item --partition-by day --bucket-key customer --buckets 2",
    )
    for day in ["2026-01-23", "2026-01-24"]:
        order = {"day": day, "amount": "9.50"}
        keys = [{"customer": c, "item": i} for c in range(4) for i in ["ink", "pen"]]
        cluster.put("shop.orders", *({**order, **key} for key in keys))

    cluster.create("clicks", "page STRING, at BIGINT", "")
    cluster.put("clicks", {"page": "/", "at": 1}, {"page": "/about"})
    asyncio.run(append_arrow_batch())

    cluster.create(
        "handles", "name STRING, id BIGINT", "--key name --auto-increment id"
    )
    cluster.put("handles", {"name": "ada"}, {"name": "grace"})

    summing = "--option fields.total.agg=sum"
    cluster.create("sums", "id INT, total BIGINT", f"--key id --buckets 3 {summing}")
    cluster.send(TRIMMED_BATCH)
    cluster.do("table alter sums --option table.log.ttl=1s")

    lake = """--key id,day --partition-by day
        --option table.auto-partition.enabled=true
        --option table.auto-partition.num-precreate=0
        --option table.datalake.enabled=true --option table.datalake.freshness=1h
        --option table.datalake.historical-partition.enabled=true"""
    cluster.create("archive", f"{typed_columns(TYPES)}, day STRING", lake)
    cluster.put("archive", *typed_rows(1, TYPES, day=OLD_DAY))
    drain_to_lake(cluster, "archive")

    retention = "table.auto-partition.num-retention"
    cluster.create(
        "sales",
        "id INT, total BIGINT, day STRING",
        f"{lake} {summing} --buckets 2 --option table.delete.behavior=ALLOW "
        f"--option {retention}=-1",
    )
    cluster.send(RETIRED_BATCH)
    cluster.do(f"partition retire sales {RETIRED_DAY} --timeout 90s")
    cluster.do(f"table alter sales --option {retention}=7")
    for day in [OLD_DAY, LIVE_DAY]:
        cluster.put("sales", *({"id": n, "total": n, "day": day} for n in range(1, 5)))
    drain_to_lake(cluster, "sales")
    cluster.do(f"delete sales id=4 day={OLD_DAY}")
    drain_to_lake(cluster, "sales")


def write_what_level_two_adds(cluster: Cluster) -> None:
    cluster.create(
        "notes", "id INT, text STRING", "--key id --option table.kv.ttl=36500d"
    )
    cluster.put("notes", {"id": 1, "text": "packs well " * 200})
    cluster.do("put notes --if-absent", '{"id": 2, "text": "claimed"}')
    cluster.do("changes notes --consumer reader")
    cluster.put("notes", {"id": 3})

    cluster.create(
        "seen", "id INT, who BYTES", "--key id --option fields.who.agg=rbm32"
    )
    cluster.put("seen", *({"id": 1, "who": bitmap_of(who)} for who in [1, 2]))

    lake = "--option table.datalake.enabled=true --option table.datalake.freshness=1h"
    cluster.create(
        "first_name", "id INT, day STRING", f"--key id,day --partition-by day {lake}"
    )
    cluster.put("first_name", *({"id": n, "day": "a"} for n in range(4)))
    cluster.do("table alter first_name --buckets 2")
    cluster.do("table rename first_name resized")
    cluster.put("resized", *({"id": n, "day": "b"} for n in range(4)))
    cluster.create("logged", "id INT", lake)
    cluster.put("logged", {"id": 1}, {"id": 1})
    for table in ["resized", "logged"]:
        cluster.do(f"lake sync {table} --timeout 90s")

    cluster.create("regretted", "id INT", "--key id")
    cluster.put("regretted", {"id": 1})
    cluster.do("table drop regretted")
    run(cluster.binary, "user", "add", "clerk", stdin=password("clerk"))
    cluster.do("acl add clerk READ cluster.shop")


def bitmap_of(number: int) -> str:
    """A Roaring bitmap of one small number, in the portable form."""
    return base64.b64encode(struct.pack("<IIHHIH", 12346, 1, 0, 0, 16, number)).decode()


def wait_for_snapshots(cluster: Cluster) -> None:
    def is_covered(table: str) -> bool:
        ends = cluster.cli(f"verify {table}")
        return all(
            int(state.get("snapshots", [{}])[-1].get("offset", 0)) == end["offset"]
            for state, end in zip(cluster.buckets(table), ends, strict=True)
            if end["partition"] != "__historical__"
        )

    keyed = [
        table
        for table in cluster.tables()
        if cluster.cli(f"table describe {table}")[0]["key"]
    ]
    wait_until("snapshots", lambda: all(map(is_covered, keyed)))
    table_id = cluster.buckets("sums")[0]["bucket"]["tableId"]
    first_segments = f"server-*/buckets/{table_id}-*/log/{0:020}.segment"
    wait_until("trimmed logs", lambda: not any(WORK.glob(first_segments)))
    cluster.do(f"table alter sums {FOR_EVER}")


def write_what_only_logs_hold(cluster: Cluster) -> None:
    cluster.put("types", *typed_rows(11, ALL_TYPES, added="in the tail"))
    cluster.do("put types --partial", '{"id": 1, "text": "updated"}')
    cluster.do("delete types id=3")
    cluster.put(
        "shop.orders", {"day": "2026-01-25", "customer": 1, "item": "ink", "amount": 1}
    )
    cluster.do("delete shop.orders day=2026-01-23 customer=1 item=pen")
    cluster.do("partition create shop.orders 2026-01-26")
    cluster.do("partition drop shop.orders 2026-01-26")
    cluster.do("table alter clicks --add-column", "agent STRING")
    cluster.put("clicks", {"page": "/new", "at": 2, "agent": "curl"})
    cluster.put("handles", {"name": "edsger"})
    cluster.send(TAIL_BATCH)

    cluster.do("database create later")
    cluster.create(
        "later.versions",
        "name STRING, version INT",
        "--key name --replicas 2 --option table.merge-engine=versioned "
        "--option table.merge-engine.versioned.ver-column=version",
    )
    # The second changes nothing, and so logs a batch without records.
    for version in [2, 1, 3]:
        cluster.put("later.versions", {"name": "a", "version": version})
    cluster.create("later.dropped", "id INT", "--key id")
    cluster.do("table drop later.dropped")

    cluster.put("sales", {"id": 1, "total": 100, "day": LIVE_DAY})
    drain_to_lake(cluster, "sales")
    cluster.put("sales", *({"id": n, "total": 100, "day": OLD_DAY} for n in [1, 9]))
    cluster.do(f"delete sales id=2 day={OLD_DAY}")


def ask_for_everything(cluster: Cluster) -> None:
    cluster.ask("database list")
    for listing in ["table list", "user list", "acl list"]:
        cluster.ask(listing)
    for table in cluster.tables():
        for question in ["table describe", "scan", "scan --count", "changes"]:
            cluster.ask(f"{question} {table}")
        if cluster.cli(f"table describe {table}")[0]["partition_by"]:
            cluster.ask(f"partition list {table}")
    for key in range(1, 5):
        cluster.ask(f"get types id={key}")
        cluster.ask(f"get sums id={key}")
        cluster.ask(f"get shop.orders day=2026-01-23 customer={key}")
        cluster.ask(f"get archive id={key} day={OLD_DAY}")
        for day in [LIVE_DAY, RETIRED_DAY, OLD_DAY]:
            cluster.ask(f"get sales id={key} day={day}")
    cluster.ask("get handles name=ada")
    cluster.ask("get shop.orders day=2026-01-24 customer=2 item=pen")


def write_more(cluster: Cluster) -> None:
    for batch in [TRIMMED_BATCH, TAIL_BATCH, RETIRED_BATCH]:
        cluster.send(batch)
        cluster.ask(f"scan {batch['table']}")
    cluster.send(summing_batch("sums", 71, 4))
    cluster.do("table alter types --add-column", "newest INT")
    cluster.do("put types --partial", '{"id": 2, "newest": 1}')
    cluster.do("delete types id=5")
    for day in ["2026-01-23", "2026-02-01"]:
        order = {"day": day, "customer": 2, "item": "pen", "amount": 3}
        cluster.put("shop.orders", order)
    cluster.put("clicks", {"page": "/after"})
    cluster.put("later.versions", {"name": "a", "version": 0})
    for day in [LIVE_DAY, RETIRED_DAY, OLD_DAY]:
        cluster.put("sales", {"id": 3, "total": 1000, "day": day})
    cluster.do("lake sync sales --timeout 90s")
    cluster.ask("changes notes --consumer reader")
    cluster.do("table undrop regretted")
    cluster.put("seen", {"id": 1, "who": bitmap_of(3)})
    cluster.put("resized", *({"id": 9, "day": day} for day in "abc"))
    cluster.do("lake sync resized --timeout 90s")
    cluster.create("fresh", "id INT", "--key id")
    cluster.put("fresh", {"id": 1})
    for table in cluster.tables():
        cluster.ask(f"scan {table}")
        cluster.ask(f"changes {table}")


def commands(binary: Path, words: list[str]) -> Iterator[Any]:
    text = run(binary, *words, "--help")
    flags = re.findall(r"^ {2,6}(?:(-\w), )?(--[\w-]+)", text, re.MULTILINE)
    yield {"command": words, "flags": [flag for pair in flags for flag in pair if flag]}
    listed = text.partition("Commands:\n")[2].partition("\n\n")[0]
    for name in re.findall(r"^  (\S+)", listed, re.MULTILINE):
        if name != "help":
            yield from commands(binary, [*words, name])


def metrics(node: int) -> Iterator[Any]:
    url = f"http://{address(node, HTTP)}/metrics"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(
        urllib.request.Request(url, None, {"Authorization": LOGIN})
    ) as got:
        text = got.read().decode()
    role = "coordinator" if node == COORDINATOR else "server"
    for name, kind in re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE):
        sample = re.search(rf"^{name}(?:_total|_sum)?\{{(.*)\}}", text, re.MULTILINE)
        labels = re.findall(r'(\w+)="', sample[1]) if sample else []
        yield {"metric": name, "type": kind, "labels": labels, "on": role}


def fluss_apis() -> Iterator[Any]:
    with socket.create_connection((f"{SUBNET}.1", FLUSS)) as connection:
        connection.sendall(struct.pack(">IhhI", 8, 1000, 0, 0))
        with connection.makefile("rb") as stream:
            reply = stream.read(int.from_bytes(stream.read(4)))[5:]
    # Each is an ApiRange of proto/fluss.proto: a two-byte key and two small versions.
    ranges = re.findall(rb"\x0a\x07\x08(.)(.)\x10(.)\x18(.)", reply, re.DOTALL)
    assert len(ranges) * 9 == len(reply), reply
    for low, high, lowest, highest in (b"".join(found) for found in ranges):
        yield {"fluss_api": low & 0x7F | high << 7, "versions": [lowest, highest]}


def interface(cluster: Cluster) -> Iterator[Any]:
    yield from commands(cluster.binary, [])
    yield from ({"setting": line["key"]} for line in cluster.cli("config"))
    for node in [COORDINATOR, SERVERS[0]]:
        # Errors have no metric before the first.
        missing = f"table describe missing --endpoint {address(node)}"
        run(cluster.binary, *missing.split(), statuses=(2,))
        yield from metrics(node)
    yield from fluss_apis()


def pack(archive: Path) -> None:
    names = ["coordinator", *(f"server-{n}" for n in SERVERS), "remote", "users"]
    tar = "tar --create --sort=name --owner=0 --group=0 --numeric-owner"
    left_out = ["--exclude=server-*/reserve", "--exclude=server-*/scratch/*"]
    plain = WORK / "data.tar"
    run(*tar.split(), *left_out, "--file", plain, "--directory", WORK, *names)
    contents = plain.read_bytes()
    for private in [str(REPOSITORY), str(CACHE), f"{Path.home()}/"]:
        assert os.fsencode(private) not in contents, f"the data names {private}"
    run("zstd", "-19", "--long=26", plain, "-o", archive)


def record(cluster: Cluster, out: Path) -> None:
    for role in ROLES:
        add = f"user add {role} --role {role} --users {WORK / 'users'}"
        run(cluster.binary, *add.split(), stdin=password(role))
    small_segments = "log.segment-size=1KiB"
    cluster.start(
        small_segments, "snapshot.interval=2s", "controller.quorum.snapshot-entries=5"
    )
    write_what_snapshots_hold(cluster)
    write_what_level_two_adds(cluster)
    wait_for_snapshots(cluster)
    hold_snapshot(cluster, "in-the-raft-snapshot")
    cluster.terminate(*SERVERS)
    cluster.terminate(COORDINATOR)

    # From here on neither kind of snapshot is taken, so both kinds of log have a tail.
    cluster.start(
        small_segments, "snapshot.interval=1000d", f"log.upload-interval={UPLOAD_S}s"
    )
    write_what_only_logs_hold(cluster)
    hold_snapshot(cluster, "in-the-raft-log")
    cluster.wait_green()
    # Nothing shows from outside that a server has no more to upload.
    time.sleep(3 * UPLOAD_S)
    cluster.do("backup")
    cluster.take_journal()
    for table in cluster.tables():
        cluster.ask(f"scan {table}")
    (out / "snapshots.jsonl").write_text(cluster.take_journal())
    ask_for_everything(cluster)
    (out / "answers.jsonl").write_text(cluster.take_journal())
    assert (WORK / "coordinator/snapshot.json").exists()
    cluster.kill(COORDINATOR, *SERVERS[:-1])
    cluster.terminate(SERVERS[-1])
    pack(out / "data.tar.zst")

    cluster.start()
    write_more(cluster)
    (out / "writes.jsonl").write_text(cluster.take_journal())
    lines = (f"{json.dumps(entry)}\n" for entry in interface(cluster))
    (out / "interface.jsonl").write_text("".join(lines))
    services = re.findall(r"tabletd\.\S+", grpcurl(address(1), "list"))
    parts = []
    for service in services:
        grpcurl("-protoset-out", WORK / "part.bin", address(1), "describe", service)
        parts.append((WORK / "part.bin").read_bytes())
    (out / "descriptors.bin").write_bytes(merge_descriptors(parts))


def merge_descriptors(parts: list[bytes]) -> bytes:
    from google.protobuf.descriptor_pb2 import FileDescriptorSet  # type: ignore

    sets = map(FileDescriptorSet.FromString, parts)
    files = {file.name: file for each in sets for file in each.file}
    for file in files.values():
        file.ClearField("source_code_info")
    return bytes(FileDescriptorSet(file=files.values()).SerializeToString())


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    if socket.gethostname() != HOST:
        unshare = ["unshare", "--uts", *(["--map-root-user"] if os.geteuid() else [])]
        rename = ["sh", "-c", f'hostname {HOST} && exec "$@"', "sh"]
        os.execvp("unshare", [*unshare, *rename, f"{CACHE}/venv/bin/python", *sys.argv])

    binary = Path(sys.argv[1]).resolve()
    destination = REPOSITORY / "tests/releases" / run(binary, "--version").split()[-1]
    for path in [destination, WORK]:
        if path.exists():
            sys.exit(f"{path} exists; remove it to record again")
    for name in [name for name in os.environ if name.startswith("TABLETD_")]:
        del os.environ[name]
    os.environ.update(
        TABLETD_ENDPOINT=",".join(map(address, [*SERVERS, COORDINATOR])),
        TABLETD_USER="admin",
        TABLETD_PASSWORD=password("admin"),
    )
    (WORK / "out").mkdir(parents=True)
    cluster = Cluster(binary)
    try:
        record(cluster, WORK / "out")
    finally:
        cluster.kill(*cluster.nodes)
    shutil.copytree(WORK / "out", destination)
    shutil.rmtree(WORK)
    print(f"Recorded {destination}")


if __name__ == "__main__":
    main()
