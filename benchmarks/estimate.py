"""A dry run's estimate beside what the job then takes, on an empty store, where every rate is assumed.

    python -m benchmarks.estimate --model HuggingFaceTB/SmolLM2-135M-Instruct --variant Q4_K_M

All arguments go to `submit quantize`.
"""

import json
import sys
import tempfile

from benchmarks.memory import run_job
from cluster.store import open_store
from jobs.tracking.records import find_record


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["quantize", *sys.argv[1:], "--store", folder, "--json"]
        estimate = json.loads(run_job([*command, "--dry-run"]).stdout)["estimate"]
        usage, store = run_job(command), open_store(folder)
        stages = find_record(store, json.loads(usage.stdout)["job"]).stages
        rows = {
            f"{name}, task seconds": (stage["task_seconds"], stages[name].task_seconds)
            for name, stage in estimate["stages"].items()
        }
        rows["Seconds"] = estimate["seconds"], usage.seconds
        rows["MB"] = estimate["store_bytes"] / 1e6, sum(entry.size for entry in store.entries()) / 1e6
    for name, (expected, found) in rows.items():
        print(f"{name}: estimated {expected:,.0f}, took {found:,.0f}. Ratio: {expected / found:.2f}")


if __name__ == "__main__":
    main()
