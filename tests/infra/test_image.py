"""What the image gives GPUs and runtimes, checked without a container engine."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import distributions

import pytest

from benchmarks.tools import CHECKOUT
from cluster.embedded import NODE_ENVIRONMENT
from tests.kernels.cuda.backends import require_triton
from workers.runtimes.runtime import child_environment

DOCKERFILE = (CHECKOUT / "infra/Dockerfile").read_text()
LAST_STAGE = DOCKERFILE.rpartition("\nFROM ")[2].replace("\\\n", "")
ENVIRONMENT = dict(
    word.split("=", 1)
    for line in re.findall(r"^ENV (.*)", LAST_STAGE, re.MULTILINE)
    for word in shlex.split(line)
)
GKE_DRIVER = "/usr/local/nvidia"
LEAST_DRIVER = {"12": 525, "13": 580}  # By CUDA's major version, from NVIDIA's guide to compatibility.


def test_triton_and_runtimes_find_a_driver_where_gke_mounts_it(tmp_path, monkeypatch):
    require_triton()
    assert ENVIRONMENT["PATH"].split(":") == ["${PATH}", f"{GKE_DRIVER}/bin"]
    (tmp_path / "lib64").mkdir()
    (tmp_path / "lib64/libcuda.so.1").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", ENVIRONMENT["LD_LIBRARY_PATH"].replace(GKE_DRIVER, str(tmp_path)))
    code = (
        "import subprocess; from triton.backends.nvidia.driver import libcuda_dirs\n"
        "subprocess.check_output = lambda _: b''\n"  # GKE leaves ldconfig's cache without it.
        "print(*libcuda_dirs())"
    )
    found = subprocess.check_output([sys.executable, "-c", code], env=child_environment(), text=True)
    assert found.strip() == str(tmp_path / "lib64")


def test_the_stated_driver_suits_the_cuda_that_vllm_is_built_for():
    folders = [str(path) for path in CHECKOUT.glob(".vllm/lib/*/site-packages")]
    if not (vllm := next(iter(distributions(name="vllm", path=folders)), None)):
        pytest.skip("bin/setup-vllm has not been run")
    (cuda,) = set(re.findall(r"\bcu(\d\d)\b", " ".join(vllm.requires)))
    for text in (DOCKERFILE, (CHECKOUT / "docs/deploying.md").read_text()):
        assert re.search(rf"CUDA {cuda}\b.* driver {LEAST_DRIVER[cuda]} or newer", text)


def test_llama_cpp_is_the_tested_release_built_for_every_cpu_and_where_jobs_look():
    (tested,) = re.findall(r"llama\.cpp=(\d+)", (CHECKOUT / "bin/setup-tools").read_text())
    assert f"ARG LLAMA_CPP={tested}\n" in DOCKERFILE
    options = dict(re.findall(r"-DGGML_(\w+)=(\w+)", DOCKERFILE))
    assert options == {"NATIVE": "OFF", "BACKEND_DL": "ON", "CPU_ALL_VARIANTS": "ON"}
    (copied,) = re.findall(r"^COPY --from=llama-cpp \S+ (\S+)", LAST_STAGE, re.MULTILINE)
    assert ENVIRONMENT["QUANTFLEET_LLAMA_CPP"] == copied


def test_the_last_stage_keeps_its_compilers():
    (packages,) = re.findall(r"apt-get install ([^&]*)", LAST_STAGE)
    assert {"gcc", "g++", "libc6-dev", "libgomp1"} <= set(packages.split())


def test_its_nodes_keep_idle_workers_as_embedded_ray_does():
    assert NODE_ENVIRONMENT.items() <= ENVIRONMENT.items()
