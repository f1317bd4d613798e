"""What the chart and the Compose file say. test_rollout.py and test_image.py run them."""

import json
import tomllib

import pytest
import yaml
from pods import CHART, SECURE, render, set_flags
from support.cluster import BINARY, ROOT
from tools import DEPLOY, attempt, run

OPEN = ("remote.claim=remote", "insecure=true")
ALLOW_FLUSS = "tls.allowPlaintextFluss=true"
ROLES = ("coordinator", "server")
EVERYTHING = (
    "remote.url=s3://bucket/prefix,remote.secret=s3,auth.secret=auth",
    "image.pullSecrets[0].name=pull,server.persistence.storageClass=fast,server.podAnnotations.team=data",
    "server.env[0].name=TABLETD_LOG,server.env[0].value=debug,server.nodeSelector.disk=ssd",
    "server.tolerations[0].operator=Exists,rollout.waitForGreen=false",
)


def container(objects, role):
    return objects["StatefulSet", f"tabletd-{role}"]["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("values", [OPEN, SECURE, EVERYTHING])
def test_helm_lints_and_renders_it(values):
    run("helm", "lint", "--strict", CHART, *set_flags(*values))
    assert {kind for kind, _ in render(*values)} >= {"StatefulSet", "Service", "PodDisruptionBudget"}


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (("insecure=true",), "remote.url"),
        ((*OPEN, "remote.url=s3://bucket"), "remote.url"),
        (("insecure=true", "remote.url=/a/folder/in/each/pod"), "s3://"),
        (("remote.claim=remote",), "auth.secret"),
        ((*SECURE, "insecure=true"), "auth.secret"),
        ((*OPEN, "flussOutside.host=data.example"), "auth.secret"),
        ((*SECURE, "flussOutside.host=data.example"), "allowPlaintextFluss"),
        ((*OPEN, "server.replica=4"), "replica"),
        ((*OPEN, "coordinator.replicas=0"), "replicas"),
        ((*OPEN, "terminationGracePeriodSeconds=10"), "terminationGracePeriodSeconds"),
    ],
)
def test_wrong_values_are_refused_by_name(values, complaint):
    done = attempt("helm", "template", "tabletd", CHART, *set_flags(*values))
    assert done.returncode != 0 and complaint in done.stderr


@pytest.mark.parametrize("role", ROLES)
def test_nothing_that_green_needs_waits_for_readiness(role):
    objects = render(*SECURE)
    spec = objects["StatefulSet", f"tabletd-{role}"]["spec"]
    service = objects["Service", spec["serviceName"]]["spec"]
    assert spec["podManagementPolicy"] == "Parallel"
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    for probe in ("startupProbe", "livenessProbe"):
        assert container(objects, role)[probe]["httpGet"]["path"] == "/healthz"


@pytest.mark.parametrize("role", ROLES)
def test_a_role_has_a_disk_and_a_budget_and_selects_only_its_own_pods(role):
    objects, name = render(*SECURE), f"tabletd-{role}"
    [claim] = objects["StatefulSet", name]["spec"]["volumeClaimTemplates"]
    assert {"name": claim["metadata"]["name"], "mountPath": "/data"} in container(objects, role)["volumeMounts"]
    budget = objects["PodDisruptionBudget", name]["spec"]
    assert budget["maxUnavailable"] == 1
    pods = {key: item["spec"]["template"] for key, item in objects.items() if key[0] in ("StatefulSet", "Job")}
    for selector in (budget["selector"]["matchLabels"], objects["Service", name]["spec"]["selector"]):
        selected = [key for key, pod in pods.items() if selector.items() <= pod["metadata"]["labels"].items()]
        assert selected == [("StatefulSet", name)]


def variables(objects, role):
    return {variable["name"]: variable.get("value") for variable in container(objects, role)["env"]}


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("values", "host", "accepted"),
    [(OPEN, "0.0.0.0", None), (SECURE, "127.0.0.1", None), ((*SECURE, ALLOW_FLUSS), "0.0.0.0", "true")],
)
def test_with_tls_the_fluss_port_is_open_only_if_that_is_accepted(role, values, host, accepted):
    objects = render(*values)
    assert any(arg.startswith(f"--fluss-listen={host}:") for arg in container(objects, role)["args"])
    assert variables(objects, role).get("TABLETD_TLS_ALLOW_PLAINTEXT_FLUSS") == accepted
    for ports in (container(objects, role)["ports"], objects["Service", f"tabletd-{role}"]["spec"]["ports"]):
        assert ("fluss" in [port["name"] for port in ports]) == (host == "0.0.0.0")


@pytest.mark.parametrize("role", ROLES)
def test_node_names_are_passed_as_a_variable(role):
    assert variables(render(*SECURE, "tls.nodeNames={a b,c}"), role)["TABLETD_TLS_NODE_NAMES"] == "a b,c"


@pytest.mark.parametrize(("env", "accepted"), [({}, "false"), ({"TABLETD_TLS_ALLOW_PLAINTEXT_FLUSS": "true"}, "true")])
def test_compose_accepts_plaintext_fluss_beside_tls_only_when_told(env, accepted):
    config = json.loads(run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json", env=env))
    for service in config["services"].values():
        assert service["environment"]["TABLETD_TLS_ALLOW_PLAINTEXT_FLUSS"] == accepted


def test_a_server_tells_outside_clients_the_node_port_that_leads_to_it(tmp_path):
    objects = render(*SECURE, ALLOW_FLUSS, "flussOutside.host=data.example")
    service = objects["Service", "tabletd-server-2-fluss"]["spec"]
    pod = service["selector"]["statefulset.kubernetes.io/pod-name"]
    env = {name: value for name, value in variables(objects, "server").items() if name.startswith("OUTSIDE")}
    env |= {"POD_NAME": pod, "GATE_PASSED": str(tmp_path / "gate"), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    # It prints the settings with which the server would start.
    (tmp_path / "tabletd").write_text(f'#!/bin/sh\nexec "{BINARY}" config --json\n')
    (tmp_path / "tabletd").chmod(0o755)
    shown = map(json.loads, run("sh", CHART / "files/start.sh", "server", env=env).splitlines())
    told = {line["key"]: line["value"] for line in shown}["fluss-advertise"]
    assert told == f"data.example:{service['ports'][0]['nodePort']}" == "data.example:30125"


def test_values_that_the_chart_before_lacked_may_be_missing():
    newer = ("flussOutside", "serviceAccount", "rollout.stopTimeoutSeconds", "tls.nodeNames", "tls.allowPlaintextFluss")
    assert render(*SECURE, *(f"{name}=null" for name in newer)) == render(*SECURE)


def test_an_account_that_exists_is_named_and_not_created():
    objects = render(*SECURE, "serviceAccount.name=reader")
    assert objects["StatefulSet", "tabletd-server"]["spec"]["template"]["spec"]["serviceAccountName"] == "reader"
    assert "ServiceAccount" not in {kind for kind, _ in objects}


def test_adding_a_server_restarts_no_pod():
    before, after = render(*SECURE), render(*SECURE, "server.replicas=4")
    for key in (("StatefulSet", f"tabletd-{role}") for role in ROLES):
        assert before[key]["spec"]["template"] == after[key]["spec"]["template"]


def test_a_roles_settings_win_and_large_numbers_stay_whole(tmp_path):
    values = {"settings": {"move.limit": 2, "leader.auto-return": True}, "image": {"tag": 20260101}}
    values["coordinator"] = {"settings": {"move.limit": 3000000, "leader.auto-return": False}}
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    text = run("helm", "template", "tabletd", CHART, *set_flags(*OPEN), "--values", tmp_path / "values.yaml")
    assert '"tabletd:20260101"' in text
    for setting in ("move.limit=2", "move.limit=3000000", "leader.auto-return=true", "leader.auto-return=false"):
        assert text.count(f'"--set={setting}"') == 1


def test_a_long_release_name_leaves_room_for_the_revision_hash():
    assert all(len(name) <= 52 for kind, name in render(*OPEN, release="x" * 53) if kind == "StatefulSet")


def test_the_chart_names_this_version():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_compose_accepts_six_nodes_on_loopback_and_prometheus_lists_them():
    config = json.loads(run("docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format", "json"))
    services = config["services"].values()
    assert sorted(service["command"][0] for service in services) == ["coordinator"] * 3 + ["server"] * 3
    ports = [port for service in services for port in service["ports"]]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}
    assert len({port["published"] for port in ports}) == 18
    disks = {volume["source"] for service in services for volume in service["volumes"] if volume["target"] == "/data"}
    assert len(disks) == 6

    [job] = yaml.safe_load((DEPLOY / "prometheus/prometheus.yml").read_text())["scrape_configs"]
    http = [f"127.0.0.1:{port['published']}" for port in ports if port["target"] in (9121, 9131)]
    assert sorted(job["static_configs"][0]["targets"]) == sorted(http)
