"""Module, Layer and Parameter: the parts from which models are built."""

from __future__ import annotations

import inspect
import reprlib
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidl import dtypes
from minidl.backend import backend_for
from minidl.shapes import Shape
from minidl.tensor import Operand, Tensor

Member: TypeAlias = "Module | Tensor"


class Parameter(Tensor):
    """A Tensor that its Module trains. It holds a copy of `data`."""

    def __init__(self, data: Operand, requires_grad: bool = True) -> None:
        device = data.device if isinstance(data, Tensor) else None
        super().__init__(data, requires_grad=requires_grad, device=device)


class UnmatchedKeys(NamedTuple):
    """What `load_state_dict` found only in the model, and what only in the state."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Running(threading.local):
    def __init__(self) -> None:
        self.modules: list[Module] = []  # whose `forward` this thread is in


_running = _Running()


class Module:
    """A computation with the tensors and the other modules that it owns.

    It finds them in its attributes, inside lists, tuples and dicts too. A Parameter is trained.
    Any other Tensor is a buffer, which is saved and moved, unless its attribute starts with `_`
    or was first filled by `forward`.

    >>> class Scale(nn.Module):
    ...     def __init__(self):
    ...         self.factor = nn.Parameter([2.0])
    ...     def forward(self, x):
    ...         return x * self.factor
    >>> list(Scale().state_dict())
    ['factor']
    """

    training = True
    _hooks: tuple[Hook, ...] = ()
    _filled_by_forward: frozenset[str] = frozenset()
    _is_frozen = False
    _is_switching = False  # stops `train` from following a link back to an owner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The computation. Call the module itself, so that its hooks run too."""
        raise NotImplementedError(f"{type(self).__name__} must define forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for hook in self._hooks:
            if hook.runs_first and (changed := hook.function(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        _running.modules.append(self)
        try:
            output = self.forward(*args, **kwargs)
        finally:
            _running.modules.pop()
        for hook in self._hooks:
            if not hook.runs_first and (changed := hook.function(self, args, output)) is not None:
                output = changed
        return output

    def register_forward_hook(self, function: Callable[..., Any]) -> Hook:
        """Call `function(module, args, output)` after each call. It may return a new output."""
        self._hooks += (Hook(self, function, runs_first=False),)
        return self._hooks[-1]

    def register_forward_pre_hook(self, function: Callable[..., Any]) -> Hook:
        """Call `function(module, args)` before each call. It may return new arguments."""
        self._hooks += (Hook(self, function, runs_first=True),)
        return self._hooks[-1]

    # What a module owns

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        # `self.hidden = ...` in forward must not add a key that a new model cannot load.
        is_running = any(module is self for module in _running.modules)
        if is_running and not any(_find_members(name, old)):
            vars(self)["_filled_by_forward"] = self._filled_by_forward | {name}
        elif _will_not_train(name, old, value):
            warnings.warn(
                f"{type(self).__name__}.{name} is given no Parameter, so it will not be trained. "
                f"Wrap the value in nn.Parameter, or set a weight's values with {name}.data = ...",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def _members(self) -> Iterator[tuple[str, Member]]:
        """The tensors and modules that this one holds directly, in the order of assignment."""
        for attribute, value in list(vars(self).items()):
            is_scratch = attribute.startswith("_") or attribute in self._filled_by_forward
            for name, member in _find_members(attribute, value):
                if isinstance(member, Module | Parameter) or not (is_scratch or member.record):
                    yield name, member

    def _walk(self, owners: tuple[Module, ...] = ()) -> Iterator[tuple[str, Member]]:
        """The members at every depth, under each of their dotted names."""
        owners = (*owners, self)
        for name, member in self._members():
            if isinstance(member, Tensor):
                yield name, member
            elif all(member is not owner for owner in owners):  # a link back is not ownership
                yield name, member
                for inner_name, inner in member._walk(owners):
                    yield f"{name}.{inner_name}", inner

    def _distinct(self, keep: Callable[[Member], bool]) -> list[tuple[str, Any]]:
        found: dict[int, tuple[str, Member]] = {}
        for name, member in self._walk():
            if keep(member):
                found.setdefault(id(member), (name, member))
        return list(found.values())

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every Parameter at any depth, once, with its first dotted name."""
        return self._distinct(lambda member: isinstance(member, Parameter))

    def parameters(self) -> list[Parameter]:
        """Every Parameter at any depth, once."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Every buffer at any depth, once, with its first dotted name."""
        return self._distinct(lambda member: not isinstance(member, Module | Parameter))

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and every module inside it, once."""
        return [("", self), *self._distinct(lambda member: isinstance(member, Module))]

    def modules(self) -> list[Module]:
        """This module and every module inside it, once."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules that this one holds directly, once, with their first names."""
        found: dict[int, tuple[str, Module]] = {}
        for name, member in self._members():
            if isinstance(member, Module):
                found.setdefault(id(member), (name, member))
        return list(found.values())

    def children(self) -> list[Module]:
        """The modules that this one holds directly, once."""
        return [module for _, module in self.named_children()]

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call `function` on every module inside this one, inner ones first, and then on this."""
        seen = set()

        def visit(module: Module) -> None:
            if id(module) not in seen:
                seen.add(id(module))
                for _, child in module.named_children():
                    visit(child)
                function(module)

        visit(self)
        return self

    def _tensors(self) -> dict[str, Tensor]:
        return {name: member for name, member in self._walk() if isinstance(member, Tensor)}

    # Modes and moves

    def train(self, mode: bool = True) -> Self:
        """Switch this module and all inside it to training, which Dropout and BatchNorm heed."""
        if not isinstance(mode, bool | np.bool_):
            raise TypeError(f"train: mode is True or False, got {mode!r}. To fit, use minidl.fit")
        self.training, self._is_switching = bool(mode), True
        try:
            for _, member in self._members():
                if isinstance(member, Module) and not member._is_switching:
                    member.train(mode)  # which a subclass may override
        finally:
            self._is_switching = False
        return self

    def eval(self) -> Self:
        """Switch this module and all inside it to inference."""
        return self.train(False)

    def freeze(self) -> Self:
        """Keep all parameters and running statistics as they are, also in training mode.

        BatchNorm then normalises with its running statistics. Dropout still follows the mode.
        """
        self.zero_grad()  # or an optimiser would go on stepping along the last gradient
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Train all parameters and running statistics again."""
        return self._set_frozen(False)

    def _set_frozen(self, is_frozen: bool) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad = not is_frozen and parameter.dtype.kind == "f"
        for module in self.modules():
            module._is_frozen = is_frozen
        return self

    def zero_grad(self) -> None:
        """Forget every parameter's gradient."""
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move every parameter, gradient and buffer to "cpu" or "cuda", in place."""
        backend_for(device)
        return self._convert(lambda tensor: tensor.to(device))

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert every float parameter, gradient and buffer to a float `dtype`, in place."""
        if dtypes.checked(dtype).kind != "f":
            raise TypeError(f"astype: a model's dtype must be a float, got {np.dtype(dtype)}")
        return self._convert(lambda x: x.astype(dtype) if x.dtype.kind == "f" else x)

    def _convert(self, convert: Callable[[Tensor], Tensor]) -> Self:
        tensors = list(self._tensors().values())
        tensors += [tensor.grad for tensor in tensors if tensor.grad is not None]
        # All copies exist before any is put in place, so a failure leaves the model as it was.
        arrays = [convert(tensor.detach()).data for tensor in tensors]
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.adopt(array)
        return self

    # Saving and loading

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of every parameter and buffer, under each of its dotted names."""
        return {name: Tensor(x, device=x.device) for name, x in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, Operand], strict: bool = True) -> UnmatchedKeys:
        """Copy in Tensors or arrays. All names and shapes must match, or nothing changes.

        Unless `strict`, names that only one side has are skipped, and returned as
        `(missing_keys, unexpected_keys)`.
        """
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict: expected a dict, got {type(state).__name__}. "
                "To read a file, pass minidl.load(path)"
            )
        tensors = self._tensors()
        missing = [name for name in tensors if name not in state]
        unexpected = [name for name in state if name not in tensors]
        if strict and (missing or unexpected):
            raise KeyError(f"load_state_dict: missing keys {missing}, unexpected keys {unexpected}")

        tensors = {name: tensor for name, tensor in tensors.items() if name in state}
        arrays = {}
        for name, tensor in tensors.items():
            try:
                arrays[name] = Tensor(state[name], tensor.dtype, device=tensor.device).data
            except (TypeError, ValueError) as error:
                raise TypeError(f"load_state_dict: {name!r} is not numeric: {error}") from error
            if arrays[name].shape != tensor.shape:
                raise ValueError(
                    f"load_state_dict: {name!r} has shape {arrays[name].shape}, "
                    f"but the model's has {tensor.shape}"
                )
        for name, tensor in tensors.items():
            tensor.data[...] = arrays[name]
            tensor.note_write()
        return UnmatchedKeys(missing, unexpected)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        children = [f"{name}: {x!r}" for name, x in self._members() if isinstance(x, Module)]
        body = "\n" + textwrap.indent("\n".join(children), "  ") + "\n" if children else ""
        return f"{type(self).__name__}({self._arguments()}{body})"

    def _arguments(self) -> str:
        return ""


class Layer(Module):
    """A Module that does one step, and can state its result's shape without running."""

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The result's shape for an input of `input_shape`. Both include the batch axis."""
        raise NotImplementedError(f"{type(self).__name__} must define output_shape")

    def _arguments(self) -> str:
        """The constructor's arguments that it kept under their names, less the defaults."""
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = getattr(self, name, parameter.default)
            if parameter.default is True and not isinstance(value, bool):
                value = value is not None  # `bias=True` is kept as a Parameter
            if isinstance(value, tuple) and value and all(x is value[0] for x in value):
                value = value[0]
            if isinstance(value, Module | Tensor | np.ndarray) or value == parameter.default:
                continue
            is_required = parameter.default is parameter.empty
            shown.append(repr(value) if is_required else f"{name}={value!r}")
        return ", ".join(shown)


@dataclass(eq=False)
class Hook:
    """A registered forward hook. `remove` takes it off, and so does leaving a `with` block."""

    module: Module
    function: Callable[..., Any]
    runs_first: bool

    def remove(self) -> None:
        """Stop calling this hook."""
        self.module._hooks = tuple(hook for hook in self.module._hooks if hook is not self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def _will_not_train(name: str, old: Any, new: Any) -> bool:
    """Whether `new` takes a Parameter's place, or looks like one, and is none."""
    if isinstance(old, Parameter):
        return hasattr(new, "dtype") and not isinstance(new, Parameter)
    members = [] if name.startswith("_") or isinstance(new, set) else _find_members(name, new)
    return any(type(x) is Tensor and x.node is x for _, x in members)


def _find_members(name: str, value: Any) -> Iterator[tuple[str, Member]]:
    if isinstance(value, Module | Tensor):
        yield name, value
    elif isinstance(value, list | tuple | dict):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find_members(f"{name}.{key}", item)
    elif isinstance(value, set | frozenset) and any(isinstance(x, Module | Tensor) for x in value):
        raise TypeError(f"attribute {name!r} is a set, which has no stable order. Use a list")
