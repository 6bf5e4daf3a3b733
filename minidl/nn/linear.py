"""The layers of vectors: Linear, Embedding, and Flatten and Unflatten between them and images."""

import math
from collections.abc import Sequence

from numpy.lib.array_utils import normalize_axis_index

from minidl.core import Operand, Tensor, as_tensor, rng, with_hints
from minidl.core.functions import randn
from minidl.core.shapes import Shape, as_shape
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.linear import linear_shape, padding_row
from minidl.nn.module import Layer, Parameter


def initial_weights(shape: Shape, bias_size: int | None) -> tuple[Parameter, Parameter | None]:
    """A weight and perhaps a bias, uniform within `1 / sqrt(fan_in)`, the inputs of one unit.

    This is PyTorch's default: Kaiming uniform initialisation (He et al., 2015) with `a = sqrt(5)`.
    """
    bound = 1 / math.sqrt(math.prod(shape[1:]))

    def uniform(shape: Shape) -> Parameter:
        return Parameter(rng.generator().uniform(-bound, bound, shape).astype("float32"))

    return uniform(shape), None if bias_size is None else uniform((bias_size,))


class Linear(Layer):
    """`x @ weight.T + bias`: `(..., in_features)` to `(..., out_features)`.

    The weight is `(out_features, in_features)`, with Kaiming uniform initialisation as in PyTorch.
    `bias=False` leaves the bias out.
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.in_features = checks.positive("Linear", "in_features", in_features)
        self.out_features = checks.positive("Linear", "out_features", out_features)
        shape = (self.out_features, self.in_features)
        self.weight, self.bias = initial_weights(shape, out_features if bias else None)

    def forward(self, x: Operand) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return linear_shape(tuple(input_shape), self.weight.shape)


class Embedding(Layer):
    """A learnt vector for each integer below `num_embeddings`: `(...)` to `(..., embedding_dim)`.

    The vectors start out standard normal. That of `padding_idx` is zero, and is not trained.
    """

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None
    ) -> None:
        self.num_embeddings = checks.positive("Embedding", "num_embeddings", num_embeddings)
        self.embedding_dim = checks.positive("Embedding", "embedding_dim", embedding_dim)
        vectors = randn(num_embeddings, embedding_dim)
        if padding_idx is not None:
            padding_idx = padding_row("Embedding", padding_idx, num_embeddings)
            vectors[padding_idx] = 0
        self.padding_idx, self.weight = padding_idx, Parameter(vectors)

    def forward(self, indices: Operand) -> Tensor:
        return F.embedding(indices, self.weight, self.padding_idx)

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        return (*input_shape, self.embedding_dim)


class _Reshaping(Layer):
    def forward(self, x: Operand) -> Tensor:
        x = as_tensor(x)
        return x.reshape(self.output_shape(x.shape))


class Flatten(_Reshaping):
    """Joins the axes from `start_axis` to `end_axis`: by default `(N, ...)` to `(N, features)`."""

    @with_hints
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        self.start_axis, self.end_axis = start_axis, end_axis

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        shape = tuple(input_shape)
        start = normalize_axis_index(self.start_axis, len(shape), "Flatten")
        stop = normalize_axis_index(self.end_axis, len(shape), "Flatten") + 1
        if start >= stop:
            raise ValueError(f"{self}: start_axis comes after end_axis in shape {shape}")
        return (*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


class Unflatten(_Reshaping):
    """Splits `axis` into `unflattened_size`, of which one length may be -1.

    >>> nn.Unflatten(1, (8, 7, 7)).output_shape((64, 392))
    (64, 8, 7, 7)
    """

    @with_hints
    def __init__(self, axis: int, unflattened_size: Sequence[int]) -> None:
        self.axis, self.unflattened_size = axis, list(as_shape((unflattened_size,)))

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        shape, sizes = tuple(input_shape), list(self.unflattened_size)
        axis = normalize_axis_index(self.axis, len(shape), "Unflatten")
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = shape[axis] // -math.prod(sizes)
        if math.prod(sizes) != shape[axis] or min(sizes, default=-1) < 0:
            raise ValueError(f"{self}: cannot split the length {shape[axis]} of shape {shape}")
        return (*shape[:axis], *sizes, *shape[axis + 1 :])
