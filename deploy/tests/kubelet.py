"""Stands in for the scheduler and the kubelet: it runs the pods that the controllers make as plain processes."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kubernetes import ControlPlane
from pods import Machine, Pod

MISSING_IMAGE = "tabletd:missing"
POLL_SECONDS = 0.3


class Kubelet:
    def __init__(self, plane: ControlPlane, machine: Machine) -> None:
        self.plane, self.machine = plane, machine
        self.stopping = threading.Event()
        # By name: the pods whose process runs, and those that wait as if their image were still being pulled.
        self.running: dict[str, Pod] = {}
        self.held: set[str] = set()
        # The names of the pods that are in their preStop hook, and those whose process has been stopped, in order.
        self.asked_to_stop: set[str] = set()
        self.stopped: list[str] = []
        self.hook_output = ""
        self.tasks: dict[str, Future[None]] = {}
        self.latest: dict[str, Any] = {}

    def check(self) -> None:
        """Raises what has gone wrong in a pod's thread."""
        for task in [task for task in list(self.tasks.values()) if task.done()]:
            task.result()

    def claims_of(self, spec: Any) -> dict[str, Path]:
        """A claim that is made again gets an empty folder."""
        names = [
            volume["persistentVolumeClaim"]["claimName"]
            for volume in spec.get("volumes", [])
            if "persistentVolumeClaim" in volume
        ]
        folders = {}
        for name in (name for name in names if name != "remote"):
            claim = self.plane.get(f"persistentvolumeclaims/{name}")
            if not claim or "deletionTimestamp" in claim["metadata"]:
                raise LookupError(name)
            folders[name] = self.machine.root / "claims" / claim["metadata"]["uid"]
            folders[name].mkdir(parents=True, exist_ok=True)
        return folders

    def is_wanted(self, uid: str) -> bool:
        """Pauses first."""
        if self.stopping.wait(POLL_SECONDS):
            return False
        return uid in self.latest and "deletionTimestamp" not in self.latest[uid]["metadata"]

    def report(self, name: str, uid: str, phase: str, ready: bool = False) -> None:
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
        self.plane.request("PATCH", f"pods/{name}/status", {"metadata": {"uid": uid}, "status": status})

    def admit(self, name: str, uid: str, spec: Any) -> Pod | None:
        while self.is_wanted(uid):
            try:
                claims = self.claims_of(spec)
            except LookupError:
                continue
            self.plane.request(
                "POST", f"pods/{name}/binding", {"metadata": {"name": name, "uid": uid}, "target": {"name": "machine"}}
            )
            while name in self.held or spec["containers"][0]["image"] == MISSING_IMAGE:
                if not self.is_wanted(uid):
                    return None
            scripts = self.plane.get("configmaps/tabletd-scripts")["data"]
            return Pod(self.machine, name, spec, scripts, self.machine.root / "pods" / uid, claims)
        return None

    def run_node(self, pod: Pod, uid: str) -> None:
        pod.start()
        self.running[pod.name] = pod
        try:
            self.report(pod.name, uid, "Running")
            while self.is_wanted(uid):
                if pod.answers("/readyz") and pod.probe().returncode == 0:
                    self.report(pod.name, uid, "Running", ready=True)
                    break
            while self.is_wanted(uid):
                pod.check_alive()
            if not self.stopping.is_set():
                self.asked_to_stop.add(pod.name)
                self.report(pod.name, uid, "Running")
                assert pod.pre_stop().returncode == 0
                self.stopped.append(pod.name)
                pod.stop()
        finally:
            self.asked_to_stop.discard(pod.name)
            del self.running[pod.name]
            pod.kill()

    def run_pod(self, name: str, uid: str, spec: Any) -> None:
        pod = self.admit(name, uid, spec)
        if pod and spec["restartPolicy"] == "Never":
            done = pod.execute(pod.container["command"])
            self.hook_output = done.stdout + done.stderr
            self.report(name, uid, "Failed" if done.returncode else "Succeeded")
        elif pod:
            self.run_node(pod, uid)
        while self.is_wanted(uid):
            pass
        self.plane.request("DELETE", f"pods/{name}", {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}})

    def watch(self, pool: ThreadPoolExecutor) -> None:
        while not self.stopping.wait(POLL_SECONDS):
            self.latest = {pod["metadata"]["uid"]: pod for pod in self.plane.get("pods")["items"]}
            for uid, pod in self.latest.items():
                if uid not in self.tasks:
                    self.tasks[uid] = pool.submit(self.run_pod, pod["metadata"]["name"], uid, pod["spec"])

    @contextmanager
    def serving(self) -> Iterator[None]:
        with ThreadPoolExecutor(32) as pool:
            self.tasks["watch"] = pool.submit(self.watch, pool)
            try:
                yield
            finally:
                self.stopping.set()
                self.check()
