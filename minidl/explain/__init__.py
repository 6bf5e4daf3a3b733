"""Looking inside a model. All of it builds on the tape's observer hook, and is idle until used."""

from minidl._support.extras import submodules_on_demand
from minidl.explain.anomaly import detect_anomaly
from minidl.explain.health import health
from minidl.explain.summary import summary
from minidl.explain.tape import Tape

__all__ = ["Tape", "detect_anomaly", "health", "summary"]
__getattr__ = submodules_on_demand(__name__)
