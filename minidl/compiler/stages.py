"""A stage: ops that all lead to one result. It becomes two programs, and one op on the tape."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minidl.backend.base import TunedBackend, fresh
from minidl.backend.program import Call, Program, Runner, Variable, program_of
from minidl.backend.vocabulary import LAYERS, PRODUCTS, VIEWS, Form, form_of
from minidl.compiler import fusion
from minidl.compiler.lowering import Lowering
from minidl.core import Array, Tensor, checks, engine
from minidl.core.engine import BackwardPass, Grads, Op, Record, grad_mode


def replay(ops: Sequence[Call], tensors: dict[Variable, Tensor]) -> dict[Variable, Tensor]:
    """Run `ops` one by one on the `tensors`, to which their results are added."""
    for call in ops:
        with engine.recording(call.outputs[0].requires_grad):
            output = call.kernel(*[tensors[x] for x in call.operands])
        results = output if isinstance(output, tuple) else [output]
        tensors.update(zip(call.outputs, results, strict=True))
    return tensors


class Stage:
    """The programs that turn `inputs` into `results`, and the first result's gradient into theirs.

    The other results are auxiliary. `passes` holds the calls after each pass that changed them.
    """

    def __init__(
        self, ops: list[Call], needed: Collection[Variable], backend: TunedBackend, is_stock: bool
    ) -> None:
        self.ops, self.backend, root = ops, backend, ops[-1].outputs[0]
        whole = program_of(ops, needed)
        self.inputs, self.results = whole.inputs, [root, *(y for y in whole.outputs if y != root)]
        self.reached = {root} if root.requires_grad else set()  # by the root's gradient
        for call in reversed(ops):
            if call.outputs[0] in self.reached:
                self.reached.update(x for x in call.inputs if x.requires_grad)

        self.passes: dict[str, list[str]] = {}
        self._numbers = itertools.count()
        self._note("recording", ops)
        if is_stock:  # a rule might drop the very kernel that a user has replaced
            ops = self._fused(list(map(fusion.pool_tiles, ops)), self.results, fusion.ON_OPS)
        forward, backward = self._lower(ops, Lowering(backend, is_stock))
        self._note("lowering", forward)
        cheap = [x for x in forward if backend.recomputes(x) and x.outputs[0] not in self.outputs]
        backward = _with_recomputed(backward, cheap)
        self._note("gradients", backward)

        gradients = [x for x in dict.fromkeys(self.grads) if x]
        read = [*program_of(backward, ()).inputs, *gradients]
        made = {y for call in forward for y in call.outputs}
        self.kept = list(dict.fromkeys(x for x in read if x in made))  # from forward for backward
        self.saved = [index for index, x in enumerate(self.inputs) if x in read]
        given = [self.grad, *self.kept, *(self.inputs[index] for index in self.saved)]
        outputs = [*self.outputs, *self.kept]
        forward = self._fused(forward, outputs, fusion.ON_KERNELS)
        backward = self._fused(backward, gradients, fusion.ON_KERNELS)
        self.unshared = _unshared(backward, gradients)
        self.programs = Program(forward, self.inputs, outputs), Program(backward, given, gradients)
        self.segments = _link(self.programs, {*self.outputs, *gradients}, backend)
        self.run_forward, self.run_backward = (Runner(x, backend) for x in self.programs)

    def _lower(self, ops: list[Call], lowering: Lowering) -> tuple[list[Call], list[Call]]:
        """Run the ops on symbols, and then the tape's own backward pass. Returns both's calls."""
        tensors = {x: lowering.symbol(x, x in self.reached) for x in self.inputs}
        root, self.is_traced = self.results[0], False
        self.grad = Variable(root.shape, name=f"d{root.name}", dtype=root.dtype)
        with lowering:
            names = {}  # of the gradient that goes to each node of the tape
            for x, tensor in replay(ops, tensors).items():
                lowered, names[tensor.node] = lowering.variable(tensor), f"d{x.name}"
                lowered.name = lowered.name or x.name
            count = len(lowering.calls)
            grads: Any = {tensors[root].node: lowering.symbol(self.grad)}

            def vjp(record: Record, result_grads: Grads) -> Grads:
                if all(grad is None for grad in result_grads):
                    return [None] * len(record.sources)
                input_grads = record.vjp(result_grads)
                for source, grad in zip(record.sources, input_grads, strict=True):
                    if grad is not None and not (variable := lowering.variable(grad)).name:
                        variable.name = names.get(source, "")
                return input_grads

            # A `backward` that fails on symbols will run on real tensors instead.
            with engine.no_grad(), contextlib.suppress(Exception):
                engine.backpropagate(engine.topological_order(grads), grads, vjp)
                self.is_traced = True
        self.outputs = [lowering.variable(tensors[y]) for y in self.results]
        found = [grads.get(tensors[x]) if self.is_traced else None for x in self.inputs]
        self.grads = [None if grad is None else lowering.variable(grad) for grad in found]
        used = set(_used(lowering.calls, [*self.outputs, *filter(None, self.grads)]))
        forward, backward = lowering.calls[:count], lowering.calls[count:]
        return [x for x in forward if x in used], [x for x in backward if x in used]

    def _fused(
        self, calls: list[Call], needed: Collection[Variable], rules: Iterable[fusion.Rule]
    ) -> list[Call]:
        for rule in rules:
            if (fused := fusion.rewrite(calls, needed, rule)) != calls:
                self._note(rule.__name__, calls := fused)
        return calls

    def _note(self, title: str, calls: list[Call]) -> None:
        for y in [y for call in calls for y in call.outputs if not y.name]:
            y.name = f"u{next(self._numbers)}"
        self.passes[title] = self.passes.get(title, []) + list(map(str, calls))

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        """The results, of which the first is on the tape if it needs a gradient."""
        if not self.reached:
            arrays = self.run_forward(*[x._data for x in inputs])
            return list(map(Tensor.wrap, arrays))
        # The backward pass must not go on through an input that only ops without gradients read.
        pairs = zip(self.inputs, inputs, strict=True)
        linked = [x if v in self.reached or not v.requires_grad else x.detach() for v, x in pairs]
        was_enabled, grad_mode.is_enabled = grad_mode.is_enabled, True
        try:
            results: Sequence[Tensor] = engine.run(CompiledStage(self), linked)
        finally:
            grad_mode.is_enabled = was_enabled
        return results


class CompiledStage(Op):
    """One call of a stage. It holds what the forward program keeps for the backward program."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.num_aux = stage, len(stage.results) - 1

    def forward(self, *arrays: Array) -> tuple[Array, ...]:
        results = self.stage.run_forward(*arrays)
        self.kept, self.time = results[1 + self.num_aux :], next(checks.clock)
        return tuple(results[: 1 + self.num_aux])

    def backward(self, grad: Tensor, *inputs: Tensor) -> Any:
        stage = self.stage
        if grad_mode.is_enabled or not stage.is_traced:
            return self._backward_op_by_op(grad, inputs)
        if any(checks.written_since(x, self.time) for x in self.kept if hasattr(x, "base")):
            checks.refuse_stale(type(self).__name__)  # it shares memory with an input or a result
        saved = [inputs[index]._data for index in stage.saved]
        arrays = stage.run_backward(grad._data, *self.kept, *saved)
        grads = dict(zip(stage.programs[1].outputs, arrays, strict=True))
        fresh.update({id(grads[x]): grads[x] for x in stage.unshared})
        return [x and Tensor.wrap(grads[x]) for x in stage.grads]

    def _backward_op_by_op(self, grad: Tensor, inputs: Sequence[Tensor]) -> Any:
        """For a second derivative, run the stage's ops again, and backpropagate through them."""
        # Copies are nodes of their own, even if one input was computed from another.
        with engine.enable_grad():
            copies = {x: y.copy() for x, y in zip(self.stage.inputs, inputs, strict=False)}
        nodes: list[Any] = [x.node for x in copies.values()]
        start: Any = {replay(self.stage.ops, copies)[self.stage.results[0]].node: grad}
        targets = [node for node in nodes if node is not None]
        totals = BackwardPass(start, targets, create_graph=grad_mode.is_enabled).run()
        return [totals.get(node) for node in nodes]


def _used(calls: Sequence[Call], needed: Iterable[Variable]) -> list[Call]:
    """Those of `calls` on which the `needed` variables depend."""
    needed, used = set(needed), []
    for call in reversed(calls):
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            used.append(call)
    return used[::-1]


def _with_recomputed(backward: Sequence[Call], cheap: Sequence[Call]) -> list[Call]:
    """What a `cheap` call makes from an array that is kept anyway, backward makes again."""
    available, makers = {x for call in backward for x in call.inputs}, {}
    for call in cheap:
        large = [x for x in call.inputs if x.size == call.outputs[0].size]
        if len(large) == 1 and large[0] in available:
            makers[call.outputs[0]] = call
            available.add(call.outputs[0])

    def with_makers(call: Call) -> list[Call]:
        return [y for x in call.inputs if x in makers for y in with_makers(makers.pop(x))] + [call]

    return [y for call in backward for y in with_makers(call)]


def _unshared(calls: Sequence[Call], gradients: Sequence[Variable]) -> list[Variable]:
    """The weights' gradients that lie in new memory, each in its own."""
    origins = {y: y for call in calls for y in call.outputs if _form(call)[1] == "w"}
    for call in calls:
        if call.name.lower() == "reshape" and call.operands[0] in origins:
            origins[call.outputs[0]] = origins[call.operands[0]]
    return list({origins[x]: x for x in gradients if x in origins}.values())


def _form(call: Call) -> Form:
    """A call's form, which is empty if the call is not in the vocabulary."""
    return form_of(call.kernel, call.operands, call.settings) or Form("", "", ())


class _Batch(NamedTuple):
    """What the calls of a segment have in common."""

    images: int
    dtype: str  # its letter


def _link(programs: Sequence[Program], public: set[Variable], backend: TunedBackend) -> list[Call]:
    """Let the backend link each run of calls that it can take together, which is called a segment.

    In the programs, one call then stands for each segment. Returns those calls.
    """
    images: dict[Variable, _Batch] = {}
    forward, backward = programs
    groups = [_grouped(forward.calls, images, backend)]
    if forward.outputs[0] in images:  # then so is its gradient, which comes from outside
        images[backward.inputs[0]] = images[forward.outputs[0]]
        public.add(backward.inputs[0])
    groups.append(_grouped(backward.calls, images, backend))
    inner: dict[tuple[Variable, str], Variable] = {}  # each variable in each role that it plays

    def in_role(x: Any, role: str) -> Any:
        return x and inner.setdefault((x, role), replace(x, per_image=role == "i", constant=None))

    def inside(call: Call) -> Call:
        roles, result, _ = _form(call)
        operands = list(map(in_role, call.operands, roles))
        outputs = [in_role(y, result) for y in call.outputs]
        return replace(call, operands=operands, outputs=outputs)

    alike: dict[_Batch, list[Call]] = defaultdict(list)
    for batch, calls in itertools.chain(*groups):
        public.update(x for call in calls for x in call.inputs if images.get(x) != batch)
        if batch:
            calls[:] = map(inside, calls)
            alike[batch] += calls
    outer = {y: x for (x, _), y in inner.items()}
    # Images that only segments of their own batch read can stay in the backend's own form.
    private = {inner[x, "i"] for x in set(images) - public if (x, "w") not in inner}
    chunks = {x: min(x.images, backend.count_chunks(calls, x.dtype)) for x, calls in alike.items()}

    segments = []
    for program, group in zip(programs, groups, strict=True):
        needed, steps = set(program.outputs), list[Call]()
        for batch, calls in reversed(group):
            if batch:
                part = program_of(calls, {inner.get((x, role)) for x in needed for role in "iw"})
                part.batch, part.chunks = batch.images, chunks[batch]
                part.private = private.intersection([*part.inputs, *part.outputs])
                part.is_compiled, part.is_inference = True, not backward.calls
                read, made = ([outer[x] for x in side] for side in (part.inputs, part.outputs))
                calls = [Call(backend.link(part, batch.dtype), read, made)]
                segments += calls
            needed.update(x for call in calls for x in call.inputs)
            steps[:0] = calls
        program.calls = steps
    return segments


def _batch_of(
    call: Call, form: Form, images: dict[Variable, _Batch], backend: TunedBackend
) -> _Batch | None:
    """The batch of a call that reads images, or None if it is better left by itself."""
    given = [x for x, role in zip(call.operands, form.operands, strict=False) if role == "i"]
    arrays = [*given, *(call.outputs if form.results == "i" else ())]
    rows = math.gcd(*[x.shape[0] for x in arrays])
    floats = {x.dtype.char for x in [*call.inputs, *call.outputs]} - {"?"}
    for batch in [images[x] for x in given if x in images and call.kernel not in LAYERS]:
        if rows % batch.images == 0 and floats <= {batch.dtype}:
            return batch
    is_large = any(len(x.shape) > 1 and x.size >= backend.least_light_work for x in arrays)
    repays = call.kernel in LAYERS | PRODUCTS or (is_large and call.kernel not in VIEWS)
    return _Batch(rows, floats.pop()) if repays and floats else None


def _grouped(
    calls: Sequence[Call], images: dict[Variable, _Batch], backend: TunedBackend
) -> list[tuple[_Batch | None, list[Call]]]:
    """The calls in as few groups as can run one after the other, each with its batch.

    That is None for calls that run by themselves. What segments make per image joins `images`.
    """
    forms = {call: form for call in calls if (form := _form(call))[0] and backend.accepts(call)}
    batches: dict[Call, _Batch | None] = {}
    for call, form in forms.items():
        if "i" in form.operands and (batch := _batch_of(call, form, images, backend)):
            batches[call] = batch
            images.update(dict.fromkeys(call.outputs if form.results == "i" else (), batch))
    batch = None
    for call, form in reversed(forms.items()):  # work on weights goes with the images that follow
        batch = batches.get(call, batch)
        if "i" not in form.operands and batch and batch.dtype == call.outputs[0].dtype.char:
            batches[call] = batch

    # Segments take the odd turns. A value that changes its role must leave its segment first.
    groups: dict[tuple[int, _Batch | None], list[Call]] = defaultdict(list)
    made: dict[Variable, tuple[int, _Batch | None, str]] = {}
    for call in calls:
        batch, turn = batches.get(call), 0
        roles, result, _ = forms[call] if batch else ("", "", ())
        for x, role in zip(call.operands, roles or itertools.repeat(""), strict=False):
            if x in made:
                turn = max(turn, made[x][0] + (made[x][1:] != (batch, role)))
        turn += turn % 2 != bool(batch)
        groups[turn, batch].append(call)
        made.update(dict.fromkeys(call.outputs, (turn, batch, result)))
    return [(batch, group) for (_, batch), group in sorted(groups.items(), key=lambda x: x[0][0])]
