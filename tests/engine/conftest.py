import pytest

from tests.support.engines import SteppedEngine
from tests.support.models import save_checkpoint, tiny_model


@pytest.fixture(scope="module")
def old():
    return tiny_model(seed=0)


@pytest.fixture(scope="module")
def new():
    return tiny_model(seed=1)


@pytest.fixture(scope="module")
def folder(old, tmp_path_factory):
    return save_checkpoint(old, tmp_path_factory.mktemp("old"))


@pytest.fixture
def engine(folder):
    return SteppedEngine(folder)
