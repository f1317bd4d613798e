"""The chart under Kubernetes' real StatefulSet, disruption and Job controllers, with a load that must see no error."""

import shutil
from contextlib import contextmanager

import pytest
from kubelet import Kubelet
from kubernetes import ControlPlane
from pods import CHART, SECURE, SMALL, Machine, set_flags
from support.waiting import PATIENCE, wait_for
from tools import Client, Load

pytestmark = pytest.mark.kubernetes

SERVERS = [f"tabletd-server-{ordinal}" for ordinal in range(3)]
COORDINATORS = [f"tabletd-coordinator-{ordinal}" for ordinal in range(3)]
WAIT = ("--wait", "--timeout=8m")


class Site:
    def __init__(self, plane, kubelet):
        self.plane, self.kubelet, machine = plane, kubelet, kubelet.machine
        self.client = Client([f"{machine.host_of(pod)}:9120" for pod in SERVERS], machine.root / "tls/ca.crt", "admin")

    def upgrade(self, *values, flags=WAIT):
        return self.plane.attempt("helm", "upgrade", "tabletd", CHART, "--reuse-values", *set_flags(*values), *flags)

    def wait(self, what, probe):
        return wait_for(what, lambda: self.kubelet.check() or probe(), 4 * PATIENCE)

    def pods(self):
        pods = (pod for pod in self.kubelet.latest.values() if pod["spec"]["restartPolicy"] == "Always")
        return {pod["metadata"]["name"]: pod for pod in pods}

    def tag(self, name):
        return name in (pods := self.pods()) and pods[name]["spec"]["containers"][0]["image"].partition(":")[2]

    def wait_settled(self):
        for role in ("coordinator", "server"):
            self.plane("kubectl", "rollout", "status", f"statefulset/tabletd-{role}", "--timeout=8m")
        self.client.wait_green()

    def evict(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        return self.plane.request("POST", f"pods/{name}/eviction", eviction)[0]

    @contextmanager
    def holding(self, name):
        self.kubelet.held.add(name)
        try:
            yield
        finally:
            self.kubelet.held.clear()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"))
    plane = ControlPlane(machine.root / "kubernetes", f"{machine.network}.250")
    kubelet = Kubelet(plane, machine)
    with plane.running(), kubelet.serving():
        identity = ("serviceAccount.create=true", "serviceAccount.annotations.role=reads-s3")
        values = set_flags(*SECURE, SMALL, *identity, "image.tag=first", "rollout.preUpgradeTimeout=15s")
        plane("helm", "install", "tabletd", CHART, *values, *WAIT)
        site = Site(plane, kubelet)
        site.client.wait_for_members(3, 3)
        site.load = Load(site.client)
        with site.load.running():
            yield site
        site.client("verify", "batched")
        plane("helm", "uninstall", "tabletd")
        site.wait("all pods to go", lambda: not site.pods())


@pytest.fixture
def site(installed):
    installed.wait_settled()
    installed.kubelet.stopped.clear()
    yield installed
    installed.load.advance()
    installed.kubelet.check()


def test_pods_run_under_the_named_account(site):
    assert {pod["spec"]["serviceAccountName"] for pod in site.pods().values()} == {"tabletd"}
    assert site.plane.get("serviceaccounts/tabletd")["metadata"]["annotations"]["role"] == "reads-s3"


def test_an_upgrade_restarts_each_pod_once_and_in_order(site):
    assert site.upgrade("image.tag=second").returncode == 0
    site.wait_settled()
    for role in (SERVERS, COORDINATORS):
        assert [name for name in site.kubelet.stopped if name in role] == role[::-1]
        assert {site.tag(name) for name in role} == {"second"}


def test_a_rollback_in_mid_rollout_takes_no_second_server(site):
    tag = site.tag(SERVERS[1])
    with site.holding(SERVERS[1]):
        assert site.upgrade("image.tag=regretted", flags=()).returncode == 0
        site.wait("the rollout to reach server 1", lambda: site.tag(SERVERS[1]) == "regretted")
        assert site.plane.attempt("helm", "rollback", "tabletd").returncode != 0
        assert "server 1 is down" in site.kubelet.hook_output

        # Without the hook the controller deletes server 2, which then waits for server 1.
        site.plane(
            "helm", "rollback", "tabletd", "--no-hooks", len(site.plane("helm", "history", "tabletd").splitlines()) - 3
        )
        site.wait("server 2 to be deleted", lambda: SERVERS[2] in site.kubelet.asked_to_stop)
        for _ in range(3):
            site.load.advance()
        assert site.kubelet.stopped.count(SERVERS[2]) == 1
    site.wait_settled()
    assert {site.tag(name) for name in SERVERS + COORDINATORS} == {tag}


def test_an_image_that_never_starts_is_rolled_back(site):
    assert site.upgrade("image.tag=missing", flags=("--no-hooks",)).returncode == 0
    site.wait("the last pods", lambda: site.tag(SERVERS[2]) == site.tag(COORDINATORS[2]) == "missing")
    site.plane("helm", "rollback", "tabletd", *WAIT)
    site.wait_settled()
    assert sorted(site.kubelet.stopped) == [COORDINATORS[2], SERVERS[2]]


def test_a_pod_that_is_deleted_in_a_held_rollout_comes_back_on_the_new_revision(site):
    def has_fix(name):
        return name in (pods := site.pods()) and "fix" in pods[name]["metadata"]["annotations"]

    with site.holding(SERVERS[2]):
        assert site.upgrade("server.podAnnotations.fix=yes", flags=("--no-hooks",)).returncode == 0
        site.wait("the rollout to be held", lambda: has_fix(SERVERS[2]))
        site.plane("kubectl", "delete", "pod", SERVERS[0], "--wait=false")
        site.wait("server 0 to be deleted", lambda: SERVERS[0] in site.kubelet.asked_to_stop)
    site.wait("server 0 to have the fix", lambda: has_fix(SERVERS[0]))
    site.wait_settled()
    assert site.kubelet.stopped.count(SERVERS[0]) == 1


def test_a_second_eviction_waits_for_the_first_server(site):
    with site.holding(SERVERS[0]):
        site.wait("the first eviction", lambda: site.evict(SERVERS[0]) == 201)
        site.wait("server 0 to stop", lambda: SERVERS[0] not in site.kubelet.running)
        assert site.evict(SERVERS[1]) == 429
    site.wait("the second eviction", lambda: site.evict(SERVERS[1]) == 201)
    site.wait("server 1 to stop", lambda: SERVERS[1] in site.kubelet.stopped)


def test_scaling_out_and_in(site):
    assert site.upgrade("server.replicas=4").returncode == 0
    site.wait("the new server's share", lambda: site.client.servers().get(3, {}).get("num_replicas"))
    site.client("rebalance")
    assert site.upgrade("server.replicas=3").returncode != 0
    assert "tabletd drain 3" in site.kubelet.hook_output
    assert site.upgrade("server.replicas=4", "coordinator.replicas=2").returncode != 0
    assert "tabletd quorum remove 2" in site.kubelet.hook_output

    site.client("drain", 3)
    assert site.upgrade("server.replicas=3", "coordinator.replicas=3").returncode == 0
    site.wait("the pod to go", lambda: "tabletd-server-3" not in site.pods())
    site.wait("its removal", lambda: site.client.attempt("remove", 3).returncode == 0)
    site.plane("kubectl", "delete", "pvc", "data-tabletd-server-3")
    assert site.kubelet.stopped == ["tabletd-server-3"]


@pytest.mark.parametrize("name", [SERVERS[1], COORDINATORS[0]])
def test_a_lost_claim_is_replaced(site, name):
    disk = (site.kubelet.running[name].root / "data").resolve()
    site.plane("kubectl", "delete", "pvc", f"data-{name}", "--wait=false")
    site.plane("kubectl", "delete", "pod", name)
    shutil.rmtree(disk)
    site.wait("a new pod", lambda: name in site.kubelet.running)
    site.wait_settled()
    site.client.wait_for_members(3, 3)
    assert (site.kubelet.running[name].root / "data").resolve() != disk
    assert all(len(bucket["isr"]) == 3 for bucket in site.client("buckets", "batched"))
