from tests.trl.conftest import address, forked_workers, own_servers, pytest_collection_finish

__all__ = ["address", "forked_workers", "own_servers", "pytest_collection_finish"]
