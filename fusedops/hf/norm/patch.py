"""RMSNorm in its variants, LayerNorm and PolyNorm."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.hf.core import DTYPES, Guard, Patch, ProbeCache, UnrecognisedError, probe, unless_sharded, unsupported
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.norm import probe as norm_probe
from fusedops.hf.norm.flattened import as_in_a_call, note_shapes
from fusedops.hf.norm.gated import GatedNormPatch
from fusedops.hf.norm.probe import Formula
from fusedops.hf.report import CallCounter


class NormCall(NamedTuple):
    """How a kernel can serve one call of a patched norm."""

    formula: Formula
    dtype: torch.dtype  # of the result
    needs_copy: bool  # of the input, as the stock norm does not save it and so the caller may write to it
    counter: CallCounter
    weight: Tensor | None = None
    bias: Tensor | None = None


class NormPatch(InnerPatch):
    kind = "norm"

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        probed = as_in_a_call(module, cache)
        self.input_name = probe.input_name(module)
        finding = cache.once(probe.fingerprint(probed), lambda: norm_probe.probe_norm(probed))
        self.shapes, self.width, self.cases, read, self.contiguous = finding
        super().__init__(module, cache.counter, Guard(module, read))
        self.is_rms_norm = any(formula.op == "rms_norm" for formula, *_ in self.cases.values())
        for dtype in {parameter.dtype for parameter in probed.parameters()}.intersection(DTYPES):
            if (dtype, dtype, None) not in self.cases:
                raise UnrecognisedError(f"in {dtype} it rounds where no kernel does")

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        if "parametrizations" in module._modules:
            raise UnrecognisedError("its weight is parametrized")
        note_shapes(module, cache)
        return None if module._modules else GatedNormPatch.recognise(module, cache) or cls(module, cache)

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        return "Norm" in type(module).__name__

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x = args[0]
        norm = self.serve(module, x)
        if isinstance(norm, str):
            return self.fall_back(norm, module, args, kwargs)
        self.counter.count_fused()
        x = x.clone() if norm.needs_copy else x
        y = norm_probe.apply(norm.formula, x.contiguous() if self.contiguous else x, norm.weight, norm.bias)
        # Under CUDA's autocast our LayerNorm gives fp32, as torch's does; one written out by hand may cast back.
        return y if y.dtype == norm.dtype else y.to(norm.dtype)

    def serve(self, module: nn.Module, x: Any, *others: Any) -> NormCall | str:
        """The call for `x`, or the reason to fall back. `others` are further tensors for the kernel."""
        # Read at every call: FSDP, offloading and DataParallel put other tensors under these names.
        own: dict[str, Any] = module._parameters
        parameters = []
        for name, _ in self.shapes:
            parameters.append(own[name] if name in own else getattr(module, name))
        if reason := unsupported(x, *parameters, *others):
            reason = unless_sharded(reason, (x, *others), parameters)
        if reason:
            return reason
        if x.ndim == 0 or (self.width is not None and x.shape[-1] != self.width):
            return "the input's width is not the norm's"
        weight_dtype = parameters[0].dtype if parameters else None
        for index, (name, shape) in enumerate(self.shapes):
            if parameters[index].shape != shape or (index and parameters[index].dtype != weight_dtype):
                return f"`{name}` has an unexpected shape or dtype"
        device_type = "cuda" if x.is_cuda else "cpu"
        case = self.cases.get((x.dtype, weight_dtype, device_type if torch.is_autocast_enabled(device_type) else None))
        if case is None:
            return f"no kernel rounds as it does on {x.dtype} with these weights"
        # What the stock norm does not save may be written to before backward, so our backward gets a copy of that.
        formula, dtype, saved = case
        needs_copy = torch.is_grad_enabled() and not (x.requires_grad and saved[0])
        if torch.is_grad_enabled() and not (x.requires_grad and all(saved[1:])):
            if any([each.requires_grad for each in (x, *others, *parameters)]):
                parameters = [each.clone() for each in parameters]
            else:
                needs_copy = False
        return NormCall(formula, dtype, needs_copy, self.counter, *parameters)
