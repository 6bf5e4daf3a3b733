"""The layer that looks up vectors."""

from collections.abc import Sequence

from minidl.functions import randn
from minidl.nn import functional as F
from minidl.nn.functional import checks
from minidl.nn.functional.embedding import padding_row
from minidl.nn.module import Layer, Parameter
from minidl.shapes import Shape
from minidl.tensor import Operand, Tensor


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
