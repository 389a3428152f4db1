"""How the runner scales: real stages on 1 and 2 workers, and its overhead for each task.

python -m benchmarks.workers stages --calibration TEXT
python -m benchmarks.workers overhead
"""

import argparse
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Self

import psutil

from cluster.cache import Cache
from cluster.documents import Value
from cluster.embedded import embedded_ray
from cluster.graph import Graph, Task
from cluster.outputs import Context, Output, Ref
from cluster.runner import Runner
from cluster.store import open_store
from jobs import load_recipe
from jobs.graphs.job import draft_job
from jobs.planner.plan import Plan, make_plan
from jobs.planner.request import pin

if TYPE_CHECKING:
    from cluster.ray_pool import Done


class _Quiet:
    task_seconds = 0.0

    def starting(self, *_: object) -> None:
        pass

    planned = note = tick = starting

    def finished(self, task: Task, done: "Done") -> None:
        self.task_seconds += done.seconds


def _time_stages(plan: Plan) -> dict[str, tuple[float, float]]:
    """For each stage, the seconds that passed and the seconds that its tasks took in all."""
    seconds, watch = dict[str, tuple[float, float]](), _Quiet()
    with tempfile.TemporaryDirectory() as store, Runner(Cache(open_store(store)), watch) as runner:
        while (draft := draft_job(plan, runner.cache, "cpu").draft).waiting:
            runner.run(runner.make(draft.graph, draft.waiting))
        for stage in ("collect", "quantize"):
            targets = [Ref(key=key) for key, node in draft.graph.nodes.items() if node.task.stage == stage]
            started, watch.task_seconds = time.perf_counter(), 0
            runner.run(runner.make(draft.graph, targets))
            seconds[stage] = time.perf_counter() - started, watch.task_seconds
    return seconds


def _confine_workers(cores: int) -> None:
    """A worker is one CPU. Left free, a lone worker would read ahead on a second core as well."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error, OSError):
            if process.name().startswith("ray::IDLE"):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, allowed)


def stages(model: str, calibration: str, tokens: int) -> None:
    def plan(**keys: int) -> Plan:
        settings = {
            "model": model,
            "calibration": calibration,
            "variants": ["Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M", "Q6_K", "NVFP4"],
        }
        return make_plan(pin(load_recipe(None, **settings, method="imatrix", eval_tokens=0, **keys)))

    seconds = {}
    for workers in (1, 2):
        with embedded_ray(cpus=workers):
            _time_stages(
                plan(calibration_tokens=64, window_tokens=32, shard_windows=1)
            )  # Starts every worker.
            _confine_workers(workers)
            seconds[workers] = _time_stages(plan(calibration_tokens=tokens))
    for stage in seconds[1]:
        for workers in (1, 2):
            elapsed, in_tasks = seconds[workers][stage]
            print(f"{stage} on {workers}: {elapsed:.1f} s, workers busy {in_tasks / workers / elapsed:.0%}")
        print(f"{stage}: ratio {seconds[1][stage][0] / seconds[2][stage][0]:.2f}")


class _Nothing(Output):
    stage = "nothing"

    number: int
    after: Ref | None

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, Value]]:
        return ((output, Value()) for output in batch)


def overhead() -> None:
    """Tasks that do nothing, in chains of ten. The time covers the graph, cache lookups and records too."""
    with embedded_ray():
        for count in (200, 1_000, 10_000):
            with tempfile.TemporaryDirectory() as store, Runner(Cache(open_store(store)), _Quiet()) as runner:
                started, graph, refs = time.perf_counter(), Graph(), list[Ref]()
                for number in range(count):
                    output = _Nothing(number=number, after=refs[-1] if number % 10 else None)
                    refs.append(graph.add(output, Task("nothing", str(number))))
                runner.run(runner.make(graph, refs[9::10]))
                each = (time.perf_counter() - started) / count
            if count > 200:  # The first round only starts the workers.
                print(f"{count:,} tasks: {1000 * each:.2f} ms each")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("overhead")
    real = commands.add_parser("stages")
    real.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    real.add_argument("--calibration", required=True)
    real.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    if arguments.command == "overhead":
        overhead()
    else:
        stages(arguments.model, arguments.calibration, arguments.tokens)


if __name__ == "__main__":
    import_module("benchmarks.workers").main()  # Ray's workers must be able to import _Nothing by name.
