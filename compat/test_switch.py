"""What a user of Fluss 1.0 meets in Flink SQL: the lakehouse, rights, the procedures and the move itself."""

import datetime as dt
import re
from collections import Counter

import pytest

from support import java, minio
from support.checks import fails_with
from support.cluster import ROOT, tabletd
from support.flink import Flink, inserted, values
from support.reference import Reference
from support.waiting import wait_for

pytestmark = pytest.mark.java

LAKE = "'table.datalake.enabled' = 'true', 'table.datalake.freshness' = '1 h', 'bucket.num' = '2'"
KEYED = "(id INT, n INT, PRIMARY KEY (id) NOT ENFORCED)"


@pytest.fixture(scope="module")
def jvm():
    started = Flink("Flink", java.flink_command())
    yield started
    started.close()


@pytest.fixture
def flink(jvm, witnesses):
    witnesses.append(jvm)
    yield jvm
    jvm.before = ()
    jvm.call("cancel_all")


@pytest.fixture(params=["folder", "minio"])
def lakehouse(request, flink, start_cluster, tmp_path):
    if request.param == "folder":
        cluster = start_cluster(servers=3)
        flink.connect(cluster.bootstrap)
        yield cluster
        return
    with minio.running(tmp_path) as url:
        keys = {"s3.access-key": minio.ACCESS_KEY, "s3.secret-key": minio.SECRET_KEY}
        settings = [f"s3.endpoint={url}", *(f"{key}={value}" for key, value in keys.items())]
        cluster = start_cluster(servers=3, remote=f"s3://{minio.BUCKET}/shop", settings=settings)
        flink.connect(cluster.bootstrap, settings={f"paimon.{key}": value for key, value in keys.items()})
        yield cluster
        flink.call("cancel_all")


def test_a_lake_table_needs_no_hint(flink, lakehouse):
    flink.run(f"CREATE TABLE t {KEYED} WITH ({LAKE})")
    flink.run(f"INSERT INTO t {values((n, 0) for n in range(4))}")
    lakehouse.cli("lake", "sync", "t")
    flink.run("UPDATE t SET n = 7 WHERE id = 1")
    flink.run("DELETE FROM t WHERE id = 2")
    lakehouse.put("t", [{"id": 8, "n": 8}, {"id": 9, "n": 9}])

    rows = [(0, 0), (1, 7), (3, 0), (8, 8), (9, 9)]
    assert sorted(flink.run("SELECT * FROM t")) == rows
    assert flink.run("SELECT COUNT(*) FROM t") == [(5,)]
    assert sorted(flink.run("SELECT * FROM `t$lake`")) == [(n, 0) for n in range(4)]
    assert flink.run("SELECT MAX(total_record_count) FROM `t$lake$snapshots`") == [(4,)]
    lakehouse.cli("lake", "sync", "t")
    job = flink.start("SELECT * FROM t")
    assert Counter(flink.follow(job, 5)) == inserted(rows)
    lakehouse.put("t", [{"id": 10, "n": 1}])
    assert flink.follow(job, 1) == [("+I", 10, 1)]

    flink.run(f"CREATE TABLE events (id INT, at_time TIMESTAMP(6), dt STRING) PARTITIONED BY (dt) WITH ({LAKE})")
    insert = (
        "INSERT INTO events VALUES (1, TIMESTAMP '2026-01-02 03:04:05.123456', 'a'), (2, CAST(NULL AS TIMESTAMP), 'b')"
    )
    flink.run(insert)
    lakehouse.cli("lake", "sync", "events")
    flink.run(insert)
    events = [(1, "2026-01-02T03:04:05.123456", "a"), (2, None, "b")]
    assert sorted(flink.run("SELECT * FROM `events$lake`")) == events
    assert Counter(flink.run("SELECT * FROM events")) == Counter(2 * events)
    assert Counter(flink.follow(flink.start("SELECT * FROM events"), 4)) == inserted(2 * events)

    flink.run("CREATE TABLE copy LIKE t")
    assert minio.SECRET_KEY not in str(lakehouse.cli("table", "describe", "copy"))


def test_a_table_that_is_made_again_or_renamed_reads_its_own_lake(flink, start_cluster):
    cluster = start_cluster()
    flink.connect(cluster.bootstrap)
    for number in (1, 2):
        flink.run("DROP TABLE IF EXISTS t")
        flink.run(f"CREATE TABLE t {KEYED} WITH ({LAKE})")
        cluster.put("t", [{"id": number, "n": 0}])
        cluster.cli("lake", "sync", "t")
    cluster.cli("table", "rename", "t", "u")
    assert flink.run("SELECT id FROM u") == flink.run("SELECT id FROM `u$lake`") == [(2,)]


def test_a_union_read_has_expired_days_and_their_late_writes(flink, start_cluster):
    cluster, today = start_cluster(), f"{dt.datetime.now(dt.UTC):%Y%m%d}"
    flink.connect(cluster.bootstrap)
    flink.run(
        f"CREATE TABLE t (dt STRING, id INT, PRIMARY KEY (dt, id) NOT ENFORCED) PARTITIONED BY (dt) WITH ({LAKE},"
        " 'table.auto-partition.enabled' = 'true', 'table.datalake.historical-partition.enabled' = 'true')"
    )
    cluster.cli("lake", "sync", "t")
    flink.run(f"INSERT INTO t {values([('20130101', 1), ('20130101', 2), ('20130102', 3), (today, 4), (today, 5)])}")
    wait_for("the late rows", lambda: flink.run("SELECT COUNT(*) FROM t") == [(5,)])
    assert flink.run("SELECT id FROM t WHERE dt = '20130101' AND id = 1") == [(1,)]
    assert sorted(flink.run("SELECT id FROM t WHERE dt IN ('20130101', '20130102') AND id IN (1, 3)")) == [(1,), (3,)]


@pytest.mark.parametrize(
    "condition", ["n >= 8", "n IN (1, 9) OR word IS NULL", "word LIKE 'w9%'", "price < -0.5", "dt = DATE '2026-01-09'"]
)
def test_a_pushed_filter_loses_no_row(flink, dev, table, condition):
    flink.connect(dev.bootstrap)
    columns = "nested ROW<a INT>, n INT, word STRING, price DECIMAL(30, 2), dt DATE"
    flink.run(f"CREATE TABLE {table} ({columns}) WITH ('table.statistics.columns' = '*')")
    for n in range(1, 10):
        dev.put(table, [{"n": n, "word": None if n == 4 else f"w{n}", "price": f"{5 - n}", "dt": f"2026-01-0{n}"}])
    expected = {"n >": [8, 9], "n I": [1, 4, 9], "wor": [9], "pri": [6, 7, 8, 9], "dt ": [9]}[condition[:3]]
    job = flink.start(f"SELECT n FROM {table} WHERE {condition}")
    assert flink.follow(job, len(expected)) == [("+I", n) for n in expected]


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("(id INT, n INT)", "'table.log.format' = 'INDEXED', 'table.statistics.columns' = '*'"),
        ("(id INT, n INT)", "'table.log.format' = 'COMPACTED'"),
        (KEYED, "'table.log.format' = 'COMPACTED'"),
        (KEYED, "'table.kv.format' = 'INDEXED', 'table.log.format' = 'INDEXED'"),
    ],
)
def test_a_table_may_be_declared_in_another_format(flink, dev, table, shape, options):
    flink.connect(dev.bootstrap)
    flink.run(f"CREATE TABLE {table} {shape} WITH ({options})")
    flink.run(f"INSERT INTO {table} VALUES (1, 300)")
    assert flink.run(f"SELECT * FROM {table} LIMIT 1") == [(1, 300)]
    assert flink.follow(flink.start(f"SELECT n FROM {table} WHERE n > 5"), 1) == [("+I", 300)]
    flink.run(f"CREATE TABLE {table}_copy LIKE {table}")


def test_bitmaps_are_those_of_java(flink, dev, table):
    flink.connect(dev.bootstrap)
    flink.run(
        f"CREATE TABLE {table} (id INT, narrow BYTES, wide BYTES, PRIMARY KEY (id) NOT ENFORCED)"
        " WITH ('table.merge-engine' = 'aggregation', 'fields.narrow.agg' = 'rbm32', 'fields.wide.agg' = 'rbm64')"
    )
    # Every kind of container, and nodes with 3, 10, 30 and 200 children.
    first = f"5 1 50000,65536 3 20000,{1 << 24} {5 << 16} 30,{1 << 40} {1 << 16} 200"
    second = f"60000 7 9,{2 << 24} {20 << 16} 10,{1 << 50} {1 << 32} 3,-5 1 2"
    rows = ", ".join(f"(1, bitmap(32, '{series}'), bitmap(64, '{series}'))" for series in (first, second))
    flink.run(f"INSERT INTO {table} VALUES {rows}")
    checks = f"has_exactly(32, narrow, '{first},{second}'), has_exactly(64, wide, '{first},{second}')"
    assert flink.run(f"SELECT {checks}, has_exactly(64, wide, '{first}') FROM {table}") == [(True, True, False)]


def test_tenants_are_kept_apart(flink, start_cluster, tmp_path):
    users = tmp_path / "users"
    assert tabletd("user", "add", "admin", "--users", users, "--role", "admin", stdin="admin-pass\n").returncode == 0
    flags, login = ["--users", str(users)], ("admin", "admin-pass")
    cluster = start_cluster(servers=3, settings=["node-secret=sixteen characters"], flags=flags, login=login)

    def run_as(user, sql):
        security = {
            "protocol": "SASL",
            "sasl.mechanism": "PLAIN",
            "sasl.username": user,
            "sasl.password": f"{user}-pass",
        }
        flink.connect(cluster.bootstrap, settings={f"client.security.{key}": value for key, value in security.items()})
        return flink.run(sql)

    def acl(procedure, user, operation, resource):
        given = (
            f"resource => '{resource}', permission => 'ALLOW', principal => 'User:{user}', operation => '{operation}'"
        )
        return run_as("admin", f"CALL sys.{procedure}({given})")

    credentials = "'security.sasl.plain.credentials'"
    run_as("admin", f"CALL sys.append_cluster_configs({credentials}, 'sales:sales-pass,audit:audit-pass')")
    assert "audit:******" in str(run_as("admin", f"CALL sys.get_cluster_configs({credentials})"))
    run_as("admin", "CREATE DATABASE shop")
    acl("add_acl", "sales", "ALL", "cluster.shop")
    assert run_as("sales", "SHOW DATABASES") == [("shop",)]
    assert run_as("audit", "SHOW DATABASES") == []
    run_as("sales", f"CREATE TABLE shop.orders {KEYED}")
    run_as("sales", "INSERT INTO shop.orders VALUES (1, 2)")
    with fails_with(48):
        run_as("audit", f"CREATE TABLE shop.orders {KEYED}")

    acl("add_acl", "audit", "READ", "cluster")
    assert run_as("audit", "SELECT * FROM shop.orders LIMIT 10") == [(1, 2)]
    with fails_with(48):
        run_as("audit", "INSERT INTO shop.orders VALUES (1, 3)")
    line = 'resource="cluster";permission="ALLOW";principal="User:audit";operation="READ";host="*"'
    assert run_as("admin", "CALL sys.list_acl(resource => 'cluster')") == [(line,)]
    assert len(run_as("sales", "CALL sys.list_acl(resource => 'ANY')")) == 1
    acl("drop_acl", "audit", "READ", "cluster")
    run_as("admin", f"CALL sys.subtract_cluster_configs({credentials}, 'sales:sales-pass')")
    assert cluster.cli("acl", "list") == []
    assert cluster.cli("user", "list") == [{"name": "audit", "role": "member"}]


def test_the_guide_moves_each_kind_of_table_in_from_fluss(flink, cluster, witnesses, tmp_path):
    catalogues, show, mirror, compare = re.findall(
        r"```sql\n(.*?);\n```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL
    )
    shapes = {
        "orders": KEYED,
        "clicks": "(id INT, n INT)",
        "firsts": f"{KEYED} WITH ('table.merge-engine' = 'first_row')",
        "parts": "(id INT, n INT, PRIMARY KEY (id, n) NOT ENFORCED) PARTITIONED BY (n)",
        "sums": f"{KEYED} WITH ('table.merge-engine' = 'aggregation', 'fields.n.agg' = 'sum')",
    }
    with Reference(tmp_path) as fluss:
        witnesses.append(fluss)
        flink.connect(cluster.bootstrap)
        flink.before = (
            catalogues.replace("FLUSS:9123", fluss.bootstrap).replace("TABLETD:9123", cluster.bootstrap).split(";")
        )
        for name, shape in shapes.items():
            flink.run(f"CREATE TABLE source.fluss.{name} {shape}")
            flink.run(f"INSERT INTO source.fluss.{name} VALUES (1, 10), (2, 10)")
            [(definition,)] = flink.run(show.replace("orders", name))
            definition = re.sub(r"'(bootstrap.servers|table.replication.factor)' = '[^']*',?", "", definition)
            flink.run(re.sub(r",\s*\)\s*$", ")", definition.replace("`source`", "`target`")))
            if name != "sums":
                flink.start(mirror.replace("orders", name))
            flink.run(f"INSERT INTO source.fluss.{name} VALUES (1, 5), (3, 5)")
        flink.run("DELETE FROM source.fluss.orders WHERE id = 2")

        assert len(flink.run(compare.replace("orders", "sums"))) == 3
        flink.run(mirror.replace("orders", "sums"))
        for name in shapes:
            wait_for(f"{name} to be equal", lambda name=name: not flink.run(compare.replace("orders", name)))
        flink.call("cancel_all")
    totals = {name: sum(row["n"] for row in cluster.cli("scan", name)) for name in shapes}
    assert totals == {"orders": 10, "clicks": 30, "firsts": 25, "parts": 30, "sums": 30}


def test_the_procedures_for_operators(flink, start_cluster):
    cluster = start_cluster(servers=3, settings=["rack=east", "server.auto-rebalance=false"])
    flink.connect(cluster.bootstrap)
    flink.run("CALL sys.set_cluster_configs('default.bucket.number', '6', 'default.replication.factor', '2')")
    assert flink.run("CALL sys.get_cluster_configs('default.bucket.number')")[0][:2] == ("default.bucket.number", "6")
    with fails_with(64, None, saying='"kv.snapshot.interval" cannot be changed'):
        flink.run("CALL sys.set_cluster_configs('kv.snapshot.interval', '1 min')")
    flink.run(f"CREATE TABLE t {KEYED}")
    flink.run("CALL sys.reset_cluster_configs('default.bucket.number')")
    assert len(cluster.leaders("t")) == 6

    def holders():
        return Counter(server for bucket in cluster.cli("buckets", "t") for server in bucket["replicas"])

    flink.run("CALL sys.add_server_tag('1', 'TEMPORARY_OFFLINE')")
    wait_for("its leaders to leave", lambda: 1 not in cluster.leaders("t"))
    with fails_with(59, None, saying="the other tag"):
        flink.run("CALL sys.add_server_tag('1', 'PERMANENT_OFFLINE')")
    flink.run("CALL sys.remove_server_tag_by_rack('east', 'TEMPORARY_OFFLINE')")
    flink.run("CALL sys.add_server_tag('1', 'PERMANENT_OFFLINE')")
    wait_for("its replicas to leave", lambda: 1 not in holders())
    flink.run("CALL sys.remove_server_tag('1', 'PERMANENT_OFFLINE')")

    [(rebalance,)] = flink.run("CALL sys.rebalance('REPLICA_DISTRIBUTION,LEADER_DISTRIBUTION')")
    progress = f"CALL sys.list_rebalance('{rebalance}')"
    wait_for("the rebalance", lambda: flink.run(progress)[0][1:3] == ("COMPLETED", "100%"))
    assert holders() == {1: 4, 2: 4, 3: 4}
    flink.run(f"CALL sys.cancel_rebalance('{rebalance}')")
    with fails_with(62, None, saying="not the last rebalance"):
        flink.run("CALL sys.cancel_rebalance('other')")


def test_expired_rows_leave_snapshots_streams_and_batch_reads_alike(flink, start_cluster, table):
    cluster = start_cluster(servers=3, settings=["snapshot.interval=300ms"])
    flink.connect(cluster.bootstrap)
    flink.run(
        f"CREATE TABLE {table} (id INT, name STRING, PRIMARY KEY (id) NOT ENFORCED)"
        " WITH ('bucket.num' = '1', 'table.kv.ttl' = '25 s')"
    )
    flink.run(f"INSERT INTO {table} VALUES (1, 'Ada'), (2, CAST(NULL AS STRING))")
    wait_for("a snapshot", lambda: list(cluster.remote.rglob("*.sst")))
    job = flink.start(f"SELECT * FROM {table}")
    assert sorted(flink.follow(job, 2)) == [("+I", 1, "Ada"), ("+I", 2, None)]
    assert sorted(flink.follow(job, 2)) == [("-D", 1, "Ada"), ("-D", 2, None)]
    assert flink.run(f"SELECT * FROM {table} LIMIT 5") == []


def test_an_altered_bucket_count_holds_for_new_partitions_and_their_lake(flink, start_cluster):
    cluster = start_cluster(servers=3)
    flink.connect(cluster.bootstrap)
    flink.run(f"CREATE TABLE t (id INT, dt INT, PRIMARY KEY (id, dt) NOT ENFORCED) PARTITIONED BY (dt) WITH ({LAKE})")
    rows = [(n, day) for day in (1, 2) for n in range(12)]
    flink.run(f"INSERT INTO t {values(rows[:6])}")
    cluster.cli("lake", "sync", "t")
    flink.run("ALTER TABLE t SET ('bucket.num' = '5')")
    # A job for each, since the client guesses a new partition's count from those that it has met.
    for part in (rows[6:12], rows[12:]):
        flink.run(f"INSERT INTO t {values(part)}")

    assert flink.run("SELECT COUNT(*) FROM t") == [(24,)]
    assert sorted(flink.run("SELECT * FROM t")) == sorted(rows)
    cluster.cli("lake", "sync", "t")
    assert flink.run("SELECT COUNT(*) FROM `t$lake$buckets`") == [(7,)]
    for n, day in rows[3::4]:
        for source in ("t", "`t$lake`"):
            assert flink.run(f"SELECT id FROM {source} WHERE id = {n} AND dt = {day}") == [(n,)]
    job = flink.start("SELECT * FROM t /*+ OPTIONS('scan.startup.mode' = 'earliest') */")
    assert Counter(flink.follow(job, 24)) == inserted(rows)
