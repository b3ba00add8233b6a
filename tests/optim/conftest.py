import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """All clients then share one stack, and the oracles' tiny operations do not wait for a second core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
