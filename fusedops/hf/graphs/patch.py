"""Decides for each call of a layer whether it is replayed."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

from fusedops import _C, _torch
from fusedops.arrays.torch import DIRECT, backend_of, is_capturing
from fusedops.hf.core import Guard, ProbeCache, UnrecognisedError, patch_of, unsupported
from fusedops.hf.core.model import Stage, stage_of
from fusedops.hf.graphs import pool as pools
from fusedops.hf.graphs.batch import MASK, MOST_TOKENS, Batch
from fusedops.hf.graphs.replay import Call, Captured, Mode, ReplayFunction
from fusedops.hf.graphs.snapshot import Snapshot
from fusedops.hf.mixer.patch import MixerPatch
from fusedops.hf.report import GraphCounter
from fusedops.hf.unpad.patch import UnpadStage

MOST_KINDS = 24  # of call for each layer: its sizes, of which there are 20, times its modes

NEW = "its size or mode is new"
CHANGED = "it is new, or its weights have moved, or its attributes or code have changed"
WAITING = "an earlier call's backward has yet to run"
_PLAIN_CHECKPOINT = {"use_reentrant", "determinism_check", "early_stop"}


class _Layer:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.kinds: dict[Hashable, Captured | str | None] = {}  # or why it cannot be, or None after its first call


class _Model:
    """What lasts from call to call."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.layers: weakref.WeakKeyDictionary[nn.Module, _Layer] = weakref.WeakKeyDictionary()
        self.pools: dict[torch.device, pools.Pool] = {}
        self.guards: dict[type, Guard] = {}
        self.is_probed = False  # since a layer last changed


class GraphStage(Stage):
    """For the length of a call, the backbone finds stand-ins in its list of layers."""

    kind = "graphs"
    counter_type = GraphCounter

    def __init__(self, counter: GraphCounter) -> None:
        self.counter: GraphCounter = counter
        self.models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Stage | None:
        if UnpadStage.recognise(module, cache) is None:
            return None
        if reason := _torch.missing(_torch.GRAPHS):
            raise UnrecognisedError(reason)
        return cls(cast(GraphCounter, cache.counter))

    def run(self, forward: Callable[..., Any], model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling() or not torch.is_grad_enabled():
            return forward(model, args, kwargs)
        state = self.models.get(model) or self.models.setdefault(model, _Model())
        if not state.lock.acquire(blocking=False):
            self.counter.count_fallback("another call of the model is running")
            return forward(model, args, kwargs)
        try:
            if isinstance(found := _stack_of(model, state), str):
                self.counter.count_fallback(found)
                return forward(model, args, kwargs)
            (owner, name), step = found, _Step(state, self.counter)
            vars(owner)[name] = [_StandIn(each, step) for each in owner._modules[name]]
            try:
                return forward(model, args, kwargs)
            finally:
                del vars(owner)[name]
                step.finish()
        finally:
            state.lock.release()


def _stack_of(model: Any, state: _Model) -> tuple[Any, str] | str:
    """The module that holds the list of layers, and its name there."""
    # Only tokens that meet nowhere but in attention can be laid in one row.
    if not state.is_probed and (reason := cast(UnpadStage, stage_of(model, UnpadStage)).obstacle(model)):
        return reason
    if not state.is_probed and any(isinstance(patch_of(each), MixerPatch) for each in model.modules()):
        return "its recurrent layers need the batch's own rows"
    state.is_probed, owner = True, model.base_model
    owner = owner._modules.get("language_model", owner)
    names = [name for name, child in owner._modules.items() if type(child) is nn.ModuleList]
    if len(names) != 1 or names[0] in vars(owner):
        return "its backbone has no single list of layers"
    return (owner, names[0]) if not _torch.is_compiled(owner) else "it is compiled"


class _StandIn:
    def __init__(self, layer: nn.Module, step: "_Step") -> None:
        vars(self).update(layer=layer, step=step)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.layer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.layer, name, value)

    @torch.compiler.disable
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.step.thread != threading.get_ident():
            return self.layer(*args, **kwargs)
        return self.step.run(self.layer, args, kwargs)


class _Step:
    """One call of the model."""

    def __init__(self, model: _Model, counter: GraphCounter) -> None:
        self.model, self.counter = model, counter
        self.thread: int | None = threading.get_ident()
        self.unchanged: set[Guard] = set()
        self.batches: dict[torch.device, Batch | None] = {}  # None where an earlier call still needs the buffers
        self.safe: dict[torch.device, range] = {}  # see `Captured.sparing`
        self.settings, self.is_out_of_order = _settings(), False

    def finish(self) -> None:
        """Graphs that were captured in different calls may not fit together, so all are then captured anew."""
        self.thread = None
        for layer in self.model.layers.values() if self.is_out_of_order else ():
            layer.kinds = {key: each if isinstance(each, str) else None for key, each in layer.kinds.items()}

    def run(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        known = self.model.layers.get(layer)
        if known is None or not known.snapshot.holds(layer, self.unchanged):
            snapshot, self.model.is_probed = Snapshot(layer, self.model.guards), False
            self.model.layers[layer] = _Layer(snapshot)
            self.counter.count_fallback(snapshot.refusal or CHANGED)
            y = layer(*args, **kwargs)
            if snapshot.was_written_to():
                snapshot.refusal = "it writes to a buffer, which would count the tokens that round a batch up"
            return y
        try:
            call, hidden = self._prepared(layer, known, args, kwargs)
        except UnrecognisedError as reason:
            self.counter.count_fallback(str(reason))
        else:
            self.counter.count_fused()
            return ReplayFunction.apply_in_c(call, hidden, *call.captured.trained)
        return layer(*args, **kwargs)

    def _prepared(
        self, layer: Any, known: _Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, Tensor]:
        snapshot = known.snapshot
        given = dict(zip(snapshot.names, args, strict=False)) | kwargs
        hidden = given.pop(snapshot.names[0], None)
        if reason := snapshot.refusal or _unserved(snapshot, hidden, given, len(args) + len(kwargs) - 1):
            raise UnrecognisedError(reason)
        kind = hidden.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        mode = Mode(autocast, hidden.requires_grad, _recomputes(layer, hidden))
        call = Call(layer, snapshot, mode, *self._batch(hidden), given)
        key = call.key, mode, hidden.dtype, hidden.shape[2], self.settings
        if key not in known.kinds:
            if len(known.kinds) == MOST_KINDS:
                raise UnrecognisedError(f"it has had {MOST_KINDS} other sizes and modes")
            known.kinds[key] = None
            raise UnrecognisedError(NEW)
        if (captured := known.kinds[key]) is None:
            captured = known.kinds[key] = self._captured(call, hidden)
        if isinstance(captured, str):
            raise UnrecognisedError(captured)
        safe = self.safe.get(hidden.device, range(sys.maxsize))
        if captured.forward.time not in safe:
            self.is_out_of_order = True
            raise UnrecognisedError("its graph shares memory with an earlier layer's")
        call.captured, call.safe = captured, safe
        self.safe[hidden.device] = captured.sparing(safe)
        return call, hidden

    def _batch(self, hidden: Tensor) -> tuple[pools.Pool, Batch]:
        device = hidden.device
        if device not in self.batches:
            if is_capturing(hidden):
                raise UnrecognisedError("a CUDA graph is being captured around it")
            pool = self.model.pools.get(device) or self.model.pools.setdefault(device, pools.Pool(device))
            pool.join_stream()
            self.batches[device] = None if pool.waiting else Batch(pool.buffers, hidden)
        if (batch := self.batches[device]) is None:
            raise UnrecognisedError(WAITING)
        if hidden.shape[:2] != batch.shape:
            raise UnrecognisedError("it has other tokens than the layers before it")
        return self.model.pools[device], batch

    def _captured(self, call: Call, hidden: Tensor) -> Captured | str:
        try:
            with torch.no_grad():
                captured = Captured(call, hidden)
        except UnrecognisedError as reason:
            return str(reason)
        except Exception as error:  # If the call itself is at fault, it raises again when it runs eagerly.
            return f"capturing it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        self.counter.captured += 1
        return captured


def _settings() -> Hashable:
    """What chooses among kernels, besides autocast."""
    attention, matmul = nn.functional.scaled_dot_product_attention, torch.backends.cuda.matmul
    return attention, matmul.fp32_precision, torch.are_deterministic_algorithms_enabled(), _C.get_portable()


def _unserved(snapshot: Snapshot, hidden: Any, given: dict[str, Any], count: int) -> str | None:
    if type(hidden) is not Tensor or hidden.ndim != 3 or len(given) != count or MASK not in given:
        return "it takes other arguments than hidden states and a mask"
    if hidden.device.type != pools.Pool.device_type:
        return "it is not on a GPU"
    if reason := unsupported(hidden):
        return reason
    if not 0 < hidden.shape[0] * hidden.shape[1] <= MOST_TOKENS:
        return f"it has more than {MOST_TOKENS} tokens, or none"
    if not (torch.is_grad_enabled() and (hidden.requires_grad or snapshot.trained)):
        return "it needs no gradient"
    if backend_of(hidden) is not DIRECT or _torch.saved_tensors_hooks(True) or torch.is_anomaly_enabled():
        return "a mode, or hooks on saved tensors, have to see its ops"
    if _torch.has_hooks():
        return "it has hooks"
    if not (given.get("cache") is given.get("past_key_values") is given.get("layer_past") is None):
        return "it fills a cache: pass use_cache=False"
    if given[MASK] is None and not (snapshot.is_causal and given.get("is_causal") is None):
        return "its attention has no mask, and may not be causal"
    return None


def _recomputes(layer: Any, hidden: Tensor) -> bool:
    """Whether transformers checkpoints it, which one release does in `__call__` and another around `forward`."""
    call = type(layer).__call__
    if call is not _torch.module_call and call.__qualname__ != "GradientCheckpointingLayer.__call__":
        raise UnrecognisedError("its class has its own `__call__`")
    if not (vars(layer).get("gradient_checkpointing") and layer.training):
        return False
    function = getattr(layer, "_gradient_checkpointing_func", None)
    options = function.keywords if type(function) is functools.partial and function.func is checkpoint else None
    if options is None or not _PLAIN_CHECKPOINT.issuperset(options):
        raise UnrecognisedError("its checkpoint is not torch's plain one")
    if options.get("use_reentrant") is not False and not hidden.requires_grad:
        raise UnrecognisedError("its reentrant checkpoint passes no gradient on")
    return True
