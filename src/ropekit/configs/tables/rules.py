"""Rules that the rows of text families name: which kind each layer is, and which layers have RoPE."""

from collections.abc import Mapping, Sequence

from ..family import FULL, LINEAR, SLIDING, KindRule, RopeRule
from ..keys import Keys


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
