"""Every type, through every way of writing and reading."""

import pytest

from support.checks import by_id, fails_with, ops

# A type, and three of its values: ordinary, extreme and small.
SCALARS = [
    ("BOOLEAN", True, False, True),
    ("TINYINT", 127, -128, 0),
    ("SMALLINT", 32767, -32768, 0),
    ("INT", 2**31 - 1, -(2**31), 128),
    ("BIGINT", 2**63 - 1, -(2**63), 0),
    ("FLOAT", 2.5, -1024.125, 0.0),
    ("DOUBLE", 0.1, -1.7976931348623157e308, 5e-324),
    ("DECIMAL(10,2)", "12.50", "-99999999.99", "0.00"),
    ("DECIMAL(38,6)", "1.000001", "-" + "9" * 32 + ".999999", "-0.000001"),
    ("STRING", "Zürich", "東京 🚄 " * 40, ""),
    ("CHAR(4)", "abcd", "żółw", "wxyz"),
    ("BYTES", "AP+A", "/" * 400, ""),
    ("BINARY(3)", "AQID", "////", "AAAA"),
    ("DATE", "2026-01-23", "1900-02-28", "1970-01-01"),
    ("TIME(0)", "10:13:47", "23:59:59", "00:00:00"),
    ("TIME(3)", "10:13:47.120", "23:59:59.999", "00:00:00"),
    ("TIME(6)", "10:13:47.120", "23:59:59.999", "00:00:00"),
    ("TIME(9)", "10:13:47.120", "23:59:59.999", "00:00:00"),
    ("TIMESTAMP(0)", "2026-01-23T10:13:47", "1969-12-31T23:59:59", "1970-01-01T00:00:00"),
    ("TIMESTAMP(3)", "2026-01-23T10:13:47.120", "1969-12-31T23:59:59.999", "1970-01-01T00:00:00"),
    ("TIMESTAMP(6)", "2026-01-23T10:13:47.123456", "1969-12-31T23:59:59.999", "1970-01-01T00:00:00.000001"),
    ("TIMESTAMP(9)", "2026-01-23T10:13:47.123456", "2200-01-01T00:00:00", "1970-01-01T00:00:00"),
    ("TIMESTAMP_LTZ(3)", "2026-01-23T10:13:47.120Z", "1969-12-31T23:59:59.999Z", "1970-01-01T00:00:00Z"),
    ("TIMESTAMP_LTZ(6)", "2026-01-23T10:13:47.123456Z", "2200-01-01T00:00:00Z", "1970-01-01T00:00:00.000001Z"),
]
NESTED = [
    *((f"ARRAY<{name}>", [a, None, b], [c] * 33, []) for name, a, b, c in SCALARS if name != "CHAR(4)"),
    # The Java client takes the length of an array's CHAR for a count of bytes.
    ("ARRAY<CHAR(4)>", ["abcd", None], ["wxyz"] * 33, []),
    ("ARRAY<ARRAY<INT>>", [[1, None], None, []], [[-1]], []),
    ("MAP<STRING, BIGINT>", {"a": 1, "a longer key": None}, {"é": -1}, {}),
    ("MAP<INT, ARRAY<STRING>>", {"1": ["x", None], "-2": None}, {"0": []}, {}),
    ("ROW<n INT, s STRING>", {"n": 1, "s": "ß"}, {"n": -1, "s": ""}, {"n": None, "s": None}),
    ("ROW<sub ROW<d DECIMAL(20,1)>>", {"sub": {"d": "1.5"}}, {"sub": {"d": None}}, {"sub": None}),
    ("MAP<INT, ROW<n INT, s STRING>>", {"1": {"n": 300, "s": "a"}, "2": None}, {"0": {"n": None, "s": ""}}, {}),
    ("ARRAY<ROW<n INT, s STRING>>", [{"n": 1, "s": "a"}, None], [{"n": None, "s": "longer than a slot"}], []),
]
NOT_FINITE = [("FLOAT", "NaN", "inf", "-inf"), ("DOUBLE", "NaN", "inf", "-inf")]
NANOSECONDS = [
    ("TIMESTAMP(9)", "2026-01-23T10:13:47.123456789", "2200-01-01T00:00:00.999999999", "1970-01-01T00:00:00.000000001"),
    ("TIMESTAMP_LTZ(9)", "2026-01-23T10:13:47.123456789Z", "2200-01-01T00:00:00Z", "1970-01-01T00:00:00.000000001Z"),
]


def supported(client_name, samples):
    """pyfluss declares columns in Arrow, which has no CHAR, and its rows hold microseconds at most."""
    if client_name == "rust":
        # Its view of a map's values cannot give a row.
        return [sample for sample in samples if not sample[0].startswith("MAP<INT, ROW")]
    if client_name != "python":
        return samples
    return [sample for sample in samples if "CHAR" not in sample[0] and sample not in NANOSECONDS]


def columns_and_rows(samples):
    columns = ", ".join(f"c{index} {sample[0]}" for index, sample in enumerate(samples))
    values = [{f"c{index}": sample[n] for index, sample in enumerate(samples)} for n in (1, 2, 3)]
    return f"id INT, {columns}", [{"id": n} | row for n, row in enumerate([*values, dict.fromkeys(values[0])])]


@pytest.fixture(params=["scalars", "nested"])
def samples(request, client_name):
    return supported(client_name, NESTED if request.param == "nested" else SCALARS + NOT_FINITE + NANOSECONDS)


def test_a_key_table_holds_every_type(client, dev, table, samples):
    columns, rows = columns_and_rows(samples)
    client.create_table(table, columns, key="id", buckets=1)
    client.upsert(table, rows)
    assert by_id(dev.cli("scan", table)) == rows

    copies = [row | {"id": row["id"] + 10} for row in rows]
    dev.put(table, copies)
    assert client.lookup(table, rows + copies) == rows + copies
    assert by_id(client.call("limit_scan", table=table, bucket=0, limit=100)) == rows + copies

    replacement = rows[1] | {"id": 0}
    client.upsert(table, [replacement])
    client.delete(table, [{"id": 2}])
    expected = [*(("+I", row) for row in rows + copies), ("-U", rows[0]), ("+U", replacement), ("-D", rows[2])]
    assert ops(client.changes(table, len(expected))) == expected


def test_a_log_table_holds_every_type(client, dev, table, samples):
    columns, rows = columns_and_rows(samples)
    client.create_table(table, columns, buckets=1)
    client.append(table, rows)
    dev.put(table, rows)
    expected = [("+A", row) for row in rows + rows]
    assert ops(client.changes(table, len(expected))) == expected
    assert ops(dev.cli("changes", table)) == expected
    assert client.call("limit_scan", table=table, bucket=0, limit=100) == rows + rows


def indexable(samples):
    """An indexed row gives CHAR(n) n bytes, and the Java client drops the zeros at the end of a BINARY."""
    replaced = {"CHAR(4)": ("abcd", "żó", "w"), "BINARY(3)": ("AQID", "////", "AAAB")}
    return [(name, *replaced.get(name, values)) for name, *values in samples]


@pytest.mark.parametrize(
    "key, formats",
    [
        ([], {"log": "INDEXED"}),
        ([], {"log": "COMPACTED"}),
        (["--key", "id"], {"log": "COMPACTED"}),
        (["--key", "id"], {"log": "INDEXED", "kv": "INDEXED"}),
    ],
    ids=["indexed-log", "compacted-log", "compacted-changelog", "indexed-changelog"],
)
def test_every_type_passes_in_every_log_format(client, dev, table, samples, key, formats):
    columns, rows = columns_and_rows(indexable(samples))
    options = [f"--option=table.{kind}.format={name}" for kind, name in formats.items()]
    dev.cli("table", "create", table, "--columns", columns, "--buckets", 1, *key, *options)
    told = client.call("table_info", table=table)["options"]["table.log.format"]
    assert told == (formats["log"] if client.name == "java" and "kv" not in formats else "ARROW")

    copies = [row | {"id": row["id"] + 10} for row in rows]
    (client.upsert if key else client.append)(table, rows)
    dev.put(table, copies)
    expected = [("+I" if key else "+A", row) for row in rows + copies]
    if key:
        client.delete(table, [{"id": 2}])
        expected.append(("-D", rows[2]))
    else:
        assert client.call("limit_scan", table=table, bucket=0, limit=100) == rows + copies
    assert ops(client.changes(table, len(expected))) == ops(dev.cli("changes", table)) == expected
    assert ops(client.changes(table, len(expected), columns=["id"])) == [
        (op, {"id": row["id"]}) for op, row in expected
    ]


@pytest.mark.clients("java")
def test_a_reader_fails_at_a_char_that_an_indexed_row_cannot_hold(client, dev, table):
    dev.cli("table", "create", table, "--columns", "code CHAR(4)", "--buckets=1", "--option=table.log.format=INDEXED")
    dev.put(table, [{"code": "żółw"}])
    with fails_with(saying="the text takes 7 bytes"):
        client.changes(table, 1)


@pytest.mark.clients("java")
def test_short_texts_in_a_wide_char_are_sent_in_bounded_replies(connect, client_name, start_cluster):
    cluster = start_cluster()
    cluster.cli("table", "create", "t", "--columns", "code CHAR(1000000)", "--option=table.log.format=INDEXED")
    for count in (1, 5, 5, 5, 2000):
        cluster.put("t", [{"code": "a"}] * count)
    client, before = connect(client_name, cluster.bootstrap), cluster.nodes[1].peak_resident_bytes()
    scanner = client.subscribe("fluss.t")
    assert [change["row"] for change in client.take(scanner, 16)] == [{"code": "a"}] * 16
    with fails_with(saying="grows by more than 64 MiB"):
        client.take(scanner, 1)
    assert cluster.nodes[1].peak_resident_bytes() - before < 500 << 20


def test_every_scalar_type_can_be_in_a_key(client, dev, table):
    """One byte of difference in the key's encoding would lose the row, or double it."""
    columns, rows = columns_and_rows(supported(client.name, SCALARS + NANOSECONDS))
    rows = rows[:3]
    client.create_table(table, columns, key=",".join(name for name in rows[0] if name != "id"), buckets=3)
    dev.put(table, rows)
    assert client.lookup(table, rows) == rows

    renumbered = [row | {"id": row["id"] + 10} for row in rows]
    client.upsert(table, renumbered)
    assert by_id(dev.cli("scan", table)) == renumbered


@pytest.mark.clients("python")
def test_pyfluss_uses_a_char_column_that_it_cannot_declare(client, dev, table):
    dev.cli("table", "create", table, "--columns", "id INT, code CHAR(4)", "--key", "id")
    rows = [{"id": 1, "code": "żółw"}]
    client.upsert(table, rows)
    assert client.lookup(table, rows) == dev.cli("scan", table) == rows
    assert ops(client.changes(table, 1)) == [("+I", rows[0])]


@pytest.mark.parametrize("key", [["--key", "id"], []], ids=["key-table", "log-table"])
def test_a_reader_fails_at_a_timestamp_that_arrow_cannot_hold(client, dev, table, key):
    dev.cli("table", "create", table, "--columns", "id INT, until TIMESTAMP(9)", "--buckets", 1, *key)
    rows = [{"id": n, "until": f"{year}-12-31T00:00:00"} for n, year in enumerate((2026, 9999, 2027))]
    for row in rows:
        dev.put(table, [row])

    scanner = client.subscribe(table)
    assert [change["row"] for change in client.take(scanner, 1)] == rows[:1]
    with fails_with(saying="9999-12-31T00:00:00 is outside the range of Arrow"):
        client.take(scanner, 1)
    client.call("unsubscribe", scanner=scanner)

    assert client.changes(table, 1, start=[{"bucket": 0, "offset": 2}])[0]["row"] == rows[2]
    assert [change["row"] for change in client.changes(table, 3, columns=["id"])] == [{"id": n} for n in range(3)]
    assert [change["row"] for change in dev.cli("changes", table)] == rows


@pytest.mark.clients("java")
@pytest.mark.parametrize(
    "data_type, value",
    [
        ("TIME(0)", "10:13:47.120"),
        ("TIMESTAMP(0)", "2026-01-23T10:13:47.120"),
        ("ARRAY<TIMESTAMP(6)>", ["2026-01-23T10:13:47.123456789"]),
    ],
)
def test_a_time_that_the_changelog_would_round_is_refused(client, dev, table, data_type, value):
    client.create_table(table, f"id INT, c {data_type}", key="id")
    with fails_with(saying="does not fit"):
        client.upsert(table, [{"id": 1, "c": value}])
    assert dev.cli("scan", table) == []
