"""Has llama.cpp's script make a GGUF of a checkpoint that we cannot export, and ingests that."""

from pydantic import Field

from cluster.blobs import Blob
from cluster.errors import InputError
from cluster.outputs import Context, Output, Ref
from workers.model.stacks import gguf_cuts, with_cuts
from workers.runtimes.conversion_script import Script
from workers.sources.gguf_source import resolve_gguf_source
from workers.sources.source import RemoteFile
from workers.stages.ingest import Ingest, IngestedFile
from workers.stages.verify import on_disk
from workers.tensors import TensorEntry

CONVERTED_NAME = "converted.gguf"


class Converted(IngestedFile):
    metadata: Blob  # Its header, less the tensors.
    entries: tuple[TensorEntry, ...]
    versions: dict[str, str]  # Of what the script ran on.


class Convert(Output):
    stage = "ingest"

    name: str  # Of the folder, after which the script names the model.
    files: dict[str, Ref | Blob]
    float_type: str
    script_sha256: str
    script: Script = Field(exclude=True)  # Where the driver found it. Every node has the same image.

    def make(self, context: Context) -> Converted:
        if not (self.script.path.is_file() and self.script.digest() == self.script_sha256):
            raise InputError(
                f"A worker has no {self.script.path}, or another version. Give all nodes the driver's image."
            )
        versions = self.script.versions()
        with on_disk(
            {f"in/{self.name}/{name}": file for name, file in self.files.items()}, context
        ) as folder:
            self.script.convert(folder / "in" / self.name, folder / CONVERTED_NAME, self.float_type)
            source = resolve_gguf_source(str(folder / CONVERTED_NAME), context.blobs.put)
            (file,) = source.weights
            plain = RemoteFile(**file.model_dump(exclude={"tensors"}))
            apart = with_cuts({entry.name: entry for entry in file.tensors}, gguf_cuts(file.tensors))
            ingested = Ingest(identity="", tensors=tuple(apart.values()), file=plain).make(context)
        return Converted(
            **dict(ingested), metadata=source.gguf_metadata, entries=file.tensors, versions=versions
        )
