"""A forward pass as a graph that can be read: the tracer, and the snapshot that undoes a trial."""

from minidl.graph.snapshot import snapshot
from minidl.graph.tracer import Tracer, Value

__all__ = ["Tracer", "Value", "snapshot"]
