"""Losses. They never broadcast, and they check their labels.

`reduction` is "mean", "sum", or "none" for one loss per sample (or per element).
"""

import math

import numpy as np

from minidl.core import DType, Operand, Tensor, as_float, check_devices, is_integer, unify
from minidl.core.ops.activations import Huber, Softplus
from minidl.core.ops.elementwise import Bounded
from minidl.core.ops.losses import BinaryCrossEntropy, CrossEntropy, OneHot
from minidl.nn.functional import checks

_NO_LABEL = -100  # PyTorch's default for `ignore_index`


def cross_entropy(
    logits: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    ignore_index: int = _NO_LABEL,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """`-log(softmax(logits)[label])`, for raw scores `(N, classes, ...)` and labels `(N, ...)`.

    `target` holds integer labels, or probabilities of the scores' shape. `weight`, `(classes,)`,
    scales each class's loss. A sample labelled `ignore_index` costs nothing, and is left out of
    the mean. `label_smoothing` divides that fraction of each target evenly among all the classes,
    as in Szegedy et al. (2016). `reduction` is "mean", "sum" or "none".
    """
    op, logits = "cross_entropy", as_float(logits)
    smoothing = checks.fraction(op, "label_smoothing", label_smoothing)
    target = _as_target(target, logits)
    has_probabilities = target.dtype.kind == "f" and target.shape == logits.shape
    rows = _class_rows(op, logits)  # (samples, classes)
    if not has_probabilities:
        exact, ignores_any = _one_hot(op, target, logits, logits.dtype, ignore_index)
    elif ignore_index == _NO_LABEL:
        exact, ignores_any = _class_rows(op, target.astype(logits.dtype)), False
    else:
        raise ValueError(f"{op}: ignore_index needs integer labels, but got probabilities")

    targets = exact
    if smoothing:
        share = smoothing / rows.shape[1]
        targets = exact * (1 - smoothing) + (exact.sum(1, True) * share if ignores_any else share)
    total_weight = exact.sum() if ignores_any else None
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
    ignore_index: int = _NO_LABEL,
    reduction: str = "mean",
) -> Tensor:
    """`-log_probabilities[label]`, for `(N, classes, ...)` and integer labels `(N, ...)`.

    `target` holds the labels. `weight`, `(classes,)`, scales each class's loss. A sample labelled
    `ignore_index` is left out. `reduction` is "mean", "sum" or "none".
    """
    op, scores = "nll_loss", as_float(log_probabilities)
    target = _as_target(target, scores)
    rows = _class_rows(op, scores)
    is_label, ignores_any = _one_hot(op, target, scores, np.dtype(bool), ignore_index)
    losses = -rows.where(is_label, 0).sum(1)
    total_weight = is_label.sum() if ignores_any else None
    if weight is not None:
        sample_weights = (is_label * _class_weights(op, weight, rows)).sum(1)
        losses, total_weight = _scaled(losses, sample_weights), sample_weights.sum()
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


def smooth_l1_loss(
    prediction: Operand, target: Operand, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`error ** 2 / (2 * beta)` for an absolute error under `beta`, or else `error - beta / 2`.

    The two tensors have one shape. `reduction` is "mean", "sum" or "none". Girshick (2015).
    """
    op = "smooth_l1_loss"
    prediction, target = _same_shape(op, prediction, target)
    if checks.number(op, "beta", beta) < 0:
        raise ValueError(f"{op}: beta must not be negative, got {beta}")
    error = prediction - target
    return _reduce(op, error.apply(Huber(float(beta))) / beta if beta else abs(error), reduction)


def huber_loss(
    prediction: Operand, target: Operand, *, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to an error of `delta`, and from there a straight line.

    The two tensors have one shape. `reduction` is "mean", "sum" or "none". Huber (1964).
    """
    op = "huber_loss"
    prediction, target = _same_shape(op, prediction, target)
    if checks.number(op, "delta", delta) <= 0:
        raise ValueError(f"{op}: delta must be positive, got {delta}")
    return _reduce(op, (prediction - target).apply(Huber(float(delta))), reduction)


def kl_div(
    log_probabilities: Operand,
    target: Operand,
    *,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - log_probabilities)`, for two tensors of one shape `(N, ...)`.

    With `log_target`, the target holds logarithms too. `reduction="batchmean"` gives the
    Kullback-Leibler divergence, averaged over the samples. "mean" averages over all the elements,
    as in PyTorch; "sum" and "none" are the others.
    """
    op = "kl_div"
    logs, target = _same_shape(op, log_probabilities, target)
    if log_target:
        target, target_logs = target.exp(), target
    else:
        target = target.apply(Bounded(f"{op}: the target", 0, math.inf))
        target_logs = target.where(target > 0, 1).log()
    # What never happens adds nothing, even if its logarithm is -inf.
    losses = target * (target_logs.where(target != 0, 0) - logs.where(target != 0, 0))
    if reduction == "batchmean":
        return losses.sum() / (len(losses) if losses.ndim else 1)
    return _reduce(op, losses, reduction)


def binary_cross_entropy(
    probabilities: Operand,
    target: Operand,
    weight: Operand | None = None,
    *,
    reduction: str = "mean",
) -> Tensor:
    """`-target * log(probabilities) - (1 - target) * log(1 - probabilities)`.

    Both have one shape, and lie from 0 to 1. No logarithm goes below -100. `weight` scales each
    element's loss. `reduction` is "mean", "sum" or "none". For the result of a sigmoid,
    `binary_cross_entropy_with_logits` is more exact.
    """
    op = "binary_cross_entropy"
    probabilities, target = _same_shape(op, probabilities, target)
    probabilities = probabilities.apply(Bounded(f"{op}: probabilities", 0, 1))
    target = target.apply(Bounded(f"{op}: targets", 0, 1))
    losses = probabilities.apply(BinaryCrossEntropy(), target)
    return _reduce(op, _weighted(op, losses, weight), reduction)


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
    target = target.apply(Bounded(f"{op}: targets", 0, 1))
    # softplus(-x) is -log(sigmoid(x)), and softplus(x) is -log(1 - sigmoid(x))
    positive = _weighted(op, _scaled((-logits).apply(Softplus()), target), pos_weight)
    negative = _scaled(logits.apply(Softplus()), 1 - target)
    return _reduce(op, _weighted(op, positive + negative, weight), reduction)


def _scaled(losses: Tensor, factor: Operand) -> Tensor:
    """`losses * factor`, in which what does not count costs nothing, even if it is infinite."""
    losses, factor = unify(losses, factor)
    return losses.where((factor != 0) | (losses != math.inf), 0) * factor


def _weighted(op: str, losses: Tensor, weight: Operand | None) -> Tensor:
    scaled = losses if weight is None else _scaled(losses, weight)
    if scaled.shape != losses.shape:
        raise ValueError(f"{op}: the weights would enlarge shape {losses.shape} to {scaled.shape}")
    return scaled


def _as_target(target: Operand, scores: Tensor) -> Tensor:
    """`target` as a Tensor. Plain floats take the dtype of the scores, and labels keep theirs."""
    if isinstance(target, Tensor):
        return target
    tensor = Tensor(target, device=scores.device)
    is_float = tensor.dtype.kind == "f"
    return Tensor(target, scores.dtype, device=scores.device) if is_float else tensor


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
    # Each class stays in one run of memory, so a sum over few classes adds long rows.
    return scores.swapaxes(0, 1).flatten(1).T


def _one_hot(
    op: str, labels: Tensor, scores: Tensor, dtype: DType, ignore_index: int
) -> tuple[Tensor, bool]:
    """Checked labels as ones among zeros, `(samples, classes)`, and whether any may be ignored.

    The row of an ignored label holds only zeros.
    """
    if not is_integer(ignore_index):
        raise TypeError(f"{op}: ignore_index must be an integer, got {ignore_index!r}")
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
    labels = labels if labels.ndim == 1 else labels.flatten()
    if not 0 <= ignore_index < classes and labels.backend.all_within(labels.data, 0, classes - 1):
        return labels.apply(OneHot(classes, dtype)), False
    is_kept = labels != int(ignore_index)
    is_wrong = is_kept & ((labels < 0) | (labels >= classes))
    if is_wrong.any():
        raise ValueError(
            f"{op}: label {labels[is_wrong][0].item()} is out of range. "
            f"With {classes} classes, labels run from 0 to {classes - 1}"
        )
    return labels.where(is_kept, -1).apply(OneHot(classes, dtype)), True


def _class_weights(op: str, weight: Operand, rows: Tensor) -> Tensor:
    weight = unify(rows.detach(), weight)[1].astype(rows.dtype)
    checks.check_shape(op, "one weight per class, so a weight", weight, rows.shape[1:])
    return weight


def _reduce_samples(
    op: str, losses: Tensor, scores: Tensor, how: str, total_weight: Tensor | None
) -> Tensor:
    """Reduce `(samples,)`. With class weights or ignored labels, the mean is a weighted one."""
    if how == "none":
        return losses.reshape(scores.shape[0], *scores.shape[2:])
    if how == "mean" and total_weight is not None:
        # A mean of nothing is NaN, but its gradient is zero, so the weights survive such a batch.
        counts = total_weight != 0
        return (losses.sum() / total_weight.where(counts, 1)).where(counts, math.nan)
    return _reduce(op, losses, how)


def _reduce(op: str, losses: Tensor, how: str) -> Tensor:
    if how not in ("mean", "sum", "none"):
        raise ValueError(f'{op}: reduction must be "mean", "sum" or "none", got {how!r}')
    return losses if how == "none" else losses.mean() if how == "mean" else losses.sum()
