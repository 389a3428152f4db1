"""What jobs report. These are also the objects that `--json` prints."""

from typing import Literal

from cluster.documents import Value
from cluster.errors import QuantfleetError
from jobs.policy.hardware import Hardware
from jobs.releases.manifest import TensorRecord

Status = Literal["pending", "running", "succeeded", "refused", "failed", "cancelled", "lost"]
STAGES = ("ingest", "calibrate", "collect", "weigh", "quantize", "export", "verify", "evaluate", "publish")
REFUSED = 3  # The exit code when a gate refuses a release.


class TaskCounts(Value):
    ran: int = 0
    cached: int = 0


class TextSummary(Value):
    """A variant on one evaluation text."""

    name: str
    tokens: int | None
    window_tokens: int | None
    kl_mean: float
    kl_mean_error: float
    top_token_agreement: float
    kl_change: float | None = None  # None unless the previous release measured the variant on this text.


class VariantSummary(Value):
    name: str
    size: int
    bits_per_weight: float
    kl_mean: float | None
    kl_mean_error: float | None
    top_token_agreement: float | None
    files: list[str]
    shared_files: list[str] = []  # The mmproj that was made of the source's tower.
    # Against the previous release. None if it lacks the variant or, for KL, was measured on other text.
    size_change: int | None = None
    kl_change: float | None = None
    gates: dict[str, str] = {}  # Each check's status: passed, failed or not run.
    texts: list[TextSummary] = []  # The figures above are those of the first.


class NightlyEntry(Value):
    name: str
    status: Literal["built", "unchanged", "refused", "failed"]
    release: str | None = None
    previous: str | None = None
    variants: list[VariantSummary] = []
    dropped_variants: list[str] = []  # Those that `latest` had, and no longer has.
    warnings: list[str] = []
    error: str | None = None


class JobResult(Value):
    job: str | None  # None if the input was refused before a job existed.
    status: Status
    release: str | None = None  # The folder or URI of what was published.
    previous: str | None = None  # The id that `latest` named before.
    tasks: TaskCounts = TaskCounts()
    changed: bool = False  # Whether `latest` moved.
    is_new: bool = False  # Whether the release did not exist before.
    variants: list[VariantSummary] = []
    dropped_variants: list[str] = []  # Those that `latest` had, and no longer has.
    files: list[str] = []  # Of an imatrix or eval job.
    models: list[NightlyEntry] = []  # Of a nightly job.
    warnings: list[str] = []
    error: str | None = None
    exit_code: int = 0

    def with_warnings(self, more: list[str]) -> "JobResult":
        return self.model_copy(update={"warnings": list(dict.fromkeys([*self.warnings, *more]))})


class JobFailed(QuantfleetError):
    """A job began and did not succeed, or its release was refused. `result` has its id and what it did."""

    def __init__(self, result: JobResult) -> None:
        super().__init__(result.error)
        self.result, self.exit_code = result, result.exit_code


class PlannedVariantSummary(Value):
    name: str
    method: str
    size: int
    bits_per_weight: float
    files: dict[str, int]
    tensors: list[TensorRecord]
    hardware: Hardware | None = None


class StageCounts(Value):
    to_run: int
    cached: int


class StageEstimate(Value):
    task_seconds: float
    is_measured: bool  # Whether the store's earlier jobs corrected the assumed rates.


class Estimate(Value):
    """Of the tasks that the cache lacks. Sizes are in bytes."""

    seconds: float = 0
    gpu_hours: float = 0  # Shares of GPUs, for as long as tasks hold them.
    store_bytes: int = 0  # Added to the store, with the release.
    store_objects: int = 0
    moved_bytes: int = 0  # To and from the store.
    # The most that one task asks for. Disk is beside the node's cache.
    node_memory: int = 0
    gpu_memory: int = 0
    node_disk: int = 0
    cpus: int = 1  # Of the nodes that the time is for.
    gpus: int = 0
    stages: dict[str, StageEstimate] = {}


class DryRun(Value):
    job: None = None
    status: Literal["planned"] = "planned"
    release: None = None
    tasks: TaskCounts
    name: str
    model: str
    revision: str | None
    parameters: int
    data: list[str]
    variants: list[PlannedVariantSummary]
    shared_files: dict[str, int] = {}  # Sizes by name, of what variants share: the source's mmproj.
    dropped_tensors: dict[str, str]
    stages: dict[str, StageCounts]
    # False until the source is hashed and the text is tokenized. Fewer tasks may then run than are listed.
    cache_is_known: bool
    estimate: Estimate = Estimate()
    warnings: list[str]
