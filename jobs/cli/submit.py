"""`submit quantize`, `imatrix`, `eval`, `repack` and `nightly`."""

import json
import shlex
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from cluster.errors import InputError
from cluster.store import open_file
from jobs import api
from jobs.cli import options
from jobs.cli.options import takes
from jobs.cli.output import Explained, say
from jobs.cli.plans import print_estimate, print_plan
from jobs.cli.progress import progress_display
from jobs.cli.reports import print_result
from jobs.estimates.estimate import combined
from jobs.planner.request import Kind
from jobs.policy.ladder import MEASURED_MIXES, MEASURED_PREFIX
from jobs.policy.mixes import MIXES
from jobs.policy.schemes import SCHEMES
from jobs.recipes.files import load_recipe
from jobs.recipes.nightly import load_nightly
from jobs.running.results import JobFailed, JobResult
from workers.containers.gguf.imatrix import MAX_IMATRIX_BYTES
from workers.data.text import read_file

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Start a job.")

_VARIANTS = [*MIXES, *SCHEMES]
_VARIANT_HELP = (
    f"May be repeated, or a list with commas. One of {', '.join(_VARIANTS)}. Default: Q4_K_M. "
    f"With {MEASURED_PREFIX} before a GGUF mix, the best mix of its size is measured."
)
# Every other flag has the name of its key in a recipe.
_RECIPE_KEYS = {
    "variant": "variants",
    "calibration_weight": "calibration_weights",
    "tensor_type": "tensor_types",
}


def run_and_report(start: Callable[..., JobResult], store: str | None, as_json: bool) -> NoReturn:
    try:
        with progress_display() as display:
            result = start(store=store, display=display)
    except JobFailed as failure:
        result = failure.result
    if as_json:
        print(result.model_dump_json())
    if result.status in ("pending", "running"):
        arguments = shlex.join([str(result.job), *(["--store", store] if store else [])])
        say(f"The job goes on.\n  quantfleet logs --follow {arguments}\n  quantfleet cancel {arguments}")
        if not as_json:
            print(result.job)
    elif not as_json and (result.status in ("succeeded", "refused") or result.models):
        print_result(result)
    if result.error:
        say(f"Error: {result.error}")
    raise typer.Exit(result.exit_code)


def _copy_imatrix(result: JobResult, output: str) -> JobResult:
    if result.status != "succeeded":
        return result
    stored = result.files[1 if output.lower().endswith(".dat") else 0]
    folder, name = open_file(output)
    folder.write(name, [read_file(stored, "imatrix", MAX_IMATRIX_BYTES)])
    return result.model_copy(update={"files": [*result.files, folder.locate(name)]})


def _submit(
    kind: Kind, recipe: str | None, store: str | None, dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Plan or run one job. Takes all of a command's arguments; those left over override the recipe."""
    address, detach, verbose = flags.pop("address"), flags.pop("detach"), flags.pop("verbose")
    gguf, output = flags.pop("gguf", None), flags.pop("output", None)
    given = {flag: value for flag, value in flags.items() if value is not False and value != []}
    settings = load_recipe(recipe, **{_RECIPE_KEYS.get(flag, flag): value for flag, value in given.items()})
    # Only the flag does this: a recipe that has the key must go on making the release that it made.
    if "window_tokens" in given and not settings.model_fields_set & {"eval_tokens", "eval_window_tokens"}:
        settings = settings.model_copy(
            update={"eval_tokens": max(settings.eval_tokens, settings.window_tokens)}
        )
    if dry_run:
        plan = api.dry_run(settings, kind=kind, gguf=gguf, store=store, address=address)
        if as_json:
            print(plan.model_dump_json())
        else:
            print_plan(plan, verbose)
        return
    if output and detach:
        raise InputError("--output waits for the job, so it cannot go with --detach.")

    def start(**common: Any) -> JobResult:
        result = api.submit(settings, kind=kind, gguf=gguf, address=address, detach=detach, **common)
        return _copy_imatrix(result, output) if output else result

    run_and_report(start, store, as_json)


@app.command(cls=Explained)
def quantize(
    model: options.Model = None,
    variant: Annotated[
        list[str] | None, takes("NAME", _VARIANT_HELP, autocompletion=lambda: [*_VARIANTS, *MEASURED_MIXES])
    ] = None,
    ladder: Annotated[
        str | None,
        takes("NAME", "gguf: about 15 measured mixes, at the usual sizes. vllm: the usual 7 schemes."),
    ] = None,
    recipe: options.RecipeFile = None,
    effort: Annotated[
        str | None, takes("NAME", "standard, the default, or best, which takes a few times as long.")
    ] = None,
    method: Annotated[
        str | None,
        takes("NAME", "In place of an effort: rtn (no data), imatrix (fast), gptq, awq, awq+gptq."),
    ] = None,
    calibration: options.Calibration = None,
    calibration_weight: options.CalibrationWeights = None,
    calibration_tokens: options.CalibrationTokens = None,
    window_tokens: options.WindowTokens = None,
    text_column: options.TextColumn = None,
    imatrix: Annotated[
        str | None, takes("FILE", "An importance matrix, GGUF or .dat. Implies --method imatrix.")
    ] = None,
    eval_text: options.EvalText = None,
    eval_tokens: options.EvalTokens = None,
    eval_window_tokens: options.EvalWindowTokens = None,
    tensor_type: Annotated[
        list[str] | None, takes("PATTERN=TYPE", "Pin the type of matching tensors; the first match wins.")
    ] = None,
    tensor_type_file: Annotated[str | None, takes("FILE", "A file of PATTERN=TYPE rules.")] = None,
    pure: Annotated[bool, Option("--pure", help="Give every matrix the variant's main type.")] = False,
    target_size: Annotated[
        list[str] | None, takes("SIZE", "Measure the best mix that fits, such as 8GB; may be repeated.")
    ] = None,
    target_bpw: Annotated[list[float] | None, takes("BITS", "The same, in bits per weight.")] = None,
    container: Annotated[
        str | None, takes("NAME", "Of a target size: gguf, the default, or compressed-tensors.")
    ] = None,
    group_size: Annotated[int | None, takes("N", "For W4A16 and W8A16: 32, 64 or 128, the default.")] = None,
    kv_cache: Annotated[str | None, takes("TYPE", "fp8: calibrate scales for vLLM's KV cache.")] = None,
    text_only: options.TextOnly = False,
    drop_tensors: options.DropTensors = None,
    allow_requantize: Annotated[
        bool, Option("--allow-requantize", help="Accept a quantized source.")
    ] = False,
    mmproj: Annotated[
        str | None, takes("FILE", "A projector to ship in place of the source's tower.")
    ] = None,
    mmproj_type: Annotated[
        str | None, takes("TYPE", "Of the tower's mmproj: F16, the default, BF16 or F32.")
    ] = None,
    attach: Annotated[list[str] | None, takes("FILE", "A file to ship in each variant's folder.")] = None,
    split_size: Annotated[str | None, takes("SIZE", "Split larger files. Default: 8GB.")] = None,
    name: options.Name = None,
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Quantize a model, measure each variant, and publish a release.

    \b
    Examples:
      quantfleet submit quantize --model HuggingFaceTB/SmolLM2-135M-Instruct --variant Q4_K_M
      quantfleet submit quantize --model ./my-model --variant QF-IQ2_M,QF-Q4_K_M
      quantfleet submit quantize --model ./my-model --ladder gguf
      quantfleet submit quantize --model ./my-model --variant W4A16 --calibration chats.jsonl
      quantfleet submit quantize --model ./my-model --ladder vllm --kv-cache fp8
      quantfleet submit quantize --model my-model-BF16.gguf --target-size 8GB
    """
    _submit("quantize", **locals())


@app.command(cls=Explained)
def imatrix(
    model: options.Model = None,
    recipe: options.RecipeFile = None,
    calibration: options.Calibration = None,
    calibration_weight: options.CalibrationWeights = None,
    calibration_tokens: options.CalibrationTokens = None,
    window_tokens: options.WindowTokens = None,
    text_column: options.TextColumn = None,
    output: Annotated[
        str | None, takes("FILE", "Also copy it here: the legacy form if this ends in .dat, else GGUF.")
    ] = None,
    name: options.Name = None,
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Collect an importance matrix, and write it in both of llama.cpp's forms.

    \b
    Example:
      quantfleet submit imatrix --model HuggingFaceTB/SmolLM2-135M-Instruct --calibration notes.txt
    """
    _submit("imatrix", **locals())


@app.command("eval", cls=Explained)
def evaluate(
    gguf: Annotated[str, Argument(metavar="GGUF", help="A path, an S3 URI, or OWNER/REPO/FILE on the Hub.")],
    model: options.Model = None,
    recipe: options.RecipeFile = None,
    eval_text: options.EvalText = None,
    eval_tokens: options.EvalTokens = None,
    window_tokens: options.WindowTokens = None,
    eval_window_tokens: options.EvalWindowTokens = None,
    text_column: options.TextColumn = None,
    name: options.Name = None,
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Measure anyone's GGUF file against the model that it was made from.

    \b
    Example:
      quantfleet submit eval theirs-Q4_K_M.gguf --model HuggingFaceTB/SmolLM2-135M-Instruct
    """
    _submit("eval", **locals())


@app.command(cls=Explained)
def repack(
    model: options.Model = None,
    recipe: options.RecipeFile = None,
    rename: Annotated[list[str] | None, takes("OLD=NEW", "Replace a prefix; may be repeated.")] = None,
    text_only: options.TextOnly = False,
    drop_tensors: options.DropTensors = None,
    name: options.Name = None,
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Rename or drop tensors of any safetensors checkpoint, and prove the rest unchanged.

    \b
    Example:
      quantfleet submit repack --model ./my-awq --rename model.language_model.=model.
    """
    _submit("repack", **locals())


@app.command(cls=Explained)
def nightly(
    file: Annotated[
        str, Argument(metavar="FILE", help="A YAML matrix of models, calibration sets and variants.")
    ],
    store: options.Store = None,
    address: options.Address = None,
    detach: options.Detach = False,
    dry_run: options.DryRun = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Rebuild whatever has changed in a matrix of models. Exits 1 if a model fails, else 3 if one is refused.

    \b
    Example:
      quantfleet submit nightly recipes/nightly.yaml
    """
    if not dry_run:
        run_and_report(partial(api.submit_nightly, file, address=address, detach=detach), store, as_json)
    plans = [api.dry_run(recipe, store=store, address=address) for recipe in load_nightly(file)]
    whole = combined([plan.estimate for plan in plans])
    if as_json:
        tasks = {"ran": 0, "cached": sum(plan.tasks.cached for plan in plans)}
        models = [plan.model_dump(mode="json") for plan in plans]
        planned = {"job": None, "status": "planned", "release": None, "tasks": tasks, "models": models}
        print(json.dumps(planned | {"estimate": whole.model_dump(mode="json")}))
    else:
        for plan in plans:
            print_plan(plan, verbose)
            print()
        print("The whole nightly, if its models did not overlap")
        print_estimate(whole)
