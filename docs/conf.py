"""Settings for Sphinx. `make docs` builds the manual and the reference into out/manual."""

import importlib.metadata

project = "condensation"
release = importlib.metadata.version(project)
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.mathjax"]
myst_heading_anchors = 3
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_preserve_defaults = True
html_show_copyright = False
html_theme_options = {"page_width": "1150px"}
