"""Reading an MLP's structure from a trace of its forward, with its children as leaves."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fusedops.hf.core import activation, probe
from fusedops.hf.core.probe import UnrecognisedError

_OTHER_FORM = "its forward is not down(activation(gate(x)) * up(x))"


class Structure(NamedTuple):
    """down(activation(gate) * up), where `inputs` names the children that make gate and up, in the order called."""

    inputs: tuple[str, ...]  # one name: gate and up are the halves of its result
    gate_first: bool
    down: str
    activation: str | tuple[Callable[..., Any], tuple[tuple[str, Any], ...]]  # a child, or a function and its keywords


def read_structure(module: nn.Module) -> tuple[Structure, set[str]]:
    """The structure, and the settings on which it depends."""
    read: set[str] = set()
    with probe.failures_as_unrecognised():
        training, evaluating = (_match(_trace(module, read, mode)) for mode in (True, False))
    if training != evaluating:
        raise UnrecognisedError("it differs between training and evaluation")
    return training, read


class _Leaf:
    """A child that can only be called: whatever a forward learnt by looking inside could change after patching."""

    def __init__(self, name: str, tracer: fx.proxy.TracerBase) -> None:
        self.state = name, tracer

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        name, tracer = object.__getattribute__(self, "state")
        return tracer.create_proxy("call_module", name, args, kwargs)

    def __getattribute__(self, attribute: str) -> Any:
        name, _ = object.__getattribute__(self, "state")
        raise UnrecognisedError(f"it reads `{name}.{attribute}`")


def _trace(module: nn.Module, read: set[str], training: bool) -> fx.Graph:
    # fx.symbolic_trace would replace nn.Module.__call__ for the whole process while it ran.
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    x = fx.Proxy(graph.placeholder("x"), tracer)
    leaves = {name: _Leaf(name, tracer) for name, child in module._modules.items() if child is not None}
    try:
        with probe.OnlyOperations(activation.OPERATIONS | {"chunk"}):
            result = probe.call_stand_in(module, x, leaves, read, training)
    except fx.proxy.TraceError as error:
        raise UnrecognisedError("its forward branches or loops on its input") from error
    if not isinstance(result, fx.Proxy):
        raise UnrecognisedError(_OTHER_FORM)
    graph.output(result.node)
    return graph


def _match(graph: fx.Graph) -> Structure:
    nodes = list(graph.nodes)
    x, down = nodes[0], nodes[-1].args[0]
    products = [node for node in nodes if _calls(node, operator.mul, torch.mul, "mul")]
    if not products:
        raise UnrecognisedError("it has no gate")
    product = products[-1]
    if _is_child_of(down, product) and len(product.args) == 2 and not product.kwargs:
        for activated, up in (product.args, product.args[::-1]):
            if not (isinstance(activated, fx.Node) and isinstance(up, fx.Node) and len(activated.args) == 1):
                continue
            gate = activated.args[0]
            sources = _sources(x, gate, up)
            # Every node must be accounted for: one that feeds nothing may still work in place.
            if sources is None or {*sources, x, gate, up, activated, product, down} != set(nodes[:-1]):
                continue
            inputs = tuple(str(node.target) for node in nodes if node in sources and node.op == "call_module")
            gate_first = nodes.index(gate) < nodes.index(up) if len(inputs) == 2 else bool(up.args[1] == 1)
            return Structure(inputs, gate_first, down.target, _activation(activated))
    steps = ", ".join(getattr(node.target, "__name__", str(node.target)) for node in nodes[1:-1])
    raise UnrecognisedError(f"{_OTHER_FORM}: it runs {steps}")


def _sources(x: fx.Node, gate: Any, up: Any) -> list[Any] | None:
    """The nodes that lead from x to gate and up: two projections, or one and its split."""
    if gate is not up and _is_child_of(gate, x) and _is_child_of(up, x):
        return [gate, up]
    if not (_calls(gate, operator.getitem) and _calls(up, operator.getitem)):
        return None
    split = gate.args[0]
    halves = (gate.args[1], up.args[1])
    if up.args[0] is not split or halves not in ((0, 1), (1, 0)) or not _calls(split, torch.chunk, "chunk"):
        return None
    options = dict(zip(("chunks", "dim"), split.args[1:], strict=False), **split.kwargs)
    return [split.args[0], split] if options == {"chunks": 2, "dim": -1} and _is_child_of(split.args[0], x) else None


def _activation(node: fx.Node) -> Any:
    if _is_child_of(node, node.args[0]):
        return node.target
    if node.op == "call_function" and len(node.all_input_nodes) == 1:
        return node.target, tuple(node.kwargs.items())
    raise UnrecognisedError(_OTHER_FORM)


def _calls(node: Any, *targets: Any) -> bool:
    return isinstance(node, fx.Node) and node.op in ("call_function", "call_method") and node.target in targets


def _is_child_of(node: Any, argument: Any) -> bool:
    """Whether `node` calls a child module on `argument` and nothing else."""
    return isinstance(node, fx.Node) and node.op == "call_module" and node.args == (argument,) and not node.kwargs
