"""What a block that runs in FP8 keeps: its recipe, its scales and the count of its calls. Only this file loads FP8."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusedops.autograd.coded_norm import CodedNorm, values_of
from fusedops.fp8 import dense, fp8_linear, model_state
from fusedops.fp8.experts import fp8_experts
from fusedops.fp8.recipe import Recipe
from fusedops.fp8.scaling import Scaling
from fusedops.hf.core import Patch, unsupported_gemm
from fusedops.hf.linear import weights
from fusedops.hf.report import CallCounter
from fusedops.nn.plain import is_plain

# Whether projections of one input, and the three of a gated MLP, run as one node.
JOINS_PROJECTIONS = True
JOINS_MLP = True


@torch.compiler.disable(reason="with FP8 experts on several ranks, call the model once before compiling it")
def _recount(scaling: Scaling, experts: int) -> None:
    """Only a call shows how many of the experts are on this rank."""
    if not scaling.state_dict():
        scaling.gemms = experts


def _is_dense(x: Any, inputs: int, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether fp8/dense.py takes this layer, for an input like x but `inputs` wide."""
    if not is_plain(x) or x.is_nested or not is_plain(weight) or weight.shape[1:] != (inputs,):
        return False
    return weight.is_contiguous() and (bias is None or (is_plain(bias) and bias.shape == weight.shape[:1]))


def _is_mlp(x: Tensor, parameters: Sequence[Any]) -> bool:
    """Whether it takes these as one MLP: the weight and bias of gate, up and down in turn."""
    gate, up, down = parameters[::2]
    if any([bias is not None for bias in parameters[1::2]]) or gate.shape != up.shape:
        return False
    if not (_is_dense(x, x.shape[-1], gate, None) and up.is_contiguous() and _is_dense(x, gate.shape[0], down, None)):
        return False
    return gate.requires_grad == up.requires_grad == down.requires_grad


class Fp8State:
    attribute = model_state.ATTRIBUTE

    def __init__(self, recipe: Recipe, counter: CallCounter, patch: Patch, earlier: "Fp8State | None") -> None:
        """Takes over the scales of `earlier`, the state of the patch that this one replaces, if its recipe is equal."""
        self.recipe, self.counter, self.gemm_counts = recipe, counter, patch.gemm_counts
        kept = earlier.scalings if earlier is not None and earlier.recipe == recipe else {}
        gemms = self.gemm_counts(patch.owner())[0]
        self.scalings: dict[str, Scaling] = {name: kept.get(name) or Scaling(gemms) for name in patch.fp8_weights}

    def _begin(self, x: Tensor) -> Any:
        call = self.scalings["weight"].begin(x, self.recipe)
        self.counter.count_fused()
        return call

    def linear(self, x: Tensor, weight: Tensor, biases: Sequence[Tensor]) -> Tensor:
        call, bias = self._begin(x), biases[0] if biases else None
        if not self.recipe.mxfp8() and x.ndim and _is_dense(x, x.shape[-1], weight, bias):
            return dense.project(x, [call], [weight, bias])[0]
        return fp8_linear(x, [weight], biases, None, call)

    def _joinable(self, x: Any, layers: Sequence[Any]) -> tuple[list["Fp8State"], list[Any]] | None:
        """The layers' states, and each one's weight and bias in turn, if they may be read and share this recipe."""
        if self.recipe.mxfp8() or not is_plain(x) or not x.ndim:
            return None
        states: list[Fp8State] = []
        parameters: list[Any] = []
        for layer in layers:
            state = weights.fp8_state(layer)
            if state is None or isinstance(linear := weights.read(layer), str) or not linear.in_fp8:
                return None
            # Ranks that share scales must cast in one order, and hooks may keep the layers apart on only some of them.
            if state.recipe != self.recipe or state.scalings["weight"].may_share():
                return None
            if any([state is earlier for earlier in states]):
                return None
            states.append(state)
            parameters += [linear.weight, linear.bias]
        return None if unsupported_gemm(x, *[each for each in parameters if each is not None]) else (states, parameters)

    def _node(self, x: Any, layers: Sequence[Any], is_mlp: bool) -> tuple[list["Fp8State"], list[Any]] | None:
        """`_joinable`, if the layers can be one node: projections of x, or the gate, up and down of an MLP."""
        if not (JOINS_MLP if is_mlp else JOINS_PROJECTIONS) or (found := self._joinable(x, layers)) is None:
            return None
        parameters = found[1]
        if is_mlp:
            return found if len(layers) == 3 and _is_mlp(x, parameters) else None
        fit = [_is_dense(x, x.shape[-1], *parameters[at : at + 2]) for at in range(0, len(parameters), 2)]
        return found if all(fit) else None

    def _ticket(self, x: Tensor, first: "Fp8State", parameters: Sequence[Any]) -> tuple[Tensor | None, bool, object]:
        """The scales for x's codes, whether they are to be transposed too, and what must hold until they are used."""
        scaling = first.scalings["weight"]
        scales = scaling.next_input_scales(x, self.recipe)
        trained = torch.is_grad_enabled() and any([weight.requires_grad for weight in parameters[::2]])
        return scales, trained, (id(scales), scaling.calls, trained)

    def plan_norm(self, x: Tensor, layers: Sequence[Any], is_mlp: bool) -> CodedNorm | None:
        """For a norm's result like x, if the layers' node would take its codes. This is the first layer's state."""
        if not self.recipe.delayed() or (found := self._node(x, layers, is_mlp)) is None:
            return None
        scales, trained, ticket = self._ticket(x, found[0][0], found[1])
        return None if scales is None else CodedNorm(scales, trained, ticket)

    def _begin_node(self, x: Any, layers: Sequence[Any], is_mlp: bool) -> tuple[Tensor, list[Any], list[Any]] | None:
        """The input, calls and parameters for fp8/dense.py. x may be a `CodedNorm`."""
        coded = x if type(x) is CodedNorm else None
        if (found := self._node(x if coded is None else coded.stand_in, layers, is_mlp)) is None:
            return None
        states, parameters = found
        if coded is None or coded.ticket != self._ticket(coded.stand_in, states[0], parameters)[2]:
            x = values_of(x)
            return x, [state._begin(x) for state in states], parameters
        calls = [state._begin(coded.stand_in) for state in states]
        calls[0].coded_input = coded.cast, coded.amax
        return coded.stand_in, calls, parameters

    def project_together(self, x: Any, layers: Sequence[Any]) -> list[Tensor] | None:
        """Each layer's result, or None if they have to run one by one. This is the first layer's state."""
        begun = self._begin_node(x, layers, False)
        return None if begun is None else dense.project(*begun)

    def mlp(self, x: Any, layers: Sequence[Any], activation: str) -> Tensor | None:
        """The gated MLP of the layers gate, up and down, or None likewise."""
        begun = self._begin_node(x, layers, True)
        return None if begun is None else dense.gated_mlp(begun[0], begun[1], begun[2][::2], activation)

    def experts(
        self, x: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, scores: Tensor, **options: Any
    ) -> Tensor:
        first, second = self.scalings.values()
        count = down.shape[0]
        for scaling in (first, second):
            if scaling.gemms != count:
                _recount(scaling, count)
        self.counter.count_fused()
        return fp8_experts(x, gate_up, down, index, scores, (first, second), self.recipe, **options)
