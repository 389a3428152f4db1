"""LICENSES.md: what is known of the terms, and what is not."""

import posixpath
import re

from jobs.releases.cards.phrases import source_phrase
from jobs.releases.manifest import Manifest
from jobs.releases.markdown import bullets, code, link, page, section, text
from workers.sources.resolve import LICENCE


def license_id(manifest: Manifest) -> str | None:
    """The declared licence, if it has the form of the Hub's identifiers."""
    declared = (manifest.source.license or "").lower()
    return declared if re.fullmatch(r"[a-z0-9][a-z0-9.+_-]{0,63}", declared) else None


def _weights(manifest: Manifest) -> str:
    declared = manifest.source.license
    terms = f"The declared licence is {code(declared)}." if declared else "No licence was declared."
    texts = [link(f.path) for f in manifest.all_files if LICENCE.fullmatch(posixpath.basename(f.path))]
    return section(
        "## Weights",
        f"The weights, tokenizer and configuration are derived from {text(source_phrase(manifest))}, and "
        f"remain under its terms. The change made to them is quantization or repacking. {terms}",
        section("The source's own texts are included unchanged:", bullets(texts))
        or "The source came with no licence file. Read its terms before you use or share these files.",
    )


def _data(manifest: Manifest) -> str:
    records = [*manifest.evaluations, *(variant.calibration for variant in manifest.variants)]
    names = dict.fromkeys(file.path for record in records if record for file in record.files)
    lead = "These were used to calibrate or measure. They are not included, and their terms are not recorded."
    wrote = any(record and record.origin == "model-written" for record in records)
    return section(
        "## Data",
        section(lead, bullets(map(code, names))),
        "Text that the source model wrote was used, and is not included." if wrote else "",
    )


def licenses_page(manifest: Manifest) -> str:
    wheels = [link(file.path) for file in manifest.all_files if file.path.endswith(".whl")]
    return page(
        f"# Licences of {text(manifest.name)}",
        _weights(manifest),
        _data(manifest),
        section("## Software", section("Each wheel has its own terms, in its metadata:", bullets(wheels))),
    )
