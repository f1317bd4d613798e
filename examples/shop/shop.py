"""A shop that never sells more than it has, and a cache of its table. See README.md."""

import argparse
import itertools
import sqlite3
import time
import uuid
from collections.abc import Iterator
from typing import Any

import grpc
from tabletd.v1 import common_pb2, tables_pb2, tables_pb2_grpc

TABLE = "shop"
# The row with this in place of an order holds the stock.
STOCK = "stock"
ATTEMPTS = 600
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)
OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


class Cluster:
    def __init__(self, addresses: list[str]) -> None:
        self.servers = itertools.cycle(tables_pb2_grpc.TablesStub(grpc.insecure_channel(a, OPTIONS)) for a in addresses)

    def attempts(self) -> Iterator[Any]:
        """Any server will do, so each attempt goes to the next."""
        for server in itertools.islice(self.servers, ATTEMPTS):
            yield server
            time.sleep(0.1)
        raise TimeoutError("the cluster does not answer")

    def call(self, method: str, request: Any) -> Any:
        """Repeats the same request until it has a final answer."""
        for server in self.attempts():
            try:
                reply = getattr(server, method)(request, timeout=30)
                if not any(outcome.error.retriable for outcome in getattr(reply, "outcomes", [])):
                    return reply
            except grpc.RpcError as error:
                if error.code() not in PASSING:
                    raise
        raise AssertionError("the attempts end with an error")


def row(sku: str, order: str, units: int) -> dict[str, Any]:
    return {"values": {"sku": {"string_value": sku}, "order": {"string_value": order}, "units": {"int_value": units}}}


def sell(cluster: Cluster, sku: str) -> None:
    """Places orders for one unit each, until none is left."""
    writer_id = cluster.call("InitWriter", tables_pb2.InitWriterRequest()).writer_id
    # A guess will do, since a condition that fails returns the row.
    left = 1
    for sequence in itertools.count():
        order = uuid.uuid4().hex
        unchanged = [{"column": "units", "operator": "EQUAL", "value": {"int_value": left}}]
        mutations = [{"row": row(sku, STOCK, left - 1), "if_all": unchanged}, {"row": row(sku, order, 1)}]
        writer = {"id": writer_id, "sequence": sequence}
        request = tables_pb2.WriteRequest(
            table=TABLE, mutations=mutations, writer=writer, atomic=True, return_rows=True
        )
        stock = cluster.call("Write", request).outcomes[0]
        if stock.ok:
            print(f"sold {order}\n", end="", flush=True)
        elif stock.error.code != common_pb2.CONDITION_FAILED:
            raise RuntimeError(stock.error.message)
        left = stock.row.values["units"].int_value
        if left == 0:
            return


def apply(db: sqlite3.Connection, reply: Any) -> None:
    """The rows and their cursor are saved together, so a crash neither skips nor repeats a change."""
    with db:
        for change in reply.changes:
            values = change.row.values
            key = (values["sku"].string_value, values["order"].string_value)
            if change.op in (change.INSERT, change.UPDATE_AFTER):
                db.execute("INSERT INTO shop VALUES (?, ?, ?)", (*key, values["units"].int_value))
            else:
                db.execute("DELETE FROM shop WHERE sku = ? AND order_id = ?", key)
        db.execute("REPLACE INTO feed VALUES (1, ?)", (reply.cursor,))


def cache(cluster: Cluster, path: str, follow: bool) -> None:
    db = sqlite3.connect(path)
    db.execute("CREATE TABLE IF NOT EXISTS shop (sku, order_id, units, PRIMARY KEY (sku, order_id))")
    db.execute("CREATE TABLE IF NOT EXISTS feed (id PRIMARY KEY, cursor)")
    for server in cluster.attempts():
        (cursor,) = db.execute("SELECT cursor FROM feed").fetchone() or ("",)
        try:
            for reply in server.Changes(
                tables_pb2.ChangesRequest(table=TABLE, snapshot=True, follow=follow, cursor=cursor)
            ):
                apply(db, reply)
            return
        except grpc.RpcError as error:
            if error.code() not in PASSING:
                raise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", default="127.0.0.1:9120", help="addresses, with commas between them")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("sell").add_argument("sku")
    caching = commands.add_parser("cache")
    caching.add_argument("file")
    caching.add_argument("--follow", action="store_true")
    args = parser.parse_args()
    cluster = Cluster(args.servers.split(","))
    if args.command == "sell":
        sell(cluster, args.sku)
    else:
        cache(cluster, args.file, args.follow)


if __name__ == "__main__":
    main()
