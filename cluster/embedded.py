"""A private Ray on this machine that listens and talks on loopback only."""

import logging
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version

from cluster import settings
from cluster.errors import InputError
from cluster.fleet import node_types

LOOPBACK_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Otherwise Ray listens on the machine's outward address.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# A reused worker cannot change its visible GPUs once CUDA has started, so it sees all and picks by index.
WORKER_ENVIRONMENT = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
# Ray would end a spare worker after a second idle, and the next would pay for starting torch and CUDA.
NODE_ENVIRONMENT = {"RAY_idle_worker_killing_time_threshold_ms": "120000"}
# Tensors travel through the store. Ray's own object store carries only small records.
_OBJECT_STORE_BYTES = 128 * 2**20
_EMBEDDED = "quantfleet_embedded"  # A resource that marks our own Ray.


def ray_is_running() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def ray_is_embedded() -> bool:
    """If so, settings that describe a cluster's nodes are meant for another."""
    return ray_is_running() and _EMBEDDED in sys.modules["ray"].cluster_resources()


def machine_gpus() -> list[int]:
    """The memory of each GPU that torch could use, without the cost of starting torch or Ray."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1") or not shutil.which("nvidia-smi") or version("torch").endswith("+cpu"):
        return []
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
    sizes = sorted(int(line) * 2**20 for line in lines if line.strip().isdecimal())
    return sizes[: len(visible.split(","))] if visible else sizes


def machine_gpu_memory() -> int:
    return min(machine_gpus(), default=0)


def memory_per_gpu() -> int:
    return settings.size("QUANTFLEET_GPU_MEMORY", str(machine_gpu_memory() or "24GB"))


def choose_device(has_gpu: bool | None = None) -> str:
    """The kind of device that will compute, which enters cache keys."""
    chosen = os.environ.get("QUANTFLEET_DEVICE", "").lower() or "auto"
    if chosen not in ("auto", "cpu", "cuda"):
        raise InputError(f"QUANTFLEET_DEVICE is {chosen!r}. Set it to auto, cpu or cuda.")
    if chosen != "auto":
        return chosen
    if has_gpu is None and ray_is_running():
        may_add = () if ray_is_embedded() else node_types()
        has_gpu = sys.modules["ray"].cluster_resources().get("GPU") or any(node.gpus for node in may_add)
    elif has_gpu is None:
        has_gpu = bool(machine_gpus())
    return "cuda" if has_gpu else "cpu"


def _replace(owner: object, name: str, value: object, until: ExitStack) -> None:
    until.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put Ctrl-C and SIGTERM off until the end, as a half-started Ray would leave processes behind."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda met, _: arrived.append(met)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def keeping_our_signals() -> Iterator[None]:
    """Go around `ray.init`, which would take SIGTERM over, and end in an abort with a native stack."""
    from ray._private import ray_constants, utils

    with ExitStack() as stack:
        _replace(utils, "set_sigterm_handler", lambda _: None, stack)
        _replace(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True, stack)
        yield


@contextmanager
def embedded_ray(cpus: int | None = None) -> Iterator[None]:
    # Ray would also count GPUs that torch cannot use, and later jobs would choose them.
    may_use_gpus = machine_gpu_memory() or choose_device() == "cuda"
    token = {"RAY_AUTH_TOKEN": secrets.token_hex(32)}  # Or Ray writes one into the home folder.
    # Socket paths are limited to about 100 bytes, which a deep TMPDIR would exceed.
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 20 else "/tmp"
    with ExitStack() as stack:
        stack.callback(os.environ.update, dict(os.environ))
        for name, value in (LOOPBACK_ENVIRONMENT | WORKER_ENVIRONMENT | NODE_ENVIRONMENT | token).items():
            os.environ[name] = value
            stack.callback(os.environ.pop, name, None)
        folder = tempfile.TemporaryDirectory(prefix="qf-", dir=parent, ignore_cleanup_errors=True)
        stack.enter_context(folder)
        import ray
        from ray._private import node, ray_constants
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        # The constant is read at import, which a program that embeds us may have done already.
        _replace(ray_constants, "ENABLE_RAY_CLUSTER", False, stack)
        # That server probes cloud metadata addresses even without a dashboard, and has no switch.
        _replace(node.Node, "start_api_server", lambda *_, **__: None, stack)
        # Ray reads its token once for each process, and another Ray may come before or after this one.
        (forget_token := AuthenticationTokenLoader.instance().reset_cache)()
        stack.callback(forget_token)
        stack.callback(_uninterrupted()(ray.shutdown))
        with _uninterrupted(), keeping_our_signals():
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=None if may_use_gpus else 0,
                resources={_EMBEDDED: 1},
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=folder.name,
            )
        yield
