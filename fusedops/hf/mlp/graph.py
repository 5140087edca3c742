"""Reading an MLP's structure from a trace of its forward, with its children as leaves."""

import functools
import operator
from typing import Any

import torch
from torch import fx, nn

from fusedops.hf.core import Guard, ProbeCache, UnrecognisedError, activation, probe
from fusedops.nn.plain import is_observed

_OTHER_FORM = "its forward is not down(activation(gate(x)) * up(x))"


class Structure:
    """An MLP that computes down(activation(gate) * up), by the names of its children. Raises for any other module."""

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        read: set[str] = set()
        with probe.failures_as_unrecognised():
            found = probe.in_both_modes(lambda training: _match(_trace(module, read, training)))
        self.guard = Guard(module, read)
        # `inputs` make gate and up, in the order called. If there is only one, they are the halves of its result.
        self.inputs, self.gate_first, self.down, source = found
        self.child = source if isinstance(source, str) else None  # the activation, unless that is `function`
        with probe.failures_as_unrecognised("its activation has no kernel: "):
            if self.child is None:
                self.function = functools.partial(source[0], **dict(source[1]))
                self.activation = cache.once(source, lambda: activation.name_function(self.function))
            else:
                child = getattr(module, self.child)
                self.activation, read = cache.once(probe.fingerprint(child), lambda: activation.name_module(child))
                self.child_guard = Guard(child, read)

    def activation_changed(self, module: nn.Module) -> str | None:
        """Why the activation of `module` has to be called, if it does."""
        if self.child is None:
            return None
        child = module._modules.get(self.child)
        if child is None or type(child).forward is not self.child_guard.forward:
            return "the activation was replaced after patching"
        if is_observed(child):
            return "the activation has hooks, or a forward of its own"
        return self.child_guard.changed(child)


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
            result = probe.stock_forward(module, leaves, read, training)(x)
    except fx.proxy.TraceError as error:
        raise UnrecognisedError("its forward branches or loops on its input") from error
    if not isinstance(result, fx.Proxy):
        raise UnrecognisedError(_OTHER_FORM)
    graph.output(result.node)
    return graph


def _match(graph: fx.Graph) -> tuple[tuple[str, ...], bool, str, Any]:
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
            return inputs, gate_first, down.target, _activation(activated)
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
    """A child's name, or a function and its keywords."""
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
