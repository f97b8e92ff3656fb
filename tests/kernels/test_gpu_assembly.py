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
    variants = {name: text for name, text in assembly.items() if name.startswith(target)}
    assert len(variants) == 6
    for name, text in variants.items():
        stores = re.findall(r"st\.global\S*|global_store\w+", text)
        wide = r"\.global\.(?:v4\.b32|v2\.b64)|dwordx4"
        assert stores
        assert all(re.search(wide, store) for store in stores), name
        loads = re.findall(r"ld\.global\S*|global_load\w+", text)
        assert sum(bool(re.search(wide, load)) for load in loads) >= len(stores), name
        assert bool(re.search(r"[._]f64", text)) == ("float64" in name), name
