"""A coordinator for one table, with its state in memory.

It keeps the rules of docs/coordinator-contract.md. One lock guards all state, and
no call to a server is made while it is held.
"""

import copy
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stubs import common, connect, control, control_grpc, coordination, grpc, listen

# Nothing ever takes over from this coordinator, so its epoch never rises.
EPOCH = 1
HEARTBEAT_MS = 200
SESSION_TIMEOUT = 4.0
RETRY_PAUSE = 0.05

Report = coordination.ReplicaReport
log = logging.getLogger("coordinator")


class Refused(Exception):
    """Fails a whole call with an ErrorCode."""

    def __init__(self, code: int) -> None:
        super().__init__(common.ErrorCode.Name(code))
        self.code = code


@dataclass
class Session:
    server: Any
    addressee: Any
    stub: Any
    heard: float = field(default_factory=time.monotonic)
    ended: bool = False


def spawn(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, daemon=True).start()


def without(members: Iterable[int], server: int) -> list[int]:
    return [member for member in members if member != server]


def leader_of(state: Any) -> int | None:
    return int(state.leader) if state.HasField("leader") else None


def set_isr(state: Any, isr: list[int]) -> None:
    # Nothing commits below the minimum, so those who leave then miss nothing.
    complete = {*state.isr, *state.eligible_replicas}
    short = len(isr) < state.min_in_sync
    state.eligible_replicas[:] = sorted(complete - set(isr)) if short else []
    state.isr[:] = isr


def leave_isr(state: Any, server: int) -> None:
    if rest := without(state.isr, server):
        set_isr(state, rest)


def distrust(state: Any, server: int) -> None:
    # Even the last member goes: no leader is better than one that lacks writes.
    set_isr(state, without(state.isr, server))
    state.eligible_replicas[:] = without(state.eligible_replicas, server)


class Coordinator:
    """Puts every bucket of `table` on all of `servers`, once they have registered.

    `certificates` turns on mutual TLS. It is a folder with tls.crt, tls.key and ca.crt.
    """

    def __init__(
        self, table: Any, servers: list[int], certificates: Path | None = None
    ) -> None:
        self.table = table
        self.servers = servers
        self.certificates = certificates
        # A new id makes servers that knew an earlier run's epochs stay away.
        self.cluster_id = uuid.uuid4().hex
        self.lock = threading.Condition()
        self.session_ids = itertools.count(1)
        self.sessions: dict[int, Session] = {}
        self.directories: dict[int, str] = {}
        self.buckets: list[Any] = []
        self.published: dict[int, Any] = {}
        # Kept only so that the demo can tell how a change came about.
        self.accepted_proposals: list[Any] = []
        self.step_downs: list[tuple[int, int]] = []
        self.stopped = threading.Event()
        self.listener = grpc.server(ThreadPoolExecutor(8))

    def start(self, address: str = "127.0.0.1:0") -> int:
        """Starts serving, and returns the port."""
        methods: dict[str, Callable[[Any], Any]] = {
            "Register": self.register,
            "Heartbeat": self.heartbeat,
            "AdjustIsr": self.adjust_isr,
            "ControlledShutdown": self.controlled_shutdown,
            "EndSession": self.end_session,
        }
        handlers = {name: self.handler(name, call) for name, call in methods.items()}
        self.listener.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("tabletd.v1.Coordinator", handlers)]
        )
        port = listen(self.listener, address, self.certificates)
        self.listener.start()
        spawn(self.expire_sessions)
        return port

    def stop(self) -> None:
        self.stopped.set()
        self.listener.stop(None).wait()
        with self.lock:
            for session in self.sessions.values():
                session.ended = True
            self.lock.notify_all()

    def handler(self, name: str, method: Callable[[Any], Any]) -> Any:
        def handle(request: Any, context: Any) -> Any:
            try:
                with self.lock:
                    reply = method(request)
                    self.reconcile()
                    return reply
            except Refused as refusal:
                context.set_trailing_metadata([("tabletd-error", str(refusal.code))])
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))

        return grpc.unary_unary_rpc_method_handler(
            handle,
            getattr(coordination, f"{name}Request").FromString,
            getattr(coordination, f"{name}Response").SerializeToString,
        )

    # Sessions

    def register(self, request: Any) -> Any:
        server = request.server_id
        if request.cluster_id not in ("", self.cluster_id):
            raise Refused(common.INCONSISTENT_CLUSTER_ID)
        if server not in self.servers:
            raise Refused(common.INVALID_REQUEST)
        known = self.directories.get(server, request.directory_id)
        new_directory = known != request.directory_id
        if server in self.sessions:
            if new_directory:
                raise Refused(common.DUPLICATE_SERVER)
            self.end(server)
        self.directories[server] = request.directory_id
        for state in self.buckets:
            state.offline_replicas[:] = without(state.offline_replicas, server)
            if new_directory or request.may_have_lost_writes:
                distrust(state, server)

        session_id = next(self.session_ids)
        channel = connect(request.peer_address or request.address, self.certificates)
        session = self.sessions[server] = Session(
            common.Server(
                id=server,
                address=request.address,
                peer_address=request.peer_address,
                fluss_address=request.fluss_address,
                session_id=session_id,
            ),
            control.Addressee(
                cluster_id=self.cluster_id, server_id=server, session_id=session_id
            ),
            control_grpc.ControlStub(channel),
        )
        spawn(self.send_metadata, session)
        # A restarted server acts on nothing until it is told.
        for state in self.published.values():
            spawn(self.send_order, session, state)
        if not self.buckets and len(self.sessions) == len(self.servers):
            self.create_buckets()
        return coordination.RegisterResponse(
            cluster_id=self.cluster_id,
            session_id=session_id,
            heartbeat_interval_ms=HEARTBEAT_MS,
        )

    def heartbeat(self, request: Any) -> Any:
        self.session_of(request).heard = time.monotonic()
        server = request.server_id
        for report in request.reports:
            state = self.find(report.bucket)
            if state is None:
                continue
            if report.status == Report.DAMAGED:
                distrust(state, server)
            elif (
                report.status == Report.FAILED
                and report.leader_epoch == state.leader_epoch
            ):
                leave_isr(state, server)
            else:
                continue
            state.offline_replicas[:] = sorted({*state.offline_replicas, server})
            if leader_of(state) == server:
                state.ClearField("leader")
        # No read lease, so a leader can be replaced the moment its session ends.
        return coordination.HeartbeatResponse(coordinator_epoch=EPOCH, read_lease_ms=0)

    def controlled_shutdown(self, request: Any) -> Any:
        self.session_of(request).server.shutting_down = True
        server = request.server_id
        remaining = []
        for state in self.buckets:
            if leader_of(state) != server:
                leave_isr(state, server)
            elif len(state.replicas) > 1:
                remaining.append(state.bucket)
                if self.candidates(state):
                    state.step_down = True
        return coordination.ControlledShutdownResponse(remaining=remaining)

    def end_session(self, request: Any) -> Any:
        self.session_of(request)
        self.end(request.server_id)
        return coordination.EndSessionResponse()

    def session_of(self, request: Any) -> Session:
        session = self.sessions.get(request.server_id)
        if session is None or session.server.session_id != request.session_id:
            raise Refused(common.UNKNOWN_SESSION)
        return session

    def end(self, server: int) -> None:
        self.sessions.pop(server).ended = True
        for state in self.buckets:
            leave_isr(state, server)
            if leader_of(state) == server:
                state.ClearField("leader")

    def expire_sessions(self) -> None:
        while not self.stopped.wait(HEARTBEAT_MS / 1000):
            with self.lock:
                for server, session in list(self.sessions.items()):
                    if time.monotonic() - session.heard > SESSION_TIMEOUT:
                        log.info("the session of server %d ran out", server)
                        self.end(server)
                self.reconcile()

    # ISR changes

    def adjust_isr(self, request: Any) -> Any:
        self.session_of(request)
        reply = coordination.AdjustIsrResponse()
        for proposal in request.proposals:
            result = reply.results.add(bucket=proposal.bucket)
            state = self.find(proposal.bucket)
            if code := self.judge(request, proposal, state):
                result.error.code = code
                continue
            set_isr(state, [member.server_id for member in proposal.isr])
            self.accepted_proposals.append(proposal)
            # The leader waits for a newer order even if the ISR is the same.
            state.bucket_epoch += 1
        return reply

    def judge(self, request: Any, proposal: Any, state: Any) -> Any:
        """Returns the ErrorCode that refuses a proposal, or None."""
        if state is None:
            return common.UNKNOWN_TABLE_OR_BUCKET
        members = {member.server_id for member in proposal.isr}
        if (
            request.coordinator_epoch > EPOCH
            or proposal.leader_epoch > state.leader_epoch
            or proposal.bucket_epoch > state.bucket_epoch
        ):
            return common.INVALID_COORDINATOR
        if (
            proposal.leader_epoch < state.leader_epoch
            or leader_of(state) != request.server_id
            or not members <= set(state.replicas)
        ):
            return common.FENCED_LEADER_EPOCH
        if proposal.bucket_epoch < state.bucket_epoch:
            return common.INVALID_UPDATE_VERSION
        if state.leader not in members:
            return common.INELIGIBLE_REPLICA
        for member in proposal.isr:
            server = member.server_id
            if not self.usable(state, server):
                return common.INELIGIBLE_REPLICA
            unheard = member.session_id == 0 and server in state.isr
            current = member.session_id == self.sessions[server].server.session_id
            if not (unheard or current):
                return common.INELIGIBLE_REPLICA
        return None

    # Elections

    def create_buckets(self) -> None:
        for number in range(self.table.definition.bucket_count or 1):
            first = number % len(self.servers)
            replicas = self.servers[first:] + self.servers[:first]
            self.buckets.append(
                common.BucketState(
                    bucket=common.BucketId(table_id=self.table.id, bucket=number),
                    replicas=replicas,
                    isr=replicas,
                    min_in_sync=(len(replicas) + 1) // 2,
                )
            )

    def find(self, bucket: Any) -> Any:
        return next((state for state in self.buckets if state.bucket == bucket), None)

    def usable(self, state: Any, server: int) -> bool:
        return (
            server in self.sessions
            and not self.sessions[server].server.shutting_down
            and server not in state.offline_replicas
        )

    def candidates(self, state: Any) -> list[int]:
        """The usable replicas that hold every committed record, best first."""
        complete = [*state.standby_replicas, *state.isr, *state.eligible_replicas]
        return [
            server
            for server in complete
            if self.usable(state, server)
            and (server in state.isr or server in state.eligible_replicas)
        ]

    def elect(self, state: Any, had_leader: bool) -> None:
        state.step_down = False
        state.leader_session_id = 0
        if candidates := self.candidates(state):
            state.leader = candidates[0]
            state.leader_session_id = self.sessions[state.leader].server.session_id
            others = without(state.isr, state.leader)
            set_isr(
                state, [state.leader, *(s for s in others if self.usable(state, s))]
            )
        if candidates or had_leader:
            state.leader_epoch += 1

    def reconcile(self) -> None:
        """Fills vacant roles, and sends out every bucket that has changed."""
        for number, state in enumerate(self.buckets):
            before = self.published.get(number, common.BucketState())
            if leader_of(state) is None:
                self.elect(state, had_leader=before.HasField("leader"))
            followers = [
                server
                for server in (*state.standby_replicas, *state.isr)
                if server in state.isr and server != state.leader
            ]
            state.standby_replicas[:] = (
                followers[:1] if state.HasField("leader") else []
            )
            if state == before:
                continue
            state.bucket_epoch = before.bucket_epoch + 1
            order = self.published[number] = copy.deepcopy(state)
            log.info("%s", " ".join(str(order).split()))
            # A thread for each order, as a reply may wait for a long recovery.
            for session in self.sessions.values():
                spawn(self.send_order, session, order)
        self.lock.notify_all()

    # Orders

    def send_order(self, session: Session, order: Any) -> None:
        request = control.NotifyLeaderAndIsrRequest(
            coordinator_epoch=EPOCH,
            addressee=session.addressee,
            tables=[self.table],
            buckets=[order],
        )
        while True:
            with self.lock:
                if session.ended or self.published[order.bucket.bucket] is not order:
                    return
            try:
                result = session.stub.NotifyLeaderAndIsr(request, timeout=30).results[0]
                if not result.HasField("error"):
                    break
                log.info("server %d: %s", session.server.id, result.error.message)
            except grpc.RpcError as error:
                log.debug("server %d: %s", session.server.id, error.details())
            time.sleep(RETRY_PAUSE)
        if order.step_down and order.leader == session.server.id:
            with self.lock:
                state = self.find(order.bucket)
                if state.leader_epoch == order.leader_epoch:
                    self.step_downs.append((order.bucket.bucket, order.leader_epoch))
                    state.ClearField("leader")
                    self.reconcile()

    def metadata(self) -> Any:
        return common.ClusterMetadata(
            servers=[session.server for session in self.sessions.values()],
            tables=[self.table],
            leaders=[
                common.BucketLeader(bucket=state.bucket, leader=leader_of(state))
                for state in self.buckets
            ],
        )

    def send_metadata(self, session: Session) -> None:
        # Metadata has no version, so one thread sends it, a call at a time.
        sent = None
        while True:
            with self.lock:
                while not session.ended and self.metadata() == sent:
                    self.lock.wait()
                if session.ended:
                    return
                metadata = self.metadata()
            request = control.UpdateMetadataRequest(
                coordinator_epoch=EPOCH,
                addressee=session.addressee,
                metadata=metadata,
                replace=True,
            )
            try:
                session.stub.UpdateMetadata(request, timeout=30)
                sent = metadata
            except grpc.RpcError as error:
                log.debug("server %d: %s", session.server.id, error.details())
                # The failed call may have been applied.
                sent = None
                time.sleep(RETRY_PAUSE)
