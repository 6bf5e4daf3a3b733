from minidl.backend.base import Backend


class NumpyBackend(Backend):
    name = "numpy"
