"""What differs between two releases: their inputs, and each variant's types, size and KL."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from cluster.documents import Value
from jobs.recipes.recipe import MEASURED, TARGET_KEYS, Variant
from jobs.releases.manifest import DataRecord, File, Manifest, Measurement, VariantRecord


class InputChange(Value):
    input: str
    old: str | None
    new: str | None


class TypeChange(Value):
    old: str | None  # None where the tensors are absent.
    new: str | None
    tensors: list[str]


class VariantChange(Value):
    name: str
    old_size: int | None  # None where the variant is absent.
    new_size: int | None
    old_kl: float | None
    new_kl: float | None
    same_weights: bool
    types: list[TypeChange]


class Diff(Value):
    old: str
    new: str
    inputs: list[InputChange]
    same_evaluation: bool  # Only then do the KL figures compare.
    variants: list[VariantChange]


def _as_read(record: DataRecord) -> tuple[str | None, int | None]:
    return record.tokens_sha256, record.window_tokens


def same_evaluation(old: Manifest, new: Manifest) -> bool:
    """Of their first texts."""
    return bool(old.evaluation and new.evaluation and _as_read(old.evaluation) == _as_read(new.evaluation))


def earlier_qualities(old: Manifest | None, new: Manifest, name: str) -> list[Measurement | None]:
    """For each of the new release's texts, what the old one's variant of that name measured on it."""
    found = {}
    if old and (variant := next((each for each in old.variants if each.name == name), None)):
        found = dict(zip(map(_as_read, old.evaluations), variant.qualities, strict=False))
    return [found.get(_as_read(record)) for record in new.evaluations]


def _digests(role: str, files: list[File]) -> dict[str, str]:
    return {f"{role} {file.path}": file.sha256 for file in files}


def _data(role: str, record: DataRecord | None) -> dict[str, Any]:
    if record is None:
        return {}
    return {f"{role} tokens": record.tokens_sha256, **_digests(f"{role} file", record.files)}


def _label(variant: Mapping[str, Any]) -> str | None:
    target = {key: variant[key] for key in TARGET_KEYS if key in variant}
    return variant.get("name") or (Variant.model_validate(target).label if target else variant.get("type"))


def _settings(prefix: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in fields.items():
        if key == "variants" and isinstance(value, list) and all(isinstance(each, dict) for each in value):
            labels = [_label(each) for each in value]
            yield f"{prefix}{key}", labels
            for label, each in zip(labels, value, strict=True):
                own = {key: v for key, v in each.items() if key != "name" and v not in (label, MEASURED)}
                yield from _settings(f"{prefix}{label}.", own)
        elif isinstance(value, dict):
            yield from _settings(f"{prefix}{key}.", value)
        elif value != []:
            yield f"{prefix}{key}", value


def _inputs(manifest: Manifest, shared_variants: set[str]) -> dict[str, str]:
    source = manifest.source
    inputs: dict[str, Any] = {"source": source.id, "source revision": source.revision}
    inputs |= _digests("source file", [*source.weights, *source.side_files])
    inputs["conversion script"] = source.conversion and source.conversion.script_sha256
    for variant in manifest.variants:
        if variant.name in shared_variants:
            inputs |= _data(f"{variant.name} calibration", variant.calibration)
    inputs |= _data("evaluation", manifest.evaluation)
    for number, record in enumerate(manifest.further_evaluations, 2):
        inputs |= _data(f"evaluation {number}", record)
    inputs |= _settings("recipe ", manifest.recipe)
    inputs |= {"device": manifest.device, **{f"{tool} version": v for tool, v in manifest.tools.items()}}
    return {name: v if isinstance(v, str) else json.dumps(v) for name, v in inputs.items() if v is not None}


def _type_changes(old: VariantRecord, new: VariantRecord) -> list[TypeChange]:
    before, after = ({tensor.name: tensor.type for tensor in variant.tensors} for variant in (old, new))
    groups = defaultdict(list)
    for name in before | after:
        if before.get(name) != after.get(name):
            groups[before.get(name), after.get(name)].append(name)
    return [TypeChange(old=was, new=now, tensors=names) for (was, now), names in groups.items()]


def _variant_change(name: str, old: VariantRecord | None, new: VariantRecord | None) -> VariantChange:
    old_digests, new_digests = ([file.sha256 for file in v.files] if v else None for v in (old, new))
    return VariantChange(
        name=name,
        old_size=old.size if old else None,
        new_size=new.size if new else None,
        old_kl=old.quality.kl_mean if old and old.quality else None,
        new_kl=new.quality.kl_mean if new and new.quality else None,
        same_weights=old_digests == new_digests,
        types=_type_changes(old, new) if old and new else [],
    )


def diff(old: Manifest, new: Manifest) -> Diff:
    was, now = ({variant.name: variant for variant in manifest.variants} for manifest in (old, new))
    before, after = (_inputs(manifest, was.keys() & now.keys()) for manifest in (old, new))
    changed = [name for name in before | after if before.get(name) != after.get(name)]
    return Diff(
        old=f"{old.name}@{old.id}",
        new=f"{new.name}@{new.id}",
        inputs=[InputChange(input=name, old=before.get(name), new=after.get(name)) for name in changed],
        same_evaluation=same_evaluation(old, new),
        variants=[_variant_change(name, was.get(name), now.get(name)) for name in was | now],
    )
