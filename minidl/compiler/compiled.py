"""`compile`, and the Module that it returns: it finds or makes a plan for each call."""

import functools
from collections.abc import Hashable
from typing import Any, TypeVar, cast

from minidl._support.containers import Cache
from minidl.backend.cpu.threads import get_num_threads
from minidl.compiler.guards import Attributes, describe
from minidl.compiler.nesting import flatten
from minidl.compiler.plan import Plan, StagedPlan
from minidl.compiler.tracing import Obstacle, trace
from minidl.core import engine, observers, rng
from minidl.core.backends import get_backend
from minidl.core.tensor import Tensor
from minidl.nn import Module

MOST_PLANS, MOST_BYTES = 16, 128 << 20
PATIENCE = 8  # new plans in a row, after which a call must come twice to get one

Model = TypeVar("Model", bound=Module)


def compile(model: Model) -> Model:
    """A twin of `model` that runs faster. It has the very same parameters, buffers and attributes.

    The first call with each shape and mode traces `forward`, and plans it together with its
    backward pass. Results differ only by rounding. The twin's `plan` describes the last call.

    >>> fast = minidl.compile(nn.Sequential(nn.Conv2D(1, 4, 3), nn.ReLU(), nn.MaxPool2D(2)))
    >>> fast(minidl.ones(8, 1, 6, 6)).shape
    (8, 4, 2, 2)
    """
    if not isinstance(model, Module):
        raise TypeError(f"compile: expected an instance of nn.Module, got {model!r}")
    if isinstance(model, Compiled):
        return model
    kind: type = type(model)
    twin: object = object.__new__(_twin_class(kind))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_planner", _Planner(model))
    return cast(Model, twin)


@functools.cache
def _twin_class(kind: type) -> type:
    """A subclass, so that the twin has all the model's methods."""
    return type(kind.__name__, (Compiled, kind), {"__doc__": kind.__doc__})


class Compiled(Module):
    """What a compiled model has besides the attributes of its model."""

    __slots__ = ("_planner",)
    _planner: "_Planner"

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


class _Planner:
    """Keeps a model's plans, each under all that it takes for granted."""

    __slots__ = ("attributes", "last", "last_key", "misses", "model", "plans")

    def __init__(self, model: Module) -> None:
        self.model, self.attributes = model, Attributes(model)
        self.plans: Cache[Plan] = Cache(MOST_PLANS, MOST_BYTES)
        self.last, self.misses = Plan("it has not been called yet"), 0
        self.last_key: Hashable = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        self.last = plan = self._find(args, kwargs, tensors)
        if isinstance(plan, StagedPlan):
            random_state = rng.get_rng_state() if plan.draws else None
            try:
                return plan.run(tensors)
            except Obstacle as obstacle:
                self.last = self.plans.add(self.last_key, Plan(str(obstacle)))
                if random_state:
                    rng.set_rng_state(random_state)
        return self.model(*args, **kwargs)

    def _find(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> Plan:
        backend: Any = get_backend()
        if observers.state.active:
            return Plan("a Tape, detect_anomaly or another observer is watching")
        if not hasattr(backend, "link"):
            return Plan(f"the {backend.name} backend runs no plans")
        try:
            structure = flatten((args, kwargs), tensors)
        except TypeError as error:
            return Plan(f"an argument is {error}. Pass Tensors")
        attributes = self.attributes
        if not attributes.are_current():
            self.attributes = attributes = Attributes(self.model)
        if attributes.obstacle:
            return Plan(attributes.obstacle)

        modes = backend, get_num_threads(), engine.grad_mode.is_enabled
        key = modes, structure, *map(describe, tensors), attributes.key()
        is_repeated, self.last_key = self.misses > PATIENCE and key == self.last_key, key
        if (plan := self.plans.get(key)) is not None:
            self.misses = 0
            return plan
        self.misses += 1
        if self.misses > PATIENCE and not is_repeated:
            return Plan("its inputs' shapes or its attributes change at every call")
        try:
            plan = StagedPlan(
                trace(self.model, attributes, structure, tensors), backend, attributes
            )
        except Obstacle as obstacle:
            plan = Plan(str(obstacle))
        return self.plans.add(key, plan)


def as_asked(op: str, model: Model, choice: bool | str) -> Model:
    """`model` or its twin, for the `compile` argument of `fit` and its kin.

    "auto" compiles a model that has only our own layers, as no trace can freeze what they do.
    """
    if choice not in (True, False, "auto"):
        raise ValueError(f'{op}: compile must be True, False or "auto", got {choice!r}')
    if choice == "auto":
        choice = all(
            type(module).__module__.startswith("minidl.") and "forward" not in vars(module)
            for module in model.modules()
        )
    return compile(model) if choice else model
