import pytest

import minidl

PLANNING = [name for name in ("numpy", "numba") if name in minidl.available_backends()]


@pytest.fixture(params=PLANNING, autouse=True)
def planning(request):
    """Each test runs on each backend that makes plans."""
    minidl.set_backend(request.param)
    return request.param
