"""The chart's gate, on real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from pods import SECURE, Release
from support.waiting import wait_for
from tools import Load


# On a slow machine a probe or a hook can run out of time before it comes to its verdict, so these two repeat it.
def check_passes(gate):
    wait_for("the gate to open", lambda: gate().returncode == 0)


def check_refuses(gate, saying):
    def names_the_cause():
        done = gate()
        assert done.returncode != 0, done
        return done.returncode == 1 and saying in done.stdout

    wait_for(f"the gate to say {saying!r}", names_the_cause)


@pytest.fixture
def release(tmp_path):
    with Release(tmp_path, *SECURE) as release:
        release.client("table", "create", "t", "--columns", "id BIGINT", "--key", "id", "--buckets", 3)
        release.client("put", "t", '{"id":1}')
        release.client.wait_green()
        yield release


@pytest.mark.parametrize("values", [("auth.secret=auth",), ("insecure=true", "rollout.waitForGreen=false")])
def test_the_smallest_cluster_starts_without_tls(tmp_path, values):
    with Release(tmp_path, "remote.claim=remote", "coordinator.replicas=1", "server.replicas=1", *values) as release:
        assert list(release.client.servers()) == [0]


def test_the_smallest_cluster_starts_with_listed_names_and_the_fluss_port_open(tmp_path):
    values = ("tls.nodeNames={tabletd node,outside coordinator}", "tls.allowPlaintextFluss=true")
    with Release(tmp_path, *SECURE, "coordinator.replicas=1", "server.replicas=1", *values) as release:
        assert list(release.client.servers()) == [0]
        assert not any("unknown variable" in (pod.root / "output").read_text() for pod in release.pods)


def test_a_cold_start_serves_before_any_pod_is_ready_and_ends_ready(release):
    for pod in release.pods:
        pod.kill()
    late, early = release.servers[0], release.servers[1:]
    # Servers first, which is the worse order.
    for pod in early + release.coordinators:
        pod.start()
    for pod in early:
        pod.wait_registered()
    release.client("put", "t", '{"id":2}')
    assert release.client("scan", "t", "--count") == [2]
    for pod in early:
        check_refuses(pod.probe, "server 0 is down")

    late.start()
    for pod in release.pods:
        pod.wait_ready()


def test_a_rollout_neither_starts_nor_goes_on_while_another_server_is_down(release):
    check_passes(lambda: release.hook("pre-upgrade"))
    down, untouched, restarted = release.servers
    down.stop()
    check_refuses(lambda: release.hook("pre-upgrade"), "server 0 is down")

    restarted.stop()
    restarted.start()
    restarted.wait_registered()
    check_refuses(restarted.probe, "server 0 is down")
    check_passes(untouched.probe)

    down.start()
    restarted.wait_ready()
    assert all(len(bucket["isr"]) == 3 for bucket in release.client("buckets", "t"))


def test_a_rollback_waits_for_any_server_but_the_one_that_it_replaces_first(release):
    first, _, last = release.servers
    last.stop()
    check_passes(lambda: release.hook("pre-rollback"))
    wait_for("the stop to be held", lambda: "server 2 is down" in first.pre_stop().stdout)
    last.start()
    last.wait_ready()
    wait_for("the stop to be free", lambda: first.pre_stop().stdout == "")

    first.stop()
    check_refuses(lambda: release.hook("pre-rollback"), "server 0 is down")


@pytest.mark.parametrize("step", ["pre-upgrade", "pre-rollback"])
def test_a_server_goes_only_if_it_is_both_draining_and_empty(release, step):
    def scale_in():
        return release.hook(step, "server.replicas=2", "rollout.waitForGreen=false")

    # With three replicas on three servers, it has nowhere to put them.
    release.client.attempt("drain", 2, "--no-wait")
    check_refuses(scale_in, "tabletd drain 2")
    release.client("drain", 2, "--cancel")
    release.client("table", "drop", "t", "--purge")
    wait_for("it to be empty", lambda: release.client.servers()[2]["num_replicas"] == 0)
    check_refuses(scale_in, "tabletd drain 2")
    release.client("drain", 2)
    check_passes(scale_in)


def test_a_hook_that_can_check_nothing_says_how_to_go_on(release):
    for pod in release.coordinators:
        pod.kill()
    refused = release.hook("pre-rollback")
    assert refused.returncode == 1 and "--no-hooks" in refused.stdout


def test_a_coordinator_is_ready_only_as_a_voter(release):
    def voters():
        return {voter["id"]: voter["directory_id"] for voter in release.client("quorum")[0]["voters"]}

    pod, before = release.coordinators[2], voters()
    release.client("quorum", "remove", 2)
    pod.stop()
    pod.start()
    pod.wait_registered()
    release.client.wait_green()
    check_refuses(pod.probe, "voter")

    pod.lose_disk()
    pod.start()
    pod.wait_ready()
    assert len(voters()) == 3 and voters()[2] != before[2]


def test_a_server_on_a_new_disk_is_ready_once_it_has_its_replicas_back(release):
    pod = release.servers[1]
    pod.lose_disk()
    pod.start()
    pod.wait_ready()
    assert release.client.servers()[1]["in_sync_replicas"] == 3
    release.client("verify", "t")


def test_both_roles_roll_at_once_under_load_with_no_client_error(release):
    def roll(pods):
        for pod in reversed(pods):
            pod.stop()
            pod.start()
            pod.wait_ready()

    load = Load(release.client)
    release.client.wait_green()
    with load.running(), ThreadPoolExecutor(2) as controllers:
        list(controllers.map(roll, (release.coordinators, release.servers)))
        load.advance()
