"""A head and worker nodes with logical GPUs, on loopback. A child process runs them, and obeys stdin."""

import os
import secrets
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from cluster.embedded import LOOPBACK_ENVIRONMENT, NODE_ENVIRONMENT
from tests.support.servers import free_ports, kill_tree


class RayCluster:
    def __init__(self, process, port, token):
        self.process, self.address, self.token = process, f"http://127.0.0.1:{port}", token
        self._await_done()

    def _await_done(self):
        assert any(line.strip() == "done" for line in self.process.stdout), "The cluster's process ended"

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)
        self._await_done()

    def processes(self, text):
        """Those that this cluster started, whose command line holds the text."""
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if text in " ".join(process.cmdline()) else []
        return found


@contextmanager
def ray_cluster(environment):
    with tempfile.TemporaryDirectory(prefix="qf-", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file, Ray's dashboard does not probe cloud metadata.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        (port,), token = free_ports(1), secrets.token_hex(32)
        own = {"HOME": home, "RAY_TMPDIR": home, "RAY_AUTH_TOKEN": token, "QUANTFLEET_PYTHON": sys.executable}
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(port)],
            env=os.environ | LOOPBACK_ENVIRONMENT | NODE_ENVIRONMENT | own | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
        )
        try:
            yield RayCluster(process, port, token)
        finally:
            kill_tree(process.pid)
            process.communicate()


def serve(port):
    from ray.cluster_utils import Cluster

    cluster, workers = Cluster(), []

    def add_node(**resources):
        os.environ["QUANTFLEET_CACHE"] = tempfile.mkdtemp(dir=Path.home())  # No two nodes share a cache.
        # The default port of the agent, which starts jobs, may belong to the test run's embedded Ray.
        return cluster.add_node(
            node_ip_address="127.0.0.1",
            dashboard_agent_listen_port=free_ports(1)[0],
            object_store_memory=80 * 2**20,
            **resources,
        )

    add_node(num_cpus=0, include_dashboard=True, dashboard_host="127.0.0.1", dashboard_port=port)
    print("done", flush=True)
    for line in sys.stdin:
        if line.strip() == "add":
            workers.append(add_node(num_cpus=1, num_gpus=1, memory=8 * 2**30))
        else:
            # Left to Ray, the node's workers would outlive it for a moment, and could finish their tasks.
            kill_tree((node := workers.pop()).all_processes["raylet"][0].process.pid)
            cluster.remove_node(node, allow_graceful=False)
        print("done", flush=True)


if __name__ == "__main__":
    serve(int(sys.argv[1]))
