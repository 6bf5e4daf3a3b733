"""Backend, which adds fused optimiser steps to the textbook, and the base of the tuned backends."""

import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from minidl.backend.program import Call, Linked, Program, Runner
from minidl.core import Array, Kernels, Shape, Tensor
from minidl.optim import SGD, Adam, Optimizer
from minidl.optim.optimizer import Group, gradient_of, with_weight_decay

# Gradients that a compiled program has just made, by id. Each can become a `.grad` without a copy.
fresh: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()


class Backend(Kernels):
    """An array module, `xp`, and the kernels that the ops call. Arrays in, arrays out.

    To try a kernel of your own, subclass this, replace one method and hand an instance to
    `minidl.set_backend`. Images arrive as `(N, C, *I)` with any strides. A kernel keeps its
    input's dtype, and only `assign`, `move_towards` and the optimiser steps change an argument.
    """

    name = "plain"

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def synchronize(self) -> None:
        """Wait until the device has finished its work. Only timing needs this."""

    def has_room_for(self, nbytes: int) -> bool:
        """Whether a data set of this size can live on the device and leave room for training."""
        return True

    # Fused optimiser steps. They stand in for `optim`'s updates only where they are overridden.

    def fused_update(self, optimizer: Optimizer, params: list[Tensor], group: Group) -> bool:
        """Update `params` in one kernel, if this backend has one. Returns whether it did."""
        update = getattr(optimizer.update, "__func__", None)
        if update is _SGD_UPDATE and group["momentum"] and not group["nesterov"]:
            kernel, steps = "sgd_step", _sgd_steps
        elif update is _ADAM_UPDATE:
            kernel, steps = "adam_step", _adam_steps
        else:
            return False
        names = kernel, "optimizer_steps"
        is_tuned = any(getattr(type(self), name) is not getattr(Backend, name) for name in names)
        if not is_tuned or len({type(param._data) for param in params}) != 1:
            return False
        steps(self, optimizer, params, group)
        return True

    def sgd_step(
        self, param: Array, grad: Array, velocity: Array, lr: float, momentum: float, share: float
    ) -> None:
        """SGD with momentum, in place. `share` is the gradient's weight, `1 - dampening`."""
        velocity *= momentum
        velocity += share * grad
        param -= lr * velocity

    def adam_step(
        self,
        param: Array,
        grad: Array,
        moments: Sequence[Array],
        betas: Sequence[float],
        step_size: float,
        eps: float,
        shrink: float,
    ) -> None:
        """Adam, in place, with bias correction folded into `step_size` and `eps`.

        `shrink` is the factor of decoupled weight decay, `1 - lr * weight_decay`.
        """
        mean, square = moments
        mean += (1 - betas[0]) * (grad - mean)
        square += (1 - betas[1]) * (grad * grad - square)
        param *= shrink
        param -= step_size * mean / (self.xp.sqrt(square) + eps)

    def optimizer_steps(self, kernel: str, states: list[list[Array]], *settings: Any) -> None:
        """One of those two steps for each `[param, grad, *buffers]`, all with the same settings."""
        for param, grad, *buffers in states:
            state = buffers if kernel == "adam_step" else buffers[0]
            getattr(self, kernel)(param, grad, state, *settings)


class TunedBackend(Backend):
    """A backend that runs compiled programs, and has the few kernels that only they call."""

    least_light_work: float = math.inf  # elements, from which a light call repays its own segment

    def accepts(self, call: Call) -> bool:
        """Whether `link` can take this call, whose kernel is in the vocabulary."""
        return True

    def recomputes(self, call: Call) -> bool:
        """Whether running this call again costs less than keeping its result for backward."""
        return False

    def count_chunks(self, calls: Sequence[Call], dtype: Any) -> int:
        """Into how many chunks the threads should cut the batch of these calls."""
        return 1

    def link(self, program: Program, dtype: Any) -> Linked:
        """`program`, ready to run on arrays of `dtype`."""
        return Runner(program, self)

    def unshared(self, x: Array) -> Array:
        return x if fresh.pop(id(x), None) is x and x.flags.c_contiguous else self.copy(x)

    add, power = staticmethod(operator.add), staticmethod(operator.pow)

    def concatenate(self, *arguments: Any) -> Array:
        """The parts, and then the axis."""
        return self.xp.concatenate(arguments[:-1], axis=arguments[-1])

    def broadcast_to(self, x: Array, shape: Shape) -> Array:
        """Each image repeated to fill `shape[1:]`."""
        return self.xp.broadcast_to(x, (len(x), *shape[1:]))

    def linear_weight_grad(self, x: Array, grad: Array) -> Array:
        """`grad.T @ x`, as a sum over the batch."""
        return self.matmul(grad.T, x)

    def fold_batch_norm(
        self, weight: Array, mean: Array, scale: Array, shift: Array, bias: Array | None = None
    ) -> tuple[Array, Array]:
        """The weight and the bias of a layer that also does the BatchNorm after it."""
        centred = -mean if bias is None else bias - mean
        return weight * scale.reshape(-1, *[1] * (weight.ndim - 1)), centred * scale + shift


_SGD_UPDATE, _ADAM_UPDATE = SGD.update, Adam.update  # as they are before anyone replaces them


def _sgd_steps(backend: Backend, optimizer: Any, params: list[Tensor], group: Group) -> None:
    states: dict[float, list[list[Array]]] = defaultdict(list)
    for param in params:
        dampening = group["dampening"] if "momentum_buffer" in optimizer.state[param] else 0
        grad = with_weight_decay(gradient_of(param), param, group)
        states[dampening].append([param._data, grad, optimizer.buffer(param, "momentum_buffer")])
    lr, momentum = float(group["lr"]), float(group["momentum"])
    for dampening, arrays in states.items():
        backend.optimizer_steps("sgd_step", arrays, lr, momentum, 1.0 - float(dampening))


def _adam_steps(backend: Backend, optimizer: Any, params: list[Tensor], group: Group) -> None:
    states: dict[int, list[list[Array]]] = defaultdict(list)
    for param in params:
        grad = gradient_of(param)
        grad = grad if optimizer._decay_is_decoupled else with_weight_decay(grad, param, group)
        moments = optimizer.buffer(param, "exp_avg"), optimizer.buffer(param, "exp_avg_sq")
        states[optimizer.state[param]["step"]].append([param._data, grad, *moments])
    lr, betas = float(group["lr"]), tuple(map(float, group["betas"]))
    decay = 1 - lr * float(group["weight_decay"]) if optimizer._decay_is_decoupled else 1.0
    for t, arrays in states.items():
        mean_bias, root_bias = 1 - betas[0] ** t, math.sqrt(1 - betas[1] ** t)
        step_size, eps = lr * root_bias / mean_bias, float(group["eps"]) * root_bias
        backend.optimizer_steps("adam_step", arrays, betas, step_size, eps, decay)
