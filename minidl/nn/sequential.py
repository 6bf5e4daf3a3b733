"""A chain of modules."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

from minidl.nn.module import Member, Module
from minidl.shapes import Shape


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
