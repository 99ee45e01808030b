"""The web page at `/`. `static/` has its files, and `main.js` there says how they fit together."""

from .files import FILE_ROUTES, is_public
from .live import LiveRoute

__all__ = ["FILE_ROUTES", "LiveRoute", "is_public"]
