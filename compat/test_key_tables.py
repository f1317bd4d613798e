"""Tables with a primary key: merging, reading, added columns and writes that fail."""

from contextlib import suppress

import pytest

from support.checks import by_id, fails_with, ops
from support.driver import ClientError
from support.wire import RETRIED_CODES

FINAL_CODES = set(range(-1, 100)) - RETRIED_CODES


def test_partial_updates_and_deletes(client, table):
    def row(name, city):
        return {"id": 1, "name": name, "city": city}

    client.create_table(table, "id INT, name STRING, city STRING", key="id")
    client.upsert(table, [{"id": 1, "name": "Ada"}], columns=["id", "name"])
    client.upsert(table, [{"id": 1, "city": "London"}], columns=["id", "city"])
    assert client.lookup(table, [{"id": 1}, {"id": 2}]) == [row("Ada", "London"), None]
    client.delete(table, [{"id": 1}], columns=["id", "name"])
    client.delete(table, [{"id": 1}], columns=["id", "city"])
    assert client.lookup(table, [{"id": 1}]) == [None]
    assert ops(client.changes(table, 6)) == [
        ("+I", row("Ada", None)),
        ("-U", row("Ada", None)),
        ("+U", row("Ada", "London")),
        ("-U", row("Ada", "London")),
        ("+U", row(None, "London")),
        ("-D", row(None, "London")),
    ]


@pytest.mark.parametrize("columns", [None, ["n"]], ids=["whole", "projected"])
def test_a_scanner_passes_a_batch_that_changed_nothing(client, table, columns):
    client.create_table(table, "id INT, n INT", key="id")
    client.delete(table, [{"id": 1}])
    client.upsert(table, [{"id": 1, "n": 5}])
    [change] = client.changes(table, 1, columns=columns)
    assert (change["offset"], change["op"], change["row"]["n"]) == (1, "+I", 5)


@pytest.mark.parametrize(
    ("options", "last", "changelog"),
    [
        ({}, None, "+I2 -U2 +U1 -U1 +U3 -D3"),
        ({"table.changelog.image": "WAL"}, None, "+U2 +U1 +U3 -D3"),
        ({"table.delete.behavior": "IGNORE"}, 3, "+I2 -U2 +U1 -U1 +U3"),
        ({"table.merge-engine": "first_row"}, 2, "+I2"),
        ({"table.merge-engine": "versioned", "table.merge-engine.versioned.ver-column": "n"}, 3, "+I2 -U2 +U3"),
    ],
    ids=["last-row", "wal-image", "ignored-deletes", "first-row", "versioned"],
)
def test_merge_engines(client, table, options, last, changelog):
    client.create_table(table, "id INT, n BIGINT", key="id", options=options)
    writes = [*({"upsert": {"id": 1, "n": n}} for n in (2, 1, 3)), {"delete": {"id": 1}}]
    client.call("write", table=table, writes=writes)
    assert client.lookup(table, [{"id": 1}]) == [last and {"id": 1, "n": last}]
    changes = client.changes(table, len(changelog.split()))
    assert " ".join(f"{op}{row['n']}" for op, row in ops(changes)) == changelog


def test_aggregation(client, dev, table):
    columns, aggregates = "id INT, total BIGINT, top INT, note STRING", {"total": "sum", "top": "max"}
    if client.name == "java":
        client.create_table(table, columns, "id", options={"table.merge-engine": "aggregation"}, aggregates=aggregates)
    else:
        # These clients' schemas have no aggregates.
        flags = [f"--option=fields.{column}.agg={function}" for column, function in aggregates.items()]
        dev.cli("table", "create", table, "--columns", columns, "--key", "id", *flags)
    client.upsert(table, [{"id": 1, "total": 5, "top": 9, "note": "kept"}, {"id": 1, "total": -2, "top": 4}])
    client.upsert(table, [{"id": 1, "total": 10}], columns=["id", "total"])
    assert client.lookup(table, [{"id": 1}]) == [{"id": 1, "total": 13, "top": 9, "note": "kept"}]


def test_writes_without_idempotence(client, dev, table):
    client.connect(dev.bootstrap, idempotence=False)
    client.create_table(table, "id INT, n INT", key="id")
    for n in range(3):
        client.upsert(table, [{"id": 1, "n": n}])
    assert client.lookup(table, [{"id": 1}]) == [{"id": 1, "n": 2}]


def test_prefix_lookup(client, dev, table):
    client.create_table(table, "shop STRING, id INT, n INT", key="shop,id", bucket_key="shop", buckets=4)
    shops = ["é", "éé", "a shop with a long name", ""]
    rows = {shop: [{"shop": shop, "id": n * 100, "n": n} for n in range(6)] for shop in shops}
    client.upsert(table, [row for shop in shops for row in rows[shop][:3]])
    dev.put(table, [row for shop in shops for row in rows[shop][3:]])
    client.delete(table, [rows["é"].pop(1)])
    for shop in [*shops, "absent"]:
        assert by_id(client.call("prefix_lookup", table=table, prefix={"shop": shop})) == rows.get(shop, [])
    assert client.lookup(table, rows["éé"]) == by_id(dev.cli("get", table, "shop=éé")) == rows["éé"]


def test_prefix_lookup_in_a_partition(client, dev, table):
    client.create_table(table, "day STRING, shop INT, id INT", "day,shop,id", "day", bucket_key="shop", buckets=2)
    rows = [{"day": day, "shop": 300, "id": n} for day in ("mon", "tue") for n in (1, 2)]
    dev.put(table, rows)
    assert by_id(client.call("prefix_lookup", table=table, prefix={"day": "tue", "shop": 300})) == rows[2:]
    assert client.call("prefix_lookup", table=table, prefix={"day": "wed", "shop": 300}) == []


def test_a_limit_scan_gives_that_many_rows(client, table):
    client.create_table(table, "id INT, name STRING", key="id", buckets=1)
    assert client.call("limit_scan", table=table, bucket=0, limit=3) == []
    rows = [{"id": n, "name": f"n{n}"} for n in range(10)]
    client.upsert(table, rows)
    client.delete(table, rows[:1])
    assert client.call("limit_scan", table=table, bucket=0, limit=3) == rows[1:4]
    assert client.call("limit_scan", table=table, bucket=0, limit=1, columns=["name"]) == [{"name": "n1"}]


@pytest.mark.clients("rust", "java")
def test_statistics_count_the_rows(client, table):
    client.create_table(table, "id INT, n INT", key="id", buckets=3)
    client.upsert(table, [{"id": n % 20, "n": n} for n in range(30)])
    client.delete(table, [{"id": 0}])
    assert client.call("row_count", table=table) == 19


@pytest.mark.parametrize("creator", ["client", "tabletd"])
def test_auto_increment(client, dev, table, creator):
    columns = "name STRING, id BIGINT, n INT"
    if creator == "client":
        client.create_table(table, columns, key="name", auto_increment="id", buckets=2)
    else:
        dev.cli("table", "create", table, "--columns", columns, "--key=name", "--auto-increment=id", "--buckets=2")
    keys = [{"name": f"user {n}"} for n in range(20)]
    client.upsert(table, [key | {"n": 1} for key in keys], columns=["name", "n"])
    ids = [row["id"] for row in client.lookup(table, keys)]
    assert len(set(ids)) == len(keys)
    assert min(ids) == 1

    client.upsert(table, [key | {"n": 2} for key in keys], columns=["name", "n"])
    assert [(row["id"], row["n"]) for row in client.lookup(table, keys)] == [(n, 2) for n in ids]
    assert {change["row"]["id"] for change in client.changes(table, 60)} == set(ids)


def add_note(client, dev, table):
    if client.name == "python":
        # pyfluss cannot alter a table.
        dev.cli("table", "alter", table, "--add-column", "note STRING")
    else:
        client.call("add_column", table=table, column={"name": "note", "data_type": {"type": "STRING"}})


def test_a_column_added_to_a_key_table(client, connect, dev, table):
    client.create_table(table, "id INT, name STRING", key="id", buckets=1)
    old = connect(client.name, dev.bootstrap, reuse=True)
    old.upsert(table, [{"id": 1, "name": "before"}, {"id": 2, "name": "replaced"}])
    old_scanner = old.subscribe(table)

    add_note(client, dev, table)
    client.call("reopen", table=table)
    info = client.call("table_info", table=table)
    assert (info["columns"], info["schema_id"]) == (["id", "name", "note"], 2)
    client.upsert(table, [{"id": 2, "name": "new writer", "note": "hello"}])
    old.upsert(table, [{"id": 3, "name": "old writer"}])
    old.upsert(table, [{"id": 2, "name": "old partial"}], columns=["id", "name"])

    def row(number, name, note=None):
        return {"id": number, "name": name, "note": note}

    rows = [row(1, "before"), row(2, "old partial", "hello"), row(3, "old writer")]
    assert client.lookup(table, rows) == by_id(dev.cli("scan", table)) == rows
    assert by_id(client.call("limit_scan", table=table, bucket=0, limit=9)) == rows
    assert old.lookup(table, rows) == [{"id": row["id"], "name": row["name"]} for row in rows]
    changelog = [
        ("+I", row(1, "before")),
        ("+I", row(2, "replaced")),
        ("-U", row(2, "replaced")),
        ("+U", row(2, "new writer", "hello")),
        ("+I", row(3, "old writer")),
        ("-U", row(2, "new writer", "hello")),
        ("+U", row(2, "old partial", "hello")),
    ]
    assert ops(client.changes(table, 7)) == changelog
    assert ops(old.take(old_scanner, 7)) == [(op, {"id": row["id"], "name": row["name"]}) for op, row in changelog]


def test_a_column_added_to_a_log_table(client, connect, dev, table):
    client.create_table(table, "id INT", buckets=1)
    old = connect(client.name, dev.bootstrap, reuse=True)
    old.append(table, [{"id": 1}])
    add_note(client, dev, table)
    client.call("reopen", table=table)
    client.append(table, [{"id": 2, "note": "hello"}])
    old.append(table, [{"id": 3}])

    rows = [{"id": 1, "note": None}, {"id": 2, "note": "hello"}, {"id": 3, "note": None}]
    assert [change["row"] for change in client.changes(table, 3)] == dev.cli("scan", table) == rows
    assert [change["row"] for change in client.changes(table, 3, columns=["id"])] == [{"id": n} for n in (1, 2, 3)]


def test_a_refused_delete_is_reported_and_the_writer_goes_on(client, table):
    client.create_table(table, "id INT, n INT", key="id", options={"table.delete.behavior": "DISABLE"})
    client.upsert(table, [{"id": 1, "n": 1}])
    with fails_with(57):
        client.delete(table, [{"id": 1}])
    client.upsert(table, [{"id": 2, "n": 2}])
    assert client.lookup(table, [{"id": 1}, {"id": 2}]) == [{"id": 1, "n": 1}, {"id": 2, "n": 2}]


def test_an_overflowing_sum_is_reported_and_the_writer_goes_on(client, dev, table):
    dev.cli("table", "create", table, "--columns", "id INT, n INT", "--key", "id", "--option", "fields.n.agg=sum")
    client.upsert(table, [{"id": 1, "n": 2**31 - 1}])
    with fails_with(*FINAL_CODES, saying="overflow"):
        client.upsert(table, [{"id": 1, "n": 1}])
    client.upsert(table, [{"id": 1, "n": -1}])
    assert client.lookup(table, [{"id": 1}]) == [{"id": 1, "n": 2**31 - 2}]


def test_a_key_over_the_limit_is_reported(client, table):
    client.create_table(table, "id STRING, n INT", key="id")
    with fails_with(13):
        client.upsert(table, [{"id": "k" * 70_000, "n": 1}])


@pytest.mark.clients("python", "rust")
def test_a_partial_update_that_the_merge_engine_forbids_is_reported(client, table):
    """The Java client refuses this by itself."""
    client.create_table(table, "id INT, a INT, b INT", key="id", options={"table.merge-engine": "first_row"})
    with fails_with(35):
        client.upsert(table, [{"id": 1, "a": 1}], columns=["id", "a"])


def test_a_dropped_table_fails_its_writers_and_lookups(client_name, connect, dev, table):
    client = connect(client_name, dev.bootstrap)
    client.create_table(table, "id INT, n INT", key="id")
    client.upsert(table, [{"id": 1, "n": 1}])
    dev.cli("table", "drop", table)
    with fails_with():
        client.lookup(table, [{"id": 1}])
    with fails_with():
        client.upsert(table, [{"id": 1, "n": 2}])


def test_a_lookup_in_a_dropped_partition_ends(client_name, connect, dev, table):
    client, row = connect(client_name, dev.bootstrap), {"day": "mon", "id": 1}
    client.create_table(table, "day STRING, id INT", key="day,id", partition_by="day")
    dev.put(table, [row])
    assert client.lookup(table, [row]) == [row]
    dev.cli("partition", "drop", table, "mon")
    with suppress(ClientError):
        assert client.lookup(table, [row]) == [None]


@pytest.mark.clients("python")
def test_a_client_that_knows_one_bucket_count_misses_no_row_in_silence(client, dev, table):
    dev.cli(
        "table",
        "create",
        table,
        "--columns",
        "id INT, day STRING",
        "--key",
        "id,day",
        "--partition-by",
        "day",
        "--buckets",
        3,
    )
    rows = [{"id": n, "day": "a"} for n in range(20)]
    dev.put(table, rows)
    dev.cli("table", "alter", table, "--buckets", 2)
    with fails_with(-1, None, saying="belongs in bucket"):
        client.lookup(table, rows)
    with fails_with(2, None, saying="has been altered"):
        client.changes(table, len(rows))
