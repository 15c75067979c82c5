from tenfold import __version__ as release  # noqa: F401

project = "tenfold"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True
myst_heading_anchors = 3
exclude_patterns = ["__pycache__"]
# Types such as "array, shape (m,)" are text, not cross-references.
napoleon_use_param = napoleon_use_rtype = False
# An attribute named "shape" would link to that of any model class.
suppress_warnings = ["ref.python"]
