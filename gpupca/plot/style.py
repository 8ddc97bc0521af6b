"""The look that the figures share, and users' text drawn as it was written."""

import unicodedata
from typing import Any

from matplotlib.axes import Axes

from gpupca.model import Model

BLUE, RED, GREY = "#2f6db3", "#c8402f", "#8a9099"
# Without these, matplotlib reads what lies between two dollar signs as a formula.
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}


def prepared(ax: Axes | None) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt  # Only here, since it chooses a window system.

        ax = plt.subplots(layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def shown(text: object, most: int = 32) -> str:
    """On one line, with no character that XML forbids. A long one loses its middle, since names differ at the ends."""
    line = " ".join(str(text).split())
    if any(unicodedata.east_asian_width(c) in ("W", "F") for c in line[:most]):
        most //= 2  # These letters take twice the room.
    if len(line) > most:
        line = f"{line[: most - 1 - most // 3]}…{line[-(most // 3) :]}"
    return "".join("\ufffd" if unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" else c for c in line)


def percent(share: float) -> str:
    """Never 0% or 100% by rounding alone."""
    if 0 < share < 0.001:
        return f"{100 * share:.2g}%" if share >= 1e-6 else "<0.0001%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-12 else f"{share:.1%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if 999.9 <= value < 1e10 else f"{value:#.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def component_title(model: Model, index: int) -> str:
    return f"PC{index + 1} ({percent(model.ratios[index])})"


def feature_name(model: Model, index: int) -> str:
    return model.feature_names[index] if model.feature_names else f"feature_{index + 1}"
