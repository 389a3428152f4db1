"""What imatrix and eval jobs publish: a folder with a report, named by its contents."""

from datetime import datetime

from cluster.documents import Document, now
from jobs.graphs.job import JobGraph
from jobs.releases.manifest import DataRecord, File, Measurement, SourceRecord
from jobs.releases.records import (
    content_id,
    data_record,
    file_record,
    measurement,
    source_record,
    tool_versions,
)
from workers.stages.export_imatrix import ImatrixFiles

REPORT_NAME = "report.json"


class Report(Document):
    name: str
    id: str
    job: str
    created: datetime
    tools: dict[str, str]
    device: str
    source: SourceRecord
    data: DataRecord
    files: list[File]  # The two forms of the imatrix, beside the report, or the GGUF that was judged.
    quality: Measurement | None
    warnings: list[str]


def describe_report(built: JobGraph, job: str) -> Report:
    request, quality = built.draft.inputs.request, None
    if built.evaluation:
        tokens, quality = built.evaluation, measurement(built, request.candidate[0].name)
        files = [
            file_record(f.name, read)
            for f, read in zip(request.candidate, built.candidate_files, strict=True)
        ]
    else:
        (tokens,) = built.calibration.values()
        made = built.draft.read(built.files[0], ImatrixFiles)
        files = [file_record("imatrix.gguf", made.gguf), file_record("imatrix.dat", made.legacy)]
    report = Report(
        name=request.name,
        id="",
        job=job,
        created=now(),
        tools=tool_versions(),
        device=built.draft.device,
        source=source_record(built.draft.plan, [file.sha256 for file in built.source_files]),
        data=data_record(built, tokens),
        files=files,
        quality=quality,
        warnings=built.draft.plan.warnings,
    )
    return report.model_copy(
        update={"id": content_id(report.name, report.source, files, [report.data], built.draft.device)}
    )
