"""The lists of families in the docs. `python -m tests.configs.test_families` writes them anew from the tables."""

from pathlib import Path

from ropekit.configs.family import TextFamily, VisionFamily
from ropekit.configs.tables.text import FAMILIES
from ropekit.configs.tables.vision import DIFFUSION, TOWERS

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
HEADING = "## Text models\n"

_AXES = {"sections": "`Sections`", "interleaved": "`Interleaved`", "alternate": "`Interleaved`", "text": "text only"}


def text_cells(family: TextFamily) -> tuple[str, ...]:
    defaults, kinds = family.defaults, family.by_kind.values()
    bases = dict.fromkeys([*(kind.base for kind in kinds), defaults["rope_theta"]])
    fraction = defaults.get("partial_rotary_factor") or family.parameters.get("partial_rotary_factor")
    notes = {
        "latent": family.latent,
        f"{'last ' * family.trailing}{fraction} of the head": fraction,
        f"{defaults.get('rotary_dim')} features": defaults.get("rotary_dim"),
        f"`{family.parameters.get('rope_type')}`": family.parameters.get("rope_type"),
        "negative angles": family.reverse,
        _AXES.get(family.axes): family.axes,
        "layers may differ": family.by_kind
        or family.rotates is not TextFamily.rotates
        or "no_rope_layer_interval" in defaults,
        f"scaling in `{family.scaling_key and family.scaling_key.key}`": family.scaling_key,
        "checks " + ", ".join(dict.fromkeys(f"`{guard.key}`" for guard in family.guards)): family.guards,
    }
    listed = ", ".join(f"{base:,.0f}" for base in sorted(filter(None, bases))) or "none"
    return family.pairing, listed, "; ".join(note for note, holds in notes.items() if holds)


def vision_cells(family: VisionFamily) -> tuple[str, ...]:
    order, scale = family.coordinates
    base = f"{family.defaults['rope_theta']:,.0f}" + ", own frequencies" * bool(family.axis_scaling)
    return family.pairing, base, ", ".join(order), scale


def section(heading: str, columns: tuple[str, ...], table: dict[str, TextFamily], cells) -> str:
    """Families with the same facts share a line, and refused ones get a table of their own."""
    read: dict[tuple[str, ...], list[str]] = {}
    refused: dict[tuple[str, ...], list[str]] = {}
    for name, family in sorted(table.items()):
        variants = {f"`{name}` ({variant.condition})": variant.family for variant in getattr(family, "variants", ())}
        for label, row in {f"`{name}`": family, **variants}.items():
            lines, facts = (refused, (row.refusal,)) if row.refusal else (read, cells(row))
            lines.setdefault(facts, []).append(label)
    return f"{heading}\n{markdown(columns, read)}\n{markdown(('refused', 'a model...'), refused)}"


def markdown(columns, lines) -> str:
    rows = [columns, ("---",) * len(columns), *((", ".join(names), *facts) for facts, names in lines.items())]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def updated_page() -> str:
    vision = ("pairing", "default base", "order of `coords`", "scale of `coords`")
    sections = [
        section(HEADING, ("`model_type`", "pairing", "default bases", "notes"), FAMILIES, text_cells),
        section("## Vision towers\n", ("`model_type`", *vision), TOWERS, vision_cells),
        section("## Diffusion transformers\n", ("`_class_name`", *vision), DIFFUSION, vision_cells),
    ]
    return PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + "\n".join(sections)


def test_the_docs_list_the_tables_of_families():
    assert PAGE.read_text(encoding="utf-8") == updated_page(), "run `python -m tests.configs.test_families`"


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
