"""Makes "fusedops" known to transformers as an `experts_implementation` and an `attn_implementation`.

transformers has registries for these but no entry points. To avoid importing it, the name is entered when a registry's
module loads.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

NAME = "fusedops"
EXPERTS = "transformers.integrations.moe"


def register(experts: Callable[..., Any], attention: Callable[..., Any], mask: Callable[..., Any]) -> None:
    registries = {
        EXPERTS: ("ExpertsInterface", experts),
        "transformers.modeling_utils": ("AttentionInterface", attention),
        "transformers.masking_utils": ("AttentionMaskInterface", mask),
    }

    def enter(module: ModuleType) -> None:
        name, function = registries[module.__name__]
        is_recent = not sys.modules["transformers"].__version__.startswith("4.")
        if is_recent and (interface := getattr(module, name, None)) is not None:
            interface.register(NAME, function)

    when_imported(set(registries), enter)


def when_imported(names: set[str], enter: Callable[[ModuleType], None]) -> None:
    """Calls `enter` with each of these modules: now if it is loaded, or else once it is."""
    for name in names & sys.modules.keys():
        enter(sys.modules[name])
    if awaited := names - sys.modules.keys():
        sys.meta_path.insert(0, _Finder(awaited, enter))


class _Finder:
    """Leaves the finding to the others. It stays in place: removal could make another thread's import skip a finder."""

    def __init__(self, names: set[str], enter: Callable[[ModuleType], None]) -> None:
        self.names, self.enter = names, enter
        self.searching: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.names or name in self.searching:
            return None
        self.searching.add(name)  # Another library's finder may pass the search back.
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching.remove(name)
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
