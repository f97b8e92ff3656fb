"""What NumPy and eager PyTorch share on the way to a kernel.

Most calls are quick: the back end finds the kernel for the call's form and runs it, and the kernel's gate checks the
sizes. A call of a new form, or one that the gate refuses, comes to `run_with_checks`.
"""

from collections.abc import Hashable
from functools import cache, lru_cache, partial

from ..core.call import Call, changed, converted, results_of, written
from ..core.checks import Region, check_call, check_overlap, check_position, check_values
from ..core.layout import INTEGERS, Array, compute_dtype, dtype_name
from ..kernels import READABLE, Kernel
from . import formula


@lru_cache(maxsize=1024)
def kernel_slot(*key: Hashable) -> list[Kernel]:
    """Empty until a call with this key has passed its checks. It then holds that call's kernel."""
    return []


def cpu_kernel() -> type[Kernel] | None:
    from ..kernels.cpu.launch import Kernel  # imports Numba

    return Kernel if can_compile() else None


@cache
def can_compile() -> bool:
    import numba

    return not numba.config.DISABLE_JIT


class Memory(formula.Arrays):
    """What `run_with_checks` needs of a framework, beyond the formula's needs."""

    def kernel_class(self, call: Call) -> type[Kernel] | None:
        """None where the formula must serve."""
        raise NotImplementedError

    def run(self, call: Call) -> tuple[Array, ...]:
        """The quick way if the call allows it, and otherwise `run_with_checks`."""
        raise NotImplementedError

    def prepare(self, call: Call, kernel_class: type[Kernel]) -> None:
        """Puts a kernel in the slot for the form of a call that has passed every check."""
        raise NotImplementedError

    def launch_checked(self, call: Call) -> tuple[Array, ...] | None:
        """Runs that kernel, and returns the outputs that it allocated."""
        raise NotImplementedError

    def region(self, array: Array) -> Region:
        raise NotImplementedError

    def is_on_host(self, array: Array) -> bool:
        raise NotImplementedError

    def assert_values(self, call: Call) -> None:
        """Has the device check the values that `check_values` cannot read."""

    def is_plain(self, array: Array) -> bool:
        """Whether its memory is on the call's device and holds its values in the usual way."""
        raise NotImplementedError

    def plain_copy(self, array: Array, dtype: str) -> Array:
        """Plain and contiguous."""
        raise NotImplementedError

    def empty_like(self, x: Array) -> Array:
        raise NotImplementedError


def run_with_checks(memory: Memory, call: Call) -> tuple[Array, ...]:
    """Raises for a wrong call. Runs a right one, through copies or the formula where no kernel can take it as it is."""
    call = changed(call, inplace=bool(call.inplace))
    check_position("offset", call.offset)
    check_call(call)
    check_overlap(call, memory.region)
    check_values(call, memory.is_on_host)
    kernel_class = memory.kernel_class(call)
    if not kernel_class or has_norm_and_tables_by_head(call) or not all(_is_packed(memory, a) for a in written(call)):
        memory.assert_values(call)
        results = formula.run(memory, call, memory.run if kernel_class else None)
    else:
        readable = converted(call, partial(_readable, memory))
        memory.prepare(readable, kernel_class)
        new = memory.launch_checked(readable)
        assert new is not None, "the gate refused a call that passed its checks"
        results = new or call.outs or results_of(call)
    if call.inplace or call.outs is not None:
        return results
    return tuple([_in_order_of(memory, x, y) for x, y in zip(call.xs, results, strict=False)])


def has_norm_and_tables_by_head(call: Call) -> bool:
    """The kernels do not fuse these two."""
    return call.norms is not None and call.sources.cos is not None and call.sources.cos.ndim == 4


def _is_packed(memory: Memory, array: Array) -> bool:
    """Whether it is plain, and its features lie side by side."""
    _, shape, strides, itemsize = memory.region(array)
    return memory.is_plain(array) and (0 in shape or shape[-1] == 1 or strides[-1] == itemsize)


def _readable(memory: Memory, name: str, array: Array) -> Array:
    """The array, or a copy that a kernel can read."""
    dtype = dtype_name(array)
    if name in ("x", "input", "weight"):
        fits = _is_packed(memory, array) and (name != "x" or _is_packed(memory, memory.empty_like(array)))
    elif name in ("key_scale", "value_scale") and dtype != compute_dtype(array):
        fits, dtype = False, "float32"
    elif dtype in INTEGERS and dtype not in READABLE:
        fits, dtype = False, "int64"
    else:
        fits = memory.is_plain(array)
    return array if fits else memory.plain_copy(array, dtype)


def _in_order_of(memory: Memory, x: Array, result: Array) -> Array:
    """`result`, in the memory order and byte order of `x`."""
    out = memory.empty_like(x)
    same = memory.region(out).strides == memory.region(result).strides and out.dtype == result.dtype
    return result if same else memory.assign(out, result)
