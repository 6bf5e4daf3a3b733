"""The one source of randomness. It lives on the host, so a seed means the same on every backend."""

from __future__ import annotations

import functools
import numbers
from typing import Any

import numpy as np

from minidl._support.forking import fork_safe


@functools.cache  # made on first use, because importing numpy.random takes time
def generator() -> np.random.Generator:
    """The generator behind initial weights, shuffling, dropout and augmentation."""
    made = np.random.default_rng()
    fork_safe(made.bit_generator.lock)
    return made


def manual_seed(seed: int) -> None:
    """Make every later random draw repeatable. NumPy's global generator is left alone."""
    if not isinstance(seed, numbers.Integral) or seed < 0:
        raise ValueError(f"manual_seed: the seed must be an integer of 0 or more, got {seed!r}")
    generator().bit_generator.state = np.random.PCG64(seed).state


def draw_seed() -> int:
    """One draw from which a batch order, a dropout mask or an augmentation is derived."""
    return int(generator().integers(2**63))


def get_rng_state() -> dict[str, Any]:
    """The random state, as a dict that JSON can hold."""
    return dict(generator().bit_generator.state)


def set_rng_state(state: dict[str, Any]) -> None:
    """Go back to a state from `get_rng_state`."""
    generator().bit_generator.state = state
