"""Each feature of the new format level, on the tables that the release made."""

import json
import re
import time
from pathlib import Path

from cluster import CommandLine, wait_until
from tables import LAKE, Row, Tables, check_same, lake_rows


class Features:
    def __init__(self, cli: CommandLine, old_cli: CommandLine, tables: Tables, remote: Path) -> None:
        self.cli, self.old_cli, self.tables, self.remote = cli, old_cli, tables, remote

    def rows(self, table: str) -> list[Row]:
        return list(self.tables.expected[table].values())

    def check_all(self) -> None:
        for table in list(self.tables.expected):
            self.read_in_every_way(table)
            self.undo(table)
        self.write_on_conditions()
        self.undrop_partitions()
        self.alter()
        self.grant_rights()
        self.cli.run("drain 1 --leaders-only")
        self.cli.run("drain 1 --leaders-only --cancel")
        assert any(self.remote.glob("tables/*/*/*/log/*.log")), "no log has been uploaded"
        self.tables.check_with(self.cli)

    def read_in_every_way(self, table: str) -> None:
        cli, rows, work = self.cli, self.rows(table), self.tables.work
        for resumed in [f"--cursor-file {work / table}.cursor", "--consumer mirror"]:
            feed = f"changes {table} --snapshot {resumed}"
            check_same(feed, [change["row"] for change in cli.run(feed)], rows)
            assert cli.run(feed) == [], feed
        ids = [{"id": row["id"]} for row in rows if row["id"] >= 1]
        check_same(f"a filter on {table}", cli.run(f"scan {table} --columns id --where id>=1"), ids)
        check_same(f"the pages of {table}", self.read_in_pages(table, len(rows) // 3 + 1), rows)
        cli.run(f"export {table} {work / table}.jsonl")
        cli.run(f"load {table}_loaded {work / table}.jsonl")
        check_same(f"the export of {table}", cli.run(f"scan {table}_loaded"), rows)
        cli.run(f"table drop {table}_loaded --purge")

    def read_in_pages(self, table: str, limit: int) -> list[Row]:
        rows: list[Row] = []
        resume = ""
        for _ in range(5):
            page = self.cli.attempt(f"scan {table} --limit {limit}{resume}")
            assert page.returncode == 0, page
            rows += map(json.loads, page.stdout.splitlines())
            token = re.search(r" --page-token \S+", page.stderr)
            if not token:
                return rows
            resume = token[0]
        raise AssertionError(f"the pages of {table} do not end")

    def undo(self, table: str) -> None:
        cli = self.cli
        cli.run(f"table restore {table} --at {time.time_ns() // 1_000_000} --as {table}_copy")
        check_same(f"the copy of {table}", cli.run(f"scan {table}_copy"), self.rows(table))
        cli.run(f"table drop {table}_copy --purge")
        cli.run(f"table rename {table} {table}_away")
        cli.run(f"table drop {table}_away")
        cli.run(f"table undrop {table}_away --as {table}")
        check_same(f"{table}, brought back,", cli.run(f"scan {table}"), self.rows(table))

    def write_on_conditions(self) -> None:
        cli, expected, day = self.cli, self.tables.expected, self.tables.retired_days[0]
        take = f"put stock --partial --atomic --if count={expected['stock'][1]['count']}"
        cli.run(take, json.dumps({"id": 1, "count": -1}))
        assert cli.attempt(take, json.dumps({"id": 1, "count": -2})).returncode == 1
        expected["stock"][1]["count"] = -1
        assert [change["op"] for change in cli.run("changes stock --consumer mirror")] == ["-U", "+U"]

        expected["days"][1, day]["total"] += 1
        late = json.dumps({"id": 1, "total": 1, "day": day})
        assert cli.run("put days --if-present --returning", late) == [expected["days"][1, day]]

    def undrop_partitions(self) -> None:
        for table, partition in [("visits", "north"), ("shop.orders", "2026-01-23")]:
            self.cli.run(f"partition drop {table} {partition}")
            self.cli.run(f"partition undrop {table} {partition}")

    def alter(self) -> None:
        cli = self.cli
        cli.run(f"table alter visits {LAKE} --option table.statistics.columns=*")
        check_same("the lake of a log table", lake_rows(cli, "visits"), self.rows("visits"))

        cli.run("table alter shop.orders --buckets 3")
        orders = {(key, "new"): {"id": key, "item": "new", "day": "2026-01-24"} for key in range(9)}
        self.tables.put(cli, "shop.orders", orders)
        assert len(cli.run("buckets shop.orders")) == 4
        assert "upgrade this client" in self.old_cli.refusal("scan shop.orders")

        options = [
            "min-in-sync-replicas=3",
            "log.tiered.local-segments=1",
            "log.local-ttl=1h",
            "delete.behavior=IGNORE",
        ]
        cli.run("table alter firsts " + " ".join(f"--option table.{option}" for option in options))
        cli.run("delete firsts id=1")
        cli.run("table alter days --option fields.seen.agg=rbm32 --add-column", "seen BYTES")

    def grant_rights(self) -> None:
        self.cli.run("user add clerk", stdin="a password")
        self.cli.run("acl add clerk READ cluster.shop")
        login = {"TABLETD_USER": "clerk", "TABLETD_PASSWORD": "a password"}
        clerk = CommandLine(self.cli.build, self.cli.environment | login)
        wait_until("the clerk to be let in", lambda: clerk.attempt("scan shop.orders").returncode == 0)
        assert "DESCRIBE" in clerk.refusal("scan stock")
