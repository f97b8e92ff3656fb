"""The cases of `rotate_and_cache` that every kernel runs, and their check against the oracle and PyTorch's casts."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from ropekit import KVCache, RMSNorm, Rope
from ropekit.axes import Sections
from tests import oracle
from tests.cases import Case, weight
from tests.runners import arguments, as_tensors, numpy, tensor

POOL_MEMORIES = ("separate", "one row", "padded", "features first")
"""In "one row", each head's key and value are slices of one row, as in latent attention."""
GUARD = 64


@dataclass
class CacheCase:
    name: str
    case: Case
    """For q and k."""
    layout: str = "pshd"
    memory: str = "separate"
    float8: str | None = None
    scales: tuple = (1.0, 1.0)
    value_dim: int | None = None
    slots: np.ndarray | None = None

    def __str__(self):
        return self.name

    def run_numpy(self):
        import ml_dtypes

        def as_array(t):
            name = str(t.dtype).removeprefix("torch.")
            if not hasattr(ml_dtypes, name):
                return t.numpy()
            return t.view({1: torch.uint8, 2: torch.int16}[t.itemsize]).numpy().view(getattr(ml_dtypes, name))

        def call(q, k, v, cache, **options):
            pools = {name: as_array(getattr(cache, name)) for name in ("keys", "values")}
            cache = replace(cache, **pools, key_scale=self.scales[0], value_scale=self.scales[1])
            options |= self.case.call | {"slots": options["slots"].numpy()}
            q_array = as_array(q)
            result = self.case.rope.rotate_and_cache(q_array, as_array(k), as_array(v), cache=cache, **options)
            return q if result is q_array else tensor(result)

        self.run_torch(wrap=lambda _: call)

    def run_torch(self, device="cpu", truncates=False, wrap=lambda fn: fn, aligned=False):
        case, dtype = self.case, getattr(torch, self.case.dtype)
        of_v = replace(case, rope=Rope(self.value_dim or case.rope.head_dim, rotary_dim=0), heads=case.heads[1:])
        (flat, (q, k)), (v_flat, (v,)) = (as_tensors(*c.inputs(), case.dtype, device) for c in (case, of_v))
        slots = self._slots()
        memory, pools = self._pools(slots, v.shape[-1], device, aligned)
        expected_memory, expected_pools = self._pools(slots, v.shape[-1], "cpu", aligned)
        scales = [tensor(s, device) if isinstance(s, np.ndarray) else s for s in self.scales]
        cache = KVCache(*pools, layout=self.layout, key_scale=scales[0], value_scale=scales[1])
        options = arguments(case, lambda array: tensor(array, device))
        options |= {"layout": case.layout, "slots": tensor(slots, device), "inplace": case.inplace}
        result = wrap(case.rope.rotate_and_cache)(q, k, v, cache=cache, **options)

        (buffer, xs), (v_buffer, (v,)) = case.inputs(), of_v.inputs()
        assert (result is q) == case.inplace
        of_q = {name: value[:1] if name == "norm" else value for name, value in case.call.items()}
        replace(case, call=of_q).check(xs[:1], [numpy(result)], truncates)
        truths = [list(case.truths(xs))[1], (case.bshd(v).astype(np.float64), 0, 0)]
        for pool, expected, truth, scale in zip(pools, expected_pools, truths, self.scales, strict=True):
            pool, expected = self._by_slot(pool.cpu()), self._by_slot(expected)
            for token, slot in np.ndenumerate(slots.reshape(truth[0].shape[:2])):
                if 0 <= slot < pool.shape[0] * pool.shape[1]:
                    place = divmod(int(slot), pool.shape[1])
                    self._check_row(
                        pool[place], *(np.broadcast_to(a, truth[0].shape)[token] for a in truth), scale, truncates
                    )
                    expected[place] = pool[place]
        if case.inplace:
            xs[0][...] = numpy(result)
        assert numpy(flat).tobytes() == buffer.tobytes()
        assert numpy(v_flat).tobytes() == v_buffer.tobytes()
        assert torch.equal(memory.cpu(), expected_memory), "a byte outside the slots has changed"
        assert result.dtype == dtype

    def _check_row(self, row, truth, lengths, positions, scale, truncates):
        if not self.float8:
            bound = oracle.tolerance(self.case.dtype, truth, lengths, positions, truncates)
            assert (np.abs(row.double().numpy() - truth) <= bound).all(), self.name
            return
        # One rounding: the stored value is PyTorch's cast of some value within float32's error of the truth.
        slack = np.maximum(1e-6, 1e-15 * np.abs(positions)) * lengths + 2e-7 * np.abs(truth)
        largest = torch.finfo(row.dtype).max
        low, high = (
            torch.tensor((truth + sign * slack) / float(scale)).clamp(-largest, largest).float().to(row.dtype).float()
            for sign in (-1, 1)
        )
        assert ((low <= row.float()) & (row.float() <= high)).all(), self.name

    def _slots(self):
        if self.slots is not None:
            return self.slots
        shape = (self.case.batch, self.case.length) if "b" in self.case.layout else (self.case.length,)
        slots = np.random.default_rng(0).permutation(math.prod(shape) + 4)[: math.prod(shape)].reshape(shape)
        return np.where(slots % 5 == 3, -slots, slots)

    def _pools(self, slots, value_dim, device, aligned):
        """Bytes with guards at both ends, and the keys and values in them."""
        dtype, key_dim = getattr(torch, self.float8 or self.case.dtype), self.case.rope.head_dim
        count, page = slots.size + 4, 3 if "p" in self.layout else slots.size + 4
        outer = [{"p": -(-count // page), "s": page, "h": self.case.heads[1]}[letter] for letter in self.layout[:-1]]
        guard, room = GUARD if aligned else GUARD - 1, key_dim + value_dim + 2 * (self.memory == "padded")
        size = (math.prod(outer) * room + 2 * guard) * dtype.itemsize
        memory = (torch.arange(size, device=device) % 59).to(torch.uint8)
        body = memory.view(dtype)[guard:-guard]
        if self.memory in ("one row", "padded"):
            rows = body.view(*outer, room)
            return memory, (rows[..., -key_dim:], rows[..., :value_dim])
        parts = zip(
            body.split([math.prod(outer) * key_dim, math.prod(outer) * value_dim]), (key_dim, value_dim), strict=True
        )
        if self.memory == "features first":
            return memory, [part.view(dim, *outer).movedim(0, -1) for part, dim in parts]
        return memory, [part.view(*outer, dim) for part, dim in parts]

    def _by_slot(self, pool):
        """As `(pages, slots, h, d)`."""
        return pool[None] if self.layout == "shd" else pool.transpose(1, 2) if self.layout == "phsd" else pool


def _cases():
    rng = np.random.default_rng(0)
    small = Case("", Rope(8), {"offset": 2**30}, "shd", length=7, heads=(4, 2), memory="fused")
    norm = RMSNorm(weight(rng, 128), 1e-6), RMSNorm(weight(rng, 128), 1e-5)
    wide = replace(small, rope=Rope(128), call={"positions": np.arange(7) * 99, "norm": norm}, dtype="bfloat16")
    for layout in ("pshd", "phsd", "shd"):
        yield CacheCase(f"layout {layout}", small, layout)
    for memory in POOL_MEMORIES[1:]:
        yield CacheCase(f"{memory} memory", replace(small, layout="bhsd"), memory=memory, value_dim=5)
    yield CacheCase("wide", wide)
    yield CacheCase("wide float8", wide, float8="float8_e4m3fn", scales=(0.004, np.array(0.3, "f4")))
    yield CacheCase("wide in place", replace(wide, inplace=True), "phsd")
    yield CacheCase("float8 e5m2", replace(small, dtype="float16"), float8="float8_e5m2", scales=(np.array(3e-5), 1e4))
    yield CacheCase("float8 from float64", replace(small, dtype="float64"), "shd", "one row", "float8_e4m3fn")
    yield CacheCase("float8 features first", wide, "pshd", "features first", "float8_e4m3fn", (np.array(2, "f2"), 0.5))
    latent = replace(small, rope=Rope(64, pairing="adjacent"), heads=(4, 1), memory="padded")
    yield CacheCase("latent attention", latent, memory="one row", value_dim=160)
    across = RMSNorm(weight(rng, 96), 1e-6, across_heads=True), RMSNorm(None, 1e-6, across_heads=True)
    sliced = Rope(24, rotary_start=16, pairing="adjacent")
    yield CacheCase("across heads", replace(small, rope=sliced, call={"norm": across}, inplace=True))
    packed = {"cu_seqlens": np.array([0, 2, 5]), "offset": np.array([7, 9])}
    yield CacheCase("packed with padding", replace(small, call=packed), float8="float8_e4m3fn")
    yield CacheCase("axes", replace(small, rope=Rope(8, axes=Sections((1, 3))), call={"coords": rng.random((7, 2))}))
    for dtype in ("int32", "uint8"):
        yield CacheCase(f"{dtype} slots", small, slots=np.arange(14, dtype=dtype)[::2] // 2)
    yield CacheCase("every slot skipped", small, slots=np.full(7, -1))
    yield CacheCase("gapped q in place", replace(small, memory="gapped", inplace=True))
    yield CacheCase("no tokens", replace(small, length=0))


CACHE_CASES = list(_cases())
