"""Releases made from a real manifest and a few bytes, with no Ray and no model."""

import re
from pathlib import Path

from markdown_it import MarkdownIt

from cluster.documents import fingerprint, now, sha256_hex
from jobs import Manifest
from jobs.maintenance.gc import collect_garbage
from jobs.releases.layout import release_folder
from jobs.releases.manifest import Check, File
from jobs.releases.publish import publish

VERSION_1 = Path(__file__).parents[1] / "jobs/stores/version-1"
GOLDEN = Manifest.from_bytes(next(VERSION_1.rglob("release-manifest.json")).read_bytes(), "golden")
FAILED = Check(name="kl", status="failed", detail="0.9 is over the limit of 0.5")
CONTENTS = {}  # Of every file made here, by digest.
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
HOSTILE = (
    "<script>x</script> **b** _i_ ~~s~~ [l](http://e.test) ![i](x) `c` a|b \\| &amp; $(id); 'q' ../.. \\"
    "\n\n# heading\n---\n- item\n```yaml\nmodel: evil\n```\n<!-- \x1b[2J"
)


def changed(value, **fields):
    return value.model_copy(update=fields)


def file(path, content=None):
    content = f"contents of {path}".encode() if content is None else content
    CONTENTS[sha256_hex(content)] = content
    return File(path=path, size=len(content), sha256=sha256_hex(content))


def quality(kl):
    return changed(GOLDEN.variants[0].quality, kl_mean=kl, kl_mean_error=kl / 20)


def variant(name="Q4_K_M", content=b"weights", **fields):
    """Unmeasured unless given a `quality`, since drawing a plot is slow."""
    files = [file(f"{name}/model.gguf", content)]
    defaults = {"name": name, "type": name, "files": files, "size": len(content), "quality": None}
    return changed(GOLDEN.variants[0], **defaults | fields)


def safetensors_variant(name="W4A16", side_files=("config.json",), **fields):
    return variant(
        name,
        container="compressed-tensors",
        files=[file(f"{name}/model.safetensors")],
        side_files=[file(f"{name}/{path}") for path in side_files],
        **fields,
    )


def manifest(*variants, **fields):
    variants = list(variants or [variant()])
    release_id = fingerprint([each.sha256 for v in variants for each in v.files])[:16]
    defaults = {"id": release_id, "variants": variants, "files": [file("LICENSE")], "created": now()}
    return changed(GOLDEN, **defaults | fields)


def numbered(number, **fields):
    return manifest(variant(content=b"weights %d" % number, **fields))


def collect(store, keep):
    return collect_garbage(store, keep_releases=keep, keep_days=0, dry_run=False)


def place(store, made):
    for each in made.all_files:
        store.write(
            f"{release_folder(made.name, made.id)}/{each.path}", [CONTENTS[each.sha256]], durable=False
        )


def release(store, made, further_refusals=()):
    """What a job does once its tasks are done."""
    place(store, made)
    return publish(store, made, now(), further_refusals)


def folder_of(store, made):
    return Path(store.locate(release_folder(made.name, made.id)))


def rendered(markdown):
    """Every token of a page after its front matter, those within lines too."""
    body = markdown.split("\n---\n", 1)[1] if markdown.startswith("---\n") else markdown
    return [token for block in MARKDOWN.parse(body) for token in block.children or [block]]


def visible_text(markdown):
    return " ".join(token.content for token in rendered(markdown) if token.content)


def recipe_in(provenance):
    return re.search(r"^(`{3,})yaml\n(.*?)^\1$", provenance, re.MULTILINE | re.DOTALL)[2]
