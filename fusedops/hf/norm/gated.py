"""RMSNorm with a gate, as in Mamba 2 and Qwen3-Next: the norm's kernel and the gated activation's, in either order."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fusedops.autograd.function import snapshot
from fusedops.functional.elementwise import gated_activation, rms_norm
from fusedops.hf.core import activation, probe
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import DTYPES, unsupported
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.norm import probe as norm_probe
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
    # The models save casts and products, so the caller may write to what it gave.
    x, gate, weight = [
        snapshot(new, *given) if new is old else new for new, old in zip((x, gate, weight), given, strict=True)
    ]
    if formula.gate_first:
        x = gated_activation(gate, x, formula.activation)
    if formula.groups == 1:
        y = rms_norm(x, weight, formula.eps, weight_in_fp32=True)
    else:
        grouped = x.unflatten(-1, (formula.groups, x.shape[-1] // formula.groups))
        y = rms_norm(grouped, None, formula.eps).flatten(-2)
        y = weight * (y.to(dtype) if formula.gate_first else y)
    if not formula.gate_first:
        y = gated_activation(gate, y.to(gate.dtype), formula.activation)
    return y.to(dtype).contiguous()


class Finding(NamedTuple):
    formula: Formula
    ranks: frozenset[int]
    # The dtypes of x, the gate and the weight, and whose autocast applies -> the result's dtype.
    cases: dict[tuple[torch.dtype, torch.dtype, torch.dtype, str | None], torch.dtype]
    read: set[str]


class GatedNormPatch(Patch):
    kind = "norm"

    def __init__(self, module: nn.Module, cache: ProbeCache, names: tuple[str, ...]) -> None:
        self.names = names  # of the forward's arguments
        shapes = {name: probe.full_shape(each) for name, each in module.named_parameters(recurse=False)}
        if [len(shape) for shape in shapes.values()] != [1]:
            raise UnrecognisedError("it takes two inputs, and its parameters are not one weight")
        ((self.weight_name, self.shape),) = shapes.items()
        finding = cache.once(probe.fingerprint(module), _Prober(module, self.weight_name, self.shape[0]).examine)
        super().__init__(module, cache.counter, Guard(module, finding.read))
        self.formula, self.ranks, self.cases = finding[:3]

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
    def __init__(self, weight: Tensor, widen: bool, rank: int) -> None:
        super().__init__([weight], widen)
        self.allowed = {*self.allowed, *activation.OPERATIONS, *_SHAPING}
        self.batch_rank = rank - 1

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "shape" and args[0] is not self.parameters[0]:
            shape = func(*args, **kwargs)
            return (*map(_AnySize, shape[: self.batch_rank]), *shape[self.batch_rank :])
        return super().apply(name, func, args, kwargs)


class _Prober:
    def __init__(self, module: nn.Module, weight_name: str, width: int) -> None:
        self.module, self.weight_name, self.width = module, weight_name, width
        self.read: set[str] = set()

    def examine(self) -> Finding:
        x = norm_probe.rows_of_every_magnitude(self.width)
        gate, weight = 2 * probe.noise(x.shape, 1), 0.5 + probe.noise((self.width,), 2)
        formula = self.formula(x.view(3, 4, -1), gate.view(3, 4, -1), weight)
        batches = [
            batch for batch in _BATCHES if self.agrees(formula, x.view(*batch, -1), gate.view(*batch, -1), weight)
        ]
        if (3, 4) not in batches:
            raise UnrecognisedError(
                "its gradients are not those of a gated RMSNorm, or it depends on the training mode"
            )

        cases = {}
        x, gate = probe.noise((1, 2, self.width), 0), gate[None, :2]
        for case in itertools.product(DTYPES, DTYPES, DTYPES, (None, "cpu", "cuda")):
            inputs = x.to(case[0]), gate.to(case[1]), weight.to(case[2])
            try:
                expected = self.stock(*inputs, autocast=case[3])
            except RuntimeError:  # it refuses this mix
                continue
            if expected.dtype in DTYPES and probe.close([apply(formula, expected.dtype, *inputs)], [expected], 0.05):
                cases[case] = expected.dtype
        return Finding(formula, frozenset(len(batch) + 1 for batch in batches), cases, self.read)

    def formula(self, *inputs: Tensor) -> Formula:
        expected = self.stock(*inputs)
        settings = probe.numbers_among(self.module, self.read)
        divisors = [value for value in settings if type(value) is int and value > 0 and self.width % value == 0]
        groups = sorted({1, *divisors, *(self.width // each for each in divisors)})
        for name, eps, gate_first, count in itertools.product(
            ACTIVATIONS, norm_probe.likely_eps(self.module, self.read), (False, True), groups
        ):
            if probe.close(
                [apply(formula := Formula(gate_first, name, eps, count), torch.float32, *inputs)], [expected]
            ):
                return formula
        raise UnrecognisedError(f"it is not an RMSNorm with a gate through one of {', '.join(ACTIVATIONS)}")

    def agrees(self, formula: Formula, *inputs: Tensor) -> bool:
        ours = probe.with_gradients(lambda *leaves: apply(formula, torch.float32, *leaves), *inputs)
        try:
            evaluated, trained = self.stock(*inputs, training=False), probe.with_gradients(self.stock, *inputs)
        except (RuntimeError, ValueError):  # it was written for another rank
            return False
        return probe.close(ours[:1], [evaluated]) and probe.close(ours, trained, 1e-3)

    def stock(
        self, x: Tensor, gate: Tensor, weight: Tensor, *, training: bool = True, autocast: str | None = None
    ) -> Tensor:
        given = x.clone(), gate.clone()
        stand_in = probe.stand_in(self.module, {self.weight_name: weight}, self.read, training)
        with norm_probe.autocast_flag(autocast), _Operations(weight, autocast == "cuda", x.ndim):
            result = type(self.module).forward(stand_in, *given)
        if not all(map(torch.equal, given, (x, gate))):
            raise UnrecognisedError("it overwrites its inputs")
        if not isinstance(result, Tensor):
            raise UnrecognisedError("it does not return one tensor")
        return result
