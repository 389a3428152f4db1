"""`gc` and `doctor`."""

import json
from typing import Annotated

import typer
from typer import Option

from cluster.errors import InputError
from cluster.sizes import format_size
from cluster.store.marker import connect_store
from jobs.cli import options
from jobs.cli.options import takes
from jobs.cli.output import Explained, print_table, print_warnings, printable, say
from jobs.maintenance.doctor import examine, examine_gpus
from jobs.maintenance.gc import collect_garbage
from workers import kernel_figures

app = typer.Typer(rich_markup_mode=None)


@app.command(cls=Explained)
def gc(
    store: options.Store = None,
    keep_releases: Annotated[
        int, takes("N", "Of each name, keep `latest`, the newest N good, and N refused or deprecated.", min=0)
    ] = 5,
    keep_days: Annotated[
        float, takes("DAYS", "Keep the jobs of the last DAYS, and the cache they used.", min=0, max=36500)
    ] = 14,
    delete: Annotated[bool, Option("--delete", help="Really delete. Without this, gc only reports.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only report, which is the default.")] = False,
    as_json: options.Json = False,
) -> None:
    """Free space in a store. It is safe beside running jobs."""
    if delete and dry_run:
        raise InputError("Pass --delete or --dry-run, not both.")
    opened = connect_store(store)
    report = collect_garbage(opened, keep_releases=keep_releases, keep_days=keep_days, dry_run=not delete)
    print_warnings(report.warnings)
    if as_json:
        print(report.model_dump_json())
        return
    rows = ([kind, removed.count, format_size(removed.size)] for kind, removed in report.removed.items())
    print_table(["deleted" if delete else "would delete", ">count", ">size"], rows)
    for release in report.releases:
        print(f"  {release}")
    if not delete:
        print("Nothing was deleted. Add --delete to do so.")


@app.command(cls=Explained)
def doctor(
    store: options.Store = None,
    address: options.Address = None,
    gpu: Annotated[
        bool,
        Option("--gpu", help="Also try every CUDA kernel and a tiny job on each GPU node, and give rates."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Check the store, the cluster, GPUs and runtimes. Exits 1 if a check fails."""
    checks = examine(store, address)
    if gpu:
        say("Trying the GPUs. The first time, compiling the kernels takes minutes.")
    nodes = examine_gpus(address) if gpu else []
    checks += [check for node in nodes for check in node.checks()]
    if as_json:
        found = {"checks": checks, "gpu_nodes": nodes}
        print(json.dumps(found, default=lambda value: value.model_dump(mode="json")))
    else:
        for node in (node for node in nodes if node.kernels):
            print(printable(f"{node.gpu} on {node.node}"))
            print_table(kernel_figures.COLUMNS, (figures.cells() for figures in node.kernels))
            print()
        print_table(["check", "result", "detail"], ([c.name, c.status, c.detail] for c in checks))
    raise typer.Exit(1 if any(check.status == "failed" for check in checks) else 0)
