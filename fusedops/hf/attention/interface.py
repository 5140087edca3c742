"""One call of an attention function: on the kernel if that gives the same, and otherwise as the model wrote it."""

import math
from types import BuiltinFunctionType
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _C, _torch
from fusedops.arrays.torch import DIRECT, backend_of, is_capturing
from fusedops.autograd.attention import ModelAttentionFunction
from fusedops.autograd.function import call, cast_for_gemm, cast_with_masters
from fusedops.hf.attention import formula as formulas
from fusedops.hf.attention import sdpa
from fusedops.hf.attention.formula import GROUPS, Formula
from fusedops.hf.attention.lazy_mask import Layout, LazyMask
from fusedops.hf.core import unsupported, unsupported_gemm
from fusedops.hf.linear import dense
from fusedops.hf.report import AttentionCounter
from fusedops.nn import zero
from fusedops.ops.attention import make_mask, numbers

_LEADING = ("module", "query", "key", "value", "attention_mask")

# The shape that a block gives attention's result, and the layer that it then calls.
Output = tuple[tuple[Any, ...], Any]


class FusedAttention:
    def __init__(self, counter: AttentionCounter) -> None:
        self.counter, self.speed = counter, sdpa.SpeedRule()
        self.formulas: dict[tuple[Any, ...], Formula | str] = {}

    def formula(self, stock: Any, module: nn.Module) -> Formula | str:
        key = stock, type(module), getattr(module, GROUPS, 1), getattr(module, "sinks", None) is None
        if key not in self.formulas:
            self.formulas[key] = formulas.find(stock, module)
        return self.formulas[key]

    @torch.compiler.disable
    def attend(
        self, stock: Any, by_name: bool, output: Output | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, bool]:
        """stock(*args, **kwargs), and whether its first result has been through `output` already."""
        options, leading = kwargs, args
        if len(args) < 5:
            options = dict(kwargs)
            leading = (*args, *[options.pop(name) for name in _LEADING[len(args) :] if name in options])
        if len(leading) != 5:
            self.counter.count_fallback("the call has other arguments")
            args, kwargs = _torch.tree_map_only(LazyMask, LazyMask.dense, (args, kwargs))
            return stock(*args, **kwargs), False
        if _torch.backward_id() >= 0:
            leading = self._without_repeated_keys(stock, options, *leading)
        if reason := self._declined(stock, options, *leading):
            self.counter.declined[reason] += 1
        elif isinstance(result := self._serve(stock, by_name, output, options, *leading), str):
            self.counter.count_fallback(result)
        else:
            self.counter.count_fused()
            return (result[0], None), result[1]
        return _run_stock(stock, leading, options, args, kwargs), False

    def _without_repeated_keys(
        self, stock: Any, options: dict[str, Any], module: nn.Module, q: Any, k: Any, v: Any, mask: Any
    ) -> tuple[Any, ...]:
        """A checkpoint from outside transformers adds them to the cache again. Causal SDPA never sees those."""
        are_plain = type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 4 and not q.is_nested
        are_repeated = mask is None and are_plain and 1 < q.shape[2] < k.shape[2]
        if are_repeated and _is_causal(options, module) and self._is_sdpa(stock, module):
            k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
        return module, q, k, v, mask

    def _declined(
        self, stock: Any, options: dict[str, Any], module: nn.Module, q: Any, k: Any, v: Any, mask: Any
    ) -> str | None:
        """Why the model's own code is the better choice. It is asked first, as `generate` comes here for each token."""
        if not (type(q) is type(k) is type(v) is Tensor and q.ndim == k.ndim == v.ndim == 4) or q.is_nested:
            return None
        _, _, positions, width = q.shape
        if positions != k.shape[2]:
            return "its keys are not the queries' own tokens, as when a cache holds earlier ones"
        if (
            mask is None
            and self.speed.prefers_sdpa(q.device, positions, width, v.shape[3], _is_causal(options, module))
            and self._is_sdpa(stock, module)
        ):
            return "SDPA is faster for so long a sequence with no mask"
        return None

    def _is_sdpa(self, stock: Any, module: nn.Module) -> bool:
        formula = self.formula(stock, module)
        return not isinstance(formula, str) and formula.is_sdpa

    def _serve(
        self,
        stock: Any,
        by_name: bool,
        output: Output | None,
        options: dict[str, Any],
        module: nn.Module,
        q: Any,
        k: Any,
        v: Any,
        mask: Any,
    ) -> tuple[Tensor, bool] | str:
        """The result and whether it is projected, or why the kernel cannot give it."""
        if reason := unsupported_gemm(q, k, v) or _misfit(q, k, v, getattr(module, GROUPS, 1)):
            return reason
        if isinstance(formula := self.formula(stock, module), str):
            return formula
        if reason := formula.guard.changed(module) or _unserved(formula, options):
            return reason
        if reason := _sdpa_is_diverted() if formula.is_sdpa else None if by_name else _weights_seen(module, mask):
            return reason
        sinks = options.get("s_aux") if "s_aux" in formula.used else None
        sinks = module.sinks if sinks is None and formula.has_own_sinks else sinks
        if sinks is not None and (unsupported(q, sinks) or sinks.shape != q.shape[1:2]):
            return "its sinks are not a plain tensor with one value for each head"
        inputs = cast_for_gemm(q, k, v) if _torch.is_any_autocast_enabled() else (q, k, v)
        if q.is_cuda and not has_fast_gpu_kernel(inputs[0].dtype, q.shape[3], v.shape[3]):
            return f"the GPU has no fast kernel for {inputs[0].dtype} heads of {q.shape[3]} and {v.shape[3]} channels"
        if isinstance(layout := _layout(formula, options, module, q, mask), str):
            return layout

        is_whole = layout.keyless is None or sinks is not None  # A sink takes all the weight of a query with no key.
        projection = _projection(output, *inputs) if output is not None and is_whole else None
        factors = numbers(q, options.get("scaling"), options.get("softcap") if "softcap" in formula.used else None)
        y = call(ModelAttentionFunction, *inputs, sinks, *(projection or (None, None, None)), *factors, layout.mask)
        if projection is not None:
            return y, True
        if is_whole:  # Unlike us and SDPA, eager attention does not save its result, so a hook may write to that.
            is_exposed = not formula.is_sdpa and y.requires_grad and _torch.has_hooks(*module.children())
            return y.clone() if is_exposed else y, False
        # Eager attention spreads such a query over every key, masked or not. Only the model's own code does the same.
        at: Any = layout.keyless_positions
        nothing = q.new_full((), False if mask.dtype is torch.bool else torch.finfo(mask.dtype).min, dtype=mask.dtype)
        own = stock(module, q[:, :, at], k, v, nothing.repeat(k.shape[2]).expand(len(q), 1, len(at), -1), **options)[0]
        return y.index_copy(1, at, own.where(layout.keyless[:, at, None, None], y[:, at])), False  # type: ignore[index]


class Attend:
    """Takes the place of the attention function `stock`. Selected `by_name`, it need not return the weights."""

    def __init__(self, fused: FusedAttention, stock: Any, by_name: bool) -> None:
        self.fused, self.stock, self.by_name = fused, stock, by_name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fused.attend(self.stock, self.by_name, None, args, kwargs)[0]

    def casts_inputs(self, module: nn.Module) -> bool:
        """Whether autocast rounds q and k before anything reads them, even in a call that the kernel does not serve."""
        formula = self.fused.formula(self.stock, module)
        return (
            not isinstance(formula, str)
            and formula.is_sdpa
            and not (formula.guard.changed(module) or _sdpa_is_diverted())
        )


def attend_and_project(function: Any, output: Output, /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """For a rewritten forward: function(*args, **kwargs), and whether its first result has been through `output`."""
    if type(function) is not Attend:
        return function(*args, **kwargs), False
    return function.fused.attend(function.stock, function.by_name, output, args, kwargs)


def _projection(output: Output, q: Tensor, k: Tensor, v: Tensor) -> tuple[Any, ...] | None:
    """The output layer's casts, weight and bias, if attention's node should apply them."""
    shape, layer = output
    sequences, heads, positions, _ = q.shape
    width = heads * v.shape[3]
    if backend_of(q) is not DIRECT or shape not in ((sequences, positions, -1), (sequences, positions, width)):
        return None
    # If only the layer were trained, the node would keep q, k and v for nothing.
    if torch.is_grad_enabled() and not (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    parameters = dense.shared_parameters(q, (layer,), width=width)
    if parameters is None:
        return None
    return cast_with_masters(q, *parameters)[1:] if _torch.is_any_autocast_enabled() else (None, *parameters)


def _run_stock(
    stock: Any, leading: tuple[Any, ...], options: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    module, q, k, v, mask = leading
    if type(mask) is LazyMask and (kept := mask.kept) is not None and mask.serves(module):
        padded = (kept.pad(each.transpose(1, 2)).transpose(1, 2) for each in (q, k, v))
        return kept.unpad(stock(module, *padded, mask.padded(), **options)[0]), None
    if type(mask) is LazyMask:  # One among the options builds itself when it is read.
        args, kwargs = _torch.tree_map_only(LazyMask, LazyMask.dense, (args, kwargs))
    elif type(mask) is Tensor and is_capturing(mask):
        with sdpa.without_cudnn():
            return stock(*args, **kwargs)
    return stock(*args, **kwargs)


def has_fast_gpu_kernel(dtype: torch.dtype, width: int, value_width: int) -> bool:
    return dtype != torch.float32 and width % 8 == value_width % 8 == 0


def _misfit(q: Tensor, k: Tensor, v: Tensor, groups: int) -> str | None:
    fits = q.ndim == k.ndim == v.ndim == 4 and q.numel() and v.numel() and k.shape[:3] == v.shape[:3]
    fits = fits and q.shape == (k.shape[0], groups * k.shape[1], *k.shape[2:])
    if fits and max(q.shape[3], v.shape[3]) <= _C.ATTENTION_WIDEST:
        return None
    return "q, k and v have shapes that the kernel does not take"


def _unserved(formula: Formula, options: dict[str, Any]) -> str | None:
    if options.get("dropout"):
        return "it has dropout"
    if options.get("output_attentions"):
        return "the attention weights are asked for"
    for name, value in {"scaling": None, **options}.items():
        if name in formula.ignored or name in ("dropout", "output_attentions"):
            continue
        if value is None:
            known = name in formula.optional or name not in formula.named
        elif name == "scaling" or (name == "softcap" and name in formula.used):
            known = isinstance(value, (int, float)) and 0 < value < math.inf
        else:
            known = name in formula.used or (name == "is_causal" and formula.is_sdpa)
        if not known:
            return f"the kernel does not take this `{name}`"
    return None


def _sdpa_is_diverted() -> str | None:
    """Context parallelism, for one, works by catching torch's function."""
    modes = _torch.function_modes() if _torch.has_function_mode() else ()
    is_caught = modes and any(type(mode).__module__.startswith("torch.distributed") for mode in modes)
    if is_caught or type(nn.functional.scaled_dot_product_attention) is not BuiltinFunctionType:
        return "`F.scaled_dot_product_attention` has been replaced"
    return None


def _weights_seen(module: nn.Module, mask: Any) -> str | None:
    """A lazy mask shows that the model's caller has not asked for them, so transformers' own hooks are idle."""
    if mask is None:
        return "eager attention without a mask may have to return its weights"
    for hook in _torch.hooks_of(module):
        home = str(getattr(hook, "__module__", ""))
        if not (home.startswith(("transformers.", "torch.distributed.")) or zero.is_module_hook(hook)):
            return "a hook may read the attention weights"
    return None


def _is_causal(options: dict[str, Any], module: nn.Module) -> bool:
    """What SDPA takes a call with no mask to be."""
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _layout(formula: Formula, options: dict[str, Any], module: nn.Module, q: Tensor, mask: Any) -> Layout | str:
    if mask is None:
        is_causal = formula.is_sdpa and _is_causal(options, module)
        return Layout(make_mask(backend_of(q), q.transpose(1, 2), is_causal, None, None, None), None, None)
    if type(mask) is not LazyMask:
        return "its mask is a dense tensor, which the caller or the model has built"
    if mask.call != (q.shape[0], q.shape[2], q.device, formula.is_sdpa):
        return "its mask was made for another call"
    return mask.for_kernel(module)
