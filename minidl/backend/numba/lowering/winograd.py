"""Instructions for a 3 x 3 convolution and its gradients by Winograd's method, where that pays.

The tiles are transformed to points. For each point, one matrix product then goes from all channels
to all filters. The results are transformed back.
"""

import math
from collections import namedtuple
from typing import Any

import numpy as np

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, At, Each, Partial, image_size
from minidl.backend.numba.kernels import flat, products, winograd
from minidl.backend.numba.lowering.gemm import tile_shape
from minidl.backend.numba.lowering.weights import permuted
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Window, ceil_div

# In multiply-adds: what it costs to transform one number of a tile, and of a weight
TILE_COST, WEIGHT_COST = 45, 30
CACHED_WEIGHTS, BLOCKS = 1 << 18, (24, 48)  # tiles at a time, with fewer weights and with more
GAP = 16  # floats between two planes, so that they do not compete for one set of the cache
Planes = tuple[At, int]  # a matrix for each point, and the step from one to the next
_Tiled = namedtuple("_Tiled", "channels images step table tiles")  # as the kernels take it


def best_side(code: Assembler, window: Window, channels: int, filters: int, share: float) -> int:
    """The side of the tiles that cost least, or 0 if a `share` of the direct product costs less."""
    is_usual = window.kernel_size == (3, 3) and window.stride == window.dilation == (1, 1)
    if not (code.is_compiled and is_usual and max(map(max, window.padding)) <= 2):
        return 0
    costs = {0: share * code.batch * math.prod(window.output_size) * 9 * channels * filters}
    for side in winograd.POINTS:
        tiles = code.batch * math.prod(ceil_div(n, side) for n in window.output_size)
        products = (tiles + WEIGHT_COST) * channels * filters
        costs[side] = (side + 2) ** 2 * (products + TILE_COST * tiles * (channels + filters))
    return min(costs, key=costs.__getitem__)


class _Tiles:
    """The tiles of a convolution from `x` to `y`, and how the threads share them.

    Usually each thread takes a block of tiles through all the steps. If the weights outweigh the
    tiles, all tiles go through one step at a time, and the threads divide the product's points.
    """

    def __init__(self, code: Assembler, x: View, y: View, window: Window, *choices: int) -> None:
        side, threads = choices
        self.code, self.side, self.points = code, side, (side + 2) ** 2
        grid, steps = tuple(ceil_div(n, side) for n in window.output_size), (side, side)
        read = Window(x.shape[2:], (side + 2,) * 2, steps, window.padding, (1, 1), grid)
        written = Window(y.shape[2:], steps, steps, ((0, 0),) * 2, (1, 1), grid)
        self.x, self.y = _tiled(x, read), _tiled(y, written)
        self.count, weights = code.batch * math.prod(grid), x.shape[1] * y.shape[1]
        self.is_at_once = self.count * (x.shape[1] + y.shape[1]) <= 2 * threads * weights
        self.parts = 1 if self.is_at_once else min(threads, self.count)
        block = BLOCKS[self.points * weights > CACHED_WEIGHTS]
        self.block = self.count if self.is_at_once else min(block, self.count)
        self.rows = self.count if self.is_at_once else Each(1)  # of a plane, in one product

    def planes(self, width: int) -> Planes:
        """Room for a block's points in each thread."""
        step = self.block * width + GAP
        memory = Variable((self.parts, self.points, step))
        part_step = self.points * step
        return At(memory, step=width) if self.is_at_once else At(memory, part_step=part_step), step

    def transform(self, matrix: str, tiled: _Tiled, planes: Planes, *epilogue: Any) -> None:
        """From pixels to points. With an `epilogue` of a bias and a ReLU, it goes back."""
        kernel = winograd.transforms(f"{matrix}{self.side}", int(bool(epilogue)))
        out = tiled.images if epilogue else planes[0].array
        _emit(self.code, self.count, kernel, out, *tiled, *planes, *epilogue or (None, False))

    def multiply(self, *matrices: tuple[Any, ...], mode: int) -> None:
        """A product for each point. Each matrix is its planes, and then the product's operands."""
        starts = np.outer(range(self.points), [step for (_, step), *_ in matrices])
        stack = (Each(1), At(starts, step=3)) if self.is_at_once else (self.points, starts)
        a, b, out = ([at._replace(step=0), *others] for (at, _), *others in matrices)
        kernel = products.outer_products(*tile_shape(b[-1]))
        operands = *a, *b, *out, None, mode, *stack
        self.code.emit(kernel, *operands, writes=[out[0].array], items=self.points, work=1 << 30)

    def finish(self, steps: int) -> None:
        """The last instructions were the `steps`."""
        if not self.is_at_once:
            self.code.chain(steps, self.count, self.parts, self.block)


def _tiled(x: Variable, window: Window) -> _Tiled:
    table = tables.pixels_of_windows(window) * x.shape[1]
    return _Tiled(x.shape[1], x, image_size(x), table, len(table))


def _emit(code: Assembler, tiles: int, kernel: Any, out: Variable, *operands: Any) -> None:
    first, count = At(None, step=1), Each(1)
    code.emit(kernel, first, count, *operands, writes=[out], items=tiles, work=out.size)


def _transform_weights(
    code: Assembler, side: int, weight: Variable, planes: Variable, filters: int, is_back: int
) -> None:
    """Each channel's `(9, F)` is like an image of one tile."""
    tiled = _Tiled(filters, weight, 9 * filters, np.arange(9) * filters, 1)
    operands = *tiled, At(planes, step=filters), planes.shape[1], None, False
    kernel, out = winograd.transforms(f"G{side}", is_back), weight if is_back else planes
    _emit(code, (planes.shape[1] - GAP) // filters, kernel, out, *operands)


def conv(code: Assembler, y: View, x: View, weight: Any, window: Window, *options: Any) -> None:
    """`weight` is `(C, 9, F)`. The options: a tile's side, whether to mirror, a bias and a ReLU."""
    (side, is_mirrored, *epilogue), channels, filters = options, x.shape[1], y.shape[1]
    tiles = _Tiles(code, x, y, window, side, get_num_threads())
    step = -1 if is_mirrored else 1  # to mirror the tiles is to mirror the kernel
    source, target = (each._replace(table=each.table[:, ::step]) for each in (tiles.x, tiles.y))
    kernels = Variable((tiles.points, channels * filters + GAP))
    _transform_weights(code, side, weight, kernels, filters, is_back=0)

    inputs, outputs = tiles.planes(channels), tiles.planes(filters)
    rows, depth = np.arange(tiles.block), np.arange(channels)
    tiles.transform("B", source, inputs)
    tiles.multiply(
        (inputs, rows * channels, tiles.rows, depth, channels),
        ((At(kernels), kernels.shape[1]), depth * filters, filters),
        (outputs, rows * filters),
        mode=products.SET,
    )
    tiles.transform("A", target, outputs, *epilogue)
    _emit(code, tiles.count, winograd.repair, y, *source, *target, side, weight, *epilogue)
    tiles.finish(4)


def weight_grad(code: Assembler, out: View, x: View, grad: View, window: Window, side: int) -> None:
    """The tiles are the depth. Each thread's totals are transformed back, and then added."""
    tiles = _Tiles(code, x, grad, window, side, code.chunks)
    channels, filters, size = x.shape[1], grad.shape[1], x.shape[1] * grad.shape[1]
    totals = Variable((tiles.points, tiles.parts * size + GAP))
    if not tiles.is_at_once:
        planes = Each(totals.shape[1]), At(totals, step=totals.shape[1])
        code.emit(flat.clear, *planes, writes=[totals], items=tiles.points, work=totals.size)

    inputs, grads = tiles.planes(channels), tiles.planes(filters)
    rows, depth = np.arange(channels), np.arange(tiles.block)
    tiles.transform("B", tiles.x, inputs)
    tiles.transform("A", tiles.y, grads)
    tiles.multiply(
        (inputs, rows, channels, depth * channels, tiles.rows),
        (grads, depth * filters, filters),
        ((At(totals, part_step=size * (tiles.parts > 1)), totals.shape[1]), rows * filters),
        mode=products.SET if tiles.is_at_once else products.ADD,
    )
    tiles.finish(3)
    parts = Variable((9 * size,)) if tiles.is_at_once else Partial((9 * size,))
    _transform_weights(code, side, parts, totals, filters, is_back=1)
    permuted(code, parts, (channels, 9, filters), (2, 0, 1), out)
