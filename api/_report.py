"""One self-contained HTML page of results and their pictures."""

import base64
import html
import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from condensation.core import Doubt, Result, SettingError, summary_of, warn_of, written

_NO_GLYPH = (
    "The picture's font lacks some letters of your names, which show as boxes. Set font.family in a file "
    "matplotlibrc to a font that has them."
)
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>
body {{ font: 15px/1.45 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em; color: #1b1b1b }}
section {{ border-top: 1px solid #bbb; margin-top: 2em; overflow-x: auto }}
h4 {{ font-size: 1.2em; margin: .8em 0 .4em }} img {{ max-width: 100% }}
table {{ border-collapse: collapse; margin: .6em 0 }}
th, td {{ text-align: left; vertical-align: top; padding: .2em 1em .2em 0; border-bottom: 1px solid #e4e4e4 }}
th {{ white-space: nowrap }}
</style></head><body><h1>{title}</h1>{body}</body></html>
"""


def write_picture(result: Any, path: Path) -> None:
    """Draw without a screen, and put the file in place only once it is whole."""
    from matplotlib.figure import Figure

    from condensation.plot import overview

    figure = overview(result, figure=Figure())
    with written(path) as temporary, warnings.catch_warnings(record=True) as caught:
        figure.savefig(temporary, dpi=110)
    # Matplotlib warns of each missing letter on its own.
    warn_of(Doubt(_NO_GLYPH if "Glyph" in str(one.message) else one.message) for one in caught)


def write_report(results: Any, path: str | os.PathLike[str], *, title: str = "Condensation report") -> None:
    """Write one result, or a list of them, as an HTML file that needs no other file and no network.

    >>> import condensation as c
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     c.write_report(c.predict_orientations("tanh", "sample:fig5"), f"{folder}/report.html")
    """
    from matplotlib.figure import Figure

    from condensation.plot._overview import overview, pictures_of

    sections, listed = [], results if isinstance(results, Sequence) else [results]
    for given in (part for one in listed for part in (one, *getattr(one, "experiments", ()))):
        result = given.history if type(given).__name__ == "Monitor" else given
        if not isinstance(result, Result):
            raise SettingError(f"A report holds results of this package, not {type(result).__name__}.")
        picture = ""
        if pictures_of(result):
            overview(result, figure=Figure()).savefig(png := io.BytesIO(), format="png", dpi=80)
            name, data = html.escape(summary_of(result).title), base64.b64encode(png.getvalue()).decode()
            picture = f'<img alt="{name}" src="data:image/png;base64,{data}">'
        sections.append(f"<section>{summary_of(result).html(whole=True)}{picture}</section>")
    with written(path) as temporary:
        temporary.write_text(_PAGE.format(title=html.escape(title), body="\n".join(sections)), encoding="utf-8")
