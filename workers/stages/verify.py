"""Puts the shipped bytes in a real runtime. What a runtime refuses is a result, for the gates to judge."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import Field

from cluster.blobs import Blob
from cluster.documents import Value
from cluster.errors import InputError, QuantfleetError
from cluster.outputs import Context, Output, Ref
from cluster.store.folder import explain_disk_errors
from workers.model.network import Network
from workers.runtimes.canaries import Canary
from workers.runtimes.llama_cpp import Sight, Tried, show_pictures, try_gguf
from workers.runtimes.runtime import Runtime
from workers.runtimes.vllm import Served, check_loading, serve
from workers.runtimes.vllm_loader import Loaded
from workers.stages.passes import Hidden, running
from workers.tensors import load_file
from workers.weights import Weights

Folder = Mapping[str, Ref | Blob]  # By file name. A Ref's result is a StoredFile.
_PROJECTOR = "mmproj.gguf"


class Trial(Value):
    error: str | None = None
    picture_error: str | None = None  # The model runs, but not with its projector.


@contextmanager
def on_disk(files: Folder, context: Context) -> Iterator[Path]:
    (scratch := context.blobs.scratch_folder()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".quantfleet-", dir=scratch) as folder:
        for name, file in files.items():
            with explain_disk_errors(path := Path(folder, name)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as copy:
                    copy.writelines(load_file(file, context).chunks(context))
        yield Path(folder)


def _without_paths(text: object, folder: Path) -> str:
    """A runtime's words, cut short and with no local folders, since they go into the manifest."""
    return re.sub(r"(?<![\w.])/(?:[\w.@+-]+/)+", "", str(text).replace(str(folder), "the release"))[:2000]


class InRuntime(Output):
    stage = "verify"

    files: dict[str, Ref | Blob]
    version: str
    runtime: Runtime = Field(exclude=True)  # Where the driver found it. Every node has the same image.

    def installed(self) -> Runtime:
        if not self.runtime.program.exists():
            raise InputError(f"A worker has no {self.runtime.program}. Give all nodes the driver's image.")
        return self.runtime


class LlamaCppTrial(Trial):
    tried: Tried | None = None
    sights: dict[str, Sight] = {}


class TryInLlamaCpp(InRuntime):
    probes: tuple[str, ...]
    prompts: tuple[tuple[int, ...], ...]
    chat: tuple[dict[str, str], ...]
    max_tokens: int
    projector: Ref | Blob | None = None

    def make(self, context: Context) -> LlamaCppTrial:
        runtime, threads = self.installed(), context.threads
        beside = {_PROJECTOR: self.projector} if self.projector else {}
        with on_disk(self.files | beside, context) as folder:
            model, asked = folder / min(self.files), (self.probes, self.prompts, self.chat)
            try:
                tried = try_gguf(runtime, model, *asked, max_tokens=self.max_tokens, threads=threads)
            except QuantfleetError as error:
                return LlamaCppTrial(error=_without_paths(error, folder))
            if not self.projector:
                return LlamaCppTrial(tried=tried)
            try:
                sights = show_pictures(runtime, model, folder / _PROJECTOR, threads=threads)
            except QuantfleetError as error:
                return LlamaCppTrial(tried=tried, picture_error=_without_paths(error, folder))
        return LlamaCppTrial(tried=tried, sights=sights)


class InVllm(InRuntime):
    plugins: tuple[str, ...]

    def extensions(self, folder: Path) -> dict[str, Any]:
        """The plugins to enable and the wheels to install, as `serve` and `check_loading` take them."""
        wheels = [folder / name for name in self.files if name.endswith(".whl")]
        return {"plugins": self.plugins, "wheels": wheels}


class ServingTrial(Trial):
    served: Served | None = None


class ServeInVllm(InVllm):
    flags: tuple[str, ...]
    canaries: tuple[Canary, ...]
    device: str

    def make(self, context: Context) -> ServingTrial:
        runtime = self.installed()
        with on_disk(self.files, context) as folder:
            given: dict[str, Any] = dict(self.extensions(folder), flags=self.flags, gpus=context.gpus)
            try:
                trial = ServingTrial(served=serve(runtime, folder, self.canaries, **given))
            except InputError:
                raise
            except QuantfleetError as error:
                trial = ServingTrial(error=_without_paths(error, folder))
        return trial


class OurDecode(Value):
    """What our own decoder and transformers' layers make of the same files and tokens."""

    network: Network
    weights: Weights
    head_inputs: Ref

    def kl_to(self, logits: np.ndarray, context: Context) -> float:
        from scipy.special import log_softmax

        with running(self.network, self.weights, context) as runner:
            (hidden,) = runner.load(context.load(self.head_inputs, Hidden).windows)
            ours = log_softmax(np.hstack(list(runner.logit_slices(hidden)), dtype=np.float64), axis=1)
        kl = (np.exp(ours) * (ours - log_softmax(logits.astype(np.float64), axis=1))).sum(axis=1).mean()
        return float(np.nan_to_num(kl, nan=1000, posinf=1000))


class LoadingTrial(Trial):
    unsupported: str | None
    kl: float | None  # From our decode to vLLM's logits, with no activation rounded on either side.
    rounded_kl: float | None = None  # The same with them rounded, if any are.
    rounding_kl: float = 0  # What our rounding alone does: from our side rounded to vLLM's unrounded.
    no_kl_because: str | None


def loading_trial(found: Loaded, folder: Path) -> LoadingTrial:
    """Before any logits are compared."""
    return LoadingTrial(
        error=_without_paths("; ".join(found.problems[:5]), folder) or None,
        unsupported=found.unsupported and _without_paths(found.unsupported, folder),
        kl=None,
        no_kl_because=found.no_logits_because and _without_paths(found.no_logits_because, folder),
    )


class LoadInVllm(InVllm):
    """A task's outputs have the same tokens, plugins and wheels, and share one process to spare imports."""

    revision = 3

    tokens: tuple[int, ...]
    ours: OurDecode | None
    ours_rounded: OurDecode | None = None

    @classmethod
    def build(cls, batch: Sequence[Self], context: Context) -> Iterator[tuple[Self, LoadingTrial]]:
        first = batch[0]
        runtime = first.installed()
        with ExitStack() as stack:
            folders = [stack.enter_context(on_disk(output.files, context)) for output in batch]
            loaded = check_loading(runtime, folders, first.tokens, **first.extensions(folders[0]))
        for output, folder, found in zip(batch, folders, loaded, strict=True):
            trial = loading_trial(found, folder)
            compared = {
                name: ours.kl_to(logits, context)
                for name, ours, logits in (
                    ("kl", output.ours, found.unrounded_logits),
                    ("rounded_kl", output.ours_rounded, found.logits),
                    ("rounding_kl", output.ours_rounded, found.unrounded_logits),
                )
                if ours and logits is not None
            }
            yield output, trial.model_copy(update=compared)
