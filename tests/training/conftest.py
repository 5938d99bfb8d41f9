from tests.support.trainers import address, own_servers  # noqa: F401
