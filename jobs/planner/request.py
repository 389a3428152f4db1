"""A recipe with everything it names pinned, so that the job means the same wherever and whenever it runs."""

import posixpath
import re
from dataclasses import dataclass
from datetime import datetime
from itertools import combinations
from typing import Literal, TypeVar

from cluster.blobs import Blob, Sha256
from cluster.documents import Value, now, sha256_hex
from cluster.errors import InputError, StoreError, Unavailable
from jobs.policy.rules import parse_rule
from jobs.recipes.files import MAX_RECIPE_BYTES
from jobs.recipes.recipe import Recipe, Settings
from workers.containers.gguf.imatrix import MAX_IMATRIX_BYTES, parse_imatrix
from workers.data.datasets import read_data_set
from workers.data.text import decode_text, read_file
from workers.sources.files import find_file
from workers.sources.gguf_source import gguf_stem, read_parts, resolve_gguf
from workers.sources.places import last_part
from workers.sources.resolve import resolve_source
from workers.sources.source import RemoteFile, Source, WeightFile

Kind = Literal["quantize", "imatrix", "eval", "repack"]
S = TypeVar("S", bound=Settings)


class DataFile(Value):
    name: str  # Without its folder.
    size: int  # This and the digest are of the file as the user saved it.
    sha256: Sha256
    content: Blob  # Clean UTF-8 however it was saved, or an imatrix in GGUF form.
    has_rows: bool = False


class Request(Value):
    kind: Kind
    recipe: Recipe
    name: str
    source: Source
    texts: dict[str, DataFile]  # By the path in the recipe.
    imatrices: dict[str, DataFile]
    candidate: tuple[WeightFile, ...]  # The parts of the GGUF that an `eval` job judges.
    candidate_vocabulary: str | None  # A hash of its tokens.
    pinned_at: datetime
    attachments: dict[str, RemoteFile] = {}  # By the path in the recipe.
    warnings: list[str] = []  # About the files that were read.


@dataclass(frozen=True)
class Inputs:
    request: Request
    contents: dict[Blob, bytes]  # Every blob that the request names.

    def sharing(self, held: dict[Blob, bytes]) -> "Inputs":
        """The same, with one copy of whatever the other models of a nightly read too."""
        return Inputs(
            self.request, {blob: held.setdefault(blob, data) for blob, data in self.contents.items()}
        )


def _with_rules_from_file(settings: S, warnings: list[str]) -> S:
    if not (path := settings.tensor_type_file):
        return settings
    rules = []
    for number, line in enumerate(
        decode_text(read_file(path, "type file", MAX_RECIPE_BYTES), path).split("\n"), 1
    ):
        try:
            rules += [
                str(parse_rule(item)) for item in re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()
            ]
        except ValueError as error:
            raise InputError(f"{path}, line {number}: {error}.") from None
    if not rules:
        warnings.append(f"The type file {posixpath.basename(path)} holds no rule.")
    return settings.model_copy(
        update={"tensor_types": (*settings.tensor_types, *rules), "tensor_type_file": None}
    )


def default_name(model: str) -> str:
    last = last_part(model).partition("@")[0]
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", gguf_stem(last))[:96]
    return name.removesuffix(".json").strip("._-") or "model"


def _attachments(everywhere: list[Settings]) -> dict[str, RemoteFile]:
    try:
        found = {path: find_file(path) for settings in everywhere for path in settings.attach}
    except (StoreError, Unavailable) as error:
        raise InputError(f"Cannot read an attached file. {error}") from None
    for path in {settings.mmproj for settings in everywhere if settings.mmproj}:
        (first, *others), header = read_parts(path)
        if (kind := header.metadata.get("general.architecture")) != "clip":
            raise InputError(
                f"{path} is no projector: its architecture is {kind}, and a projector's is clip. "
                "Give the model's mmproj file."
            )
        if others:
            raise InputError(f"The projector {path} is split. Join its parts with llama-gguf-split.")
        found[path] = RemoteFile(**first.model_dump(exclude={"tensors"}))
    return found


def pin(recipe: Recipe, kind: Kind = "quantize", gguf: str | None = None) -> Inputs:
    """Read the recipe's data files, and the model's headers and small files. No weights are read."""
    contents: dict[Blob, bytes] = {}

    def keep(data: bytes) -> Blob:
        blob = Blob.of(data)
        contents[blob] = data
        return blob

    pinned_at, warnings = now(), list[str]()
    variants = tuple(_with_rules_from_file(variant, warnings) for variant in recipe.variants)
    recipe = _with_rules_from_file(recipe, warnings).model_copy(update={"variants": variants})
    everywhere: list[Settings] = [recipe, *recipe.variants]
    purposes = {path: "calibration file" for settings in everywhere for path in settings.calibration}
    purposes |= dict.fromkeys(recipe.eval_texts, "evaluation file")

    def data_file(path: str, data: bytes, content: bytes) -> DataFile:
        return DataFile(
            name=posixpath.basename(path), size=len(data), sha256=sha256_hex(data), content=keep(content)
        )

    texts, imatrices = {}, {}
    for path, purpose in purposes.items():
        data, content, has_rows, unused = read_data_set(path, purpose, recipe.text_column)
        warnings += unused
        texts[path] = data_file(path, data, content).model_copy(update={"has_rows": has_rows})
    for one, other in combinations(recipe.eval_texts, 2):
        if texts[one].content == texts[other].content:
            twice = f"{one} is given twice" if one == other else f"{one} and {other} hold the same text"
            raise InputError(f"Each evaluation file is measured once, and {twice}. Remove one.")
    if recipe.text_column and not any(file.has_rows for file in texts.values()):
        warnings.append("No data file has columns, so `text_column` is not used.")
    for path in {settings.imatrix for settings in everywhere if settings.imatrix}:
        data = read_file(path, "imatrix", MAX_IMATRIX_BYTES)
        imatrices[path] = data_file(path, data, parse_imatrix(data, path).to_gguf())
    source = resolve_source(recipe.model, keep)
    candidate, vocabulary = resolve_gguf(gguf) if gguf else ((), None)
    request = Request(
        kind=kind,
        recipe=recipe,
        name=recipe.name or default_name(source.weights[0].name if source.gguf_metadata else source.id),
        source=source,
        texts=texts,
        imatrices=imatrices,
        candidate=candidate,
        candidate_vocabulary=vocabulary,
        pinned_at=pinned_at,
        attachments=_attachments(everywhere),
        warnings=list(dict.fromkeys(warnings)),
    )
    return Inputs(request, contents)
