"""Runs the rendered chart's commands and probes as plain processes, standing in for a kubelet.

Each pod has a loopback address in place of its name, and a folder in place of its root.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import yaml
from support.cluster import BINARY, environment, tail
from support.waiting import PATIENCE, wait_for
from tools import DEPLOY, PASSWORD, Client, Done, attempt, get, make_secrets, own_loopback_network, run

CHART = DEPLOY / "helm/tabletd"
SECURE = ("remote.claim=remote", "auth.secret=auth", "tls.secret=tls")
SMALL = r"server.settings.memory\.budget=256MiB"


def set_flags(*values: str) -> list[str]:
    return [f"--set={value}" for value in values]


def render(*values: str, release: str = "tabletd") -> dict[tuple[str, str], Any]:
    """The objects by kind and name."""
    objects = yaml.safe_load_all(run("helm", "template", release, CHART, *set_flags(*values)))
    return {(item["kind"], item["metadata"]["name"]): item for item in objects if item}


class Machine:
    """What all pods share: the program, the Secrets and the claim `remote`, each in a folder of its name."""

    def __init__(self, root: Path) -> None:
        self.root, self.network = root, own_loopback_network()
        for folder in ("bin", "remote", "auth"):
            (root / folder).mkdir()
        (root / "bin/tabletd").symlink_to(BINARY)
        (root / "auth/gate-password").write_text(PASSWORD)
        (root / "auth/node-secret").write_text("a secret that the nodes share")
        (root / "auth/users").symlink_to(root / "tls/users")
        make_secrets(root / "tls", (f"{self.network}.{last}" for last in (1, 2, 3, 11, 12, 13, 14)))

    def host_of(self, pod: str) -> str:
        node = re.fullmatch(r"tabletd-(coordinator|server)-(\d)", pod)
        return f"{self.network}.{int(node[2]) + (11 if node[1] == 'server' else 1) if node else 100}"


class Pod:
    def __init__(
        self,
        machine: Machine,
        name: str,
        spec: Any,
        scripts: Mapping[str, str],
        root: Path,
        claims: Mapping[str, Path] = {},
    ) -> None:
        self.machine, self.name, self.spec, self.root = machine, name, spec, root
        [self.container] = self.spec["containers"]
        self.host = machine.host_of(name)
        self.process: subprocess.Popen[bytes] | None = None
        self.env = {"PATH": f"{machine.root / 'bin'}:{os.environ['PATH']}"}
        for variable in self.container["env"]:
            self.env[variable["name"]] = self.value_of(variable)
        self.mount(scripts, claims)

    def value_of(self, variable: Any) -> str:
        match variable:
            case {"value": text}:
                return self.localise(text)
            case {"name": _, **rest} if not rest:
                return ""
            case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                return self.name
            case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                return (self.machine.root / secret / key).read_text()
        raise NotImplementedError(variable)

    def localise(self, text: str) -> str:
        text = re.sub(r"\$\((\w+)\)", lambda found: self.env.get(found[1], found[0]), text)
        text = re.sub(r"0\.0\.0\.0|127\.0\.0\.1", self.host, text)
        pod_name = r"((tabletd-\w+)-\d+)\.\2\.default\.svc\.cluster\.local"
        text = re.sub(pod_name, lambda found: self.machine.host_of(found[1]), text)
        return re.sub(r"(^|=)/", rf"\1{self.root}/", text)

    def mount(self, scripts: Mapping[str, str], claims: Mapping[str, Path]) -> None:
        volumes = {volume["name"]: volume for volume in self.spec.get("volumes", [])}
        for mount in self.container.get("volumeMounts", []):
            path = self.root / mount["mountPath"].lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            match volumes.get(mount["name"]):
                case {"secret": {"secretName": name}} | {"persistentVolumeClaim": {"claimName": name}}:
                    path.symlink_to(claims.get(name, self.machine.root / name))
                case {"configMap": _}:
                    path.mkdir()
                    for file, text in scripts.items():
                        (path / file).write_text(text)
                case _:
                    path.mkdir()

    def address(self, port_name: str) -> str:
        [port] = [port["containerPort"] for port in self.container["ports"] if port["name"] == port_name]
        return f"{self.host}:{port}"

    def execute(self, command: list[str]) -> Done:
        return attempt(*map(self.localise, command), env=self.env)

    def start(self) -> None:
        """/tmp is kept, as it is when a container restarts inside its pod."""
        command = [self.localise(word) for word in self.container["command"] + self.container["args"]]
        with (self.root / "output").open("ab") as output:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment(**self.env)
            )

    def stop(self) -> None:
        assert self.process
        self.process.terminate()
        assert self.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0

    def kill(self) -> None:
        if self.process:
            self.process.kill()
            self.process.wait(PATIENCE)

    def lose_disk(self) -> None:
        self.kill()
        shutil.rmtree(self.root / "data")
        (self.root / "data").mkdir()

    def check_alive(self) -> None:
        assert self.process and self.process.poll() is None, f"{self.name} has exited:\n{tail(self.root / 'output')}"

    def answers(self, path: str) -> bool:
        self.check_alive()
        secure = self.container["livenessProbe"]["httpGet"]["scheme"] == "HTTPS"
        return get(self.address("http"), path, self.machine.root / "tls/ca.crt" if secure else None)[0] == 200

    def probe(self) -> Done:
        return self.execute(self.container["readinessProbe"]["exec"]["command"])

    def pre_stop(self) -> Done:
        return self.execute(self.container["lifecycle"]["preStop"]["exec"]["command"])

    def wait_registered(self) -> None:
        wait_for(f"{self.name} to register", lambda: self.answers("/readyz"))

    def wait_ready(self) -> None:
        self.wait_registered()
        assert self.answers(self.container["livenessProbe"]["httpGet"]["path"])
        wait_for(f"{self.name} to pass its probe", lambda: self.probe().returncode == 0, 3 * PATIENCE)


class Release:
    """An installed chart, which runs inside a `with` block."""

    def __init__(self, root: Path, *values: str) -> None:
        self.root, self.machine = root, Machine(root)
        self.objects = render(*values, SMALL, "rollout.preUpgradeTimeout=5s", "rollout.stopTimeoutSeconds=5")
        self.coordinators, self.servers = self.pods_of("tabletd-coordinator"), self.pods_of("tabletd-server")
        self.pods = self.coordinators + self.servers
        self.ca = root / "tls/ca.crt" if "tls.secret=tls" in values else None
        user = "admin" if "auth.secret=auth" in values else None
        self.client = Client([pod.address("grpc") for pod in self.servers], self.ca, user)

    def pod(self, name: str, template: Any) -> Pod:
        scripts = self.objects["ConfigMap", "tabletd-scripts"]["data"]
        return Pod(self.machine, name, template["spec"], scripts, self.root / name)

    def pods_of(self, name: str) -> list[Pod]:
        spec = self.objects["StatefulSet", name]["spec"]
        return [self.pod(f"{name}-{ordinal}", spec["template"]) for ordinal in range(spec["replicas"])]

    def hook(self, step: str, *values: str) -> Done:
        """Runs what Helm would before this step, towards a revision with these values."""
        objects = render(*SECURE, "rollout.preUpgradeTimeout=5s", *values)
        [job] = [
            item for item in objects.values() if item["metadata"].get("annotations", {}).get("helm.sh/hook") == step
        ]
        pod = self.pod("hook", job["spec"]["template"])
        try:
            return pod.execute(pod.container["command"])
        finally:
            shutil.rmtree(pod.root, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            for pod in self.pods:
                pod.start()
            for pod in self.pods:
                pod.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for pod in self.pods:
            pod.kill()
            # pytest shows this only for a test that has failed.
            print(f"--- {pod.name}\n{tail(pod.root / 'output')}")
