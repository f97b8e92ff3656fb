"""The table of diffusers' transformers, by `_class_name`. The tests run each row against the model's own code."""

from typing import Any

from ..scaling import NTK, Linear, PerAxis, Scaling
from .description import Coordinates
from .family import Guard, rows
from .keys import Keys
from .vision_family import Pairs, VisionFamily, whole_pairs

_IMAGE = ("row", "column")
_VIDEO = ("frame", *_IMAGE)
_TEXT_UNROTATED = "patches from 0; text is not rotated"
_CENTRED = "images from 0; rows and columns centred on 0; text counts up on all axes, from half the longer side"


def _model(
    order: tuple[str, ...], scale: str, base: float = 1e4, *, head: int | None = 128, **fields: Any
) -> VisionFamily:
    """Most models have adjacent pairs, and a base of 10,000 in their code."""
    fields = {"pairing": "adjacent", "fixed_base": True, **fields}
    fields["names"] = {"head_dim": ("attention_head_dim",), **fields.get("names", {})}
    return VisionFamily(
        coordinates=Coordinates(order, scale), defaults={"rope_theta": base, "head_dim": head}, **fields
    )


def _listing(key: str, widths: tuple[int, ...], family: VisionFamily) -> VisionFamily:
    """A model whose `key` lists the features of each axis, by default `widths`."""

    def split(config: Keys, head_dim: int) -> Pairs:
        value = config.need(key)
        counts = [item.integer(zero=True) for item in value.items(1, 16)]
        if sum(counts) != head_dim or any(count % 2 for count in counts):
            raise value.error(f", but must hold even numbers that add up to the head's {head_dim} features")
        return tuple(count // 2 for count in counts)

    return family.given(**{key: widths}).but(split=split, other_keys=(key, *family.other_keys))


def _with_base_key(family: VisionFamily, base: float, key: str = "rope_theta") -> VisionFamily:
    return family.given(rope_theta=base).but(fixed_base=False, names={**family.names, "rope_theta": (key,)})


def _with_width(family: VisionFamily, width: tuple[str, int], heads: tuple[str, int]) -> VisionFamily:
    """A model that states its width and its number of heads, not the size of a head. Each is a key and its default."""
    names = {**family.names, "hidden_size": width[:1], "num_attention_heads": heads[:1]}
    return family.given(head_dim=None, hidden_size=width[1], num_attention_heads=heads[1]).but(names=names)


def _thirds(config: Keys, head_dim: int) -> Pairs:
    """Wan: rows and columns get a third each, rounded down, and frames the rest."""
    side = head_dim // 6
    return whole_pairs(config, head_dim, 2) - 2 * side, side, side


def _eighths(config: Keys, head_dim: int) -> Pairs:
    """CogVideoX: two eighths for frames, and three each for rows and columns."""
    eighth = whole_pairs(config, head_dim, 16)
    return 2 * eighth, 3 * eighth, 3 * eighth


def _ntk_by_axis(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
    factors = [item.number() for item in config.need("rope_scale").items(3, 3)]
    return _per_axis([None if factor == 1 else NTK(factor) for factor in factors])


def _scaled_time(config: Keys, base: float, pairs: Pairs) -> Scaling | None:
    scale = config.need("rope_temporal_scale").number()
    return _per_axis([None if scale == 1 else Linear(1 / scale), *(None for _ in pairs[1:])])


def _per_axis(scalings: list[Scaling | None]) -> Scaling | None:
    return PerAxis(tuple(scalings)) if any(scalings) else None


def _flux(scale: str, first: str = "image") -> VisionFamily:
    return _listing("axes_dims_rope", (16, 56, 56), _model((first, *_IMAGE), scale))


def _hunyuan(order: tuple[str, ...], *widths: int) -> VisionFamily:
    return _with_base_key(_listing("rope_axes_dim", widths, _model(order, _TEXT_UNROTATED)), 256.0)


_FLUX = _flux("patches from 0; text at 0")
_CAPTION_FIRST = ("text", *_IMAGE)

DIFFUSION: dict[str, VisionFamily] = rows(
    ("ChromaTransformer2DModel FluxControlNetModel FluxTransformer2DModel", _FLUX),
    (
        "BriaFiboTransformer2DModel BriaTransformer2DModel",
        _with_base_key(_FLUX, 1e4).but(other_keys=(*_FLUX.other_keys, "time_theta")),
    ),
    ("Krea2Transformer2DModel", _with_base_key(_FLUX, 1000.0).given(axes_dims_rope=(32, 48, 48))),
    ("OvisImageTransformer2DModel", _flux("patches from 0; text counts up on rows and columns")),
    ("LongCatImageTransformer2DModel", _flux("text counts up on rows and columns, and patches follow it", "modality")),
    (
        "Flux2Transformer2DModel",
        _with_base_key(
            _listing(
                "axes_dims_rope",
                (32, 32, 32, 32),
                _model(("image", *_IMAGE, "text"), "patches and text tokens from 0; reference images at 10, 20, ..."),
            ),
            2000.0,
        ),
    ),
    (
        "NucleusMoEImageTransformer2DModel QwenImageControlNetModel QwenImageTransformer2DModel",
        _flux(_CENTRED).but(other_keys=("axes_dims_rope", "use_layer3d_rope")),
    ),
    (
        "SkyReelsV2Transformer3DModel WanTransformer3DModel WanVACETransformer3DModel",
        _model(_VIDEO, _TEXT_UNROTATED, split=_thirds),
    ),
    (
        "HeliosTransformer3DModel",
        _with_base_key(_listing("rope_dim", (44, 42, 42), _model(_VIDEO, _TEXT_UNROTATED)), 1e4),
    ),
    (
        "HunyuanVideo15Transformer3DModel HunyuanVideoTransformer3DModel MotifVideoTransformer3DModel",
        _hunyuan(_VIDEO, 16, 56, 56),
    ),
    ("HunyuanImageTransformer2DModel", _hunyuan(_IMAGE, 64, 64)),
    (
        "PAN2Transformer3DModel",
        _hunyuan(_VIDEO, 16, 56, 56)
        .given(rope_temporal_scale=2 / 3)
        .but(axis_scaling=_scaled_time, other_keys=("rope_axes_dim", "rope_temporal_scale")),
    ),
    (
        "ZImageTransformer2DModel",
        _with_width(
            _with_base_key(
                _listing(
                    "axes_dims",
                    (32, 48, 48),
                    _model(
                        _CAPTION_FIRST, "text from 1, padded to a multiple of 32; the image follows it; patches from 0"
                    ),
                ),
                256.0,
            ),
            ("dim", 3840),
            ("n_heads", 30),
        ),
    ),
    (
        "Lumina2Transformer2DModel",
        _with_width(
            _listing(
                "axes_dim_rope",
                (32, 32, 32),
                _model(_CAPTION_FIRST, "text from 0; the image follows it; patches from 0"),
            ),
            ("hidden_size", 2304),
            ("num_attention_heads", 24),
        ),
    ),
    (
        "CogVideoXTransformer3DModel",
        _model(
            _VIDEO,
            f"{_TEXT_UNROTATED}; without `patch_size_t`, rows and columns are scaled to fit the trained size",
            head=64,
            split=_eighths,
            guards=(Guard("use_rotary_positional_embeddings", bool, "so the model has no RoPE"),),
        ),
    ),
    (
        "CogView4Transformer2DModel",
        _model(
            _IMAGE,
            "scaled to `rope_axes_dim` and rounded down; text is not rotated",
            head=40,
            pairing="half",
            other_keys=("rope_axes_dim",),
        ),
    ),
    ("GlmImageTransformer2DModel", _model(_IMAGE, _TEXT_UNROTATED, head=40, pairing="half")),
    (
        "CosmosTransformer3DModel",
        _model(
            _VIDEO,
            f"{_TEXT_UNROTATED}; frames times `24 / fps` if `fps` is given",
            pairing="half",
            split=_thirds,
            axis_scaling=_ntk_by_axis,
            other_keys=("rope_scale",),
        ).given(rope_scale=(2.0, 1.0, 1.0)),
    ),
    # Refused.
    (
        "LTX2VideoTransformer3DModel LTXVideoTransformer3DModel",
        VisionFamily(refusal="whose heads each have other frequencies. Give its tables to ropekit.rotate"),
    ),
    (
        "MochiTransformer3DModel",
        VisionFamily(refusal="whose frequencies are learned. Give its tables to ropekit.rotate"),
    ),
    (
        """AuraFlowTransformer2DModel DiTTransformer2DModel PixArtTransformer2DModel SD3Transformer2DModel
        UNet2DConditionModel""",
        VisionFamily(refusal="which has no RoPE"),
    ),
)
