"""Whoever writes a row, all the others find it. Fluss's clients disagree on the default hash of just such keys."""

import pytest

from support.checks import by_id

KEYS = {
    "INT": [0, 1, 127, 128, 255, 300, 70_000, 2**31 - 1, -1, -129, -(2**31), *range(1000, 200_000, 1999)],
    "BIGINT": [0, 128, 2**31, 2**63 - 1, -1, -(2**63), *range(2**40, 2**47, 2**40 + 12_345)],
    "STRING": [stem * n + end for stem in ("é", "ж", "東", "🚄", "a") for n in range(1, 7) for end in ("", "ÿ", "ßx")],
}
GROUPS = [
    pytest.param(["python"], id="python"),
    pytest.param(["python", "rust"], id="python-rust", marks=pytest.mark.rust),
    pytest.param(["python", "rust", "java"], id="python-rust-java", marks=[pytest.mark.rust, pytest.mark.java]),
]


@pytest.mark.parametrize("key_type", KEYS)
@pytest.mark.parametrize("names", GROUPS)
def test_a_row_from_any_writer_is_found_by_all(connect, dev, table, names, key_type):
    clients = [connect(name, dev.bootstrap, reuse=True) for name in names]
    clients[-1].create_table(table, f"id {key_type}, writer STRING", key="id", buckets=16)
    writers = {"tabletd": dev.put} | {client.name: client.upsert for client in clients}

    # All write the same keys, so a writer that chose another bucket would leave a second row.
    for name, write in writers.items():
        rows = [{"id": key, "writer": name} for key in KEYS[key_type]]
        write(table, rows)
        for client in clients:
            assert client.lookup(table, rows) == rows, f"{client.name} reading what {name} wrote"
        assert by_id(dev.cli("scan", table)) == by_id(rows)
        assert dev.cli("get", table, f"id={rows[4]['id']}") == [rows[4]]

    def essentials(changes):
        return sorted((c["bucket"], c["offset"], c["op"], c["row"]["id"], c["row"]["writer"]) for c in changes)

    changelog = essentials(dev.cli("changes", table))
    assert len(changelog) == len(KEYS[key_type]) * (2 * len(writers) - 1)
    assert {change[0] for change in changelog} == set(range(16))
    for client in clients:
        assert essentials(client.changes(table, len(changelog))) == changelog
    clients[-1].call("drop_table", table=table)
