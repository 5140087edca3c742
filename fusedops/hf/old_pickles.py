"""Opens patched models that were pickled in format 1, which held the patches themselves.

Each class or function that such a pickle names loads as a placeholder. That of a patch strips itself from its module,
and hands the module to the loader of today's format with the same kind, strictness, recipe and scales.
"""

import functools
import importlib
import sys
from types import MethodType, ModuleType
from typing import Any

from fusedops.hf import report
from fusedops.hf.pickles import Loader, Options

# By module under fusedops.hf: the names in it, each with its kind if it is a patch.
_NAMES: dict[str, dict[str, str | None]] = {
    "base": {"Patch": None},
    "bound_forward": {"BoundForward": None},
    "expert_list": {"ExpertListPatch": "moe", "_Routing": None, "_Expert": None},
    "experts": {"ExpertsPatch": "moe"},
    "fp8": {"Fp8State": None},
    "gated_norm": {"GatedNormPatch": "norm", "Formula": None},
    "head": {"HeadPatch": "head"},
    "hub_kernels": {"_KeepingPatches": None},
    "join_tally": {},
    "joins": {"Joins": None},
    "layers": {"LayerPatch": "layer", "_restore": None},
    "llama4": {"Llama4Patch": "moe"},
    "loss": {"LossPatch": "loss"},
    "mlp": {"MLPPatch": "mlp"},
    "norm": {"NormPatch": "norm"},
    "norm_probe": {"Formula": None},
    "peephole": {"Children": None},
    "projection": {"ProjectionPatch": "fp8"},
    "rebuild": {"Plan": None},
    "rope": {"RoPEPatch": "rope", "_restore": None},
}


class _PlaceholderType(type):
    def __getattr__(cls, name: str) -> Any:
        """In place of a patch's method, which a wrapper may still hold: its module's own. dill asks the class."""
        if name.startswith("__"):
            raise AttributeError(name)

        def call_stock(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            module = self.state["owner"]
            return getattr(type(module), name)(module, *args, **kwargs)

        return call_stock


class _Placeholder(metaclass=_PlaceholderType):
    kind: str | None
    arguments: tuple[Any, ...]  # of a function or a named tuple

    def __new__(cls, *arguments: Any) -> "_Placeholder":
        self = super().__new__(cls)
        self.arguments, self.state = arguments, {}
        return self

    def __getattr__(self, name: str) -> Any:
        return MethodType(getattr(type(self), name), self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A whole model's forward."""
        return self.state[1]["patch"].forward(*args, **kwargs)

    def __setstate__(self, state: Any) -> None:
        self.state = state
        if self.kind is not None or "method" in state:  # Its module is still blank, and gets its attributes next.
            vars(state["owner"])["__setstate__"] = functools.partial(_migrate, state["owner"])


def _migrate(module: Any, attributes: dict[str, Any]) -> None:
    patch = attributes.get("_fusedops_patch")
    old = {} if patch is None else patch.state
    for name, value in list(attributes.items()):
        if isinstance(value.__self__ if isinstance(value, MethodType) else value, _Placeholder):
            del attributes[name]
            if name.endswith("forward") and (old.get("inner") is not None or name != "forward"):
                attributes[name] = old.get("inner") or MethodType(type(module).forward, module)
            elif name == "_loss_function" and old["function_was_set"]:
                attributes[name] = old["function"]
    if patch is None or patch.kind == "head":  # The loss's patch takes its head again.
        del vars(module)["__setstate__"]
        module.__setstate__(attributes)
        return
    wanted = {patch.kind}
    if patch.kind == "layer" and old["rebuilt"].arguments[1].arguments[0].arguments[3]:  # Children.may_adapt
        wanted.add("rope")
    fp8 = old["fp8"].state if old.get("fp8") else {"recipe": None, "scalings": {}}
    options = Options(frozenset(wanted), fp8["recipe"], old["tally"].strict)
    loaders = vars(old["tally"]).setdefault("loaders", {})  # so that equal blocks are probed once
    if options not in loaders:
        loaders[options] = Loader(options)
    scales = {key: scaling.__getstate__() for key, scaling in fp8["scalings"].items()}
    loaders[options].finish(module, (attributes, patch.kind, scales))


def register() -> None:
    for name, members in _NAMES.items():
        path = f"fusedops.hf.{name}"
        module = importlib.import_module(path) if name in ("loss", "mlp", "norm") else ModuleType(path)
        vars(module).update({member: type(member, (_Placeholder,), {"kind": kind}) for member, kind in members.items()})
        sys.modules[path] = module
    vars(report).update(Tally=report.CallCounter, LossTally=report.LossCounter)
    vars(sys.modules["fusedops.hf.join_tally"])["JoinTally"] = report.JoinCounter
