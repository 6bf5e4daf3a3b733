"""Solution 12: augmentation, by moving each image a little."""

import numpy as np

from minidl.backend import Array


def shift(images: Array, moves: Array) -> Array:
    """New images `(N, C, H, W)` of the same dtype, each moved by its own `(down, right)`.

    `moves` is `(N, 2)`, and holds whole numbers. They may be zero or negative, and are smaller than
    `H` and `W` in size. What leaves the image is lost, and what comes in is 0.
    """
    H, W = images.shape[2:]
    padded = np.pad(images, [(0, 0), (0, 0), (H, H), (W, W)])
    shifted = np.zeros_like(images)
    for n, (down, right) in enumerate(moves):
        top, left = H - down, W - right  # to move the picture down, cut the frame out higher up
        shifted[n] = padded[n, :, top : top + H, left : left + W]
    return shifted
