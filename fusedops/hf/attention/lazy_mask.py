"""A dense attention mask that is built only if something other than our kernel reads it.

It travels as the model's own mask does, as an argument, so a checkpoint's recomputation gets it too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops.hf.attention.kept_tokens import REMEDY, KeptTokens
from fusedops.ops.attention import Mask

_ATTRIBUTES = ["shape", "ndim", "dtype", "device", "layout", "is_cuda", "is_nested"]
_ATTRIBUTES += ["requires_grad", "grad", "grad_fn"]
_NEED_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.get_device, Tensor.is_floating_point, torch.is_floating_point),
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]  # A reentrant checkpoint sets it to what it was.
}


class Layout(NamedTuple):
    """What the kernel needs of a mask."""

    mask: Mask
    keyless: Tensor | None  # [sequences, positions]: the queries that see no key, unless the model gives them zeros
    keyless_positions: Tensor | None  # where any sequence has one


class LazyMask(Tensor):
    build: Callable[[], Tensor]
    built: Tensor | None
    unpadded: Tensor | None  # `built`, for the kept tokens
    described: Layout | str  # or why the kernel cannot serve it
    call: tuple[Any, ...]  # what it is for: sequences, positions, the device, and whether it is boolean
    is_copied: bool
    served: set[int]  # the ids of the modules that have used it, and not a copy
    kept: KeptTokens | None  # If set, it stands for those tokens alone, but `build` is still for the padded batch.

    @staticmethod
    def __new__(
        cls,
        build: Callable[[], Tensor],
        described: Layout | str,
        kept: KeptTokens | None,
        tokens: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyMask":
        lazy = _torch.make_wrapper(cls, (tokens[0], 1, tokens[1], tokens[1]), dtype=dtype, device=device)
        _torch.refuse_data_pointer(_torch.storage_address(lazy), "fusedops: this mask has no memory. Pass its clone()")
        lazy.build, lazy.built, lazy.described, lazy.kept = build, None, described, kept
        lazy.unpadded = None
        lazy.call, lazy.is_copied, lazy.served = (*tokens, device, dtype is torch.bool), False, set()
        return lazy

    def dense(self) -> Tensor:
        if self.kept is None:
            return self.padded()
        if self.unpadded is None:
            self.unpadded = self.kept.unpad_mask(self.padded())
        return self.unpadded

    def padded(self) -> Tensor:
        if self.built is None:
            with torch.inference_mode(False):  # so that it counts writes
                self.built = self.build().detach()
        return self.built

    def for_kernel(self, module: nn.Module) -> Layout | str:
        if self.built is not None and _torch.version_of(self.built):
            return "its mask was written to"
        return self.described if self.serves(module) else "its mask was copied, as when a checkpoint offloads it"

    def serves(self, module: nn.Module) -> bool:
        """A checkpoint that offloads its arguments recomputes with the dense copy, and both passes must agree."""
        if self.is_copied and id(module) not in self.served:
            return False
        self.served.add(id(module))
        return True

    @classmethod
    @torch.compiler.disable(reason="fusedops did not see this compiled code. Call fusedops.patch with attention=False")
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _NEED_NO_VALUES:
            with _torch.no_subclass_functions():
                return func(*args, **kwargs)
        if func is Tensor.detach:
            return args[0]
        if func is Tensor.to and type(args[0]) is cls:  # accelerate and FSDP move every argument, mostly to no effect
            blank = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if blank.to(*args[1:], **kwargs) is blank:
                return args[0]
        result = cls.__torch_dispatch__(func, types, args, kwargs)
        for each in args if isinstance(result, Tensor) else ():
            if type(each) is cls and result.numel() == each.numel():
                each.is_copied = True
        return result

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = _torch.tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return op(*args, **kwargs)


def refuse_unpadded() -> NoReturn:
    raise RuntimeError(f"the model needs a dense mask, which a batch without its padding lacks. {REMEDY}")
