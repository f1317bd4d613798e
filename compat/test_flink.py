"""Flink SQL with the stock Fluss connector."""

import datetime as dt
import os
import time
from collections import Counter

import pytest

from support import java
from support.checks import fails_with
from support.cluster import Node, tabletd
from support.driver import ClientError, Driver
from support.flink import SLOW, Flink, inserted, values
from support.reference import server_under_test
from support.waiting import wait_for

pytestmark = pytest.mark.java

QUICK_TRIMMING = ("snapshot.interval=1s", "log.segment-size=4KiB")
QUICK_TRIMMING_IN_FLUSS = {
    "kv.snapshot.interval": "1s",
    "log.segment.file-size": "16kb",
    "remote.log.task-interval-duration": "1s",
}
RESTART_ONCE = {"restart-strategy.type": "fixed-delay", "restart-strategy.fixed-delay.attempts": "1"}
# The test takes the only checkpoint, so there are always writes to undo.
ONE_CHECKPOINT = {"execution.checkpointing.interval": "1 h", "execution.checkpointing.min-pause": "1 h"}


@pytest.fixture(scope="module", params=java.CONNECTOR_RELEASES)
def connector(request):
    return request.param


@pytest.fixture(scope="module")
def server(tmp_path_factory, connector):
    with server_under_test(tmp_path_factory.mktemp("flink"), QUICK_TRIMMING, QUICK_TRIMMING_IN_FLUSS) as started:
        yield started


@pytest.fixture(scope="module")
def jvms(server, connector):
    started = Flink("Flink", java.flink_command(connector)), Driver("java")
    yield [driver.connect(server.bootstrap) for driver in started]
    for driver in started:
        driver.close()


@pytest.fixture
def flink(server, jvms, witnesses):
    witnesses.extend([server, *jvms])
    yield jvms[0]
    jvms[0].call("cancel_all")


@pytest.fixture
def direct(jvms):
    """The Java client, as a second opinion on what Flink wrote."""
    return jvms[1]


def test_insert_count_and_query(flink, direct, table):
    flink.run(f"CREATE TABLE {table} (id INT, name STRING, PRIMARY KEY (id) NOT ENFORCED) WITH ('bucket.num' = '16')")
    rows = [(n * 37 - 500, f"né{n}") for n in range(100)]
    flink.run(f"INSERT INTO {table} {values(rows)}", **{"parallelism.default": "2"})

    assert direct.lookup(table, [{"id": key} for key, _ in rows]) == [{"id": key, "name": name} for key, name in rows]
    assert flink.run(f"SELECT COUNT(*) FROM {table}") == [(100,)]
    assert flink.run(f"SELECT name FROM {table} WHERE id = 240") == [("né20",)]
    some = flink.run(f"SELECT * FROM {table} LIMIT 7")
    assert len(set(some)) == 7
    assert set(some) <= set(rows)


def test_update_and_delete(flink, direct, table):
    flink.run(f"CREATE TABLE {table} (id INT, a STRING, b STRING, PRIMARY KEY (id) NOT ENFORCED)")
    direct.upsert(table, [{"id": n, "a": "a", "b": "b"} for n in range(3)])
    flink.run(f"UPDATE {table} SET a = 'updated' WHERE id = 0")
    flink.run(f"INSERT INTO {table} (id, b) VALUES (1, 'partial')")
    flink.run(f"DELETE FROM {table} WHERE id = 2")
    assert direct.lookup(table, [{"id": n} for n in range(3)]) == [
        {"id": 0, "a": "updated", "b": "b"},
        {"id": 1, "a": "a", "b": "partial"},
        None,
    ]


def test_every_type(flink, table):
    cases = [
        ("BOOLEAN", "TRUE", True),
        ("TINYINT", "CAST(-8 AS TINYINT)", -8),
        ("SMALLINT", "CAST(-300 AS SMALLINT)", -300),
        ("BIGINT", "-9007199254740993", -9007199254740993),
        ("FLOAT", "CAST(1.5 AS FLOAT)", 1.5),
        ("DOUBLE", "-2.25E0", -2.25),
        ("DECIMAL(10, 2)", "-12.50", "-12.50"),
        ("DECIMAL(30, 4)", "CAST('12345678901234567890123.4567' AS DECIMAL(30, 4))", "12345678901234567890123.4567"),
        ("CHAR(2)", "'ab'", "ab"),
        ("STRING", "'longer than a slot'", "longer than a slot"),
        ("BINARY(2)", "x'0102'", [1, 2]),
        ("BYTES", "x'7f00'", [127, 0]),
        ("DATE", "DATE '1969-12-31'", "1969-12-31"),
        ("TIME", "TIME '10:13:47'", "10:13:47"),
        ("TIMESTAMP(9)", "TIMESTAMP '2026-01-23 10:13:47.123456789'", "2026-01-23T10:13:47.123456789"),
        ("TIMESTAMP_LTZ(3)", "TO_TIMESTAMP_LTZ(1500, 3)", "1970-01-01T00:00:01.500Z"),
        ("ARRAY<INT>", "ARRAY[1, CAST(NULL AS INT)]", [1, None]),
        ("MAP<STRING NOT NULL, INT>", "MAP['k', 1]", {"k": 1}),
        ("ROW<x INT, y STRING>", "ROW(1, 'y')", [1, "y"]),
    ]
    columns = ", ".join(f"c{n} {case[0]}" for n, case in enumerate(cases))
    flink.run(f"CREATE TABLE {table} (id INT, {columns}, PRIMARY KEY (id) NOT ENFORCED)")
    flink.run(f"INSERT INTO {table} VALUES (1, {', '.join(case[1] for case in cases)})")

    row = (1, *(case[2] for case in cases))
    assert flink.run(f"SELECT * FROM {table} LIMIT 1") == [row]
    job = flink.start(f"SELECT * FROM {table} /*+ OPTIONS('scan.startup.mode' = 'earliest') */")
    assert flink.follow(job, 1) == [("+I", *row)]


def lookup_join(flink, probes, table, on, select, hints=""):
    left = f"(SELECT k, PROCTIME() AS now FROM ({values((probe,) for probe in probes)}) AS probes (k)) AS p"
    right = f"{table} {hints and f'/*+ OPTIONS({hints}) */'} FOR SYSTEM_TIME AS OF p.now AS d"
    return Counter(flink.run(f"SELECT p.k, {select} FROM {left} LEFT JOIN {right} ON p.k = d.{on}", batch=False))


@pytest.mark.parametrize("asynchronous", ["true", "false"])
def test_lookup_join(flink, direct, table, asynchronous):
    direct.create_table(table, "city STRING, people INT", key="city", buckets=16)
    cities = {"Zürich": 1, "東京": 2, "São Paulo": 3, "Oslo": 4}
    direct.upsert(table, [{"city": city, "people": people} for city, people in cities.items()])
    found = lookup_join(flink, [*cities, "Atlantis"], table, "city", "d.people", f"'lookup.async' = '{asynchronous}'")
    assert found == Counter([*cities.items(), ("Atlantis", None)])


def test_lookup_join_by_prefix(flink, direct, table):
    direct.create_table(table, "customer INT, item INT", key="customer,item", bucket_key="customer", buckets=4)
    pairs = [(customer, item) for customer in (1, 200, 300) for item in range(3)]
    direct.upsert(table, [{"customer": customer, "item": item} for customer, item in pairs])
    found = lookup_join(flink, [1, 200, 7], table, "customer", "d.item")
    assert found == Counter([*pairs[:6], (7, None)])


def test_lookup_join_fills_a_dictionary(flink, table):
    flink.run(
        f"CREATE TABLE {table} (word STRING, id BIGINT, PRIMARY KEY (word) NOT ENFORCED)"
        " WITH ('auto-increment.fields' = 'id')"
    )
    found = lookup_join(flink, ["a", "b", "a", "é"], table, "word", "d.id", "'lookup.insert-if-not-exists' = 'true'")
    assert sorted((word, count) for (word, _), count in found.items()) == [("a", 2), ("b", 1), ("é", 1)]
    assert {number for _, number in found} == {1, 2, 3}


def test_stream_from_a_snapshot_after_the_log_is_trimmed(flink, direct, table):
    flink.run(
        f"CREATE TABLE {table} (id INT, name STRING, round INT, PRIMARY KEY (id) NOT ENFORCED)"
        " WITH ('bucket.num' = '3', 'table.log.ttl' = '1 s')"
    )
    buckets = [0, 1, 2]
    rows = {n: (n, f"early {n}", 0) for n in range(200)}

    def write(batch):
        rows.update({row[0]: row for row in batch})
        direct.upsert(table, [dict(zip(("id", "name", "round"), row, strict=True)) for row in batch])

    write(list(rows.values()))
    direct.delete(table, [{"id": rows.pop(n)[0]} for n in range(0, 200, 10)])
    early_ends = direct.call("offsets", table=table, buckets=buckets, at="latest")

    def early_log_is_gone():
        # Other keys roll the segments, so the early rows are left in snapshots alone.
        write([(n, os.urandom(100).hex(), rows.get(n, (0, 0, 0))[2] + 1) for n in range(1000, 1020)])
        starts = direct.call("offsets", table=table, buckets=buckets, at="earliest")
        return all(start >= end > 0 for start, end in zip(starts, early_ends, strict=True))

    def snapshots_are_current():
        taken = [each["offset"] for each in direct.call("latest_snapshots", table=table)]
        return taken == direct.call("offsets", table=table, buckets=buckets, at="latest")

    wait_for("the early log to be trimmed", early_log_is_gone, SLOW)
    wait_for("snapshots of everything", snapshots_are_current)

    job = flink.start(f"SELECT * FROM {table}", **{"parallelism.default": "2"})
    assert Counter(flink.follow(job, len(rows))) == inserted(rows.values())

    write([(1, "late", 1), (5000, "new", 1)])
    direct.delete(table, [{"id": 2}])
    assert Counter(flink.follow(job, 4)) == Counter(
        [("-U", 1, "early 1", 0), ("+U", 1, "late", 1), ("+I", 5000, "new", 1), ("-D", 2, "early 2", 0)]
    )


@pytest.mark.parametrize("checkpointed", [False, True], ids=["before-a-checkpoint", "after-a-checkpoint"])
def test_aggregation_sink_undoes_its_writes_after_a_failure(flink, direct, table, checkpointed):
    source, producer = f"{table}_in", f"producer-{table.replace('.', '-')}"
    direct.create_table(source, "k INT, amount BIGINT, failure STRING")
    flink.run(
        f"CREATE TABLE {table} (k INT, total BIGINT, PRIMARY KEY (k) NOT ENFORCED)"
        " WITH ('bucket.num' = '2', 'table.merge-engine' = 'aggregation', 'fields.total.agg' = 'sum')"
    )
    # The undo has to restore half of the keys, and delete the others.
    keys = range(8)
    expected = {k: 0 if k % 2 else 5 for k in keys}
    direct.upsert(table, [{"k": k, "total": total} for k, total in expected.items() if total])

    def totals():
        return {k: row["total"] if row else 0 for k, row in enumerate(direct.lookup(table, [{"k": k} for k in keys]))}

    def producer_offsets():
        return direct.call("producer_offsets", table=table, producer=producer)

    def add(amount, failure=None):
        direct.append(source, [{"k": k, "amount": amount, "failure": failure} for k in keys])
        expected.update({k: total + amount for k, total in expected.items()})
        flink.wait_for(job, f"totals over {amount}", lambda: min(totals().values()) >= amount)
        assert totals() == expected

    job = flink.start(
        f"INSERT INTO {table} /*+ OPTIONS('sink.producer-id' = '{producer}') */"
        f" SELECT k, amount FROM {source} WHERE fail_once(failure)",
        **RESTART_ONCE,
        **ONE_CHECKPOINT,
    )
    add(100)
    assert producer_offsets()
    if checkpointed:
        flink.call("checkpoint", job=job)
        add(10_000)
    add(1_000_000, failure=producer)
    assert producer in flink.call("failures")
    if checkpointed:
        # A job that has come back from a checkpoint deletes its producer offsets at the next one.
        flink.call("checkpoint", job=job)
        flink.wait_for(job, "the producer offsets to go", lambda: not producer_offsets())


EXPIRED_DAY = "20130101"
HISTORICAL = {
    "table.auto-partition.enabled": "true",
    "table.datalake.enabled": "true",
    "table.datalake.historical-partition.enabled": "true",
}


class DailyTotals:
    """A table whose days expire, and a job that feeds it."""

    def __init__(self, flink, direct, table, function, options):
        self.flink, self.direct, self.table, self.source = flink, direct, table, f"{table}_in"
        self.today = f"{dt.datetime.now(dt.UTC):%Y%m%d}"
        direct.create_table(self.source, "dt STRING, amount BIGINT, failure STRING", buckets=1)
        shape = {"key": "dt,k", "partition_by": "dt", "buckets": 1, "aggregates": {"total": function}}
        options = {"table.merge-engine": "aggregation"} | options
        direct.create_table(table, "dt STRING, k INT, total BIGINT", options=options, **shape)
        direct.call("create_partition", table=table, spec={"dt": self.today}, if_not_exists=True)

    def start(self):
        query = f"SELECT dt, 0, amount FROM {self.source} WHERE fail_once(failure)"
        self.job = self.flink.start(f"INSERT INTO {self.table} {query}", **RESTART_ONCE, **ONE_CHECKPOINT)

    def total(self, day):
        [row] = self.direct.lookup(self.table, [{"dt": day, "k": 0}])
        return row["total"] if row else 0

    def add(self, day, amount, failure=None):
        self.direct.append(self.source, [{"dt": day, "amount": amount, "failure": failure}])
        self.flink.wait_for(self.job, f"a total of at least {amount}", lambda: self.total(day) >= amount)

    def add_across_a_restore(self, day):
        self.add(day, 1)
        self.flink.call("checkpoint", job=self.job)
        self.add(day, 100)
        self.add(day, 10_000, failure=self.table)
        return self.total(day)


def test_a_sink_that_could_not_undo_its_sums_fails_at_its_start(flink, direct, table):
    totals = DailyTotals(flink, direct, table, "sum", HISTORICAL)
    with fails_with(saying="cannot undo its writes to an expired partition"):
        totals.start()
        assert totals.add_across_a_restore(EXPIRED_DAY) == 10_101
    assert totals.total(EXPIRED_DAY) == 0


def test_a_sink_that_keeps_to_live_days_has_exact_sums_and_is_held_to_it(flink, direct, table):
    totals = DailyTotals(flink, direct, table, "sum", HISTORICAL)
    direct.upsert(table, [{"dt": EXPIRED_DAY, "k": 0, "total": 5}])
    flink.run(f"ALTER TABLE {table} SET ('tabletd.flink-writes' = 'live-partitions')")
    totals.start()
    assert totals.add_across_a_restore(totals.today) == 10_101
    with fails_with(saying=f"the expired partition {EXPIRED_DAY}"):
        totals.add(EXPIRED_DAY, 100)
    with fails_with(43):
        direct.upsert(table, [{"dt": EXPIRED_DAY, "k": 0, "total": 5}])
    assert totals.total(EXPIRED_DAY) == 5


def test_a_sink_that_began_before_the_historical_partition_cannot_sum_into_it(flink, direct, table):
    switch = "table.datalake.historical-partition.enabled"
    totals = DailyTotals(flink, direct, table, "sum", HISTORICAL | {switch: "false"})
    totals.start()
    totals.add(totals.today, 1)
    flink.call("checkpoint", job=totals.job)
    direct.call("alter_options", table=table, options={switch: "true"})
    direct.call("reopen", table=table)
    with fails_with(saying=f"the expired partition {EXPIRED_DAY}"):
        totals.add(EXPIRED_DAY, 100)
    flink.run(f"ALTER TABLE {table} RESET ('tabletd.flink-writes')")
    direct.upsert(table, [{"dt": EXPIRED_DAY, "k": 0, "total": 5}])
    assert totals.total(EXPIRED_DAY) == 5


def test_a_sink_whose_repeats_change_nothing_writes_to_expired_days(flink, direct, table):
    totals = DailyTotals(flink, direct, table, "max", HISTORICAL)
    totals.start()
    assert totals.add_across_a_restore(EXPIRED_DAY) == 10_000


def test_partitioned_table(flink, direct, table):
    flink.run(
        f"CREATE TABLE {table} (region STRING, id INT, amount INT, PRIMARY KEY (region, id) NOT ENFORCED)"
        " PARTITIONED BY (region) WITH ('bucket.num' = '2', 'scan.partition.discovery.interval' = '200 ms')"
    )
    rows = [(region, n, 10 * n) for region in ("eu", "us") for n in range(5)]
    flink.run(f"INSERT INTO {table} {values(rows)}")
    flink.run(f"ALTER TABLE {table} ADD PARTITION (region = 'spare')")
    assert sorted(flink.run(f"SHOW PARTITIONS {table}")) == [("region=eu",), ("region=spare",), ("region=us",)]
    assert flink.run(f"SHOW PARTITIONS {table} PARTITION (region = 'eu')") == [("region=eu",)]
    flink.run(f"ALTER TABLE {table} DROP PARTITION (region = 'spare')")
    assert flink.run(f"SELECT COUNT(*) FROM {table}") == [(10,)]
    assert flink.run(f"SELECT amount FROM {table} WHERE region = 'us' AND id = 3") == [(30,)]

    job = flink.start(f"SELECT * FROM {table} WHERE region <> 'us'")
    assert Counter(flink.follow(job, 5)) == inserted(rows[:5])
    direct.upsert(table, [{"region": "asia", "id": 1, "amount": 2}])
    assert flink.follow(job, 1) == [("+I", "asia", 1, 2)]


def test_log_table(flink, table):
    flink.run(f"CREATE TABLE {table} (n INT, word STRING, other DOUBLE) WITH ('bucket.num' = '3', 'bucket.key' = 'n')")
    rows = [(n % 20, f"w{n % 20}", 0.5) for n in range(40)]
    flink.run(f"INSERT INTO {table} {values(rows)}")
    assert flink.run(f"SELECT COUNT(*) FROM {table}") == [(40,)]
    assert len(flink.run(f"SELECT * FROM {table} LIMIT 5")) == 5

    job = flink.start(f"SELECT word, n FROM {table}")
    assert Counter(flink.follow(job, 40)) == inserted((word, n) for n, word, _ in rows)


def test_changelog_from_a_time(flink, direct, table):
    direct.create_table(table, "id INT, n INT", key="id")
    direct.upsert(table, [{"id": 1, "n": 1}])
    first = direct.changes(table, 1)[0]["timestamp"]
    wait_for("the clock to move on", lambda: time.time() * 1000 > first + 1)
    direct.upsert(table, [{"id": 1, "n": 2}])

    database, name = table.split(".")
    hints = f"'scan.startup.mode' = 'timestamp', 'scan.startup.timestamp' = '{first + 1}'"
    job = flink.start(f"SELECT _change_type, _log_offset, n FROM {database}.`{name}$changelog` /*+ OPTIONS({hints}) */")
    assert flink.follow(job, 2) == [("+I", "update_before", 1, 1), ("+I", "update_after", 2, 2)]


def test_alter_table(flink, direct, table):
    flink.run(f"CREATE TABLE {table} (id INT, name STRING, PRIMARY KEY (id) NOT ENFORCED)")
    direct.upsert(table, [{"id": 1, "name": "old"}])
    wait_for("a snapshot of the old row", lambda: direct.call("latest_snapshots", table=table)[0]["offset"])
    flink.run(f"ALTER TABLE {table} ADD age INT COMMENT 'in years'")
    flink.run(f"INSERT INTO {table} VALUES (2, 'new', 30)")
    job = flink.start(f"SELECT age, id FROM {table}")
    assert Counter(flink.follow(job, 2)) == inserted([(None, 1), (30, 2)])

    flink.run(f"ALTER TABLE {table} SET ('client.lookup.max-retries' = '7', 'owner' = 'ada')")
    flink.run(f"ALTER TABLE {table} RESET ('owner')")
    assert direct.call("custom_properties", table=table) == {"client.lookup.max-retries": "7"}
    with pytest.raises(ClientError, match="table.changelog.image"):
        flink.run(f"ALTER TABLE {table} SET ('table.changelog.image' = 'WAL')")


def test_the_catalog_keeps_what_only_flink_understands(flink):
    flink.run("CREATE DATABASE shop COMMENT 'for sale' WITH ('team' = 'retail')")
    flink.run(
        "CREATE TABLE shop.sales (amount INT COMMENT 'cents', twice AS amount * 2, sold TIMESTAMP(3),"
        " WATERMARK FOR sold AS sold - INTERVAL '5' SECOND) COMMENT 'tills' WITH ('sink.ignore-delete' = 'true')"
    )
    assert ("shop",) in flink.run("SHOW DATABASES")
    assert flink.run("SHOW TABLES IN shop") == [("sales",)]
    [(statement,)] = flink.run("SHOW CREATE TABLE shop.sales")
    for part in ("'cents'", "`twice` AS `amount` * 2", "WATERMARK FOR `sold`", "'tills'", "'sink.ignore-delete'"):
        assert part in statement
    flink.run("DROP DATABASE shop CASCADE")
    assert ("shop",) not in flink.run("SHOW DATABASES")


def test_a_job_with_a_login_keeps_exact_sums_while_servers_go(flink, server, start_cluster, tmp_path, request):
    users, login = tmp_path / "users", ("ada", "password")
    added = tabletd("user", "add", login[0], "--users", users, "--role", "admin", stdin=login[1] + "\n")
    assert added.returncode == 0, added.stderr
    secret, flags = "node-secret=sixteen characters", ["--users", str(users)]
    cluster = start_cluster(servers=3, settings=[secret], flags=flags, login=login)
    security = {"protocol": "SASL", "sasl.mechanism": "PLAIN", "sasl.username": login[0], "sasl.password": login[1]}
    request.addfinalizer(lambda: flink.connect(server.bootstrap))
    request.addfinalizer(lambda: flink.call("cancel_all"))
    flink.connect(cluster.bootstrap, settings={f"client.security.{key}": value for key, value in security.items()})

    shape = ["--columns", "k INT, total BIGINT", "--buckets", 3]
    cluster.cli("table", "create", "amounts", *shape, "--bucket-key", "k")
    cluster.cli("table", "create", "sums", *shape, "--key", "k", "--option", "fields.total.agg=sum")
    job = flink.start("INSERT INTO sums SELECT * FROM amounts", **{"execution.checkpointing.interval": "1 s"})
    rounds = 0

    def add_and_check():
        nonlocal rounds
        rounds += 1
        cluster.put("amounts", [{"k": k, "total": 1} for k in range(12)])

        def settled():
            totals = [row["total"] for row in cluster.cli("scan", "sums")]
            return len(totals) == 12 and min(totals) >= rounds and totals

        assert flink.wait_for(job, f"round {rounds}", settled) == [rounds] * 12

    add_and_check()
    for number, stop in ((1, Node.kill), (2, Node.terminate), (3, Node.terminate)):
        stop(cluster.nodes[number])
        add_and_check()
        cluster.nodes[number].start()
        cluster.wait_green()
    add_and_check()
