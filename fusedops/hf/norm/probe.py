"""Finding which kernel, if any, computes a norm, for each mix of dtypes that it may meet."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.autograd.function import call
from fusedops.autograd.layer_norm import LayerNormFunction
from fusedops.autograd.rms_norm import RMSNormFunction
from fusedops.functional.elementwise import poly_norm
from fusedops.hf.core import probe
from fusedops.hf.core.inputs import DTYPES
from fusedops.hf.core.probe import UnrecognisedError

_OPERATIONS = probe.ARITHMETIC | probe.CASTS | probe.POWERS | {"mean", "sum", "var", "layer_norm", "rms_norm"}
# Of those, the ones that CUDA's autocast runs in fp32. The CPU's autocast changes none.
_WIDENED = {"pow", "square", "rsqrt", "reciprocal", "rdiv", "rtruediv", "sum", "layer_norm"}
_LITERAL_EPS = (1e-5, 1e-6, 1e-8, 1e-12)  # for a forward that spells its eps out
_ANY_WIDTH = 211  # a prime, so that a fixed divisor or group size cannot fit by chance


class Formula(NamedTuple):
    op: str
    eps: float
    offset: float = 0.0
    weight_in_fp32: bool = False


def apply(formula: Formula, x: Tensor, weight: Any = None, bias: Any = None) -> Tensor:
    op, eps, offset, weight_in_fp32 = formula
    if op == "rms_norm":
        return call(RMSNormFunction, x, weight, eps, offset, weight_in_fp32)
    if op == "layer_norm":
        return call(LayerNormFunction, x, weight, bias, eps, True)  # keep_layout
    return poly_norm(x, weight, bias, eps)


# The input's dtype, the parameters' (None without any), and the type of device whose autocast applies (or None).
Case = tuple[torch.dtype, torch.dtype | None, str | None]


class Finding(NamedTuple):
    shapes: dict[str, tuple[int, ...]]  # of the parameters: weight, then bias
    width: int | None  # None: any
    # With the result's dtype, and whether the module saves x and each parameter. A case that is missing falls back.
    cases: dict[Case, tuple[Formula, torch.dtype, tuple[bool, ...]]]
    read: set[str]
    contiguous: bool  # whether its result is contiguous even for a transposed input, whose layout the kernels keep


def examine(module: nn.Module) -> Finding:
    named = sorted(module.named_parameters(recurse=False), key=lambda item: item[0] in ("bias", "beta"))
    shapes = {name: probe.full_shape(parameter) for name, parameter in named}
    sizes = list(shapes.values())
    is_poly = sizes in ([(3,), ()], [(3,), (1,)])
    if not is_poly and (len(sizes) > 2 or len(set(sizes)) > 1 or any(len(size) != 1 for size in sizes)):
        raise UnrecognisedError("its parameters are not a weight and a bias over the last dimension")
    declared = getattr(module, "normalized_shape", None)
    width = sizes[0][0] if sizes and not is_poly else declared[-1] if isinstance(declared, tuple) else None

    prober = _Prober(module, shapes, width or _ANY_WIDTH)
    formulas = prober.formulas(is_poly)
    cases = {}
    for case in itertools.product(DTYPES, DTYPES if shapes else [None], (None, "cpu", "cuda")):
        if (match := prober.match(formulas, case)) is not None:
            cases[case] = match
    transposed = probe.noise((3, 2, prober.width), 0).transpose(0, 1)
    return Finding(shapes, width, cases, prober.read, prober.stock(transposed, *prober.parameters).is_contiguous())


def rows_of_every_magnitude(width: int) -> Tensor:
    """Twelve, some of the size at which eps matters."""
    return (0.5 + probe.noise((12, width), 0)) * torch.logspace(-8, 3, 12, dtype=torch.float32)[:, None]


def likely_eps(module: nn.Module, read: set[str]) -> list[float]:
    own = [value for value in probe.numbers_among(module, read) if 0 <= value < 1]
    return [*map(float, own), *_LITERAL_EPS]


class NormOperations(probe.OnlyOperations):
    """Also stands in for CUDA's autocast, which does not act on the CPU tensors of a probe."""

    def __init__(self, parameters: Sequence[Tensor], widen: bool) -> None:
        super().__init__(_OPERATIONS)
        self.parameters = parameters
        self.widen = widen

    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Looking at the input's shape would allow a branch on it that no probe takes.
        if name in ("shape", "size", "getitem") and any(args[0] is parameter for parameter in self.parameters):
            return func(*args, **kwargs)
        if self.widen and name == "rms_norm" and args[0].dtype != torch.float32:
            raise UnrecognisedError("what autocast does to `rms_norm` depends on PyTorch's version")
        if self.widen and name in _WIDENED:
            args = [_widened(value) for value in args]
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        return super().apply(name, func, args, kwargs)


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


@contextmanager
def autocast_flag(device_type: str | None) -> Iterator[None]:
    """For a forward that asks whether autocast is on. Unlike torch.autocast, this needs no GPU."""
    before = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in before:
            torch.set_autocast_enabled(device, device == device_type)
        yield
    finally:
        for device, enabled in before.items():
            torch.set_autocast_enabled(device, enabled)


class _Prober:
    def __init__(self, module: nn.Module, shapes: dict[str, tuple[int, ...]], width: int) -> None:
        self.module = module
        self.names = list(shapes)
        self.read: set[str] = set()
        self.parameters = [0.5 + probe.noise(shape, seed) for seed, shape in enumerate(shapes.values(), 1)]
        self.width = width
        # Off centre, to show a subtracted mean; and enough elements to count roundings in.
        self.rows = 0.5 + probe.noise((max(2, 4096 // width), width), 0)

    def stock(self, x: Tensor, *parameters: Tensor, training: bool = True, autocast: str | None = None) -> Tensor:
        members = dict(zip(self.names, parameters, strict=True))
        given = x.clone()
        with autocast_flag(autocast), NormOperations(parameters, widen=autocast == "cuda"):
            result = probe.call_stand_in(self.module, given, members, self.read, training)
        if not torch.equal(given, x):
            raise UnrecognisedError("it overwrites its input")
        if not isinstance(result, Tensor):
            raise UnrecognisedError("it does not return one tensor")
        return result

    def formulas(self, is_poly: bool) -> list[Formula]:
        """Those that give the module's values and gradients in fp32. They differ only in where they round."""
        x = rows_of_every_magnitude(self.width)
        y = self.stock(x, *self.parameters)
        for eps in likely_eps(self.module, self.read):
            formulas = [
                formula
                for formula in self._candidates(eps, is_poly)
                if probe.close([apply(formula, x, *self.parameters)], [y])
            ]
            if formulas:
                self._confirm(formulas[0], x)
                return formulas
        raise UnrecognisedError("it is not an RMSNorm, LayerNorm or PolyNorm over the last dimension")

    def _candidates(self, eps: float, is_poly: bool) -> list[Formula]:
        if is_poly:
            return [Formula("poly_norm", eps)]
        offsets = {0: [0.0], 1: [0.0, 1.0], 2: []}[len(self.names)]
        rms_norms = [Formula("rms_norm", eps, offset, in_fp32) for offset in offsets for in_fp32 in (False, True)]
        return [*rms_norms, Formula("layer_norm", eps)]

    def _confirm(self, formula: Formula, rows: Tensor) -> None:
        for batch in ((3, 4), (2, 3, 2)):
            x = rows.view(*batch, -1)
            ours = probe.with_gradients(lambda *inputs: apply(formula, *inputs), x, *self.parameters)
            if not probe.close(ours[:1], [self.stock(x, *self.parameters, training=False)]):
                raise UnrecognisedError("its formula depends on the input's rank, or on the training mode")
            if not probe.close(ours, probe.with_gradients(self.stock, x, *self.parameters), 1e-3):
                raise UnrecognisedError(f"its gradients are not those of {formula.op}")

    def match(self, formulas: list[Formula], case: Case) -> tuple[Formula, torch.dtype, tuple[bool, ...]] | None:
        x_dtype, parameter_dtype, autocast = case
        x = self.rows.to(x_dtype)
        parameters = [parameter.to(parameter_dtype) for parameter in self.parameters]
        try:
            expected = self.stock(x, *parameters, autocast=autocast)
        except (RuntimeError, UnrecognisedError):  # it refuses this mix, or treats it in another way
            return None
        for formula in formulas:
            if formula.op == "rms_norm":
                agrees = probe.rounds_alike(apply(formula, x, *parameters), expected)
            else:
                # These kernels keep fp32 throughout, so they owe the module its dtype but not its roundings.
                dtypes = (x_dtype, torch.float32) if autocast == "cuda" else (x_dtype,)
                ours = apply(formula, x.float(), *parameters).to(expected.dtype)
                agrees = expected.dtype in dtypes and probe.close([ours], [expected], 0.05)
            if agrees:
                return formula, expected.dtype, self._saved(x.clone().requires_grad_(), parameters, autocast)
        return None

    def _saved(self, x: Tensor, parameters: list[Tensor], autocast: str | None) -> tuple[bool, ...]:
        """Whether the module saves each for x's gradient, rather than a copy or nothing."""
        saved: list[Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed)
        with hooks, autocast_flag(autocast), NormOperations(parameters, widen=autocast == "cuda"):
            probe.call_stand_in(self.module, x, dict(zip(self.names, parameters, strict=True)), self.read)
        addresses = {each.data_ptr() for each in saved}
        saved.clear()  # The graph holds this list, and the collector cannot see the cycle.
        return tuple(each.data_ptr() in addresses for each in (x, *parameters))
