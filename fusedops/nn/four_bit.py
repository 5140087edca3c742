"""A frozen weight that holds four bits a value, and that torch's ops see decoded."""

import sys
import warnings
import weakref
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fusedops import _C, _torch
from fusedops.arrays.torch import backend_of
from fusedops.ops.four_bit import FourBit, decoded, encoded

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

aten = torch.ops.aten
_WAY_OUT = (
    "Edit `values = weight.dequantize()`, then encode them again with `weight.copy_(values)`, "
    "or give the module `Parameter(values)` as a dense weight"
)
_NO_MEMORY = "fusedops: a 4-bit weight has no memory in its dtype. Use `weight.dequantize()`"


class _Store:
    """What a weight shares with its views."""

    def __init__(self, whole: FourBit) -> None:
        self.whole = whole
        self.copies: weakref.WeakValueDictionary[torch.device, Tensor] = weakref.WeakValueDictionary()

    def read(self, begin: int, end: int) -> Tensor:
        """`begin` is the start of a block."""
        codes, scales = self.whole.codes[begin // 2 :], self.whole.scales[begin // self.whole.block :]
        return decoded(backend_of(codes), self.whole._replace(codes=codes, scales=scales, shape=(end - begin,)))

    def write(self, values: Tensor) -> None:
        new = encoded(backend_of(values), values)
        if new.scales.dtype == self.whole.scales.dtype:  # In place if it can be, for captured CUDA graphs.
            self.whole.codes.copy_(new.codes)
            self.whole.scales.copy_(new.scales)
        else:
            self.whole = new._replace(shape=self.whole.shape)
        self.copies.clear()


class _Coded(Tensor):
    """Its shape, strides and offset select from the values of a store."""

    _store: _Store

    @staticmethod
    def __new__(cls, store: _Store, layout: Tensor, device: torch.device) -> Any:
        place = layout.shape, layout.stride(), layout.storage_offset()
        self = _torch.make_wrapper(cls, *place, dtype=store.whole.dtype, device=device)
        _torch.refuse_data_pointer(_torch.storage_address(self), _NO_MEMORY)  # Or C++ would read a null pointer.
        self._store = store
        return self

    def dequantize(self) -> Tensor:
        """The values, in an ordinary tensor. Only the blocks that they span are decoded."""
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        offset, strides = int(self.storage_offset()), self.stride()
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, strides, strict=True))
        begin = offset - offset % _C.NF4_BLOCK
        return self._store.read(begin, offset + span).to(self.device).as_strided(self.shape, strides, offset - begin)

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            raise RuntimeError(
                "fusedops: a 4-bit weight cannot be trained. Train an adapter on it, "
                "or give the module `Parameter(weight.dequantize())` as a dense weight"
            )
        return self

    requires_grad = property(lambda self: False, requires_grad_)  # type: ignore[assignment, arg-type]

    @property
    def data(self) -> Tensor:
        dense = _merge_target(self, sys._getframe(1))
        return super().data if dense is None else dense.data

    @data.setter
    def data(self, other: Tensor) -> None:
        if (dense := _merge_target(self, sys._getframe(1))) is not None:
            dense.data = other
            return
        if type(other) is not type(self):
            raise RuntimeError(f"fusedops: the `.data` of a 4-bit weight cannot become a dense tensor. {_WAY_OUT}")
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self._store = other._store

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})


class FourBitTensor(_Coded):
    """A whole weight in NF4. Its copies are in NF4 too, on any device and in any of `DTYPES`."""

    @staticmethod
    def quantize(values: Tensor) -> "FourBitTensor":
        """A module's weight is `Parameter(FourBitTensor.quantize(values), requires_grad=False)`."""
        whole = encoded(backend_of(values), values.detach())
        return _rebuild(whole.codes, whole.scales, whole.shape, whole.dtype)

    @property
    def four_bit(self) -> FourBit:
        return self._store.whole

    def new_zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        if _is_in(sys._getframe(1), "torch.distributed.fsdp"):  # It is allocating a shard.
            raise RuntimeError(
                "fusedops: FSDP would store 4-bit weights dense. Use DDP, or pass them as `ignored_params`"
            )
        return super().new_zeros(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"FourBitTensor(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = self.four_bit
        return _rebuild, (whole.codes, whole.scales, whole.shape, whole.dtype, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return nn.Parameter(self.clone(), requires_grad=False) if isinstance(self, nn.Parameter) else self.clone()


class _View(_Coded):
    """It follows its weight and refuses writes, which a decoded tensor would lose. Its copies are dense."""

    def _in_memory(self) -> Tensor:
        """For safetensors, which reads by address. Views share one dense copy, which lasts as long as they do."""
        if (copy := self._store.copies.get(self.device)) is None:
            copy = self._store.read(0, torch.Size(self._store.whole.shape).numel()).to(self.device)
        self._copy = self._store.copies[self.device] = copy
        return copy.as_strided(self.shape, self.stride(), self.storage_offset())

    def data_ptr(self) -> int:
        return self._in_memory().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._in_memory().untyped_storage()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize()


def save_as_dense(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """A `state_dict` hook that decodes nothing. Its views are on the CPU, as savers hold copies of all at once."""
    for key in (prefix + name for name in module._parameters):
        if type(weight := state.get(key)) is FourBitTensor and not (isinstance(weight, nn.Parameter) or weight.is_meta):
            state[key] = _View(weight._store, weight, torch.device("cpu"))


def _rebuild(codes: Tensor, scales: Tensor, shape: Any, dtype: torch.dtype, is_parameter: bool = False) -> Any:
    """Pickles name this function, so it keeps its name and its module."""
    store = _Store(FourBit(codes, scales, None, None, None, _C.NF4_BLOCK, 0, "nf4", shape, dtype))
    weight = FourBitTensor(store, torch.empty(shape, device="meta"), codes.device)
    return nn.Parameter(weight, requires_grad=False) if is_parameter else weight


torch.serialization.add_safe_globals([_rebuild])


def _is_in(frame: FrameType, package: str) -> bool:
    return frame.f_globals.get("__name__", "").startswith(package)


def _merge_target(weight: _Coded, caller: FrameType) -> Tensor | None:
    """The dense parameter that takes the weight's place, if PEFT is merging an adapter into it.

    NF4 would round the adapter away, and an error would come after other layers had merged. PEFT has no hook for this.
    """
    is_merge = caller.f_code.co_name in ("merge", "unmerge") and _is_in(caller, "peft.")
    layer: Any = caller.f_locals.get("self") if is_merge and isinstance(weight, nn.Parameter) else None
    if not hasattr(layer, "parameter_name"):
        return None
    if layer.get_param() is weight:
        warnings.warn("fusedops: 4-bit weights become dense as adapters are merged into them", stacklevel=3)
        setattr(layer.get_base_layer(), layer.parameter_name, nn.Parameter(weight.dequantize(), requires_grad=False))
    return layer.get_param()


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0] if args else None
    if op.is_view and isinstance(first, _Coded):
        return _view(op, args, kwargs)
    if op is aten.set_.source_Tensor and first is args[1]:  # Registering a parametrization does this.
        return first
    given = {**dict(zip((each.name for each in _torch.arguments_of(op)), args, strict=False)), **kwargs}
    written = [given.get(each.name) for each in _torch.arguments_of(op) if each.alias_info and each.alias_info.is_write]
    # The schemas of collectives do not say what they write.
    if any(isinstance(each, _Coded) for each in _torch.tree_leaves(args if op.namespace == "c10d" else written)):
        return _write(op, args)
    dtype = kwargs.get("dtype")
    if type(first) is FourBitTensor and op.overloadpacket in (aten.clone, aten._to_copy) and dtype in (None, *DTYPES):
        whole = first.four_bit
        codes, scales = (part.to(device=kwargs.get("device"), copy=True) for part in (whole.codes, whole.scales))
        return _rebuild(codes, scales, whole.shape, dtype or whole.dtype)
    args, kwargs = _torch.tree_map_only(_Coded, _Coded.dequantize, (args, kwargs))
    return op(*args, **kwargs)


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    # Ops that may copy, such as `to` and `reshape`, arrive whole in inference mode.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if op is aten.view.dtype:
        raise TypeError(_NO_MEMORY)
    of, kind = args[0], type(args[0]) if op in (aten.detach.default, aten.alias.default) else _View
    layout = torch.empty(of._store.whole.shape, device="meta").as_strided(of.shape, of.stride(), of.storage_offset())
    views = op(layout, *args[1:], **kwargs)
    with torch.inference_mode(of.is_inference()):  # A view is of its source's kind.
        return _torch.tree_map_only(Tensor, lambda view: kind(of._store, view, of.device), views)


def _write(op: Any, args: Any) -> Any:
    """A copy or DDP's broadcast replaces all the values. Any smaller change could round away."""
    is_broadcast = op.name() == "c10d::broadcast_" and len(args[0]) == 1
    target = args[0][0] if is_broadcast else args[0]
    is_assigned = (is_broadcast or op is aten.copy_.default) and target.is_contiguous()
    if not is_assigned or target.numel() != torch.Size(target._store.whole.shape).numel():
        raise RuntimeError(f"fusedops: `{op.overloadpacket.__name__}` cannot write to a 4-bit weight. {_WAY_OUT}")
    values = target.dequantize()
    if is_broadcast:
        _, work = op([values], *args[1:4], True, *args[5:])  # NCCL gives a valid `work` only to an asynchronous call.
        work.wait()
    else:
        values.copy_(args[1])
    target._store.write(values.to(target._store.whole.codes.device))
    return (args[0], work) if is_broadcast else target
