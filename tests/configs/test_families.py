"""The list of families in the docs. `python -m tests.configs.test_families` writes it anew from the table."""

from pathlib import Path

from ropekit.configs.families import FAMILIES
from ropekit.configs.family import Family

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
HEADING = "## Read\n"

_AXES = {"sections": "`Sections`", "interleaved": "`Interleaved`", "alternate": "`Interleaved`", "text": "text only"}


def row(label: str, family: Family) -> str:
    defaults, kinds = family.defaults, family.by_kind.values()
    bases = dict.fromkeys([*(kind.base for kind in kinds), defaults["rope_theta"]])
    fraction = defaults.get("partial_rotary_factor") or family.parameters.get("partial_rotary_factor")
    notes = {
        "latent": family.latent,
        f"{'last ' * family.trailing}{fraction} of the head": fraction,
        f"{defaults.get('rotary_dim')} features": defaults.get("rotary_dim"),
        f"`{family.parameters.get('rope_type')}`": family.parameters.get("rope_type"),
        "rotates the other way": family.reverse,
        _AXES.get(family.axes): family.axes,
        "layers may differ": family.by_kind
        or family.rotates is not Family.rotates
        or "no_rope_layer_interval" in defaults,
        f"scaling in `{family.scaling_key and family.scaling_key.key}`": family.scaling_key,
        "checks " + ", ".join(dict.fromkeys(f"`{guard.key}`" for guard in family.guards)): family.guards,
    }
    listed = ", ".join(f"{base:,.0f}" for base in sorted(filter(None, bases))) or "none"
    return f"| {label} | {family.pairing} | {listed} | {'; '.join(note for note, holds in notes.items() if holds)} |\n"


def tables() -> str:
    read: list[str] = []
    refused: dict[str, list[str]] = {}
    for name, family in sorted(FAMILIES.items()):
        variants = {f"`{name}` ({variant.condition})": variant.family for variant in family.variants}
        for label, variant in {f"`{name}`": family, **variants}.items():
            if variant.refusal:
                refused.setdefault(variant.refusal, []).append(label)
            else:
                read.append(row(label, variant))
    return "".join(
        [
            f"{HEADING}\n| `model_type` | pairing | default bases | notes |\n",
            "| --- | --- | --- | --- |\n",
            *read,
            "\n## Refused\n\n| `model_type` | a model... |\n| --- | --- |\n",
            *(f"| {', '.join(names)} | {reason} |\n" for reason, names in refused.items()),
        ]
    )


def updated_page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + tables()


def test_the_docs_list_the_table_of_families():
    assert PAGE.read_text(encoding="utf-8") == updated_page(), "run `python -m tests.configs.test_families`"


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
