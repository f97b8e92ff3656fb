import gc
import os

# Idle OpenMP threads would spin on the cores that the other test worker needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Inductor would compile a trial program for each instruction set that the processor reports.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")

# The frameworks hold millions of objects, which every full collection visits.
gc.set_threshold(50_000)


def pytest_collection_modifyitems(items):
    """The files that compile most go first, so that no worker is left alone with one at the end."""
    slow = ("tests/test_properties.py", "tests/kernels/", "tests/backends/", "tests/hf/")
    items.sort(key=lambda item: not item.nodeid.startswith(slow))
