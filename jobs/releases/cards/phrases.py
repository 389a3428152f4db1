"""Facts that several pages state, in plain text."""

from jobs.releases.manifest import (
    ConversionRecord,
    DataRecord,
    Manifest,
    Measurement,
    RuntimeRecord,
    SourceRecord,
)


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
    windows = f", in windows of {record.window_tokens:,}" if record.window_tokens else ""
    return amount + origin + windows + (f", read by {record.read_by}" if record.read_by else "")


def conversion_phrase(conversion: ConversionRecord) -> str:
    tools = ", ".join(f"{name} {version}" for name, version in conversion.tools.items())
    script = f"llama.cpp's {conversion.script} (digest {conversion.script_sha256[:12]}, with {tools})"
    return f"The source was converted to GGUF by {script}, and not by quantfleet."


def baseline_phrase(source: SourceRecord) -> str:
    """What KL is measured from, where that is not the model's original weights."""
    if not source.quantized_as:
        return ""
    kinds = " and ".join(source.quantized_as)
    return f"KL was measured from this {kinds} source, and not from the original weights."


def kl_phrase(quality: Measurement) -> str:
    return f"{quality.kl_mean:.5f} ± {quality.kl_mean_error:.5f}"


def runtime_phrase(runtime: RuntimeRecord) -> str:
    program = f"{runtime.name} {runtime.version}"
    return f"served by {program}" if runtime.kind == "served" else f"a loader check with {program}"
