"""What a layer remembers between FP8 calls."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops.arrays.torch import is_capturing, needs_one_graph
from fusedops.fp8 import delayed, traced
from fusedops.fp8.block_call import BlockCall
from fusedops.fp8.call import Call, WeightCache
from fusedops.fp8.context import autocast_group, autocast_recipe
from fusedops.fp8.recipe import DelayedScaling, Recipe
from fusedops.fp8.recomputation import Position, never_saved, position_of
from fusedops.fp8.tensor_call import TensorCall

EAGER_ONLY = "without fullgraph=True, fusedops runs layers under fp8_autocast outside the compiled graph"


class Scaling:
    """The scales and amax histories of `gemms` GEMMs of one shape, and their quantised weights.

    It is no module, so `.to(dtype)` leaves it in fp32. It follows its input's device, and survives deepcopy and pickle.
    """

    def __init__(self, gemms: int = 1) -> None:
        self.gemms = gemms
        self.calls = 0  # begun eagerly, and not as a recomputation
        self._has_run = self._has_run_in_checkpoint = self._has_shared = False
        self._handle = traced.new_handle(self)
        self.compiled_call: TensorCall | None = None  # the last delayed call that a compiled graph began
        self.reset()

    def reset(self) -> None:
        """Forgets the scales, their recipe and the quantised weights."""
        self._delayed: delayed.DelayedState | None = None
        self._just_loaded = False
        self._cache = WeightCache()

    def begin(self, x: Tensor, recipe: Recipe | None = None, group: Any = None) -> Call | None:
        """Starts a forward call on x's device; None if FP8 is off. Ask once in every forward, with FP8 on or off.

        Layers must not ask `fp8_autocast` themselves: a checkpoint's recomputation runs outside it, and gets the
        original call's answer and scales from here. A given `recipe` holds whatever the context says.
        `group` holds the ranks that share delayed scales where the context has no `fp8_group`.
        """
        chosen = recipe or autocast_recipe()
        if chosen is not None:
            group = _sharing(chosen, group)
        if not is_dynamo_compiling():
            return self.begin_eagerly(x, chosen, group)
        if chosen is None and not self._has_run_in_checkpoint:
            return None
        # Dynamo picks a graph by the current recipe, but a checkpoint may recompute outside `fp8_autocast`. Only eager
        # code can then look up the recipe of the original call.
        if recipe is None and not needs_one_graph():
            return _begin_outside_graph(self, x, chosen, group)
        return traced.begin(x, _result_dtype(x), chosen, self.gemms, self._handle, group)

    def may_share(self) -> bool:
        """Whether a call may share its scales among ranks. A checkpoint's recomputation gets the same answer."""
        return autocast_group() is not None or self._has_shared

    def next_input_scales(self, x: Tensor, recipe: Recipe) -> Tensor | None:
        """Those that a call begun now would cast x by, if they are delayed, warm, and for that cast alone."""
        state = self._delayed
        if state is None or state.recipe != recipe or state.waiting or state.scales.device != x.device:
            return None
        if not state.is_known_warm(delayed.INPUT) or is_capturing(x):  # Cold scales may be loaded under a graph.
            return None
        position = position_of(self)
        return None if position.recording or position.repeating is not None else state.scales_of[delayed.INPUT]

    def begin_eagerly(self, x: Tensor, recipe: Recipe | None, group: Any) -> Call | None:
        position = position_of(self)
        if position.repeating is not None:
            call = self._original(position, recipe)
        elif recipe is None:
            call = self._cache.entry = None  # This may be a first microbatch, which outdates the kept weights.
        else:
            call = self._new_call(x, recipe, group, repeatable=bool(position.recording))
        for record in position.recording:
            record.calls.append(call)
        return call

    def _original(self, position: Position, recipe: Recipe | None) -> Call | None:
        record = position.repeating
        assert record is not None
        if (index := record.next(position.recomputation)) < len(record.calls):
            return record.calls[index]
        if recipe is None and not self._has_run:
            return None
        raise RuntimeError(
            "an FP8 layer was called during backward, but the forward call that this repeats is not known, and so nor "
            "are its scales: use torch.utils.checkpoint.checkpoint, on a function that makes the same calls each time"
        )

    def _new_call(self, x: Tensor, recipe: Recipe, group: Any, repeatable: bool) -> Call:
        dtype, state = _result_dtype(x), self._state_for(x, recipe)
        self._has_run = True
        self.calls += 1
        self._has_shared |= autocast_group() is not None
        # Without grad mode it may be in a reentrant checkpoint of an unknown kind, whose recomputation must raise.
        self._has_run_in_checkpoint |= repeatable or not torch.is_grad_enabled()
        if recipe.mxfp8():
            return BlockCall(recipe, self.gemms, dtype, self._cache)
        return TensorCall(recipe, self.gemms, dtype, self._cache, state, repeatable, group)

    @never_saved
    def _state_for(self, x: Tensor, recipe: Recipe) -> delayed.DelayedState | None:
        state = self._delayed
        if state is not None and state.recipe != recipe and (recipe.delayed() or self._just_loaded):
            raise ValueError(
                f"fp8: this layer's scales were made by {state.recipe}, but it is called with {recipe}; "
                "use that recipe, or call the layer's scaling.reset() to start afresh"
            )
        self._just_loaded = False
        if not isinstance(recipe, DelayedScaling):
            return None
        if state is None or state.scales.device != x.device:
            if is_capturing(x):
                raise RuntimeError(
                    "fp8: run the layer once before capturing a CUDA graph, or every replay would restart its scales"
                )
            state = delayed.DelayedState(recipe, self.gemms, x.device) if state is None else state.to(x.device)
            self._delayed = state
        return state

    def state_dict(self) -> dict[str, Tensor]:
        """Flat, and all tensors. Empty until DelayedScaling has run, since the other recipes remember nothing."""
        return {} if self._delayed is None else self._delayed.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """An empty state starts the scales afresh. One that cannot be read raises ValueError, and changes nothing."""
        if not state:
            self.reset()
            return
        recipe = delayed.saved_recipe(state, self.gemms)
        if self._delayed is None or self._delayed.recipe != recipe:
            self._delayed = delayed.DelayedState(recipe, self.gemms, state["scales"].device)
        self._delayed.load(state["scales"], state["amax_history"])
        self._just_loaded = True
        self._cache = WeightCache()

    def __getstate__(self) -> dict[str, Any]:
        return {"gemms": self.gemms, "state": self.state_dict(), "just_loaded": self._just_loaded}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        Scaling.__init__(self, saved["gemms"])
        self.load_state_dict(saved["state"])
        self._just_loaded = saved["just_loaded"]


_begin_outside_graph = torch.compiler.disable(Scaling.begin_eagerly, reason=EAGER_ONLY)


def _sharing(recipe: Recipe, own: Any) -> Any:
    """The process group that reduces a call's amaxes, or None."""
    if not (isinstance(recipe, DelayedScaling) and recipe.reduce_amax):
        return None
    return own if (group := autocast_group()) is None else group


def _result_dtype(x: Tensor) -> torch.dtype:
    if not isinstance(x, Tensor):
        raise TypeError(f"fp8: the input must be a tensor, not {type(x).__name__}")
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


class ScaledModule(torch.nn.Module):
    """A module whose `scaling` travels in its `state_dict`, under "fp8.". Checkpoints without it load too."""

    scaling: Scaling

    def __init__(self, gemms: int = 1) -> None:
        super().__init__()
        self.scaling = Scaling(gemms)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({f"{prefix}fp8.{key}": value for key, value in self.scaling.state_dict().items()})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        start = f"{prefix}fp8."
        own = {key.removeprefix(start): value for key, value in state_dict.items() if key.startswith(start)}
        # New weights outdate the scales, but a partial load that passes them by does not.
        if own or any(prefix + name in state_dict for name in self._parameters if name.startswith("weight")):
            try:
                self.scaling.load_state_dict(own)
            except ValueError as error:
                rest[-1].append(f"{start}*: {error}")  # among the messages that load_state_dict raises
        others = {key: value for key, value in state_dict.items() if not key.startswith(start)}
        super()._load_from_state_dict(others, prefix, *rest)
