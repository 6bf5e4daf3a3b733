"""Looking inside a model. All of it builds on the tape's observer hook, and is idle until used."""

from minidl.explain.recording import Tape

__all__ = ["Tape"]
