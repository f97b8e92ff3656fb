"""What a stock processor is given in the place of its attention module: one whose QK norms also rotate.

The processor is then told that there are no tables, so it skips its own rotation. All the rest of its code runs as it
is: the projections with their LoRA layers, the masks and the attention back end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.torch import is_eager
from ..patching import norms
from ..patching.columns import one_per_pair, with_unrotated
from ..rope import rotate
from . import joined
from .known import Convention


class Stream(NamedTuple):
    """The tokens that pass one pair of norms."""

    cos: Tensor
    """`(s, pairs)` or `(b, s, pairs)`."""
    sin: Tensor
    start: int
    """Where they stand among all the tokens that attend to each other."""


def streams(convention: Convention, tables: Any, image: int, text: int, is_double: bool) -> list[Stream] | None:
    """The image's stream, and in a double-stream block the text's. None if the tables do not fit the tokens.

    `image` and `text` count the tokens of `hidden_states` and of `encoder_hidden_states`.
    """
    if convention.text == "first, own table":
        of_image, of_text = (_columns(convention, table) for table in tables)
        if not is_double or of_image is None or of_text is None:
            return None
        fits = (of_image[0].shape[0], of_text[0].shape[0]) == (image, text)
        return [Stream(*of_image, text), Stream(*of_text, 0)] if fits else None
    if (columns := _columns(convention, tables)) is None:
        return None
    cos, sin = columns
    if is_double and convention.text == "first":
        fits = cos.shape[0] == text + image
        return [Stream(cos[text:], sin[text:], text), Stream(cos[:text], sin[:text], 0)] if fits else None
    if cos.shape[-2] != image:
        return None
    if convention.text != "last":
        return None if text or is_double else [Stream(cos, sin, 0)]
    if is_double:
        return [Stream(cos, sin, 0), Stream(*with_unrotated(cos[:0], sin[:0], 0, text), image)]
    return [Stream(*with_unrotated(cos, sin, 0, text), 0)]


def _columns(convention: Convention, table: Any) -> tuple[Tensor, Tensor] | None:
    """cos and sin with one column for each pair, or None if the table does not have the convention's shape."""
    if convention.form != "complex":
        cos, sin = one_per_pair(convention.form, *table)
    elif table.is_complex():
        cos, sin = table.real, table.imag
    else:
        return None
    if cos.ndim != len(convention.leading) + 1:
        return None
    if cos.ndim == 4:  # Wan's have an axis for the heads
        return (cos[:, :, 0], sin[:, :, 0]) if cos.shape[2] == 1 else None
    return cos, sin


class RotatingAttention:
    """Stands in for an attention module during one call of its processor."""

    def __init__(self, attn: Any, found: list[Stream]) -> None:
        self._attn, self._streams = attn, found
        self._joined: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._attn, name)

    def norm_q(self, x: Tensor) -> Tensor:
        return self._rotated(x, self._attn.norm_q, 0, "q")

    def norm_k(self, x: Tensor) -> Tensor:
        return self._rotated(x, self._attn.norm_k, 0, "k")

    def norm_added_q(self, x: Tensor) -> Tensor:
        return self._rotated(x, self._attn.norm_added_q, 1, "q")

    def norm_added_k(self, x: Tensor) -> Tensor:
        return self._rotated(x, self._attn.norm_added_k, 1, "k")

    def _rotated(self, x: Tensor, module: Any, stream: int, role: str) -> Tensor:
        cos, sin, start = self._streams[stream]
        norm = norms.as_rms_norm(module, x)
        if norm is None and module is not None:
            x = module(x)
        if cos.device != x.device:
            cos, sin = cos.to(x.device), sin.to(x.device)
        heads = x if x.ndim == 4 else x.unflatten(-1, (self._attn.heads, -1))  # Wan normalises before it splits
        if heads.shape[-1] != 2 * cos.shape[-1]:
            raise ValueError(f"the tables rotate {2 * cos.shape[-1]} features, but a head has {heads.shape[-1]}")
        if x.ndim == 3:
            norm = None if norm is None else norms.across_heads(norm)
            return rotate(heads, cos=cos, sin=sin, layout="bshd", pairing="adjacent", norm=norm).flatten(2)
        whole = self._buffer(x, role) if len(self._streams) == 2 else None
        out = None if whole is None else whole[:, start : start + x.shape[1]]
        y = rotate(x, cos=cos, sin=sin, layout="bshd", pairing="adjacent", norm=norm, out=out)
        return y if whole is None else joined.part(y, whole, start)

    def _buffer(self, x: Tensor, role: str) -> Tensor | None:
        """Room for both streams' queries or keys. None where `out=` cannot serve, or the streams differ in dtype."""
        if torch.is_grad_enabled() or not is_eager(x):
            return None
        batch, _, heads, features = x.shape
        tokens = self._streams[0].cos.shape[-2] + self._streams[1].cos.shape[-2]
        if batch * tokens * heads * features < joined.LEAST_SIZE:
            return None
        if role not in self._joined:
            self._joined[role] = x.new_empty(batch, tokens, heads, features)
        whole = self._joined[role]
        return whole if whole.dtype == x.dtype else None
