"""The head and the loss of a language model, fused without a copy of its forward.

While the model is called with labels its head returns lazy logits. The model's own code scales, caps and reshapes
them, its own loss function shifts the labels and divides by the trainer's count, and only `F.cross_entropy` is ours.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from fusedops import _torch
from fusedops.arrays.torch import needs_one_graph
from fusedops.functional.losses import cross_entropy
from fusedops.hf.core import ProbeCache, UnrecognisedError, patch_of, probe, unsupported
from fusedops.hf.core.model import Stage
from fusedops.hf.loss import smoothing
from fusedops.hf.loss.backbone_graph import compile_only_backbone
from fusedops.hf.loss.head import Scope, head_of, is_called_directly, state, take_head
from fusedops.hf.loss.lazy_logits import LazyLogits, defer
from fusedops.hf.loss.logit_sources import Call
from fusedops.hf.loss.trl_head import FLAG, adopt_trl_forward
from fusedops.hf.report import LossCounter

_SLOT = "_loss_function"  # where transformers' `loss_function` property looks first
_ONE_GRAPH = "`fullgraph=True` keeps the head and the loss in the model's graph"


class LossStage(Stage):
    kind = "loss"
    counter_type = LossCounter
    counter: LossCounter

    def __init__(self, module: Any, cache: ProbeCache, head: nn.Module, position: int) -> None:
        self.counter = cast(LossCounter, cache.counter)
        self.position = position  # of `labels` among the forward's arguments
        self.function: Callable[..., Any] = module.loss_function  # that of the latest call
        self.probed_function = self.function
        cache.once(self.function, lambda: _require_causal_loss(self.function))
        # A vision-language model may share its head with a whole language model inside it.
        self.counted = cache.once(head, lambda: self) is self

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        if not (hasattr(type(module), "loss_function") and hasattr(type(module), "get_output_embeddings")):
            return None
        with probe.failures_as_unrecognised():
            names = [each.name for each in probe.forward_parameters(module)]
            if "labels" not in names:
                return None
            if reason := _torch.missing(_torch.LOSS):
                raise UnrecognisedError(reason)
            if (head := head_of(module)) is None:
                raise UnrecognisedError("it has no single head")
            return cls(module, cache, head, names.index("labels"))

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        return hasattr(type(module), "generate")

    def attach(self, model: nn.Module) -> None:
        adopt_trl_forward(model)
        take_head(head_of(model), self.counter)

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        labels = args[self.position] if len(args) > self.position else kwargs.get("labels")
        if kwargs.get(FLAG) or (is_exporting() and not is_dynamo_compiling()):
            return forward(model, args, kwargs)
        has_loss = labels is not None or smoothing.state.awaited is not None
        if not has_loss and state.scope is None:
            if self.counted and model.training and torch.is_grad_enabled():
                self.counter.count_built("a training call had no labels, so its loss is taken outside the model")
        elif not (is_dynamo_compiling() and needs_one_graph()):
            return self._scoped(forward, model, labels is not None, args, kwargs)
        elif has_loss:
            self.counter.count_fallback(_ONE_GRAPH)
            self.counter.count_built(_ONE_GRAPH)
        return forward(model, args, kwargs)

    # Dynamo leaves this frame alone and compiles the model's forward, up to the head.
    @torch.compiler.disable(recursive=False)
    def _scoped(
        self, forward: Any, module: nn.Module, labelled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        outer = state.scope
        is_smoothed = not labelled and smoothing.claims(module)
        scope = self._enter(module, labelled or is_smoothed, outer)
        call = None if scope is None or scope is outer else scope.call
        displaced = self.loss_function if scope is None else self._take_slot(module)
        state.scope = scope
        try:
            output = compile_only_backbone(forward, module, args, kwargs)
        finally:
            state.scope = outer
            self._leave(module, call, displaced)
        if is_smoothed:
            smoothing.state.call = call
        elif call is not None:
            call.count()
        return output

    @torch.compiler.disable
    def _enter(self, module: Any, labelled: bool, outer: Scope | None) -> Scope | None:
        head = head_of(module)
        if (function := module.loss_function) != self.loss_function:  # It is ours during another call.
            self.function = function
        if outer is not None and outer.head is head and outer.model is not module:
            return outer
        if not labelled:
            return None
        call = Call(self.counter)
        if reason := take_head(head, self.counter):
            call.count_built(reason)
        forward = getattr(patch_of(module), "inner", None) or type(module).forward
        known = _is_transformers(forward) and _is_transformers(self.function)
        return Scope(module, head, call, known and is_called_directly(head, module))

    @torch.compiler.disable
    def _take_slot(self, module: nn.Module) -> Any:
        """Installs our `loss_function` for one call only, so that other code reads or replaces the model's own."""
        displaced = vars(module).get(_SLOT)
        vars(module)[_SLOT] = self.loss_function
        return displaced

    @torch.compiler.disable
    def _leave(self, module: nn.Module, call: Call | None, displaced: Any) -> None:
        if displaced != self.loss_function and vars(module).get(_SLOT) == self.loss_function:
            if displaced is None:
                del vars(module)[_SLOT]
            else:
                vars(module)[_SLOT] = displaced
        if call is not None:
            call.running = False
            call.own_operands()

    def loss_function(self, *args: Any, **kwargs: Any) -> Any:
        """The model's own. Real logits are made lazy for it, so that it copies nothing."""
        if state.scope is None:
            return self.function(*args, **kwargs)
        return self._loss_in_scope(args, kwargs)

    @torch.compiler.disable
    def _loss_in_scope(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert state.scope is not None
        call = state.scope.call
        logits = args[0] if args else kwargs.get("logits")
        if reason := call.refusal():
            call.obstacle = call.obstacle or reason
            return self.function(*args, **kwargs)
        if isinstance(logits, LazyLogits):
            if not logits.plan.built:
                return self.function(*args, **kwargs)
            logits = logits.view_as(logits)
        if isinstance(logits, Tensor) and logits.ndim > 0 and unsupported(logits) is None:
            if call.obstacle is None:
                call.count_built("the model did not call its head")
            if not (_is_transformers(self.function) or self.function is self.probed_function):
                return self.function(*args, **kwargs)  # It may write to the logits, which the model's caller must see.
            lazy = defer(call, logits)
            args, kwargs = ((lazy, *args[1:]), kwargs) if args else (args, {**kwargs, "logits": lazy})
        return self.function(*args, **kwargs)


def _is_transformers(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _require_causal_loss(function: Callable[..., Any]) -> None:
    """It must be the mean cross-entropy against the next token, and must get there without reading lazy logits."""
    logits = 3 * probe.noise((2, 4, 7), 0)
    labels = torch.tensor([[1, 4, -100, 2], [0, 6, 3, 5]])
    shifted = torch.tensor([[4, -100, 2, -100], [6, 3, 5, -100]])
    call = Call(LossCounter("loss", strict=False))
    with torch.random.fork_rng(devices=()):
        found = probe.with_gradients(lambda x: function(defer(call, x), labels, vocab_size=7), logits)
    expected = probe.with_gradients(lambda x: cross_entropy(x, shifted), logits)
    if not (call.fused and probe.close(expected, found)):
        raise UnrecognisedError("its loss_function is not the cross-entropy of a causal language model")
