"""PROVENANCE.md: what went into a release, and how to build it again."""

import yaml

from jobs.releases.cards.phrases import conversion_phrase, source_phrase
from jobs.releases.layout import SUMS
from jobs.releases.manifest import DataRecord, File, Manifest
from jobs.releases.markdown import code, fenced, link, page, section, table, text

_UNFOLDED = 2**20  # A line width at which YAML never folds a line.


def _digests(files: list[tuple[str, File]]) -> str:
    rows = ([code(file.path), role, f"{file.size:,}", code(file.sha256)] for role, file in files)
    return table(["File", "Used as", ">Bytes", "SHA-256"], rows)


def _data(manifest: Manifest) -> str:
    uses: list[tuple[str, DataRecord | None]] = [("evaluation", each) for each in manifest.evaluations]
    uses += [("calibration", variant.calibration) for variant in manifest.variants]
    records = [(role, record) for role, record in uses if record]
    files = dict.fromkeys((role, file) for role, record in records for file in record.files)
    tokens = dict.fromkeys(
        (role, record.origin, f"{record.tokens:,}", code(record.tokens_sha256))
        for role, record in records
        if record.tokens and record.tokens_sha256
    )
    token_table = table(["Tokens for", "From", ">Count", "SHA-256 of the ids"], tokens)
    return section("## Data", _digests(list(files)), token_table)


def _source(manifest: Manifest) -> str:
    source = manifest.source
    place = {"hub": "the Hugging Face Hub", "folder": "local files", "s3": "S3"}[source.kind]
    files = [*(("weights", file) for file in source.weights), *(("side file", f) for f in source.side_files)]
    dropped = table(["Not carried over", "Why"], ([code(f.name), f.reason] for f in source.dropped_files))
    origin = f"{text(source_phrase(manifest))}, read from {place}."
    if conversion := source.conversion:
        origin += f" {text(conversion_phrase(conversion))} Rebuilding needs that script."
        files.append(("the script's result", conversion.result))
    return section("## Source", origin, _digests(files), dropped)


def _rebuilding(manifest: Manifest) -> str:
    source, recipe = manifest.source, manifest.model_dump(mode="json", include={"recipe"})["recipe"]
    where = f", and the source as {code(source.id)}" if source.kind != "hub" else ""
    kind = "repack" if any(v.container == "safetensors" for v in manifest.variants) else "quantize"
    return section(
        "## Rebuilding",
        f"Save this as `recipe.yaml`. Beside it put any files that it names{where}, with the digests below.",
        fenced(yaml.safe_dump(recipe, sort_keys=False, width=_UNFOLDED), "yaml"),
        fenced(f"quantfleet submit {kind} --recipe recipe.yaml --store ./rebuilt", "sh"),
        f"On the same hardware ({text(manifest.device)}) and with the tool versions below, the "
        f"model files get the digests in {link(SUMS)}. Another model of processor may round differently. "
        "The manifest differs: it names the job and its time.",
    )


def provenance_page(manifest: Manifest) -> str:
    return page(
        f"# Provenance of {text(manifest.name)}",
        f"Release {code(manifest.id)} was built by job {code(manifest.job)} "
        f"on {manifest.created:%Y-%m-%d at %H:%M %Z}. Its recipe's digest is {code(manifest.recipe_sha256)}.",
        _rebuilding(manifest),
        _source(manifest),
        _data(manifest),
        section("## Tools", table(["Tool", "Version"], manifest.tools.items())),
    )
