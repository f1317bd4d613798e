"""A table of flights, partitioned by day, whose old days live in the lake; and three ways to correct a row in it."""

import csv
import gzip
import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from support.cluster import Cluster
from support.driver import Driver, Row
from support.waiting import wait_for
from support.wire import Connection, bucket_of, code_of, encode_key, encode_row, kv_batch, kv_record, rows_of

TABLE = "fluss.flights"
COLUMNS = "dt STRING, carrier STRING, flight INT, origin STRING, dest STRING, tailnum STRING, air_time INT"
NAMES = [column.split()[0] for column in COLUMNS.split(",")]
KEY = NAMES[:4]
BUCKETS = 2
HISTORICAL = "__historical__"
OPTIONS = {
    "table.auto-partition.enabled": "true",
    "table.auto-partition.num-retention": "7",
    "table.datalake.enabled": "true",
    # Only `lake sync` starts a round.
    "table.datalake.freshness": "1h",
    "table.datalake.historical-partition.enabled": "true",
}


def generate(days: Iterable[str], per_day: int) -> list[Row]:
    generator = random.Random(2013)
    return [
        {
            "dt": day,
            "carrier": generator.choice(["UA", "AA", "B6", "9E"]),
            "flight": flight,
            "origin": generator.choice(["EWR", "JFK", "LGA"]),
            "dest": generator.choice(["IAH", "MIA", "ORD", "SFO"]),
            "tailnum": None if generator.random() < 0.1 else f"N{generator.randrange(10_000, 99_999)}",
            "air_time": None if generator.random() < 0.1 else generator.randrange(20, 700),
        }
        for day in days
        for flight in generator.sample(range(1, 8500), per_day)
    ]


def load(cluster: Cluster, rows: Sequence[Row], file: Path) -> None:
    with gzip.open(file, "wt", newline="") as text:
        cells = (["NA" if row[name] is None else row[name] for name in NAMES] for row in rows)
        csv.writer(text).writerows([NAMES, *cells])
    shape = ["--columns", COLUMNS, "--key", ",".join(KEY), "--partition-by", "dt", "--buckets", BUCKETS]
    cluster.cli("load", TABLE, file, *shape, *(f"--option={key}={value}" for key, value in OPTIONS.items()))


def sync(cluster: Cluster) -> None:
    """Returns once the lake has everything, and the servers keep no historical row."""
    cluster.cli("lake", "sync", TABLE)
    wait_for(
        "local historical rows to go", lambda: cluster.cli("lake", "status", TABLE)[0]["local_historical_rows"] == 0
    )


def read_lake(cluster: Cluster) -> list[Row]:
    # Slow to import, so only the tests that read a lake pay for it.
    from pypaimon import CatalogFactory

    folder = Path(cluster.cli("table", "describe", TABLE)[0]["lake_path"])
    table = CatalogFactory.create({"warehouse": str(folder.parents[1])}).get_table(f"fluss.{folder.name}")
    builder = table.new_read_builder()
    return in_order(builder.new_read().to_arrow(builder.new_scan().plan().splits()).to_pylist())


def key_of(row: Row) -> tuple[str | int, ...]:
    return tuple(row[name] for name in KEY)


def in_order(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=key_of)


class Editor:
    """A way to reach rows. `write` is a partial update if the row lacks columns."""

    def write(self, row: Row) -> None:
        raise NotImplementedError

    def delete(self, row: Row) -> None:
        raise NotImplementedError

    def check(self, keys: Sequence[Row], expected: Sequence[Row | None]) -> None:
        raise NotImplementedError


class CommandLine(Editor):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster

    def write(self, row: Row) -> None:
        self.cluster.cli("put", TABLE, json.dumps(row), *(["--partial"] if list(row) != NAMES else []))

    def delete(self, row: Row) -> None:
        self.cluster.cli("delete", TABLE, *(f"{name}={row[name]}" for name in KEY))

    def check(self, keys: Sequence[Row], expected: Sequence[Row | None]) -> None:
        for key, row in zip(keys, expected, strict=True):
            done = self.cluster.run("get", TABLE, *(f"{name}={key[name]}" for name in KEY))
            assert (done.returncode, json.loads(done.stdout or "null")) == (0 if row else 1, row), done


class Client(Editor):
    def __init__(self, driver: Driver) -> None:
        self.driver = driver

    def write(self, row: Row) -> None:
        self.driver.upsert(TABLE, [row], columns=list(row) if list(row) != NAMES else None)

    def delete(self, row: Row) -> None:
        self.driver.delete(TABLE, [row])

    def check(self, keys: Sequence[Row], expected: Sequence[Row | None]) -> None:
        found = self.driver.lookup(TABLE, keys)
        assert found == list(expected), f"the {self.driver.name} client found {found}, not {expected}"


class Wire(Editor):
    """Addresses the shared partition, and gives the day as `original_partition_name`."""

    def __init__(self, cluster: Cluster) -> None:
        self.bootstrap = cluster.bootstrap
        with Connection(self.bootstrap) as connection:
            self.table_id, self.partition_id = connection.table_id(TABLE), connection.partition_id(TABLE, HISTORICAL)

    def locate(self, row: Row) -> tuple[Connection, bytes, int]:
        """A connection to the row's leader, its key and its bucket."""
        key = encode_key(*key_of(row)[1:])
        bucket = bucket_of(key, BUCKETS)
        with Connection(self.bootstrap) as connection:
            return Connection(wait_for("a leader", lambda: connection.leader(TABLE, bucket, HISTORICAL))), key, bucket

    def put(self, row: Row, day: str | None, delete: bool = False) -> int:
        """Gives the error code."""
        connection, key, bucket = self.locate(row)
        batch = kv_batch([kv_record(key, b"" if delete else encode_row(*map(row.get, NAMES)))])
        targets = [NAMES.index(name) for name in row] if list(row) != NAMES else []
        with connection:
            result = connection.put(self.table_id, batch, bucket, self.partition_id, day, targets)
        assert result[7] == ([day.encode()] if day is not None else []), f"{result} does not echo {day}"
        return code_of(result)

    def write(self, row: Row) -> None:
        assert (code := self.put(row, row["dt"])) == 0, f"code {code}"

    def delete(self, row: Row) -> None:
        assert (code := self.put(row, row["dt"], delete=True)) == 0, f"code {code}"

    def check(self, keys: Sequence[Row], expected: Sequence[Row | None]) -> None:
        for wanted, row in zip(keys, expected, strict=True):
            connection, key, bucket = self.locate(wanted)
            with connection:
                result = connection.lookup(self.table_id, [key], bucket, self.partition_id, wanted["dt"])
            assert result[6] == [wanted["dt"].encode()], f"{result} does not echo the day"
            assert rows_of(result) == [encode_row(*row.values()) if row else None], f"{result} is not {row}"
