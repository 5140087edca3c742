"""How a patched module is copied and pickled: as the stock module, with `patch`'s options and its FP8 scales.

Pickles name `load_options` and nothing else of ours, so its name and this file's are part of the format.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from fusedops.hf.core import Patch, hub_kernels
from fusedops.hf.core.probe import neutral_state
from fusedops.hf.patcher import Patcher
from fusedops.hf.report import PatchError

VERSION = 2  # Version 1 held the patches themselves.


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of one call of `patch`. Unpickled or deep-copied, it becomes one `Loader` for all its modules."""

    wanted: frozenset[str]  # the kinds of block to patch
    recipe: Any
    strict: bool

    @classmethod
    def of(cls, kinds: Mapping[str, bool], recipe: Any, strict: bool) -> "Options":
        if recipe is not None:
            from fusedops import fp8

            fp8.recipe.recipe_or_default("patch: fp8", recipe)
        if kinds.get("graphs") and not (kinds["attention"] and kinds["unpad"]):
            raise ValueError("patch: graphs=True needs attention and unpad, with which a batch becomes one row")
        wanted = {kind for kind in kinds if kinds[kind] and (kind != "unpad" or kinds["attention"])}
        return cls(frozenset(wanted), recipe, bool(strict))

    def reduce_module(self, patch: Patch, create: Any, arguments: Any, state: Any = None, *items: Any) -> Any:
        """What to pickle for a patched module, given the result of the stock module's `__reduce_ex__`."""
        scales = {} if patch.fp8 is None else {key: each.__getstate__() for key, each in patch.fp8.scalings.items()}
        # This calls `self(create, *arguments)`. `self` is passed as an argument, since `copy` copies only those.
        return operator.methodcaller("__call__", create, *arguments), (self,), (state, patch.kind, scales), *items

    def __call__(self, create: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
        """For a shallow copy."""
        return Loader(self)(create, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        recipe: Any = self.recipe
        if recipe is not None:
            recipe = type(recipe).__name__, {**dataclasses.asdict(recipe), "fp8_format": recipe.fp8_format.name}
        return load_options, (VERSION, {"wanted": sorted(self.wanted), "fp8": recipe, "strict": self.strict})


def load_options(version: int, options: dict[str, Any]) -> "Loader":
    if version != VERSION:
        raise ValueError(f"this patched model has format version {version}, but this fusedops reads up to {VERSION}")
    recipe = options["fp8"]
    if recipe is not None:
        from fusedops import fp8

        name, fields = recipe
        recipe = getattr(fp8, name)(**{**fields, "fp8_format": fp8.Format[fields["fp8_format"]]})
    return Loader(Options(frozenset(options["wanted"]), recipe, options["strict"]))


class Loader(Patcher):
    def __call__(self, create: Callable[..., nn.Module], *arguments: Any) -> nn.Module:
        """A blank module, which is patched once it and its children have their state."""
        module = create(*arguments)
        vars(module)["__setstate__"] = functools.partial(self.finish, module)
        return module

    def finish(self, module: nn.Module, saved: tuple[Any, str, dict[str, Any]]) -> None:
        state, kind, scales = saved
        del vars(module)["__setstate__"]
        module.__setstate__(state)
        self.patch(module, kind, scales)

    def patch(self, module: nn.Module, kind: str, scales: dict[str, Any]) -> None:
        # A child is still blank if the copying began there, and reached this module by a reference back to it.
        if (blank := next((each for each in module.modules() if "_modules" not in vars(each)), None)) is not None:
            set_state = blank.__setstate__

            def resume(state: Any) -> None:
                set_state(state)
                vars(blank).pop("__setstate__", None)
                self.patch(module, kind, scales)

            vars(blank)["__setstate__"] = resume
            return
        with neutral_state():
            block = self.projection("", module) if kind == "fp8" else self.recognise("", module)
        if block is not None:
            self.install(block)
        for key, scaling in scales.items():
            if block is None or block.fp8 is None:
                reason = self.report.left[-1].reason if self.report.left else "it is no block"
                raise PatchError(f"this {type(module).__name__} ran in FP8, but its copy cannot, as {reason}")
            block.fp8.scalings[key].__setstate__(scaling)
        self.join(module)
        hub_kernels.keep_patches(module)
