"""Instructions for a convolution and its gradients by Winograd's method, where that pays.

The tiles are transformed to points. For each point, one matrix product then goes from all channels
to all filters. The results are transformed back.

At a stride of 2, the even and odd rows and columns make four phases of the image. Each meets only a
quarter of the kernel's offsets, at a stride of 1. So the phases are like further channels.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, At, Each, image_size
from minidl.backend.numba.kernels import flat, products, winograd
from minidl.backend.numba.kernels.products import ADD, SET
from minidl.backend.numba.lanes import WIDTH
from minidl.backend.numba.lowering.gemm import tile_shape
from minidl.backend.numba.lowering.weights import accumulator
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Array, Window, ceil_div

# In multiply-adds: what it costs to transform one number of a tile, and of a weight
TILE_COST, WEIGHT_COST = 20, 15
BLOCK = 64  # tiles at a time
PIECE = 64  # the channels and the filters of the weights that are transformed at a time
HEAVY = 1
MOST_BLOCKS = 16  # of an image that a thread takes whole


def best_side(code: Assembler, window: Window, channels: int, filters: int, share: float) -> int:
    """The side of the tiles that cost least, or 0 if a `share` of the direct product costs less."""
    if not (code.is_compiled and _suits(window)):
        return 0
    stride, taps = window.stride[0], window.kernel_size[0] // window.stride[0]
    costs = {0: share * code.batch * window.channel_cells * channels * filters}
    for points in [n for n in winograd.POINTS if n > taps > 1]:
        side = points - taps + 1
        tiles = code.batch * math.prod(ceil_div(n, side) for n in window.output_size)
        products = (tiles + WEIGHT_COST) * stride**2 * channels * filters
        transforms = TILE_COST * tiles * (stride**2 * max(channels, WIDTH) + max(filters, WIDTH))
        costs[side] = points**2 * (products + transforms)
    return min(costs, key=costs.__getitem__)


def _suits(window: Window) -> bool:
    """Whether the kernel is square, each phase has as many offsets, and no pixel is left over."""
    size, stride = window.kernel_size[0], window.stride[0]
    is_square = window.kernel_size == (size, size) and window.stride == (stride, stride)
    sides = zip(window.input_size, window.padding, strict=True)
    lengths = [size, *(n + sum(pair) for n, pair in sides)]
    return is_square and max(window.dilation) == 1 and not any(n % stride for n in lengths)


class _Tiled(NamedTuple):
    """Images in tiles. The table has a row of pixels for each phase of each of an image's tiles."""

    channels: Any
    images: Any
    step: int
    table: Array
    tiles: int
    phases: int


class _Planes(NamedTuple):
    """A matrix for each point, a `step` apart. Its rows lie a `pitch` apart."""

    start: At
    step: int
    pitch: int

    def rows(self, count: int, apart: int = 1) -> Array:
        return np.arange(count) * apart * self.pitch

    def channels(self, piece: range, phases: int) -> Array:
        """Where some channels lie in a tile's rows, each in all its phases."""
        return np.add.outer(piece, self.rows(phases)).ravel()

    def in_strips(self, strip: int, row: int = 0) -> "_Planes":
        """From that `row` on, for an instruction whose items are strips of the columns."""
        return self._replace(start=self.start._replace(offset=row * self.pitch, step=strip))


class _Tiling:
    """The tiles of a convolution from `x` to `y`, or of an input's gradient if it `is_back`.

    Usually each thread takes a block of its tiles through all the steps. Weights that outweigh the
    tiles are heavy. Then the threads divide them, and use each piece while it is in cache.
    """

    def __init__(
        self, code: Assembler, x: View, y: View, window: Window, side: int, is_back: bool = False
    ) -> None:
        stride, self.cells = window.stride[0], window.cells
        taps, before = window.kernel_size[0] // stride, np.array(window.padding)[:, 0]
        self.code, self.variant, self.is_back = code, (side, taps), is_back
        self.phases, self.points = stride**2, (side + taps - 1) ** 2
        self.offsets = _by_phase(np.arange(window.cells), taps, stride)
        if is_back:  # the convolution with the mirrored kernel, which gives all the phases
            grid = -(-(y.shape[2:] + before % stride) // (side * stride))
            self.x = _tiled(x, grid, side, side + taps - 1, 1, taps - 1 - before // stride)
            self.y = _tiled(y, grid, side, side, stride, before % stride)
            self.offsets = self.offsets[:, ::-1]
            self.weight_steps = y.shape[1] * window.cells, window.cells
        else:
            grid = -(-np.array(y.shape[2:]) // side)
            self.x = _tiled(x, grid, side, side + taps - 1, stride, before)
            self.y = _tiled(y, grid, side, side, 1, 0 * before)
            self.weight_steps = window.cells, x.shape[1] * window.cells

        self.depth, self.width, self.count = x.shape[1], y.shape[1], code.batch * self.x.tiles
        weights = self.phases * self.depth * self.width
        per_tile = self.x.phases * self.depth + self.y.phases * self.width
        self.is_heavy = self.count * per_tile <= HEAVY * weights
        self.block = self.count if self.is_heavy else BLOCK
        strips = get_num_threads() * ceil_div(self.width, PIECE * get_num_threads())
        self.strip = WIDTH * ceil_div(self.width, strips * WIDTH)
        self.columns, self.piece = Each(self.strip, self.width), ceil_div(PIECE, self.phases)

    def planes(self, rows: int, width: int, memory: Callable[[int], At]) -> _Planes:
        """Odd numbers of cache lines keep the rows and planes in different sets of the cache."""
        pitch = 16 * (ceil_div(width, 16) | 1)
        return _Planes(memory(self.points * (rows | 1) * pitch), (rows | 1) * pitch, pitch)

    def tile_planes(self) -> list[_Planes]:
        """Room for the points of a block of tiles, of `x` and of `y`."""
        memory = _shared if self.is_heavy else self.code.scratch
        return [self.planes(self.block * x.phases, x.channels, memory) for x in (self.x, self.y)]

    def blocks(self, threads: int) -> Iterator[tuple[Any, Each]]:
        """The first tile and the tiles of each block. What is emitted for them runs together."""
        tiles, blocks = self.x.tiles, ceil_div(self.x.tiles, self.block)
        if self.code.batch == 1 or blocks > MOST_BLOCKS:
            with self.code.together(self.count, threads, most=self.block):
                yield At(0, step=1), Each(1)
            return
        images = max(1, min(self.block // tiles, self.code.chunk))
        with self.code.together(None, 1, least=images, most=images):
            for first, stop in itertools.pairwise(tiles * i // blocks for i in range(blocks + 1)):
                yield first, Each(stop - first)

    def pieces(self) -> Iterator[range]:
        """The channels of `x` in each piece of the weights. The threads divide those of `y`."""
        with self.code.together(ceil_div(self.width, self.strip), get_num_threads()):
            for first in range(0, self.depth, self.piece):
                yield range(first, min(first + self.piece, self.depth))

    def transform(self, matrix: str, tiled: _Tiled, planes: _Planes, block: Any, *end: Any) -> None:
        """A `block` of tiles, or else all, to points. With a bias and a ReLU, it goes back."""
        kernel = winograd.transforms(matrix, *self.variant, is_back=int(bool(end)))
        out = tiled.images if end else planes.start
        if block is None:
            block = At(0, step=1), Each(1)
            planes = planes.in_strips(tiled.phases * planes.pitch)
        operands = *block, *tiled, *planes, *(end or (None, False))
        self.code.emit(kernel, *operands, writes=[out], items=self.count, work=1 << 30)

    def transform_weights(self, piece: range, cells: At, planes: _Planes, *end: Any) -> None:
        """Each channel's `(K, strip)` is like an image of one tile."""
        step, table = self.cells * self.strip, self.offsets * self.strip
        tiled = _Tiled(self.columns, cells, step, table, 1, self.phases)
        self.transform("G", tiled, planes, (0, len(piece)), *end)

    def turn(self, weight: View, piece: range, cells: At, chunks: int = 0) -> None:
        """Copy a piece of `(F, C, K)` to `(piece, K, strip)`. Given `chunks`, add those, back."""
        strip, rows = self.strip, len(piece) * self.cells
        by_x, by_y = self.weight_steps
        raw = At(weight, piece.start * by_x, strip * by_y)
        if self.is_back:
            steps = [by_x, 1, by_y, self.cells * strip, strip, 1]
            block: Any = len(piece), self.cells, self.columns, np.array(steps), raw, cells, 1
        elif chunks:
            block = 1, self.columns, rows, np.array([0, 1, strip, 0, by_y, 1]), cells, raw, chunks
        else:
            block = 1, rows, self.columns, np.array([0, 1, by_y, 0, strip, 1]), raw, cells, 1
        self.code.emit(flat.permute, *block, rows * strip, writes=[weight if chunks else cells])

    def multiply(self, piece: range, tiles: Any, *planes: _Planes, width: Any, mode: int) -> None:
        """The points of `y`, from those of a `piece` of `x` and of the weights."""
        x, kernels, y = planes
        starts = np.outer(range(self.points), [x.step, kernels.step, y.step])
        starts = starts[:, None] + np.outer(range(self.y.phases), [0, kernels.pitch, y.pitch])
        depth = len(piece) * self.x.phases
        self.code.emit(
            products.outer_products(*tile_shape(self.strip if self.is_heavy else self.width)),
            *(x.start, x.rows(self.block, self.x.phases), tiles),
            *(x.channels(piece, self.x.phases), depth),
            *(kernels.start, kernels.rows(depth, self.y.phases), width),
            *(y.start, y.rows(self.block, self.y.phases), None, mode, starts.size // 3, starts),
            writes=[y.start],
        )

    def correlate(self, piece: range, tiles: Any, *planes: _Planes, width: Any, mode: int) -> None:
        """The points of the weights' gradient, with the tiles as the depth."""
        x, y, kernels = planes
        starts = np.outer(range(self.points), [x.step, y.step, kernels.step])
        rows = len(piece) * self.phases
        self.code.emit(
            products.outer_products(*tile_shape(self.strip if self.is_heavy else self.width)),
            *(
                x.start,
                x.channels(piece, self.phases),
                rows,
                x.rows(self.block, self.phases),
                tiles,
            ),
            *(y.start, y.rows(self.block), width),
            *(kernels.start, kernels.rows(rows), None, mode, self.points, starts),
            writes=[kernels.start],
        )


def _shared(size: int) -> At:
    return At(Variable((size,)))


def _tiled(x: View, grid: Array, side: int, reach: int, stride: int, before: Array) -> _Tiled:
    """Tiles that lie a `side` apart in each phase, and cover `reach` pixels of it each way."""
    size, steps = (reach * stride,) * 2, (side * stride,) * 2
    padding = tuple((n, 0) for n in before)
    window = Window(x.shape[2:], size, steps, padding, (1, 1), tuple(grid))
    table = _by_phase(tables.pixels_of_windows(window), reach, stride) * x.shape[1]
    return _Tiled(x.shape[1], x, image_size(x), table, int(grid.prod()), stride**2)


def _by_phase(squares: Array, side: int, stride: int) -> Array:
    """Squares of `side * stride` pixels each way, as a row of `side * side` for each phase."""
    squares = squares.reshape(-1, side, stride, side, stride)
    return squares.transpose(0, 2, 4, 1, 3).reshape(-1, side * side)


def conv(
    code: Assembler,
    y: View,
    x: View,
    weight: View,
    window: Window,
    side: int,
    is_back: bool,
    end: tuple[Any, bool] = (None, False),
) -> None:
    """The convolution, and at its `end` a bias and a ReLU. Or else its input's gradient."""
    tiling = _Tiling(code, x, y, window, side, is_back)
    strip, cells_size = tiling.strip, tiling.piece * window.cells * tiling.strip
    if tiling.is_heavy:
        inputs, outputs = tiling.tile_planes()
        tiling.transform("B", tiling.x, inputs, None)
        cells = code.scratch(cells_size)
        kernels = tiling.planes(tiling.piece * tiling.phases, strip, code.scratch)
        for piece in tiling.pieces():
            tiling.turn(weight, piece, cells)
            tiling.transform_weights(piece, cells, kernels)
            planes, mode = (inputs, kernels, outputs.in_strips(strip)), ADD if piece.start else SET
            tiling.multiply(piece, tiling.count, *planes, width=tiling.columns, mode=mode)
        tiling.transform("A", tiling.y, outputs, None, *end)
    else:
        cells = code.scratch(cells_size)
        kernels = tiling.planes(tiling.depth * tiling.phases, tiling.width, _shared)
        for piece in tiling.pieces():
            tiling.turn(weight, piece, cells)
            rows = kernels.in_strips(strip, piece.start * tiling.phases)
            tiling.transform_weights(piece, cells, rows)
        inputs, outputs = tiling.tile_planes()
        for block in tiling.blocks(get_num_threads()):
            tiling.transform("B", tiling.x, inputs, block)
            planes = inputs, kernels, outputs
            tiling.multiply(range(tiling.depth), block[1], *planes, width=tiling.width, mode=SET)
            tiling.transform("A", tiling.y, outputs, block, *end)

    find = tables.windows_by_offset if is_back else tables.pixels_of_windows
    rows, columns = (find(Window(*[(x[axis],) for x in astuple(window)])) for axis in (0, 1))
    code.emit(
        winograd.repair,
        *(Each(1), tiling.depth, x, image_size(x), rows * x.shape[3], len(rows)),
        *(columns, len(columns), weight, window.kernel_size[0], *tiling.weight_steps),
        *(tiling.width, y, *end),
        writes=[y],
    )


def weight_grad(code: Assembler, out: View, x: View, grad: View, window: Window, side: int) -> None:
    """Unless the weights are heavy, each chunk has totals of its own, which are added last."""
    tiling = _Tiling(code, x, grad, window, side)
    strip, cells_size = tiling.strip, tiling.piece * window.cells * tiling.strip
    if tiling.is_heavy:
        inputs, grads = tiling.tile_planes()
        tiling.transform("B", tiling.x, inputs, None)
        tiling.transform("A", tiling.y, grads, None)
        cells = code.scratch(cells_size)
        kernels = tiling.planes(tiling.piece * tiling.phases, strip, code.scratch)
        for piece in tiling.pieces():
            planes = inputs, grads.in_strips(strip), kernels
            tiling.correlate(piece, tiling.count, *planes, width=tiling.columns, mode=SET)
            tiling.transform_weights(piece, cells, kernels, None, False)
            tiling.turn(out, piece, cells, chunks=1)
        return

    rows = tiling.depth * tiling.phases
    totals = tiling.planes(rows, tiling.width, lambda n: At(accumulator(code, n), part_step=n))
    inputs, grads = tiling.tile_planes()
    for block in tiling.blocks(code.chunks):
        tiling.transform("B", tiling.x, inputs, block)
        tiling.transform("A", tiling.y, grads, block)
        planes = inputs, grads, totals
        tiling.correlate(range(tiling.depth), block[1], *planes, width=tiling.width, mode=ADD)
    cells, total = code.scratch(code.chunks * cells_size), totals.start
    for piece in tiling.pieces():
        for chunk in range(code.chunks):
            start = chunk * total.part_step + piece.start * tiling.phases * totals.pitch
            own = cells._replace(offset=chunk * len(piece) * window.cells * strip)
            planes = totals._replace(start=At(total.array, start, strip))
            tiling.transform_weights(piece, own, planes, None, False)
        tiling.turn(out, piece, cells, code.chunks)
