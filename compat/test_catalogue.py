"""Databases, tables and partitions."""

import pytest

from support.checks import fails_with, ops


def test_databases(client, dev):
    name = f"shop_{client.name}"
    assert "fluss" in client.call("list_databases")
    assert not client.call("database_exists", name=name)
    with fails_with(4):
        client.create_table(f"{name}.orders", "id INT")
    with fails_with(4):
        client.call("list_tables", database=name)

    client.call("create_database", name=name, comment="Läden")
    client.call("create_database", name=name, if_not_exists=True)
    with fails_with(6):
        client.call("create_database", name=name)
    assert client.call("database_exists", name=name)
    assert client.call("database_info", name=name) == {"comment": "Läden"}
    assert {"name": name} in dev.cli("database", "list")

    client.create_table(f"{name}.orders", "id INT")
    assert client.call("list_tables", database=name) == ["orders"]
    with fails_with(5):
        client.call("drop_database", name=name)
    client.call("drop_database", name=name, cascade=True)
    client.call("drop_database", name=name, if_exists=True)
    with fails_with(4):
        client.call("drop_database", name=name)
    assert name not in client.call("list_databases")
    assert not client.call("table_exists", table=f"{name}.orders")


def test_tables(client, dev, table):
    assert not client.call("table_exists", table=table)
    for op in ("table_info", "reopen", "drop_table"):
        with fails_with(7):
            client.call(op, table=table)
    client.call("drop_table", table=table, if_exists=True)

    shape = {"key": "day,shop,item", "partition_by": "day", "bucket_key": "shop", "buckets": 3, "comment": "Verkäufe"}
    client.create_table(table, "day STRING, shop INT, item INT", options={"table.log.ttl": "3d"}, **shape)
    client.create_table(table, "other INT", if_not_exists=True)
    with fails_with(8):
        client.create_table(table, "other INT")

    expected = shape | {"key": ["day", "shop", "item"], "partition_by": ["day"], "bucket_key": ["shop"]}
    for info in (client.call("table_info", table=table), dev.cli("table", "describe", table)[0]):
        assert {name: info[name] for name in expected} == expected
        assert info["options"]["table.log.ttl"] == "3d"
    assert table.removeprefix("fluss.") in client.call("list_tables", database="fluss")

    client.call("drop_table", table=table)
    assert not client.call("table_exists", table=table)


def test_the_server_chooses_a_missing_bucket_count(client, table):
    client.create_table(table, "id INT")
    assert client.call("table_info", table=table)["buckets"] == 1


def test_a_table_made_again_starts_empty(client, table):
    for name in ("first", "second"):
        client.create_table(table, "id INT, name STRING", key="id")
        assert client.lookup(table, [{"id": 1}]) == [None]
        client.upsert(table, [{"id": 1, "name": name}])
        assert ops(client.changes(table, 1)) == [("+I", {"id": 1, "name": name})]
        client.call("drop_table", table=table)


@pytest.mark.parametrize(
    ("arguments", "code", "saying"),
    [
        ({"options": {"table.no-such-option": "1"}}, 39, "table.no-such-option"),
        ({"options": {"table.datalake.format": "iceberg"}}, 39, "table.datalake.format"),
        ({"options": {"table.replication.factor": "5"}}, 17, ""),
        ({"buckets": 1_000_000}, 49, ""),
    ],
    ids=["unknown-option", "lake-format", "replicas", "buckets"],
)
def test_a_table_that_cannot_work_is_refused(client, table, arguments, code, saying):
    with fails_with(code, saying=saying):
        client.create_table(table, "id INT, n INT", key="id", **arguments)
    assert not client.call("table_exists", table=table)


@pytest.mark.clients("rust", "java")
def test_options_can_be_altered(client, dev, table):
    client.create_table(table, "id INT, n INT", key="id")
    client.call("alter_options", table=table, options={"table.log.ttl": "2d"})
    with fails_with(56, 39, saying="table.merge-engine"):
        client.call("alter_options", table=table, options={"table.merge-engine": "first_row"})
    assert client.call("table_info", table=table)["options"]["table.log.ttl"] == "2d"
    assert dev.cli("table", "describe", table)[0]["options"]["table.log.ttl"] == "2d"


def test_partitions(client, dev, table):
    shape = {"key": "day,region,id", "partition_by": "day,region", "buckets": 2}
    client.create_table(table, "day DATE, region STRING, id INT, n INT", **shape)
    europe, asia = ({"day": "2026-01-23", "region": region} for region in ("eu", "asia"))
    client.call("create_partition", table=table, spec=europe)
    client.call("create_partition", table=table, spec=europe, if_not_exists=True)
    with fails_with(42):
        client.call("create_partition", table=table, spec=europe)
    with fails_with(43):
        client.call("create_partition", table=table, spec={"day": "2026-01-23"})

    rows = [europe | {"id": 1, "n": 1}, asia | {"id": 1, "n": 2}]
    client.upsert(table, rows[:1])
    assert client.lookup(table, rows) == [rows[0], None]
    dev.put(table, rows[1:])
    assert sorted(client.call("list_partitions", table=table)) == ["2026-01-23$asia", "2026-01-23$eu"]
    assert client.lookup(table, rows) == rows
    assert dev.cli("scan", table, "--partition", "2026-01-23$eu") == rows[:1]

    changes = client.changes(table, 2)
    assert [(c["partition"], c["row"]) for c in changes] == [("2026-01-23$asia", rows[1]), ("2026-01-23$eu", rows[0])]
    place = {"table": table, "partition": "2026-01-23$eu"}
    assert sorted(client.call("offsets", buckets=[0, 1], at="latest", **place)) == [0, 1]
    assert client.call("limit_scan", bucket=changes[1]["bucket"], limit=5, **place) == rows[:1]

    client.call("drop_partition", table=table, spec=europe)
    client.call("drop_partition", table=table, spec=europe, if_exists=True)
    with fails_with(36):
        client.call("drop_partition", table=table, spec=europe)
    assert client.call("list_partitions", table=table) == ["2026-01-23$asia"]
    assert dev.cli("scan", table) == rows[1:]


def test_clients_and_the_server_name_partitions_alike(client, dev, table):
    """The clients disagree with each other on floats, and on a timestamp's fraction if it ends in a zero."""
    row = {"flag": True, "n": -7, "at": "2026-01-23T10:13:47.025", "id": 1}
    client.create_table(table, "flag BOOLEAN, n BIGINT, at TIMESTAMP(3), id INT", "flag,n,at,id", "flag,n,at")
    dev.put(table, [row])
    assert client.lookup(table, [row]) == [row]


def test_a_table_without_partitions_has_none_to_manage(client, table):
    client.create_table(table, "id INT, day STRING")
    with fails_with(37):
        client.call("create_partition", table=table, spec={"day": "monday"})
    with fails_with(37):
        client.call("list_partitions", table=table)
