"""Lets a Function save the inputs of a cheap op in place of views of its result, and run that op again in backward.

The recipe is an attribute of the result, so it holds the inputs no longer than the result lives. It is no part of the
graph, where it would keep what a checkpoint or an offloading hook means to free.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fusedops import _torch
from fusedops.arrays.torch import is_recording

_RECIPE = "_fusedops_recipe"


class Remake(NamedTuple):
    inputs: Sequence[Tensor | None]
    views: Callable[..., list[Tensor]]  # from the inputs, to which it holds no reference


def offer(result: Tensor, make: Callable[..., Tensor], *inputs: Tensor | None) -> Tensor:
    """Returns `result`, whose node has saved `inputs`. `make(*inputs)` must give the same bits, laid out alike."""
    is_traced = is_dynamo_compiling() or type(result) is not Tensor or (_torch.has_function_mode() and is_recording())
    if not is_traced and result.requires_grad:
        vars(result)[_RECIPE] = make, inputs, _state(result, *inputs)
    return result


def take(*views: Tensor) -> Remake | None:
    """If these are views of one offered result, and neither it nor its inputs have been written to since."""
    if is_dynamo_compiling() or (result := _torch.base_of(views[0])) is None or _RECIPE not in vars(result):
        return None
    make, inputs, state = vars(result).pop(_RECIPE)
    if any([_torch.base_of(each) is not result or _state(each, *inputs) != state for each in views]):
        return None
    layouts = [(each.shape, each.stride(), each.storage_offset() - result.storage_offset()) for each in views]

    def remade(*saved: Tensor | None) -> list[Tensor]:
        whole = make(*saved)
        return [whole.as_strided(*each) for each in layouts]

    return Remake(inputs, remade)


def _state(result: Tensor, *inputs: Tensor | None) -> list[Any]:
    """Views share all of it with their base. Assigning to `.data` changes the memory but not the version."""
    versions = [_torch.version_of(each) for each in (result, *inputs) if each is not None]
    return [result.untyped_storage().data_ptr(), result.dtype, *versions]
