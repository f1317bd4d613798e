"""Days past their retention live in a Paimon table, which `pypaimon` reads, and stay writable."""

import datetime as dt
import json
import shutil

from support import flights
from support.cluster import COORDINATOR, tabletd
from support.flights import HISTORICAL, KEY, TABLE, Client, CommandLine, Wire, in_order, key_of, read_lake, sync
from support.waiting import wait_for
from support.wire import Api, Connection, table_path

OLD_DAYS = [f"2013{month:02}{day:02}" for month in (1, 6, 12) for day in (1, 15, 28)]


def recent_day():
    return f"{dt.datetime.now(dt.UTC) - dt.timedelta(days=2):%Y%m%d}"


def historical_changes(cluster):
    changes = [change for change in cluster.cli("changes", TABLE) if change["historical"]]
    assert all(change["partition"] == change["row"]["dt"] for change in changes)
    return sorted(changes, key=lambda change: (change["bucket"], change["offset"]))


def test_a_loaded_file_moves_to_the_lake(start_cluster, tmp_path):
    cluster, live_day = start_cluster(), recent_day()
    rows = in_order(flights.generate([*OLD_DAYS, live_day], per_day=200))
    flights.load(cluster, rows, tmp_path / "flights.csv.gz")

    # The table's first round of tiering may take any of the load, so a row is written until one stays.
    def has_local_rows():
        cluster.cli("put", TABLE, json.dumps(rows[0]))
        return cluster.cli("lake", "status", TABLE)[0]["local_historical_rows"] > 0

    wait_for("a local historical row", has_local_rows)

    sync(cluster)
    assert read_lake(cluster) == rows
    assert in_order(cluster.cli("scan", TABLE)) == rows
    assert in_order(cluster.cli("scan", TABLE, "--partition", OLD_DAYS[0])) == rows[:200]
    states = {partition["name"]: partition["state"] for partition in cluster.cli("partition", "list", TABLE)}
    assert states[live_day] == "live"
    assert all(states.get(day) != "live" for day in OLD_DAYS)
    with Connection(cluster.bootstrap) as connection:
        snapshot = connection.call(Api.GET_LAKE_SNAPSHOT, {1: table_path(TABLE)})
    assert snapshot[2] == [cluster.cli("lake", "status", TABLE)[0]["snapshot"]]


def test_the_lake_equals_the_table_after_every_disk_is_lost(start_cluster, tmp_path):
    cluster, days = start_cluster(servers=3, settings=["log.upload-interval=1h"]), [OLD_DAYS[0], recent_day()]
    rows = flights.generate(days, per_day=40)
    kept, late = in_order(rows[:60]), rows[60:]
    flights.load(cluster, kept, tmp_path / "flights.csv.gz")
    sync(cluster)
    # A restore has the leaders upload what they have.
    cluster.cli("table", "restore", TABLE, "--at", "0s", "--as", "copy")
    cluster.put(TABLE, late)
    sync(cluster)
    assert read_lake(cluster) == in_order(rows)

    cluster.cli("backup")
    for node in cluster.nodes.values():
        node.kill()
        shutil.rmtree(node.home / "data")
    places = ["--dir", cluster.nodes[COORDINATOR].home / "data", "--remote", cluster.remote]
    assert tabletd("restore", "--id", 1, "--servers-lost", *places).returncode == 0
    for node in cluster.nodes.values():
        node.start()
    cluster.wait_green()
    sync(cluster)
    assert read_lake(cluster) == in_order(cluster.cli("scan", TABLE)) == kept


def test_a_row_sent_under_the_wrong_name_is_refused(start_cluster, tmp_path):
    cluster = start_cluster()
    old, live = rows = flights.generate([OLD_DAYS[0], recent_day()], per_day=1)
    flights.load(cluster, rows, tmp_path / "flights.csv.gz")
    wire = Wire(cluster)
    for row, day in [(old, None), (old, ""), (old, OLD_DAYS[1]), (old | {"dt": "2013"}, "2013"), (live, live["dt"])]:
        assert wire.put(row | {"dest": "BAD"}, day) == 43, day
    assert in_order(cluster.cli("scan", TABLE)) == rows


class Corrections:
    """Corrects rows in every way at hand, and keeps what the table and its changelog must then hold."""

    def __init__(self, cluster, editors, rows):
        self.cluster, self.editors = cluster, editors
        self.rows = {key_of(row): row for row in rows}
        self.touched, self.changelog = {}, []
        self.last_loaded = {change["bucket"]: change["offset"] for change in historical_changes(cluster)}

    def note(self, row, new):
        old = self.rows.pop(key_of(row), None)
        self.touched[key_of(row)] = row
        if new:
            self.rows[key_of(row)] = new
        self.changelog += [("-U", old), ("+U", new)] if old and new else [("-D", old)] if old else [("+I", new)]

    def apply(self, rows, mark):
        """Each editor updates one of the rows, partly updates the next and deletes a third."""
        for number, editor in enumerate(self.editors):
            updated, patched, deleted = rows[3 * number : 3 * number + 3]
            whole = updated | {"dest": mark, "tailnum": None}
            editor.write(whole)
            self.note(updated, whole)
            patch = {name: patched[name] for name in KEY} | {"tailnum": mark}
            editor.write(patch)
            self.note(patched, self.rows.get(key_of(patched), dict.fromkeys(patched)) | patch)
            editor.delete(deleted)
            self.note(deleted, None)

    def check(self, editors):
        for editor in editors:
            editor.check(list(self.touched.values()), [self.rows.get(key) for key in self.touched])
        changes = [c for c in historical_changes(self.cluster) if c["offset"] > self.last_loaded[c["bucket"]]]
        seen = [(change["op"], change["row"]) for change in changes]
        assert sorted(seen, key=lambda c: key_of(c[1])) == sorted(self.changelog, key=lambda c: key_of(c[1]))


def correct_across_a_failover(cluster, driver, rows):
    """`rows` are those of the table, and the lake has them all."""
    editors = [CommandLine(cluster), Wire(cluster), Client(driver)]
    corrections, old_rows = Corrections(cluster, editors, rows), [row for row in rows if row["dt"] < "2014"]
    chosen = old_rows[:: len(old_rows) // 18][:18]
    corrections.apply(chosen[:9], "ONE")
    corrections.check(editors)

    def leaders():
        return [bucket["leader"] for bucket in cluster.cli("buckets", TABLE) if bucket["partition"] == HISTORICAL]

    cluster.wait_green()
    victim = leaders()[0]
    cluster.nodes[victim].kill()
    wait_for("new leaders", lambda: not {victim, None} & set(leaders()))
    corrections.check(editors[:1])
    # Lookups in the Rust client and pyfluss keep going to the old leader, which forwards them once it is back.
    cluster.nodes[victim].start()
    cluster.wait_green()
    corrections.check(editors[1:])

    corrections.apply(chosen[9:], "TWO")
    # Old values now come from what the new leader replayed, and a partial update meets a deleted row.
    corrections.apply(chosen[1:9] + chosen[:1], "THREE")
    corrections.check(editors)

    sync(cluster)
    assert read_lake(cluster) == in_order(corrections.rows.values())
    corrections.check(editors)


def test_old_rows_can_be_corrected_before_and_after_a_failover(client_name, connect, cluster, tmp_path):
    rows = flights.generate([*OLD_DAYS, recent_day()], per_day=20)
    flights.load(cluster, rows, tmp_path / "flights.csv.gz")
    sync(cluster)
    correct_across_a_failover(cluster, connect(client_name, cluster.bootstrap), rows)
