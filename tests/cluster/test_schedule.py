import pytest

from cluster.errors import InputError
from cluster.fleet import Fleet, Resources
from cluster.graph import Graph, Needs, Task
from cluster.prefetch import Fetch, Prefetcher
from cluster.schedule import Round, Schedule

GIB = 2**30
NODE = Resources(cpus=4, gpus=1, memory=64 * GIB)
FLEET = Fleet((NODE, NODE), memory_per_gpu=80 * GIB)


def graph_of(*tasks):
    graph = Graph()
    for task in tasks:
        graph.add(Fetch(blobs=[graph.give(task.label.encode())]), task)
    return graph, {node.task: [node.output] for node in graph.nodes.values()}


def schedule_of(*tasks):
    schedule, (graph, batches) = Schedule(), graph_of(*tasks)
    schedule.add(Round(graph), batches)
    return schedule


def start_all(schedule, fleet):
    return [step.task.label for step, _ in iter(lambda: schedule.start_next(fleet), None)]


def test_shares_of_a_gpu_leave_room_for_the_contexts_of_its_nodes_workers():
    def shares(fleet):
        return [fleet.request(Needs(gpu_memory=size * GIB)).gpus for size in (0, 1, 19, 39, 80, 81)]

    assert shares(FLEET) == [0, 0.25, 0.25, 0.5, 1, 2]
    assert shares(Fleet((NODE._replace(gpus=8),), 80 * GIB)) == [0, 0.25, 0.5, 1, 1, 2]


def test_once_the_gpus_are_full_cpu_tasks_pass_those_that_wait():
    halves = [Task("s", str(number), Needs(gpu_memory=30 * GIB)) for number in range(5)]
    assert start_all(schedule_of(*halves, Task("s", "plain")), FLEET) == ["0", "1", "2", "3", "plain"]


def test_a_free_node_takes_the_task_whose_weights_it_holds():
    schedule = schedule_of(
        *(Task("s", str(n), locality=place) for n, place in enumerate(["8-15", "0-7", "8-15"]))
    )
    schedule.stopped(schedule.start_next(FLEET)[0], ran_on="b")
    step, node = schedule.start_next(FLEET)
    assert (step.task.label, node) == ("2", "b")


def test_cpus_are_a_wish_and_memory_is_not():
    assert FLEET.request(Needs(cpus=16)).cpus == 4
    assert not FLEET.could_run(Needs(memory=65 * GIB))


def test_only_a_task_that_spans_gpus_may_outgrow_one():
    fleet = Fleet((NODE._replace(gpus=2),), 80 * GIB)
    assert fleet.could_run(Needs(gpu_memory=81 * GIB, spans_gpus=True))
    assert "on one GPU" in fleet.refusal(Task("s", "huge", Needs(gpu_memory=81 * GIB)))


def test_disk_is_asked_for_where_nodes_declare_it():
    needs = Needs(disk=45 * 10**9)
    assert FLEET.request(needs).disk_gb == 0
    fleet = Fleet.of_cluster([{"CPU": 8, "disk_gb": 100}], GIB)
    assert start_all(schedule_of(*(Task("s", name, needs) for name in "abc")), fleet) == ["a", "b"]


def test_a_batch_asks_for_what_its_largest_output_needs():
    graph = Graph()
    for number, needs in enumerate([Needs(memory=GIB), Needs(memory=9 * GIB), Needs(memory=2 * GIB, cpus=3)]):
        graph.add(Fetch(blobs=[graph.give(bytes(number))]), Task("s", "all", needs))
    assert [task.needs for task in graph.tasks()] == [Needs(memory=9 * GIB, cpus=3)]


def test_an_autoscaler_sees_a_bounded_queue_and_is_refused_what_no_node_type_holds(monkeypatch):
    two_gpus = Task("s", "two", Needs(gpu_memory=100 * GIB, spans_gpus=True))
    monkeypatch.setenv("QUANTFLEET_AUTOSCALES", "1")
    assert Fleet.of_cluster([], 80 * GIB).refusal(two_gpus) is None

    monkeypatch.delenv("QUANTFLEET_AUTOSCALES")
    monkeypatch.setenv("QUANTFLEET_NODE_TYPES", '[{"cpus": 8, "gpus": 1, "memory": "48GiB"}]')
    fleet = Fleet.of_cluster([{"memory": GIB}], 80 * GIB)
    assert "it needs 2 GPUs" in fleet.refusal(two_gpus)
    assert fleet.refusal(Task("s", "one", Needs(gpu_memory=GIB))) is None
    assert len(start_all(schedule_of(*(Task("s", str(number)) for number in range(99))), fleet)) == 32

    monkeypatch.setenv("QUANTFLEET_NODE_TYPES", '[{"cpu": 8}]')
    with pytest.raises(InputError, match=r"QUANTFLEET_NODE_TYPES is wrong \(0.cpu"):
        Fleet.of_cluster([], GIB)


def test_prefetching_keeps_a_bounded_lead_and_skips_what_has_begun():
    tasks = [Task("s", str(number), locality=f"range {number}") for number in range(9)]
    prefetcher, (graph, batches) = Prefetcher(), graph_of(*tasks)
    prefetcher.add(graph, batches)

    def fetch_all_due():
        steps = iter(lambda: prefetcher.next(nodes=1), None)
        return [graph.given[blob][0] for step in steps for blob in step.batch[0].blobs]

    prefetcher.overtaken_by(tasks[0])
    assert fetch_all_due() == [b"1", b"2", b"3"]
    prefetcher.overtaken_by(tasks[1])
    assert fetch_all_due() == [b"4"]


def test_an_autoscalers_queue_holds_up_no_other_task_and_ends_when_no_node_can_be_added():
    plain = Resources(cpus=4, memory=64 * GIB)
    tasks = [Task("s", str(number), Needs(cpus=2, gpu_memory=70 * GIB)) for number in range(50)]
    for gpu_nodes, queued in ((1, 32), (2, 0)):
        fleet = Fleet((*[NODE] * gpu_nodes, plain), 80 * GIB, (NODE, NODE, plain, plain), autoscales=True)
        schedule = schedule_of(*tasks)
        assert len(start_all(schedule, fleet)) == gpu_nodes + queued
        graph, batches = graph_of(Task("s", "later"))
        schedule.add(Round(graph), batches)
        assert start_all(schedule, fleet) == ["later"]
