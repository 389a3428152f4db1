from cluster.graph import Graph, Needs, Task
from cluster.placement import Placement, Resources, gpu_share
from cluster.prefetch import Fetch, Prefetcher

GIB = 2**30


def cluster():
    placement = Placement(memory_per_gpu=80 * GIB)
    node = Resources(cpus=4, gpus=1, memory=64 * GIB)
    placement.set_nodes({"head": Resources(0, 0, GIB), "a": node, "b": node})
    return placement


def start(placement, *tasks):
    assignment = placement.choose((task, task.needs) for task in tasks)
    if assignment:
        placement.started(assignment)
    return assignment


def test_gpu_shares():
    assert [gpu_share(memory, 80) for memory in (0, 1, 21, 41, 80, 81)] == [0, 0.25, 0.5, 1, 1, 2]


def test_tasks_spread_until_the_gpus_are_full_and_cpu_tasks_then_pass_them():
    placement = cluster()
    half, plain = Task("s", "half", Needs(gpu_memory=30 * GIB)), Task("s", "plain")
    assert [start(placement, half).node for _ in range(4)] == ["a", "b", "a", "b"]
    assert start(placement, half) is None
    assert start(placement, half, plain).task == plain


def test_a_free_node_takes_the_task_whose_weights_it_holds():
    placement = cluster()
    first, second = Task("s", "1", locality="blocks 0-7"), Task("s", "2", locality="blocks 8-15")
    placement.ended(start(placement, second), ran_on="b")
    chosen = start(placement, first, second)
    assert (chosen.task, chosen.node) == (second, "b")


def test_cpus_are_a_wish_and_memory_is_not():
    placement = cluster()
    assert placement.request(Needs(cpus=16)).cpus == 4
    assert not placement.could_run(Needs(memory=65 * GIB))


def test_only_a_task_that_spans_gpus_may_outgrow_one():
    placement = cluster()
    placement.set_nodes({"a": Resources(cpus=4, gpus=2, memory=GIB)})
    assert placement.could_run(Needs(gpu_memory=81 * GIB, spans_gpus=True))
    assert not placement.could_run(Needs(gpu_memory=81 * GIB))


def test_prefetching_keeps_a_bounded_lead_and_skips_what_has_begun():
    graph = Graph()
    tasks = [Task("s", str(number), locality=f"range {number}") for number in range(9)]
    for task in tasks:
        graph.add(Fetch(blobs=[graph.give(task.label.encode())]), task)
    prefetcher = Prefetcher(graph, {node.task: [node.output] for node in graph.nodes.values()})

    def fetch_all_due():
        fetched = []
        while due := prefetcher.upcoming(nodes=1):
            fetched += [graph.given[blob] for blob in prefetcher.begin(due[0][0]).blobs]
        return fetched

    prefetcher.overtaken_by(tasks[0])
    assert fetch_all_due() == [b"1", b"2", b"3"]
    prefetcher.overtaken_by(tasks[1])
    assert fetch_all_due() == [b"4"]
