"""What llama.cpp knows about each architecture and a GGUF file does not say.

The rows follow llama.cpp at commit f5e6915c2: `llama_model_rope_type` in `src/llama-model.cpp`, the architecture's
file in `src/models/`, and its converter in `conversion/`. Read all three before adding one.
"""

from dataclasses import dataclass, replace

from ...axes import Axes, Interleaved, Sections


@dataclass(frozen=True)
class Sliding:
    """Which layers attend through a window, and how their RoPE differs."""

    period: int | None
    """Every `period`-th layer has full attention, unless the file gives a pattern. None: it must give one."""
    full_first: bool = False
    """The full layer starts each period. Otherwise it ends it."""
    optional: bool = False
    """No layer slides unless the file gives a window."""
    depth: int | None = None
    """llama.cpp uses sliding windows in exactly the models with this many layers, whatever the file says."""
    base: float | None = None
    """The sliding layers' base, unless the file gives one. None: that of the full layers."""
    scaled: bool = True
    """The file's scaling and divisors apply to the sliding layers."""
    only: bool = False
    """The full layers have no RoPE."""
    kind: str = "sliding_attention"


@dataclass(frozen=True)
class Architecture:
    pairing: str
    permuted: bool = False
    """The converter reorders q and k, so the Hugging Face model has the other pairing."""
    sliding: Sliding | None = None
    axes: type[Axes] | None = None
    """How the sections are laid out, where the file must have them."""
    with_sections: "Architecture | None" = None
    """The row to use if the file has sections."""
    latent: bool = False
    """Latent attention: queries and keys have a separate slice for RoPE, which `head_dim` stands for."""
    plain_period: int = 0
    """Every `plain_period`-th layer has no RoPE."""
    attention_period: int = 0
    """Only every `attention_period`-th layer has attention, unless the file says otherwise."""
    other_kind: str = "linear_attention"
    """The kind of a layer without attention."""
    rope_depth: int | None = None
    """Only the models with this many layers have RoPE."""
    query_scale: str | None = None
    """How llama.cpp scales the queries by their position, whatever the file says."""
    needs_divisors: bool = False
    switch: str | None = None
    """A key that switches RoPE off when it is false."""
    log_multiplier: str | None = None
    """What YaRN's log multiplier scales: `"softmax"` (DeepSeek) or the `"magnitude"` of cos and sin (Mistral)."""


_HALF = Architecture("half")
_ADJACENT = Architecture("adjacent")
_PERMUTED = Architecture("adjacent", permuted=True)
_GRANITE = replace(_PERMUTED, switch="rope.scaling.finetuned")
_SECTIONS = Architecture("half", axes=Sections)
_INTERLEAVED = Architecture("half", axes=Interleaved)

ARCHITECTURES = {
    "apertus": _HALF,
    "arcee": _PERMUTED,
    "baichuan": replace(_PERMUTED, rope_depth=32),
    "chatglm": _ADJACENT,
    "cohere2": Architecture("adjacent", sliding=Sliding(4, only=True)),
    "command-r": _ADJACENT,
    "dbrx": _HALF,
    "deci": _PERMUTED,
    "deepseek": _PERMUTED,
    "deepseek2": Architecture("adjacent", latent=True, log_multiplier="softmax"),
    "dots1": _HALF,
    "ernie4_5": _ADJACENT,
    "ernie4_5-moe": _ADJACENT,
    "exaone": _HALF,
    "exaone4": Architecture("half", sliding=Sliding(4, optional=True, depth=64, only=True)),
    "falcon": _HALF,
    "gemma": _HALF,
    "gemma2": Architecture("half", sliding=Sliding(2)),
    "gemma3": Architecture("half", sliding=Sliding(6, optional=True, base=10000.0, scaled=False)),
    "gemma3n": Architecture("half", sliding=Sliding(5, base=10000.0, scaled=False)),
    "gemma4": Architecture("half", sliding=Sliding(None, base=10000.0, scaled=False), needs_divisors=True),
    "glm4": Architecture("adjacent", with_sections=replace(_SECTIONS, permuted=True)),
    "glm4moe": Architecture("half", with_sections=_SECTIONS),
    "gpt-oss": Architecture("half", sliding=Sliding(2)),
    "gptneox": _HALF,
    "granite": _GRANITE,
    "granitemoe": _GRANITE,
    "internlm2": _PERMUTED,
    "lfm2": Architecture("half", other_kind="conv"),
    "llama": _PERMUTED,
    "llama4": Architecture(
        "adjacent",
        sliding=Sliding(4, kind="chunked_attention"),
        plain_period=4,
        query_scale="1 + 0.1 * ln(1 + floor((p + 1) / 8192)) at position p, in the layers without RoPE",
    ),
    "minicpm": _PERMUTED,
    "minicpm3": Architecture("half", latent=True),
    "minimax-m2": _HALF,
    "mistral3": replace(_PERMUTED, log_multiplier="magnitude"),
    "modern-bert": Architecture("half", sliding=Sliding(3, full_first=True, optional=True, base=10000.0, scaled=False)),
    "nemotron": _HALF,
    "olmo": _PERMUTED,
    "olmo2": Architecture("half", sliding=Sliding(4, optional=True, scaled=False)),
    "olmoe": _HALF,
    "phi2": _HALF,
    "phi3": _HALF,
    "phimoe": _HALF,
    "qwen2": _HALF,
    "qwen2moe": _HALF,
    "qwen2vl": _SECTIONS,
    "qwen3": _HALF,
    "qwen35": replace(_INTERLEAVED, attention_period=4),
    "qwen35moe": replace(_INTERLEAVED, attention_period=4),
    "qwen3moe": _HALF,
    "qwen3next": Architecture("half", attention_period=4),
    "qwen3vl": _INTERLEAVED,
    "qwen3vlmoe": _INTERLEAVED,
    "seed_oss": _HALF,
    "smollm3": replace(_PERMUTED, plain_period=4),
    "stablelm": _HALF,
    "starcoder2": _HALF,
}

WITHOUT_ROPE = {"bloom", "gpt2", "jais", "jamba", "mamba", "mamba2", "mpt", "refact", "rwkv6", "rwkv7", "t5"}
