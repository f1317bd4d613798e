"""Apache Fluss's own server on loopback: ZooKeeper, a coordinator and one tablet server.

`python -m support.reference`, run in `compat`, prints a bootstrap address and serves until interrupted.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from support import java
from support.cluster import Cluster, environment, free_ports, tail
from support.waiting import PATIENCE, wait_for

HOST = "127.0.0.1"
ZOOKEEPER = "org.apache.fluss.shaded.zookeeper3.org.apache.zookeeper.server.ZooKeeperServerMain"
COORDINATOR = "org.apache.fluss.server.coordinator.CoordinatorServer"
TABLET_SERVER = "org.apache.fluss.server.tablet.TabletServer"
FRUGAL = {
    "server.buffer.memory-size": "64mb",
    "netty.server.num-network-threads": "1",
    "netty.server.num-worker-threads": "4",
    "kv.rocksdb.writebuffer.size": "4mb",
    "log.index.file-size": "64kb",
}
# The coordinator logs this once it can place buckets on the tablet server.
ANNOUNCER = "org.apache.fluss.server.coordinator.CoordinatorEventProcessor"
ANNOUNCEMENT = "New tablet server callback"


class Reference:
    """It runs inside a `with` block. `settings` go to the coordinator and the tablet server."""

    def __init__(self, root: Path, settings: Mapping[str, str] | None = None) -> None:
        self.root, self.settings = root, FRUGAL | dict(settings or {})
        self.zookeeper_port, self.coordinator_port, self.server_port = free_ports(HOST, 3)
        self.bootstrap = f"{HOST}:{self.coordinator_port}"
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            self._start_zookeeper()
            self._start_fluss("coordinator", COORDINATOR, self.coordinator_port, {})
            self._wait("the coordinator to start", "coordinator", "End initializing coordinator context")
            own = {"tablet-server.id": "0", "data.dir": str(self.root / "server/data")}
            self._start_fluss("server", TABLET_SERVER, self.server_port, own)
            self._wait("the tablet server to register", "coordinator", ANNOUNCEMENT)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait(PATIENCE)

    def output(self) -> str:
        return "\n".join(f"--- Fluss's {name}\n{tail(self.root / name / 'output')}" for name in self.processes)

    def wait_for_replicas(self, table: str, buckets: int, partition: str | None = None) -> None:
        """Watches the disk, because a server that is asked about a new table too early may never learn its leaders."""
        pattern = table.replace(".", "/") + (f"-*/{partition}-p*/log-*" if partition else "-*/log-*")
        wait_for(f"Fluss's replicas of {table}", lambda: len([*(self.root / "server/data").glob(pattern)]) == buckets)

    def _spawn(self, name: str, heap: str, *args: str) -> None:
        home = self.root / name
        properties = (
            f"java.io.tmpdir={home}",
            f"org.slf4j.simpleLogger.log.{ANNOUNCER}=info",
            "zookeeper.admin.enableServer=false",
            "zookeeper.forceSync=no",
        )
        with (home / "output").open("wb") as output:
            self.processes[name] = subprocess.Popen(
                [*java.jvm("reference", heap, *properties), *args],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=home,
                env=environment(),
            )

    def _configure(self, name: str, file: str, separator: str, settings: Mapping[str, object]) -> Path:
        path = self.root / name / file
        path.parent.mkdir(parents=True)
        path.write_text("".join(f"{key}{separator}{value}\n" for key, value in settings.items()))
        return path

    def _start_zookeeper(self) -> None:
        settings = {"dataDir": self.root / "zookeeper", "clientPortAddress": HOST, "clientPort": self.zookeeper_port}
        self._spawn("zookeeper", "128m", ZOOKEEPER, str(self._configure("zookeeper", "zoo.cfg", "=", settings)))

        def is_listening() -> bool:
            self._check_running()
            with socket.socket() as probe:
                return probe.connect_ex((HOST, self.zookeeper_port)) == 0

        wait_for("ZooKeeper to listen", is_listening)

    def _start_fluss(self, name: str, main: str, port: int, own: Mapping[str, str]) -> None:
        settings = {
            "zookeeper.address": f"{HOST}:{self.zookeeper_port}",
            "bind.listeners": f"FLUSS://{HOST}:{port}",
            "remote.data.dir": self.root / "remote",
            "kv.rocksdb.log.dir": self.root / name,
        }
        file = self._configure(name, "server.yaml", ": ", {**settings, **self.settings, **own})
        self._spawn(name, "512m", main, "--configDir", str(file.parent))

    def _check_running(self) -> None:
        assert all(process.poll() is None for process in self.processes.values()), f"Fluss exited:\n{self.output()}"

    def _wait(self, what: str, name: str, line: str) -> None:
        def has_logged() -> bool:
            self._check_running()
            return line in (self.root / name / "output").read_text(errors="replace")

        wait_for(what, has_logged, 3 * PATIENCE)


@contextmanager
def server_under_test(
    root: Path, settings: Sequence[str], fluss_settings: Mapping[str, str]
) -> Iterator[Cluster | Reference]:
    """`tabletd dev`, or with `COMPAT_SERVER=fluss` Fluss's own server, which checks the tests themselves."""
    is_fluss = os.environ.get("COMPAT_SERVER") == "fluss"
    with Reference(root, fluss_settings) if is_fluss else Cluster(root, settings=settings) as server:
        yield server
    shutil.rmtree(root)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    overrides = dict(setting.split("=", 1) for setting in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder, Reference(Path(folder), overrides) as reference:
        print(reference.bootstrap, flush=True)
        signal.pause()
