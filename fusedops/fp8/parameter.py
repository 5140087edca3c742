"""A weight that holds one byte a value."""

from typing import Any

import torch
from torch import Tensor

from fusedops import _torch
from fusedops.fp8.master import Master
from fusedops.fp8.optim import watch_optimizers
from fusedops.fp8.parameter_codes import DTYPES, check_codes, decode, empty_codes, encode

FORMAT_VERSION = 1

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._foreach_copy_}  # What they are given may have been computed from the old values.
_ASSIGNMENTS = {*_COPIES, aten.fill_, aten.zero_, aten.normal_, aten.uniform_, aten.masked_fill_, aten._foreach_zero_}
_NEED_NO_VALUES = {
    aten.empty_like,
    aten.zeros_like,
    aten.ones_like,
    aten.full_like,
    aten.rand_like,
    aten.randn_like,
    aten.new_empty,
    aten.new_empty_strided,
    aten.new_zeros,
    aten.new_ones,
    aten.new_full,
}
_HOW_TO_ASSIGN = "edit `values = weight.dequantize()`, then call `weight.copy_(values)`"
_NO_MEMORY = (
    "an FP8 weight has no memory in its dtype. Use `weight.dequantize()`; to give it to a layer, "
    "assign `layer.weight = Parameter(weight)`, not `layer.weight.data = weight`"
)


class _Coded(Tensor):
    """Has no memory of its own, and the shape and strides of its `codes`."""

    codes: Tensor

    @classmethod
    def _around(cls, codes: Tensor, dtype: torch.dtype) -> Any:
        self = _torch.make_wrapper(
            cls, codes.shape, codes.stride(), codes.storage_offset(), dtype=dtype, device=codes.device
        )
        # Or what reads its memory directly, as after `ordinary.data = weight`, would crash the process.
        _torch.refuse_data_pointer(_torch.storage_address(self), _NO_MEMORY)
        self.codes = codes
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, args, kwargs or {})


class Fp8Tensor(_Coded):
    """A [rows, inputs] weight of `dtype`, held as E4M3 `codes` (uint8, contiguous) and `inverse_scales`.

    The rows are those of `gemms` matrices, one after another, and the scales are fp32 [gemms]. If `blockwise`, they are
    MXFP8's exponents instead: uint8 [rows, ceil(inputs / 32)]. Gradients are ordinary tensors.
    """

    inverse_scales: Tensor
    _master: Master
    _shares_scale = False  # with rows outside it

    @staticmethod
    def __new__(
        cls, codes: Tensor, inverse_scales: Tensor, dtype: torch.dtype, master: Tensor | None = None
    ) -> "Fp8Tensor":
        watch_optimizers(Fp8Tensor)
        self = cls._around(codes, dtype)
        self.inverse_scales, self._master = inverse_scales, Master(codes, inverse_scales, dtype, master)
        return self

    @staticmethod
    def quantize(values: Tensor, *, gemms: int = 1, blockwise: bool = False) -> "Fp8Tensor":
        """The nearest FP8 values. A layer's parameter is `Parameter(Fp8Tensor.quantize(initial, ...))`."""
        codes, scales = empty_codes(values, gemms, blockwise)
        plain = _values(values) if isinstance(values, _Coded) else values
        encode(plain.detach().contiguous(), codes, scales)
        return Fp8Tensor(codes, scales, values.dtype)

    @property
    def blockwise(self) -> bool:
        return self.inverse_scales.ndim == 2

    def dequantize(self) -> Tensor:
        """The values as any op sees them, in an ordinary tensor: those of the master weight, if there is one."""
        return self * 1

    def rounded(self) -> Tensor:
        """What the codes stand for, which layers multiply by. The gradient passes straight through."""
        return _Decode.apply(self)

    @property
    def _master_values(self) -> Tensor | None:
        return self._master.find(self.codes)

    def _read(self, lent: bool = True) -> Tensor | None:
        """The master's values, for an op or a copy. Those that an optimizer holds count only with `lent`."""
        self._master.was_read = True
        return self._master_values if lent or self._master.owned is not None else None

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's own would take over the new shape and leave the codes behind."""
        if self._master.stepping:
            raise RuntimeError("an optimizer must update an FP8 parameter in place, not assign to its .data")
        if not isinstance(values, Fp8Tensor):
            gemms = 1 if self.blockwise else len(self.inverse_scales)
            given, values = values, Fp8Tensor.quantize(values, gemms=gemms, blockwise=self.blockwise)
            if self._master.was_read:
                with torch.no_grad():
                    values._master.was_read = True
                    values.copy_(given)
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.codes, self.inverse_scales = values.codes, values.inverse_scales
        values._master.was_read |= self._master.was_read
        self._master, self._shares_scale = values._master, values._shares_scale

    def share_memory_(self) -> "Fp8Tensor":
        self.codes.share_memory_()
        self.inverse_scales.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        scales = "blockwise=True" if self.blockwise else f"gemms={len(self.inverse_scales)}"
        gradient = ", requires_grad=True" if self.requires_grad else ""
        return f"Fp8Tensor(shape={list(self.shape)}, {scales}, dtype={self.dtype}, device='{self.device}'{gradient})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _rebuild, self._fields()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return _rebuild(*_torch.tree_map_only(Tensor, Tensor.clone, self._fields()))

    def _fields(self) -> tuple[Any, ...]:
        kind = self.dtype, self.requires_grad, isinstance(self, torch.nn.Parameter)
        master = self._read(lent=False)
        return FORMAT_VERSION, self.codes, self.inverse_scales, *kind, *(() if master is None else (master,))

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["codes", "inverse_scales", *([] if self._read() is None else ["_master_values"])]
        return names, (self.dtype, len(names))  # A compiled graph is guarded by the second.

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], kind: Any, size: Any, stride: Any) -> "Fp8Tensor":
        return Fp8Tensor(inner["codes"], inner["inverse_scales"], kind[0], inner.get("_master_values"))

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, expected_type: type | None = None) -> Tensor | None:
        return self.dequantize() if expected_type is Tensor else None


class _View(_Coded):
    """Any view but whole rows. It follows its source and refuses writes, where a copy would lose them silently."""

    source: Fp8Tensor

    @staticmethod
    def __new__(cls, codes: Tensor, source: Fp8Tensor) -> "_View":
        self = cls._around(codes, source.dtype)
        self.source = source
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_values(self))

    def __format__(self, spec: str) -> str:
        return format(_values(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Fp8Tensor) -> Tensor:
        return decode(weight.codes, weight.inverse_scales, weight.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _rebuild(version: int, *fields: Any) -> Tensor:
    """Checkpoints name this function, so it keeps its name and its module."""
    if version != FORMAT_VERSION:
        raise ValueError(f"this FP8 weight has format version {version}, but fusedops reads version {FORMAT_VERSION}")
    codes, inverse_scales, dtype, requires_grad, is_parameter, *master = fields
    check_codes(codes, inverse_scales, dtype, *master)
    weight = Fp8Tensor(codes, inverse_scales, dtype, *master)
    return torch.nn.Parameter(weight, requires_grad) if is_parameter else weight.requires_grad_(requires_grad)


torch.serialization.add_safe_globals([_rebuild])


def _dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Views and copies stay FP8, a write is rounded into the codes, and any other op gets the values."""
    # Composite ops, such as `to` and `reshape`, arrive whole in inference mode.
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    first, name = args[0], op.overloadpacket
    if op.is_view and isinstance(first, _Coded):
        if op is aten.view.dtype:
            raise TypeError(f"an FP8 weight cannot be viewed as {args[1]}; its bytes are `weight.codes`")
        with torch.inference_mode(first.is_inference()):  # a view is of its source's kind
            return _torch.tree_map_only(Tensor, lambda codes: _view(first, codes), op(first.codes, *args[1:], **kwargs))
    if written := _written(op, args, kwargs):
        return _write(op, args, kwargs, written)
    if isinstance(first, Fp8Tensor) and not first._master.stepping:
        if name in (aten.clone, aten._to_copy) and (dtype := kwargs.get("dtype") or first.dtype) in DTYPES:
            move = {"device": kwargs.get("device"), "non_blocking": kwargs.get("non_blocking", False), "copy": True}
            master = None if (master := first._read()) is None else master.to(dtype=dtype, **move)
            copy = Fp8Tensor(first.codes.to(**move), first.inverse_scales.to(**move), dtype, master)
            copy._master.was_read = True  # Its values can be read from `first`.
            return copy
        if name is aten.empty_like and first.is_meta and (device := kwargs.get("device")) not in (None, first.device):
            codes, scales = (torch.zeros_like(part, device=device) for part in (first.codes, first.inverse_scales))
            return Fp8Tensor(codes, scales, first.dtype)  # Module.to_empty
    if name in _NEED_NO_VALUES:
        return op(first.codes, *args[1:], **{**kwargs, "dtype": kwargs.get("dtype") or first.dtype})
    args, kwargs = _torch.tree_map_only(_Coded, _values, (args, kwargs))
    return op(*args, **kwargs)


def _values(tensor: Any) -> Tensor:
    if isinstance(tensor, _View):
        offset = tensor.storage_offset() - tensor.source.storage_offset()
        return _values(tensor.source).as_strided(tensor.shape, tensor.stride(), offset)
    master = tensor._read()
    return decode(tensor.codes, tensor.inverse_scales, tensor.dtype) if master is None else master


def _view(of: Any, codes: Tensor) -> Tensor:
    """Rows keep their bytes and scales, if they are whole GEMMs or lie within one."""
    source = of.source if isinstance(of, _View) else of
    (rows, inputs), offset = source.shape, codes.storage_offset() - source.storage_offset()
    if codes.shape == source.shape and codes.is_contiguous():
        alias = Fp8Tensor(codes, source.inverse_scales, source.dtype)
        alias._master, alias._shares_scale = source._master, source._shares_scale
        return alias
    if codes.shape[1:] != (inputs,) or not codes.numel() or not codes.is_contiguous() or offset % inputs:
        return _View(codes, source)
    each, begin = rows // len(source.inverse_scales), offset // inputs
    end = begin + len(codes)
    first, last, whole = begin // each, (end - 1) // each, begin % each == end % each == 0
    if source._master.stepping or not (whole or first == last):
        return _View(codes, source)
    part = Fp8Tensor(codes, source.inverse_scales[first : last + 1], source.dtype)
    part._master, part._shares_scale = source._master, source._shares_scale or not whole
    return part


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    outputs = [
        args[index] if index < len(args) else kwargs.get(argument.name)
        for index, argument in enumerate(_torch.arguments_of(op))
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [each for each in _torch.tree_leaves(outputs) if isinstance(each, _Coded)]


def _check_write(op: Any, target: Any) -> None:
    name = op.overloadpacket.__name__
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{name}: an FP8 weight cannot change its shape or memory in place")
    if isinstance(target, _View) or target._shares_scale:
        raise RuntimeError(f"{name}: this part of an FP8 weight shares its scale with other values; {_HOW_TO_ASSIGN}")
    # A compiled graph cannot give a weight the master that a copy may need.
    is_traced_copy = op.overloadpacket in _COPIES and type(target.codes) is not Tensor
    if is_traced_copy or (not target._master.stepping and op.overloadpacket not in _ASSIGNMENTS):
        raise RuntimeError(
            f"{name}: small changes to an FP8 weight would round away. Make them in the uncompiled step() of a "
            f"torch.optim.Optimizer, or in uncompiled code {_HOW_TO_ASSIGN}"
        )


def _write(op: Any, args: Any, kwargs: dict[str, Any], written: list[Any]) -> Any:
    for target in written:
        _check_write(op, target)
    if op is aten.copy_.default and _takes_bytes(*args[:2]):
        return _copy_bytes(*args[:2])
    values, may_need_no_master = {}, []
    for target in written:
        master, kept = target._master, target._master_values
        master.was_written = True
        if not master.stepping:
            master.reclaim()
        if kept is None and (master.stepping or (master.was_read and op.overloadpacket in _COPIES)):
            kept = master.get(target.codes)
            may_need_no_master += [] if master.stepping or target.is_meta else [target]
        values[id(target)] = decode(target.codes, target.inverse_scales, target.dtype) if kept is None else kept
    args, kwargs = _torch.tree_map_only(_Coded, lambda each: values.get(id(each), each), (args, kwargs))
    args, kwargs = _torch.tree_map_only(_Coded, _values, (args, kwargs))
    result = op(*args, **kwargs)
    for target in written:
        encode(values[id(target)], target.codes, target.inverse_scales)
    for target in may_need_no_master:  # It only got FP8 values back, perhaps, as from DDP's broadcast.
        if torch.allclose(target._master.decode(), target._master.owned, rtol=2**-22, atol=0):
            target._master.drop()
    targets = {id(values[id(target)]): target for target in written}
    return _torch.tree_map_only(Tensor, lambda each: targets.get(id(each), each), result)


def _copy_bytes(target: Fp8Tensor, source: Fp8Tensor) -> Fp8Tensor:
    master, values = target._master, source._read(lent=False)
    target.codes.copy_(source.codes)
    target.inverse_scales.copy_(source.inverse_scales)
    if values is not None or (master.find(target.codes) is not None and target.shape != master.codes.shape):
        master.get(target.codes).copy_(_values(source))
    elif source._master is not master:
        master.drop()
    return target


def _takes_bytes(target: Fp8Tensor, source: Any) -> bool:
    if not isinstance(source, Fp8Tensor) or target._master.stepping:
        return False
    return source.shape == target.shape and source.inverse_scales.shape == target.inverse_scales.shape
