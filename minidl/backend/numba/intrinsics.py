"""What kernels need of C and Numba lacks: pointer arithmetic, stack memory, atomics and calls."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

MAX_ARGUMENTS = 16
INT = ir.IntType(64)


def intrinsic(result: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make a function for kernels of `emit(builder, *values)`, which writes LLVM code.

    `result` maps the arguments' Numba types to the result's. A constant stays an LLVM constant.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        @functools.wraps(emit)
        def typed(_: Any, *kinds: Any) -> Any:
            def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
                known = map(_known, kinds, values)
                return emit(builder, *known) or context.get_dummy_value()

            return result(*kinds)(*kinds), generate

        typed.__signature__ = inspect.signature(emit)  # type: ignore[attr-defined]
        return extending.intrinsic(prefer_literal=True)(typed)

    return decorate


def _known(kind: Any, value: Any) -> Any:
    if isinstance(kind, types.StringLiteral):
        return kind.literal_value
    return INT(kind.literal_value) if isinstance(kind, types.IntegerLiteral) else value


def first(kind: Any, *_: Any) -> Any:
    """The result has the type of the first argument."""
    return kind


def nothing(*_: Any) -> Any:
    """There is no result."""
    return types.none


@intrinsic(first)
def at(builder: Any, pointer: Any, position: Any) -> Any:
    """A pointer to `pointer[position]`."""
    return builder.gep(pointer, [position])


@intrinsic(lambda _: types.boolean)
def is_given(builder: Any, pointer: Any) -> Any:
    """Whether `pointer` is not null, which stands for None."""
    return cgutils.is_not_null(builder, pointer)


@intrinsic(lambda _: types.CPointer(types.int64))
def ints_at(builder: Any, address: Any) -> Any:
    """An address as a pointer to integers."""
    return builder.inttoptr(address, INT.as_pointer())


@intrinsic(first)
def on_stack(builder: Any, like: Any, count: Any) -> Any:
    """Memory for a constant `count` of what `like` points to, starting on a cache line."""
    with builder.goto_entry_block():
        memory = builder.alloca(like.type.pointee, count)
    memory.align = 64
    return memory


@intrinsic(nothing)
def prefetch(builder: Any, pointer: Any, position: Any) -> None:
    """Start to bring `pointer[position]` into the second-level cache."""
    arguments = builder.gep(pointer, [position]), *map(ir.IntType(32), (0, 2, 1))
    kind = ir.FunctionType(ir.VoidType(), [x.type for x in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, arguments)


@intrinsic(nothing)
def call(builder: Any, address: Any, arguments: Any) -> None:
    """Call the C function at `address`. It reads as many `arguments` as it has parameters."""
    kind = ir.FunctionType(ir.VoidType(), [INT] * MAX_ARGUMENTS)
    values = [builder.load(builder.gep(arguments, [INT(i)])) for i in range(MAX_ARGUMENTS)]
    builder.call(builder.inttoptr(address, kind.as_pointer()), values)


@intrinsic(lambda *_: types.int64)
def atomic_load(builder: Any, pointer: Any, position: Any) -> Any:
    """`pointer[position]`, and with it all that its writer wrote before."""
    return builder.load_atomic(builder.gep(pointer, [position]), "acquire", 8)


@intrinsic(nothing)
def atomic_store(builder: Any, pointer: Any, position: Any, value: Any) -> None:
    """`pointer[position] = value`, after all earlier writes."""
    builder.store_atomic(value, builder.gep(pointer, [position]), "release", 8)


@intrinsic(lambda *_: types.boolean)
def compare_and_swap(builder: Any, pointer: Any, position: Any, old: Any, new: Any) -> Any:
    """Replace `old` by `new`, unless another thread came first. Returns whether it did."""
    outcome = builder.cmpxchg(builder.gep(pointer, [position]), old, new, "acq_rel", "acquire")
    return builder.extract_value(outcome, 1)


@intrinsic(lambda _: types.int64)
def lowest_bit(builder: Any, bits: Any) -> Any:
    """The number of the lowest bit that is set."""
    return builder.cttz(bits, cgutils.true_bit)
