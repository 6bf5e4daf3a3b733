"""Real CuPy without a GPU: its "device memory" is the host's, and g++ builds its kernels.

`runtime.py` replaces CUDA's runtime, `kernels.py` the compiler and the driver, and `libraries.py`
cuBLAS and Thrust. All else is CuPy's own code. This shows nothing about speed, or about threads
that truly run at once. `.ci/cupy` runs Python with it, and `on_path/cupy.py` starts it.
"""

import collections
import dataclasses

CUPY_VERSION = "14.2.0"  # the parts that are replaced are private, and may differ in another


@dataclasses.dataclass
class Device:
    """The state of the pretend GPU, which a test may read and change."""

    is_installed: bool = False
    is_descending: bool = True  # the order in which blocks, and a block's threads, run
    only_the_last_block: bool = False
    # All the work that was queued, by name: kernels, products, sorts, fills and copies.
    launches: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    # "to_device", "to_host", and "wait" for the whole device.
    transfers: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def reset_counts(self):
        self.launches.clear()
        self.transfers.clear()


device = Device()
