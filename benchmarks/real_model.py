"""One real model, from its Hub id to a Q4_K_M and a W4A16 that are measured and tried in their runtimes.

    python -m benchmarks.real_model --model HuggingFaceTB/SmolLM3-3B --calibration A --eval-text B --store S

It also compares llama.cpp's perplexity on the BF16 GGUF with that of transformers' whole model in float32.
Set QUANTFLEET_LLAMA_CPP and QUANTFLEET_VLLM, or the runtimes' gates do not run.
"""

import argparse
import time
from pathlib import Path

import jobs
from benchmarks import llama_cpp
from benchmarks.checkpoints import download_checkpoint
from benchmarks.tiny_models import transformers_perplexity
from cluster.store import open_store
from jobs.releases.manifest import MANIFEST_NAME

WIDTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("--model", "--calibration", "--eval-text", "--store"):
        parser.add_argument(name, required=True)
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--eval-tokens", type=int, default=1024)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--method")
    keys = vars(parser.parse_args())
    store, started = keys.pop("store"), time.perf_counter()
    unmeasured = {"type": "BF16", "gates": {"skip": ["evaluation", "runtime"]}}
    result = jobs.submit(jobs.load_recipe(variants=["Q4_K_M", "W4A16", unmeasured], **keys), store=store)
    manifest = open_store(str(result.release)).load(MANIFEST_NAME, jobs.Manifest)
    assert manifest and manifest.variants[0].quality
    print(f"The job took {time.perf_counter() - started:.0f} s.", *result.warnings, sep="\n")
    for variant in manifest.variants[:2]:
        assert variant.quality
        kl = f"{variant.quality.kl_mean:.4f} ± {variant.quality.kl_mean_error:.4f}"
        print(f"{variant.name}: {variant.method}, {variant.bits_per_weight:.2f} bits a weight, KL {kl}")
        print(*(f"  {check.name} {check.status}: {check.detail}" for check in variant.checks), sep="\n")

    file, count = result.variants[2].files[0], keys["eval_tokens"] // WIDTH
    tokens = llama_cpp.tokenize(file, Path(keys["eval_text"]).read_text().strip("\n")[: 16 * count * WIDTH])
    start = llama_cpp.tokenize(file, "")  # A BOS, if the model has one, goes over each window's first token.
    windows = [start + tokens[at + len(start) : at + WIDTH] for at in range(0, count * WIDTH, WIDTH)]
    print(f"Perplexity, as measured a block at a time: {manifest.variants[0].quality.source_perplexity:.4f}")
    theirs = llama_cpp.perplexity(file, Path(keys["eval_text"]), count, WIDTH)
    print(f"By llama.cpp on the BF16 GGUF: {theirs:.4f}")
    print(f"By transformers: {transformers_perplexity(download_checkpoint(keys['model']), windows):.4f}")


if __name__ == "__main__":
    main()
