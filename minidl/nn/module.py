"""Module, Layer, Sequential and Parameter: the parts from which models are built."""

from __future__ import annotations

import inspect
import reprlib
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minidl._support.containers import leaves
from minidl.core import Operand, Padding, Tensor, backend_for, dtypes, torch_hints
from minidl.core import window as windows
from minidl.core.shapes import Shape, Sizes, is_integer, per_axis
from minidl.nn.functional import checks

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

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            return torch_hints.missing_attribute(self, Module, name, "model")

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

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Every Parameter at any depth, once, with its first dotted name."""
        return _distinct(self._walk(), lambda member: isinstance(member, Parameter))

    def parameters(self) -> list[Parameter]:
        """Every Parameter at any depth, once."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """Every buffer at any depth, once, with its first dotted name."""
        return _distinct(self._walk(), lambda member: not isinstance(member, Module | Parameter))

    def named_modules(self) -> list[tuple[str, Module]]:
        """This module, named "", and every module inside it, once."""
        return [("", self), *_distinct(self._walk(), lambda member: isinstance(member, Module))]

    def modules(self) -> list[Module]:
        """This module and every module inside it, once."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """The modules that this one holds directly, once, with their first names."""
        return _distinct(self._members(), lambda member: isinstance(member, Module))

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
class Hook(AbstractContextManager["Hook"]):
    """A registered forward hook. `remove` takes it off, and so does leaving a `with` block."""

    module: Module
    function: Callable[..., Any]
    runs_first: bool

    def remove(self) -> None:
        """Stop calling this hook."""
        self.module._hooks = tuple(hook for hook in self.module._hooks if hook is not self)

    def __exit__(self, *_: object) -> None:
        self.remove()


def _distinct(members: Iterator[tuple[str, Member]], keep: Callable[[Member], bool]) -> list[Any]:
    found: dict[int, tuple[str, Member]] = {}
    for name, member in members:
        if keep(member):
            found.setdefault(id(member), (name, member))
    return list(found.values())


def _will_not_train(name: str, old: Any, new: Any) -> bool:
    """Whether `new` takes a Parameter's place, or looks like one, and is none."""
    if isinstance(old, Parameter):
        return hasattr(new, "dtype") and not isinstance(new, Parameter)
    members = [] if name.startswith("_") or isinstance(new, set) else _find_members(name, new)
    return any(type(x) is Tensor and x.node is x for _, x in members)


def _find_members(name: str, value: Any) -> Iterator[tuple[str, Member]]:
    for path, leaf in leaves(value, (name,)):
        if isinstance(leaf, Module | Tensor):
            yield ".".join(map(str, path)), leaf
        elif isinstance(leaf, set | frozenset) and any(_find_members(name, list(leaf))):
            raise TypeError(f"attribute {name!r} is a set, which has no stable order. Use a list")


class Sequential(Module):
    """Feeds each module's result to the next. The modules are named "0", "1" and so on."""

    def __init__(self, *modules: Module) -> None:
        self.layers = [_checked(module) for module in modules]

    def append(self, module: Module) -> Self:
        """Add `module` at the end."""
        self.layers.append(_checked(module))
        return self

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def output_shape(self, input_shape: Sequence[int]) -> Shape:
        """The result's shape, batch axis included, if every module can state its own."""
        shape = tuple(input_shape)
        for layer in self.layers:
            if not hasattr(layer, "output_shape"):
                raise TypeError(f"{type(layer).__name__} has no output_shape. Use minidl.summary")
            shape = layer.output_shape(shape)
        return shape

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Module]:
        return iter(self.layers)

    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*self.layers[index]) if isinstance(index, slice) else self.layers[index]

    def __setitem__(self, index: int, module: Module) -> None:
        self.layers[index] = _checked(module)

    def _members(self) -> Iterator[tuple[str, Member]]:
        for name, member in super()._members():
            yield name.removeprefix("layers."), member


def _checked(module: Any) -> Module:
    if not isinstance(module, Module):
        raise TypeError(
            f"Sequential: expected instances of Module, such as ReLU(), got {module!r}. "
            "Unpack a list with Sequential(*modules)"
        )
    return module


class ImageLayer(Layer):
    """A layer for images with `rank` spatial axes, in `data_format`."""

    rank: ClassVar[int]

    def __init__(self, *, data_format: str = "NCHW") -> None:
        checks.is_channels_last(self._name, data_format)
        self.data_format = data_format

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _images(self, shape: Sequence[int]) -> checks.Images:
        if not all(map(is_integer, shape)):
            raise TypeError(f"{self._name}: a shape holds integers, batch included, got {shape}")
        return checks.images_of(self._name, shape, self.data_format, [self.rank])

    def _checked(self, x: Operand) -> Operand:
        """`x`, if it has this layer's rank. The functions would accept any."""
        shape = checks.shape_of(x)
        if len(shape) != self.rank + 2:
            self._images(shape)
        return x

    def _per_axis(self, name: str, value: Sizes, minimum: int = 1) -> Shape:
        return per_axis(self._name, name, value, self.rank, minimum)

    def _checked_padding(self, padding: Padding) -> Padding:
        pairs = windows.parse_padding(self._name, padding, self.rank)
        return padding if isinstance(padding, int | str) else pairs
