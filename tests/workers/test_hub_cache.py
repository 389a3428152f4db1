"""Weights in the Hub's local cache, in each layout that its client makes."""

import hashlib

import pytest
from huggingface_hub import constants
from huggingface_hub.file_download import _create_symlink
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

from cluster.errors import InputError
from workers.sources.files import find_file
from workers.stages.publish import file_digest

COMMIT, XET_HASH, WEIGHTS = "a" * 40, "b" * 64, b"weights"
SHA256 = hashlib.sha256(WEIGHTS).hexdigest()


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Files a download away with the client's own functions, and describes it."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def cache(layout, content=WEIGHTS):
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", layout == "no links")
        repo = tmp_path / "models--owner--tiny"
        blob, pointer = repo / "blobs" / SHA256, repo / "snapshots" / COMMIT / "model.safetensors"
        for path in (blob, pointer):
            path.parent.mkdir(parents=True)
        blob.write_bytes(content)
        if layout == "xet":
            publish_blob_to_shared_store(
                blob_path=str(blob), xet_hash=XET_HASH, cache_dir=tmp_path, expected_size=len(content)
            )
        _create_symlink(str(blob), str(pointer), new_blob=layout != "xet")
        assert pointer.resolve().name == {"xet": XET_HASH, "links": SHA256}.get(layout, pointer.name)
        return find_file(f"hf://owner/tiny@{COMMIT}/model.safetensors")

    return cache


@pytest.mark.parametrize(("layout", "known"), [("links", SHA256), ("xet", SHA256), ("no links", None)])
def test_sound_weights_are_read(cached, layout, known):
    file = cached(layout)
    assert (file.size, file.sha256) == (len(WEIGHTS), known)
    assert file_digest(file, lambda: None) == SHA256


@pytest.mark.parametrize("layout", ["links", "xet"])
def test_damaged_weights_are_still_refused(cached, layout):
    with pytest.raises(InputError, match="is damaged"):
        file_digest(cached(layout, b"weighty"), lambda: None)
