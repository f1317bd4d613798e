"""Kubernetes' own API server and controllers, on loopback. Nothing here runs a container."""

import http.client
import json
import secrets
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from support.cluster import environment
from support.waiting import PATIENCE, wait_for
from tools import Done, attempt, run

CONTROLLERS = "statefulset,disruption,job,garbagecollector,serviceaccount,pvc-protection"
PORT = 6443


class ControlPlane:
    def __init__(self, root: Path, host: str) -> None:
        self.root, self.host, self.token = root, host, secrets.token_hex()
        self.config = root / "kubeconfig"

    def request(self, method: str, path: str, body: Any = None) -> tuple[int, Any]:
        """`path` is within the core API's default namespace, unless it starts with a slash."""
        trust = ssl.create_default_context(cafile=self.root / "tls.crt")
        connection = http.client.HTTPSConnection(self.host, PORT, timeout=PATIENCE, context=trust)
        kind = "application/strategic-merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"authorization": f"Bearer {self.token}", "content-type": kind}
        try:
            path = path if path.startswith("/") else f"/api/v1/namespaces/default/{path}"
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.load(reply)
        finally:
            connection.close()

    def get(self, path: str) -> Any:
        """None if it does not exist."""
        status, found = self.request("GET", path)
        assert status in (200, 404), found
        return found if status == 200 else None

    def attempt(self, *command: object) -> Done:
        """Runs helm or kubectl."""
        return attempt(*command, env={"KUBECONFIG": str(self.config), "HOME": str(self.root)})

    def __call__(self, *command: object) -> str:
        done = self.attempt(*command)
        assert done.returncode == 0, f"{command}:\n{done.stdout}{done.stderr}"
        return done.stdout

    @contextmanager
    def program(self, name: str, **flags: object) -> Iterator[None]:
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        with (
            (self.root / f"{name}.log").open("wb") as log,
            subprocess.Popen([name, *words], stdout=log, stderr=log, env=environment()) as process,
        ):
            try:
                yield
            finally:
                process.kill()

    def write_files(self) -> None:
        self.root.mkdir()
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 1, "-subj", "/CN=kubernetes"),
            *("-addext", f"subjectAltName=IP:{self.host}"),
            *("-keyout", self.root / "tls.key", "-out", self.root / "tls.crt"),
        )
        (self.root / "tokens").write_text(f"{self.token},admin,admin,system:masters\n")
        server, ca = f"--server=https://{self.host}:{PORT}", f"--certificate-authority={self.root / 'tls.crt'}"
        self("kubectl", "config", "set-cluster", "own", server, ca)
        self("kubectl", "config", "set-credentials", "own", f"--token={self.token}")
        self("kubectl", "config", "set-context", "own", "--cluster=own", "--user=own")
        self("kubectl", "config", "use-context", "own")

    @contextmanager
    def running(self) -> Iterator[None]:
        self.write_files()
        clients, peers, key = f"http://{self.host}:2379", f"http://{self.host}:2380", self.root / "tls.key"
        etcd = self.program(
            "etcd",
            data_dir=self.root / "etcd",
            listen_client_urls=clients,
            advertise_client_urls=clients,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
        )
        api_server = self.program(
            "kube-apiserver",
            etcd_servers=clients,
            bind_address=self.host,
            advertise_address=self.host,
            secure_port=PORT,
            # It would refuse a loopback address.
            endpoint_reconciler_type="none",
            tls_cert_file=self.root / "tls.crt",
            tls_private_key_file=key,
            token_auth_file=self.root / "tokens",
            authorization_mode="RBAC",
            service_cluster_ip_range="10.0.0.0/24",
            service_account_issuer="https://kubernetes.invalid",
            service_account_key_file=key,
            service_account_signing_key_file=key,
        )
        controllers = self.program(
            "kube-controller-manager",
            kubeconfig=self.config,
            controllers=CONTROLLERS,
            leader_elect="false",
            secure_port=0,
        )
        with ExitStack() as programs:
            programs.enter_context(etcd)
            programs.enter_context(api_server)
            wait_for("the API server", lambda: self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0)
            programs.enter_context(controllers)
            wait_for("the controllers", lambda: self.get("serviceaccounts/default"))
            yield
