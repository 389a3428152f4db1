"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

Store = Annotated[
    str | None,
    Option("--store", metavar="DIR|S3-URI", help="Default: $QUANTFLEET_STORE, or ./quantfleet-store."),
]
Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="URL",
        help="A Ray cluster's dashboard. Default: $QUANTFLEET_ADDRESS, or embedded Ray.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and leave the job running.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan. Reads headers only, and changes nothing.")]
Job = Annotated[str, Argument(help="A job's id, or its last few characters.")]

Model = Annotated[
    str | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A Hub id with optional @revision, a folder, a .gguf file or an S3 URI.",
    ),
]
RecipeFile = Annotated[
    str | None, Option("--recipe", metavar="FILE", help="A YAML recipe. Flags override it.")
]
Name = Annotated[
    str | None, Option("--name", metavar="NAME", help="The name to publish under. Default: the model's.")
]
Calibration = Annotated[
    list[str] | None,
    Option(
        "--calibration",
        metavar="FILE",
        help="Text or chats (txt, json, jsonl, parquet); may be repeated. Default: the model writes it.",
    ),
]
CalibrationTokens = Annotated[int | None, Option("--calibration-tokens", metavar="N", help="Default: 16384.")]
EvalText = Annotated[
    str | None,
    Option("--eval-text", metavar="FILE", help="Text to measure on. Default: the model writes it."),
]
EvalTokens = Annotated[
    int | None, Option("--eval-tokens", metavar="N", help="Default: 8192. With 0, a release is not measured.")
]
CalibrationWeights = Annotated[
    list[float] | None,
    Option(
        "--calibration-weight", metavar="W", help="One for each --calibration file. Default: their lengths."
    ),
]
TextOnly = Annotated[bool, Option("--text-only", help="Drop vision and audio towers, and write flat names.")]
DropTensors = Annotated[
    list[str] | None,
    Option("--drop-tensors", metavar="PATTERN", help="Leave out the source's tensors that match."),
]
