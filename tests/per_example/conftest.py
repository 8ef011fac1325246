import pytest

from tests.per_example.reference import forced


@pytest.fixture
def factored():
    """Every weight that has factors keeps them, however small it is."""
    with forced("factored"):
        yield


@pytest.fixture(params=["factored", "dense"])
def form(request):
    """Each form that a weight with factors can take, in turn."""
    with forced(request.param):
        yield request.param
