"""Three coordinators and three servers on loopback, each of which can run either build."""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

# Only so that a broken run ends. Nothing is expected to take this long.
PATIENCE_S = 120
GRPC, HTTP, FLUSS = 9120, 9121, 9123
PASSWORD = "password of admin"
SETTINGS = [
    "node-secret=secret-of-the-nodes",
    "memory.budget=256MiB",
    # Small and frequent, so that each build meets files that the other one wrote.
    "log.segment-size=16KiB",
    "snapshot.interval=5s",
    "controller.quorum.snapshot-entries=50",
    "metadata.backup-interval=5s",
]


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not holds():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.2)


@dataclass(frozen=True)
class Build:
    name: str
    binary: Path


class CommandLine:
    """One build's command line, pointed at the cluster."""

    def __init__(self, build: Build, environment: dict[str, str]) -> None:
        self.build = build
        self.environment = environment

    def command(self, words: str, *last: str) -> list[str]:
        return [str(self.build.binary), *words.split(), *last, "--json", "--timeout", f"{PATIENCE_S}s"]

    def attempt(self, words: str, *last: str, stdin: str = "") -> subprocess.CompletedProcess[str]:
        command = self.command(words, *last)
        return subprocess.run(command, input=stdin, env=self.environment, capture_output=True, text=True, check=False)

    def run(self, words: str, *last: str, stdin: str = "") -> list[Any]:
        done = self.attempt(words, *last, stdin=stdin)
        assert done.returncode == 0, f"the {self.build.name} command line failed: {done}"
        return [json.loads(line) for line in done.stdout.splitlines()]

    def refusal(self, words: str, *last: str) -> str:
        done = self.attempt(words, *last)
        assert done.returncode == 2, f"the {self.build.name} command line should have been refused: {done}"
        return done.stderr

    def put(self, table: str, *rows: dict[str, Any]) -> None:
        self.run(f"put {table}", json.dumps(rows))


class Node:
    def __init__(self, role: str, number: int, host: str, work: Path, build: Build) -> None:
        self.role = role
        self.number = number
        self.name = f"{role} {number}"
        self.host = host
        self.directory = work / f"{role}-{number}"
        self.output = work / f"{role}-{number}.output"
        self.build = build
        self.process: subprocess.Popen[bytes] | None = None

    def terminate(self) -> None:
        assert self.process
        self.process.terminate()
        status = self.process.wait(PATIENCE_S)
        assert status == 0, f"{self.name} ended with status {status}"

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait()

    def check_running(self) -> None:
        assert self.process and self.process.poll() is None, f"{self.name} has exited"


class Cluster:
    def __init__(self, work: Path, build: Build) -> None:
        subnet = f"127.{random.randrange(1, 255)}.{random.randrange(255)}"
        self.work = work
        self.remote = work / "remote"
        self.coordinators = [Node("coordinator", n, f"{subnet}.{100 + n}", work, build) for n in (1, 2, 3)]
        self.servers = [Node("server", n, f"{subnet}.{n}", work, build) for n in (1, 2, 3)]
        self.nodes = self.coordinators + self.servers
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("TABLETD_")}
        # Operators' scripts were written for the build that founds the cluster.
        self.operator = self.command_line(build)

    def command_line(self, build: Build) -> CommandLine:
        endpoints = ",".join(f"{node.host}:{GRPC}" for node in self.nodes)
        login = {"TABLETD_ENDPOINT": endpoints, "TABLETD_USER": "admin", "TABLETD_PASSWORD": PASSWORD}
        return CommandLine(build, self.environment | login)

    def found(self) -> None:
        add_user = [str(self.operator.build.binary), "user", "add", "admin", "--role", "admin"]
        add_user += ["--users", str(self.work / "users")]
        subprocess.run(add_user, input=PASSWORD, text=True, env=self.environment, capture_output=True, check=True)
        for node in self.nodes:
            self.spawn(node, node.build)
        for node in self.nodes:
            self.wait_ready(node)
        wait_until("three voters", lambda: len(self.operator.run("quorum")[0]["voters"]) == 3)
        self.wait_green()

    def spawn(self, node: Node, build: Build) -> subprocess.Popen[bytes]:
        coordinators = ",".join(f"{peer.host}:{GRPC}" for peer in self.coordinators)
        command = [str(build.binary), node.role, "--id", str(node.number), "--dir", str(node.directory)]
        command += ["--remote", str(self.remote), "--users", str(self.work / "users")]
        for flag, port in [("--listen", GRPC), ("--http-listen", HTTP), ("--fluss-listen", FLUSS)]:
            command += [flag, f"{node.host}:{port}"]
        if node.role == "coordinator":
            command += ["--bootstrap", "--join", coordinators, "--set", "controller.quorum.auto.join.enable=true"]
        else:
            command += ["--coordinator", coordinators]
        for setting in SETTINGS:
            command += ["--set", setting]
        with node.output.open("a") as output:
            print(f"--- starting the {build.name} build", file=output, flush=True)
            node.process = subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
        node.build = build
        return node.process

    def wait_ready(self, node: Node) -> None:
        def is_ready() -> bool:
            node.check_running()
            probe = [str(node.build.binary), "probe", "--ready", f"{node.host}:{HTTP}"]
            return subprocess.run(probe, env=self.environment, capture_output=True, check=False).returncode == 0

        wait_until(f"{node.name} to be ready", is_ready)

    def wait_green(self) -> None:
        self.operator.run(f"status --wait-green {PATIENCE_S}s")

    def start(self, node: Node, build: Build) -> None:
        self.spawn(node, build)
        self.wait_ready(node)
        self.wait_green()

    def roll(self, node: Node, build: Build) -> None:
        node.terminate()
        self.start(node, build)

    def active_coordinator(self) -> Node:
        return self.coordinators[int(self.operator.run("quorum")[0]["leader"]) - 1]

    def give_coordination_to(self, build: Build) -> None:
        """A coordinator that stops hands over to a live one, so the rivals are stopped first."""
        for _ in range(10):
            active = self.active_coordinator()
            if active.build == build:
                return
            rivals = [node for node in self.coordinators if node.build != build and node is not active]
            for node in rivals:
                node.terminate()
            wait_until("the rivals to be missed", partial(self.has_live_voters, len(self.coordinators) - len(rivals)))
            active.terminate()
            for node in [*rivals, active]:
                self.spawn(node, node.build)
            for node in [*rivals, active]:
                self.wait_ready(node)
            self.wait_green()
        raise AssertionError(f"no coordinator of the {build.name} build gets elected")

    def has_live_voters(self, count: int) -> bool:
        return sum(voter["live"] for voter in self.operator.run("quorum")[0]["voters"]) == count

    def give_tiering_to(self, build: Build, tables: list[str]) -> None:
        """A table stays with the server that took it over while the others were away."""

        def is_tiered_by_build(table: str) -> bool:
            tierer = self.operator.run(f"lake status {table}")[0]["server"]
            return any(server.number == tierer and server.build == build for server in self.servers)

        others = [server for server in self.servers if server.build != build]
        for server in others:
            server.terminate()
        wait_until("tiering to move", lambda: all(map(is_tiered_by_build, tables)))
        for server in others:
            self.spawn(server, server.build)
        for server in others:
            self.wait_ready(server)
        self.wait_green()

    def check_nodes(self) -> None:
        for node in self.nodes:
            node.check_running()
            assert "panicked" not in node.output.read_text(), f"{node.name} has panicked"

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()
