"""Looking inside a model. All of it builds on the tape's observer hook, and is idle until used."""

from minidl.explain.anomaly import detect_anomaly
from minidl.explain.checkup import health
from minidl.explain.overview import summary
from minidl.explain.recording import Tape

__all__ = ["Tape", "detect_anomaly", "health", "summary"]
