"""A dry run, as a few lines and tables."""

from collections import Counter

from cluster.sizes import format_size
from jobs.cli.output import format_seconds, print_table, print_warnings, printable
from jobs.releases.manifest import TensorRecord
from jobs.running.results import STAGES, DryRun, Estimate, PlannedVariantSummary


def _tensor_row(tensor: TensorRecord) -> list[str]:
    shape, rule = "x".join(map(str, tensor.shape)), "; fallback: ".join([tensor.rule, *tensor.fallbacks])
    return [tensor.name, shape, tensor.type, format_size(tensor.size), tensor.method or "-", rule]


def _planned_row(variant: PlannedVariantSummary) -> list[object]:
    size, bits = f"{variant.size:,}", f"{variant.bits_per_weight:.2f}"
    fallbacks = sum(bool(tensor.fallbacks) for tensor in variant.tensors)
    types = ", ".join(f"{n} {kind}" for kind, n in Counter(t.type for t in variant.tensors).most_common())
    return [variant.name, variant.method, size, bits, len(variant.files), fallbacks, types]


def print_estimate(estimate: Estimate) -> None:
    on_gpus = f" and {estimate.gpus} GPUs ({estimate.gpu_hours:.2f} GPU hours)" if estimate.gpu_hours else ""
    print(f"Time: about {format_seconds(estimate.seconds)} on {estimate.cpus} CPUs{on_gpus}")
    print(f"Store: about {format_size(estimate.store_bytes)} more")
    amounts = {"memory": estimate.node_memory, "GPU memory": estimate.gpu_memory, "disk": estimate.node_disk}
    if wanted := [f"{format_size(size)} of {what}" for what, size in amounts.items() if size]:
        print(f"A node needs: {', '.join(wanted)}")


def _print_stages(plan: DryRun) -> None:
    rows = []
    for name in filter({*plan.stages, *plan.estimate.stages}.__contains__, STAGES):
        counts, cost = plan.stages.get(name), plan.estimate.stages.get(name)
        tasks = (counts.to_run, counts.cached) if counts else ("-", "-")
        time = (
            (format_seconds(cost.task_seconds), "measured" if cost.is_measured else "assumed")
            if cost
            else "--"
        )
        rows.append([name, *tasks, *time])
    print_table(["stage", ">to run", ">cached", ">task time", "rates"], rows)


def print_plan(plan: DryRun, verbose: bool) -> None:
    revision = f" at {plan.revision}" if plan.revision else ""
    print(printable(f"{plan.name}: {plan.model}{revision}, {plan.parameters:,} parameters"))
    for line in plan.data:
        print(printable(line))
    for variant in plan.variants if verbose else ():
        print(f"\n{variant.name}")
        print_table(["tensor", "shape", "type", ">size", "method", "rule"], map(_tensor_row, variant.tensors))
    dropped = [f"dropped {name}: {reason}" for name, reason in plan.dropped_tensors.items()]
    counted = [
        f"dropped {n} tensors: {reason}" for reason, n in Counter(plan.dropped_tensors.values()).items()
    ]
    for line in dropped if verbose or len(dropped) == len(counted) else counted:
        print(printable(line))
    if plan.variants:
        print()
        titles = ["variant", "method", ">bytes", ">bits/weight", ">files", ">fallbacks", "types"]
        print_table(titles, map(_planned_row, plan.variants))
    for variant in plan.variants:
        if variant.hardware:
            print(f"{variant.name} {variant.hardware}")
    for name, size in plan.shared_files.items():
        print(printable(f"shared: {name}, {size:,} bytes"))
    if plan.stages:
        print()
        _print_stages(plan)
    if not plan.cache_is_known:
        print(
            "The cache is unknown until the source is hashed and the text tokenized, so fewer tasks may run."
        )
    print()
    print_estimate(plan.estimate)
    print_warnings(plan.warnings)
