"""The Triton kernel, compiled ahead of time."""

import json
import re

import pytest

from tests.processes import python

pytest.importorskip("triton", reason="needs Triton, which has wheels for Linux only")


@pytest.fixture(scope="module")
def assembly(tmp_path_factory):
    out = tmp_path_factory.mktemp("assembly") / "out.json"
    python("-m", "tests.kernels.assemble", out, TRITON_INTERPRET=None, TRITON_CACHE_DIR=out.parent)
    return json.loads(out.read_text())


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_features_move_128_bits_at_a_time_and_only_float64_input_uses_float64(assembly, target):
    variants = {name: found for name, found in assembly.items() if name.startswith(target)}
    assert len(variants) == 12
    for name, (text, _, _) in variants.items():
        stores = re.findall(r"st\.global\S*|global_store\w+", text)
        wide = r"\.global\.(?:v4\.b32|v2\.b64)|dwordx4"
        narrow = [store for store in stores if not re.search(wide, store)]
        assert len(narrow) < len(stores)
        if "float8" in name:  # eight features are 64 bits
            assert all(re.search(r"v2\.b32|\.b64|dwordx2", store) for store in narrow), name
        elif "backward" in name:  # the weights' gradients, whose sums leave each thread one or two values
            assert len(narrow) <= 6, name
        else:
            assert not narrow, name
        loads = re.findall(r"ld\.global\S*|global_load\w+", text)
        assert sum(bool(re.search(wide, load)) for load in loads) >= len(stores) - len(narrow), name
        assert bool(re.search(r"[._]f64", text)) == ("float64" in name), name


def test_no_kernel_spills_registers(assembly):
    assert {name: spilled for name, (_, _, spilled) in assembly.items() if spilled} == {}
