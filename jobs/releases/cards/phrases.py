"""Facts that several pages state, in plain text."""

from jobs.releases.manifest import DataRecord, Manifest, Measurement, RuntimeRecord


def source_phrase(manifest: Manifest) -> str:
    source = manifest.source
    named = f"{source.id} at revision {source.revision}" if source.revision else source.id
    if source.adapter is None:
        return named
    return f"{named}, a LoRA adapter merged into {source.adapter.base or 'the weights beside it'}"


def data_phrase(record: DataRecord | None) -> str:
    if record is None:
        return "none"
    names = [file.path for file in record.files]
    if record.tokens_by_file and len(names) > 1:
        names = [f"{name} ({n:,})" for name, n in zip(names, record.tokens_by_file, strict=False)]
    files = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if names[8:] else "")
    if record.origin == "imatrix-file":
        return f"the importance matrix {files}, made elsewhere"
    origin = "text that the source model wrote" if record.origin == "model-written" else files
    amount = f"{record.tokens:,} tokens of " if record.tokens else ""
    return amount + origin + (f", in windows of {record.window_tokens:,}" if record.window_tokens else "")


def kl_phrase(quality: Measurement) -> str:
    return f"{quality.kl_mean:.5f} ± {quality.kl_mean_error:.5f}"


def runtime_phrase(runtime: RuntimeRecord) -> str:
    program = f"{runtime.name} {runtime.version}"
    return f"served by {program}" if runtime.kind == "served" else f"a loader check with {program}"
