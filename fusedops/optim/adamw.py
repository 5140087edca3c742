"""AdamW, as a torch optimizer."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from fusedops.arrays.torch import PLAIN_TYPES
from fusedops.optim import shards, state
from fusedops.optim.batch import Batch

Group = dict[str, Any]


class AdamW(Optimizer):
    """torch's AdamW for fp32 and bf16 parameters, in a few launches for any number of them.

    A bf16 parameter keeps the 16 bits that rounding drops, so it gets exactly the updates of an fp32 one.

    `state_bits=8` compresses the moments. A group may have its own, and loaded state is converted to it.

    `max_grad_norm` clips all groups' gradients together inside the step, and leaves `.grad` as it is. `grad_norm` is
    then their norm before clipping, on the device. If that is not finite, the step changes nothing. DTensors count with
    all their shards, and any other tensor is taken to be whole.
    """

    grad_norm: Tensor | None = None
    _step_supports_amp_scaling = True  # GradScaler then sets `grad_scale` and `found_inf`, and does not synchronise.

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        max_grad_norm: float | None = None,
        state_bits: int = 32,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        # The version is in each group, since torch.distributed.checkpoint keeps only the groups and the state.
        own = {"max_grad_norm": max_grad_norm, "state_bits": state_bits, "format_version": state.VERSION}
        _check_group(defaults | own)
        super().__init__(params, defaults | own)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups and isinstance(param_group, dict):  # Loaded state may have replaced the constructor's.
            param_group.setdefault("max_grad_norm", self._max_grad_norm())
        super().add_param_group(param_group)
        try:
            _check_group(param_group)
            _check_parameters(param_group["params"])
            _check_memory([each for group in self.param_groups for each in group["params"]])
            self._max_grad_norm()
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def _max_grad_norm(self) -> float | None:
        limit, *others = {group["max_grad_norm"] for group in self.param_groups}
        if others:
            raise ValueError(
                f"AdamW: max_grad_norm is for all groups together, so give it to the constructor. They have {limit} "
                f"and {others[0]}"
            )
        return limit

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        batch, max_norm = Batch(), self._max_grad_norm()
        for group in self.param_groups:
            _check_variant(group)  # torch's AdamW reads these at every step.
            settings = _settings(group)
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if max_norm is not None and shards.is_unmarked_shard(parameter):
                    raise ValueError(
                        "AdamW: max_grad_norm cannot see the other ranks' shards under FSDP1, or of a tensor-parallel "
                        "layer that holds no DTensors. Leave it None, and clip before the step"
                    )
                if "step" not in (own := self.state[parameter]):
                    own.update(state.fresh(parameter, group["state_bits"]))
                batch.add(parameter, gradient, own, settings)
        self.grad_norm = None
        if not batch.entries:
            return
        scaler = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if max_norm is None and all(each is None for each in scaler):
            return batch.update(None)
        clipping = batch.clipping(max_norm, *scaler)
        batch.update(clipping.factor)
        self.grad_norm = None if max_norm is None else clipping.norm

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state or torch's AdamW's. Every setting but `state_bits` becomes the saved one."""
        # torch would cast the state to each parameter's dtype. So it is set aside after the caller's pre-hooks, and put
        # in place before the caller's post-hooks.
        states: dict[Tensor, state.State] = {}

        def put_in_place(_: Optimizer) -> None:
            for parameter, own in states.items():
                self.state[parameter].update(own)

        with (
            self.register_load_state_dict_pre_hook(lambda _, saved: self._set_aside(saved, states)),
            self.register_load_state_dict_post_hook(put_in_place, prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)

    def _set_aside(self, saved: dict[str, Any], states: dict[Tensor, state.State]) -> dict[str, Any]:
        """Fills `states`, and returns what is left for torch to load."""
        sizes = [[len(group["params"]) for group in groups] for groups in (saved["param_groups"], self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(f"AdamW: the state has groups of {sizes[0]} parameters, but the optimizer of {sizes[1]}")
        groups, rest = [], dict(saved["state"])
        for group, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            bits = group["state_bits"]
            groups.append({name: group[name] for name in ("max_grad_norm", "format_version")} | theirs)
            groups[-1]["state_bits"] = bits
            _check_group(groups[-1])
            for parameter, key in zip(group["params"], theirs["params"], strict=True):
                if rest.get(key):
                    states[parameter] = state.loaded(parameter, bits, rest[key], self.state.get(parameter, {}))
                    rest[key] = {name: each for name, each in rest[key].items() if name not in state.ARRAYS}
        return saved | {"state": rest, "param_groups": groups}


def _settings(group: Group) -> tuple[float, ...]:
    """As the kernel takes them."""
    first, second = group["betas"]
    return float(group["lr"]), 1 - float(first), 1 - float(second), float(group["eps"]), float(group["weight_decay"])


def _check_group(group: Group) -> None:
    if (version := group["format_version"]) != state.VERSION:
        raise ValueError(f"AdamW: the state has format version {version}, but this fusedops reads {state.VERSION}")
    for name in ("lr", "eps", "weight_decay"):
        if name not in group or not 0 <= group[name] < math.inf:
            raise ValueError(f"AdamW: {name} is {group.get(name)} but must be finite and at least 0")
    if len(betas := group.get("betas", ())) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"AdamW: betas is {betas} but must be two numbers, at least 0 and below 1")
    if (limit := group["max_grad_norm"]) is not None and not limit > 0:
        raise ValueError(f"AdamW: max_grad_norm is {limit} but must be positive, or None")
    if group["state_bits"] not in (8, 32):
        raise ValueError(f"AdamW: state_bits is {group['state_bits']!r} but must be 8 or 32")
    _check_variant(group)


def _check_variant(group: Group) -> None:
    for name in ("amsgrad", "maximize", "differentiable"):
        if group.get(name):
            raise ValueError(f"AdamW: a group has {name}=True, which only torch's AdamW offers")
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError("AdamW: a group has decoupled_weight_decay=False, so it is Adam's, which decays differently")


def _check_parameters(parameters: list[Tensor]) -> None:
    for index, parameter in enumerate(parameters):
        if parameter.requires_grad and parameter.dtype not in state.DTYPES:
            raise TypeError(f"AdamW: parameter {index} has dtype {parameter.dtype} but must be float32 or bfloat16")


def _check_memory(parameters: list[Tensor]) -> None:
    """Two updates of one weight would race. Loading with `assign=True` can untie weights that still share memory."""
    weights = [shards.local(each) for each in parameters if each.requires_grad]
    # A strided weight may have another's values between its own, so only its first byte counts.
    spans = sorted(
        (each.data_ptr(), each.data_ptr() + (each.nbytes if each.is_contiguous() else 1))
        for each in weights
        if type(each) in PLAIN_TYPES and each.numel() and each.data_ptr()
    )
    if len(set(parameters)) != len(parameters) or any(end > start for (_, end), (start, _) in pairwise(spans)):
        raise ValueError("AdamW: a weight is given twice, or two parameters share memory. Tie them, and give it once")
