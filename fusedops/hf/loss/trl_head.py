"""TRL's trainers give a model a forward that calls neither its head nor its loss function, but a kernel of TRL's.

That forward is rebuilt for the patched instance, over a private copy of its globals in which the kernel is ours. The
shift, the mask, router losses and the metrics stay TRL's own code.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import needs_one_graph
from fusedops.autograd import summed_log_probs
from fusedops.autograd.summed_log_probs import SumGuess
from fusedops.hf.core import Guard, UnrecognisedError, patch_of, probe, unsupported
from fusedops.hf.loss.backbone_graph import compile_only_backbone
from fusedops.hf.loss.head import Scope, state
from fusedops.hf.loss.logit_sources import Call
from fusedops.hf.report import LossCounter
from fusedops.hf.rewrite.rebuild import copy_function, private_globals
from fusedops.nn import zero
from fusedops.ops.loss_options import make_options

FLAG = "fused_lm_head"  # the keyword with which a trainer asks that forward for per-token results
_KERNEL = "_ChunkedLogProbFunction"
_FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")  # in the order of its results
_LEADING = 9  # of the kernel's arguments: those of `_results`. Later ones are options that have no kernel.


def adopt_trl_forward(model: nn.Module) -> None:
    """If `model` has TRL's forward, by itself or inside wrappers such as accelerate's autocast."""
    link: Any = vars(model).get("forward")
    if isinstance(link, MethodType) and _is_trls(link.__func__):
        vars(model)["forward"] = MethodType(_adopted(link.__func__), model)
        return
    while (inner := getattr(link, "__wrapped__", None)) is not None:
        if isinstance(link, FunctionType) and _is_trls(inner):
            for cell in link.__closure__ or ():
                if cell.cell_contents is inner:
                    cell.cell_contents = vars(link)["__wrapped__"] = _adopted(inner)
            return
        link = inner


def _is_trls(function: Any) -> bool:
    return isinstance(function, FunctionType) and _KERNEL in function.__code__.co_names


def _adopted(stock: Any) -> Callable[..., Any]:
    private = private_globals(stock)
    guard = Guard(None, replaced=(), rebuilt=stock)
    # Only where it uses Triton does TRL drop ignored tokens. Elsewhere it gives them a label and a gradient of 0.
    private["_use_triton"] = lambda device: device.type == "cpu" or stock.__globals__["_use_triton"](device)
    private[_KERNEL] = _Kernel(private[_KERNEL])
    rebuilt = copy_function(stock, stock.__code__, private, stock.__closure__)

    def run_rebuilt(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return rebuilt(model, *args, **kwargs)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        patch: Any = patch_of(self)  # Only now: wrappers keep this function through `unpatch`, `patch` and copies.
        counters = [stage.counter for stage in getattr(patch, "stages", ()) if stage.kind == "loss"]
        if not (kwargs.get(FLAG) and counters):
            return stock(self, *args, **kwargs)
        in_one_graph = is_dynamo_compiling() and needs_one_graph()
        if reason := "head stays in the graph under `fullgraph=True`" if in_one_graph else guard.changed():
            counters[0].count_fallback(f"TRL's {reason}")
            return stock(self, *args, **kwargs)
        run: Callable[..., Any] = functools.partial(_scoped, run_rebuilt, counters[0])
        if patch.inner is None:  # TRL's forward came later, and has taken the call before the patch could see it.
            for stage in patch.stages:
                run = functools.partial(stage.run, run) if stage.kind == "unpad" else run
        return run(self, args, kwargs)

    return functools.update_wrapper(forward, getattr(stock, "__wrapped__", stock))


@torch.compiler.disable(recursive=False)
def _scoped(forward: Any, counter: LossCounter, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = state.scope
    state.scope = scope = _enter(model, counter)
    try:
        output = compile_only_backbone(forward, model, args, kwargs)
    finally:
        state.scope = outer
    scope.call.count()
    return output


@torch.compiler.disable
def _enter(model: nn.Module, counter: LossCounter) -> Scope:
    return Scope(model, None, Call(counter))


class _Kernel:
    """Takes the place of TRL's autograd Function."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock
        self.guess = SumGuess()
        self.length = 0  # of its result, which has grown between TRL's versions
        self.refusal: str | None = None
        try:
            with probe.neutral_state(), probe.failures_as_unrecognised():
                self._probe()
                self.guard = Guard(None, replaced=[stock])
        except UnrecognisedError as reason:
            self.refusal = f"TRL's kernel is not recognised: {reason}"

    def _probe(self) -> None:
        operands = probe.noise((6, 8), 0), probe.noise((5, 8), 1), probe.noise((5,), 2)
        for cap in (3.0, None):
            rest: Any = torch.tensor([0, 1, 2, 3, 4, 0]), 0.7, 4, cap, 0.5, _FIELDS
            expected = self.stock.apply(*operands, *rest)
            self.length = len(expected)
            for ours, stock in zip(self._results(*operands, *rest), expected, strict=True):
                is_misplaced = (ours is None) != (stock is None)
                if is_misplaced or (ours is not None and not probe.close([ours * 1.0], [stock * 1.0])):
                    raise UnrecognisedError("it computes something else")

    @torch.compiler.disable
    def apply(self, *args: Any) -> Any:
        assert state.scope is not None
        call = state.scope.call
        call.obstacle = self.refusal or self.guard.changed() or _obstacle(*args)
        if call.obstacle is not None:
            return self.stock.apply(*args)
        call.fused = True
        return self._results(*args[:_LEADING])

    def _results(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        temperature: float,
        chunk_classes: int,
        cap: float | None,
        scale: float,
        fields: tuple[str, ...],
    ) -> tuple[Tensor | None, ...]:
        weight, bias = zero.kept_for_backward(weight), zero.kept_for_backward(bias)
        results: dict[str, Tensor] = {}
        # These take no gradient. Leaving the whole call to TRL for them would round a policy unlike its reference.
        if "log_sum_sq_probs" in fields or ("mean_logits" in fields and cap is not None):
            with torch.no_grad():
                rest = labels, temperature, chunk_classes, cap, scale, fields
                results.update(zip(_FIELDS, self.stock.apply(hidden, weight, bias, *rest), strict=False))
        elif "mean_logits" in fields:
            results["mean_logits"] = _mean_logits(hidden, weight, bias) * (scale / temperature)
        if not torch.is_autocast_enabled(hidden.device.type):
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        # TRL divides by the temperature after the cap.
        cap = None if cap is None else cap / temperature
        options = make_options("TRL's head", softcap=cap, logit_scale=scale / temperature)
        is_sft = "is_top1" in fields and "mean_logits" not in fields  # The others weigh each sequence.
        results["log_probs"], results["entropy"], predicted = summed_log_probs.apply(
            hidden, weight, labels, bias, options, self.guess if is_sft else None
        )
        results["is_top1"] = predicted == labels
        wanted = [results[name] if name in ("log_probs", *fields) else None for name in _FIELDS]
        return (*wanted, *[None] * (self.length - len(wanted)))


def _mean_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each token's, which is its logit for the head's mean row."""
    with torch.no_grad(), torch.autocast(hidden.device.type, enabled=False):
        means = hidden.float() @ weight.mean(0, dtype=torch.float32)
        return means if bias is None else means + bias.mean(dtype=torch.float32)


def _obstacle(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> str | None:
    fields, *options = rest[_LEADING - 4 :]
    if missing := [name for name in fields if name not in _FIELDS]:
        return f"TRL asks for `{missing[0]}`, which has no kernel"
    if any(option is not None for option in options):
        return "TRL asks for the log-probabilities of further tokens, or among some only"
    return unsupported(hidden, weight) if bias is None else unsupported(hidden, weight, bias)
