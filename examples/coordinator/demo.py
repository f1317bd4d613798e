"""Runs three tablet servers under the example coordinator, and checks each step."""

import argparse
import copy
import logging
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from coordinator import EPOCH, Coordinator, leader_of, without
from launchers import Containers, Launcher, Processes
from stubs import (
    OPTIONS,
    admin,
    admin_grpc,
    common,
    connect,
    control,
    control_grpc,
    grpc,
    tables,
    tables_grpc,
)

T = TypeVar("T")

DEADLINE = 30.0
MAKE_CERTIFICATES = Path(__file__).resolve().parents[2] / "deploy/make-certificates.sh"
SERVERS = [1, 2, 3]
KEYS = [tables.Row(values={"id": tables.Value(int_value=key)}) for key in range(24)]
TABLE = common.Table(
    id=1,
    name="demo.counters",
    definition=common.TableDescriptor(
        columns=[
            common.Column(name="id", type="BIGINT NOT NULL"),
            common.Column(name="total", type="BIGINT"),
        ],
        primary_key=["id"],
        bucket_count=3,
        # A sum shows both a lost write and a doubled one.
        options={"fields.total.agg": "sum"},
    ),
)


class Failed(Exception):
    pass


def expect(what: str, actual: object, wanted: object) -> None:
    if actual != wanted:
        raise Failed(f"{what}: got {actual}, wanted {wanted}")


def eventually(attempt: Callable[[], T]) -> T:
    """Repeats `attempt` until it stops failing or the deadline passes."""
    deadline = time.monotonic() + DEADLINE
    while True:
        try:
            return attempt()
        except (Failed, grpc.RpcError):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.05)


class Cluster:
    def __init__(
        self, launcher: Launcher, root: Path, certificates: Path | None
    ) -> None:
        self.launcher = launcher
        self.root = root
        self.certificates = certificates
        self.coordinator = Coordinator(TABLE, SERVERS, certificates)
        self.port = self.coordinator.start()
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self.channels: dict[int, Any] = {}

    def start(self, server: int) -> None:
        options = {
            "--id": server,
            "--coordinator": f"127.0.0.1:{self.port}",
            "--listen": "127.0.0.1:0",
            "--http-listen": "127.0.0.1:0",
            "--fluss-listen": "127.0.0.1:0",
            "--set": "memory.budget=256MiB",
        }
        flags = [f"{name}={value}" for name, value in options.items()]
        if self.certificates:
            files = {"cert": "tls.crt", "key": "tls.key", "ca": "ca.crt"}
            for setting, file in files.items():
                flags.append(f"--set=tls.{setting}={self.certificates / file}")
        path = self.root / f"server-{server}.log"
        with path.open("ab") as output:
            start = output.tell()
            self.processes[server] = subprocess.Popen(
                [*self.launcher.command(server), *flags], stdout=output, stderr=output
            )

        def address() -> str:
            if (status := self.processes[server].poll()) is not None:
                raise RuntimeError(f"server {server} exited with status {status}")
            if found := re.search(rb"gRPC (\S+), ", path.read_bytes()[start:]):
                return found[1].decode()
            raise Failed(f"server {server} does not listen")

        self.channels[server] = connect(eventually(address), self.certificates)

    def end(self, server: int, how: signal.Signals) -> int:
        return self.launcher.stop(server, self.processes[server], how)

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.wait()
        self.coordinator.stop()
        self.launcher.clean_up()

    def buckets(self) -> list[Any]:
        with self.coordinator.lock:
            return copy.deepcopy(self.coordinator.buckets)

    def tables(self, server: int) -> Any:
        return tables_grpc.TablesStub(self.channels[server])

    def describe(self, server: int, scope: int) -> Any:
        request = admin.DescribeTabletServersRequest(scope=scope)
        stub = admin_grpc.AdminStub(self.channels[server])
        return stub.DescribeTabletServers(request, timeout=DEADLINE)

    def check_settled(self, live: list[int]) -> None:
        """Checks that `live` are in sync, and that their LOCAL counters say so."""
        buckets = self.buckets()
        expect("ISRs", [sorted(state.isr) for state in buckets], [live] * 3)
        for server in live:
            leaders = sum(leader_of(state) == server for state in buckets)
            standbys = sum(server in state.standby_replicas for state in buckets)
            wanted = {
                "server_id": server,
                "live": True,
                "green": True,
                "num_replicas": 3,
                "in_sync_replicas": 3,
                "num_leader_replicas": leaders,
                "active_leader_replicas": leaders,
                "leaderless_replicas": 0,
                "standby_replicas": standbys,
                "ready_standby_replicas": standbys,
            }
            reply = self.describe(server, admin.LOCAL)
            expect("scope", reply.scope, admin.LOCAL)
            rows = [{name: getattr(s, name) for name in wanted} for s in reply.servers]
            expect("LOCAL counters", rows, [wanted])

    def settle(self, live: list[int]) -> None:
        eventually(lambda: self.check_settled(live))

    def expect_totals(self, server: int, total: int) -> None:
        request = tables.LookupRequest(table=TABLE.name, keys=KEYS)
        # Only the call is retried: a stale answer is a failure.
        reply = eventually(lambda: self.tables(server).Lookup(request, timeout=5))
        totals = [result.row.values["total"].int_value for result in reply.results]
        expect(f"totals on server {server}", totals, [total] * len(KEYS))


class Writer:
    """Adds 1 to every key in each numbered request."""

    def __init__(self, cluster: Cluster, server: int) -> None:
        self.cluster = cluster
        self.acknowledged = 0
        request = tables.InitWriterRequest()
        self.id = cluster.tables(server).InitWriter(request, timeout=DEADLINE).writer_id

    def send(self, server: int, sequence: int) -> None:
        one = tables.Value(int_value=1)
        request = tables.UpsertRequest(
            table=TABLE.name,
            rows=[tables.Row(values={**key.values, "total": one}) for key in KEYS],
            writer=tables.Writer(id=self.id, sequence=sequence),
        )

        def attempt() -> None:
            outcomes = self.cluster.tables(server).Upsert(request, timeout=2).outcomes
            expect("outcomes", len(outcomes), len(KEYS))
            expect("errors", {o.error.message for o in outcomes if not o.ok}, set())

        eventually(attempt)

    def write(self, server: int) -> None:
        self.send(server, self.acknowledged)
        self.acknowledged += 1

    @contextmanager
    def streaming(self, server: int) -> Iterator[None]:
        """Keeps writing from before the block until after it."""
        done = threading.Event()

        def stream() -> None:
            while not done.is_set():
                self.write(server)

        self.write(server)
        with ThreadPoolExecutor(1) as pool:
            writing = pool.submit(stream)
            try:
                yield
            finally:
                done.set()
            writing.result()
        self.write(server)


def writes_and_lookups(cluster: Cluster, writer: Writer) -> str:
    for server in SERVERS:
        writer.write(server)
    for server in SERVERS:
        cluster.expect_totals(server, writer.acknowledged)
    return "every server takes writes and answers lookups"


def isr_change(cluster: Cluster, writer: Writer) -> str:
    before = cluster.buckets()[0]
    follower = before.isr[-1]
    cluster.end(follower, signal.SIGKILL)
    cluster.settle(without(SERVERS, follower))
    writer.write(before.leader)
    seen = len(cluster.coordinator.accepted_proposals)
    cluster.start(follower)
    cluster.settle(SERVERS)
    added = {
        proposal.bucket.bucket
        for proposal in cluster.coordinator.accepted_proposals[seen:]
        if any(member.server_id == follower for member in proposal.isr)
    }
    expect("buckets that proposed the follower", added, {0, 1, 2})
    cluster.expect_totals(follower, writer.acknowledged)
    return f"server {follower} was killed, restarted and added back through AdjustIsr"


def failover(cluster: Cluster, writer: Writer) -> str:
    before = cluster.buckets()[0]
    leader, standby = before.leader, before.standby_replicas[0]
    writer.write(leader)
    # A second writer streams, so that the first one's last request stays its last.
    other = Writer(cluster, standby)
    with other.streaming(standby):
        expect("exit", cluster.end(leader, signal.SIGKILL), -signal.SIGKILL)
        cluster.settle(without(SERVERS, leader))
    expect("new leader", leader_of(cluster.buckets()[0]), standby)
    total = writer.acknowledged + other.acknowledged
    cluster.expect_totals(standby, total)
    # As if the dead leader's reply had been lost.
    writer.send(standby, writer.acknowledged - 1)
    cluster.expect_totals(standby, total)
    # Sequences may skip, so one count can go on standing for the total.
    writer.acknowledged = total
    cluster.start(leader)
    cluster.settle(SERVERS)
    return (
        f"standby {standby} replaced killed leader {leader}; no write lost or doubled"
    )


def handover(cluster: Cluster, writer: Writer) -> str:
    before = cluster.buckets()[0]
    leader, standby = before.leader, before.standby_replicas[0]
    with writer.streaming(standby):
        expect("exit status", cluster.end(leader, signal.SIGTERM), 0)
        # No waiting here: a session that merely ran out would not be a handover.
        expect("new leader", leader_of(cluster.buckets()[0]), standby)
        expect("session lives", leader in cluster.coordinator.sessions, False)
    stepped_down = (0, before.leader_epoch) in cluster.coordinator.step_downs
    expect("stepped down", stepped_down, True)
    cluster.expect_totals(standby, writer.acknowledged)
    cluster.start(leader)
    return f"server {leader} handed over to {standby} on SIGTERM and exited with 0"


def health(cluster: Cluster, writer: Writer) -> str:
    cluster.settle(SERVERS)
    for server in SERVERS:
        try:
            cluster.describe(server, admin.CLUSTER)
        except grpc.RpcError as error:
            code = dict(error.trailing_metadata()).get("tabletd-error")
            expect("error of scope CLUSTER", code, str(common.UNSUPPORTED_VERSION))
        else:
            raise Failed(f"server {server} answered scope CLUSTER")
        cluster.expect_totals(server, writer.acknowledged)
    return "scope LOCAL gives the right counters, and scope CLUSTER fails"


def only_nodes(cluster: Cluster, certificates: Path) -> str:
    trust = grpc.ssl_channel_credentials((certificates / "ca.crt").read_bytes())
    session = cluster.coordinator.sessions[SERVERS[0]]
    request = control.DescribeReplicasRequest(
        coordinator_epoch=EPOCH, addressee=session.addressee
    )
    session.stub.DescribeReplicas(request, timeout=DEADLINE)
    with grpc.secure_channel(session.server.address, trust, OPTIONS) as channel:
        try:
            control_grpc.ControlStub(channel).DescribeReplicas(
                request, timeout=DEADLINE
            )
        except grpc.RpcError as error:
            refusals = (
                grpc.StatusCode.UNAUTHENTICATED,
                grpc.StatusCode.PERMISSION_DENIED,
            )
            if error.code() not in refusals:
                raise
        else:
            raise Failed("Control answered a caller that has no certificate")
    return "Control answers the coordinator, and no caller without a certificate"


def make_certificates(folder: Path) -> Path:
    subprocess.run(
        [MAKE_CERTIFICATES, folder, "127.0.0.1"], timeout=DEADLINE, check=True
    )
    # A container's user has to read the key. The parent folder keeps other users out.
    folder.chmod(0o755)
    (folder / "tls.key").chmod(0o644)
    return folder


def run(cluster: Cluster) -> None:
    for server in SERVERS:
        cluster.start(server)
    cluster.settle(SERVERS)
    print("ok: three servers registered and took their roles", flush=True)
    writer = Writer(cluster, SERVERS[0])
    for step in (writes_and_lookups, isr_change, failover, handover, health):
        print(f"ok: {step(cluster, writer)}", flush=True)
    if cluster.certificates:
        print(f"ok: {only_nodes(cluster, cluster.certificates)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("binary", type=Path, nargs="?", metavar="TABLETD_BINARY")
    source.add_argument("--image", help="run the servers in podman, from this image")
    parser.add_argument("--tls", action="store_true", help="use mutual TLS")
    args = parser.parse_args()
    # The default action would skip the clean-up below.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        logging.basicConfig(filename=root / "coordinator.log", level=logging.INFO)
        certificates = make_certificates(root / "tls") if args.tls else None
        launcher: Launcher = (
            Containers(args.image, certificates)
            if args.image
            else Processes(args.binary.resolve(), root)
        )
        cluster = Cluster(launcher, root, certificates)
        try:
            run(cluster)
        except Exception:
            for path in sorted(root.glob("*.log")):
                tail = path.read_text(errors="replace").splitlines()[-30:]
                print(f"--- {path.name}", *tail, sep="\n", file=sys.stderr)
            raise
        finally:
            cluster.close()
    print("all steps passed")


if __name__ == "__main__":
    main()
