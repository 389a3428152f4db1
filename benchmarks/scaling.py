"""Estimates for models too large to run here, from their true shapes, by the model of cost behind --dry-run.

    python -m benchmarks.scaling            the table of docs/scaling.md
    python -m benchmarks.scaling --planning   what planning the largest costs the submitter

No task runs: times come from the rates in jobs/estimates/rates.py.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from cluster.cache import Cache
from cluster.fleet import Fleet, Resources
from cluster.store.folder import FolderStore
from jobs import load_recipe
from jobs.estimates.estimate import estimate
from jobs.estimates.rates import Paces
from jobs.graphs.job import draft_job
from jobs.planner.plan import make_plan
from jobs.planner.request import pin
from workers.containers.safetensors.folder import entry_size, index_file, shard
from workers.model.description import describe
from workers.tensors import into_parts

GB = 10**9
TOKENIZER = "HuggingFaceTB/SmolLM3-3B"  # Llama 3's, with 128,256 tokens.
NODE_CPUS, NODE_MEMORY, GPU_MEMORY = 12, 120 * GB, 80 * GB  # For each GPU. A node has up to 8.
LADDER = [
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1"),
    *("Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
]


def _config(
    kind: str, width: int, blocks: int, heads: int, keys: int, vocabulary: int, **more: int
) -> dict[str, Any]:
    sizes = {"hidden_size": width, "num_hidden_layers": blocks, "vocab_size": vocabulary, "head_dim": 128}
    attention = {"num_attention_heads": heads, "num_key_value_heads": keys}
    return {"model_type": kind, "eos_token_id": 128001, **sizes, **attention, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHAPES = {
    "Llama 3.1 8B": _config("llama", 4096, 32, 32, 8, 128256, intermediate_size=14336),
    "Llama 3.3 70B": _config("llama", 8192, 80, 64, 8, 128256, intermediate_size=28672),
    "Qwen3-30B-A3B": _config("qwen3_moe", 2048, 48, 32, 4, 151936, moe_intermediate_size=768, **_EXPERTS),
    "Qwen3-235B-A22B": _config("qwen3_moe", 4096, 94, 64, 4, 151936, moe_intermediate_size=1536, **_EXPERTS),
}


class _AsIfOnS3(FolderStore):
    is_local = False


def write_hollow(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    """Sparse BF16 files of 4 GB with each expert on its own, and a real tokenizer. Returns recipe keys."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(hf_hub_download(TOKENIZER, "tokenizer.json"), folder)
    tensors = [[(spec.name, "BF16", spec.shape)] for spec in describe(config, "").specs.values()]
    parts = into_parts(tensors, entry_size, 4 * GB)
    files = [shard(f"model-{n:05}-of-{len(parts):05}.safetensors", part) for n, part in enumerate(parts, 1)]
    for file in files:
        (folder / file.name).write_bytes(file.header)
        os.truncate(folder / file.name, file.size)
    for name, content in index_file(files).items():
        (folder / name).write_bytes(content)
    texts = {key: folder.parent / f"{key}.txt" for key in ("calibration", "eval_text")}
    for key, path in texts.items():
        path.write_text(" ".join(f"{key} {number}" for number in range(20_000)))
    return {"model": str(folder), **{key: str(path) for key, path in texts.items()}}


def _fleet(gpus: int) -> Fleet:
    each = min(gpus, 8)
    return Fleet((Resources(each * NODE_CPUS, each, each * NODE_MEMORY),) * (gpus // each), GPU_MEMORY)


def table(folder: Path) -> None:
    print("| Model | Variants | 1 GPU | 8 | 64 | GPU hours | Store | Objects | Largest request |")
    print("|---" * 9 + "|")
    for name, config in SHAPES.items():
        keys = write_hollow(folder / name, config)
        for label, variants in {"Q4_K_M": ["Q4_K_M"], "W4A16": ["W4A16"], "The ladder": LADDER}.items():
            plan = make_plan(pin(load_recipe(None, variants=variants, **keys)))
            built = draft_job(plan, Cache(_AsIfOnS3(folder / "store")), "cuda")
            batches = built.to_run()
            costs = [estimate(built, batches, _fleet(gpus), Paces(), is_serial=False) for gpus in (1, 8, 64)]
            one = costs[1]
            largest = " / ".join(
                f"{size / GB:.0f}" for size in (one.node_memory, one.gpu_memory, one.node_disk)
            )
            minutes = [f"{each.seconds / 60:,.0f}" for each in costs]
            sizes = f"{one.gpu_hours:.2f}", f"{one.store_bytes / GB:,.0f}", f"{one.store_objects:,}", largest
            print("|", " | ".join([name, label, *minutes, *sizes]), "|", flush=True)


def planning(folder: Path, variants: list[str]) -> None:
    keys = write_hollow(folder / "model", SHAPES["Qwen3-235B-A22B"])
    (recipe := folder / "recipe.yaml").write_text(json.dumps({**keys, "variants": variants}))
    command = [
        "submit",
        "quantize",
        "--recipe",
        str(recipe),
        "--store",
        str(folder / "store"),
        "--dry-run",
        "--json",
    ]
    process = subprocess.Popen([sys.executable, "-m", "jobs", *command], stdout=subprocess.PIPE)
    assert process.stdout is not None
    dry_run, (*_, used) = json.load(process.stdout), os.wait4(process.pid, 0)
    print(
        dry_run.get("error")
        or f"{dry_run['parameters']:,} parameters, {len(variants)} variants: "
        f"{used.ru_utime + used.ru_stime:.1f} CPU seconds, {used.ru_maxrss * 1024 / GB:.2f} GB, "
        f"{dry_run['estimate']['store_objects']:,} objects"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planning", nargs="*", metavar="VARIANT", help="Default: the ladder.")
    variants = parser.parse_args().planning
    with tempfile.TemporaryDirectory() as folder:
        table(Path(folder)) if variants is None else planning(Path(folder), variants or LADDER)


if __name__ == "__main__":
    main()
