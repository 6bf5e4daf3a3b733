"""`compile`, and the module that it returns: it records each call, and finds or makes its plan."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeVar, cast

from minidl._support.containers import Cache
from minidl.backend.base import TunedBackend
from minidl.backend.cpu.threads import get_num_threads
from minidl.compiler.placeholders import Placeholder, Recorder, Signature, Type, is_ours
from minidl.compiler.plan import OpByOp, Plan, StagedPlan
from minidl.compiler.shortcuts import Dependencies, Shortcut, describe, take_effect
from minidl.core import Kernels, Op, Tensor, grad_mode, observers
from minidl.core.backends import get_backend, prefer_speed
from minidl.core.ops.movement import Index
from minidl.nn import Module

MOST_PLANS, MOST_BYTES = 128, 512 << 20
MOST_PARTS = 64  # of one call. After so many graph breaks, the rest runs op by op
MOST_SIGNATURES = 4096
SECOND_LOOK = 64  # calls, after which incomplete dependencies are sought again
PATIENCE = 8  # calls that may need a new plan. So many that need none earn another

Model = TypeVar("Model", bound=Module)


def compile(model: Model) -> Model:
    """A module that gives what `model` gives, sooner. Both have the very same attributes.

    It puts off the ops that `forward` asks for, and runs them together as a plan, with their
    backward pass. Results differ only by rounding. Its `plan` describes the last call. If nobody
    has chosen a backend, its first call makes `numba` the default, where that is installed.

    >>> fast = minidl.compile(nn.Sequential(nn.Conv2D(1, 4, 3), nn.ReLU(), nn.MaxPool2D(2)))
    >>> fast(minidl.ones(8, 1, 6, 6)).shape
    (8, 4, 2, 2)
    """
    if not isinstance(model, Module):
        raise TypeError(f"compile: expected an instance of nn.Module, got {model!r}")
    if isinstance(model, Compiled):
        return model
    kind: type = type(model)
    compiled: object = object.__new__(_compiled_class(kind))
    object.__setattr__(compiled, "__dict__", vars(model))
    object.__setattr__(compiled, "_planner", Planner(model))
    return cast(Model, compiled)


def as_asked(op: str, model: Model, choice: bool | str) -> Model:
    """`model`, compiled unless the `compile` argument of `fit` or its kin is False."""
    if choice not in (True, False, "auto"):
        raise ValueError(f'{op}: compile must be True, False or "auto", got {choice!r}')
    return compile(model) if choice else model


@functools.cache
def _compiled_class(kind: type) -> type:
    """A subclass, so that the compiled module has all the model's methods."""
    return type(kind.__name__, (Compiled, kind), {"__doc__": kind.__doc__})


class Compiled(Module):
    """What a compiled module has besides the attributes of its model."""

    __slots__ = ("_planner",)
    _planner: "Planner"

    @property
    def plan(self) -> Plan:
        """How the last call ran."""
        return self._planner.last

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._planner.run(args, kwargs)

    def _walk(self, owners: tuple[Module, ...] = ()) -> Any:
        return self._planner.model._walk(owners)  # a layer may link back to the model itself

    def __repr__(self) -> str:
        return repr(self._planner.model)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return compile, (self._planner.model,)


class Planner:
    """Keeps a model's plans, each under the recording that it stands for."""

    def __init__(self, model: Module) -> None:
        self.model, self.last = model, Plan("it has not been called yet")
        self.plans: Cache[StagedPlan] = Cache(MOST_PLANS, MOST_BYTES)
        self.signatures: dict[Hashable, Signature | None] = {}
        self.known: Dependencies | None = None  # if they are complete
        self.shortcuts: dict[Hashable, Shortcut | None] = {}
        self.turns = itertools.cycle(range(SECOND_LOOK))
        self.credit, self.refused = float(PATIENCE), deque[Hashable](maxlen=MOST_PARTS)
        self.backward_plans: dict[str, list[Plan]] = {}  # of users' ops, by the op's name

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call the model."""
        prefer_speed()
        backend = get_backend()
        if observers.state.active or not isinstance(backend, TunedBackend):
            watched = "a Tape, another observer or an enclosing compiled module sees its ops"
            unable = f"the {backend.name} backend runs no plans"
            self.last = Plan(watched if observers.state.active else unable)
            return self.model(*args, **kwargs)

        known = self.known
        if not (known.are_unchanged() if known else next(self.turns)):
            found, self.shortcuts = Dependencies(self.model), {}
            self.known = known = found if found.are_complete else None
        key, x = None, args[0] if len(args) == 1 and not kwargs else None
        if known and type(x) is Tensor and id(x) not in known.tensors:
            key = backend, get_num_threads(), grad_mode.is_enabled, describe(x)
            if shortcut := self.shortcuts.get(key):
                self.last = shortcut.plan
                return shortcut.run(x)

        recorder = Recorder(self, backend)
        try:
            with recorder:
                result = self.model(*args, **kwargs)
            slot = result._slot if type(result) is Placeholder else None
        finally:
            self.last = self._finish(recorder)
        if known and key and recorder.is_pure and slot is not None:
            self.shortcuts[key] = Shortcut.of(recorder, known, args[0], result, slot)
        return result

    def run_backward(self, name: str, vjp: Callable[..., Any], *arguments: Any) -> Any:
        """Call the `backward` of a user's op on placeholders, as `run` does a user's `forward`."""
        if not isinstance(backend := get_backend(), TunedBackend):
            return vjp(*arguments)
        recorder = Recorder(self, backend)
        try:
            with recorder:
                return vjp(*arguments)
        finally:
            self.backward_plans.setdefault(name, [])[:] = [self._finish(recorder)]

    def _finish(self, recorder: Recorder) -> Plan:
        recorder.flush(is_last=True)
        plans = recorder.plans
        self.credit = min(PATIENCE, self.credit + (-1 if recorder.has_planned else 1 / PATIENCE))
        if len(plans) == 1 and not recorder.reason:
            return plans[0]
        return Plan(recorder.reason or next((x.reason for x in plans if x.reason), ""), plans)

    def alone(self, op: Op) -> Plan:
        """The part of a printed plan for an op that cannot be put off."""
        name = type(op).__name__
        title = f"by itself, as it needs its inputs' values: {name}"
        return Plan(parts=self.backward_plans.setdefault(name, []), title=title)

    def signature(self, op: Op, types: Sequence[Type]) -> Signature | None:
        """The one Signature of `op` on inputs of `types`. None if the op cannot be put off."""
        kind, settings = type(op), tuple(vars(op).values())
        if type(op) is Index:  # slices have no hash, and arrays of indices may change at each call
            if not all(type(x) in (int, slice) or x is None or x is ... for x in op.key):
                return None
            settings = (repr(op.key),)
        if not kind.__module__.startswith("minidl."):
            return None
        key: Any = kind, kind.forward, kind.backward, settings, types, grad_mode.is_enabled
        try:
            return self.signatures[key]
        except KeyError:
            if len(self.signatures) >= MOST_SIGNATURES:
                self.signatures.clear()
            return self.signatures.setdefault(key, Signature.of(op, types, get_backend()))
        except TypeError:  # a setting without a hash
            return None

    def compute(self, recorder: Recorder, held: Collection[int]) -> dict[int, Tensor]:
        """The results in the `held` slots, by a plan if one pays. Then the effects happen."""
        slots = [x for _, arguments in recorder.effects for x in arguments if type(x) is int]
        wanted = (*held, *slots)
        key = tuple(recorder.ops), wanted, recorder.backend, get_num_threads()
        known = self.plans.get(key)
        plan = known or self._new_plan(key, OpByOp(recorder.ops, wanted), recorder)
        recorder.plans.append(plan)
        results = plan.run(recorder.inputs)
        if isinstance(plan, StagedPlan) and plan is not known:
            self.plans.add(key, plan)  # only its first run tells its size
        take_effect(recorder.effects, results)
        return results

    def _new_plan(self, key: Hashable, ops: OpByOp, recorder: Recorder) -> OpByOp | StagedPlan:
        if len(recorder.plans) >= MOST_PARTS:
            ops.reason = "it has too many graph breaks"
        elif self.credit < 1 and key not in self.refused:
            ops.reason = "its ops or their shapes change at every call"
            self.refused.append(key)
        if ops.reason:
            return ops
        backend, model = cast(TunedBackend, recorder.backend), self.model
        owned = {id(x): name for name, x in [*model.named_parameters(), *model.named_buffers()]}
        names = [owned.get(id(x)) for x in recorder.inputs]
        methods = [name for name, value in vars(Kernels).items() if callable(value)]
        is_stock = is_ours(*[getattr(backend, name) for name in methods])
        recorder.has_planned = True
        self.shortcuts = {}  # which would keep alive the plans that the cache drops
        return StagedPlan(ops, names, backend, is_stock)
