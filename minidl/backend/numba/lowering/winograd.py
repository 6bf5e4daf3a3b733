"""Instructions for a convolution and its gradients by Winograd's method, where that pays.

The tiles are transformed to points. For each point, one matrix product then goes from all channels
to all filters. The results are transformed back.

At a stride of 2, the even and odd rows and columns make four phases of the image. Each meets only a
quarter of the kernel's offsets, at a stride of 1. So the phases are like further channels.
"""

import math
from collections.abc import Iterator
from dataclasses import astuple
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from minidl.backend.cpu.threads import get_num_threads
from minidl.backend.numba import tables
from minidl.backend.numba.instructions import Assembler, At, Each, image_size
from minidl.backend.numba.kernels import flat, products, winograd
from minidl.backend.numba.lanes import WIDTH
from minidl.backend.numba.lowering.gemm import tile_shape
from minidl.backend.numba.lowering.weights import accumulator
from minidl.backend.numba.views import View
from minidl.backend.program import Variable
from minidl.core import Array, Window, ceil_div

TILE_COST, WEIGHT_COST = 20, 15  # in multiply-adds, to transform one number of a tile or a weight
BLOCK, PIECE = 64, 64  # the tiles at a time, and the channels and filters of the weights at a time
MOST_BLOCKS = 16  # in an image that one thread takes whole
HEAVY = 1  # weights are heavy if the tiles have at most so many points for each of theirs


def best_side(code: Assembler, window: Window, channels: int, filters: int, share: float) -> int:
    """The side of the tiles that cost least, or 0 if a `share` of the direct product costs less."""
    size, stride = window.kernel_size[0], window.stride[0]
    is_square = (window.kernel_size, window.stride) == ((size, size), (stride, stride))
    has_rest = any(n % stride for n in (size, *window.padding_as_input().input_size))
    if not (code.is_compiled and is_square) or has_rest or max(window.dilation) > 1:
        return 0
    costs = {0: share * code.batch * window.channel_cells * channels * filters}
    for points in [n for n in winograd.POINTS if n > size // stride > 1]:
        side = points - size // stride + 1
        tiles = code.batch * math.prod(ceil_div(n, side) for n in window.output_size)
        products = (tiles + WEIGHT_COST) * stride**2 * channels * filters
        transforms = TILE_COST * tiles * (stride**2 * max(channels, WIDTH) + max(filters, WIDTH))
        costs[side] = points**2 * (products + transforms)
    return min(costs, key=costs.__getitem__)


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

    def at(self, offset: int, step: int) -> "_Planes":
        """From an `offset` on, and a `step` further for each item of an instruction."""
        return self._replace(start=self.start._replace(offset=offset, step=step))


class _Tiling:
    """The tiles of a convolution from `x` to `y`, or of an input's gradient if it `is_back`.

    Usually each thread takes a block of its tiles through all the steps. Weights that outweigh the
    tiles are heavy. Then the threads divide them, and use each piece while it is in cache.
    """

    def __init__(
        self, code: Assembler, x: View, y: View, window: Window, side: int, is_back: bool = False
    ) -> None:
        stride, before = window.stride[0], np.array(window.padding)[:, 0]
        taps, self.cells = window.kernel_size[0] // stride, window.cells
        self.code, self.side, self.taps, self.is_back = code, side, taps, is_back
        self.phases, self.points = stride**2, (side + taps - 1) ** 2
        self.depth, self.width = x.shape[1], y.shape[1]
        if is_back:  # the convolution with the mirrored kernel, which gives all the phases
            grid = -(-(y.shape[2:] + before % stride) // (side * stride))
            self.x = _tiled(x, grid, side, side + taps - 1, 1, taps - 1 - before // stride)
            self.y = _tiled(y, grid, side, side, stride, before % stride)
            self.offsets = _by_phase(np.arange(self.cells), taps, stride)[:, ::-1]
            self.by_x, self.by_y = self.width * self.cells, self.cells  # steps in the weight
        else:
            grid = -(-np.array(y.shape[2:]) // side)
            self.x = _tiled(x, grid, side, side + taps - 1, stride, before)
            self.y = _tiled(y, grid, side, side, 1, 0 * before)
            self.offsets = _by_phase(np.arange(self.cells), taps, stride)
            self.by_x, self.by_y = self.cells, self.depth * self.cells

        self.count = code.batch * self.x.tiles
        per_tile = self.x.phases * self.depth + self.y.phases * self.width
        self.is_heavy = self.count * per_tile <= HEAVY * self.phases * self.depth * self.width
        self.block = self.count if self.is_heavy else BLOCK
        strips = get_num_threads() * ceil_div(self.width, PIECE * get_num_threads())
        self.strip = WIDTH * ceil_div(self.width, strips * WIDTH)
        self.columns, self.piece = Each(self.strip, self.width), ceil_div(PIECE, self.phases)

    def planes(self, rows: int, width: int, memory: Any = None) -> _Planes:
        """Odd numbers of cache lines keep the rows and planes in different sets of the cache."""
        pitch = 16 * (ceil_div(width, 16) | 1)
        step, memory = (rows | 1) * pitch, memory or (lambda size: At(Variable((size,))))
        return _Planes(memory(self.points * step), step, pitch)

    def tile_planes(self) -> list[_Planes]:
        """Room for the points of a block of tiles, of `x` and of `y`."""
        memory = None if self.is_heavy else self.code.scratch
        return [self.planes(self.block * x.phases, x.channels, memory) for x in (self.x, self.y)]

    def blocks(self, threads: int) -> Iterator[tuple[Any, Each]]:
        """The first tile and the tiles of each block. What is emitted for them runs together."""
        tiles, blocks = self.x.tiles, ceil_div(self.x.tiles, BLOCK)
        if self.code.batch == 1 or blocks > MOST_BLOCKS:
            with self.code.together(self.count, threads, most=BLOCK):
                yield At(0, step=1), Each(1)
            return
        images = max(1, min(BLOCK // tiles, self.code.chunk))
        with self.code.together(None, 1, least=images, most=images):
            for first, stop in pairwise(tiles * i // blocks for i in range(blocks + 1)):
                yield first, Each(stop - first)

    def pieces(self) -> Iterator[range]:
        """The channels of `x` in each piece of the weights. The threads divide those of `y`."""
        self.turned = self.code.scratch(self.code.chunks * self.piece * self.cells * self.strip)
        with self.code.together(ceil_div(self.width, self.strip), get_num_threads()):
            for first in range(0, self.depth, self.piece):
                yield range(first, min(first + self.piece, self.depth))

    def transform(self, matrix: str, tiled: _Tiled, planes: _Planes, block: Any, *end: Any) -> None:
        """A `block` of tiles, or else all, to points. With a bias and a ReLU, it goes back."""
        kernel = winograd.transforms(matrix, self.side, self.taps, is_back=int(bool(end)))
        out = tiled.images if end else planes.start
        if block is None:
            block, planes = (At(0, step=1), Each(1)), planes.at(0, tiled.phases * planes.pitch)
        operands = *block, *tiled, *planes, *(end or (None, False))
        self.code.emit(kernel, *operands, writes=[out], items=self.count, work=1 << 30)

    def _as_tiles(self, turned: At) -> _Tiled:
        """A piece `(channels, K, strip)` of the weights. Each channel is an image of one tile."""
        table = self.offsets * self.strip
        return _Tiled(self.columns, turned, self.cells * self.strip, table, 1, self.phases)

    def read_weights(self, weight: View, piece: range, planes: _Planes) -> None:
        """From a piece of the weight `(F, C, K)` to its points."""
        runs = len(piece) if self.is_back else 1  # that are dense in the weight
        steps = np.array([self.by_x, 1, self.by_y, self.cells * self.strip, self.strip, 1])
        block = runs, len(piece) * self.cells // runs, self.columns, steps
        source = At(weight, piece.start * self.by_x, self.strip * self.by_y)
        self.code.emit(flat.permute, *block, source, self.turned, 1, 0, writes=[])
        self.transform("G", self._as_tiles(self.turned), planes, (0, len(piece)))

    def write_weights(self, weight: View, piece: range, totals: list[_Planes]) -> None:
        """The way back, from the points of several `totals`, which are added up."""
        rows = len(piece) * self.cells
        for number, planes in enumerate(totals):
            turned = self.turned._replace(offset=self.turned.offset + number * rows * self.strip)
            self.transform("G", self._as_tiles(turned), planes, (0, len(piece)), None, False)
        block = 1, self.columns, rows, np.array([0, 1, self.strip, 0, self.by_y, 1])
        target = At(weight, piece.start * self.by_x, self.strip * self.by_y)
        operands = *block, self.turned, target, len(totals), rows * self.strip
        self.code.emit(flat.permute, *operands, writes=[weight])

    def multiply(self, piece: range, tiles: Any, x: _Planes, kernels: _Planes, y: _Planes) -> None:
        """The points of `y`, from those of a `piece` of the channels of `x` and of the weights."""
        starts = np.outer(range(self.points), [x.step, kernels.step, y.step])
        starts = starts[:, None] + np.outer(range(self.y.phases), [0, kernels.pitch, y.pitch])
        channels = np.add.outer(piece, x.rows(self.x.phases)).ravel()
        self._product(
            (x.start, x.rows(self.block, self.x.phases), tiles, channels, len(channels)),
            (kernels.start, kernels.rows(len(channels), self.y.phases)),
            (y.start, y.rows(self.block, self.y.phases)),
            starts,
            adds=piece.start > 0,
        )

    def correlate(self, piece: range, tiles: Any, x: _Planes, y: _Planes, kernels: _Planes) -> None:
        """The points of the weights' gradient, with the tiles as the depth."""
        channels = np.add.outer(piece, x.rows(self.phases)).ravel()
        self._product(
            (x.start, channels, len(channels), x.rows(self.block, self.phases), tiles),
            (y.start, y.rows(self.block)),
            (kernels.start, kernels.rows(len(channels))),
            np.outer(range(self.points), [x.step, y.step, kernels.step]),
            adds=not self.is_heavy,
        )

    def _product(self, left: Any, right: Any, out: Any, starts: Array, adds: bool) -> None:
        kernel = products.outer_products(*tile_shape(self.strip if self.is_heavy else self.width))
        width = self.columns if self.is_heavy else self.width
        end = None, products.ADD if adds else products.SET, starts.size // 3, starts
        self.code.emit(kernel, *left, *right, width, *out, *end, writes=out[:1])


def _tiled(x: View, grid: Array, side: int, reach: int, stride: int, before: Array) -> _Tiled:
    """Tiles that lie a `side` apart in each phase, and cover `reach` pixels of it each way."""
    size, steps = (reach * stride,) * 2, (side * stride,) * 2
    window = Window(x.shape[2:], size, steps, tuple((n, 0) for n in before), (1, 1), tuple(grid))
    table = _by_phase(tables.pixels_of_windows(window), reach, stride) * x.shape[1]
    return _Tiled(x.shape[1], x, image_size(x), table, int(grid.prod()), stride**2)


def _by_phase(squares: Array, side: int, stride: int) -> Array:
    """Squares of `side * stride` pixels each way, as a row of `side * side` for each phase."""
    squares = squares.reshape(-1, side, stride, side, stride)
    return squares.transpose(0, 2, 4, 1, 3).reshape(-1, side * side)


def conv(
    code: Assembler, y: View, x: View, weight: View, window: Window, side: int, end: Any = None
) -> None:
    """The convolution with a bias and a ReLU at its `end`. Without those, its input's gradient."""
    tiling, end = _Tiling(code, x, y, window, side, is_back=end is None), end or (None, False)
    if tiling.is_heavy:
        inputs, outputs = tiling.tile_planes()
        tiling.transform("B", tiling.x, inputs, None)
        kernels = tiling.planes(tiling.piece * tiling.phases, tiling.strip, code.scratch)
        for piece in tiling.pieces():
            tiling.read_weights(weight, piece, kernels)
            tiling.multiply(piece, tiling.count, inputs, kernels, outputs.at(0, tiling.strip))
        tiling.transform("A", tiling.y, outputs, None, *end)
    else:
        kernels = tiling.planes(tiling.depth * tiling.phases, tiling.width)
        for piece in tiling.pieces():
            first = piece.start * tiling.phases * kernels.pitch
            tiling.read_weights(weight, piece, kernels.at(first, tiling.strip))
        inputs, outputs = tiling.tile_planes()
        for block in tiling.blocks(get_num_threads()):
            tiling.transform("B", tiling.x, inputs, block)
            tiling.multiply(range(tiling.depth), block[1], inputs, kernels, outputs)
            tiling.transform("A", tiling.y, outputs, block, *end)

    find = tables.windows_by_offset if tiling.is_back else tables.pixels_of_windows
    rows, columns = (find(Window(*[(x[axis],) for x in astuple(window)])) for axis in (0, 1))
    source = Each(1), tiling.depth, x, image_size(x)
    places = rows * x.shape[3], len(rows), columns, len(columns)
    kernel = weight, window.kernel_size[0], tiling.by_x, tiling.by_y
    code.emit(winograd.repair, *source, *places, *kernel, tiling.width, y, *end, writes=[y])


def weight_grad(code: Assembler, out: View, x: View, grad: View, window: Window, side: int) -> None:
    """Unless the weights are heavy, each chunk has totals of its own, which are added last."""
    tiling = _Tiling(code, x, grad, window, side)
    inputs, grads = tiling.tile_planes()
    if tiling.is_heavy:
        tiling.transform("B", tiling.x, inputs, None)
        tiling.transform("A", tiling.y, grads, None)
        kernels = tiling.planes(tiling.piece * tiling.phases, tiling.strip, code.scratch)
        for piece in tiling.pieces():
            tiling.correlate(piece, tiling.count, inputs, grads.at(0, tiling.strip), kernels)
            tiling.write_weights(out, piece, [kernels])
        return
    rows = tiling.depth * tiling.phases
    totals = tiling.planes(rows, tiling.width, lambda n: At(accumulator(code, n), part_step=n))
    for block in tiling.blocks(code.chunks):
        tiling.transform("B", tiling.x, inputs, block)
        tiling.transform("A", tiling.y, grads, block)
        tiling.correlate(range(tiling.depth), block[1], inputs, grads, totals)
    memory, size = totals.start.array, totals.start.part_step
    for piece in tiling.pieces():
        starts = range(piece.start * tiling.phases * totals.pitch, code.chunks * size, size)
        by_chunk = [totals._replace(start=At(memory, i, tiling.strip)) for i in starts]
        tiling.write_weights(out, piece, by_chunk)
