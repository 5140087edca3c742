"""RMSNorm with a gate, as in Mamba 2 and Qwen3-Next: the norm's kernel and the gated activation's, in either order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fusedops.autograd.function import call, snapshot
from fusedops.autograd.gated_rms_norm import GatedRMSNormFunction
from fusedops.functional.elementwise import gated_activation, rms_norm
from fusedops.hf.core import DTYPES, Guard, Patch, ProbeCache, UnrecognisedError, activation, probe, unsupported
from fusedops.hf.norm import probe as norm_probe
from fusedops.hf.norm.flattened import as_in_a_call
from fusedops.ops.gated_activation import ACTIVATIONS

_SHAPING = {"ndim", "dim", "view", "reshape", "flatten", "unflatten", "squeeze"}
_BATCHES = ((12,), (3, 4), (2, 3, 2))


class Formula(NamedTuple):
    gate_first: bool  # norm(x * activation(gate)), or else norm(x) * activation(gate)
    activation: str
    eps: float
    groups: int  # of channels, each with its own mean square


def apply(formula: Formula, dtype: torch.dtype, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """`dtype` is the result's."""
    given = x, gate, weight
    # A product that is yet to be normed may overflow fp16, so it is kept in fp32, as the models keep it.
    if formula.gate_first or not x.dtype == gate.dtype == dtype:
        x, gate = x.float(), gate.float()
    # Stock code saves casts and products rather than its inputs, so the caller may write to those before backward.
    x, gate, weight = [
        snapshot(new, *given) if new is old else new for new, old in zip((x, gate, weight), given, strict=True)
    ]
    if formula.gate_first:
        x = gated_activation(gate, x, formula.activation)
    if formula.groups > 1:
        grouped = x.unflatten(-1, (formula.groups, x.shape[-1] // formula.groups))
        y = rms_norm(grouped, None, formula.eps).flatten(-2)
        if formula.gate_first:
            y = weight * y.to(dtype)
        else:
            y = gated_activation(gate, (weight * y).to(gate.dtype), formula.activation)
    elif formula.gate_first:
        y = rms_norm(x, weight, formula.eps, weight_in_fp32=True)
    else:
        y = call(GatedRMSNormFunction, x, weight, gate, formula.eps, formula.activation)
    return y.to(dtype).contiguous()


# The dtypes of x, the gate and the weight, and the type of device whose autocast applies -> the result's dtype.
Cases = dict[tuple[torch.dtype, torch.dtype, torch.dtype, str | None], torch.dtype]


class GatedNormPatch(Patch):
    kind = "norm"

    def __init__(self, module: nn.Module, cache: ProbeCache, names: tuple[str, ...]) -> None:
        self.names = names  # of the forward's arguments
        probed = as_in_a_call(module, cache)
        shapes = {name: probe.full_shape(each) for name, each in probed.named_parameters(recurse=False)}
        if [len(shape) for shape in shapes.values()] != [1]:
            raise UnrecognisedError("it takes two inputs, and its parameters are not one weight")
        ((self.weight_name, self.shape),) = shapes.items()
        self.formula, self.ranks, self.cases, read = cache.once(
            probe.fingerprint(probed), lambda: _probe_gated_norm(probed, self.weight_name, self.shape[0])
        )
        super().__init__(module, cache.counter, Guard(module, read))

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        parameters = probe.forward_parameters(module)
        takes_two = len(parameters) == 2 and all(each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters)
        return cls(module, cache, tuple(each.name for each in parameters)) if takes_two else None

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = (*args, *[kwargs[name] for name in self.names[len(args) :] if name in kwargs])
        if len(inputs) != 2 or len(args) + len(kwargs) != 2 or inputs[1] is None:
            return self.fall_back("the call has no gate, or further arguments", module, args, kwargs)
        x, gate = inputs
        weight = getattr(module, self.weight_name)
        if reason := unsupported(x, gate, weight):
            return self.fall_back(reason, module, args, kwargs)
        if x.ndim not in self.ranks or gate.shape != x.shape or not weight.shape == x.shape[-1:] == self.shape:
            return self.fall_back("the input, the gate and the weight have other shapes", module, args, kwargs)
        device_type = "cuda" if x.is_cuda else "cpu"
        autocast = device_type if torch.is_autocast_enabled(device_type) else None
        if (dtype := self.cases.get((x.dtype, gate.dtype, weight.dtype, autocast))) is None:
            return self.fall_back("no kernel computes what it does with these dtypes", module, args, kwargs)
        self.counter.count_fused()
        return apply(self.formula, dtype, x, gate, weight)


class _AnySize(int):
    """A batch's size, which a forward may pass to `view` but not look at: no probe would take the other branch."""

    def _refuse(self, *others: Any) -> NoReturn:
        raise UnrecognisedError("it depends on the size of the batch")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = __hash__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __floordiv__ = __truediv__ = _refuse


class _Operations(norm_probe.NormOperations):
    operations = norm_probe.NormOperations.operations | activation.OPERATIONS | _SHAPING

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "shape" and args[0] is not self.parameters[0]:
            shape = func(*args, **kwargs)
            return (*map(_AnySize, shape[: self.rank - 1]), *shape[self.rank - 1 :])
        return super().apply(name, func, args, kwargs)


def _probe_gated_norm(module: nn.Module, name: str, width: int) -> tuple[Formula, frozenset[int], Cases, set[str]]:
    """The formula, the ranks and dtypes of input for which it holds, and the settings that the module reads."""
    stock = norm_probe.StockNorm(module, [name], _Operations)
    x = norm_probe.rows_of_every_magnitude(width)
    gate, weight = 2 * probe.noise(x.shape, 1), 0.5 + probe.noise((width,), 2)
    by_rank = {len(batch) + 1: (x.view(*batch, -1), gate.view(*batch, -1), weight) for batch in _BATCHES}
    formula = _formula(stock, width, *by_rank[3])
    ranks = frozenset(rank for rank, inputs in by_rank.items() if _agrees(stock, formula, *inputs))
    if 3 not in ranks:
        raise UnrecognisedError("its gradients are not those of a gated RMSNorm, or it depends on the training mode")

    cases = {}
    x, gate = probe.noise((1, 2, width), 0), gate[None, :2]
    for case in itertools.product(DTYPES, DTYPES, DTYPES, (None, "cpu", "cuda")):
        inputs = x.to(case[0]), gate.to(case[1]), weight.to(case[2])
        try:
            expected = stock(*inputs, autocast=case[3])
        except RuntimeError:  # it refuses this mix
            continue
        if expected.dtype in DTYPES and probe.close([apply(formula, expected.dtype, *inputs)], [expected], 0.05):
            cases[case] = expected.dtype
    return formula, ranks, cases, stock.read


def _formula(stock: norm_probe.StockNorm, width: int, *inputs: Tensor) -> Formula:
    expected = stock(*inputs)
    settings = probe.numbers_among(stock.module, stock.read)
    divisors = [value for value in settings if type(value) is int and value > 0 and width % value == 0]
    groups = sorted({1, *divisors, *(width // each for each in divisors)})
    for name, eps, gate_first, count in itertools.product(ACTIVATIONS, stock.likely_eps(), (False, True), groups):
        formula = Formula(gate_first, name, eps, count)
        if probe.close([apply(formula, torch.float32, *inputs)], [expected]):
            return formula
    raise UnrecognisedError(f"it is not an RMSNorm with a gate through one of {', '.join(ACTIVATIONS)}")


def _agrees(stock: norm_probe.StockNorm, formula: Formula, *inputs: Tensor) -> bool:
    ours = probe.with_gradients(lambda *leaves: apply(formula, torch.float32, *leaves), *inputs)
    try:
        evaluated, trained = stock(*inputs, training=False), probe.with_gradients(stock, *inputs)
    except (RuntimeError, ValueError):  # it was written for another rank
        return False
    return probe.close(ours[:1], [evaluated]) and probe.close(ours, trained, 1e-3)
