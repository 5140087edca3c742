"""Makes `experts_implementation="fusedops"` known to transformers, without importing it.

transformers has a registry for this but no entry points, so the name is entered when the registry's module loads.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "fusedops"
REGISTRY = "transformers.integrations.moe"


def register_experts(forward: Callable[..., Any]) -> None:
    def enter(module: ModuleType) -> None:
        if (interface := getattr(module, "ExpertsInterface", None)) is not None:
            interface.register(NAME, forward)

    if (module := sys.modules.get(REGISTRY)) is not None:
        enter(module)
    else:
        sys.meta_path.insert(0, _Finder(enter))


class _Finder:
    """Leaves the finding to the others. It stays in place: removal could make another thread's import skip a finder."""

    def __init__(self, enter: Callable[[ModuleType], None]) -> None:
        self.enter, self.searching = enter, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != REGISTRY or self.searching:
            return None
        self.searching = True  # Another library's finder may pass the search back.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec, spec.loader, self.enter)  # type: ignore[assignment]
        return spec


class _Loader:
    """Wraps the real loader, to call `enter` once the module has run."""

    def __init__(self, spec: ModuleSpec, loader: Any, enter: Callable[[ModuleType], None]) -> None:
        self.spec, self.loader, self.enter = spec, loader, enter

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self.spec.loader = self.loader
        self.loader.exec_module(module)
        self.enter(module)
