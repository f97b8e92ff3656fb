"""The table of diffusers' attention processors that can be patched. The tests run each row against the real one.

A processor may be listed if its queries and keys go from the norms to the rotation and nowhere else, and if the only
effect of passing no tables is that it does not rotate. Flux's IP-Adapter processor fails the first test.
"""

from typing import NamedTuple


class Convention(NamedTuple):
    """How a processor is given its angles. All of these models rotate adjacent pairs."""

    argument: str
    """The name of the processor's parameter that takes the tables."""
    form: str
    """`neighbours` or `complex`, as in `columns.FORMS`."""
    text: str
    """Where the text tokens stand. `first`: before the image's, in the tables too. `first, own table`: the argument is
    `(image table, text table)`. `last`: after the image's, and not rotated. `none`: there is one stream of tokens."""
    leading: tuple[str, ...] = ("s",)
    """The tables' axes before the columns."""
    needs_text_mask: bool = False
    """Whether the processor cannot run without an `attention_mask` of the text tokens."""


_FLUX = Convention("image_rotary_emb", "neighbours", "first")
_HUNYUAN = Convention("image_rotary_emb", "neighbours", "last")
_WAN = Convention("rotary_emb", "neighbours", "none", ("1", "s", "1"))

CONVENTIONS = {
    "BriaAttnProcessor": _FLUX,
    "BriaFiboAttnProcessor": _FLUX,
    "Flux2AttnProcessor": _FLUX,
    "Flux2KVAttnProcessor": _FLUX,
    "Flux2KVParallelSelfAttnProcessor": _FLUX,
    "Flux2ParallelSelfAttnProcessor": _FLUX,
    "FluxAttnProcessor": _FLUX,
    "HunyuanImageAttnProcessor": _HUNYUAN,
    "HunyuanVideo15AttnProcessor2_0": _HUNYUAN._replace(needs_text_mask=True),
    "HunyuanVideoAttnProcessor2_0": _HUNYUAN,
    "LongCatImageAttnProcessor": _FLUX,
    "OvisImageAttnProcessor": _FLUX,
    "QwenDoubleStreamAttnProcessor2_0": Convention("image_rotary_emb", "complex", "first, own table"),
    "SkyReelsV2AttnProcessor": _WAN,
    "WanAttnProcessor": _WAN,
    "ZSingleStreamAttnProcessor": Convention("freqs_cis", "complex", "none", ("b", "s")),
}
