"""Estimates for models too large to run here, from their true shapes, by the model of cost behind --dry-run.

    python -m benchmarks.scaling            the table of docs/scaling.md
    python -m benchmarks.scaling --planning   what planning the largest costs the submitter

No task runs: times come from the rates in jobs/estimates/rates.py.
"""

import argparse
import json
import resource
import tempfile
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from cluster.blobs import Blob
from cluster.cache import Cache
from cluster.documents import now
from cluster.fleet import Fleet, Resources
from cluster.store import open_store
from cluster.store.folder import FolderStore
from jobs import load_recipe
from jobs.estimates.estimate import estimate
from jobs.estimates.rates import Paces
from jobs.graphs.job import draft_job
from jobs.planner.plan import Plan, make_plan
from jobs.planner.request import DataFile, Inputs, Request
from jobs.running.preview import preview
from workers.model.description import describe
from workers.sources.source import Source, WeightFile
from workers.tensors import TensorEntry, stored_bytes

GB = 10**9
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
    return {"model_type": kind, "eos_token_id": 0, **sizes, **attention, **more}


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
SHAPES = {
    "Llama 3.1 8B": _config("llama", 4096, 32, 32, 8, 128256, intermediate_size=14336),
    "Llama 3.3 70B": _config("llama", 8192, 80, 64, 8, 128256, intermediate_size=28672),
    "Qwen3-30B-A3B": _config("qwen3_moe", 2048, 48, 32, 4, 151936, moe_intermediate_size=768, **_EXPERTS),
    "Qwen3-235B-A22B": _config("qwen3_moe", 4096, 94, 64, 4, 151936, moe_intermediate_size=1536, **_EXPERTS),
}


class _AsIfOnS3(FolderStore):
    is_local = False


def plan_for(config: dict[str, Any], **recipe: Any) -> Plan:
    """Of BF16 weights in files of 4 GB, each expert on its own, with text files for both purposes."""
    files: list[list[TensorEntry]] = [[]]
    offset = 0
    for spec in describe(config, "").specs.values():
        if offset > 4 * GB:
            files, offset = [*files, []], 0
        size = stored_bytes("BF16", spec.shape)
        files[-1].append(TensorEntry(name=spec.name, type="BF16", shape=spec.shape, offset=offset, size=size))
        offset += size
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate("ab")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    small = {"config.json": json.dumps(config).encode(), "tokenizer.json": tokenizer.to_str().encode()}
    texts = {"a": b"a" * 1_100_000, "b": b"b" * 20_000}
    weights = [
        WeightFile(
            name=str(i), location=f"s3://x/{i}", size=sum(e.size for e in held), stamp="", tensors=tuple(held)
        )
        for i, held in enumerate(files)
    ]
    side_files = {name: Blob.of(data) for name, data in small.items()}
    request = Request(
        kind="quantize",
        recipe=load_recipe(**{"model": "x", "calibration": "a", "eval_text": "b", **recipe}),
        name="x",
        source=Source(
            kind="s3", id="x", revision=None, weights=tuple(weights), side_files=side_files, unused_files=()
        ),
        texts={
            n: DataFile(name=n, content=Blob.of(data), **Blob.of(data).model_dump())
            for n, data in texts.items()
        },
        imatrices={},
        candidate=(),
        candidate_vocabulary=None,
        pinned_at=now(),
    )
    return make_plan(Inputs(request, {Blob.of(data): data for data in [*small.values(), *texts.values()]}))


def _fleet(gpus: int) -> Fleet:
    each = min(gpus, 8)
    return Fleet((Resources(each * NODE_CPUS, each, each * NODE_MEMORY),) * (gpus // each), GPU_MEMORY)


def table(empty: str) -> None:
    print("| Model | Variants | 1 GPU | 8 | 64 | GPU hours | Store | Objects | Largest request |")
    print("|---" * 9 + "|")
    for name, config in SHAPES.items():
        for label, variants in {"Q4_K_M": ["Q4_K_M"], "W4A16": ["W4A16"], "The ladder": LADDER}.items():
            built = draft_job(plan_for(config, variants=variants), Cache(_AsIfOnS3(empty)), "cuda")
            batches = built.to_run()
            costs = [estimate(built, batches, _fleet(gpus), Paces(), is_serial=False) for gpus in (1, 8, 64)]
            one = costs[1]
            largest = " / ".join(
                f"{size / GB:.0f}" for size in (one.node_memory, one.gpu_memory, one.node_disk)
            )
            minutes = [f"{each.seconds / 60:,.0f}" for each in costs]
            sizes = f"{one.gpu_hours:.1f}", f"{one.store_bytes / GB:,.0f}", f"{one.store_objects:,}", largest
            print("|", " | ".join([name, label, *minutes, *sizes]), "|", flush=True)


def planning(empty: str, variants: list[str]) -> None:
    dry_run = preview(plan_for(SHAPES["Qwen3-235B-A22B"], variants=variants), Cache(open_store(empty)))
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(
        f"{dry_run.parameters:,} parameters, {len(variants)} variants: "
        f"{used.ru_utime + used.ru_stime:.1f} CPU seconds with imports, "
        f"{used.ru_maxrss * 1024 / GB:.2f} GB, {dry_run.estimate.store_objects:,} objects"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--planning", nargs="*", metavar="VARIANT", help="Default: the ladder.")
    variants = parser.parse_args().planning
    with tempfile.TemporaryDirectory() as empty:
        table(empty) if variants is None else planning(empty, variants or LADDER)


if __name__ == "__main__":
    main()
