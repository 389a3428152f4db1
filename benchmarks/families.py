"""Every family of transformers that builds as a tiny random model, through a calibrated W4A16 job.

    python -m benchmarks.families [--effort best] [MODEL_TYPE...]

Each is right, refused with a reason, or wrong. It is right if the job's `source_perplexity` is within 0.1% of
that of transformers' whole model, and its blocks were solved with data. The exit code is 1 if any is wrong.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

import transformers

import jobs
from benchmarks.tiny_models import families, save_tiny_model, transformers_perplexity
from cluster.embedded import embedded_ray
from cluster.store import open_store
from jobs.releases.manifest import MANIFEST_NAME

WIDTH, WINDOWS = 64, 2
_MAX_KL = 0.5  # Most reach a tenth of it. Plain rounding costs the touchiest random model nearly all.


def try_family(model: Path, work: Path, effort: str = "standard") -> tuple[str, str]:
    """Returns `right`, `refused` or `wrong`, and the details."""
    (work / "calibration.txt").write_text(topics["types"].strip())
    (work / "evaluation.txt").write_text(text := topics["execmodel"].strip())
    recipe = jobs.load_recipe(
        model=str(model),
        variants=["W4A16"],
        effort=effort,
        group_size=32,
        calibration=str(work / "calibration.txt"),
        eval_text=str(work / "evaluation.txt"),
        calibration_tokens=2 * WINDOWS * WIDTH,
        eval_tokens=WINDOWS * WIDTH,
        window_tokens=WIDTH,
        gates={"skip": ["runtime"]},
    )
    try:
        result = jobs.submit(recipe, store=work / "store")
    except jobs.JobFailed as error:
        return "wrong", str(error).strip().rpartition("\n")[2]
    except jobs.InputError as error:
        return "refused", str(error)
    manifest = open_store(str(result.release)).load(MANIFEST_NAME, jobs.Manifest)
    assert manifest is not None
    variant = manifest.variants[0]
    assert variant.quality is not None
    tokens = transformers.AutoTokenizer.from_pretrained(model)(text).input_ids
    theirs = transformers_perplexity(
        model, [tokens[at : at + WIDTH] for at in range(0, WINDOWS * WIDTH, WIDTH)]
    )
    gap, kl = abs(variant.quality.source_perplexity / theirs - 1), variant.quality.kl_mean
    is_right = gap < 1e-3 and 0 < kl < _MAX_KL and variant.method == effort
    details = (
        f"{variant.method}, {variant.bits_per_weight:.1f} bits, KL {kl:.4f}, perplexity off by {gap:.0e}"
    )
    return "right" if is_right else "wrong", details


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--effort", default="standard")
    given = parser.parse_args()
    outcomes: Counter[str] = Counter()
    transformers.logging.disable_progress_bar()
    with embedded_ray():
        for family in given.families or families():
            with tempfile.TemporaryDirectory() as work:
                try:
                    save_tiny_model(family, Path(work, family))
                except Exception as error:  # Whatever transformers raises for a config that is too small.
                    outcome, details = "not built", str(error).strip().partition("\n")[0][:200]
                else:
                    outcome, details = try_family(Path(work, family), Path(work), given.effort)
            outcomes[outcome] += 1
            print(f"{family}: {outcome}. {details}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common()))
    sys.exit(outcomes["wrong"] > 0)


if __name__ == "__main__":
    main()
