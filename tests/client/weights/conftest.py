import pytest

from tests.support.models import tiny_model
from tests.support.weights import weights_server


@pytest.fixture
def served():
    with weights_server(tiny_model()) as served:
        yield served
