"""Random shifts, turns, zooms, crops, mirrorings and colour changes of a whole batch at once."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidl.core import Tensor, rng


@dataclass(frozen=True)
class Augment:
    """Gives each image of a float batch `(N, C, H, W)` its own random affine map.

    An image moves by up to `shift` pixels along each axis, turns by up to `rotate` degrees either
    way, and is zoomed by a factor within `1 ± scale`. `flip` mirrors half of the images: left to
    right if it is True or "horizontal", top to bottom if "vertical", or each by itself if "both".
    `crop` enlarges a random part, with at least `1 - crop` of the area. `jitter` scales brightness,
    contrast and saturation, each within `1 ± jitter`, for pixels from 0 to 1. What comes in from
    beyond the edge is `fill`, and in a mask `mask_fill`. The result is not on the tape.

        DataLoader(train, 128, shuffle=True, transform=Augment(shift=2, rotate=10))
    """

    shift: float = 0
    rotate: float = 0
    scale: float = 0
    flip: bool | str = False
    fill: float = 0
    crop: float = 0
    jitter: float = 0
    mask_fill: int = 0

    def __post_init__(self) -> None:
        bounds = {"shift": math.inf, "rotate": math.inf, "scale": 1, "crop": 1, "jitter": 1}
        for name, bound in bounds.items():
            value = getattr(self, name)
            if not 0 <= value < bound:
                raise ValueError(f"Augment: {name} must lie in [0, {bound}), got {value!r}")
        if self.flip not in (False, True, "horizontal", "vertical", "both"):
            choices = 'False, True, "horizontal", "vertical" or "both"'
            raise ValueError(f"Augment: flip is {choices}, got {self.flip!r}")

    def __call__(self, x: Tensor) -> Tensor:
        return self._sampled(x, *self._draw_positions(x))

    def with_mask(self, x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The images and their masks, `(N, H, W)` or `(N, C, H, W)`. Labels are never blended."""
        rows, columns = self._draw_positions(x)
        if mask.ndim not in (3, 4) or (len(mask), *mask.shape[-2:]) != rows.shape:
            raise ValueError(f"Augment: masks of shape {mask.shape} do not fit images {x.shape}")
        planes = mask.data if mask.ndim == 4 else mask.data[:, None]
        moved = _sample_nearest(x.backend.xp, planes, rows, columns, self.mask_fill)
        return self._sampled(x, rows, columns), Tensor.wrap(moved.reshape(mask.shape))

    def _sampled(self, x: Tensor, rows: Any, columns: Any) -> Tensor:
        images = _jittered(x, self.jitter) if self.jitter else x
        return Tensor.wrap(_sample_bilinear(x.backend.xp, images.data, rows, columns, self.fill))

    def _draw_positions(self, x: Tensor) -> tuple[Any, Any]:
        """The row and the column, both `(N, H, W)`, that each pixel comes from."""
        if not isinstance(x, Tensor) or x.dtype.kind != "f":
            got = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"Augment: expected a float Tensor, got {got}")
        if len(x.shape) != 4:
            raise ValueError(f"Augment: expected a batch (N, C, H, W), got the shape {x.shape}")
        count, _, height, width = x.shape
        dtype = np.promote_types(x.dtype, np.float32)

        # Each output pixel as (row, column, 1), measured from the centre of the image.
        centre = np.array([height - 1, width - 1]) / 2
        grid = np.ones((3, height * width), dtype)
        grid[:2] = np.indices((height, width)).reshape(2, -1) - centre[:, None]
        maps = self._draw_maps(count, centre).astype(dtype).reshape(2 * count, 3)
        positions = x.backend.asarray(maps) @ x.backend.asarray(grid)  # (2 * N, H * W)
        rows, columns = positions.reshape(2, count, height, width)
        return rows, columns

    def _draw_maps(self, count: int, centre: NDArray[Any]) -> NDArray[Any]:
        """(2, N, 3): for each image, the weights that give the position that a pixel comes from."""
        noise = np.random.default_rng(rng.draw_seed()).uniform(-1, 1, (9, count))
        angle = np.radians(self.rotate * noise[0])
        zoom = 1 + self.scale * noise[1]
        flip_x = np.where((self.flip in (True, "horizontal", "both")) & (noise[2] < 0), -1, 1)
        flip_y = np.where((self.flip in ("vertical", "both")) & (noise[8] < 0), -1, 1)
        down, right = self.shift * noise[3:5]
        cos, sin = np.cos(angle) / zoom, np.sin(angle) / zoom
        maps = np.array([[cos * flip_y, -sin * flip_x], [sin * flip_y, cos * flip_x]])  # (2, 2, N)
        offsets = centre[:, None] - maps[:, 0] * down - maps[:, 1] * right
        side = np.sqrt(1 - self.crop * (noise[5] + 1) / 2)  # of the part, over the image's
        if self.crop:
            middle = centre[:, None]
            offsets = middle + (offsets - middle) * side + (1 - side) * middle * noise[6:8]
            maps *= side
        return np.stack([maps[:, 0], maps[:, 1], offsets], axis=-1)


def _jittered(x: Tensor, jitter: float) -> Tensor:
    draw = np.random.default_rng(rng.draw_seed()).uniform
    brightness, contrast, saturation = draw(1 - jitter, 1 + jitter, (3, len(x), 1, 1, 1))
    x = x.detach() * brightness
    grey = x.mean(1, keepdims=True)
    level = grey.mean((2, 3), keepdims=True)
    changed: Tensor = level + (grey + (x - grey) * saturation - level) * contrast
    return changed.clip(0, 1)


def _framed(xp: Any, images: Any, fill: float) -> Any:
    """(N, H + 3, W + 3, C). In this frame a clipped position has all four neighbours."""
    count, channels, height, width = images.shape
    framed = xp.full((count, height + 3, width + 3, channels), fill, images.dtype)
    framed[:, 1:-2, 1:-2] = images.transpose(0, 2, 3, 1)
    return framed


def _sample_nearest(xp: Any, planes: Any, rows: Any, columns: Any, fill: int) -> Any:
    """`planes` (N, C, H, W) at the pixels nearest to the positions (N, H, W)."""
    count, _, height, width = planes.shape
    framed = _framed(xp, planes, fill)
    rows = xp.rint(xp.clip(rows, -1, height)).astype(np.int64) + 1
    columns = xp.rint(xp.clip(columns, -1, width)).astype(np.int64) + 1
    return framed[xp.arange(count)[:, None, None], rows, columns].transpose(0, 3, 1, 2)


def _sample_bilinear(xp: Any, images: Any, rows: Any, columns: Any, fill: float) -> Any:
    """`images` (N, C, H, W) at the fractional positions (N, H, W), which are overwritten."""
    count, channels, height, width = images.shape
    pixels = _framed(xp, images, fill).reshape(-1, channels)
    line = width + 3

    top = xp.floor(xp.clip(rows, -1, height, out=rows))
    left = xp.floor(xp.clip(columns, -1, width, out=columns))
    rows -= top  # now the weight of the lower neighbours
    columns -= left  # and of those to the right
    origins = xp.arange(count) * (height + 3) * line + line + 1  # of each image, in `pixels`
    corner = (top * line + left).astype(origins.dtype)
    corner += origins[:, None, None]

    def neighbour(offset: int) -> Any:
        return pixels[offset:].take(corner, axis=0)  # (N, H, W, C)

    upper = _blend(neighbour(0), neighbour(1), columns)
    lower = _blend(neighbour(line), neighbour(line + 1), columns)
    return _blend(upper, lower, rows).transpose(0, 3, 1, 2)


def _blend(start: Any, end: Any, weight: Any) -> Any:
    """`start + weight * (end - start)`, in the memory of `end`."""
    end -= start
    end *= weight[..., None]
    end += start
    return end
