"""Checks that a store, a cluster and this machine are fit for jobs."""

import os
import secrets
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from cluster.embedded import machine_gpu_memory
from cluster.errors import QuantfleetError, StoreError
from cluster.pool import INLINE
from cluster.ray_jobs import RayJobs
from cluster.sizes import format_size
from cluster.store import Store
from cluster.store.marker import connect_store
from jobs.maintenance.gpus.nodes import examine_gpu_nodes
from jobs.maintenance.gpus.report import NodeReport
from jobs.releases.gates import not_run, verdict
from jobs.releases.manifest import Check
from workers.runtimes.llama_cpp import find_llama_cpp
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import find_vllm


def _check(name: str, probe: Callable[[], str]) -> Check:
    try:
        return verdict(name, True, probe())
    except QuantfleetError as error:
        return verdict(name, False, str(error))


def _probe_access(store: Store, key: str) -> str:
    store.write(key, [b"quantfleet"])
    try:
        if store.read(key, 5, 5) != b"fleet" or key not in [entry.key for entry in store.entries("doctor")]:
            raise StoreError(f"{store.uri} does not give back what was written to it.")
    finally:
        store.delete(key)
    return f"{store.uri} can be written, read by range, listed and deleted from."


def _probe_conditions(store: Store, key: str) -> str:
    try:
        outcomes = [store.swap(key, b"1", None), store.swap(key, b"2", None)]
        first = store.read_versioned(key)[1]
        outcomes += [store.swap(key, b"3", first), store.swap(key, b"4", first)]
    finally:
        store.delete(key)
    if outcomes != [True, False, True, False]:
        raise StoreError(
            "The server ignores If-None-Match or If-Match, so overlapping jobs could roll `latest` back. "
            "Upgrade it, or run one job at a time."
        )
    return "Create-once and compare-and-swap both work."


def _store_checks(store: str | None) -> list[Check]:
    key = f"doctor/{secrets.token_hex(8)}"
    opened = partial(connect_store, store, for_jobs=True)
    access = _check("store", lambda: _probe_access(opened(), key))
    if access.status == "failed":
        return [access, not_run("conditional writes", "The store cannot be used.")]
    return [access, _check("conditional writes", lambda: _probe_conditions(opened(), key))]


def _address(given: str | None) -> str | None:
    address = given or os.environ.get("QUANTFLEET_ADDRESS") or None
    return INLINE if address and address.strip().lower() == INLINE else address


def _local_checks(is_inline: bool) -> list[Check]:
    if is_inline:
        cluster = not_run("cluster", "The address is inline, so jobs run in their own process, without Ray.")
    else:
        cluster = not_run("cluster", f"No address was given, so jobs use embedded Ray {version('ray')}.")
    if machine_gpu_memory():
        return [cluster, verdict("GPUs", True, "nvidia-smi lists one, and torch is not a CPU build.")]
    return [cluster, not_run("GPUs", "None that torch can use: jobs compute on the CPU.")]


def _cluster_checks(address: str | None) -> list[Check]:
    if address is None or address == INLINE:
        return _local_checks(address == INLINE)
    nodes: list[dict[str, float]] = []

    def probe() -> str:
        cluster = RayJobs(address)
        ray_version = cluster.check_access()
        nodes.extend(cluster.nodes())
        cpus, memory = (sum(node.get(resource, 0) for node in nodes) for resource in ("CPU", "memory"))
        return f"Ray {ray_version}: {len(nodes)} nodes, {cpus:g} CPUs, {format_size(memory)} of memory."

    reached = _check("cluster", probe)
    if count := sum(node.get("GPU", 0) for node in nodes):
        return [reached, verdict("GPUs", True, f"Ray counts {count:g}.")]
    why = "Ray counts none at present." if nodes else "The cluster cannot be reached."
    return [reached, not_run("GPUs", why)]


def _runtime_check(name: str, find: Callable[[], Runtime | None], absent: str) -> Check:
    try:
        runtime = find()
    except QuantfleetError as error:
        return verdict(name, False, str(error))
    if runtime is None:
        return not_run(name, f"{absent}, so jobs that are driven from here do not try releases in it.")
    return verdict(name, True, f"Version {runtime.version} at {runtime.program}.")


def examine(store: str | None, address: str | None) -> list[Check]:
    return [
        *_store_checks(store),
        *_cluster_checks(_address(address)),
        _runtime_check("llama.cpp", find_llama_cpp, "llama-server is not on PATH or in QUANTFLEET_LLAMA_CPP"),
        _runtime_check("vLLM", find_vllm, "QUANTFLEET_VLLM is not set"),
    ]


def examine_gpus(address: str | None) -> list[NodeReport]:
    address = _address(address)
    return examine_gpu_nodes(None if address == INLINE else address)
