import gc

import pytest
import torch


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """These models are too small to gain from threads, which spin on the cores that other test workers need."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", autouse=True)
def frozen_imports():
    """`set_scaling` looks through every live object for caches, and the imports have made a million of them."""
    gc.freeze()
    yield
    gc.unfreeze()
