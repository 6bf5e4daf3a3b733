"""Interactive pages that show minidl at work. Each is one HTML file that needs no network.

Python computes every number and index map with minidl's own ops. The scripts only display them.
"""

from minidl.explain.pages.layers import model
from minidl.explain.pages.operators import conv, pool, upsample
from minidl.explain.pages.page import Page

__all__ = ["Page", "conv", "model", "pool", "upsample"]
