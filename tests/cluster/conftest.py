import pytest

from tests.support.models import save_checkpoint, tiny_model


@pytest.fixture(scope="module")
def models():
    """By the version that the tests push them as. The first is the checkpoint."""
    return [tiny_model(seed=seed) for seed in range(4)]


@pytest.fixture(scope="module")
def folder(models, tmp_path_factory):
    return save_checkpoint(models[0], tmp_path_factory.mktemp("model"))
