import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.runs import imported_by, process, release_digests

CHECKOUT = Path(__file__).parents[2]


def test_the_wheel_holds_every_module_and_no_package_called_kernels(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=CHECKOUT, check=True
    )
    names = {
        name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if "dist-info" not in name
    }
    folders = [CHECKOUT / name for name in ("jobs", "workers", "cluster", "kernels/quantfleet_kernels")]
    files = [
        (path, folder) for folder in folders for kind in ("*.py", "*.yaml") for path in folder.rglob(kind)
    ]
    assert names == {str(path.relative_to(folder.parent)) for path, folder in files}


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["status", "none"]])
def test_light_commands_import_neither_torch_nor_ray(arguments, tmp_path):
    result = process(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
    imported = imported_by(result)
    assert "typer" in imported
    assert not imported & {"ray", "torch", "numba", "transformers"}


def test_an_inline_job_imports_no_ray(tiny_llama, tmp_path):
    job = ["submit", "quantize", "--model", tiny_llama, "--variant", "BF16", "--eval-tokens", 0]
    result = process(*job, "--address", "inline", env={"PYTHONPROFILEIMPORTTIME": "1"}, cwd=tmp_path)
    assert result.returncode == 0
    assert "ray" not in imported_by(result)


def test_a_job_on_embedded_ray_and_s3_and_again_without_ray(unknown_gguf, s3_uri, tmp_path, monkeypatch):
    monkeypatch.delenv("QUANTFLEET_ADDRESS")
    command = ["submit", "quantize", "--model", unknown_gguf, "--variant", "Q4_K_M", "--method", "rtn"]
    command += ["--eval-tokens", 0, "--store", s3_uri, "--json"]
    first = process(*command, cwd=tmp_path)
    assert first.returncode == 0, first.stderr
    release = json.loads(first.stdout)["release"]
    assert len(release_digests(release)) == 1

    second = process(*command, cwd=tmp_path, env={"PYTHONPROFILEIMPORTTIME": "1"})
    result = json.loads(second.stdout)
    assert (result["tasks"]["ran"], result["release"], result["changed"]) == (0, release, False)
    imported = imported_by(second)
    assert "boto3" in imported
    assert not imported & {"ray", "numba", "torch"}
