"""Tables without a key, and the ways to read a log."""

import time

import pytest

from support.checks import by_id, fails_with, ops
from support.waiting import wait_for

COLUMNS = "id INT, name STRING, tags ARRAY<STRING>, score DOUBLE"


def events(ids):
    return [{"id": n, "name": f"événement {n} " * 8, "tags": ["a"] * (n % 3), "score": n / 4} for n in ids]


def rows_in(changes):
    return [change["row"] for change in changes]


@pytest.mark.parametrize("key", ["", "id"], ids=["log", "keyed"])
@pytest.mark.parametrize("compression", ["NONE", "LZ4_FRAME", "ZSTD"])
def test_compression_and_projection(client, dev, table, compression, key):
    """A column of these rows takes several LZ4 blocks."""
    client.create_table(table, COLUMNS, key, options={"table.log.arrow.compression.type": compression}, buckets=1)
    rows = events(range(620))
    (client.upsert if key else client.append)(table, rows[:600])
    dev.put(table, rows[600:])

    expected = [("+I" if key else "+A", row) for row in rows]
    assert ops(client.changes(table, len(rows))) == expected
    assert ops(dev.cli("changes", table)) == expected
    for columns in (["score", "id"], ["tags"]):
        projected = [(op, {name: row[name] for name in columns}) for op, row in expected]
        assert ops(client.changes(table, len(rows), columns=columns)) == projected


def test_the_command_line_and_a_client_share_a_log_table(client, dev, table, tmp_path):
    dev.cli("table", "create", table, "--columns", "id INT, name STRING", "--buckets", 3)
    (tmp_path / "more.csv").write_text("id,name\n3,Grace\n3,Grace\n4,Søren\n", encoding="utf-8")
    dev.put(table, [{"id": 1, "name": "Ada"}])
    client.append(table, [{"id": 2}])
    dev.cli("load", table, tmp_path / "more.csv")

    rows = [{"id": n, "name": name} for n, name in [(1, "Ada"), (2, None), (3, "Grace"), (3, "Grace"), (4, "Søren")]]
    assert by_id(dev.cli("scan", table)) == rows
    assert dev.cli("scan", table, "--count") == [5]
    seen, printed = client.changes(table, 5), sorted(dev.cli("changes", table), key=lambda change: change["bucket"])
    assert by_id(rows_in(seen)) == rows
    assert [(c["bucket"], c["offset"], c["op"], c["row"]) for c in seen] == [
        (c["bucket"], c["offset"], "+A", c["row"]) for c in printed
    ]
    for command in ("get", "delete"):
        assert dev.run(command, table, "id=1").returncode == 2


def test_a_bucket_key_keeps_rows_together_whoever_writes_them(client, dev, table):
    client.create_table(table, "id INT, city STRING", bucket_key="city", buckets=8)
    rows = [{"id": n, "city": f"Kraków {n}"} for n in range(40)]
    client.append(table, rows)
    dev.put(table, rows)
    places = {(change["row"]["city"], change["bucket"]) for change in client.changes(table, 80)}
    assert len(places) == 40
    assert len({bucket for _, bucket in places}) > 1


def test_a_partitioned_log_table(client, dev, table):
    client.create_table(table, "id INT, day STRING", partition_by="day", buckets=2)
    client.call("create_partition", table=table, spec={"day": "mon"})
    rows = [{"id": 1, "day": "mon"}, {"id": 2, "day": "tue"}]
    client.append(table, rows[:1])
    dev.put(table, rows[1:])
    assert [(c["partition"], c["row"]) for c in client.changes(table, 2)] == [(row["day"], row) for row in rows]
    assert dev.cli("scan", table, "--partition", "mon") == rows[:1]


def test_a_waiting_scanner_gets_each_new_row(client, dev, table):
    client.create_table(table, COLUMNS, buckets=2)
    scanner = client.subscribe(table)
    assert client.call("poll", scanner=scanner, timeout_ms=50) == []
    for row in events(range(3)):
        dev.put(table, [row])
        assert rows_in(client.take(scanner, 1)) == [row]
    client.call("unsubscribe", scanner=scanner)


def test_offsets(client, table):
    def offsets(at):
        return client.call("offsets", table=table, buckets=[0], at=at)

    def pass_time(millis):
        wait_for("the clock to move on", lambda: time.time() * 1000 > millis + 2)

    client.create_table(table, COLUMNS, buckets=1)
    assert offsets("earliest") == offsets("latest") == [0]
    client.append(table, events(range(5)))
    pass_time(client.changes(table, 5)[-1]["timestamp"])
    client.append(table, events(range(5, 8)))
    changes = client.changes(table, 8)
    times = [change["timestamp"] for change in changes]
    pass_time(times[-1])

    assert [change["offset"] for change in changes] == list(range(8))
    assert times == sorted(times)
    assert [offsets(at) for at in ("earliest", 1, times[4] + 1, times[5])] == [[0], [0], [5], [5]]
    assert offsets("latest") == offsets(times[-1] + 1) == [8]
    with fails_with(38):
        offsets(times[-1] + 86_400_000)
    assert rows_in(client.changes(table, 5, start=[{"bucket": 0, "offset": 3}])) == events(range(3, 8))


def test_an_offset_beyond_the_log_is_an_error(client, table):
    client.create_table(table, COLUMNS, buckets=1)
    client.append(table, events([0]))
    scanner = client.subscribe(table, [{"bucket": 0, "offset": 100}])
    with fails_with(saying="out of range"):
        client.take(scanner, 1)
    client.call("unsubscribe", scanner=scanner)


def test_a_limit_scan_gives_the_last_rows(client, table):
    client.create_table(table, COLUMNS, buckets=1)
    assert client.call("limit_scan", table=table, bucket=0, limit=3) == []
    for start in (0, 4, 8):
        client.append(table, events(range(start, start + 4)))
    assert client.call("limit_scan", table=table, bucket=0, limit=6) == events(range(6, 12))
    assert client.call("limit_scan", table=table, bucket=0, limit=1, columns=["id"]) == [{"id": 11}]


def test_a_batch_larger_than_a_fetch_is_still_read(client, table):
    client.create_table(table, "id INT, body STRING", options={"table.log.arrow.compression.type": "NONE"}, buckets=1)
    rows = [{"id": 1, "body": "x" * 1_500_000}, {"id": 2, "body": "y"}]
    client.append(table, rows)
    assert rows_in(client.changes(table, 2)) == rows


def test_batches_with_statistics_are_read(client, dev, table):
    """With this option clients write another batch format."""
    dev.cli("table", "create", table, "--columns", COLUMNS, "--option", "table.statistics.columns=id,score")
    rows = events(range(5))
    client.append(table, rows)
    assert rows_in(client.changes(table, 5)) == dev.cli("scan", table) == rows
    assert rows_in(client.changes(table, 5, columns=["id"])) == [{"id": n} for n in range(5)]


def test_a_reader_goes_on_past_rows_that_were_lost_to_damage(client_name, connect, start_cluster, table):
    cluster = start_cluster()
    cluster.cli("table", "create", table, "--columns", "id INT")
    for number in range(3):
        cluster.put(table, [{"id": number}])
    [segment] = cluster.root.rglob("*.segment")
    with segment.open("r+b") as file:
        file.seek(segment.stat().st_size // 2)
        file.write(b"rot")
    assert cluster.run("changes", table, "--timeout", "1s").returncode == 2
    wait_for("the election", lambda: cluster.cli("elect", "--accept-data-loss"))
    cluster.put(table, [{"id": 3}])

    client = connect(client_name, cluster.bootstrap)
    assert rows_in(client.changes(table, 3)) == [{"id": 0}, {"id": 2}, {"id": 3}]
