"""Writes a model's inference pass as an ONNX file.

`probing` traces several passes, and `alignment` compares them to learn what follows the batch size.
`rules` turn each op into nodes, which `graph` collects. `conversion` calls them in that order.
"""

from minidl.export.conversion import to_onnx
from minidl.export.probing import ExportError

__all__ = ["ExportError", "to_onnx"]
