"""A function of (q, k, v, g, beta) that returns our gated delta rule's result, and on request its last state."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fusedops import _C
from fusedops.autograd import gated_delta_rule
from fusedops.hf.core import UnrecognisedError, probe, unsupported
from fusedops.hf.mixer.fused_function import FusedFunction, parameter_names
from fusedops.hf.mixer.passes import Repeated, made
from fusedops.hf.report import CallCounter

_NORMALIZE, _KEEP_STATE = "use_qk_l2norm_in_kernel", "output_final_state"
_OPERATIONS = {
    *(probe.ARITHMETIC | probe.CASTS | probe.POWERS),
    *("shape", "size", "device", "getitem", "setitem", "transpose", "reshape", "unsqueeze", "pad", "clone"),
    *("repeat_interleave", "zeros", "zeros_like", "ones", "eye", "triu", "tril", "masked_fill"),
    *("sum", "cumsum", "exp", "matmul", "linalg_solve_triangular"),
}


class FusedDeltaRule(FusedFunction):
    inputs, token_axis = 5, 1
    boundaries = "cu_seqlens"
    options = (_NORMALIZE, _KEEP_STATE, boundaries)

    def __init__(self, stock: Callable[..., Any], function: FunctionType, counter: CallCounter) -> None:
        super().__init__(stock, function, counter)
        if not (self._agrees(2, normalize=False) and self._agrees(2, normalize=True)):
            raise UnrecognisedError("it is not the gated delta rule")
        self.groups_heads = self._agrees(4, normalize=True)  # Otherwise its callers repeat the heads.

    @staticmethod
    def resembles(function: FunctionType) -> bool:
        """Not the form that goes token by token: it has no `chunk_size`, and serves only calls with a cache."""
        return parameter_names(function)[3:6] == ("g", "beta", "chunk_size")

    def _agrees(self, heads: int, normalize: bool) -> bool:
        inputs, function = _sample(heads), functools.partial(self.function, **{_NORMALIZE: normalize})
        try:
            _, state = probe.call_on_copies(function, inputs, probe.OnlyOperations(_OPERATIONS))
        except RuntimeError:  # It takes other shapes, such as a decay for each channel.
            return False
        options = {_NORMALIZE: normalize, _KEEP_STATE: True}
        expected = probe.with_gradients(functools.partial(function, **options), *inputs)
        ours = probe.with_gradients(lambda *each: self.run(list(each), options), *inputs)
        return state is None and probe.close(
            [each.flatten(1) for each in ours], [each.flatten(1) for each in expected], 1e-3
        )

    def take(self, inputs: list[Any]) -> list[Any]:
        q, k, *rest = inputs
        is_repeated = all([isinstance(x, Repeated) and x.is_pending() for x in (q, k)])
        if is_repeated and q.parts()[0].shape == k.parts()[0].shape and q.shape == k.shape:
            return [q, k, *[made(each) for each in rest]]
        return [made(each) for each in inputs]

    def cut(self, name: str, value: Any, tokens: slice) -> Any:
        return value.flatten(0, 1)[None, tokens] if name in self.names[: self.inputs] else value

    def join(self, results: list[Any], first_input: Tensor) -> Any:
        return torch.cat([y for y, _ in results], 1)[0].unflatten(0, first_input.shape[:2]), results[-1][1]

    def obstacle(self, inputs: list[Any], given: dict[str, Any]) -> str | None:
        if reason := unsupported(*_once_each(inputs)):
            return reason
        q, k, v, g, beta = inputs
        fits = len(q.shape) == v.ndim == 4 and q.shape == k.shape and g.shape == beta.shape == v.shape[:3]
        fits = fits and max(q.shape[3], v.shape[3]) <= _C.DELTA_WIDEST and v.numel() > 0
        if not (fits and (self.groups_heads or q.shape[2] == v.shape[2])):
            return "no kernel takes a delta rule of this shape"
        return None if len({each.dtype for each in _once_each(inputs[:3])}) == 1 else "q, k and v differ in dtype"

    def run(self, inputs: list[Any], given: dict[str, Any]) -> Any:
        q, k, v, g, beta = _once_each(inputs)
        boundaries = self.given_boundaries(given)
        boundaries = None if boundaries is None else boundaries.to(q.device)
        normalize, keeps_state = bool(given[_NORMALIZE]), bool(given[_KEEP_STATE])
        results = gated_delta_rule.apply(q, k, v, g, beta, None, normalize, boundaries, keeps_state)
        return results[0].to(q.dtype), results[1] if keeps_state else None


def _once_each(inputs: list[Any]) -> list[Any]:
    """The kernels share a head of q and k among its group."""
    return [each.parts()[0] if isinstance(each, Repeated) else each for each in inputs]


def _sample(heads: int) -> list[Tensor]:
    """Longer than a chunk, with beta up to 2, and with some rows so short that the norm's epsilon shows."""
    tokens = 2, 70
    q, k = (0.2 * probe.noise((*tokens, 2, 8), seed) for seed in (0, 1))
    q[:, 3] *= 2e-3
    k[:, 5] *= 2e-3
    g, beta = -0.2 * probe.noise((*tokens, heads), 3).abs(), 2 * torch.sigmoid(probe.noise((*tokens, heads), 4))
    return [q, k, probe.noise((*tokens, heads, 16), 2), g, beta]
