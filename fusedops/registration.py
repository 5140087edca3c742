"""Makes `experts_implementation="fusedops"` known to transformers, without importing it.

transformers has a registry for this but no entry points, so the name is entered when the registry's module loads.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "fusedops"
REGISTRY = "transformers.integrations.moe"


def register_experts() -> None:
    if (module := sys.modules.get(REGISTRY)) is not None:
        _enter(module)
    else:
        sys.meta_path.insert(0, _Finder())


def _enter(module: ModuleType) -> None:
    if (interface := getattr(module, "ExpertsInterface", None)) is not None:
        interface.register(NAME, _experts_forward)


def _experts_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    # Not sooner: an adapter that cannot load must not break transformers for those who never select it.
    import fusedops.hf as hf

    return hf.moe.experts.selected_forward(module, args, kwargs)


class _Finder:
    """Leaves the finding to the others. It stays in place: removal could make another thread's import skip a finder."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != REGISTRY or self in _searching:
            return None
        _searching.add(self)  # Another library's finder may pass the search back.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            _searching.remove(self)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader)  # type: ignore[assignment]
        return spec


_searching: set[_Finder] = set()


class _Loader:
    """Stands in for the real loader until the module runs."""

    def __init__(self, spec: ModuleSpec, loader: Any) -> None:
        self.spec = spec
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        _enter(module)
