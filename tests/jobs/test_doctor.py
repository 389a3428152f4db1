"""`doctor --gpu` and its benchmark. Triton's interpreter runs the kernels, and GPU tasks use the CPU."""

import numpy as np
import pytest
import torch

from benchmarks import gpu as benchmark
from jobs.maintenance.gpus import node
from jobs.maintenance.gpus.report import ClusterReport, JobFigures, NodeReport
from quantfleet_kernels.formats import FORMATS
from quantfleet_kernels.scalar import ScalarCodec
from tests.kernels.cuda.backends import triton_process
from tests.kernels.cuda.doctored import check_kernels
from tests.support.runs import cli, cli_json
from workers import kernel_check


@pytest.fixture(scope="module")
def interpreter():
    with triton_process(TRITON_INTERPRET="1") as call:
        yield call


@pytest.fixture(scope="module")
def sound_kernels(interpreter):
    return interpreter(check_kernels, ["Q4_0", "NVFP4"])


@pytest.fixture(scope="module")
def tiny_job():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTFLEET_TEST_GPUS_ON_CPU", "1")
        patch.setattr("cluster.pool.machine_gpus", lambda: [24 * 10**9])
        return node.compare_jobs()


@pytest.fixture
def with_figures(monkeypatch, tiny_job):
    """Has the doctor and the benchmark find a GPU, and on it the figures that were measured above."""

    def find(kernels):
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Interpreter")
        monkeypatch.setattr(node, "compare_jobs", lambda *_: tiny_job)
        for module in (node, benchmark):
            monkeypatch.setattr(module, "why_no_gpu", lambda: None)
            monkeypatch.setattr(module, "synthetic", lambda *_: None)
            monkeypatch.setattr(module, "compare_kernels", lambda *_: kernels)

    return find


@pytest.mark.parametrize("address", ["", "inline", " Inline"])
def test_without_a_gpu_only_the_gpu_check_fails(address, tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTFLEET_ADDRESS", address)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    plain = cli_json("doctor", "--store", tmp_path)
    assert ("without Ray" if address else "embedded Ray") in plain["checks"][2]["detail"]
    *others, kernels, job = cli_json("doctor", "--gpu", "--store", tmp_path, exit_code=1)["checks"]
    assert (others, kernels["status"], job["status"]) == (plain["checks"], "failed", "not run")
    assert kernels["detail"].startswith("No GPU can be used")
    with pytest.raises(SystemExit, match="No GPU can be used"):
        benchmark.main([])


def test_sound_kernels_and_the_tiny_job_pass_with_their_rates(with_figures, sound_kernels, tmp_path, capsys):
    with_figures(sound_kernels)
    found = cli_json("doctor", "--gpu", "--store", tmp_path)
    assert [check["status"] for check in found["checks"][-2:]] == ["passed", "passed"]
    (report,) = ClusterReport(nodes=found["gpu_nodes"]).nodes
    assert [(each.type, each.kernel) for each in report.kernels] == [
        (name, kernel) for name in ("Q4_0", "NVFP4") for kernel in ("search", "gptq", "decode")
    ]
    assert all(each.gpu_weights_per_second and each.cpu_weights_per_second for each in report.kernels)
    assert report.job.gpu.gpu_tasks > report.job.cpu.gpu_tasks == 0
    assert list(report.job.gpu.kl_mean) == ["Q4_K_M", "W4A16"]
    assert "NVFP4  gptq" in cli("doctor", "--gpu", "--store", tmp_path).stdout
    benchmark.main([])
    assert {"| NVFP4", "| whole job, seconds", "| KL of W4A16"} <= {
        line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()
    }


@pytest.mark.parametrize(
    ("spoilt", "how", "kernel", "fault"),
    [
        ("nearest", "biased", "search", "times the CPU's"),
        ("sweep", "biased", "gptq", "times the CPU's"),
        ("sweep", "raises", "gptq", "an illegal memory access"),
    ],
)
def test_a_wrong_kernel_fails_the_check(interpreter, with_figures, tmp_path, spoilt, how, kernel, fault):
    with_figures(interpreter(check_kernels, ["Q4_0"], spoilt, how))
    check = cli_json("doctor", "--gpu", "--store", tmp_path, exit_code=1)["checks"][-2]
    assert check["detail"].startswith(f"1 of 3 fail on Interpreter. First is the {kernel} of Q4_0.")
    assert fault in check["detail"]
    with pytest.raises(SystemExit, match=f"Q4_0 {kernel}"):
        benchmark.main(["--no-job"])


def test_a_wrong_decoder_is_a_fault(monkeypatch):
    sound = ScalarCodec.decode_tensor
    monkeypatch.setattr(ScalarCodec, "decode_tensor", lambda *arguments: sound(*arguments).half().float())
    figures = kernel_check._compare_decoders(kernel_check.synthetic(16, 64, 1), FORMATS["Q8_0"], "cpu", 1)
    assert "weights differ from the CPU's" in figures.fault


@pytest.mark.parametrize(("error", "fault"), [(2.0, "in row 7 is 2 times"), (np.nan, "not finite")])
def test_one_wrong_row_among_thousands_is_a_fault(error, fault):
    errors = np.where(np.arange(4000) == 7, error, 1.0)
    assert fault in kernel_check._fault(errors, np.ones(4000), spread=0.015)


def test_a_job_fails_the_check_if_it_differs_or_fails_or_leaves_the_gpu_idle(tiny_job, monkeypatch):
    worse = tiny_job.gpu.model_copy(update={"kl_mean": {n: 2 * kl for n, kl in tiny_job.gpu.kl_mean.items()}})
    monkeypatch.setattr("cluster.pool.machine_gpus", list)
    faults = {
        "The KL of Q4_K_M is": JobFigures(gpu=worse, cpu=tiny_job.cpu),
        "No task ran on the GPU": JobFigures(gpu=tiny_job.cpu, cpu=tiny_job.cpu),
        "It failed on the GPU. No node can run": node.compare_jobs(),
    }
    for fault, job in faults.items():
        check = NodeReport(node="here", job=job).checks()[1]
        assert check.status == "failed" and check.detail.startswith(fault)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device")
def test_a_real_gpu_passes(tmp_path):
    (report,) = cli_json("doctor", "--gpu", "--store", tmp_path)["gpu_nodes"]
    assert {each["type"] for each in report["kernels"]} == set(kernel_check.QUANTIZED)
