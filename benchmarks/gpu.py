"""A GPU's figures beside the CPU's, for the encoders, gptq and a whole job: `python -m benchmarks.gpu`.

It uses the first GPU that CUDA_VISIBLE_DEVICES leaves, and exits 1 if that does worse than the CPU in error.
"""

import argparse
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch

from quantfleet_kernels.formats import ALL_FORMATS
from workers.kernel_check import QUANTIZED, compare_kernels, synthetic, why_no_gpu
from workers.kernel_figures import COLUMNS

if TYPE_CHECKING:
    from jobs import Recipe

_WIDEST_BLOCK = max(fmt.block_size for fmt in ALL_FORMATS.values())


def _print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("\n|", " | ".join(title.lstrip(">") for title in titles), "|\n" + "|---" * len(titles) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")


def report_kernels(options: argparse.Namespace, gpu: str) -> list[str]:
    """Returns the faults."""
    print(f"Weights: {options.rows} by {options.columns}, synthetic and seeded. gptq is given its factor.")
    sample = synthetic(options.rows, options.columns, options.tokens)
    found = list(compare_kernels(sample, gpu, options.type or QUANTIZED, options.repeats))
    _print_table(COLUMNS, (figures.cells() for figures in found))
    return [f"{each.type} {each.kernel}: {each.fault}" for each in found if each.fault]


def _recipe(path: str) -> "Recipe":
    import jobs  # Only the whole job needs the rest of quantfleet's dependencies.

    try:
        return jobs.load_recipe(path)
    except jobs.InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def report_job(recipe: "Recipe | None") -> list[str]:
    """Returns the faults."""
    from jobs.maintenance.gpus.node import compare_jobs

    job = compare_jobs(recipe)
    if (gpu := job.gpu) and (cpu := job.cpu):
        rows = [("whole job, seconds", gpu.seconds, cpu.seconds)]
        rows += [(f"{stage}, seconds", s, cpu.task_seconds[stage]) for stage, s in gpu.task_seconds.items()]
        rows += [(f"KL of {name}", kl, cpu.kl_mean[name] or 0) for name, kl in gpu.kl_mean.items() if kl]
        titles = [f"{recipe.model if recipe else 'The tiny job'}, inline", "GPU", "CPU"]
        _print_table(titles, ([label, f"{ours:.4g}", f"{theirs:.4g}"] for label, ours, theirs in rows))
    return [job.fault] if job.fault else []


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--type", action="append", choices=QUANTIZED, help="repeatable; default: all")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--columns", type=int, default=4096, help=f"a multiple of {_WIDEST_BLOCK}")
    parser.add_argument("--tokens", type=int, default=4096, help="how many the Hessian sums")
    parser.add_argument("--repeats", type=int, default=3, help="timings of which the best counts")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--recipe", type=_recipe, help="the whole job; default: the tiny one of `doctor --gpu`")
    job.add_argument("--no-job", action="store_true", help="then numpy, numba, torch and triton are enough")
    options = parser.parse_args(arguments)
    if min(options.rows, options.columns, options.tokens, options.repeats) < 1:
        parser.error("sizes and repeats must be positive.")
    if options.columns % _WIDEST_BLOCK:
        parser.error(f"--columns is {options.columns}, but must be a multiple of {_WIDEST_BLOCK}.")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    if reason := why_no_gpu():
        raise SystemExit(f"{reason} For the CPU's kernels alone, run `python -m benchmarks.encoders`.")
    print(f"Device: {torch.cuda.get_device_name(0)}, torch {torch.__version__}")
    faults = report_kernels(options, "cuda:0") + ([] if options.no_job else report_job(options.recipe))
    if faults:
        raise SystemExit("\n".join(faults))


if __name__ == "__main__":
    main()
