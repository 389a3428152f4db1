"""Time, and peak resident memory of the driver and of every other process during one job.

    python -m benchmarks.memory --model HuggingFaceTB/SmolLM2-1.7B-Instruct --calibration A --eval-text B

All arguments go to `submit quantize`, which runs against an empty store. Linux only.
"""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Usage:
    seconds: float
    driver_gib: float
    largest_other_gib: float
    stdout: str


def _peak_gib(pid: int) -> float:
    """The kernel's own high-water mark, so that a spike between two looks is not missed."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 2**20
    return 0


def run_job(arguments: list[str]) -> Usage:
    started, peaks = time.perf_counter(), dict[int, float]()
    with tempfile.TemporaryFile("w+") as stdout:
        driver = psutil.Popen([sys.executable, "-m", "jobs", "submit", *arguments], stdout=stdout)
        while driver.poll() is None:
            with suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    peaks[process.pid] = max(peaks.get(process.pid, 0), _peak_gib(process.pid))
            with suppress(psutil.TimeoutExpired):
                driver.wait(0.5)
        if driver.returncode:
            raise subprocess.CalledProcessError(driver.returncode, arguments)
        stdout.seek(0)
        driver_peak = peaks.pop(driver.pid)
        return Usage(
            time.perf_counter() - started, driver_peak, max(peaks.values(), default=0), stdout.read()
        )


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        usage = run_job(["quantize", *sys.argv[1:], "--store", store])
    print(usage.stdout)
    print(f"The whole job: {usage.seconds:.0f} s")
    print(f"Peak of the driver: {usage.driver_gib:.2f} GiB")
    print(f"Peak of the largest other process: {usage.largest_other_gib:.2f} GiB")


if __name__ == "__main__":
    main()
