"""The manifest: all that is known about a release. It holds no secrets and no local paths."""

from datetime import datetime
from typing import Any, Literal

from cluster.blobs import Sha256
from cluster.documents import Document, Value
from workers.stages.evaluate import Quality

MANIFEST_NAME = "release-manifest.json"


class File(Value):
    path: str
    size: int
    sha256: Sha256


class Dropped(Value):
    name: str
    reason: str


class SourceRecord(Value):
    kind: Literal["hub", "folder", "s3"]
    id: str
    revision: str | None
    architecture: str
    parameters: int
    weights: list[File]
    side_files: list[File]  # Read, and carried into the GGUF header or the release's folder.
    dropped_files: list[Dropped]
    dropped_tensors: list[Dropped]


class DataRecord(Value):
    origin: Literal["files", "model-written", "imatrix-file"]
    files: list[File]
    # The rest is unknown for an imatrix file.
    tokens: int | None = None
    window_tokens: int | None = None
    tokens_sha256: Sha256 | None = None
    special_tokens_parsed: bool | None = None


class TensorRecord(Value):
    name: str
    source_name: str | None  # None for a tensor that the source does not have, such as a scale.
    shape: tuple[int, ...]
    type: str
    size: int
    rule: str
    method: str | None
    fallbacks: tuple[str, ...]


class Measurement(Quality):
    method: str


class Check(Value):
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str


class VariantRecord(Value):
    name: str
    type: str
    container: str
    method: str
    calibration: DataRecord | None
    size: int
    bits_per_weight: float
    files: list[File]  # Relative to the release's folder. Open the first.
    quality: Measurement | None
    checks: list[Check]
    tensors: list[TensorRecord]


class Manifest(Document):
    """Describes one immutable release. Its id is a hash of its name, source, tokens, files and device."""

    name: str
    id: str
    job: str
    created: datetime
    tools: dict[str, str]
    device: str
    source: SourceRecord
    recipe: dict[str, Any]
    recipe_sha256: Sha256
    evaluation: DataRecord | None
    variants: list[VariantRecord]
    files: list[File]  # Beside the manifest, such as the source's licence.
    warnings: list[str]
