"""Rules for activations: ONNX's own node if it has one, and otherwise the steps of the formula."""

from collections.abc import Callable

from minidl.backend.symbols import Symbol, operation
from minidl.core.formulas import Math
from minidl.core.ops import activations
from minidl.export.graph import Graph
from minidl.export.rules.arithmetic import log1p, native
from minidl.export.steps import Step


def formula(graph: Graph, step: Step, op: activations.Activation, x: str) -> str:
    def emit(kind: str, *operands: str | float) -> str:
        names = [a if isinstance(a, str) else graph.constant(a, like=x) for a in operands]
        return log1p(graph, step, op, *names) if kind == "Log1p" else graph.node(kind, *names)

    functions = Math(*map(operation, ["Exp", "Log1p", "Erf", "Sigmoid", "Where"]))
    result: str = op.value(functions, Symbol(x, emit)).value
    return result


def leaky_relu(graph: Graph, step: Step, op: activations.LeakyReLU, x: str) -> str:
    return graph.node("LeakyRelu", x, alpha=op.slope)


def elu(graph: Graph, step: Step, op: activations.ELU, x: str) -> str:
    return graph.node("Elu", x, alpha=op.alpha)


RULES: dict[type, Callable[..., str]] = {
    **dict.fromkeys(activations.Activation.__subclasses__(), formula),
    activations.LeakyReLU: leaky_relu,
    activations.ELU: elu,
    activations.HardSigmoid: native("HardSigmoid", alpha=1 / 6),
    activations.HardSwish: native("HardSwish"),
}
