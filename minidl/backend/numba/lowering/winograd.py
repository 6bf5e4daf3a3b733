"""Instructions for a 3 x 3 convolution and its gradients by Winograd's method, where that pays.

The tiles are transformed to points. For each point, one matrix product then goes from all channels
to all filters. The results are transformed back.
"""

import math
from typing import Any

import numpy as np

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, At, Each, Partial, image_size
from minidl.backend.numba.kernels import flat, products, winograd
from minidl.backend.numba.lowering.gemm import tile_shape
from minidl.backend.numba.lowering.weights import permuted
from minidl.backend.program import Variable
from minidl.core import Window, ceil_div

# In multiply-adds: what it costs to transform one number of a tile, and of a weight
TILE_COST, WEIGHT_COST = 20, 30
CACHED_WEIGHTS = 1 << 18
BLOCKS = 24, 96
GAP = 16  # floats between two planes, so that they do not compete for one set of the cache
FIRST = At(None, step=1)  # the number of the first item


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

    Usually each takes a block of tiles through all the steps. If the weights outweigh the tiles,
    all tiles go through one step at a time, and the threads divide the points of the product.
    """

    def __init__(
        self, code: Assembler, x: Variable, y: Variable, window: Window, side: int, parts: int
    ) -> None:
        self.code, self.x, self.y, self.side, self.points = code, x, y, side, (side + 2) ** 2
        self.channels, self.filters = x.shape[1], y.shape[1]
        grid, steps = tuple(ceil_div(n, side) for n in window.output_size), (side, side)
        read = Window(x.shape[2:], (side + 2,) * 2, steps, window.padding, (1, 1), grid)
        written = Window(y.shape[2:], steps, steps, ((0, 0),) * 2, (1, 1), grid)
        self.x_table = tables.pixels_of_windows(read) * self.channels
        self.y_table = tables.pixels_of_windows(written) * self.filters
        self.count, weights = code.batch * math.prod(grid), self.channels * self.filters
        self.is_at_once = self.count * (self.channels + self.filters) <= 2 * parts * weights
        self.parts = 1 if self.is_at_once else min(parts, self.count)
        block = BLOCKS[self.points * weights > CACHED_WEIGHTS]
        self.block = self.count if self.is_at_once else min(block, self.count)

    def planes(self, width: int) -> tuple[At, int]:
        """Room for a block's points in each thread, and the step from one point to the next."""
        step = self.block * width + GAP
        size = self.points * step
        if self.is_at_once:
            return At(Variable((size,)), step=width), step
        return At(Variable((self.parts * size,)), part_step=size), step

    def transform(self, name: str, x: Variable, table: Any, *end: Any) -> tuple[At, int]:
        """The points of `x`. Given planes, a bias and a ReLU, it goes back from those to `x`."""
        planes, step, *epilogue = end or (*self.planes(x.shape[1]), None, False)
        kernel = winograd.transforms(f"{name}{self.side}", int(bool(end)))
        operands = x.shape[1], x, image_size(x), table, len(table), planes, step, *epilogue
        self.emit(kernel, *operands, writes=x if end else planes.array)
        return planes, step

    def emit(self, kernel: Any, *operands: Any, writes: Variable) -> None:
        """An instruction on a range of tiles."""
        options: Any = {"items": self.count, "work": self.count * self.points * self.channels}
        self.code.emit(kernel, FIRST, Each(1), *operands, writes=[writes], **options)

    def multiply(self, *operands: Any, steps: list[int]) -> None:
        """A product for each point, whose three matrices lie `steps` after the last point's."""
        starts, width, out = np.outer(range(self.points), steps), operands[7], operands[8].array
        stack: Any = self.points, starts
        if self.is_at_once:
            operands = tuple(x._replace(step=0) if isinstance(x, At) else x for x in operands)
            stack = Each(1), At(starts, step=3)
        kernel, work = products.outer_products(*tile_shape(width)), 1 << 30
        self.code.emit(kernel, *operands, *stack, writes=[out], items=self.points, work=work)

    def finish(self, count: int) -> None:
        """The last `count` instructions were the steps."""
        if not self.is_at_once:
            self.code.chain(count, self.count, self.parts, self.block)


def conv(
    code: Assembler, y: Variable, x: Variable, weight: Variable, window: Window, *options: Any
) -> None:
    """`weight` is `(C, 9, F)`. The options: a tile's side, whether to mirror, a bias and a ReLU."""
    side, is_mirrored, *epilogue = options
    tiles = _Tiles(code, x, y, window, side, get_num_threads())
    channels, filters = tiles.channels, tiles.filters
    offsets = np.arange(9)[:: -1 if is_mirrored else 1] * filters
    kernels = Variable((tiles.points, channels * filters + GAP))
    _transform_weights(code, f"G{side}", 0, weight, offsets, kernels, filters)

    inputs, input_step = tiles.transform("B", x, tiles.x_table)
    outputs, output_step = tiles.planes(filters)
    rows, depth = np.arange(tiles.block), np.arange(channels)
    tiles.multiply(
        *(inputs, rows * channels, tiles.block if tiles.is_at_once else Each(1), depth, channels),
        *(kernels, depth * filters, filters, outputs, rows * filters, None, products.SET),
        steps=[input_step, kernels.shape[1], output_step],
    )
    tiles.transform("A", y, tiles.y_table, outputs, output_step, *epilogue)
    sizes = np.array([side, len(tiles.x_table), channels, filters, image_size(x), image_size(y)])
    operands = sizes, x, tiles.x_table, weight, offsets, y, tiles.y_table, *epilogue
    tiles.emit(winograd.repair, *operands, writes=y)
    tiles.finish(4)


def conv_weight_grad(
    code: Assembler, weight: Variable, x: Variable, grad: Variable, window: Window, side: int
) -> None:
    """The tiles are the depth. Each point's total for each thread is transformed back."""
    tiles = _Tiles(code, x, grad, window, side, code.chunks)
    channels, filters, size = tiles.channels, tiles.filters, tiles.channels * tiles.filters
    totals = Variable((tiles.points, tiles.parts * size + GAP))
    if not tiles.is_at_once:
        planes = Each(totals.shape[1]), At(totals, step=totals.shape[1])
        code.emit(flat.clear, *planes, writes=[totals], items=tiles.points, work=totals.size)

    inputs, input_step = tiles.transform("B", x, tiles.x_table)
    grads, grad_step = tiles.transform("A", grad, tiles.y_table)
    rows, depth = np.arange(channels), np.arange(tiles.block)
    tiles.multiply(
        *(inputs, rows, channels, depth * channels, tiles.block if tiles.is_at_once else Each(1)),
        *(grads, depth * filters, filters, At(totals, part_step=size * (tiles.parts > 1))),
        *(rows * filters, None, products.SET if tiles.is_at_once else products.ADD),
        steps=[input_step, grad_step, totals.shape[1]],
    )
    tiles.finish(3)
    parts = Variable((9 * size,)) if tiles.is_at_once else Partial((9 * size,))
    _transform_weights(code, f"G{side}", 1, parts, np.arange(9) * filters, totals, filters)
    permuted(code, parts, (channels, 9, filters), (2, 0, 1), weight)


def _transform_weights(
    code: Assembler, name: str, is_back: int, weight: Variable, *others: Any
) -> None:
    """Each channel's `(9, F)` is like an image of one tile."""
    offsets, planes, filters = others
    code.emit(
        winograd.transforms(name, is_back),
        *(FIRST, Each(1), filters, weight, 9 * filters, offsets, 1),
        *(At(planes, step=filters), planes.shape[1], None, False),
        writes=[weight if is_back else planes],
        items=(planes.shape[1] - GAP) // filters,
        work=planes.size,
    )
