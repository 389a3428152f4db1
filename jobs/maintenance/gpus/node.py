"""Tries this machine's first GPU."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import torch

from cluster.errors import QuantfleetError
from cluster.pool import INLINE
from cluster.store import open_store
from jobs.api import submit
from jobs.maintenance.gpus.report import JobFigures, JobRun, NodeReport
from jobs.maintenance.gpus.tiny_job import write_tiny_job
from jobs.recipes.recipe import Recipe
from jobs.tracking.records import find_record
from workers.kernel_check import compare_kernels, synthetic, why_no_gpu

_DEVICE = "QUANTFLEET_DEVICE"
_SAMPLE = (4093, 2048, 1024)  # Enough programs for a race between them to show, and a tile that is not full.


def _run_job(recipe: Recipe, device: str) -> JobRun:
    with ExitStack() as stack:
        store = stack.enter_context(tempfile.TemporaryDirectory(prefix="quantfleet-store-"))
        stack.callback(os.environ.update, {_DEVICE: os.environ.get(_DEVICE, "")})
        os.environ[_DEVICE] = device
        started = time.monotonic()
        result = submit(recipe, store=store, address=INLINE)
        seconds = time.monotonic() - started
        stages = find_record(open_store(store), str(result.job)).stages
    return JobRun(
        seconds=seconds,
        task_seconds={name: stage.task_seconds for name, stage in stages.items()},
        gpu_tasks=sum(stage.gpu_tasks for stage in stages.values()),
        kl_mean={variant.name: variant.kl_mean for variant in result.variants},
    )


def compare_jobs(recipe: Recipe | None = None) -> JobFigures:
    """Run a job, by default the tiny one, inline on the CPU and then on the GPU, each in a new store."""
    with tempfile.TemporaryDirectory(prefix="quantfleet-tiny-") as folder:
        recipe, cpu = recipe or write_tiny_job(Path(folder)), None
        try:
            cpu = _run_job(recipe, "cpu")
            return JobFigures(cpu=cpu, gpu=_run_job(recipe, "cuda"))
        except QuantfleetError as error:
            return JobFigures(cpu=cpu, error=f"It failed on the {'GPU' if cpu else 'CPU'}. {error}")


def examine_node() -> NodeReport:
    if reason := why_no_gpu():
        return NodeReport(node=socket.gethostname(), error=reason)
    return NodeReport(
        node=socket.gethostname(),
        gpu=torch.cuda.get_device_name(0),
        kernels=list(compare_kernels(synthetic(*_SAMPLE), "cuda:0")),
        job=compare_jobs(),
    )
