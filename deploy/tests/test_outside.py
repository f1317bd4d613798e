"""Fluss's clients reach the chart's servers through their node ports."""

import socket
import socketserver
import threading
from contextlib import ExitStack, contextmanager, suppress

from pods import SECURE, Release
from support.driver import Driver
from tools import PASSWORD, own_loopback_network


def relay(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextmanager
def node_port(address, target, used):
    """Stands in for kube-proxy."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            used.add(address)
            with socket.create_connection(target) as inner:
                threading.Thread(target=relay, args=(self.request, inner), daemon=True).start()
                relay(inner, self.request)

    with socketserver.ThreadingTCPServer(address, Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def test_a_client_outside_writes_and_reads_through_every_node_port(tmp_path):
    host, addresses, used = f"{own_loopback_network()}.1", [], set()
    values = (*SECURE, "coordinator.replicas=1", "tls.allowPlaintextFluss=true", f"flussOutside.host={host}")
    with Release(tmp_path, *values) as release, ExitStack() as stack:
        pods = {pod.name: pod for pod in release.pods}
        for (kind, _), item in release.objects.items():
            if kind == "Service" and item["spec"].get("type") == "NodePort":
                [port], pod = (
                    item["spec"]["ports"],
                    pods[item["spec"]["selector"]["statefulset.kubernetes.io/pod-name"]],
                )
                addresses.append((host, port["nodePort"]))
                stack.enter_context(node_port(addresses[-1], (pod.host, port["port"]), used))
        client = Driver("python")
        stack.callback(client.close)
        client.connect("{}:{}".format(*addresses[0]), user="admin", password=PASSWORD)
        client.create_table("fluss.t", "id INT", key="id", buckets=6)
        rows = [{"id": number} for number in range(60)]
        client.upsert("fluss.t", rows)
        assert client.lookup("fluss.t", rows) == rows
        assert len(addresses) == 3 and used == set(addresses)
