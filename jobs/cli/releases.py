"""`releases list`, `show`, `pull`, `verify`, `diff`, `promote` and `deprecate`."""

import json
import re
import shlex
from typing import Annotated

import typer
from typer import Argument, Option

from cluster.errors import InputError
from cluster.sizes import format_size
from cluster.store import open_store
from cluster.store.marker import connect_store
from jobs.cli import options
from jobs.cli.options import takes
from jobs.cli.output import Explained, print_warnings, printable, say
from jobs.cli.progress import byte_progress
from jobs.cli.reports import print_diff, print_listings, print_release
from jobs.releases import decisions
from jobs.releases.catalog import find_release, list_releases, listing, load_release, resolve
from jobs.releases.diff import diff
from jobs.releases.layout import RELEASE_ID, RELEASES, release_folder
from jobs.releases.mending import resolve_and_mend
from jobs.releases.pull import pull
from jobs.releases.repair import repair
from jobs.releases.verify import Progress, Verification, holds_release, verify

app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Inspect, download, check and promote releases."
)

_NAMING = "NAME for its latest release, NAME@ID, or the start of an id."
Reference = Annotated[str, Argument(metavar="RELEASE", help=_NAMING)]


@app.command("list", cls=Explained)
def list_command(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Only the releases of this name.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """List releases by name, newest first.

    \b
    Example:
      quantfleet releases list SmolLM2-135M-Instruct
    """
    rows = list_releases(opened := connect_store(store), name)
    print_warnings(dict.fromkeys(row.problem for row in rows if row.problem))
    if as_json:
        print(json.dumps({"releases": [row.model_dump(mode="json") for row in rows]}))
    elif rows:
        print_listings(rows)
    else:
        say(f"There are no releases in {opened.uri}.")


@app.command(cls=Explained)
def show(reference: Reference, store: options.Store = None, as_json: options.Json = False) -> None:
    """Show a release's status, variants and checks. With --json, its whole manifest too.

    \b
    Example:
      quantfleet releases show SmolLM2-135M-Instruct
    """
    release = find_release(opened := connect_store(store), reference)
    row = listing(opened, release)
    if as_json:
        manifest = release.manifest.model_dump(mode="json")
        print(json.dumps(row.model_dump(mode="json") | {"manifest": manifest}))
    else:
        print_release(release, row)


@app.command("pull", cls=Explained)
def pull_command(
    reference: Reference,
    folder: Annotated[str | None, Argument(metavar="[FOLDER]", help="Default: NAME-ID[-VARIANT].")] = None,
    variant: Annotated[
        str | None, takes("NAME", "Only this variant, with its files at the top of the folder.")
    ] = None,
    force: Annotated[bool, Option("--force", help="Replace files that have other contents.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Download a release and check it, ready for `hf upload`. Run it again to resume.

    \b
    Example:
      quantfleet releases pull SmolLM2-135M-Instruct ./upload --variant Q4_K_M
    """
    release = find_release(opened := connect_store(store), reference)
    print_warnings(release.cautions)
    folder = folder or "-".join([release.name, release.id, *([variant] if variant else [])]).replace("/", "-")
    with byte_progress("Pulling") as progress:
        pulled = pull(opened, release, folder, variant=variant, force=force, progress=progress)
    print_warnings(pulled.warnings)
    if as_json:
        print(pulled.model_copy(update={"warnings": release.cautions + pulled.warnings}).model_dump_json())
    else:
        amount = f"{len(pulled.files)} files, {format_size(pulled.downloaded)} downloaded"
        print(printable(f"Pulled {release.label} into {pulled.folder}: {amount}."))
        say(f"To publish it: hf upload OWNER/REPO {shlex.quote(pulled.folder)}")


def _verified(target: str, store: str | None, mends: bool, progress: Progress) -> Verification:
    if target and ("/" in target or target.startswith(".") or holds_release(open_store(target))):
        folder = open_store(target)
        if not mends:
            return verify(folder, progress)
        if not (inside := re.fullmatch(rf"(.*)/{RELEASES}/([^/]+)/({RELEASE_ID})", folder.uri)):
            raise InputError(f"{target} is not in a store. To mend it, run `releases pull --force` into it.")
        return repair(connect_store(inside[1]), inside[2], inside[3], progress)
    opened = connect_store(store)
    if not mends:
        return verify(open_store(opened.locate(release_folder(*resolve(opened, target)))), progress)
    found = repair(opened, *resolve_and_mend(opened, target), progress)
    return found.model_copy(update={"warnings": found.warnings + opened.repairs})


@app.command("verify", cls=Explained)
def verify_command(
    target: Annotated[str, Argument(metavar="RELEASE|FOLDER", help=f"A pulled folder, or {_NAMING}")],
    mends: Annotated[bool, Option("--repair", help="Mend a stored release from the cache.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Read every file of a release. Exits 1, naming each that is changed or missing.

    \b
    Examples:
      quantfleet releases verify SmolLM2-135M-Instruct
      quantfleet releases verify ./upload
    """
    with byte_progress("Verifying") as progress:
        found = _verified(target, store, mends, progress)
    print_warnings(found.warnings)
    if as_json:
        print(found.model_dump_json())
    else:
        for path, problem in (dict.fromkeys(found.repaired, "repaired") | found.problems).items():
            print(printable(f"{problem}: {path}"))
        verdict = "is damaged" if found.problems else f"is whole: {found.checked} files match their digests"
        print(printable(f"{found.release} {verdict}."))
        if found.problems and not mends:
            say("Add --repair to mend a stored release. For a pulled folder, run `releases pull --force`.")
    raise typer.Exit(1 if found.problems else 0)


@app.command("diff", cls=Explained)
def diff_command(
    old: Annotated[str, Argument(metavar="OLD", help=_NAMING)],
    new: Annotated[str | None, Argument(metavar="[NEW]", help="Default: the latest of OLD's name.")] = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Compare two releases' inputs, types, sizes and KL.

    \b
    Example:
      quantfleet releases diff 3f9a SmolLM2-135M-Instruct
    """
    first = find_release(opened := connect_store(store), old)
    changes = diff(first.manifest, find_release(opened, new or first.name).manifest)
    if as_json:
        print(changes.model_dump_json())
    else:
        print_diff(changes)


@app.command(cls=Explained)
def promote(
    reference: Reference,
    force: Annotated[bool, Option("--force", help="Even if it is refused or deprecated.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Make a release `latest`, or roll back to it. No job will return to the release that it replaces.

    \b
    Example:
      quantfleet releases promote SmolLM2-135M-Instruct@3f9a
    """
    opened = connect_store(store)
    release, before = decisions.promote(
        opened, load_release(opened, *resolve_and_mend(opened, reference)), force=force
    )
    row = listing(opened, release)
    print_warnings(opened.repairs + release.cautions)
    if as_json:
        print(json.dumps(row.model_dump(mode="json") | {"previous": before, "changed": before != release.id}))
    elif before == release.id:
        print(printable(f"{release.label} is already `latest`."))
    else:
        print(printable(f"{release.label} is now `latest`" + (f", in place of {before}." if before else ".")))


@app.command(cls=Explained)
def deprecate(
    reference: Reference,
    reason: Annotated[str | None, Option(metavar="TEXT", help="Shown to whoever shows or pulls it.")] = None,
    undo: Annotated[bool, Option("--undo", help="Take the mark away.")] = False,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Mark a release as not to be used. Its files stay, and no job will move `latest` to it.

    \b
    Example:
      quantfleet releases deprecate 3f9a --reason "Wrong chat template"
    """
    if undo == (reason is not None):
        raise InputError("Pass either --reason TEXT, or --undo to take a deprecation away.")
    opened = connect_store(store)
    release = decisions.deprecate(opened, load_release(opened, *resolve_and_mend(opened, reference)), reason)
    row = listing(opened, release)
    print_warnings(opened.repairs)
    if not undo and "latest" in row.states:
        print_warnings(["`latest` still names it. Use `quantfleet releases promote` to choose another."])
    state = "is not deprecated" if undo else "is deprecated"
    print(row.model_dump_json() if as_json else printable(f"{release.label} {state}."))
