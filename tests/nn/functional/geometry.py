"""Hypothesis strategies for window geometry, and images in every memory order."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import minidl

FORMATS = st.sampled_from(["NCHW", "NHWC"])
CHANNELS = st.sampled_from([1, 2, 3, 8, 17])
BATCHES = st.sampled_from([2, 1, 3, 2, 0])
LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "gapped": lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
    "channels-moved": lambda x: np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1),
}


@dataclass
class Geometry:
    size: tuple
    kernel: tuple
    stride: tuple
    padding: tuple | str
    dilation: tuple

    @property
    def rank(self):
        return len(self.size)

    @property
    def options(self):
        return {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}

    @property
    def spans(self):
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]

    @property
    def pairs(self):
        """The padding as `(before, after)` pairs. "same" follows TensorFlow's rule."""
        if self.padding != "same":
            return self.padding
        axes = zip(self.size, self.spans, self.stride, strict=True)
        totals = [max(span - (n % step or step), 0) for n, span, step in axes]
        return tuple((total // 2, total - total // 2) for total in totals)


def sizes(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


@st.composite
def geometries(draw, pooling=False, even=False, dilated=True):
    """A geometry in which a window fits. With `pooling`, each window holds a real cell.

    `even` keeps to the padding that PyTorch's pools take: equal sides, up to half the kernel.
    """
    rank = draw(st.sampled_from([2, 1, 2, 3]))
    kernel = draw(sizes(rank, 1, 6 - rank))
    stride = draw(sizes(rank, 1, 4))
    dilation = draw(sizes(rank, 1, 3 if dilated else 1))
    size, padding = [], []
    for k, d in zip(kernel, dilation, strict=True):
        span = (k - 1) * d + 1
        most = k // 2 if even else span - 1 if pooling else span + 1
        before = draw(st.integers(0, most))
        after = before if even else draw(st.integers(0, most))
        least = max(span - before - after, d if pooling else 1)
        size.append(least + draw(st.integers(0, 12 // rank - 1)))
        padding.append((before, after))
    is_same = not even and draw(st.integers(0, 4)) == 4
    return Geometry(tuple(size), kernel, stride, "same" if is_same else tuple(padding), dilation)


@dataclass
class Batch:
    """How a batch of images is presented. Tests think in `(N, C, *size)`; this translates."""

    count: int
    channels: int
    data_format: str
    layout: str

    def values(self, size, channels=None, seed=0):
        shape = self.count, channels or self.channels, *size
        return np.random.default_rng(seed).standard_normal(shape)

    def tensor(self, array):
        """`array` as a leaf in this format and memory order."""
        array = np.moveaxis(array, 1, -1) if self.data_format == "NHWC" else array
        if minidl.get_backend().device == "cpu":
            x = minidl.Tensor.wrap(LAYOUTS[self.layout](array.copy()))
        else:
            x = minidl.tensor(array.T).T.detach()
        x.requires_grad = x.dtype.kind == "f"
        return x

    def array(self, tensor):
        """A tensor of this format as a host array `(N, C, *size)`."""
        return np.moveaxis(tensor.numpy(), -1, 1) if self.data_format == "NHWC" else tensor.numpy()

    def run(self, function, x, *weights, **options):
        """The result and each input's gradient, with the images' channels first."""
        x, weights = self.tensor(x), [minidl.tensor(w, requires_grad=True) for w in weights]
        y = function(x, *weights, **options, data_format=self.data_format)
        result = self.array(y)
        y.backward(self.tensor(incoming_gradient(result)).detach())
        return [result, self.array(x.grad), *[w.grad.numpy() for w in weights]]


batches = st.builds(Batch, BATCHES, CHANNELS, FORMATS, st.sampled_from(list(LAYOUTS)))


def incoming_gradient(result):
    return np.random.default_rng(1).standard_normal(result.shape).astype(result.dtype)


def conv_arrays(geometry, batch, groups, filters, transposed=False):
    """An input, a weight and a bias, with `batch.channels` and `filters` in each group."""
    rng, inputs, outputs = np.random.default_rng(2), batch.channels * groups, filters * groups
    leading = (inputs, filters) if transposed else (outputs, batch.channels)
    weight = rng.standard_normal((*leading, *geometry.kernel))
    return batch.values(geometry.size, inputs), weight, rng.standard_normal(outputs)


@st.composite
def transposed_geometries(draw):
    """A geometry whose padding leaves some output, and an output_padding for it."""
    geometry = draw(geometries())
    geometry.size = draw(sizes(geometry.rank, 1, 5 - geometry.rank))
    if geometry.padding == "same":
        return geometry, (0,) * geometry.rank
    pairs, extra = [], []
    axes = geometry.size, geometry.spans, geometry.stride, geometry.dilation, geometry.padding
    for n, span, step, dilation, (before, after) in zip(*axes, strict=True):
        room = (n - 1) * step + span - 1
        pairs.append((min(before, room), min(after, room - min(before, room))))
        extra.append(draw(st.integers(0, max(step, dilation) - 1)))
    geometry.padding = tuple(pairs)
    return geometry, tuple(extra)


def assert_all_close(got, wanted, tolerance=1e-10):
    for actual, expected in zip(got, wanted, strict=True):
        scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, strict=True)
