"""Upgrades a cluster under load, as docs/testing.md describes. `make upgrade-test` runs it.

Usage: main.py RELEASED_BINARY NEW_BINARY
"""

import json
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import features
import tables
import traffic
from cluster import PATIENCE_S, Build, Cluster, CommandLine, Node, wait_until

OLD_LEVEL, NEW_LEVEL = 1, 2
RAISE = f"format-level --raise-to {NEW_LEVEL}"
# It stands for the features that need the new level.
DROP_FROM_LAKE = "partition drop regions south --from-lake"
LAKE_TABLES = tables.LAKE_TABLES + traffic.LAKE_TABLES


class Upgrade:
    def __init__(self, old: Build, new: Build, work: Path, cleanup: ExitStack) -> None:
        self.old, self.new = old, new
        self.cluster = Cluster(work, old)
        self.old_cli = self.cluster.command_line(old)
        self.new_cli = self.cluster.command_line(new)
        cleanup.callback(self.cluster.kill)
        self.cluster.found()
        self.tables = tables.Tables(self.old_cli, work)
        regions = f"table create regions --key id,region --partition-by region {tables.LAKE} --columns"
        self.old_cli.run(regions, "id INT, region STRING")
        self.old_cli.put("regions", {"id": 1, "region": "north"}, {"id": 1, "region": "south"})
        self.traffic = traffic.Traffic([self.old_cli, self.new_cli], work)
        cleanup.callback(self.traffic.kill)

    def run(self) -> None:
        old, new, cluster = self.old, self.new, self.cluster
        coordinators, servers = cluster.coordinators, cluster.servers
        old_cli, new_cli = self.old_cli, self.new_cli
        self.exercise("every node is old", old_cli)

        self.roll(new, coordinators[0], servers[0])
        self.put_in_charge(new)
        self.exercise("one coordinator and one server are new, and in charge", old_cli, new_cli)
        self.check_level_is_held_back()

        self.roll(new, servers[1], coordinators[1])
        self.replace_disk(servers[1])
        cluster.give_coordination_to(old)
        self.exercise("two of each are new, under an old coordinator", new_cli)

        self.roll(new, servers[2])
        cluster.give_coordination_to(new)
        self.check_level_is_held_back()
        self.roll(new, coordinators[2])
        self.wait_for_level(in_use=OLD_LEVEL, supported=NEW_LEVEL)
        assert f"format level {NEW_LEVEL}" in self.new_cli.refusal(DROP_FROM_LAKE)
        self.exercise("every node is new, at the old level", new_cli)

        # Killed, so that the release has to recover what the new build left half done.
        for node in [servers[0], coordinators[0]]:
            node.kill()
            cluster.start(node, old)
            self.check_level_is_held_back()
        self.put_in_charge(old)
        self.exercise("one coordinator and one server are rolled back, and in charge", new_cli, old_cli)
        self.replace_disk(servers[0])

        self.roll(new, coordinators[0])
        self.check_level_is_held_back()
        self.roll(new, servers[0])
        self.raise_level()
        self.exercise("the level is raised", old_cli)
        self.check_old_build_is_shut_out()
        self.exercise("every node has restarted at the new level", new_cli)

        rounds = self.traffic.finish()
        self.tables.verify_with(self.old_cli)
        cluster.check_nodes()
        report(f"each of {rounds} rounds of writes is in its tables, their lakes and both builds' feeds exactly once")

        features.Features(new_cli, old_cli, self.tables, cluster.remote).check_all()
        self.tables.verify_with(new_cli)
        cluster.check_nodes()
        report("the new features work on the old tables")

    def roll(self, build: Build, *nodes: Node) -> None:
        for node in nodes:
            self.cluster.roll(node, build)
            self.traffic.check_progress()

    def put_in_charge(self, build: Build) -> None:
        self.cluster.give_tiering_to(build, LAKE_TABLES)
        self.cluster.give_coordination_to(build)

    def exercise(self, stage: str, *writers: CommandLine) -> None:
        earlier_snapshots = self.snapshots()
        for writer in writers:
            self.tables.work_with(writer)
            self.tables.check_with(self.new_cli if writer is self.old_cli else self.old_cli)
        for table in traffic.LAKE_TABLES:
            self.old_cli.run(f"lake sync {table}")
        self.traffic.check_progress()
        wait_until("a new snapshot", lambda: self.snapshots() - earlier_snapshots)
        self.cluster.wait_green()
        self.cluster.check_nodes()
        report(stage)

    def snapshots(self) -> set[Path]:
        return set(self.cluster.remote.glob("tables/*/*/*/*/manifest.json"))

    def replace_disk(self, server: Node) -> None:
        """The server has to rebuild its rows from the snapshots that the others take meanwhile."""
        server.terminate()
        shutil.rmtree(server.directory)
        earlier_snapshots = self.snapshots()
        self.traffic.check_progress()
        wait_until("a new snapshot", lambda: self.snapshots() - earlier_snapshots)
        earlier_downloads = server.output.read_text().count("downloading")
        self.cluster.start(server, server.build)
        wait_until("a download", lambda: server.output.read_text().count("downloading") > earlier_downloads)
        self.traffic.check_progress()

    def wait_for_level(self, in_use: int, supported: int) -> None:
        level = [{"in_use": in_use, "supported": supported}]
        wait_until(f"the format level {level}", lambda: self.old_cli.run("format-level") == level)

    def check_level_is_held_back(self) -> None:
        self.wait_for_level(in_use=OLD_LEVEL, supported=OLD_LEVEL)
        self.cluster.give_coordination_to(self.new)
        refusal = self.new_cli.refusal(RAISE)
        assert any(node.name in refusal for node in self.cluster.nodes if node.build == self.old), refusal
        assert f"format level {NEW_LEVEL}" in self.new_cli.refusal(DROP_FROM_LAKE)

    def raise_level(self) -> None:
        self.wait_for_level(in_use=OLD_LEVEL, supported=NEW_LEVEL)
        assert self.new_cli.run(RAISE) == [{"in_use": NEW_LEVEL, "supported": NEW_LEVEL}]
        assert len(tables.lake_rows(self.new_cli, "regions")) == 2
        self.new_cli.run(DROP_FROM_LAKE)
        assert tables.lake_rows(self.new_cli, "regions") == [{"id": 1, "region": "north"}]

    def check_old_build_is_shut_out(self) -> None:
        for node in self.cluster.nodes:
            node.terminate()
            identity = json.loads((node.directory / "identity.json").read_text())
            assert identity["format_version"] == NEW_LEVEL, f"{node.name}: {identity}"
            assert self.cluster.spawn(node, self.old).wait(PATIENCE_S) == 2
            assert "upgrade tabletd" in node.output.read_text().splitlines()[-1]
            self.cluster.start(node, self.new)


def report(passed: str) -> None:
    print(f"{time.strftime('%X')} ok: {passed}", flush=True)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    old = Build("old", Path(sys.argv[1]).resolve())
    new = Build("new", Path(sys.argv[2]).resolve())
    work = Path(tempfile.mkdtemp(prefix="tabletd-upgrade-"))
    print(f"The nodes' files and output are in {work}, and stay there after a failure.", flush=True)
    with ExitStack() as cleanup:
        Upgrade(old, new, work, cleanup).run()
    shutil.rmtree(work)


if __name__ == "__main__":
    main()
