import pytest

from tests.cluster.network import own_network


@pytest.fixture(scope="module", autouse=True)
def is_isolated():
    with own_network() as is_allowed:
        yield is_allowed
