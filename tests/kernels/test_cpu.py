"""What is particular to the CPU kernel: threads, forks, raw memory, the disk cache and the generated code."""

import ctypes
import mmap
import re
import shutil
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from llvmlite import binding

from ropekit import Rope, rotate
from ropekit.kernels.cpu import launch, llvm, loop, threads, tile
from ropekit.kernels.cpu.head import Head, Norm
from tests import oracle
from tests.cache_cases import CACHE_CASES
from tests.cases import CASES, DTYPES
from tests.processes import ROOT, script
from tests.runners import assert_near, run_torch

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
LARGE_CALL = """
    import numpy as np, ropekit
    def large(dtype="float32", pairing="half"):
        out = ropekit.Rope(2, pairing=pairing)(np.ones((4, 2**16, 2), dtype), layout="shd")
        assert np.allclose(out[3, -1], [np.cos(3) - np.sin(3), np.cos(3) + np.sin(3)], atol=1e-3)
"""


def test_any_split_of_the_tokens_among_threads_keeps_the_promise():
    """In a process of its own, because Numba fixes its pool's size when it starts."""
    code = """
    import torch
    from ropekit.kernels.cpu import threads
    from tests.cases import CASES
    from tests.runners import run_numpy
    from tests.test_norm import weight_gradient
    threads.BYTES_PER_THREAD, parallel, counts, gradients = 1, threads._parallel(), set(), set()
    threads._parallel = lambda: lambda job, count: counts.add(count) or parallel(job, count)
    for count in (2, 3, 5, 7):
        torch.set_num_threads(count)
        for case in CASES:
            run_numpy(case)
        gradients.add(tuple(weight_gradient().tolist()))
    print(sorted(counts), len(gradients))
    """
    assert script(code, NUMBA_NUM_THREADS=7, OMP_WAIT_POLICY="passive") == "[2, 3, 5, 7] 1"


@pytest.fixture
def streaming(monkeypatch):
    """Makes every call a large one. Returns the heads that have been asked for since."""
    monkeypatch.setattr(launch, "_STREAM_BYTES", 0)
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 1)
    heads, compiled = [], launch._tile
    monkeypatch.setattr(launch, "_tile", lambda head: heads.append(head) or compiled(head))
    return heads


@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize(("dtype", "pairs"), [("float32", 32), ("float32", 20), ("float16", 24), ("float64", 7)])
def test_writes_past_the_caches_are_right_at_any_alignment(pairing, dtype, pairs, streaming):
    x = np.random.default_rng(0).uniform(-1, 1, (3, 5, 2 * pairs)).astype(dtype)
    for skip in range(0, 64, 8):
        memory = np.zeros(x.nbytes + 128, np.uint8)
        y = np.ndarray(x.shape, dtype, memory, -memory.ctypes.data % 64 + skip)
        assert Rope(2 * pairs, pairing=pairing)(x, layout="hsd", out=y) is y
        assert_near(y, oracle.rotated(x, range(5), pairing=pairing), 2**-11 + 2e-6 if dtype == "float16" else 2e-6)
        y[...] = 0
        assert not memory.any()
    assert any(head.streams for head in streaming) == (pairs != 7 or pairing == "adjacent")


def test_norms_slices_and_caches_are_right_when_written_past_the_caches(streaming):
    for case in CASES:
        if case.name in ("norm bfloat16 half", "last features", "halves per axis bfloat16"):
            run_torch(case)
    for case in CACHE_CASES:
        if case.name.startswith("wide"):
            case.run_torch(aligned=True)
    kinds = {(head.norm is not None, head.out_dtype) for head in streaming if head.streams}
    assert kinds >= {(True, "bfloat16"), (False, "float32"), (True, "float8_e4m3fn"), (False, "bfloat16")}


def test_calls_from_several_threads_are_right():
    x = torch.ones(64, 64, 64)
    with ThreadPoolExecutor(4) as pool:
        outs = pool.map(lambda n: Rope(64)(x[: 1 + n % 2 * 63], layout="shd", offset=n)[0, -1], range(200))
        assert_near(torch.stack(list(outs)), oracle.rotated(np.ones((200, 64)), range(200)))


def test_thread_counts_are_honoured_and_left_as_they_were():
    out = script(
        LARGE_CALL
        + """
    import numba, torch
    from ropekit.kernels.cpu import threads
    for wanted in (3, 1, 9):
        torch.set_num_threads(wanted)
        large()
        print(threads.available(), torch.get_num_threads(), numba.get_num_threads())
    """,
        NUMBA_NUM_THREADS=4,
    )
    assert out.splitlines() == ["3 3 4", "1 1 4", "4 9 4"]


def test_a_threaded_call_leaves_the_start_method_of_multiprocessing_open():
    code = """
    import multiprocessing
    large()
    multiprocessing.set_start_method("spawn")
    print(multiprocessing.get_start_method())
    """
    assert script(LARGE_CALL + code, NUMBA_NUM_THREADS=2) == "spawn"


def test_with_numba_switched_off_the_formula_serves():
    code = """
    from tests.cache_cases import CACHE_CASES
    from tests.cases import CASES
    from tests.runners import run_numpy, run_torch
    for case in CASES:
        run_numpy(case)
    for case in CACHE_CASES:
        case.run_numpy()
    run_torch(CASES[0])
    print("right")
    """
    assert script(code, NUMBA_DISABLE_JIT=1) == "right"


def test_the_workqueue_layer_which_aborts_on_concurrent_calls_is_not_used():
    code = """
    from concurrent.futures import ThreadPoolExecutor
    print(len(list(ThreadPoolExecutor(4).map(lambda _: large(), range(40)))))
    """
    assert script(LARGE_CALL + code, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS=2) == "40"


@linux
@pytest.mark.parametrize("before", ["large()", "pass"], ids=["after a call", "after PyTorch alone"])
def test_forked_workers_are_right(before):
    code = f"""
    import os, signal, torch
    torch.set_num_threads(2)
    torch.ones(10**6).sin()
    {before}
    def work(batch):
        torch.set_num_threads(2)
        large()
        return batch[0]
    options = dict(num_workers=2, collate_fn=work, multiprocessing_context="fork", timeout=120)
    loader = torch.utils.data.DataLoader(range(4), **options)
    if not os.fork():
        signal.alarm(120)
        large()
        os._exit(0)
    print(os.wait()[1], list(loader))
    """
    assert script(LARGE_CALL + code, NUMBA_NUM_THREADS=2) == "0 [0, 1, 2, 3]"


@pytest.mark.parametrize("inplace", [False, True])
def test_a_strided_call_allocates_its_output_and_nothing_more(inplace):
    qkv = np.ones((512, 12, 128), np.float32)
    q, k = qkv[:, :8].swapaxes(0, 1), qkv[:, 8:10].swapaxes(0, 1)
    Rope(128)(q, k, layout="hsd", inplace=inplace)
    tracemalloc.start()
    Rope(128)(q, k, layout="hsd", inplace=inplace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - (0 if inplace else q.nbytes + k.nbytes) < 100_000


@linux
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pairing", ["half", "adjacent"])
@pytest.mark.parametrize("at_end", [False, True])
def test_arrays_that_touch_forbidden_pages_are_not_overrun(dtype, pairing, at_end):
    def fenced(values):
        pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8)
        for page in (0, 2):
            assert (
                ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
                == 0
            )
        array = np.ndarray(values.shape, values.dtype, pages, mmap.PAGESIZE + at_end * (mmap.PAGESIZE - values.nbytes))
        array[...] = values
        return array

    for pairs in (1, 7, 16, 19, 36):
        x, table = np.ones((3, 2 * pairs), dtype), np.ones((3, pairs), "f8" if dtype == "float64" else "f4")
        outs = [
            Rope(2 * pairs, pairing=pairing)(fenced(x), layout="sd", positions=fenced(np.zeros(3, "i4")), inplace=True),
            Rope(2 * pairs, pairing=pairing)(
                fenced(x), layout="sd", cu_seqlens=fenced(np.arange(3)), offset=fenced(np.zeros(2, "i4"))
            ),
            rotate(fenced(x), cos=fenced(table), sin=fenced(0 * table), layout="sd", pairing=pairing),
        ]
        assert all((out == x).all() for out in outs)


@pytest.mark.sweep
def test_processes_that_fill_the_disk_cache_at_once_leave_kernels_that_a_later_one_loads(tmp_path):
    calls = ['large("float32")', 'large("float32")', 'large("float16", "adjacent")']
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: script(f"{LARGE_CALL}\n    {call}", NUMBA_CACHE_DIR=tmp_path), calls))
    log = script(f"{LARGE_CALL}\n    {'; '.join(calls)}", NUMBA_CACHE_DIR=tmp_path, NUMBA_DEBUG_CACHE=1)
    assert log.count("data loaded") >= 2
    assert "data saved" not in log

    # Damaged files, as a full disk or a crash leaves them, are compiled and saved again.
    for i, path in enumerate(sorted([*tmp_path.rglob("tile*.nbi"), *tmp_path.rglob("parallel*.nbc")])):
        path.write_bytes(path.read_bytes()[: i * 150])
    log = script(f"{LARGE_CALL}\n    {'; '.join(calls)}", NUMBA_CACHE_DIR=tmp_path, NUMBA_DEBUG_CACHE=1)
    assert log.count("data saved") >= 2


def test_the_kernel_runs_where_no_folder_can_be_written(tmp_path):
    # Files in the place of the folders, since permissions do not stop root.
    package = shutil.copytree(ROOT / "src/ropekit", tmp_path / "ropekit", ignore=shutil.ignore_patterns("__pycache__"))
    home = package / "kernels/cpu/__pycache__"
    home.touch()
    (package / "kernels/__pycache__").touch()
    out = script(
        f"{LARGE_CALL}\n    large(); print(ropekit.__file__)",
        PYTHONPATH=tmp_path,
        HOME=home,
        XDG_CACHE_HOME=None,
        NUMBA_CACHE_DIR=None,
    )
    assert out.startswith(str(package))
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_processor_without_float16_instructions_rounds_every_value_as_numpy_does():
    code = """
    import numpy as np, ropekit
    x = np.arange(2**16).astype("u2").view("f2").reshape(1, -1, 1) * np.float16([1, 0])
    for factor in np.float32([1, 1.5, 0.3, 2**-9, 3]):
        out = ropekit.rotate(x, cos=[[factor]], sin=[[0.0]], layout="shd")
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(out[..., 0], (x[..., 0] * np.float32([factor]) - 0 * x[..., 1]).astype("f2"))
    print("right")
    """
    assert script(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="", NUMBA_NUM_THREADS=1) == "right"


def halves(dtype, pairs, **options):
    return Head(dtype, dtype, 2 * pairs, 0, (pairs,), **options)


@pytest.mark.parametrize(
    ("part", "argument", "on_avx2"),  # one for each 8 pairs; a second is a multiply-subtract
    [(loop, 4, 16)]
    + [(tile, halves(dtype, 64, streams=True), 8) for dtype in ("float32", "float16", "bfloat16")]
    + [(tile, halves(dtype, 36), 4) for dtype in ("float32", "float16", "bfloat16")]
    + [(tile, halves("bfloat16", pairs, adjacent=True), pairs // 8) for pairs in (40, 48, 96)]
    + [
        (tile, halves("bfloat16", 64, norm=Norm("float32", False, True, False, True)), 64),
        (tile, halves("bfloat16", 64, paged=True)._replace(out_dtype="float8_e4m3fn"), 8),
    ],
)
def test_the_code_for_avx2_and_aarch64_is_vectorised_and_calls_no_helper(part, argument, on_avx2, monkeypatch):
    monkeypatch.setattr(llvm.Emitter, "features", lambda self: "+avx2,+f16c")
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    source = numba.cfunc(part.SIGNATURE, error_model="numpy")(part.specialise(argument)).inspect_llvm()
    source = re.sub(r'"target-(cpu|features)"="[^"]*"|target (triple|datalayout) = .*', "", source)
    for triple, name, multiply_add, least, call in (
        ("x86_64-unknown-linux-gnu", "haswell", r"vfmadd\w+ps.*%ymm", on_avx2, r"call\w*\s+\*?([A-Za-z_]\w*)"),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", r"fmla\s+v\d+\.4s", 16, r"\bbl\s+(\w+)"),
    ):
        machine = binding.Target.from_triple(triple).create_target_machine(cpu=name, opt=3, codemodel="small")
        assembly = machine.emit_assembly(binding.parse_assembly(source))
        assert len(re.findall(multiply_add, assembly)) >= least
        called = {
            name for name in re.findall(call, assembly) if not re.search("numba|^NRT_Free$|Py|ropekit|native", name)
        }
        assert called <= {"malloc", "free", "memcpy"}
