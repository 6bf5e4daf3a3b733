from minidl.backend.base import Backend


class NumbaBackend(Backend):
    def __init__(self) -> None:
        raise RuntimeError("this backend is not written yet")
