"""The alert rules and the dashboard, against promtool and against a Prometheus that scrapes a secured cluster."""

import json
import re
import subprocess
from urllib.parse import urlencode

import pytest
import yaml
from pods import SECURE, Release
from support.cluster import ROOT, free_ports, tail
from support.waiting import PATIENCE, wait_for
from tools import DEPLOY, PASSWORD, get, run

ALERTS = DEPLOY / "prometheus/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]
DASHBOARD = json.loads((DEPLOY / "grafana/tabletd.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]


def test_promtool_accepts_the_configuration_and_the_rules():
    run("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    run("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


def test_every_alert_is_documented_and_is_seen_to_fire():
    tests = yaml.safe_load((DEPLOY / "prometheus/alerts_test.yml").read_text())["tests"]
    fired = {check["alertname"] for test in tests for check in test["alert_rule_test"] if "exp_alerts" in check}
    documented = set(re.findall(r"`(Tabletd\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    assert {rule["alert"] for rule in RULES} == fired == documented


class Prometheus:
    def __init__(self, address):
        self.address = address

    def ask(self, path, **parameters):
        status, body = get(self.address, f"/api/v1/{path}?{urlencode(parameters)}")
        assert status == 200, body
        return json.loads(body)["data"]

    def query(self, expression):
        return self.ask("query", query=expression)["result"]

    def by(self, label, expression):
        return {series["metric"][label]: float(series["value"][1]) for series in self.query(expression)}

    def alerts(self):
        """Pending ones too: promtool's tests cover how long each waits."""
        return {
            (alert["labels"]["alertname"], alert["labels"].get("server_id")) for alert in self.ask("alerts")["alerts"]
        }


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    with Release(tmp_path_factory.mktemp("release"), *SECURE) as release:
        release.client("table", "create", "t", "--columns", "id BIGINT", "--key", "id", "--buckets", 6)
        release.client.wait_green()
        yield release


@pytest.fixture(scope="module")
def prometheus(release, tmp_path_factory):
    home = tmp_path_factory.mktemp("prometheus")
    job = {
        "job_name": "tabletd",
        "scheme": "https",
        "tls_config": {"ca_file": str(release.ca)},
        "basic_auth": {"username": "gate", "password": PASSWORD},
        "static_configs": [{"targets": [pod.address("http") for pod in release.pods]}],
    }
    intervals = {"scrape_interval": "2s", "evaluation_interval": "2s"}
    config = {"global": intervals, "rule_files": [str(ALERTS)], "scrape_configs": [job]}
    (home / "prometheus.yml").write_text(yaml.safe_dump(config))
    host = release.machine.host_of("prometheus")
    address = f"{host}:{free_ports(host, 1)[0]}"
    with (home / "output").open("wb") as output:
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=home, stderr=output)
    try:
        wait_for("Prometheus to start", lambda: get(address, "/-/ready")[0] == 200)
        prometheus = Prometheus(address)
        wait_for("every node to be scraped", lambda: prometheus.by("job", "sum by (job) (up)") == {"tabletd": 6})
        yield prometheus
    finally:
        process.kill()
        process.wait(PATIENCE)
        print(tail(home / "output"))


def test_every_metric_in_use_exists_and_every_panel_has_data(release, prometheus):
    names = set(re.findall(r"tabletd_\w+", " ".join(QUERIES + [rule["expr"] for rule in RULES])))
    waiting = names | {query.replace("$job", "tabletd").replace("$__rate_interval", "1m") for query in QUERIES}

    def all_have_data():
        release.client("put", "t", '{"id":1}')
        release.client("get", "t", "id=1")
        release.client("changes", "t", "--consumer", "watcher")
        assert release.client.attempt("table", "describe", "missing").returncode == 2
        waiting.difference_update([query for query in waiting if prometheus.query(query)])
        return not waiting

    try:
        wait_for("data", all_have_data)
    except TimeoutError:
        pytest.fail(f"no data for {sorted(waiting)}")
    rules = [rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == len(RULES) and not [rule for rule in rules if rule["health"] == "err"]


def test_a_dead_server_is_still_counted_and_raises_its_alerts(release, prometheus):
    def counter(name):
        return prometheus.by("server_id", f'tabletd_{name}{{server_id!=""}}')

    wait_for("all to be in sync", lambda: counter("in_sync_replicas") == {"0": 6, "1": 6, "2": 6})
    expected = {("TabletdNodeUnreachable", None), ("TabletdServerDown", "2"), ("TabletdReplicasOutOfSync", "2")}
    wait_for("silence", lambda: not expected & prometheus.alerts())

    release.servers[2].kill()
    wait_for("the alerts", lambda: expected <= prometheus.alerts())
    assert counter("num_replicas")["2"] == 6 and counter("in_sync_replicas")["2"] == 0

    release.servers[2].start()
    wait_for("the alerts to end", lambda: not expected & prometheus.alerts())
