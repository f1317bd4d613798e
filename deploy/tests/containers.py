"""The image in podman, on a network of the test's own, with ports published only on loopback."""

import json
import os
import uuid
from typing import Any, Self

from support.waiting import wait_for
from tools import attempt, own_loopback_network, run

IMAGE = os.environ.get("IMAGE", "tabletd")
# Podman's default limits exceed what some hosts allow.
ULIMITS = ["nofile=4096:4096", "nproc=1024:1024"]


class Container:
    def __init__(self, name: str) -> None:
        self.name = name

    def state(self) -> Any:
        return json.loads(run("podman", "container", "inspect", self.name))[0]["State"]

    def address(self, port: int) -> str:
        return run("podman", "port", self.name, port).strip()

    def logs(self) -> str:
        done = attempt("podman", "logs", self.name)
        return done.stdout + done.stderr

    def is_healthy(self) -> bool:
        assert self.state()["Running"], f"{self.name} has exited"
        return attempt("podman", "healthcheck", "run", self.name).returncode == 0

    def start(self) -> None:
        run("podman", "start", self.name)
        wait_for(f"{self.name} to be healthy", self.is_healthy)

    def stop(self) -> None:
        # Past the limit podman sends SIGKILL, which shows in the exit code.
        run("podman", "stop", "--time=30", self.name)
        assert self.state()["ExitCode"] == 0


class Network:
    """Removes what it has made at the end of a `with` block."""

    def __init__(self) -> None:
        self.name = f"tabletd-test-{uuid.uuid4().hex[:8]}"
        self.host = f"{own_loopback_network()}.1"
        self.containers: list[Container] = []

    def __enter__(self) -> Self:
        run("podman", "network", "create", self.name)
        run("podman", "volume", "create", self.name)
        return self

    def create(self, alias: str, options: list[str], args: list[str]) -> Container:
        container = Container(f"{self.name}-{alias}")
        limits = [f"--ulimit={limit}" for limit in ULIMITS]
        place = [f"--name={container.name}", f"--network={self.name}", f"--network-alias={alias}"]
        run(
            "podman", "create", "--pull=never", *place, *limits, f"--volume={self.name}:/remote", *options, IMAGE, *args
        )
        self.containers.append(container)
        return container

    def __exit__(self, *_: object) -> None:
        for container in self.containers:
            print(f"--- {container.name}", *container.logs().splitlines()[-25:], sep="\n")
            attempt("podman", "rm", "--force", "--volumes", "--time=0", container.name)
        run("podman", "volume", "rm", self.name)
        run("podman", "network", "rm", self.name)
