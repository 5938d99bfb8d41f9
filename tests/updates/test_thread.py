import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_grpc.updates.thread import WeightsThread


@pytest.mark.skipif(sys.platform != "linux", reason="needs OpenMP's symbols")
def test_the_weights_thread_starts_no_team_and_changes_no_other_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert asyncio.run(WeightsThread().run(torch.get_num_threads)) == 1
        with ThreadPoolExecutor(1) as later:
            assert (torch.get_num_threads(), later.submit(torch.get_num_threads).result()) == (2, 2)
    finally:
        torch.set_num_threads(before)
