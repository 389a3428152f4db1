"""Whole copies of Hub models, for the judges and peers that read a folder."""

from fnmatch import fnmatch
from pathlib import Path

from huggingface_hub import hf_hub_download

from workers.sources.hub import HubRepository

_WANTED = ("*config.json", "*token*.json", "vocab.json", "merges.txt", "*.jinja", "model*.safetensors*")


def download_checkpoint(model: str) -> Path:
    """File by file: `snapshot_download` returns a partial folder when a mirror cannot list a commit."""
    repository = HubRepository(model)
    names = [name for name in repository.names if "/" not in name and any(fnmatch(name, p) for p in _WANTED)]
    paths = [hf_hub_download(repository.repo, name, revision=repository.commit) for name in names]
    return Path(paths[0]).parent
