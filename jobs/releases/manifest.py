"""The manifest: all that is known about a release. It holds no secrets and no local paths."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from cluster.blobs import Sha256
from cluster.documents import Document, Value
from jobs.policy.hardware import Hardware
from workers.stages.evaluate import Quality

MANIFEST_NAME = "release-manifest.json"
REPORT_NAME = "report.json"


class File(Value):
    path: str
    size: int
    sha256: Sha256


class Dropped(Value):
    name: str
    reason: str


class AdapterRecord(Value):
    """A LoRA adapter that was merged. The last of the source's weights is its own."""

    config: File
    base: str | None  # None if the weights lay beside it.


class ConversionRecord(Value):
    """llama.cpp's script made a GGUF of the source, and the variants were made of that."""

    reason: str  # Why quantfleet did not.
    script: str
    script_sha256: Sha256  # With the parts of llama.cpp that it reads. It states no version.
    tools: dict[str, str]  # What it ran on.
    result: File


class SourceRecord(Value):
    kind: Literal["hub", "folder", "s3"]
    id: str
    revision: str | None
    architecture: str
    parameters: int
    license: str | None = None  # The Hub's identifier, from the recipe or from what the source declares.
    is_quantized: bool = False
    quantized_as: list[str] = []  # Such as FP8.
    adapter: AdapterRecord | None = None
    conversion: ConversionRecord | None = None
    weights: list[File]
    side_files: list[File]  # Read, and carried into a GGUF header or a variant's folder.
    dropped_files: list[Dropped]
    dropped_tensors: list[Dropped]


class Coverage(Value):
    """How many of a mixture's experts the calibration text reached."""

    experts: int
    reached: int
    fewest_tokens: int


class DataRecord(Value):
    origin: Literal["files", "model-written", "imatrix-file"]
    files: list[File]
    # The rest is unknown for an imatrix file.
    tokens: int | None = None
    window_tokens: int | None = None
    tokens_sha256: Sha256 | None = None
    special_tokens_parsed: bool | None = None
    tokens_by_file: list[int] | None = None  # In the order of `files`.
    coverage: Coverage | None = None
    read_by: str | None = None  # The program that ran the model on it, with its version. None is quantfleet.


def text_names(records: list[DataRecord]) -> list[str]:
    """What each evaluation text is called. Files from two folders may have one name."""
    names = [record.files[0].path if record.files else "model-written" for record in records]
    return [f"{name} (text {n})" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]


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


SKIPPED = "The recipe skips"  # How the detail of such a check begins.


class Check(Value):
    name: str
    status: Literal["passed", "failed", "not run"]
    detail: str
    required: bool = False

    @property
    def refuses(self) -> bool:
        return self.status == "failed" or (self.required and self.status == "not run")

    def refusal(self, variant: str) -> str:
        return f"{variant}, {self.name} {self.status}: {self.detail}"


class Reply(Value):
    """What a runtime answered to one prompt."""

    prompt: str
    text: str
    stopped: bool
    source_text: str | None = None  # The source's own answer, where it was served too.
    source_agreement: float | None = None  # The share of the reply's tokens that the source ranks first.


class Serving(Value):
    """Measured on one server."""

    startup_seconds: float
    tokens_per_second: float
    memory: int | None  # Bytes that the weights took, where the runtime says.


class RuntimeRecord(Value):
    name: str
    version: str
    kind: Literal["served", "loader check"]
    replies: list[Reply] = []
    serving: Serving | None = None
    source_serving: Serving | None = None
    plugins: list[str] = []
    serve_flags: list[str] = []


class VariantRecord(Value):
    name: str
    type: str
    container: str  # gguf, compressed-tensors or modelopt; or safetensors, for a repacked checkpoint.
    method: str
    calibration: DataRecord | None
    size: int  # Of `files`.
    bits_per_weight: float
    files: list[File]  # The weights, by paths from the release's folder. llama.cpp opens the first.
    side_files: list[File] = []  # In the same folder: configs, tokenizer, a projector, attachments.
    shared_files: list[File] = []  # Those of the manifest's `files` that it needs: the source's mmproj.
    group_size: int | None = None
    kv_cache: str | None = None  # fp8, if it has scales for one.
    hardware: Hardware | None = None  # Of a variant for vLLM.
    target_size: int | None = None  # Set if the types were chosen by measurement, to fit this.
    quality: Measurement | None  # On the manifest's `evaluation`.
    further_qualities: list[Measurement] = []  # On each of its `further_evaluations`.
    runtime: RuntimeRecord | None = None
    checks: list[Check]
    tensors: list[TensorRecord]

    @property
    def qualities(self) -> list[Measurement]:
        return [self.quality, *self.further_qualities] if self.quality else []

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *self.side_files, *self.shared_files]


class Provenance(Document):
    """What every published document begins with: who made it, when, and from which model."""

    checksum: Sha256 | None = Field(default=None, exclude=True)  # Only in the file. See Document.
    name: str
    id: str
    job: str
    created: datetime
    tools: dict[str, str]
    device: str
    source: SourceRecord


class Report(Provenance):
    """What an imatrix or eval job publishes, in a folder that is named by its contents."""

    data: DataRecord
    files: list[File]  # The two forms of the imatrix, beside the report, or the GGUF that was judged.
    quality: Measurement | None
    further_evaluations: list[DataRecord] = []  # An eval job's texts after the first, which is `data`.
    further_qualities: list[Measurement] = []
    warnings: list[str]


class Manifest(Provenance):
    """Describes one immutable release. Its id is a hash of its name, source, tokens, files and device."""

    way_out = "Run `quantfleet releases verify --repair` on the release, or submit its job again."

    recipe: dict[str, Any]
    recipe_sha256: Sha256
    evaluation: DataRecord | None  # The first text.
    further_evaluations: list[DataRecord] = []
    variants: list[VariantRecord]
    files: list[File]  # Beside the manifest, such as the source's licence and its mmproj.
    warnings: list[str]
    description: str | None = None

    @property
    def evaluations(self) -> list[DataRecord]:
        return [self.evaluation, *self.further_evaluations] if self.evaluation else []

    @property
    def all_files(self) -> list[File]:
        return [*self.files, *(file for v in self.variants for file in [*v.files, *v.side_files])]

    @property
    def refusals(self) -> list[str]:
        """Why its gates refuse it. Empty if they do not."""
        checks = ((variant.name, check) for variant in self.variants for check in variant.checks)
        return [check.refusal(name) for name, check in checks if check.refuses]
