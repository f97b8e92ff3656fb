"""Rules that the rows of text families name: for the kinds of layer, for which have RoPE, for axes, and for queries."""

from collections.abc import Mapping, Sequence

from ...axes import Axes, Axial, Interleaved, PerPair
from ...scaling import Frequencies, PerAxis, Scaling, head_frequencies
from ..description import ConfigError
from ..family import FULL, LINEAR, SLIDING, KindRule, Pairs, RopeRule, shares
from ..keys import Keys, Parameters


def every(
    period: int | str, rare: str = FULL, usual: str = SLIDING, *, at: int = -1, also: tuple[int, ...] = ()
) -> KindRule:
    """Layer `at` of each `period` layers (a number or a key) is `rare`. So are those in `also`; -1 is the last."""

    def rule(config: Keys, count: int) -> list[str]:
        step = period if isinstance(period, int) else config.need(period).integer()
        return [rare if i % step == at % step or i in also or i - count in also else usual for i in range(count)]

    return rule


def every_from_last(period: int) -> KindRule:
    return lambda config, count: [SLIDING if (count - 1 - i) % period else FULL for i in range(count)]


def cycle(*kinds: str) -> KindRule:
    return lambda config, count: [kinds[i % len(kinds)] for i in range(count)]


def listed(key: str, rare: str, usual: str) -> KindRule:
    """`key` lists the indices of the `rare` layers."""

    def rule(config: Keys, count: int) -> list[str] | None:
        if not (value := config.get(key)):
            return None
        indices = {item.integer(zero=True) for item in value.items()}
        return [rare if i in indices else usual for i in range(count)]

    return rule


def coded(key: str, codes: Mapping[object, str], *, repeat: bool = False, other: str | None = None) -> KindRule:
    """`key` holds a code for each layer, or with `repeat` for one period. Codes not in `codes` mean `other`."""

    def rule(config: Keys, count: int) -> list[str] | None:
        if not (value := config.get(key)):
            return None
        kinds = []
        for item in value.items(1 if repeat else count)[:count]:
            if not (kind := next((kind for code, kind in codes.items() if code == item.raw), other)):
                raise item.error(f", but must be one of {list(codes)}")
            kinds.append(kind)
        return [kinds[i % len(kinds)] for i in range(count)]

    return rule


def required(key: str) -> KindRule:
    """For a family whose pattern has no default."""

    def rule(config: Keys, count: int) -> None:
        raise config.missing(key, "Add it to the config: it says which layers have which RoPE")

    return rule


def whole_groups(config: Keys, count: int) -> list[str]:
    """Ling 2.5: full attention ends each group of `layer_group_size` layers, and fills an incomplete last group."""
    size = config.need("layer_group_size").integer()
    return [FULL if (i + 1) % size == 0 or i >= count - count % size else LINEAR for i in range(count)]


def lettered(config: Keys, count: int) -> list[str] | None:
    """EXAONE's `sliding_window_pattern` as letters, such as `LLLG`: local or global. No window, no local layers."""
    if config.is_null("sliding_window"):
        return [FULL] * count
    value = config.need("sliding_window_pattern")
    if not isinstance(value.raw, str):
        return None
    if not (letters := value.name()) or set(letters) - set("lg"):
        raise value.error(", but must be a number or letters such as 'LLLG'")
    return [SLIDING if letters[i % len(letters)] == "l" else FULL for i in range(count)]


def blocks(config: Keys, count: int) -> list[str]:
    """DeciLM's `block_configs`, where a layer's attention may be left out or replaced by a linear map."""
    kinds = []
    for block in config.need("block_configs").items(count)[:count]:
        attention = block.keys().need("attention").keys()
        if (sink := attention.get("unshifted_sink")) and sink.flag():
            raise sink.error(", which rotates the sink tokens by a rule of its own. Build that Rope by hand")
        gone = any(value.flag() for key in ("no_op", "replace_with_linear") if (value := attention.get(key)))
        kinds.append("no_attention" if gone else FULL)
    return kinds


def dense_prefix(config: Keys, count: int) -> list[str]:
    """Cohere's MoE: the leading dense layers have a period of their own, and the rest count from their first."""
    dense = min(config.need("first_k_dense_replace").integer(zero=True), count)
    prefix = every("prefix_dense_sliding_window_pattern")(config, dense)
    rest = every("sliding_window_pattern")(config, count - dense)
    return [*(prefix or ()), *(rest or ())]


def sliding_only(config: Keys, kinds: Sequence[str]) -> list[bool]:
    return [kind == SLIDING for kind in kinds]


def windowed_only(config: Keys, kinds: Sequence[str]) -> list[bool]:
    """Cohere: sliding layers, and only while there is a window."""
    return [kind == SLIDING and not config.is_null("sliding_window") for kind in kinds]


def sliding_or_all(config: Keys, kinds: Sequence[str]) -> list[bool]:
    """EXAONE: sliding layers, or all of a model without a window."""
    return [kind == SLIDING or config.is_null("sliding_window") for kind in kinds]


def windowed_or_dense(config: Keys, kinds: Sequence[str]) -> list[bool]:
    """Cohere's MoE: as `windowed_only`, and dense layers too if all of these attend in full."""
    count = len(kinds)
    leading = config.need("first_k_dense_replace").integer(zero=True)
    mlps = coded("mlp_layer_types", {"dense": "dense", "sparse": "sparse"})(config, count)
    dense = [mlp == "dense" for mlp in mlps] if mlps else [i < leading for i in range(count)]
    forced = config.need("prefix_dense_sliding_window_pattern").integer() == 1
    return [rotates or (forced and dense[i]) for i, rotates in enumerate(windowed_only(config, kinds))]


def nonzero_base(fallback: KindRule) -> RopeRule:
    """Layers whose `layer_rope_theta` is not 0; without that key, those that `fallback` calls sliding."""

    def rule(config: Keys, kinds: Sequence[str]) -> list[bool]:
        count = len(kinds)
        if bases := config.get("layer_rope_theta"):
            return [item.raw is not None and item.number(zero=True) > 0 for item in bases.items(count)[:count]]
        return sliding_only(config, fallback(config, count) or ())

    return rule


def no_axes(parameters: Parameters, pairs: int) -> None:
    """For a model whose image axes no `Rope` holds. Its `Rope` is exact for text, and refuses `coords`."""


def alternate(parameters: Parameters, pairs: int) -> Axes:
    return Interleaved((pairs - pairs // 2, pairs // 2))


def time_last(parameters: Parameters, pairs: int) -> Axes:
    """ERNIE: rows and columns alternate, and time has the slowest pairs. `mrope_section` counts them in that order."""
    value = parameters.need("mrope_section")
    rows, columns, frames = (item.integer(zero=True) for item in value.items(3, 3))
    if rows != columns or rows + columns + frames != pairs:
        raise value.error(f", but must add up to {pairs} pairs, with as many for rows as for columns. Or pass axes=")
    return PerPair((1, 2) * rows + (0,) * frames)


def half_for_time(parameters: Parameters, pairs: int) -> Axes:
    return Axial(shares(8, 2, 1, 1)(parameters.config, 2 * pairs))


def spatial_base(config: Keys, base: float, pairs: Pairs) -> Scaling:
    """SenseNova: rows and columns have a base of their own."""
    side = Frequencies(tuple(head_frequencies(config.need("rope_theta_hw").number(), pairs[-1], None, None)))
    return PerAxis((None, side, side))


def negative(config: Keys, base: float, pairs: Pairs) -> Scaling:
    return Frequencies(tuple(-head_frequencies(base, sum(pairs), None, None)))


def learned(config: Keys, base: float, pairs: Pairs) -> Scaling:
    raise ConfigError(
        f"{config.origin}: this family's frequencies are learned, so no config holds them. Pass "
        "scaling=Frequencies((e.inv_freq * e.alpha.exp()).tolist(), attention_factor=e.attention_scaling), "
        "where e is the loaded model's rotary_emb"
    )


def llama4_queries(config: Keys) -> str | None:
    if not (switch := config.get("attn_temperature_tuning")) or not switch.raw:
        return None
    weight, length = (config.need(key).number(zero=True) for key in ("attn_scale", "floor_scale"))
    return f"1 + {weight:g} * ln(1 + floor((p + 1) / {length:.10g})) at position p, in the layers without RoPE"


def qwen_queries(config: Keys) -> str | None:
    length = value.integer() if (value := config.get("seq_length")) else "seq_length"
    formula = f"max(1, ln(p + 1) / ln({length})) at position p, in every layer"
    return formula if config.need("use_logn_attn").flag() else None
