"""What only the Java client can ask for."""

import os
import re
import socket
import socketserver
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlparse

import pytest

from support.checks import by_id, fails_with, ops
from support.cluster import COORDINATOR, tabletd
from support.columns import parse_columns
from support.reference import server_under_test
from support.waiting import wait_for
from support.wire import Api

pytestmark = pytest.mark.java

QUICK_SNAPSHOTS = ("snapshot.interval=300ms", "log.segment-size=4KiB")
QUICK_SNAPSHOTS_IN_FLUSS = {"kv.snapshot.interval": "1s", "kv.snapshot.lease.expiration-check-interval": "1s"}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with server_under_test(tmp_path_factory.mktemp("java"), QUICK_SNAPSHOTS, QUICK_SNAPSHOTS_IN_FLUSS) as started:
        yield started


@pytest.fixture
def server(shared_server, witnesses):
    witnesses.append(shared_server)
    return shared_server


@pytest.fixture
def java(connect, server):
    return connect("java", server.bootstrap, reuse=True)


def add_column(java, table, column, **fields):
    java.call("add_column", table=table, column=parse_columns(column)[0] | fields)


@pytest.mark.parametrize("bucket_key", ["", "word"], ids=["paimon-keys", "compacted-keys"])
def test_a_lookup_inserts_what_is_missing(java, table, bucket_key):
    columns = "id BIGINT, word STRING, day DATE, price DECIMAL(20,2), note STRING"
    java.create_table(table, columns, key="word,day,price", bucket_key=bucket_key, buckets=4, auto_increment="id")
    keys = [{"word": word, "day": "1969-12-31", "price": "-1.50"} for word in ("", "é", "longer than one slot", "é")]
    assert java.lookup(table, keys) == [None] * 4

    rows = java.call("lookup", table=table, keys=keys, insert=True)
    assert rows == [key | {"id": row["id"], "note": None} for key, row in zip(keys, rows, strict=True)]
    assert rows[1] == rows[3]
    assert len({row["id"] for row in rows} - {None}) == 3

    assert java.call("lookup", table=table, keys=keys, insert=True) == java.lookup(table, keys) == rows
    changes = java.changes(table, 3)
    assert [change["op"] for change in changes] == ["+I"] * 3
    assert by_id(change["row"] for change in changes) == by_id(rows[:3])


def test_a_lookup_inserts_into_a_partition(java, table):
    java.create_table(table, "region STRING, id INT, n INT", key="region,id", partition_by="region")
    java.upsert(table, [{"region": "eu", "id": 1, "n": 1}])
    keys = [{"region": "eu", "id": 1}, {"region": "eu", "id": 2}]
    assert java.call("lookup", table=table, keys=keys, insert=True) == [keys[0] | {"n": 1}, keys[1] | {"n": None}]


def test_a_scan_reads_every_row_in_pages(java, server, table):
    java.connect(server.bootstrap, settings={"client.scanner.kv.fetch.max-bytes": "2kb"})
    java.create_table(table, "id INT, text STRING", key="id", buckets=3)
    assert java.call("scan", table=table) == []

    rows = [{"id": n, "text": "x" * (5000 if n == 7 else n % 90)} for n in range(1000)]
    java.upsert(table, rows)
    java.delete(table, rows[900:])
    assert by_id(java.call("scan", table=table)) == rows[:900]
    each_bucket = [java.call("scan", table=table, bucket=bucket, columns=["id"]) for bucket in range(3)]
    assert by_id(row for rows in each_bucket for row in rows) == [{"id": n} for n in range(900)]


def test_a_scan_covers_many_buckets_in_every_partition(java, server, table):
    java.connect(server.bootstrap, settings={"client.scanner.kv.fetch.max-bytes": "100b"})
    java.create_table(table, "id INT, region STRING", key="id,region", partition_by="region", buckets=40)
    rows = [{"id": n, "region": "ab"[n % 2]} for n in range(4000)]
    java.upsert(table, rows)
    assert by_id(java.call("scan", table=table)) == rows
    java.call("drop_table", table=table)


def test_statistics(java, table):
    java.create_table(table, "id INT, region STRING", key="id,region", partition_by="region", buckets=3)
    assert java.call("row_count", table=table) == 0
    rows = [{"id": n, "region": "ab"[n % 2]} for n in range(20)]
    java.upsert(table, rows + rows)
    java.delete(table, rows[:3] + rows[:3])
    assert java.call("row_count", table=table) == 17

    java.create_table(f"{table}_log", "id INT, region STRING", buckets=3)
    java.append(f"{table}_log", rows)
    assert java.call("row_count", table=f"{table}_log") == 20


def test_health_follows_the_servers(connect, cluster, table):
    java = connect("java", cluster.bootstrap)
    java.create_table(table, "id INT", key="id", buckets=4)

    def health_becomes(status, in_sync):
        counts = {"num_replicas": 12, "in_sync_replicas": in_sync, "num_leader_replicas": 4}
        expected = counts | {"status": status, "active_leader_replicas": 4}
        wait_for(f"the health {expected}", lambda: java.call("health") == expected)

    health_becomes("GREEN", 12)
    servers = {node["id"]: node["address"] for node in java.call("servers") if node["role"] == "TABLET_SERVER"}
    assert servers == {number: cluster.nodes[number].fluss for number in (1, 2, 3)}
    cluster.nodes[3].kill()
    health_becomes("YELLOW", 8)
    cluster.nodes[3].start()
    health_becomes("GREEN", 12)


@pytest.mark.parametrize("key", ["id", ""], ids=["key-table", "log-table"])
def test_added_columns_with_projection(java, table, key):
    write = java.upsert if key else java.append
    java.create_table(table, "id INT, inner ROW<a INT, b STRING>", key=key)
    rows = [{"id": 1, "inner": {"a": 1, "b": "x"}, "tags": None, "age": None}]
    write(table, rows)
    for column, value in (("tags ARRAY<STRING>", {"tags": ["t"]}), ("age INT", {"age": 30})):
        add_column(java, table, column, comment="added")
        java.call("reopen", table=table)
        rows.append(rows[-1] | {"id": len(rows) + 1} | value)
        write(table, rows[-1:])

    schemas = [java.call("schema", table=table, schema_id=number) for number in (1, 2, 3)]
    assert java.call("schema", table=table) == schemas[2]
    assert [[column["id"] for column in each["columns"]] for each in schemas] == [[0, 1], [0, 1, 4], [0, 1, 4, 5]]
    assert schemas[2]["columns"][3]["comment"] == "added"
    with fails_with(9):
        java.call("schema", table=table, schema_id=4)

    for columns in (None, ["age", "id"], ["id", "inner"], ["tags", "inner"]):
        expected = [{name: row[name] for name in columns or row} for row in rows]
        assert [change["row"] for change in java.changes(table, 3, columns=columns)] == expected
        assert java.call("limit_scan", table=table, bucket=0, limit=9, columns=columns) == expected
    if key:
        assert java.lookup(table, rows) == rows


def test_a_projection_of_only_an_added_column(java, table):
    java.create_table(table, "id INT")
    java.append(table, [{"id": 1}, {"id": 2}])
    add_column(java, table, "age INT")
    java.call("reopen", table=table)
    java.append(table, [{"id": 3, "age": 30}])
    assert [change["row"]["age"] for change in java.changes(table, 3, columns=["age"])] == [None, None, 30]


def test_aggregates_that_the_schema_declares(java, table):
    total, words = parse_columns("total INT, words STRING")
    columns = [*parse_columns("id INT"), words | {"agg": "listagg", "agg_parameters": {"delimiter": "; "}}]
    java.call("create_table", table=table, columns=columns, key=["id"], options={"table.merge-engine": "aggregation"})
    java.upsert(table, [{"id": 1, "words": "a"}])
    java.call("add_column", table=table, column=total | {"agg": "sum"})
    java.call("reopen", table=table)
    assert [column["agg"] for column in java.call("schema", table=table)["columns"]] == [None, "listagg", "sum"]

    java.upsert(table, [{"id": 1, "words": "b", "total": 2}, {"id": 1, "total": 3}])
    assert java.lookup(table, [{"id": 1}]) == [{"id": 1, "words": "a; b", "total": 5}]
    replacement = {"id": 1, "words": None, "total": 1}
    java.call("write", table=table, writes=[{"upsert": replacement}], overwrite=True)
    assert java.lookup(table, [{"id": 1}]) == [replacement]


def test_options_are_set_and_reset(java, table):
    java.create_table(table, "id INT", key="id", options={"table.log.ttl": "3 d"}, custom={"owner": "ada", "x": "1"})
    before = java.call("table_info", table=table)

    java.call("alter_options", table=table, options={"table.log.ttl": "90 min", "owner": "grace"}, reset=["x"])
    assert java.call("table_info", table=table) == before | {"options": before["options"] | {"table.log.ttl": "90 min"}}
    assert java.call("custom_properties", table=table) == {"owner": "grace"}
    java.call("alter_options", table=table, reset=["table.log.ttl"])
    assert "table.log.ttl" not in java.call("table_info", table=table)["options"]

    with fails_with(56):
        java.call("alter_options", table=table, options={"owner": "nobody", "table.merge-engine": "first_row"})
    assert java.call("custom_properties", table=table) == {"owner": "grace"}


@pytest.mark.parametrize("change", [{"drop": ["n"]}, {"rename": {"n": "m"}}, {"buckets": 2}])
def test_other_alterations_are_refused(java, table, change):
    java.create_table(table, "id INT, n INT", key="id")
    before = java.call("table_info", table=table)
    with fails_with(56):
        java.call("alter_table", table=table, **change)
    assert java.call("table_info", table=table) == before


def test_a_database_is_altered(java):
    java.call("create_database", name="altered", comment="old", custom={"keep": "1", "lose": "2"})
    java.create_table("altered.one", "id INT")
    java.call("alter_database", name="altered", comment="new", custom={"gain": "3"}, reset=["lose"])
    assert java.call("database_info", name="altered") == {"comment": "new"}
    assert java.call("database_properties", name="altered") == {"keep": "1", "gain": "3"}
    assert java.call("database_summaries")["altered"] == 1

    java.call("alter_database", name="missing", comment="new", if_exists=True)
    with fails_with(4):
        java.call("alter_database", name="missing", comment="new")


def test_acls_need_logins(java):
    with fails_with(47):
        java.call("list_acls")
    assert java.call("cluster_configs") == 4


def test_logins_reach_every_server(connect, start_cluster, tmp_path, table):
    users, login = tmp_path / "users", ("ada", "pässword 1")
    added = tabletd("user", "add", login[0], "--users", users, "--role", "admin", stdin=login[1] + "\n")
    assert added.returncode == 0, added.stderr
    cluster = start_cluster(
        servers=3, settings=["node-secret=sixteen characters"], flags=["--users", str(users)], login=login
    )

    jaas = 'org.apache.fluss.security.auth.sasl.plain.PlainLoginModule required username="{}" password="{}";'
    settings = {"client.security.protocol": "SASL", "client.security.sasl.jaas.config": jaas.format(*login)}
    java = connect("java", cluster.nodes[2].fluss, settings=settings)
    java.create_table(table, "id INT", key="id", buckets=6)
    rows = [{"id": n} for n in range(50)]
    java.upsert(table, rows)
    assert java.lookup(table, rows) == by_id(change["row"] for change in java.changes(table, 50)) == rows
    with fails_with(46):
        java.connect(cluster.bootstrap, user=login[0], password="wrong")


def test_producer_offsets_are_registered_once(java, table):
    java.create_table(table, "id INT, region STRING", key="id,region", partition_by="region", buckets=2)
    java.call("create_partition", table=table, spec={"region": "eu"})
    producer = {"table": table, "producer": "job-1"}

    def register(offset):
        offsets = [{"partition": "eu", "bucket": bucket, "offset": offset + bucket} for bucket in (0, 1)]
        return java.call("register_producer", offsets=offsets, **producer)

    assert java.call("producer_offsets", **producer) is None
    assert [register(5), register(7)] == ["CREATED", "ALREADY_EXISTS"]
    found = java.call("producer_offsets", **producer)
    assert found["offsets"] == [{"bucket": 0, "offset": 5}, {"bucket": 1, "offset": 6}]
    assert found["expires"] > time.time() * 1000

    for _ in range(2):
        java.call("delete_producer", **producer)
    assert java.call("producer_offsets", **producer) is None
    assert register(7) == "CREATED"


class History:
    """A table of one bucket that is changed and snapshotted at will, and the rows that it should hold."""

    def __init__(self, java, table):
        self.java, self.table, self.rows, self.rounds = java, table, {}, 0
        self.bucket = {"table": table, "bucket": 0}
        java.create_table(table, "id INT, text STRING", key="id", options={"table.log.ttl": "1 s"})

    def change(self):
        first, self.rounds = 50 * self.rounds, self.rounds + 1
        written = {n: {"id": n, "text": os.urandom(40).hex()} for n in range(first, first + 100)}
        self.java.upsert(self.table, written.values())
        self.rows |= written
        self.java.delete(self.table, [self.rows.pop(first + 1)])

    def offset(self, at):
        return self.java.call("offsets", table=self.table, buckets=[0], at=at)[0]

    def snapshot(self):
        """Changes the table, and gives the first snapshot that has it all."""
        self.change()
        end = self.offset("latest")

        def current():
            return [each for each in self.java.call("latest_snapshots", table=self.table) if each["offset"] == end]

        return wait_for(f"a snapshot at offset {end}", current)[0]

    def lease(self, name, snapshot, **fields):
        return self.java.call("acquire_lease", table=self.table, lease=name, snapshots=[snapshot], **fields)

    def files(self, snapshot):
        metadata = self.java.call("snapshot_metadata", snapshot=snapshot["snapshot"], **self.bucket)
        assert metadata["offset"] == snapshot["offset"]
        return [Path(urlparse(path).path) for path in metadata["files"].values()]

    def read(self, snapshot):
        return by_id(self.java.call("scan", snapshot=snapshot["snapshot"], **self.bucket))

    def wait_gone(self, files):
        wait_for("the snapshot's files to go", lambda: self.snapshot() and not all(map(Path.exists, files)))


def test_a_leased_snapshot_outlives_newer_ones_and_the_coordinator(connect, start_cluster, table):
    cluster = start_cluster(servers=1, settings=(*QUICK_SNAPSHOTS, "default.replication.factor=1"))
    java = connect("java", cluster.nodes[1].fluss)
    history = History(java, table)
    history.snapshot()
    leased = history.snapshot()
    assert history.lease("reader", leased) == []
    rows_then, files = by_id(history.rows.values()), history.files(leased)
    producer = {"table": table, "producer": "job-1"}
    java.call("register_producer", offsets=[leased], **producer)

    assert len({history.snapshot()["snapshot"] for _ in range(5)} - {leased["snapshot"]}) == 5
    cluster.nodes[COORDINATOR].kill()
    cluster.nodes[COORDINATOR].start()
    cluster.wait_green()
    history.snapshot()
    wait_for("the log before the lease to be trimmed", lambda: history.offset("earliest") > 0)
    history.change()

    assert history.read(leased) == rows_then
    rows = {row["id"]: row for row in rows_then}
    count = history.offset("latest") - leased["offset"]
    for change in java.changes(table, count, start=[leased]):
        if change["op"] in ("-U", "-D"):
            assert rows.pop(change["row"]["id"]) == change["row"]
        else:
            assert change["row"]["id"] not in rows
            rows[change["row"]["id"]] = change["row"]
    assert rows == history.rows
    assert java.call("producer_offsets", **producer)["offsets"] == [{"bucket": 0, "offset": leased["offset"]}]

    java.call("drop_lease", lease="reader")
    history.wait_gone(files)
    wait_for("the log to be trimmed", lambda: history.snapshot() and history.offset("earliest") > leased["offset"])


@pytest.mark.parametrize("ending", ["release", "expiry"])
def test_a_snapshot_goes_when_its_lease_ends(java, table, ending):
    history, lease = History(java, table), f"until-{ending}"
    leased = history.snapshot()
    assert history.lease(lease, leased) == []
    for _ in range(3):
        history.snapshot()
    java.call("renew_lease", lease=lease)
    files = history.files(leased)
    assert len(history.read(leased)) == 99

    if ending == "release":
        java.call("release_lease", table=table, lease=lease, snapshots=[leased])
    else:
        java.call("renew_lease", lease=lease, duration_ms=1)
    history.wait_gone(files)
    with fails_with(41):
        history.files(leased)
    assert history.lease("too-late", leased) == [{"bucket": 0, "snapshot": leased["snapshot"]}]
    java.call("drop_lease", lease="too-late")


def test_snapshots_of_partitions_and_older_schemas(java, table):
    java.create_table(table, "id INT, region STRING", key="id,region", partition_by="region", buckets=2)
    java.call("create_partition", table=table, spec={"region": "empty"})
    old = [{"id": n, "region": "eu", "age": None} for n in range(20)]
    java.upsert(table, old)
    add_column(java, table, "age INT")
    java.call("reopen", table=table)
    new = [{"id": n, "region": "eu", "age": n} for n in range(10, 30)]
    java.upsert(table, new)

    place = {"table": table, "partition": "eu"}
    ends = java.call("offsets", buckets=[0, 1], at="latest", **place)
    wait_for("snapshots", lambda: [each["offset"] for each in java.call("latest_snapshots", **place)] == ends)
    rows = [row for each in java.call("latest_snapshots", **place) for row in java.call("scan", **each, **place)]
    assert by_id(rows) == old[:10] + new
    assert [each["bucket"] for each in java.call("latest_snapshots", table=table, partition="empty")] == [0, 1]


def test_the_lake_snapshot_tells_how_far_each_bucket_is_tiered(java, server, table):
    java.create_table(table, "id INT", key="id", buckets=2, options={"table.datalake.enabled": "true"})
    with fails_with(53):
        java.call("lake_snapshot", table=table)

    numbers = []
    for first in (0, 20):
        java.upsert(table, [{"id": n} for n in range(first, first + 20)])
        server.cli("lake", "sync", table)
        latest = java.call("lake_snapshot", table=table)
        ends = java.call("offsets", table=table, buckets=[0, 1], at="latest")
        assert latest["offsets"] == [{"bucket": bucket, "offset": end} for bucket, end in enumerate(ends)]
        assert java.call("lake_snapshot", table=table, readable=True) == latest
        assert java.call("lake_snapshot", table=table, snapshot=latest["snapshot"]) == latest
        numbers.append(latest["snapshot"])
    assert numbers[0] < numbers[1]


def create_daily_table(java, table):
    enabled = ("auto-partition", "datalake", "datalake.historical-partition")
    options = {f"table.{feature}.enabled": "true" for feature in enabled}
    java.create_table(table, "day STRING, id INT, a INT, b INT", "day,id", "day", buckets=2, options=options)


class HidesExpiredDays(socketserver.BaseRequestHandler):
    """Relays a connection, but answers Metadata about a day before 2020 as Fluss would: there is no such partition.

    We show such a day as an ordinary partition. Only if it is missing does the client name it in requests to the
    historical partition.
    """

    def handle(self):
        sending = threading.Lock()

        def reply(frame):
            with sending:
                self.request.sendall(with_length(frame))

        def relay_replies():
            with suppress(OSError):
                for frame in frames(upstream):
                    reply(frame)

        host, port = self.server.upstream.split(":")
        with socket.create_connection((host, int(port))) as upstream, suppress(OSError):
            threading.Thread(target=relay_replies, daemon=True).start()
            for frame in frames(self.request):
                is_metadata = int.from_bytes(frame[:2]) == Api.METADATA
                self.server.saw_historical |= is_metadata and b"__historical__" in frame
                if is_metadata and re.search(rb"201\d{5}", frame):
                    reply(b"\x01" + frame[4:8] + bytes([1 << 3, 36]))
                else:
                    upstream.sendall(with_length(frame))


def with_length(frame):
    return len(frame).to_bytes(4) + frame


def frames(connection):
    with connection.makefile("rb") as stream:
        while prefix := stream.read(4):
            yield stream.read(int.from_bytes(prefix))


@pytest.fixture(params=["as-partitions", "by-original-name"])
def daily(request, connect, start_cluster):
    """A server and a client that reaches its expired days in one way or the other."""
    if request.param == "as-partitions":
        yield request.getfixturevalue("server"), request.getfixturevalue("java")
        return
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), HidesExpiredDays) as relay:
        address = "{}:{}".format(*relay.server_address)
        server = start_cluster(flags=["--fluss-advertise", address])
        relay.upstream, relay.saw_historical, relay.daemon_threads = server.bootstrap, False, True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield server, connect("java", address)
        relay.shutdown()
        assert relay.saw_historical


def test_expired_days_are_read_and_corrected(daily, table):
    server, java = daily
    create_daily_table(java, table)
    rows = [{"day": day, "id": n, "a": n, "b": n} for day in ("20130101", "20130102") for n in range(4)]
    server.put(table, rows)
    server.cli("lake", "sync", table)
    assert java.lookup(table, [*rows, {"day": "20130103", "id": 0}]) == [*rows, None]

    updated, partly, deleted, new = rows[0] | {"a": 9}, rows[5] | {"b": 9}, rows[2], rows[0] | {"day": "20121231"}
    java.upsert(table, [updated, new])
    java.upsert(table, [partly | {"a": None}], columns=["day", "id", "b"])
    java.delete(table, [deleted])
    expected = [updated, rows[1], None, rows[3], rows[4], partly, *rows[6:], new]
    assert java.lookup(table, [*rows, new]) == expected

    logged = server.cli("changes", table)
    assert all(change["historical"] for change in logged)
    corrections = [("-U", rows[0]), ("+U", updated), ("+I", new), ("-U", rows[5]), ("+U", partly), ("-D", deleted)]
    assert sorted(ops(logged), key=str) == sorted([*(("+I", row) for row in rows), *corrections], key=str)
    server.cli("lake", "sync", table)
    assert java.lookup(table, [*rows, new]) == expected
    assert not {"__historical__", "20130101"} & set(java.call("list_partitions", table=table))


def test_a_writer_follows_its_day_into_the_lake(java, server, table):
    create_daily_table(java, table)
    day = (datetime.now(UTC) - timedelta(days=2)).strftime("%Y%m%d")
    rows = [{"day": day, "id": n, "a": 0, "b": 0} for n in range(6)]
    java.upsert(table, rows)
    assert java.lookup(table, rows) == rows

    server.cli("partition", "retire", table, day)
    assert java.lookup(table, rows) == rows
    rows[1:] = [row | {"a": 1} for row in rows[1:]]
    java.upsert(table, rows[1:])
    assert java.lookup(table, rows) == by_id(server.cli("scan", table)) == rows
