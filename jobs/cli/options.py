"""Options that several commands share. A flag is named after its parameter, unless it is spelt out."""

from typing import Annotated, Any

from typer import Argument, Option


def takes(metavar: str, description: str, *flags: str, **more: Any) -> Any:
    """An option that takes a value, which --help shows as `metavar`."""
    return Option(*flags, metavar=metavar, help=description, **more)


Store = Annotated[str | None, takes("DIR|S3-URI", "Default: $QUANTFLEET_STORE, or ./quantfleet-store.")]
Address = Annotated[
    str | None,
    takes(
        "URL",
        "A Ray cluster's dashboard, or `inline` for no Ray. Default: $QUANTFLEET_ADDRESS, or embedded Ray.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object on stdout.")]
Detach = Annotated[bool, Option("--detach", help="Return at once, and leave the job running.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show the plan and its cost. Reads headers only.")]
Verbose = Annotated[bool, Option("--verbose", help="With --dry-run, list every tensor.")]
Job = Annotated[str, Argument(help="A job's id, or its last few characters.")]

Model = Annotated[
    str | None,
    takes("MODEL", "A Hub id with optional @revision, a folder, a .gguf file or an S3 URI.", "--model"),
]
RecipeFile = Annotated[str | None, takes("FILE", "A YAML recipe. Flags override it.")]
Name = Annotated[str | None, takes("NAME", "The name to publish under. Default: the model's.", "--name")]
Calibration = Annotated[
    list[str] | None,
    takes(
        "FILE",
        "Text or chats (txt, json, jsonl, parquet, csv, xlsx); repeatable. Default: the model writes it.",
    ),
]
CalibrationWeights = Annotated[
    list[float] | None, takes("W", "One for each --calibration file. Default: their lengths.")
]
CalibrationTokens = Annotated[
    int | None, takes("N", "Default: 16384, or more for a wide model or many experts.")
]
TextColumn = Annotated[str | None, takes("NAME", "The column of the data files that holds their text.")]
WindowTokens = Annotated[int | None, takes("N", "Tokens that the model reads at once. Default: 512.")]
EvalText = Annotated[
    list[str] | None,
    takes("FILE", "Text to measure on; repeat it for a KL on each. Default: the model writes it."),
]
EvalTokens = Annotated[
    int | None, takes("N", "For each text. Default: 8192, or one window. With 0, a release is not measured.")
]
EvalWindowTokens = Annotated[
    int | None, takes("N", "The window for evaluation alone. Default: --window-tokens.")
]
TextOnly = Annotated[bool, Option("--text-only", help="Drop vision and audio towers, and write flat names.")]
DropTensors = Annotated[list[str] | None, takes("PATTERN", "Leave out the source's tensors that match.")]
