"""README.md: a model card, with the front matter that the Hugging Face Hub reads."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import yaml

from cluster.sizes import format_size
from jobs.policy.ladder import MEASURED_MIXES, MEASURED_PREFIX
from jobs.policy.methods import EFFORTS, METHODS
from jobs.recipes.recipe import DEFAULT_WINDOW
from jobs.releases.cards.licenses import license_id
from jobs.releases.cards.phrases import (
    baseline_phrase,
    conversion_phrase,
    data_phrase,
    kl_phrase,
    runtime_phrase,
    source_phrase,
)
from jobs.releases.cards.tensors import name_patterns, reasons_tables, type_mix
from jobs.releases.layout import BENCHMARKS, LICENSES, PLOT, PROVENANCE, SUMS
from jobs.releases.manifest import MANIFEST_NAME, Manifest, VariantRecord, text_names
from jobs.releases.markdown import bullets, code, fenced, joined, link, page, section, table, text

_MAX_FILES = 12  # Listed for each variant.


def _front_matter(manifest: Manifest) -> str:
    source, variants = manifest.source, manifest.variants
    fields: dict[str, object] = {"license": license_id(manifest) or "unknown"}
    if source.kind == "hub" and (repository := re.match(r"[\w.-]+(/[\w.-]+)?(?=/|\Z)", source.id, re.ASCII)):
        fields |= {"base_model": repository[0], "base_model_relation": "quantized"}
    containers = [variant.container for variant in variants]
    tags = ["quantized", "quantfleet", *containers, source.architecture]
    tags += [word.lower() for variant in variants for word in (variant.type, variant.method)]
    fields["library_name"] = "gguf" if "gguf" in containers else "vllm"
    fields["tags"] = [tag for tag in dict.fromkeys(tags) if re.fullmatch(r"\w[\w.-]*", tag, re.ASCII)]
    return f"---\n{yaml.safe_dump(fields, sort_keys=False)}---"


def _by_statement(manifest: Manifest, state: Callable[[VariantRecord], Iterable[str]]) -> str:
    """A list that says each thing once, with the variants of which it is true."""
    holders = defaultdict(list)
    for variant in manifest.variants:
        for statement in state(variant):
            holders[statement].append(variant.name)
    everyone = len(manifest.variants)
    return bullets(
        f"{'All variants' if len(names) == everyone > 1 else ', '.join(names)}: {statement}"
        for statement, names in holders.items()
    )


def _introduction(manifest: Manifest) -> list[str]:
    source = manifest.source
    summary = (
        f"A quantized release of {text(source_phrase(manifest))} ({text(source.architecture)}, "
        f"{source.parameters:,} parameters), built by quantfleet as {code(f'{manifest.name}@{manifest.id}')}."
    )
    if source.is_quantized:
        summary += " The source was already quantized, so no figure here compares with full precision."
    if source.conversion:
        summary += f" {text(conversion_phrase(source.conversion))}"
    refused = section("**This release was refused by its own checks.**", bullets(manifest.refusals))
    return [refused, *map(text, re.split(r"\n\s*\n", manifest.description or "")), summary]


def _on_each_text(manifest: Manifest) -> str:
    rows = (
        [variant.name, name, kl_phrase(quality), f"{quality.top_token_agreement:.1%}"]
        for variant in manifest.variants
        for name, quality in zip(text_names(manifest.evaluations), variant.qualities, strict=False)
        if variant.further_qualities
    )
    return section("### On each text", table(["Variant", "Text", ">KL", ">Same top token"], rows))


def _ladder(manifest: Manifest) -> list[str]:
    rungs = [variant for variant in manifest.variants if variant.type in MEASURED_MIXES]
    if not rungs:
        return []
    meaning = (
        f"A name with {code(MEASURED_PREFIX)} is a measured mix. It is no larger than llama.cpp's mix of "
        "that name, and each tensor's type was chosen by the KL that it adds."
    )
    is_drawn = sum(variant.quality is not None for variant in rungs) > 1
    return [meaning, f"![Mean KL against size, for each variant]({PLOT})" if is_drawn else ""]


def _variants(manifest: Manifest) -> str:
    rows = []
    for variant in manifest.variants:
        size, bits = format_size(variant.size), f"{variant.bits_per_weight:.2f}"
        kl = kl_phrase(variant.quality) if variant.quality else "not measured"
        same_top = f"{variant.quality.top_token_agreement:.1%}" if variant.quality else "not measured"
        rows.append([variant.name, variant.container, size, bits, kl, same_top, type_mix(variant)])
    titles = ["Variant", "Container", ">Size", ">Bits/weight", ">KL", ">Same top token", "Types, by bytes"]
    measured = (
        "KL is the mean divergence from the source's next-token distribution, in nats; lower is closer. "
        f"It was measured on {text(data_phrase(manifest.evaluation))}. {link(BENCHMARKS)} has the details."
    )
    notes = [measured, text(baseline_phrase(manifest.source))] if manifest.evaluation else []
    return section("## Variants", table(titles, rows), *notes, *_ladder(manifest), _on_each_text(manifest))


def _files(manifest: Manifest) -> str:
    rows: list[list[str]] = []
    for variant in manifest.variants:
        files = [*variant.files, *variant.side_files]
        rows += [[link(file.path), format_size(file.size)] for file in files[:_MAX_FILES]]
        if rest := files[_MAX_FILES:]:
            rows.append([f"{len(rest)} more of {variant.name}", format_size(sum(f.size for f in rest))])
    rows += [[link(file.path), format_size(file.size)] for file in manifest.files]
    check = f"`sha256sum -c {SUMS}` checks every file of the release."
    return section("## Files", table(["File", ">Size"], rows), check)


def _llama_cpp_commands(variant: VariantRecord) -> list[str]:
    flags = variant.runtime.serve_flags if variant.runtime else []
    beside = [*variant.shared_files, *variant.side_files]
    projectors = [f.path for f in beside if posixpath.basename(f.path).startswith("mmproj")]
    projector = ["--mmproj", projectors[0]] if projectors else []
    return [shlex.join(["llama-server", "--model", variant.files[0].path, *projector, *flags])]


def _vllm_commands(manifest: Manifest, variant: VariantRecord) -> list[str]:
    runtime, asked = variant.runtime, manifest.recipe.get("vllm") or {}
    plugins = (runtime and runtime.plugins) or asked.get("plugins") or []
    flags = [str(flag) for flag in (runtime and runtime.serve_flags) or asked.get("serve_flags") or []]
    wheels = [f"./{f.path}" for f in [*manifest.files, *variant.side_files] if f.path.endswith(".whl")]
    names = ",".join(map(str, plugins))
    # By default vLLM listens on every interface.
    host = [] if any(flag.split("=")[0] == "--host" for flag in flags) else ["--host", "127.0.0.1"]
    folder = posixpath.dirname(variant.files[0].path)
    serve = shlex.join(["vllm", "serve", f"./{folder}" if folder else ".", *host, *flags])
    install = [shlex.join(["pip", "install", "--no-deps", *wheels])] if wheels else []
    return [*install, f"VLLM_PLUGINS={shlex.quote(names)} {serve}" if names else serve]


def _serving(manifest: Manifest) -> str:
    commands = []
    for variant in manifest.variants:
        is_gguf = variant.container == "gguf"
        commands += _llama_cpp_commands(variant) if is_gguf else _vllm_commands(manifest, variant)
    lead = "From this folder, run the command for the variant that you want."
    if any(each.container == "gguf" and METHODS.get(each.method) in EFFORTS for each in manifest.variants):
        lead += " Scales may be folded into the GGUF's norms, so use no LoRA adapter of the source with it."
    served = _by_statement(manifest, lambda variant: [str(variant.hardware)] if variant.hardware else [])
    gpus = section("### GPUs", served and "By the rules in vLLM's source, and not by a test:", served)
    return section("## Serving", lead, fenced("\n".join(commands), "sh"), gpus)


def _calibration(variant: VariantRecord) -> Iterator[str]:
    record = variant.calibration
    yield f"{variant.method}, " + (f"on {data_phrase(record)}." if record else "with no calibration data.")
    if record and (seen := record.coverage):
        yield (
            f"the text reached {seen.reached:,} of {seen.experts:,} experts, "
            f"and the least used saw {seen.fewest_tokens:,} tokens."
        )


def _tensor_types(manifest: Manifest) -> str:
    blocks = []
    for variant in manifest.variants:
        notes = [f"Groups of {variant.group_size} weights share a scale."] if variant.group_size else []
        if variant.target_size:
            notes.append(f"The types were chosen by measurement, to fit {format_size(variant.target_size)}.")
        blocks.append(section(f"### {text(variant.name)}", " ".join(notes), *reasons_tables(variant)))
    dropped = defaultdict(list)
    for tensor in manifest.source.dropped_tensors:
        dropped[tensor.reason].append(tensor.name)
    rows = ([why, f"{len(each):,}", joined(map(code, name_patterns(each)))] for why, each in dropped.items())
    return section(
        "## Tensor types",
        f"What is protected or pinned, and why. {link(MANIFEST_NAME)} lists every tensor.",
        *blocks,
        section("### Left out", table(["Reason", ">Tensors", "Names"], rows)),
    )


def _verified(variant: VariantRecord) -> Iterator[str]:
    if passed := [check.name for check in variant.checks if check.status == "passed"]:
        yield f"passed {', '.join(passed)}."
    if variant.runtime and variant.runtime.kind == "served":
        yield f"{runtime_phrase(variant.runtime)}."


def _unverified(variant: VariantRecord) -> Iterator[str]:
    if variant.quality is None:
        yield "quality was not measured."
    if variant.runtime is None:
        yield "no runtime opened the files, so the command above is untested."
    elif variant.runtime.kind != "served":
        yield f"only {runtime_phrase(variant.runtime)}. No server started, so the command above is untested."
    for check in variant.checks:
        if check.status != "passed":
            yield f"{check.name} {'failed' if check.status == 'failed' else 'was not run'}. {check.detail}"


def model_card(manifest: Manifest) -> str:
    checks = {check.name for each in manifest.variants for check in each.checks if check.status == "passed"}
    tried = "text and one plain picture" if "picture" in checks else "text"
    window = (manifest.evaluation and manifest.evaluation.window_tokens) or 0
    contexts = f"contexts beyond {window:,} tokens" if window > DEFAULT_WINDOW else "long contexts"
    never_tested = f"Not tested: task benchmarks, {contexts}, safety, and any input other than {tried}."
    return page(
        _front_matter(manifest),
        f"# {text(manifest.name)}",
        *_introduction(manifest),
        _variants(manifest),
        _serving(manifest),
        _files(manifest),
        section("## Calibration", _by_statement(manifest, _calibration)),
        section("## What was verified", _by_statement(manifest, _verified)),
        section("## What was not verified", _by_statement(manifest, _unverified), never_tested),
        section("## Warnings", bullets(manifest.warnings)),
        _tensor_types(manifest),
        "## Origin",
        f"{link(PROVENANCE)} has the inputs and the recipe that rebuilds this release, "
        f"and {link(LICENSES)} its terms.",
    )
