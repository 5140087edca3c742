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
from fusedops.hf.core import DTYPES, UnrecognisedError, probe

# The operations that CUDA's autocast runs in fp32. The CPU's autocast changes none of a norm's.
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
    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # each parameter's name and shape: weight, then bias
    width: int | None  # None: any
    # With the result's dtype, and whether the module saves x and each parameter. A case that is missing falls back.
    cases: dict[Case, tuple[Formula, torch.dtype, tuple[bool, ...]]]
    read: set[str]
    contiguous: bool  # whether its result is contiguous even for a transposed input, whose layout the kernels keep


def probe_norm(module: nn.Module) -> Finding:
    named = sorted(module.named_parameters(recurse=False), key=lambda item: item[0] in ("bias", "beta"))
    shapes = {name: probe.full_shape(parameter) for name, parameter in named}
    sizes = list(shapes.values())
    is_poly = sizes in ([(3,), ()], [(3,), (1,)])
    if not is_poly and (len(sizes) > 2 or len(set(sizes)) > 1 or any(len(size) != 1 for size in sizes)):
        raise UnrecognisedError("its parameters are not a weight and a bias over the last dimension")
    declared = getattr(module, "normalized_shape", None)
    width = sizes[0][0] if sizes and not is_poly else declared[-1] if isinstance(declared, tuple) else None

    stock = StockNorm(module, list(shapes), NormOperations)
    parameters = [0.5 + probe.noise(shape, seed) for seed, shape in enumerate(sizes, 1)]
    columns = width or _ANY_WIDTH
    formulas = _formulas(stock, is_poly, rows_of_every_magnitude(columns), parameters)
    # Off centre, to show a subtracted mean; and enough elements to count roundings in.
    rows = 0.5 + probe.noise((max(2, 4096 // columns), columns), 0)
    cases = {}
    for case in itertools.product(DTYPES, DTYPES if shapes else [None], (None, "cpu", "cuda")):
        if match := _match(stock, formulas, case[2], rows.to(case[0]), [each.to(case[1]) for each in parameters]):
            cases[case] = match
    transposed = probe.noise((3, 2, columns), 0).transpose(0, 1)
    return Finding(tuple(shapes.items()), width, cases, stock.read, stock(transposed, *parameters).is_contiguous())


def rows_of_every_magnitude(width: int) -> Tensor:
    """Twelve rows, some of them so small that eps matters."""
    return (0.5 + probe.noise((12, width), 0)) * torch.logspace(-8, 3, 12, dtype=torch.float32)[:, None]


class NormOperations(probe.OnlyOperations):
    """Also imitates CUDA's autocast, which does not act on the CPU tensors of a probe."""

    operations = probe.ARITHMETIC | probe.CASTS | probe.POWERS | {"mean", "sum", "var", "layer_norm", "rms_norm"}

    def __init__(self, parameters: Sequence[Tensor], widen: bool, rank: int) -> None:
        super().__init__(self.operations)
        self.parameters, self.widen, self.rank = parameters, widen, rank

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
def _autocast_flag(device_type: str | None) -> Iterator[None]:
    """For a forward that asks whether autocast is on. Unlike torch.autocast, this needs no GPU."""
    before = {device: torch.is_autocast_enabled(device) for device in ("cpu", "cuda")}
    try:
        for device in before:
            torch.set_autocast_enabled(device, device == device_type)
        yield
    finally:
        for device, enabled in before.items():
            torch.set_autocast_enabled(device, enabled)


class StockNorm:
    """A norm's own forward, as a function of its inputs and then the parameters that `names` lists."""

    def __init__(self, module: nn.Module, names: list[str], mode: type[NormOperations]) -> None:
        self.module, self.names, self.mode = module, names, mode
        self.read: set[str] = set()

    def __call__(self, *tensors: Tensor, training: bool = True, autocast: str | None = None) -> Tensor:
        count = len(tensors) - len(self.names)
        inputs, parameters = tensors[:count], tensors[count:]
        forward = probe.stock_forward(self.module, dict(zip(self.names, parameters, strict=True)), self.read, training)
        with _autocast_flag(autocast):
            result = probe.call_on_copies(forward, inputs, self.mode(parameters, autocast == "cuda", inputs[0].ndim))
        if not isinstance(result, Tensor):
            raise UnrecognisedError("it does not return one tensor")
        return result

    def likely_eps(self) -> list[float]:
        own = [value for value in probe.numbers_among(self.module, self.read) if 0 <= value < 1]
        return [*map(float, own), *_LITERAL_EPS]

    def saved(self, x: Tensor, parameters: list[Tensor], autocast: str | None) -> tuple[bool, ...]:
        """Whether the module saves x and each parameter for x's gradient, rather than a copy or nothing."""
        saved: list[Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed)
        with hooks, _autocast_flag(autocast), self.mode(parameters, autocast == "cuda", x.ndim):
            probe.stock_forward(self.module, dict(zip(self.names, parameters, strict=True)), self.read, True)(x)
        addresses = {each.data_ptr() for each in saved}
        saved.clear()  # The graph holds this list, and the collector cannot see the cycle.
        return tuple(each.data_ptr() in addresses for each in (x, *parameters))


def _formulas(stock: StockNorm, is_poly: bool, rows: Tensor, parameters: list[Tensor]) -> list[Formula]:
    """Those that give the module's values and gradients in fp32. They differ only in where they round."""
    y = stock(rows, *parameters)
    offsets = {0: [0.0], 1: [0.0, 1.0], 2: []}[len(parameters)]
    for eps in stock.likely_eps():
        rms_norms = [Formula("rms_norm", eps, offset, in_fp32) for offset in offsets for in_fp32 in (False, True)]
        candidates = [Formula("poly_norm", eps)] if is_poly else [*rms_norms, Formula("layer_norm", eps)]
        if formulas := [each for each in candidates if probe.close([apply(each, rows, *parameters)], [y])]:
            break
    else:
        raise UnrecognisedError("it is not an RMSNorm, LayerNorm or PolyNorm over the last dimension")
    for batch in ((3, 4), (2, 3, 2)):
        x = rows.view(*batch, -1)
        ours = probe.with_gradients(lambda *inputs: apply(formulas[0], *inputs), x, *parameters)
        if not probe.close(ours[:1], [stock(x, *parameters, training=False)]):
            raise UnrecognisedError("its formula depends on the input's rank, or on the training mode")
        if not probe.close(ours, probe.with_gradients(stock, x, *parameters), 1e-3):
            raise UnrecognisedError(f"its gradients are not those of {formulas[0].op}")
    return formulas


def _match(
    stock: StockNorm, formulas: list[Formula], autocast: str | None, x: Tensor, parameters: list[Tensor]
) -> tuple[Formula, torch.dtype, tuple[bool, ...]] | None:
    """The entry of `Finding.cases` for these dtypes, if one of the formulas rounds as the module does."""
    try:
        expected = stock(x, *parameters, autocast=autocast)
    except (RuntimeError, UnrecognisedError):  # it refuses this mix, or treats it in another way
        return None
    for formula in formulas:
        if formula.op == "rms_norm":
            agrees = probe.rounds_alike(apply(formula, x, *parameters), expected)
        else:
            # These kernels keep fp32 throughout, so only the result's dtype has to match, and not the roundings.
            dtypes = (x.dtype, torch.float32) if autocast == "cuda" else (x.dtype,)
            ours = apply(formula, x.float(), *parameters).to(expected.dtype)
            agrees = expected.dtype in dtypes and probe.close([ours], [expected], 0.05)
        if agrees:
            return formula, expected.dtype, stock.saved(x.clone().requires_grad_(), parameters, autocast)
    return None
