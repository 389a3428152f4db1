import gc
import os
import shutil
import tempfile
import uuid
from pathlib import Path

import pytest

from benchmarks.tools import find_tool
from tests.support.servers import BUCKET, free_ports, seaweedfs

# Chosen now, because Ray's workers take their environment from when Ray starts.
S3_PORT = free_ports(1)[0]
SCRATCH = Path(tempfile.mkdtemp(prefix="qf-test-"))

gc.set_threshold(50_000)  # By default, Python searches all of torch and transformers for garbage very often.

# Before anything imports boto3: without these it asks cloud metadata for credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="quantfleet-test",
    AWS_SECRET_ACCESS_KEY="quantfleet-test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}",
    QUANTFLEET_CACHE=str(SCRATCH / "cache"),
    QUANTFLEET_DEVICE="cpu",
    QUANTFLEET_ADDRESS="inline",  # Tests of Ray itself say so.
    # Tests share the cores, so torch's and llama.cpp's idle threads must sleep and not spin.
    OMP_WAIT_POLICY="passive",
    # Jobs start a runtime only in the tests that ask for one.
    QUANTFLEET_LLAMA_CPP="none",
    QUANTFLEET_VLLM="",
    QUANTFLEET_CONVERT_HF_TO_GGUF="none",
    # Workers unpickle the outputs that tests define.
    PYTHONPATH=str(Path(__file__).parent.parent),
)
for name in ("QUANTFLEET_STORE", "RAY_ADDRESS", "AWS_PROFILE", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)
os.environ.pop("QUANTFLEET_WEBHOOK", None)  # A test's nightly must not post to a real one.


def pytest_collection_modifyitems(items):
    """The longest files go first, so that two processes finish together."""
    items.sort(
        key=lambda item: (
            item.path.name not in ("test_on_a_cluster.py", "test_real_model.py", "test_in_vllm.py")
        )
    )


def pytest_unconfigure():
    shutil.rmtree(SCRATCH, ignore_errors=True)


def required_tool(name):
    path = find_tool(name)
    if path is None:
        reason = f"{name} is not installed; bin/test installs it where micromamba, mamba or conda is on PATH"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return path


@pytest.fixture(scope="session")
def llama_cpp():
    """The folder of llama.cpp's programs."""
    return required_tool("llama-quantize").parent


@pytest.fixture
def with_llama_cpp(llama_cpp, monkeypatch):
    """Jobs find llama.cpp, and so run its gates."""
    monkeypatch.setenv("QUANTFLEET_LLAMA_CPP", str(llama_cpp))


@pytest.fixture(scope="session")
def s3_client():
    (SCRATCH / "s3").mkdir()
    with seaweedfs(required_tool("weed"), SCRATCH / "s3", S3_PORT) as client:
        yield client


@pytest.fixture
def s3_uri(s3_client):
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    from tests.support.vocabularies import CALIBRATION_TEXT, EVALUATION_TEXT

    folder = tmp_path_factory.mktemp("texts")
    (folder / "calibration.txt").write_text(CALIBRATION_TEXT)
    (folder / "evaluation.txt").write_text(EVALUATION_TEXT)
    return folder


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """Shared, so not to be changed. `model` is a copy that may be."""
    from tests.support.models import make_model

    return make_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture
def model(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "tiny"))


@pytest.fixture(scope="session")
def unknown_gguf(tmp_path_factory):
    """Of a family that we cannot run, so no process spends time on importing transformers for it."""
    import jobs
    from tests.support.models import make_model

    folder = tmp_path_factory.mktemp("unknown")
    model = make_model(folder / "tiny", vocab_size=6400)  # Large enough to be uploaded in parts, as F32.
    recipe = jobs.load_recipe(model=str(model), variants="F32", eval_tokens=0)
    known = Path(jobs.submit(recipe, store=folder / "store", address="inline").variants[0].files[0])
    (folder / "tiny.gguf").write_bytes(known.read_bytes().replace(b"llama", b"other"))
    return folder / "tiny.gguf"


@pytest.fixture(scope="session")
def small_data(texts):
    """Recipe keys for four shards of calibration and two of evaluation."""
    return {
        "calibration": str(texts / "calibration.txt"),
        "eval_text": str(texts / "evaluation.txt"),
        "calibration_tokens": 512,
        "eval_tokens": 256,
        "window_tokens": 64,
        "shard_windows": 2,
    }


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing it is slow beside a tiny job."""
    monkeypatch.setattr("jobs.releases.cards.quality_plot", lambda manifest: b"plot")


@pytest.fixture
def quantize(no_plot, small_data, tmp_path):
    """Runs a job on small data, in this test's own store."""
    import jobs

    def run(model, *variants, store=tmp_path / "store", kind="quantize", gguf=None, **keys):
        recipe = jobs.load_recipe(model=str(model), variants=list(variants) or None, **small_data | keys)
        return jobs.submit(recipe, store=store, kind=kind, gguf=gguf)

    return run
