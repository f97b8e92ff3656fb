"""Draws the manual's pictures of pairings and axes from what ropekit really does: `python docs/figures.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Arc, Patch, Rectangle

from ropekit import Rope
from ropekit.axes import Axial, Interleaved, Sections

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")
PAIRINGS = {
    'pairing="half": GPT-NeoX style, as in Llama on transformers': Rope(8),
    'pairing="adjacent": GPT-J style, also called interleaved': Rope(8, pairing="adjacent"),
    'pairing="half_per_axis" with Axial((2, 2)), as in Gemma 4\'s vision tower': Rope(
        8, pairing="half_per_axis", axes=Axial((2, 2))
    ),
}


def pairings():
    figure, panels = plt.subplots(len(PAIRINGS), figsize=(6.4, 4.4), layout="constrained")
    for panel, (title, rope) in zip(panels, PAIRINGS.items(), strict=True):
        mixes = rope(np.eye(8)[None], layout="shd", offset=1)[0] != 0  # which features each feature reaches
        for colour, (first, second) in zip(COLOURS, np.argwhere(np.triu(mixes, 1)), strict=True):
            for feature in (first, second):
                panel.add_patch(Rectangle((feature - 0.45, -0.6), 0.9, 0.6, color=colour))
                panel.text(feature, -0.32, feature, color="white", ha="center", va="center", weight="bold")
            width = second - first
            panel.add_patch(Arc((first + width / 2, 0), width, 0.8 + width / 4, theta2=180, color=colour, lw=2))
        panel.set(xlim=(-0.6, 7.6), ylim=(-0.8, 1))
        panel.set_title(title, loc="left", size=10)
        panel.axis("off")
    return figure


def axes():
    figure, panels = plt.subplots(1, 3, figsize=(8, 2.7), sharey=True, layout="constrained")
    for panel, kind in zip(panels, (Sections, Interleaved, Axial), strict=True):
        rope = Rope(24, axes=kind((4, 4, 4)))
        coordinate = np.abs(rope.cos_sin(coords=np.eye(3))[1]).argmax(0)
        panel.bar(range(12), rope.frequencies(), color=np.take(COLOURS, coordinate), log=True)
        panel.set(title=f"{kind.__name__}((4, 4, 4))", xlabel="pair", xticks=range(0, 12, 2))
    panels[0].set_ylabel("frequency, radians per step")
    names = ("time", "row", "column")
    handles = [Patch(color=colour, label=name) for colour, name in zip(COLOURS, names, strict=False)]
    figure.legend(handles=handles, loc="outside right center", title="rotated by", frameon=False)
    return figure


if __name__ == "__main__":
    for draw in (pairings, axes):
        draw().savefig(Path(__file__).with_name(f"{draw.__name__}.png"), dpi=110, metadata={"Software": None})
