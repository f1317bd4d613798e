"""The driver for `pyfluss`. compat/README.md has the protocol; each public method of `Session` is an operation."""

import asyncio
import json
import os
import queue
import sys
import threading
from dataclasses import dataclass, field
from typing import Any

import fluss
import pyarrow as pa
from values import from_row, to_field, to_row

Row = dict[str, Any]
# What pyfluss gives as the code of an error that did not come from the server.
CLIENT_ERROR = -2


def path_of(table: str) -> fluss.TablePath:
    return fluss.TablePath(*table.split(".", 1))


@dataclass
class Table:
    handle: fluss.FlussTable
    # By target columns.
    writers: dict[tuple[str, ...], Any] = field(default_factory=dict)

    def fields(self, columns: list[str] | None = None) -> list[pa.Field]:
        schema = self.handle.arrow_schema
        return [schema.field(name) for name in columns or schema.names]

    def key_fields(self) -> list[pa.Field]:
        return self.fields(self.handle.get_table_info().get_primary_keys())

    def scan(self, columns: list[str] | None) -> fluss.TableScan:
        # Without this, pyfluss fails on rows from before a column was added.
        scan = self.handle.new_scan().with_fixed_schema(True)
        return scan.project_by_name(columns) if columns else scan

    def writer(self, columns: list[str] | None) -> Any:
        target = tuple(columns or ())
        if target not in self.writers:
            builder: Any = self.handle.new_upsert() if self.handle.has_primary_key() else self.handle.new_append()
            self.writers[target] = (builder.partial_update_by_name(columns) if columns else builder).create_writer()
        return self.writers[target]


@dataclass
class Scanner:
    log: fluss.LogScanner
    fields: list[pa.Field]
    partitions: dict[int | None, str] = field(default_factory=dict)


class Session:
    async def connect(
        self, bootstrap: str, user: str | None = None, password: str = "", idempotence: bool = True
    ) -> None:
        vars(self).clear()
        config = fluss.Config({"bootstrap.servers": bootstrap})
        config.writer_enable_idempotence = idempotence
        if user is not None:
            config.security_protocol = "sasl"
            config.security_sasl_username, config.security_sasl_password = user, password
        self.connection = await fluss.FlussConnection.create(config)
        self.admin = self.connection.get_admin()
        self.tables: dict[str, Table] = {}
        self.scanners: list[Scanner | None] = []

    async def _open(self, table: str) -> Table:
        if table not in self.tables:
            self.tables[table] = Table(await self.connection.get_table(path_of(table)))
        return self.tables[table]

    async def _partitions(self, table: str) -> dict[str, int]:
        infos = await self.admin.list_partition_infos(path_of(table))
        return {info.partition_name: info.partition_id for info in infos}

    async def create_database(self, name: str, comment: str | None = None, if_not_exists: bool = False) -> None:
        await self.admin.create_database(name, fluss.DatabaseDescriptor(comment), if_not_exists)

    async def drop_database(self, name: str, if_exists: bool = False, cascade: bool = False) -> None:
        await self.admin.drop_database(name, if_exists, cascade)

    async def list_databases(self) -> list[str]:
        return await self.admin.list_databases()

    async def database_exists(self, name: str) -> bool:
        return await self.admin.database_exists(name)

    async def database_info(self, name: str) -> Row:
        return {"comment": (await self.admin.get_database_info(name)).get_database_descriptor().comment}

    async def create_table(
        self,
        table: str,
        columns: list[Row],
        key: list[str],
        partition_by: list[str],
        bucket_key: list[str],
        options: dict[str, str],
        buckets: int | None = None,
        auto_increment: str | None = None,
        comment: str | None = None,
        if_not_exists: bool = False,
    ) -> None:
        if any("agg" in column for column in columns):
            raise ValueError("pyfluss cannot declare an aggregate")
        fields = pa.schema([to_field(column["name"], column["data_type"]) for column in columns])
        optional: Row = {"bucket_count": buckets, "comment": comment}
        descriptor = fluss.TableDescriptor(
            fluss.Schema(fields, key or None, auto_increment),
            partition_keys=partition_by,
            bucket_keys=bucket_key,
            properties=options,
            **{name: value for name, value in optional.items() if value is not None},
        )
        await self.admin.create_table(path_of(table), descriptor, if_not_exists)

    async def drop_table(self, table: str, if_exists: bool = False) -> None:
        self.tables.pop(table, None)
        await self.admin.drop_table(path_of(table), if_exists)

    async def list_tables(self, database: str) -> list[str]:
        return await self.admin.list_tables(database)

    async def table_exists(self, table: str) -> bool:
        return await self.admin.table_exists(path_of(table))

    async def table_info(self, table: str) -> Row:
        info = await self.admin.get_table_info(path_of(table))
        return {
            "columns": info.get_column_names(),
            "key": info.get_primary_keys(),
            "partition_by": info.get_partition_keys(),
            "bucket_key": info.get_bucket_keys(),
            "buckets": info.num_buckets,
            "options": info.get_properties(),
            "comment": info.comment,
            "schema_id": info.schema_id,
        }

    async def create_partition(self, table: str, spec: dict[str, str], if_not_exists: bool = False) -> None:
        await self.admin.create_partition(path_of(table), spec, if_not_exists)

    async def drop_partition(self, table: str, spec: dict[str, str], if_exists: bool = False) -> None:
        await self.admin.drop_partition(path_of(table), spec, if_exists)

    async def list_partitions(self, table: str) -> list[str]:
        return list(await self._partitions(table))

    async def reopen(self, table: str) -> None:
        self.tables.pop(table, None)
        await self._open(table)

    async def write(self, table: str, writes: list[dict[str, Row]], columns: list[str] | None = None) -> None:
        opened = await self._open(table)
        writer, fields, key_fields = opened.writer(columns), opened.fields(columns), opened.key_fields()
        outcomes = [
            getattr(writer, verb)(to_row(row, key_fields if verb == "delete" else fields))
            for write in writes
            for verb, row in write.items()
        ]
        try:
            await writer.flush()
        finally:
            # A write's own error comes first, as it has the code.
            for outcome in outcomes:
                await outcome.wait()

    async def lookup(self, table: str, keys: list[Row]) -> list[Row | None]:
        """A lookuper serves one key at a time, so each key gets its own, and the client can batch them."""
        opened = await self._open(table)
        fields, key_fields = opened.fields(), opened.key_fields()

        async def look_up(key: Row) -> Row | None:
            row = await opened.handle.new_lookup().create_lookuper().lookup(to_row(key, key_fields))
            return from_row(row, fields) if row else None

        # The client can forget a partition that it learns of at the same time as another, and then finds no row.
        partition_by = opened.handle.get_table_info().get_partition_keys()
        one_of_each = {repr([key[name] for name in partition_by]): key for key in keys}
        if len(one_of_each) > 1:
            for key in one_of_each.values():
                await look_up(key)
        return await asyncio.gather(*map(look_up, keys))

    async def prefix_lookup(self, table: str, prefix: Row) -> list[Row]:
        opened = await self._open(table)
        lookuper = opened.handle.new_lookup().lookup_by(list(prefix)).create_lookuper()
        rows = await lookuper.lookup(to_row(prefix, opened.fields(list(prefix))))
        return [from_row(row, opened.fields()) for row in rows]

    async def limit_scan(
        self, table: str, bucket: int, limit: int, partition: str | None = None, columns: list[str] | None = None
    ) -> list[Row]:
        opened = await self._open(table)
        table_id = opened.handle.get_table_info().table_id
        if partition is None:
            place = fluss.TableBucket(table_id, bucket)
        else:
            place = fluss.TableBucket.with_partition(table_id, (await self._partitions(table))[partition], bucket)
        found = await opened.scan(columns).limit(limit).create_bucket_batch_scanner(place).to_arrow()
        return [from_row(row, found.schema) for row in found.to_pylist()]

    async def offsets(self, table: str, buckets: list[int], at: str | int, partition: str | None = None) -> list[int]:
        spec = fluss.OffsetSpec.timestamp(at) if isinstance(at, int) else getattr(fluss.OffsetSpec, at)()
        if partition is None:
            found = await self.admin.list_offsets(path_of(table), buckets, spec)
        else:
            found = await self.admin.list_partition_offsets(path_of(table), partition, buckets, spec)
        return [found[bucket] for bucket in buckets]

    async def subscribe(self, table: str, columns: list[str] | None = None, **keywords: list[Row]) -> int:
        opened = await self._open(table)
        scanner = Scanner(await opened.scan(columns).create_log_scanner(), opened.fields(columns))
        for start in keywords["from"]:
            if start.get("partition") is None:
                scanner.log.subscribe(start["bucket"], start["offset"])
            else:
                partition_id = (await self._partitions(table))[start["partition"]]
                scanner.partitions[partition_id] = start["partition"]
                scanner.log.subscribe_partition(partition_id, start["bucket"], start["offset"])
        self.scanners.append(scanner)
        return len(self.scanners) - 1

    async def poll(self, scanner: int, timeout_ms: int) -> list[Row]:
        if not (polled := self.scanners[scanner]):
            raise ValueError("the scanner is closed")
        return [
            {
                "partition": polled.partitions.get(bucket.partition_id),
                "bucket": bucket.bucket_id,
                "offset": record.offset,
                "timestamp": record.timestamp,
                "op": record.change_type.short_string(),
                "row": from_row(record.row, polled.fields),
            }
            for bucket, records in (await polled.log.poll(timeout_ms)).items()
            for record in records
        ]

    async def unsubscribe(self, scanner: int) -> None:
        self.scanners[scanner] = None


async def answer(session: Session, request: Row) -> Row:
    try:
        return {"ok": await getattr(session, request.pop("op"))(**request)}
    except fluss.FlussError as error:
        code = None if error.error_code == CLIENT_ERROR else error.error_code
        return {"error": {"code": code, "message": error.message}}
    except Exception as error:  # noqa: BLE001 (every failure is an answer)
        return {"error": {"code": None, "message": repr(error)}}


def main() -> None:
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    # A thread of its own sees the input end even while a request hangs.
    def read_requests() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)

    threading.Thread(target=read_requests, daemon=True).start()
    session = Session()
    with asyncio.Runner() as runner:
        for line in iter(requests.get, None):
            print(json.dumps(runner.run(answer(session, json.loads(line)))), flush=True)


if __name__ == "__main__":
    main()
