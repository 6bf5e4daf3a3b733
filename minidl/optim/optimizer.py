"""What all optimisers have in common: parameter groups, their state, and saving both."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, TypeAlias

import numpy as np

from minidl.core import Array, Tensor, check_devices

Group: TypeAlias = dict[str, Any]
Params: TypeAlias = Iterable[Tensor] | Iterable[Group]

# The usual settings lie between zero and these limits. Any others are a subclass's own affair.
_LIMITS = dict.fromkeys(["lr", "eps", "weight_decay", "momentum", "dampening"], math.inf)
_LIMITS |= dict.fromkeys(["betas", "alpha", "rho"], 1)


class Optimizer:
    """Moves parameters against their gradients. A subclass defines `update`.

    `params` holds Tensors, or groups such as `{"params": [...], "lr": 0.1}` whose settings replace
    the `defaults`.
    """

    def __init__(self, params: Params, **defaults: Any) -> None:
        if isinstance(params, Tensor | set) or hasattr(params, "parameters"):
            raise TypeError(f"{self._name}: pass a list of Tensors, such as model.parameters()")
        entries: list[Any] = list(params)
        if not entries:
            raise ValueError(f"{self._name}: got no parameters")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Any]] = {}
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _params(self) -> list[Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def add_param_group(self, group: Group) -> None:
        """Also train `group["params"]`, with the group's settings."""
        if not isinstance(group, dict) or isinstance(group.get("params"), set | None):
            raise TypeError(f'{self._name}: a group is a dict with a list of Tensors as "params"')
        params = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        for param in params:
            if not isinstance(param, Tensor):
                raise TypeError(f"{self._name}: expected Tensors, got {type(param).__name__}")
            if param.record is not None:
                raise ValueError(
                    f"{self._name}: a tensor of shape {param.shape} is the result of "
                    f"{param.record.name}, and only leaves get a .grad. Wrap it in nn.Parameter"
                )
        if len({*params, *self._params()}) != len(params) + len(self._params()):
            raise ValueError(f"{self._name}: a parameter is listed twice")
        group = {**self.defaults, **group, "params": params}
        self.check(group)
        self.param_groups.append(group)

    def check(self, group: Group) -> None:
        """Refuse settings that make no sense."""
        if "betas" in self.defaults and np.shape(group["betas"]) != (2,):
            raise ValueError(f"{self._name}: betas must be two numbers, got {group['betas']!r}")
        for name in filter(_LIMITS.__contains__, self.defaults):
            limit = _LIMITS[name]
            for value in group[name] if name == "betas" else [group[name]]:
                if not isinstance(value, Real):
                    raise TypeError(f"{self._name}: {name} must be a number, got {value!r}")
                if not 0 <= float(value) < limit:
                    raise ValueError(f"{self._name}: {name} must lie in [0, {limit}), got {value}")

    def zero_grad(self) -> None:
        """Forget every parameter's gradient."""
        for param in self._params():
            param.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient, in place."""
        work = [(p, g) for g in self.param_groups for p in g["params"] if p.grad is not None]
        for param, _ in work:
            if not isinstance(param.grad, Tensor):
                raise TypeError(f"{self._name}: a .grad must be a Tensor. Use minidl.tensor(...)")
            check_devices(self._name, [param, param.grad])
            if param.grad.shape != param.shape:
                raise ValueError(
                    f"{self._name}: a parameter of shape {param.shape} has a gradient of "
                    f"shape {param.grad.shape}"
                )
        for param, _ in work:
            state = self.state.setdefault(param, {})
            state["step"] = state.get("step", 0) + 1
            param.note_write()
        for group in self.param_groups:
            params = [param for param in group["params"] if param.grad is not None]
            # A tuned backend may compute the same for all the parameters in one kernel.
            fused_update = getattr(params[0].backend, "fused_update", None) if params else None
            if not (fused_update and fused_update(self, params, group)):
                for param in params:
                    self.update(param, gradient_of(param), group)

    def update(self, param: Tensor, grad: Array, group: Group) -> None:
        """Change `param.data` in place, given its gradient's array and its group's settings."""
        raise NotImplementedError(f"{self._name} must define update")

    def buffer(self, param: Tensor, name: str) -> Array:
        """An array of the parameter's shape that lasts from step to step. It starts as zeros."""
        state, like = self.state[param], param._data
        if name not in state:
            state[name] = Tensor.wrap(param.backend.xp.zeros(like.shape, like.dtype))
        array = state[name]._data
        if array.shape != like.shape:
            raise ValueError(
                f"{self._name}: a parameter has changed its shape from {array.shape} to "
                f"{like.shape}. Make a new optimiser"
            )
        if array.dtype != like.dtype or type(array) is not type(like):  # the model has moved
            state[name] = Tensor(array, param.dtype, device=param.device)
        return state[name]._data

    def state_dict(self) -> dict[str, Any]:
        """A snapshot: "param_groups" with the settings, and "state" by each parameter's number."""
        numbers = {param: number for number, param in enumerate(self._params())}
        return {
            "state": {numbers[p]: _copied(state, p) for p, state in self.state.items()},
            "param_groups": [
                {**group, "params": [numbers[param] for param in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Go back to a `state_dict`. It must fit this optimiser, or nothing changes."""
        ours = [len(group["params"]) for group in self.param_groups]
        sizes = [len(group["params"]) for group in saved["param_groups"]]
        if sizes != ours:
            raise ValueError(f"{self._name}: the saved groups hold {sizes} parameters, ours {ours}")
        if any(self.defaults.keys() - group.keys() for group in saved["param_groups"]):
            raise ValueError(f"{self._name}: the state was saved by another kind of optimiser")
        params = self._params()
        self.state = {params[int(n)]: _copied(s, params[int(n)]) for n, s in saved["state"].items()}
        for group, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            group.update({**saved_group, "params": group["params"]})


def gradient_of(param: Any) -> Array:
    """The array of `param.grad`, in the parameter's dtype."""
    return param.grad._data.astype(param._data.dtype, copy=False)


def with_weight_decay(grad: Array, param: Tensor, group: Group) -> Array:
    """The gradient after adding `weight_decay / 2 * param**2` to the loss."""
    return grad + float(group["weight_decay"]) * param.data if group["weight_decay"] else grad


def _copied(state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """One parameter's state, with copies of its arrays on the parameter's device."""
    copied = dict(state)
    for name, value in state.items():
        if name == "step":
            copied[name] = int(value)
        elif hasattr(value, "shape"):
            if value.shape != param.shape:
                raise ValueError(
                    f"optimiser state {name!r} has shape {value.shape}, "
                    f"but its parameter has {param.shape}"
                )
            copied[name] = Tensor(value, param.dtype, device=param.device)
    return copied
