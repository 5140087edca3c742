"""Finds out what one of transformers' attention functions computes, and which of its arguments count."""

import inspect
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedops.functional.attention import attention
from fusedops.hf.core import Guard, UnrecognisedError, probe
from fusedops.hf.core.guard import names_in

GROUPS = "num_key_value_groups"
_SDPA = "transformers.integrations.sdpa_attention", "sdpa_attention_forward"
# What models and trainers pass to every attention function. For eager attention and SDPA, the mask says all of it.
_PASSED_ALONG = frozenset(
    {"sliding_window", "position_ids", "cache_position", "token_type_ids", "is_causal", "deterministic"}
    | {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
    | {"use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"}
    | {"labels", "shift_labels", "num_items_in_batch"}
)
_OPERATIONS = {
    *(probe.ARITHMETIC | probe.CASTS),
    *("shape", "size", "ndim", "dim", "device", "getitem", "view", "reshape", "expand", "unsqueeze", "transpose"),
    *("repeat_interleave", "cat", "matmul", "div", "truediv", "max", "softmax", "dropout"),
    *("logsumexp", "sigmoid", "scaled_dot_product_attention"),
}
_TOKENS, _WIDTH, _SCALE, _CAP = 5, 8, 0.6, 1.5


class Formula(NamedTuple):
    is_sdpa: bool  # Its masks are boolean, and without one it may still be causal. Otherwise it returns its weights.
    has_own_sinks: bool  # It reads `module.sinks`.
    used: frozenset[str]  # of `softcap` and `s_aux`
    ignored: frozenset[str]
    optional: frozenset[str]  # The arguments that it names, and for which None means nothing special.
    named: frozenset[str]
    guard: Guard


def find(function: Any, module: nn.Module) -> Formula | str:
    """The formula, or why there is none."""
    prefix = f"`{getattr(function, '__name__', type(function).__name__)}` has no kernel: "
    return probe.in_own_thread(lambda: _find(function, module), prefix)


def _find(function: Any, module: nn.Module) -> Formula:
    is_function = isinstance(function, FunctionType)
    is_sdpa = is_function and (function.__globals__.get("__name__"), function.__name__) == _SDPA
    if not (is_sdpa or (is_function and "eager" in function.__name__)):
        raise UnrecognisedError("it is neither eager attention nor transformers' SDPA")
    parameters = inspect.signature(function).parameters
    named = frozenset(parameters) | names_in(inspect.unwrap(function).__code__)[1]
    ignored, used = set(_PASSED_ALONG - named), set()
    trial = _Comparison(function, module, is_sdpa, dict.fromkeys(ignored, object()))

    has_own_sinks = not trial.agrees({}, {}, must_run=True)
    plain = {"sinks": "sinks"} if has_own_sinks else {}
    if not trial.agrees({}, plain):
        raise UnrecognisedError("it computes something else")
    for name, value, ours in (("softcap", _CAP, {"softcap": _CAP}), ("s_aux", "s_aux", {"sinks": "s_aux"})):
        if trial.agrees({name: value}, plain | ours):
            used.add(name)
        elif trial.agrees({name: value}, plain):
            ignored.add(name)
    optional = {name for name in named if name not in parameters or parameters[name].default is None} - {"scaling"}
    if trial.agrees({"scaling": None}, plain | {"scale": None}):
        optional.add("scaling")
    # SDPA's helpers read the environment, but only to choose between ways to the same result.
    guard = Guard(module, trial.read, (), function) if is_sdpa else Guard(module, trial.read, [function])
    return Formula(is_sdpa, has_own_sinks, frozenset(used), frozenset(ignored), frozenset(optional), named, guard)


class _Operations(probe.OnlyOperations):
    def apply(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "dropout" and (args[1] if len(args) > 1 else kwargs.get("p", 0.5)):
            raise UnrecognisedError("it has a dropout of its own")
        return super().apply(name, func, args, kwargs)


class _Comparison:
    """Of a function with the kernel, under a causal window. A string among the options names a tensor of sinks."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, is_sdpa: bool, unused: dict[str, Any]) -> None:
        self.function, self.module, self.unused = function, module, unused
        self.read: set[str] = set()
        heads = 2 * getattr(module, GROUPS, 1)
        shapes = (2, heads, _TOKENS, _WIDTH), (2, 2, _TOKENS, _WIDTH), (2, 2, _TOKENS, _WIDTH), (heads,), (heads,)
        self.inputs = [probe.noise(shape, seed) for seed, shape in enumerate(shapes)]
        seen = torch.ones(2, 1, _TOKENS, _TOKENS, dtype=torch.bool).tril().triu(-2)
        self.mask = seen if is_sdpa else torch.where(seen, 0.0, torch.finfo(torch.float32).min)

    def agrees(self, given: dict[str, Any], options: dict[str, Any], must_run: bool = False) -> bool:
        def ours(q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
            heads_last = (each.transpose(1, 2) for each in (q, k, v))
            return attention(*heads_last, causal=True, window=3, **_with_sinks({"scale": _SCALE, **options}, *sinks))

        def agrees_in(training: bool) -> bool:
            found = probe.with_gradients(lambda *x: self.stock(training, given, *x), *self.inputs)
            # Not by rows: the gradient of a query with one key is nothing but rounding.
            flat = [[each.flatten() for each in run] for run in (expected, found)]
            return found[0].shape == expected[0].shape and probe.close(flat[0], flat[1])

        expected = probe.with_gradients(ours, *self.inputs)
        try:
            with probe.failures_as_unrecognised():
                return probe.in_both_modes(agrees_in)
        except UnrecognisedError:
            if must_run:
                raise
            return False

    def stock(self, training: bool, given: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, *sinks: Tensor) -> Tensor:
        members: dict[str, Any] = {"is_causal": True} if self.mask.dtype is torch.bool else {}
        if isinstance(getattr(self.module, "sinks", None), Tensor):
            members["sinks"] = sinks[0]
        stand_in = probe.StandIn(self.module, members, self.read, training)
        options = _with_sinks({"dropout": 0.0, "scaling": _SCALE, **self.unused, **given}, *sinks)
        with _Operations(_OPERATIONS | {"tanh"} if "softcap" in given else _OPERATIONS):
            return self.function(stand_in, q, k, v, self.mask, **options)[0]


def _with_sinks(options: dict[str, Any], own: Tensor, passed: Tensor) -> dict[str, Any]:
    tensors = {"sinks": own, "s_aux": passed}
    return {name: tensors[value] if isinstance(value, str) else value for name, value in options.items()}
