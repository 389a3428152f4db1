import os

import pytest

from benchmarks.tools import find_tool

# Before anything imports boto3: without these it asks cloud metadata for credentials.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="quantfleet-test",
    AWS_SECRET_ACCESS_KEY="quantfleet-test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
)
for name in ("QUANTFLEET_STORE", "QUANTFLEET_ADDRESS", "RAY_ADDRESS", "AWS_PROFILE", "AWS_ENDPOINT_URL_S3"):
    os.environ.pop(name, None)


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
