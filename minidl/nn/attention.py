"""Attention with several heads."""

import math

from minidl.core import Operand, Shape, Tensor
from minidl.core.functions import split, where, zeros
from minidl.nn import functional as F
from minidl.nn import init
from minidl.nn.functional import checks
from minidl.nn.functional.attention import attention_weights, checked_mask
from minidl.nn.linear import Linear
from minidl.nn.module import Module, Parameter

_NAME = "MultiheadAttention"


class MultiheadAttention(Module):
    """`num_heads` attentions side by side, each on its share of `embed_dim` projected features.

    Sequences are `(length, N, embed_dim)`, or `(N, length, embed_dim)` with `batch_first`, or one
    `(length, embed_dim)`. `dropout` acts on the attention weights, and `bias` is the projections'.

    >>> attention, x = nn.MultiheadAttention(8, 2, batch_first=True), minidl.randn(4, 49, 8)
    >>> y, weights = attention(x, x, x)
    >>> y.shape, weights.shape
    ((4, 49, 8), (4, 49, 49))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
    ) -> None:
        self.embed_dim = checks.positive(_NAME, "embed_dim", embed_dim)
        self.num_heads = checks.positive(_NAME, "num_heads", num_heads)
        if embed_dim % num_heads:
            raise ValueError(f"{_NAME}: num_heads={num_heads} must divide embed_dim={embed_dim}")
        self.dropout, self.batch_first = checks.fraction(_NAME, "dropout", dropout), batch_first
        # The three projections, of queries, keys and values, lie one below the other.
        self.in_proj_weight = Parameter(init.xavier_uniform_(zeros(3 * embed_dim, embed_dim)))
        self.in_proj_bias = Parameter(zeros(3 * embed_dim)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Operand,
        key: Operand,
        value: Operand,
        key_padding_mask: Operand | None = None,
        need_weights: bool = True,
        attn_mask: Operand | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, in the shape of the L queries, and their weights `(N, L, S)` for S keys.

        `key_padding_mask` is `(N, S)`, and `attn_mask` is `(L, S)` or `(N * num_heads, L, S)`. As
        in PyTorch, True in these marks what is *not* looked at, and floats are added to the scores.
        `is_causal` hides later keys. The weights are None unless `need_weights`, and are
        `(N, num_heads, L, S)` unless `average_attn_weights`.
        """
        *given, _ = checks.with_weights(_NAME, query, key, value, self.in_proj_weight)
        q, k, v = self._heads(given)  # (..., heads, length, features), where ... is N or nothing
        mask = self._mask(key_padding_mask, attn_mask, q, k.shape[-2])
        weights = attention_weights(q * q.shape[-1] ** -0.5, k, mask, is_causal)
        weights = F.dropout(weights, self.dropout, self.training)
        y = self._batch_first(self.out_proj((weights @ v).swapaxes(-2, -3).flatten(-2)))
        if not need_weights:
            return y, None
        return y, weights.mean(-3) if average_attn_weights else weights

    def _batch_first(self, x: Tensor) -> Tensor:
        """From the caller's order of axes to `(N, length, features)`, or back."""
        return x.swapaxes(0, 1) if x.ndim == 3 and not self.batch_first else x

    def _heads(self, given: list[Tensor]) -> list[Tensor]:
        """The projected queries, keys and values."""
        query, key, value = sequences = list(map(self._batch_first, given))
        fits = key.shape == value.shape and query.shape[:-2] == key.shape[:-2]
        if not fits or any(x.ndim not in (2, 3) or x.shape[-1] != self.embed_dim for x in given):
            form = "N, {}" if self.batch_first else "{}, N"
            raise ValueError(
                f"{_NAME}: with batch_first={self.batch_first}, expected a query "
                f"({form.format('L')}, {self.embed_dim}), and a key and a value "
                f"({form.format('S')}, {self.embed_dim}). Got {[x.shape for x in given]}"
            )
        biases = [None] * 3 if self.in_proj_bias is None else split(self.in_proj_bias, 3)
        projected = map(F.linear, sequences, split(self.in_proj_weight, 3), biases)
        heads = self.num_heads, self.embed_dim // self.num_heads
        return [x.reshape(*x.shape[:-1], *heads).swapaxes(-2, -3) for x in projected]

    def _mask(
        self, padding: Operand | None, pairs: Operand | None, q: Tensor, keys: int
    ) -> Tensor | None:
        """The sum of both masks, as floats that broadcast to the scores."""
        *batch, heads, queries, _ = q.shape
        masks = []
        if padding is not None:
            mask = _as_scores("key_padding_mask", padding, q, (*batch, keys))
            masks.append(mask[..., None, None, :])
        if pairs is not None:
            for_each_head = math.prod(batch) * heads, queries, keys
            mask = _as_scores("attn_mask", pairs, q, (queries, keys), for_each_head)
            masks.append(mask.reshape(*batch, heads, queries, keys) if mask.ndim == 3 else mask)
        return sum(masks[1:], masks[0]) if masks else None

    def _arguments(self) -> str:
        return f"{self.embed_dim}, {self.num_heads}, batch_first={self.batch_first}"


def _as_scores(name: str, mask: Operand, like: Tensor, *shapes: Shape) -> Tensor:
    mask = checked_mask(_NAME, name, mask, like)
    if mask.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{_NAME}: expected {name} of shape {wanted}, got {mask.shape}")
    return where(mask, -math.inf, 0.0).astype(like.dtype) if mask.dtype == bool else mask
