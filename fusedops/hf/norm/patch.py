"""RMSNorm in its variants, LayerNorm and PolyNorm."""

from typing import Any

import torch
from torch import Tensor, nn

from fusedops.hf.core import probe
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.inputs import DTYPES, unless_sharded, unsupported
from fusedops.hf.core.parallel import InnerPatch
from fusedops.hf.core.patch import Patch, ProbeCache
from fusedops.hf.core.probe import UnrecognisedError
from fusedops.hf.norm import probe as norm_probe
from fusedops.hf.norm.gated import GatedNormPatch
from fusedops.hf.norm.probe import Formula


class NormPatch(InnerPatch):
    kind = "norm"

    def __init__(self, module: nn.Module, cache: ProbeCache) -> None:
        self.input_name = probe.input_name(module)
        finding = cache.once(probe.fingerprint(module), lambda: norm_probe.examine(module))
        super().__init__(module, cache.counter, Guard(module, finding.read))
        self.shapes = tuple(finding.shapes.items())
        self.width = finding.width
        self.cases = finding.cases
        self.contiguous = finding.contiguous
        for dtype in {parameter.dtype for parameter in module.parameters()}.intersection(DTYPES):
            if (dtype, dtype, None) not in self.cases:
                raise UnrecognisedError(f"in {dtype} it rounds where no kernel does")

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> Patch | None:
        if "parametrizations" in module._modules:
            raise UnrecognisedError("its weight is parametrized")
        return None if module._modules else GatedNormPatch.recognise(module, cache) or cls(module, cache)

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        return "Norm" in type(module).__name__

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(args) + len(kwargs) != 1 or (kwargs and self.input_name not in kwargs):
            return self.fall_back("the call has further arguments", module, args, kwargs)
        x = args[0] if args else kwargs[self.input_name]
        served = self.serve(module, x)
        if isinstance(served, str):
            return self.fall_back(served, module, args, kwargs)
        formula, dtype, parameters, needs_copy = served
        self.counter.count_fused()
        x = x.clone() if needs_copy else x
        y = norm_probe.apply(formula, x.contiguous() if self.contiguous else x, *parameters)
        # Under CUDA's autocast our LayerNorm gives fp32, as torch's does; one written out by hand may cast back.
        return y if y.dtype == dtype else y.to(dtype)

    @property
    def is_rms_norm(self) -> bool:
        return any(formula.op == "rms_norm" for formula, *_ in self.cases.values())

    def serve(self, module: nn.Module, x: Any, *others: Any) -> tuple[Formula, torch.dtype, list[Tensor], bool] | str:
        """The formula, the result's dtype, the parameters for `x` and whether to save a copy of it; or why not.

        What the module does not save may be written to before backward. `others` are further tensors for the kernel.
        """
        # Read at every call: FSDP, offloading and DataParallel put other tensors under these names.
        own: dict[str, Any] = module._parameters
        parameters = [own[name] if name in own else getattr(module, name) for name, _ in self.shapes]
        if reason := unsupported(x, *parameters, *others):
            reason = unless_sharded(reason, (x, *others), parameters)
        if reason := reason or self._misfit(x, parameters):
            return reason
        device_type = "cuda" if x.is_cuda else "cpu"
        autocast = device_type if torch.is_autocast_enabled(device_type) else None
        case = self.cases.get((x.dtype, parameters[0].dtype if parameters else None, autocast))
        if case is None:
            return f"no kernel rounds as it does on {x.dtype} with these weights"
        formula, dtype, saved = case
        if not torch.is_grad_enabled() or (x.requires_grad and all(saved[1:])):
            return formula, dtype, parameters, torch.is_grad_enabled() and not saved[0]
        if not any([each.requires_grad for each in (x, *others, *parameters)]):
            return formula, dtype, parameters, False
        return formula, dtype, [each.clone() for each in parameters], not (x.requires_grad and saved[0])

    def _misfit(self, x: Tensor, parameters: list[Tensor]) -> str | None:
        if x.ndim == 0 or (self.width is not None and x.shape[-1] != self.width):
            return "the input's width is not the norm's"
        for index, (name, shape) in enumerate(self.shapes):
            if parameters[index].shape != shape or (index and parameters[index].dtype != parameters[0].dtype):
                return f"`{name}` has an unexpected shape or dtype"
        return None
