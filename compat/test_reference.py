"""The same operations against Apache Fluss's own server and ours, through the Java client.

`COMPAT_SEEDS=100-199` tries other random histories.
"""

import base64
import os
import random
import shutil
from dataclasses import dataclass, field

import pytest

from support.checks import fails_with, ops
from support.columns import parse_columns
from support.driver import EARLIEST, ClientError, Driver
from support.reference import Reference, server_under_test
from support.waiting import wait_for

pytestmark = pytest.mark.java

FIRST_SEED, LAST_SEED = map(int, os.environ.get("COMPAT_SEEDS", "0-1").split("-"))
SEEDS = range(FIRST_SEED, LAST_SEED + 1)
# Only a flush sends, so both servers get the same batches and must give the same offsets.
WHOLE_BATCHES = {"client.writer.batch-timeout": "1 h", "client.writer.dynamic-batch-size.enabled": "false"}
# Ours always hashes so. With this, a key has the same bucket on both.
PAIMON_HASHING = {"table.datalake.format": "paimon"}
UNORDERED = {"list_databases", "list_tables", "list_partitions"}


@dataclass(frozen=True)
class Failed:
    """`code` is None where the client itself refused."""

    code: int | None
    message: str = field(default="", compare=False)


def outcome(driver, op, **fields):
    """Besides the driver's operations there is `first_change`."""
    try:
        if op == "first_change":
            return ops(driver.changes(count=1, **fields))[0]
        result = driver.call(op, **fields)
    except ClientError as error:
        return Failed(error.code, error.message[-300:])
    if op == "table_info":
        # 0.9.1 does not know this option yet.
        result["options"].pop("table.kv.standby-replica.enabled", None)
    return sorted(result) if op in UNORDERED else result


class Pair:
    def __init__(self, drivers, servers):
        (self.fluss, self.ours), self.servers, self.history = drivers, servers, []
        self.connect()

    def connect(self):
        for driver, server in zip((self.fluss, self.ours), self.servers, strict=True):
            driver.connect(server.bootstrap, settings=WHOLE_BATCHES)

    def output(self):
        return "--- the last operations\n" + "\n".join(self.history[-8:])

    def each(self, op, **fields):
        self.history.append(f"{op} {fields}"[:1500])
        return outcome(self.fluss, op, **fields), outcome(self.ours, op, **fields)

    def same(self, op, **fields):
        fluss, ours = self.each(op, **fields)
        if (op, getattr(fluss, "code", None), getattr(ours, "code", None)) not in OTHER_CODES:
            assert ours == fluss, f"{op} {fields}"
        return ours

    def create(self, table, **arguments):
        """Returns once the buckets have leaders, since Fluss does not wait for that itself."""
        assert self.same("create_table", table=table, **definition(**arguments)) is None
        if not arguments.get("partition_by"):
            self.wait_for_leaders(table, arguments.get("buckets", 1))

    def wait_for_leaders(self, table, buckets, partition=None):
        self.servers[0].wait_for_replicas(table, buckets, partition)
        fields = {"table": table, "buckets": list(range(buckets)), "partition": partition, "at": "latest"}

        def are_elected():
            # The client would remember that a bucket has no leader.
            self.connect()
            return not any(isinstance(each, Failed) for each in self.each("offsets", **fields))

        wait_for("leaders", are_elected)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    with (
        Reference(tmp_path_factory.mktemp("fluss")) as reference,
        server_under_test(tmp_path_factory.mktemp("ours"), (), {}) as ours,
    ):
        yield reference, ours
    shutil.rmtree(reference.root)


@pytest.fixture(scope="module")
def drivers():
    started = [Driver("java"), Driver("java")]
    yield started
    for driver in started:
        driver.close()


@pytest.fixture
def pair(servers, drivers, witnesses):
    drivers[:] = [driver if driver.is_running() else Driver("java") for driver in drivers]
    pair = Pair(drivers, servers)
    witnesses.extend([*servers, *drivers, pair])
    return pair


def definition(columns="id INT, n INT", key="id", partition_by="", bucket_key="", options=(), aggregates=(), **rest):
    """The fields of `create_table`."""
    parsed, aggregates = parse_columns(columns), dict(aggregates)
    keys = {"key": key, "partition_by": partition_by, "bucket_key": bucket_key}
    return {
        "columns": [column | {"agg": aggregates.get(column["name"])} for column in parsed],
        "options": PAIMON_HASHING | dict(options),
        **{name: names.split(",") if names else [] for name, names in keys.items()},
        **rest,
    }


def random_value(rng, data_type, null_share=0.25):
    """From a small range, so that keys and versions collide, and sums stay far from overflow."""
    if data_type.get("nullable", True) and rng.random() < null_share:
        return None
    small = rng.randint(-3, 3)
    fraction = rng.choice(["", ".120", ".000001", ".123456789"][: 1 + data_type.get("precision", 0) // 3])
    # The client cannot read a time before 1970 from a log if it has part of a millisecond.
    stamp = f"{rng.choice(['1970-01-01' if len(fraction) > 4 else '1969-12-31', '2026-01-23'])}T23:59:59{fraction}"
    match data_type["type"]:
        case "BOOLEAN":
            return small > 0
        case "TINYINT" | "SMALLINT":
            return small
        case "INTEGER":
            return small * 130
        case "BIGINT":
            return small * 2**33
        case "FLOAT" | "DOUBLE":
            return small / 2
        case "DECIMAL":
            return f"{small}.{rng.choice('05'):0<{data_type['scale']}}"
        case "STRING":
            return rng.choice(["", "a", "Zé", "東京", "\U0001f600", "\uff5e", "longer than a slot"])
        case "CHAR":
            return rng.choice("abc") * data_type["length"]
        case "BYTES" | "BINARY":
            return base64.b64encode(bytes([small % 256] * data_type.get("length", 3 * abs(small)))).decode()
        case "DATE":
            return stamp[:10]
        case "TIME_WITHOUT_TIME_ZONE":
            return f"0{abs(small)}:00:59{fraction}"
        case "TIMESTAMP_WITHOUT_TIME_ZONE":
            return stamp
        case "TIMESTAMP_WITH_LOCAL_TIME_ZONE":
            return stamp + "Z"
        case "ARRAY":
            return [random_value(rng, data_type["element_type"]) for _ in range(abs(small))]
        case "MAP":
            return {name: random_value(rng, data_type["value_type"]) for name in "xyz"[: abs(small)]}
        case "ROW":
            return {each["name"]: random_value(rng, each["field_type"]) for each in data_type["fields"]}


KEY_TYPES = ("INT", "BIGINT", "STRING", "SMALLINT", "DATE", "BYTES", "DECIMAL(20,2)", "TIMESTAMP(6)", "CHAR(2)")
VALUE_TYPES = (
    *KEY_TYPES,
    *("BOOLEAN", "TINYINT", "FLOAT", "DOUBLE", "DECIMAL(6,1)", "BINARY(2)", "TIME(3)", "TIMESTAMP(3)"),
    *("TIMESTAMP_LTZ(9)", "ARRAY<STRING>", "MAP<STRING, BIGINT>", "ROW<a INT, b ARRAY<DOUBLE>>"),
)
AGGREGATES = {
    "sum": ("INT", "BIGINT", "DOUBLE", "DECIMAL(20,2)"),
    "product": ("DOUBLE", "DECIMAL(30,2)"),
    "min": ("INT", "STRING", "DATE", "TIMESTAMP(6)", "DECIMAL(6,1)"),
    "max": ("FLOAT", "STRING", "CHAR(2)", "TIME(3)", "TIMESTAMP_LTZ(9)"),
    "listagg": ("STRING",),
    "string_agg": ("STRING",),
    "bool_and": ("BOOLEAN",),
    "bool_or": ("BOOLEAN",),
    "first_value": VALUE_TYPES,
    "first_value_ignore_nulls": VALUE_TYPES,
    "last_value": VALUE_TYPES,
    "last_value_ignore_nulls": VALUE_TYPES,
    None: VALUE_TYPES,
}
ENGINE, DELETES, WAL = "table.merge-engine", "table.delete.behavior", {"table.changelog.image": "WAL"}
VERSIONED = {ENGINE: "versioned", "table.merge-engine.versioned.ver-column": "version"}
SHAPES = {
    "plain": {},
    "prefixed": {"bucket_key": "k0"},
    "partitioned": {"partition_by": "region"},
    "wal": {"options": WAL},
    "deletes-ignored": {"options": {DELETES: "ignore"}},
    "deletes-disabled": {"options": {DELETES: "disable"}},
    "first-row": {"options": {ENGINE: "first_row"}},
    "first-row-wal": {"options": {ENGINE: "first_row"} | WAL},
    "versioned": {"options": VERSIONED},
    "versioned-wal": {"options": VERSIONED | WAL},
    "aggregation": {"options": {ENGINE: "aggregation"}},
    "aggregation-with-deletes": {"options": {ENGINE: "aggregation", DELETES: "allow"}},
    "auto-increment": {"auto_increment": "serial", "buckets": 1},
    "auto-increment-wal": {"auto_increment": "serial", "buckets": 1, "options": WAL},
    "log": {"key": "", "buckets": 1},
    "log-by-key": {"key": "", "bucket_key": "k0,k1", "options": {"table.log.arrow.compression.type": "lz4_frame"}},
    "log-partitioned": {"key": "", "bucket_key": "k0", "partition_by": "region"},
}


class RandomTable:
    """A table of one shape with random columns, and random steps that keep clear of `DIFFERENCES`."""

    def __init__(self, pair, name, rng, shape):
        self.pair, self.name, self.rng = pair, name, rng
        self.regions = ["eu", "us"] if "partition_by" in shape else []
        options = shape.get("options", {})
        self.engine, self.has_before_images = options.get(ENGINE), "table.changelog.image" not in options
        self.deletes_alike = "auto_increment" not in shape
        self.key = ["k0", "k1", *["region"] * bool(self.regions)]
        types = {"k0": rng.choice(KEY_TYPES), "k1": rng.choice(KEY_TYPES), "region": "STRING"}
        types["version"] = rng.choice(["INT", "BIGINT", "TIMESTAMP(6)", "TIMESTAMP_LTZ(3)"])
        aggregates = {f"v{n}": function for n, function in enumerate(AGGREGATES)}
        if self.engine != "aggregation":
            aggregates = dict.fromkeys(["v0", "v1", "v2"])
        types |= {name: rng.choice(AGGREGATES[function]) for name, function in aggregates.items()}
        if "auto_increment" in shape:
            types["serial"] = rng.choice(["INT", "BIGINT"])
        columns = ", ".join(f"{name} {types[name]}" for name in rng.sample(list(types), len(types)))

        arguments = {"key": ",".join(self.key), "buckets": rng.randint(1, 3), "aggregates": aggregates} | shape
        pair.create(name, columns=columns, **arguments)
        self.has_key, self.buckets = bool(arguments["key"]), arguments["buckets"]
        for region in self.regions:
            pair.same("create_partition", table=name, spec={"region": region})
            pair.wait_for_leaders(name, self.buckets, region)

        self.first_columns = parse_columns(columns)
        # Those of the client's handle, which may be behind the table's.
        self.columns, self.added = list(self.first_columns), []
        self.keys = [self.random_key() for _ in range(8)]
        self.places = [{"bucket": b, "partition": r} for r in self.regions or [None] for b in range(self.buckets)]
        self.same("reopen")

    def same(self, op, **fields):
        return self.pair.same(op, table=self.name, **fields)

    def random_key(self):
        types = {column["name"]: column["data_type"] for column in self.columns}
        key = {name: random_value(self.rng, types[name], null_share=0) for name in ("k0", "k1")}
        return key | ({"region": self.rng.choice(self.regions)} if self.regions else {})

    def random_row(self, names=None):
        wanted = [column for column in self.columns if names is None or column["name"] in names]
        row = {column["name"]: random_value(self.rng, column["data_type"]) for column in wanted}
        return row | self.rng.choice(self.keys)

    def some_names(self, columns, least):
        return [column["name"] for column in self.rng.sample(columns, self.rng.randint(least, len(columns)))]

    def write(self, columns=None, **fields):
        delete_share = self.rng.choice([0, 0, 0.3, 1]) if self.deletes_alike else 0
        verbs = ["delete" if self.rng.random() < delete_share else "upsert" for _ in range(self.rng.randint(1, 6))]
        writes = [{verb if self.has_key else "append": self.random_row(columns)} for verb in verbs]
        self.same("write", writes=writes, columns=columns, **fields)

    def write_partly(self):
        """Now and then the columns lack the key, or hold the auto-increment column."""
        names = [name for name in self.some_names(self.columns, 0) if name != "serial" or self.rng.random() < 0.1]
        names = list(dict.fromkeys(names + self.key)) if self.rng.random() < 0.95 else ["version"]
        if len(names) not in self.unlike_widths():
            self.write(names)

    def unlike_widths(self):
        if self.engine == "aggregation":
            return [len(self.key)]
        return [len(self.columns)] if self.engine or not self.has_before_images else []

    def overwrite(self):
        self.write(overwrite=True)

    def look_up(self):
        self.same("lookup", keys=[*self.keys, self.random_key()])

    def look_up_by_prefix(self):
        self.same("prefix_lookup", prefix={"k0": self.rng.choice(self.keys)["k0"]})

    def look_up_or_insert(self):
        self.same("lookup", keys=[self.rng.choice(self.keys)], insert=True)

    def scan(self):
        columns = self.some_names(self.columns, 1) if self.rng.random() < 0.5 else None
        self.same("limit_scan", limit=self.rng.choice([1, 3, 1000]), columns=columns, **self.rng.choice(self.places))

    def count(self):
        self.same("row_count")

    def add_column(self):
        column = parse_columns(f"added{self.rng.randrange(3)} {self.rng.choice(VALUE_TYPES)}")[0]
        if self.same("add_column", column=column) is None:
            self.added.append(column)
            self.same("schema")

    def reopen(self):
        self.same("reopen")
        self.columns = self.first_columns + self.added

    def steps(self):
        steps = [self.write] * 6 + [self.scan, self.add_column, self.reopen]
        if self.has_before_images:
            steps.append(self.count)
        if self.has_key:
            steps += [self.write_partly] * 5 + [self.look_up, self.look_up, self.look_up_by_prefix]
        if self.has_key and not self.regions and self.engine in (None, "aggregation"):
            steps.append(self.look_up_or_insert)
        if self.engine == "aggregation":
            steps.append(self.overwrite)
        return steps

    def compare_changelogs(self):
        self.reopen()
        for place in self.places:
            bucket = {"buckets": [place["bucket"]], "partition": place["partition"]}
            [end], [our_end] = self.pair.each("offsets", table=self.name, at="latest", **bucket)
            for offset, columns in ((EARLIEST, None), (end // 2, self.some_names(self.first_columns, 1))):
                start = [place | {"offset": offset}]
                expected = self.drain(self.pair.fluss, start, columns, end)
                assert self.drain(self.pair.ours, start, columns, our_end) == expected
            assert our_end == end

    def drain(self, driver, start, columns, end):
        scanner = driver.subscribe(self.name, start, columns)
        changes = driver.call("poll_to", scanner=scanner, offset=end)
        driver.call("unsubscribe", scanner=scanner)
        return [change | {"timestamp": None} for change in changes]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("shape", SHAPES)
def test_random_rows(pair, table, shape, seed):
    rng = random.Random(f"{shape} {seed}")
    subject = RandomTable(pair, table, rng, SHAPES[shape])
    for step in rng.choices(subject.steps(), k=80):
        step()
    subject.compare_changelogs()
    pair.same("drop_table", table=table)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_catalogue(pair, seed):
    rng = random.Random(seed)
    databases = [f"random{seed}_a", f"random{seed}-B"]
    definitions = [
        definition(),
        definition(key="", buckets=2, comment="a log", custom={"owner": "ada"}),
        definition("id INT, day DATE, region STRING", "region,day,id", "region,day", options={"table.log.ttl": "2 d"}),
        definition("id INT, region STRING", "", "region", "id"),
    ]
    specs = [{"region": "eu"}, {"region": "us"}, {"region": "eu", "day": "2026-01-23"}, {"region": "a.b"}, {"id": "1"}]

    def maybe():
        return rng.random() < 0.4

    for _ in range(400):
        database = rng.choice(databases)
        named, table = {"name": database}, {"table": f"{database}.{rng.choice('xyz')}"}
        choices = [
            (4, "create_database", named | {"if_not_exists": maybe(), "comment": rng.choice([None, "é"])}),
            (1, "drop_database", named | {"if_exists": maybe(), "cascade": maybe()}),
            (1, "database_exists", named),
            (1, "database_info", named),
            (1, "list_tables", {"database": database}),
            (6, "create_table", table | rng.choice(definitions) | {"if_not_exists": maybe()}),
            (1, "drop_table", table | {"if_exists": maybe()}),
            (1, "table_exists", table),
            (2, "table_info", table),
            (1, "custom_properties", table),
            (1, "schema", table | {"schema_id": rng.choice([None, 1, 2])}),
            (1, "add_column", table | {"column": parse_columns(f"{rng.choice(['id', 'more'])} INT")[0]}),
            (1, "alter_options", table | {"options": {"owner": rng.choice("ab")}, "if_exists": maybe()}),
            (1, "alter_options", table | {"reset": [rng.choice(["owner", ENGINE])]}),
            (5, "create_partition", table | {"spec": rng.choice(specs), "if_not_exists": maybe()}),
            (2, "drop_partition", table | {"spec": rng.choice(specs), "if_exists": maybe()}),
            (2, "list_partitions", table | {"spec": rng.choice([None, *specs[:2]])}),
        ]
        [(_, op, fields)] = rng.choices(choices, [weight for weight, _, _ in choices])
        pair.same(op, **fields)
    for database in databases:
        pair.same("drop_database", name=database, if_exists=True, cascade=True)


BAD_DEFINITIONS = {
    "reserved-column": {"columns": "id INT, __offset INT"},
    "nested-key": {"columns": "id ARRAY<INT>"},
    "nested-bucket-key": {"columns": "id ARRAY<INT>", "key": "", "bucket_key": "id"},
    "decimal-partition": {"columns": "id INT, p DECIMAL(4,1)", "key": "id,p", "partition_by": "p"},
    "too-many-buckets": {"buckets": 200_000},
    "too-many-replicas": {"options": {"table.replication.factor": "2"}},
    "no-replicas": {"options": {"table.replication.factor": "0"}},
    "unknown-option": {"options": {"table.colour": "red"}},
    "option-without-prefix": {"options": {"colour": "red"}},
    "bad-duration": {"options": {"table.log.ttl": "soon"}},
    "bad-zstd-level": {"options": {"table.log.arrow.compression.zstd.level": "23"}},
    "indexed-changelog": {"options": {"table.log.format": "indexed"}},
    "future-key-format": {"options": {"table.kv.format-version": "9"}},
    "engine-without-key": {"key": "", "options": {ENGINE: "first_row"}},
    "deletes-without-key": {"key": "", "options": {DELETES: "ignore"}},
    "first-row-with-deletes": {"options": {ENGINE: "first_row", DELETES: "allow"}},
    "no-version-column": {"options": {ENGINE: "versioned"}},
    "missing-version-column": {"options": VERSIONED},
    "text-version-column": {"columns": "id INT, version STRING", "options": VERSIONED},
    "aggregation-with-wal": {"options": {ENGINE: "aggregation"} | WAL},
    "aggregate-of-wrong-type": {"options": {ENGINE: "aggregation"}, "aggregates": {"n": "bool_or"}},
    "auto-partition-without-partitions": {"options": {"table.auto-partition.enabled": "true"}},
}


@pytest.mark.parametrize("case", BAD_DEFINITIONS)
def test_a_bad_definition_gets_the_same_code(pair, table, case):
    assert pair.same("create_table", table=table, **definition(**BAD_DEFINITIONS[case])).code
    assert pair.same("table_exists", table=table) is False


PARTITIONED = {"columns": "id INT, region STRING", "key": "id,region", "partition_by": "region"}
BAD_REQUESTS = {
    "offset-in-the-future": ({}, "offsets", {"buckets": [0], "at": 2**60}),
    "snapshots-of-a-log": ({"key": ""}, "latest_snapshots", {}),
    "snapshots-of-a-partition-of-a-plain-table": ({}, "latest_snapshots", {"partition": "eu"}),
    "snapshots-without-a-partition": (PARTITIONED, "latest_snapshots", {}),
    "missing-snapshot": ({}, "snapshot_metadata", {"bucket": 0, "snapshot": 5}),
    "lease-on-a-log": ({"key": ""}, "acquire_lease", {"lease": "l", "snapshots": [{"bucket": 0, "snapshot": 0}]}),
    "no-lake-snapshot": ({}, "lake_snapshot", {}),
    "reserved-partition": (PARTITIONED, "create_partition", {"spec": {"region": "__eu"}}),
    "long-partition": (PARTITIONED, "create_partition", {"spec": {"region": "x" * 201}}),
    "unknown-option": ({}, "alter_options", {"options": {"table.colour": "red"}}),
    "permanent-option": ({}, "alter_options", {"options": WAL}),
    "existing-column": ({}, "add_column", {"column": parse_columns("n INT")[0]}),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_gets_the_same_code(pair, table, case):
    arguments, op, fields = BAD_REQUESTS[case]
    pair.create(table, **arguments)
    assert pair.same(op, table=table, **fields).code


def test_the_client_cannot_read_early_fractions_from_either_log(pair, table):
    pair.create(table, columns="id INT, at TIMESTAMP(6)")
    row = {"id": 1, "at": "1969-12-31T23:59:59.000001"}
    pair.same("write", table=table, writes=[{"upsert": row}])
    assert pair.same("lookup", table=table, keys=[row]) == [row]
    for driver in (pair.fluss, pair.ours):
        with fails_with(None, saying="IllegalArgumentException"):
            driver.changes(table, 1)


def upsert(columns=None, **row):
    return "write", {"writes": [{"upsert": row}], "columns": columns}


def create(**arguments):
    return "create_table", definition(**arguments)


def add_column(column):
    return "add_column", {"column": parse_columns(column)[0]}


def refused_option(option, value, **arguments):
    return Difference(None, [create(options={option: value}, **arguments)], None, Failed(39))


@dataclass
class Difference:
    """On a table made with `arguments`, if any, the steps agree until the last, which gives `fluss` and `ours`."""

    arguments: dict | None
    steps: list
    fluss: object
    ours: object


ONE = {"id": 1}
LOOK_UP, LOOK_UP_OR_INSERT = ("lookup", {"keys": [ONE]}), ("lookup", {"keys": [ONE], "insert": True})
FIRST_ROW = {"options": {ENGINE: "first_row"}}
SUMS = {"options": {ENGINE: "aggregation"}, "aggregates": {"n": "sum"}}
INTERNAL_ERROR = Failed(-1)

# Each of these is in docs/fluss-compatibility.md.
DIFFERENCES = {
    # Ours says what is wrong.
    "no-buckets": Difference(None, [create(buckets=0)], INTERNAL_ERROR, Failed(15)),
    "unknown-engine": Difference(None, [create(options={ENGINE: "best_row"})], INTERNAL_ERROR, Failed(39)),
    "partial-update-of-first-row": Difference(FIRST_ROW, [upsert(["id"], id=1)], INTERNAL_ERROR, Failed(35)),
    "drop-column": Difference({}, [("alter_table", {"drop": ["n"]})], INTERNAL_ERROR, Failed(56)),
    "add-column-not-null": Difference({}, [add_column("m INT NOT NULL")], INTERNAL_ERROR, Failed(56)),
    "snapshots-of-a-missing-partition": Difference(
        PARTITIONED, [("latest_snapshots", {"partition": "eu"})], INTERNAL_ERROR, Failed(36)
    ),
    "schema-of-a-missing-table": Difference(None, [("schema", {})], Failed(9), Failed(7)),
    # Ours does more.
    "insert-if-missing-with-first-row": Difference(FIRST_ROW, [LOOK_UP_OR_INSERT], INTERNAL_ERROR, [ONE | {"n": None}]),
    "insert-if-missing-in-a-partition": Difference(
        PARTITIONED,
        [
            ("create_partition", {"spec": {"region": "eu"}}),
            ("lookup", {"keys": [{"id": 2, "region": "eu"}], "insert": True}),
        ],
        INTERNAL_ERROR,
        [{"id": 2, "region": "eu"}],
    ),
    "count-with-wal": Difference({"options": WAL}, [upsert(id=1), ("row_count", {})], Failed(15), 1),
    "any-producer-id": Difference(
        {}, [("register_producer", {"producer": "a/b", "offsets": [{"bucket": 0, "offset": 0}]})], Failed(63), "CREATED"
    ),
    "alter-log-ttl": Difference({}, [("alter_options", {"options": {"table.log.ttl": "1 d"}})], Failed(56), None),
    "project-an-added-column": Difference(
        {},
        [upsert(id=1), add_column("m INT"), ("reopen", {}), ("first_change", {"columns": ["m"]})],
        Failed(None),
        ("+I", {"m": None}),
    ),
    # Ours gives other rows or changes.
    "delete-with-auto-increment": Difference(
        {"auto_increment": "n"},
        [upsert(["id"], id=1), ("write", {"writes": [{"delete": ONE}], "columns": ["id"]}), LOOK_UP],
        [ONE | {"n": 1}],
        [None],
    ),
    "every-column-listed-with-wal": Difference(
        {"options": WAL},
        [upsert(["id", "n"], id=1, n=2), ("first_change", {})],
        ("+I", ONE | {"n": 2}),
        ("+U", ONE | {"n": 2}),
    ),
    "every-column-listed-with-first-row": Difference(FIRST_ROW, [upsert(["id", "n"], id=1)], INTERNAL_ERROR, None),
    "key-only-update-of-an-aggregate": Difference(
        SUMS, [upsert(id=1), upsert(["id"], id=1), ("offsets", {"buckets": [0], "at": "latest"})], [3], [2]
    ),
    "overflow": Difference(SUMS, [upsert(id=1, n=2**31 - 1), upsert(id=1, n=1)], None, INTERNAL_ERROR),
    # Ours refuses what it does not implement.
    "old-key-format": refused_option("table.kv.format-version", "1"),
    "iceberg-keys": refused_option("table.datalake.format", "iceberg"),
    "version-column-without-its-engine": refused_option("table.merge-engine.versioned.ver-column", "n"),
    "over-4096-buckets": Difference(None, [create(buckets=4097, **PARTITIONED)], None, Failed(49)),
}
# What the random histories may meet.
OTHER_CODES = {
    (each.steps[-1][0], each.fluss.code, each.ours.code)
    for each in DIFFERENCES.values()
    if isinstance(each.fluss, Failed) and isinstance(each.ours, Failed)
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_deliberate_difference(pair, table, name):
    difference = DIFFERENCES[name]
    if difference.arguments is not None:
        pair.create(table, **difference.arguments)
    *shared, (last_op, last_fields) = difference.steps
    for op, fields in shared:
        assert not isinstance(pair.same(op, table=table, **fields), Failed)
    assert pair.each(last_op, table=table, **last_fields) == (difference.fluss, difference.ours)


def test_only_ours_hashes_as_paimon_unasked(pair, table):
    pair.same("create_table", table=table, **definition() | {"options": {}})
    fluss, ours = pair.each("table_info", table=table)
    assert "table.datalake.format" not in fluss["options"]
    assert ours == fluss | {"options": fluss["options"] | PAIMON_HASHING}
