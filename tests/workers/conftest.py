import pytest


@pytest.fixture(autouse=True)
def never_plot(no_plot):
    """No test here looks at it."""
