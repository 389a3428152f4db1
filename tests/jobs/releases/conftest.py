import pytest

from cluster.store.marker import connect_store
from tests.support.runs import cli_json


@pytest.fixture
def store(tmp_path):
    return connect_store(str(tmp_path / "store"), create=True)


@pytest.fixture
def releases(store):
    """Runs a `releases` command on the test's store."""
    return lambda *arguments, **options: cli_json("releases", *arguments, "--store", store.uri, **options)
