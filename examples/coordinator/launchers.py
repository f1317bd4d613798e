"""Two ways to run a tablet server: as a process, and as a container."""

import signal
import subprocess
import uuid
from pathlib import Path
from typing import Protocol

DEADLINE = 60.0


class Launcher(Protocol):
    def command(self, server: int) -> list[str]:
        """`tabletd server` with its folders. It runs for as long as the server does."""

    def stop(
        self, server: int, process: subprocess.Popen[bytes], how: signal.Signals
    ) -> int:
        """Signals the server, and returns its exit status as `subprocess` spells it."""

    def clean_up(self) -> None: ...


class Processes:
    def __init__(self, binary: Path, root: Path) -> None:
        self.binary = binary
        self.root = root

    def command(self, server: int) -> list[str]:
        data, remote = self.root / f"server-{server}", self.root / "remote"
        return [str(self.binary), "server", f"--dir={data}", f"--remote={remote}"]

    def stop(
        self, server: int, process: subprocess.Popen[bytes], how: signal.Signals
    ) -> int:
        process.send_signal(how)
        return process.wait(DEADLINE)

    def clean_up(self) -> None:
        pass


class Containers:
    """They share the host's network, so that everything stays on loopback."""

    def __init__(self, image: str, certificates: Path | None) -> None:
        self.image = image
        self.certificates = certificates
        self.prefix = f"tabletd-demo-{uuid.uuid4().hex[:8]}"
        self.servers: set[int] = set()

    def command(self, server: int) -> list[str]:
        self.servers.add(server)
        name = f"{self.prefix}-{server}"
        volumes = [f"{name}:/data", f"{self.prefix}-remote:/remote"]
        if self.certificates:
            volumes.append(f"{self.certificates}:{self.certificates}:ro,z")
        return [
            *("podman", "run", "--replace", f"--name={name}", "--pull=never"),
            *("--network=host", "--no-healthcheck"),
            # Podman's default limits exceed what some hosts allow.
            *("--ulimit=nofile=4096:4096", "--ulimit=nproc=1024:1024"),
            *(f"--volume={volume}" for volume in volumes),
            *(self.image, "server", "--dir=/data", "--remote=/remote"),
        ]

    def stop(
        self, server: int, process: subprocess.Popen[bytes], how: signal.Signals
    ) -> int:
        podman("kill", f"--signal={how.name}", f"{self.prefix}-{server}")
        status = process.wait(DEADLINE)
        return 128 - status if status > 128 else status

    def clean_up(self) -> None:
        if names := [f"{self.prefix}-{server}" for server in self.servers]:
            podman("rm", "--force", "--ignore", "--time=0", *names)
            podman("volume", "rm", "--force", *names, f"{self.prefix}-remote")


def podman(*args: str) -> None:
    subprocess.run(
        ["podman", *args], stdout=subprocess.DEVNULL, timeout=DEADLINE, check=True
    )
