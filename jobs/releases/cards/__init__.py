"""The pages that come with a release. The manifest alone decides their bytes."""

from cluster.documents import sha256_hex
from jobs.releases.cards.benchmarks import benchmarks_page, quality_plot
from jobs.releases.cards.licenses import licenses_page
from jobs.releases.cards.model_card import model_card
from jobs.releases.cards.provenance import provenance_page
from jobs.releases.layout import (
    BENCHMARKS,
    LICENSES,
    PLOT,
    PROVENANCE,
    README,
    SUMS,
    check_layout,
    format_sums,
)
from jobs.releases.manifest import MANIFEST_NAME, Manifest

_PAGES = {
    README: model_card,
    BENCHMARKS: benchmarks_page,
    PROVENANCE: provenance_page,
    LICENSES: licenses_page,
}


def listed_digests(manifest: Manifest, manifest_bytes: bytes, cards: dict[str, bytes]) -> dict[str, str]:
    """What SHA256SUMS lists, by path."""
    contents = cards | {MANIFEST_NAME: manifest_bytes}
    digests = {name: sha256_hex(data) for name, data in contents.items() if name != SUMS}
    return digests | {file.path: file.sha256 for file in manifest.all_files}


def render_cards(manifest: Manifest, manifest_bytes: bytes) -> dict[str, bytes]:
    """Contents by file name. `manifest_bytes` is the manifest as it will lie beside them."""
    check_layout(manifest)
    cards = {name: page(manifest).encode() for name, page in _PAGES.items()}
    if any(variant.quality for variant in manifest.variants):
        cards[PLOT] = quality_plot(manifest)
    return cards | {SUMS: format_sums(listed_digests(manifest, manifest_bytes, cards))}
