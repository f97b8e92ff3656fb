import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def quick_small_models():
    """These tests build thousands of small modules. Threads and frequent garbage collection only slow that down."""
    threads, thresholds = torch.get_num_threads(), gc.get_threshold()
    torch.set_num_threads(1)
    gc.set_threshold(50_000, *thresholds[1:])
    yield
    torch.set_num_threads(threads)
    gc.set_threshold(*thresholds)
