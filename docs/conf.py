"""Sphinx's settings. The source folder is the project's root, so that the pages' links also work on a git host."""

project = "fabric-compat"
root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CONTRIBUTING.md",
    "CHANGELOG.md",
    "docs/**",
    "tests/conformance/README.md",
    "tests/bridge_cases/README.md",
    "tests/simulated_gpu/README.md",
]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
html_show_copyright = False
html_theme_options = {"page_width": "1200px"}
