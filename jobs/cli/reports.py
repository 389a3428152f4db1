"""Plans and results as tables."""

from collections import Counter
from collections.abc import Sequence

from cluster.sizes import format_size
from jobs.cli.output import print_table, printable, say
from jobs.running.results import DryRun, JobResult, VariantSummary


def print_plan(plan: DryRun) -> None:
    revision = f" at {plan.revision}" if plan.revision else ""
    print(printable(f"{plan.name}: {plan.model}{revision}, {plan.parameters:,} parameters"))
    for line in plan.data:
        print(printable(line))
    for variant in plan.variants:
        print(f"\n{variant.name}")
        print_table(
            ["tensor", "shape", "type", ">size", "method", "rule"],
            (
                [
                    tensor.name,
                    "x".join(map(str, tensor.shape)),
                    tensor.type,
                    format_size(tensor.size),
                    tensor.method or "-",
                    "; fallback: ".join([tensor.rule, *tensor.fallbacks]),
                ]
                for tensor in variant.tensors
            ),
        )
    for name, reason in plan.dropped_tensors.items():
        print(printable(f"dropped {name}: {reason}"))
    if plan.variants:
        print()
        print_table(
            ["variant", "method", ">bytes", ">bits/weight", ">files", ">fallbacks", "types"],
            (
                [
                    variant.name,
                    variant.method,
                    f"{variant.size:,}",
                    f"{variant.bits_per_weight:.2f}",
                    len(variant.files),
                    sum(bool(tensor.fallbacks) for tensor in variant.tensors),
                    ", ".join(
                        f"{n} {kind}" for kind, n in Counter(t.type for t in variant.tensors).most_common()
                    ),
                ]
                for variant in plan.variants
            ),
        )
    if plan.stages:
        print()
        print_table(
            ["stage", ">to run", ">cached"], ([name, n.to_run, n.cached] for name, n in plan.stages.items())
        )
    if not plan.cache_is_known:
        print(
            "The cache is unknown until the source is hashed and the text tokenized, so fewer tasks may run."
        )
    print_warnings(plan.warnings)


def print_warnings(warnings: Sequence[str]) -> None:
    for warning in warnings:
        say(f"Warning: {warning}")


def print_variants(variants: Sequence[VariantSummary], folder: str) -> None:
    print_table(
        ["variant", ">size", ">bits/weight", ">KL", ">same top", "file"],
        (
            [
                variant.name,
                format_size(variant.size),
                f"{variant.bits_per_weight:.2f}",
                "not measured"
                if variant.kl_mean is None
                else f"{variant.kl_mean:.5f} ± {variant.kl_mean_error:.5f}",
                "-" if variant.top_token_agreement is None else f"{variant.top_token_agreement:.1%}",
                variant.files[0].removeprefix(f"{folder}/"),
            ]
            for variant in variants
        ),
    )


def print_result(result: JobResult) -> None:
    if result.models:
        rows = (
            [entry.name, entry.status, entry.release or (entry.error or "").split("\n")[0]]
            for entry in result.models
        )
        print_table(["model", "status", "release, or why not"], rows)
        print_warnings([f"{entry.name}: {warning}" for entry in result.models for warning in entry.warnings])
    if result.variants:
        print_variants(result.variants, result.release or "")
    for file in result.files:
        print(printable(f"Wrote {file}"))
    if result.release and not result.files:
        note = " (refused)" if result.status == "refused" else " (`latest` did not move)"
        print(printable(f"Release{'' if result.changed else note}: {result.release}"))
    print(f"Tasks: {result.tasks.ran} ran, {result.tasks.cached} cached")
    print_warnings(result.warnings)
