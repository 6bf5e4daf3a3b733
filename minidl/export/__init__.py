"""Writes a model's inference pass as an ONNX file.

`tracing` makes the graph of one pass. `probing` runs several passes, and `steps` compares them to
learn what follows the batch size. `rules` turn each op into nodes, which `graph` collects.
"""

from minidl.export.conversion import to_onnx
from minidl.export.probing import ExportError

__all__ = ["ExportError", "to_onnx"]
