"""Losses. They never broadcast, and they check their labels.

`reduction` is "mean", "sum", or "none" for one loss per sample (or per element).
"""

import numpy as np

from minidl.arraylike.promotion import unify
from minidl.dtypes import DType
from minidl.nn.functional import checks
from minidl.ops.elementwise import Softplus
from minidl.ops.losses import CrossEntropy, OneHot
from minidl.tape.validation import check_devices
from minidl.tensor import Operand, Tensor, as_float


def cross_entropy(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`-log(softmax(logits)[label])`, for raw scores `(N, classes, ...)` and labels `(N, ...)`.

    `target` holds integer labels, or probabilities of the scores' shape. `weight`, `(classes,)`,
    scales each class's loss. `label_smoothing` divides that fraction of each target evenly among
    all the classes, as in Szegedy et al. (2016). `reduction` is "mean", "sum" or "none".
    """
    op, logits = "cross_entropy", as_float(logits)
    smoothing = checks.fraction(op, "label_smoothing", label_smoothing)
    target = _as_target(target, logits)
    has_probabilities = target.dtype.kind == "f" and target.shape == logits.shape
    rows = _class_rows(op, logits)  # (samples, classes)
    if has_probabilities:
        exact = _class_rows(op, target.astype(logits.dtype))
    else:
        exact = _one_hot(op, target, logits, logits.dtype)
    targets = exact * (1 - smoothing) + smoothing / rows.shape[1] if smoothing else exact

    total_weight = None
    if weight is not None:
        weight = _class_weights(op, weight, rows)
        targets = targets * weight
        total_weight = None if has_probabilities else (exact * weight).sum()
    return _reduce_samples(op, rows.apply(CrossEntropy(), targets), logits, reduction, total_weight)


def nll_loss(
    log_probabilities: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`-log_probabilities[label]`, for `(N, classes, ...)` and integer labels `(N, ...)`.

    `target` holds the labels. `weight`, `(classes,)`, scales each class's loss. `reduction` is
    "mean", "sum" or "none".
    """
    op, scores = "nll_loss", as_float(log_probabilities)
    target = _as_target(target, scores)
    rows, is_label = _class_rows(op, scores), _one_hot(op, target, scores, np.dtype(bool))
    losses, total_weight = -rows.where(is_label, 0).sum(1), None
    if weight is not None:
        sample_weights = (is_label * _class_weights(op, weight, rows)).sum(1)
        losses, total_weight = losses * sample_weights, sample_weights.sum()
    return _reduce_samples(op, losses, scores, reduction, total_weight)


def mse_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """`(prediction - target) ** 2`, for two tensors of one shape.

    `reduction` is "mean", "sum" or "none".
    """
    prediction, target = _same_shape("mse_loss", prediction, target)
    return _reduce("mse_loss", (prediction - target) ** 2, reduction)


def l1_loss(prediction: Operand, target: Operand, *, reduction: str = "mean") -> Tensor:
    """`abs(prediction - target)`, for two tensors of one shape.

    `reduction` is "mean", "sum" or "none".
    """
    prediction, target = _same_shape("l1_loss", prediction, target)
    return _reduce("l1_loss", abs(prediction - target), reduction)


def binary_cross_entropy_with_logits(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Operand | None = None,
) -> Tensor:
    """`-target * log(sigmoid(logits)) - (1 - target) * log(1 - sigmoid(logits))`.

    The targets lie from 0 to 1, and have the scores' shape. `weight` scales each element's loss,
    and `pos_weight` its first term. `reduction` is "mean", "sum" or "none".
    """
    op = "binary_cross_entropy_with_logits"
    logits, target = _same_shape(op, logits, target)
    is_valid = (target >= 0) & (target <= 1)
    if not is_valid.all():
        raise ValueError(f"{op}: targets must lie between 0 and 1, got {target[~is_valid][0]:g}")
    # softplus(-x) is -log(sigmoid(x)), and softplus(x) is -log(1 - sigmoid(x))
    positive = target * (-logits).apply(Softplus())
    negative = (1 - target) * logits.apply(Softplus())
    losses = (positive if pos_weight is None else positive * pos_weight) + negative
    losses = losses if weight is None else losses * weight
    if losses.shape != logits.shape:
        raise ValueError(f"{op}: the weights would enlarge shape {logits.shape} to {losses.shape}")
    return _reduce(op, losses, reduction)


def _as_target(target: Operand, scores: Tensor) -> Tensor:
    """`target` as a Tensor. Plain floats take the dtype of the scores, and labels keep theirs."""
    if isinstance(target, Tensor):
        return target
    tensor = Tensor(target, device=scores.device)
    return (
        Tensor(target, scores.dtype, device=scores.device) if tensor.dtype.kind == "f" else tensor
    )


def _same_shape(op: str, prediction: Operand, target: Operand) -> tuple[Tensor, Tensor]:
    if not isinstance(prediction, Tensor) and not isinstance(target, Tensor):
        prediction = Tensor(prediction)
    prediction, target = unify(prediction, target, force_float=True)
    if prediction.shape != target.shape:
        raise ValueError(
            f"{op}: the prediction has shape {prediction.shape} and the target {target.shape}. "
            "A loss does not broadcast: reshape one of them"
        )
    return prediction, target


def _class_rows(op: str, scores: Tensor) -> Tensor:
    """`(N, classes, ...)` as `(samples, classes)`."""
    if scores.ndim < 2 or scores.shape[1] == 0:
        raise ValueError(f"{op}: expected scores of shape (N, classes, ...), got {scores.shape}")
    if scores.ndim == 2:
        return scores
    return scores.transpose(0, *range(2, scores.ndim), 1).reshape(-1, scores.shape[1])


def _one_hot(op: str, labels: Tensor, scores: Tensor, dtype: DType) -> Tensor:
    """Checked labels as ones among zeros, `(samples, classes)`."""
    shape, classes = (scores.shape[0], *scores.shape[2:]), scores.shape[1]
    if labels.shape != shape:
        raise ValueError(
            f"{op}: scores of shape {scores.shape} need labels of shape {shape}, got {labels.shape}"
        )
    if labels.size and labels.dtype.kind not in "iu":
        raise TypeError(
            f'{op}: labels must be integers, got {labels.dtype}. Use labels.astype("int64")'
        )
    check_devices(op, [scores, labels])
    if not labels.backend.all_within(labels.data, 0, classes - 1):
        values = labels.numpy()
        raise ValueError(
            f"{op}: label {values[(values < 0) | (values >= classes)][0]} is out of range. "
            f"With {classes} classes, labels run from 0 to {classes - 1}"
        )
    return (labels if labels.ndim == 1 else labels.flatten()).apply(OneHot(classes, dtype))


def _class_weights(op: str, weight: Operand, rows: Tensor) -> Tensor:
    weight = unify(rows.detach(), weight)[1].astype(rows.dtype)
    checks.check_shape(op, "one weight per class, so a weight", weight, rows.shape[1:])
    return weight


def _reduce_samples(
    op: str, losses: Tensor, scores: Tensor, how: str, total_weight: Tensor | None
) -> Tensor:
    """Reduce `(samples,)`. With class weights, the mean is a weighted one."""
    if how == "none":
        return losses.reshape(scores.shape[0], *scores.shape[2:])
    if how == "mean" and total_weight is not None:
        return losses.sum() / total_weight
    return _reduce(op, losses, how)


def _reduce(op: str, losses: Tensor, how: str) -> Tensor:
    if how not in ("mean", "sum", "none"):
        raise ValueError(f'{op}: reduction must be "mean", "sum" or "none", got {how!r}')
    return losses if how == "none" else losses.mean() if how == "mean" else losses.sum()
