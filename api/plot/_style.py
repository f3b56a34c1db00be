"""What all pictures share."""

from matplotlib.axes import Axes

from condensation.core import SettingError

# The Okabe–Ito palette, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
GREY = "0.6"


def colour(k: int) -> str:
    return COLOURS[k % len(COLOURS)]


def axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.subplots(layout="constrained")[1]


def literal(text: str) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return text.replace("$", r"\$")


def require(result: object, *kinds: str) -> None:
    """Check a result's class by name, since importing the classes of trained results would load torch."""
    if type(result).__name__ not in kinds:
        raise SettingError(f"This picture needs a {' or '.join(kinds)}, not {type(result).__name__}.")
