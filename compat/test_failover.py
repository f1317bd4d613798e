"""Clients while servers stop, die and hand over their buckets. `-rP` prints how each fared."""

import pytest

from support.cluster import COORDINATOR
from support.waiting import wait_for
from support.workload import COLUMNS, KEYS, Follower, Looker, Writer

SUMS = "fluss.sums"


def create_sums(cluster):
    shape = ["--columns", COLUMNS, "--key", "id", "--buckets", 3, "--option", "fields.total.agg=sum"]
    cluster.cli("table", "create", SUMS, *shape)
    cluster.wait_green()


class Traffic:
    """A writer, a follower and a looker, which share no connection and so cannot refresh metadata for each other."""

    def __init__(self, cluster, drivers):
        self.cluster = cluster
        self.writer = Writer(drivers[0], SUMS)
        self.follower, self.looker = Follower(drivers[1], SUMS), Looker(drivers[2], self.writer)
        self.workers = [self.writer, self.follower, self.looker]

    def wait_progress(self):
        for worker in self.workers:
            worker.wait_progress()

    def check_sums(self):
        self.wait_progress()
        self.looker.stop()
        self.writer.stop()
        assert self.writer.errors == []
        total = self.writer.acknowledged
        self.follower.check_history(total)
        assert self.looker.driver.lookup(SUMS, KEYS) == [key | {"total": total} for key in KEYS]
        assert [row["total"] for row in self.cluster.cli("scan", SUMS)] == [total] * len(KEYS)
        assert self.follower.errors == []
        assert self.looker.errors == []


@pytest.fixture
def traffic(client_name, connect, cluster):
    create_sums(cluster)
    traffic = Traffic(cluster, [connect(client_name, cluster.bootstrap) for _ in range(3)])
    for worker in traffic.workers:
        worker.start()
    traffic.wait_progress()
    yield traffic
    for worker in traffic.workers:
        worker.stopping.set()
        print(worker.summary())


def test_a_rolling_restart_keeps_exact_sums(cluster, traffic):
    for number in (1, 2, 3, COORDINATOR):
        cluster.nodes[number].terminate()
        traffic.writer.wait_progress()
        cluster.nodes[number].start()
        cluster.wait_green()
        traffic.wait_progress()
    traffic.check_sums()


def test_a_killed_leader_keeps_exact_sums(client_name, cluster, traffic):
    leader = cluster.nodes[cluster.leaders(SUMS)[0]]
    leader.kill()
    traffic.writer.wait_progress()
    traffic.follower.wait_progress()
    # Lookups in the Rust client and pyfluss never refresh metadata, so they wait until the dead server is back.
    if client_name == "java":
        traffic.looker.wait_progress()
    leader.start()
    cluster.wait_green()
    traffic.check_sums()


def test_reads_reach_a_leader_that_has_moved(client_name, connect, cluster):
    """The Rust client and pyfluss keep asking the old leader, so it must forward their lookups."""
    table, rows = "fluss.moved", [{"shop": shop, "id": n} for shop in range(8) for n in range(2)]
    # Any node's address will do to begin with.
    client = connect(client_name, cluster.nodes[2].fluss)
    options = {"table.replication.factor": "2"}
    client.create_table(table, "shop INT, id INT", key="shop,id", bucket_key="shop", options=options, buckets=1)
    cluster.wait_green()
    assert client.lookup(table, rows) == [None] * len(rows)

    [old_leader] = cluster.leaders(table)
    cluster.cli("drain", old_leader)
    wait_for("the leader to move", lambda: cluster.leaders(table)[0] not in (old_leader, None))
    cluster.put(table, rows)
    assert client.lookup(table, rows) == rows
    assert client.call("prefix_lookup", table=table, prefix={"shop": 1}) == rows[2:4]


def test_a_client_that_writes_finds_the_new_leaders_for_its_reads_too(client_name, connect, cluster):
    """Also covers the replication of a log table. The dead server stays dead."""
    log, keyed, rows = "fluss.events", "fluss.keyed", [{"id": n} for n in range(30)]
    client = connect(client_name, cluster.bootstrap)
    client.create_table(log, "id INT", buckets=1)
    client.create_table(keyed, "id INT", key="id", buckets=3)
    cluster.wait_green()
    client.append(log, rows[:10])
    client.upsert(keyed, rows[:10])
    [leader] = cluster.leaders(log)
    assert leader in cluster.leaders(keyed)

    cluster.nodes[leader].kill()
    client.append(log, rows[10:])
    client.upsert(keyed, rows[10:])
    assert [change["row"] for change in client.changes(log, 30)] == cluster.cli("scan", log) == rows
    assert client.lookup(keyed, rows) == rows
