"""The page's files, and those of its plotting library, which come from the installed Bokeh."""

import hashlib
from importlib.metadata import distribution
from importlib.resources import files
from pathlib import Path, PurePath

_BOKEH_FOLDER, _BOKEH_SCRIPTS = "bokeh/server/static/js", ("bokeh.min.js", "bokeh-api.min.js")
CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


def read_page() -> dict[str, bytes]:
    """By name. They are read at the start, so that they still match this daemon after an upgrade."""
    own = (files("ingestd.service.dashboard") / "page").iterdir()
    page = {file.name: file.read_bytes() for file in own if PurePath(file.name).suffix in CONTENT_TYPES}
    # Importing Bokeh would take a second, and none of its Python is needed.
    folder = Path(str(distribution("bokeh").locate_file(_BOKEH_FOLDER)))
    return page | {name: (folder / name).read_bytes() for name in _BOKEH_SCRIPTS}


def version_of(page: dict[str, bytes]) -> str:
    return hashlib.sha256(b"".join(page[name] for name in sorted(page))).hexdigest()[:12]
