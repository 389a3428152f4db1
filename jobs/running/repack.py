"""Runs a repack. It is one copy of each file, so the driver streams it, and no Ray is needed."""

from cluster.blobs import Blob
from cluster.documents import fingerprint, sha256_hex
from cluster.store import Store
from jobs.planner.plan import Plan
from jobs.planner.repack import Repack
from jobs.recipes.checks import Gates
from jobs.releases import gates
from jobs.releases.layout import check_paths, release_folder
from jobs.releases.manifest import Check, File, Manifest, TensorRecord, VariantRecord
from jobs.releases.mending import sound_manifest
from jobs.releases.outcome import job_result
from jobs.releases.publish import files_to_place, publish, wait_for_deletion
from jobs.releases.records import file_record, manifest_without_id, plain_record, provenance
from jobs.running.repack_gate import loader_for, try_in_vllm
from jobs.running.results import JobResult
from jobs.tracking.monitor import Monitor
from workers.runtimes.runtime import Runtime
from workers.stages.publish import file_digest, repack_file

VARIANT = "repacked"


def repacked_tensors(repack: Repack) -> list[TensorRecord]:
    return [plain_record((name, e.type, e.shape), "copied", e.name) for name, e in repack.entries.items()]


def _release_id(plan: Plan, repack: Repack, runtime: Runtime | str) -> str:
    """From the source's identity, not its digests, so that files can be written where they will stay."""
    request = plan.inputs.request
    weights = [(file.identity, sha256_hex(planned.header)) for file, planned in repack.files]
    beside = {name: sha256_hex(data) for name, data in repack.side_files.items()}
    words = request.recipe.model_dump(mode="json", include={"description", "license", "gates"})
    # A release never changes, so one that vLLM has judged is another.
    judge = [] if isinstance(runtime, str) else [runtime.version]
    return fingerprint([request.name, weights, beside, words, *judge])[:16]


def _checks(plan: Plan, repack: Repack, size: int, loaded: Check) -> list[Check]:
    wanted = plan.inputs.request.recipe.gates or Gates()
    untried = dict.fromkeys(
        name for name in ("evaluation", *wanted.require) if name not in ("size", "runtime")
    )
    unchanged = f"All {len(repack.entries):,} tensors were read back, and are the source's."
    checks = [gates.verdict("unchanged", True, unchanged), gates.size_check(size, wanted, None)]
    checks += [gates.not_run(name, "A repack changes no tensor, and runs no model.") for name in untried]
    return gates.as_the_recipe_says([*checks, loaded], wanted)


def _copy(
    plan: Plan, repack: Repack, runtime: Runtime | str, store: Store, folder: str, monitor: Monitor
) -> Manifest:
    files, digests, check_cancelled = [], {}, monitor.check_cancelled
    for file, planned in repack.files:
        monitor.note(f"Copying {file.name}")
        path = f"{VARIANT}/{planned.name}"
        originals = [(name, repack.entries[name]) for name, *_ in planned.table]
        key = f"{folder}/{path}"
        digests[file], copy = repack_file(file, planned.header, originals, store, key, check_cancelled)
        files.append(File(path=path, size=planned.size, sha256=copy))
    size, side_files = repack.size, []
    for name, data in repack.side_files.items():
        side_files.append(file_record(f"{VARIANT}/{name}", Blob.of(data)))
        store.write(f"{folder}/{VARIANT}/{name}", [data])
    loaded, record = try_in_vllm(runtime, store, folder, [*files, *side_files], monitor)
    variant = VariantRecord(
        name=VARIANT,
        type=VARIANT,
        container="safetensors",
        method="copied",
        calibration=None,
        size=size,
        bits_per_weight=8 * size / max(plan.model.parameters, 1),
        files=files,
        side_files=side_files,
        quality=None,
        runtime=record,
        checks=_checks(plan, repack, size, loaded),
        tensors=repacked_tensors(repack),
    )
    read = [digests.get(file) or file_digest(file, check_cancelled) for file in plan.model.source.weights]
    manifest = manifest_without_id(plan, provenance(plan, monitor.job, "cpu", read), [variant], [])
    for small in manifest.files:
        store.write(
            f"{folder}/{small.path}", [plan.inputs.contents[Blob(sha256=small.sha256, size=small.size)]]
        )
    return manifest


def run_repack(plan: Plan, repack: Repack, store: Store, monitor: Monitor) -> JobResult:
    request, runtime = plan.inputs.request, loader_for(plan)
    release = _release_id(plan, repack, runtime)
    folder = release_folder(request.name, release)
    names = [*repack.side_files, *(file.name for _, file in repack.files)]
    check_paths(f"{VARIANT}/{name}" for name in names)
    monitor.extend_lease(folders={folder})
    wait_for_deletion(store, folder, monitor.tick)
    published = sound_manifest(store, folder)
    broken = files_to_place(store, folder, published.all_files) if published else []
    manifest = published if published and not broken else _copy(plan, repack, runtime, store, folder, monitor)
    for file in broken:
        store.note_repair(f"{folder}/{file.path}")
    manifest = manifest.model_copy(update={"id": release, "job": monitor.job})
    return job_result(store, monitor.job, publish(store, manifest, request.pinned_at))
