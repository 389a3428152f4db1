import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from cluster.cache import Cache, result_key
from cluster.embedded import choose_device, embedded_ray
from cluster.errors import InputError, QuantfleetError, Unavailable
from cluster.graph import Graph, Needs, Task
from cluster.ray_pool import TaskBug
from cluster.runner import MAX_ATTEMPTS, Runner
from cluster.store import open_store
from tests.support.outputs import Join, Joined, runs


class Watcher:
    def __init__(self):
        self.most_in_flight = 0
        self.runner = None

    def starting(self, *_):
        pass

    planned = finished = note = starting

    def tick(self):
        self.most_in_flight = max(self.most_in_flight, len(self.runner.schedule.running))


class Bench:
    def __init__(self, folder):
        self.folder, self.graph, self.watcher = folder, Graph(), Watcher()
        self.store = open_store(str(folder / "store"))

    def add(self, name, *parts, task=None, needs=None, **fields):
        output = Join(name=name, trace=str(self.folder), parts=parts, **fields)
        return self.graph.add(output, Task("join", task or name, needs or Needs()))

    def run(self, *targets):
        with Runner(Cache(self.store), self.watcher) as runner:
            self.watcher.runner = runner
            runner.run(runner.make(self.graph, targets))
        return [runner.cache.results[target.key].read(Joined).blob for target in targets]

    def runs(self, names):
        return [runs(self.folder, name) for name in names]


@pytest.fixture(scope="module")
def ray():
    with embedded_ray():
        yield


@pytest.fixture
def bench(ray, tmp_path):
    return Bench(tmp_path)


def test_only_missing_outputs_run(bench):
    a = bench.add("a")
    b, c = bench.add("b", a, task="shared"), bench.add("c", a, task="shared")
    bench.run(b)
    (joined,) = bench.run(bench.add("d", b, c))
    assert bench.store.read(joined.key) == b"abacd"
    assert bench.runs("abcd") == [1, 1, 1, 1]


def test_a_finished_target_needs_none_of_its_inputs(bench):
    a = bench.add("a")
    b = bench.add("b", a)
    bench.run(b)
    bench.store.delete(result_key(a.key))
    bench.run(b)
    assert bench.runs("ab") == [1, 1]


@pytest.mark.parametrize("damage", ["flipped", "deleted", "record"])
def test_a_damaged_result_alone_is_made_again(bench, damage):
    a, b = bench.add("a"), bench.add("b")
    blob, _ = bench.run(a, b)
    if damage == "deleted":
        bench.store.delete(blob.key)
    else:
        bench.store.write(blob.key if damage == "flipped" else result_key(a.key), [b"?"])
    (joined,) = bench.run(bench.add("c", a, b))
    assert bench.store.read(joined.key) == b"abc"
    assert bench.runs("ab") == [2, 1]


def test_a_killed_worker_is_retried_without_redoing_its_finished_outputs(bench):
    bench.run(bench.add("a", task="both"), bench.add("b", task="both", fault="kill", faulty_runs=1))
    assert bench.runs("ab") == [1, 2]


@pytest.mark.parametrize("fault", ["kill", "memory"])
def test_retries_are_bounded(bench, fault):
    with pytest.raises(QuantfleetError, match=f"Gave up after {MAX_ATTEMPTS} tries"):
        bench.run(bench.add("a", fault=fault, needs=Needs(memory=2**28)))
    assert bench.runs("a") == [MAX_ATTEMPTS]


@pytest.mark.parametrize(("fault", "error"), [("bug", TaskBug), ("input", InputError)])
def test_a_failure_is_not_retried_and_stops_only_what_needs_it(bench, fault, error):
    broken = bench.add("b", bench.add("a", fault=fault))
    with pytest.raises(error, match="On request") as caught:
        bench.run(broken, bench.add("d", bench.add("c")))
    assert bench.runs("abcd") == [1, 0, 1, 1]
    assert ("Traceback" in str(caught.value) or "File " in str(caught.value)) == (fault == "bug")


@pytest.mark.parametrize("needs", [Needs(memory=2**50), Needs(gpu_memory=2**50)])
def test_a_request_that_no_node_can_meet_fails_before_anything_runs(bench, needs):
    with pytest.raises(InputError, match="No node can run `join b`"):
        bench.run(bench.add("b", bench.add("a"), needs=needs))
    assert bench.runs("a") == [0]


@pytest.mark.parametrize("inline", [False, True])
def test_models_overlap_share_outputs_and_fail_alone(bench, inline):
    together, trace = [], str(bench.folder)

    def note_models_in_flight():
        together.append({step.task.model for step in runner.schedule.running})

    bench.watcher.tick = note_models_in_flight

    def build(model, fault=None):
        graph = Graph(model)
        refs = [graph.add(Join(name="s", trace=trace), Task("join", "shared"))]
        for number in range(3):
            output = Join(name=f"{model}{number}", trace=trace, parts=refs[-1:], fault=fault)
            refs.append(graph.add(output, Task("join", str(number))))
        try:
            yield from runner.make(graph, refs[-1:])
        except InputError:
            return f"{model} failed"
        return f"{model} built"

    with Runner(Cache(bench.store), bench.watcher, inline=inline) as runner:
        bench.watcher.runner = runner
        ends = sorted(runner.run_all([build("a", "input"), build("b"), build("c")]))
    assert ends == ["a failed", "b built", "c built"]
    assert bench.runs(["s", "a0", "a1", "b2", "c2"]) == [1, 1, 0, 1, 1]
    assert any(len(models) > 1 for models in together) or psutil.cpu_count() == 1


def test_a_shared_output_is_made_by_the_next_model_when_the_first_fails(bench):
    shared = Join(name="s", trace=str(bench.folder))

    def build(*outputs):
        graph = Graph(str(len(outputs)))
        with suppress(InputError):
            yield from runner.make(graph, [graph.add(output, Task("join", "all")) for output in outputs])
            return "built"

    with Runner(Cache(bench.store), bench.watcher, inline=True) as runner:
        bench.watcher.runner = runner
        broken = Join(name="a", trace=str(bench.folder), fault="input")
        assert list(runner.run_all([build(broken, shared), build(shared)])) == [None, "built"]


def test_idle_workers_stay_and_hold_no_object_that_would_keep_their_node(bench):
    def workers():
        children = psutil.Process().children(recursive=True)
        return {p.pid for p in children if p.name().startswith(("ray::IDLE", "ray::join"))}

    bench.run(*(bench.add(name, fault="slow") for name in "ab"))
    before = workers()
    # While this holds every CPU, the other workers are spare.
    bench.run(bench.add("slow", fault="slow", needs=Needs(cpus=64)))
    assert len(before) > 1 and before <= workers()
    import ray

    assert ray.available_resources()["object_store_memory"] == ray.cluster_resources()["object_store_memory"]


def test_embedded_ray_ignores_a_clusters_node_types(bench, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_NODE_TYPES", '[{"cpus": 8, "gpus": 1, "memory": "48GiB", "disk_gb": 9}]')
    monkeypatch.setenv("QUANTFLEET_DEVICE", "auto")
    runner = Runner(Cache(bench.store), bench.watcher)
    assert runner.pool.fleet.request(Needs(disk=10**9)).disk_gb == 0
    assert (choose_device() == "cuda") == bool(runner.pool.fleet.capacity.gpus)


def test_a_retry_goes_on_when_the_driver_cannot_read_the_store_either(bench, monkeypatch):
    def unavailable(*_):
        raise Unavailable("The store is down.")

    bench.watcher.note = lambda _: monkeypatch.setattr(Cache, "find_whole", unavailable)
    bench.run(bench.add("a", fault="memory", faulty_runs=1))
    assert bench.runs("a") == [2]


def test_work_in_flight_is_bounded(bench):
    bench.run(*(bench.add(f"n{number}") for number in range(8 * psutil.cpu_count())))
    assert 1 <= bench.watcher.most_in_flight <= psutil.cpu_count()


def test_embedded_ray_stays_on_loopback(bench):
    bench.run(bench.add("a"))
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    ours = [p for p in processes if p.status() != psutil.STATUS_ZOMBIE and "ray" in " ".join(p.cmdline())]
    assert any("raylet" in process.name() for process in ours)
    # The API server is the process that probes cloud metadata.
    assert not any("dashboard/dashboard.py" in " ".join(process.cmdline()) for process in ours)
    hosts = {end.ip for p in ours for link in p.net_connections() for end in (link.laddr, link.raddr) if end}
    assert hosts and hosts <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_one_process_can_start_embedded_ray_twice():
    program = "from cluster.embedded import embedded_ray\nfor n in range(2):\n with embedded_ray(1): print(n)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=300)
    assert done.stdout.split() == ["0", "1"], done.stderr
