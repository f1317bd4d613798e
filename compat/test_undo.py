"""A client that has a table open while it is dropped and brought back, or swaps names with another."""

from support.checks import by_id, fails_with


def test_a_writer_from_before_an_undrop_is_refused_and_a_new_one_carries_on(client_name, connect, dev, table):
    client = connect(client_name, dev.bootstrap)
    client.create_table(table, "id INT, n INT", key="id")
    client.upsert(table, [{"id": 1, "n": 1}])
    dev.cli("table", "drop", table)
    dev.cli("table", "undrop", table)
    with fails_with():
        client.upsert(table, [{"id": 1, "n": 2}])
    connect(client_name, dev.bootstrap).upsert(table, [{"id": 2, "n": 2}])
    assert by_id(dev.cli("scan", table)) == by_id([{"id": 1, "n": 1}, {"id": 2, "n": 2}])


def test_a_writer_from_before_a_swap_of_names_reaches_neither_table(client_name, connect, dev, table):
    client, other, spare = connect(client_name, dev.bootstrap), f"{table}_other", f"{table}_spare"
    for n, name in enumerate([table, other]):
        client.create_table(name, "id INT, n INT", key="id")
        client.upsert(name, [{"id": 1, "n": n}])
    for old, new in [(table, spare), (other, table), (spare, other)]:
        dev.cli("table", "rename", old, new)
    with fails_with():
        client.upsert(table, [{"id": 2, "n": 9}])
    connect(client_name, dev.bootstrap).upsert(table, [{"id": 3, "n": 1}])
    assert by_id(dev.cli("scan", table)) == by_id([{"id": 1, "n": 1}, {"id": 3, "n": 1}])
    assert dev.cli("scan", other) == [{"id": 1, "n": 0}]


def test_one_client_tells_a_partitioned_table_from_its_restored_copy(client_name, connect, dev, table):
    client, copy = connect(client_name, dev.bootstrap), f"{table}_copy"
    dev.cli("table", "create", table, "--columns", "id INT, p STRING, n INT", "--key", "id,p", "--partition-by", "p")
    dev.put(table, [{"id": 1, "p": "a", "n": 1}])
    dev.cli("table", "restore", table, "--at", "0s", "--as", copy)
    for n, name in enumerate([table, copy, table, copy]):
        client.upsert(name, [{"id": 1, "p": "a", "n": n}])
    assert [dev.cli("scan", name)[0]["n"] for name in (table, copy)] == [2, 3]
