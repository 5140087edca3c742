"""For layers of other libraries that are bypassed and never patched: whether their class computes what we expect."""

from collections.abc import Callable
from typing import Any

from fusedops.hf.core.guard import Guard
from fusedops.hf.core.probe import in_own_thread

_findings: dict[Any, tuple[str | None, Guard | None]] = {}  # by forward


def refusal(layer: Any, passes: Callable[[Any], bool], unchanged: set[type] | None = None) -> str | None:
    """Probed again whenever its code changes, since releases differ and further libraries replace parts of it.

    Layers that are read together share the set `unchanged`, so that each class's code is compared only once.
    """
    forward = type(layer).forward
    finding = _findings.get(forward)
    if finding is not None and finding[1] is not None and unchanged is not None:
        if type(layer) in unchanged and finding[1].method_names.isdisjoint(layer.__dict__):
            return finding[0]
        unchanged.add(type(layer))
    if finding is None or (finding[1] is not None and finding[1].changed(layer)):
        guard = in_own_thread(lambda: Guard(layer))
        if isinstance(guard, str):
            finding = guard, None
        else:
            reason = in_own_thread(lambda: None if passes(layer) else "its forward follows another formula")
            finding = reason, guard
        _findings[forward] = finding
    return finding[0]
