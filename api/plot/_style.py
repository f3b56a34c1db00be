"""What all pictures share."""

import re
import textwrap
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator
from matplotlib.transforms import ScaledTranslation

from condensation.core import SettingError

# The first six are Okabe and Ito's, which colour-blind readers can tell apart. The others come with dashes.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_FURTHER_COLOURS = ("#000000", "#8B1A4A", "#6A3DD9", "#8FD14F", "#7A5C00", "#999999")
WIDE_RANGE = 30  # values that differ by more than this factor get a logarithmic axis
GREY = "0.6"
_MOST_LABELLED = 12  # curves in a legend
_MOST_BELOW = 6  # entries of a legend
_POINTS_PER_INCH = 72
_FORMULA = re.compile(r"[A-Za-z0-9_.,+\-*/^()| ²³·−π]{1,60}")
_EXPONENT = re.compile(r"\^\s*(?:\(([^()]*)\)|([-+]?(?:[\d.]+|[A-Za-z]+\b(?!\s*\())))")


def colour(k: int) -> str:
    palette = COLOURS + _FURTHER_COLOURS
    return palette[k % len(palette)]


def layer_styles(names: Iterable[object]) -> list[dict[str, Any]]:
    """Return a colour, a dash and a label for each layer's curve. Too many for that run from dark to light."""
    labels = [f"layer {name}" if str(name).isdigit() else short_label(str(name).lstrip("_"), 20) for name in names]
    count = len(labels)
    if count <= _MOST_LABELLED:
        dashes = ["-" if k < len(COLOURS) else "--" for k in range(count)]
        return [{"color": colour(k), "linestyle": dashes[k], "label": labels[k]} for k in range(count)]
    labelled = np.linspace(0, count - 1, len(COLOURS)).round()
    shades = colormaps["viridis"](np.linspace(0, 0.95, count))
    return [{"color": shades[k], "label": labels[k] if k in labelled else None} for k in range(count)]


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def size_in_letters(ax: Axes) -> tuple[float, float]:
    """Return the width and the height of the axes as multiples of the font's size."""
    letter = rcParams["font.size"] * ax.figure.dpi / _POINTS_PER_INCH
    return ax.bbox.width / letter, ax.bbox.height / letter


def steps_along_x(ax: Axes) -> None:
    """Name the axis, and write 20000 as 20k, so that its ticks stay apart in a narrow picture."""
    ax.set_xlabel("step")
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], integer=True))
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))


def legend_columns(ax: Axes) -> int:
    """Return how many entries of a legend fit side by side over the width of the axes."""
    letters = max(len(re.sub(r"\\mathrm|[\\{}$^]", "", label)) for label in ax.get_legend_handles_labels()[1])
    column_width = 0.45 * letters + 2.5  # with the handle and the gaps
    return max(1, int(size_in_letters(ax)[0] / column_width))


def legend_outside(ax: Axes, more_handles: Sequence[Any] = (), *, flush_right: bool = False) -> None:
    """Put the legend where it covers no curve: under the axis's label, or on the right if it is long."""
    handles = ax.get_legend_handles_labels()[0]
    if not handles:
        return
    if len(handles) > _MOST_BELOW:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="x-small", frameon=False)
        return
    font_size = rcParams["font.size"]
    under_the_label = ScaledTranslation(0, -3.2 * font_size / _POINTS_PER_INCH, ax.figure.dpi_scale_trans)
    ax.legend(
        handles=[*handles, *more_handles],
        loc="upper right" if flush_right else "upper center",
        bbox_to_anchor=(1 if flush_right else 0.5, 0),
        bbox_transform=ax.transAxes + under_the_label,
        ncols=legend_columns(ax),
        fontsize="small",
        columnspacing=1.2,
        handletextpad=0.5,
        frameon=False,
    )


def explain(ax: Axes, why_empty: str) -> Axes:
    """Say in the place of a picture why there is nothing to draw."""
    ax.text(0.5, 0.5, literal(textwrap.fill(why_empty, 36)), transform=ax.transAxes, ha="center", va="center")
    ax.set_axis_off()
    return ax


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def short_label(text: str, most: int = 28) -> str:
    """Return a user's name as a label. A long one loses its middle, since names often differ only at an end."""
    return literal(text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}")


def typeset(activation: str) -> str:
    """Return a formula as mathematics, in the user's own terms: gelu stays gelu. Any other name stays text."""
    if activation.isidentifier() or activation.isspace() or not _FORMULA.fullmatch(activation):
        return short_label(activation, 60)
    text = activation.replace("**", "^").replace("²", "^2").replace("³", "^3").replace("−", "-")
    text, n_exponents = _EXPONENT.subn(lambda match: f"^{{{match[1] or match[2]}}}", text)
    if n_exponents != text.count("^") or re.search(r"}\s*\^", text):  # a tower of powers
        return activation
    text = re.sub(r"(?<=[\w)}])(\s*[*·]\s*|\s+)(?=[\w(|])", "~", text)  # between factors
    text = re.sub(r"~(?=\d)|[*·]", "·", text)
    text = re.sub(r"(?<![A-Za-z])pi(?!\w)", "π", text)
    text = re.sub(r"[A-Za-z]\w+|(?<=\d)e(?=-?\d)", lambda name: rf"\mathrm{{{name[0]}}}", text)
    return "$" + text.replace("~", r"\,").replace("_", r"\_") + "$"


def with_formula(text: str, activation: str) -> str:
    """Return a title in which the activation is typeset."""
    if not activation or activation not in text:
        return literal(text)
    before, _, after = text.partition(activation)
    return literal(before) + typeset(activation) + literal(after)


def require(result: object, *kinds: str) -> None:
    """Check a result's class by name, since importing the classes of trained results would load torch."""
    if kind_among(result, kinds) is None:
        raise SettingError(f"This picture needs a {' or '.join(kinds)}, not {type(result).__name__}.")


def kind_among(result: object, kinds: Collection[str]) -> str | None:
    return next((kind.__name__ for kind in type(result).__mro__ if kind.__name__ in kinds), None)
