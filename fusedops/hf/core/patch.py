"""The base class of patches: taking over one instance's forward, and giving it back."""

import copy
import operator
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar

from torch import nn

from fusedops import _torch
from fusedops.hf.core.guard import Guard
from fusedops.hf.core.probe import T, UnrecognisedError, failures_as_unrecognised
from fusedops.hf.report import CallCounter

ATTRIBUTE = "_fusedops_patch"
_OUTLIVED = "this patched forward has outlived its module: keep a reference to the module"
FORWARD_REPLACED = "something else has replaced its forward"
_REPLICATE = "_replicate_for_data_parallel"


class ProbeCache:
    """For one kind of block in one call of `patch`: its counter, and the probes' results."""

    def __init__(self, counter: CallCounter) -> None:
        self.counter = counter
        self._findings: dict[object, Any] = {}

    def once(self, key: object, probe: Callable[[], T]) -> T:
        """`probe()`, or its refusal, which equal blocks share. `key` holds everything that it depends on."""
        if key not in self._findings:
            try:
                with failures_as_unrecognised():
                    self._findings[key] = probe()
            except UnrecognisedError as refusal:
                self._findings[key] = UnrecognisedError(str(refusal))
        finding = self._findings[key]
        if isinstance(finding, UnrecognisedError):
            # A new one each time: a traceback kept here would keep the model alive.
            raise UnrecognisedError(str(finding))
        return finding


class Recogniser:
    """A kind of block, or of work around a whole model's call. Each is a subclass, listed in `KINDS`."""

    kind: ClassVar[str]
    counter_type: ClassVar[type[CallCounter]] = CallCounter
    counter: CallCounter

    @classmethod
    def recognise(cls, module: nn.Module, cache: ProbeCache) -> "Recogniser | None":
        """An instance for `module`, not yet installed. Otherwise None, or UnrecognisedError with the reason."""
        raise NotImplementedError

    @classmethod
    def resembles(cls, module: nn.Module) -> bool:
        """Whether a user would expect `module` to be patched. Decides what is reported, never what is patched."""
        return True


class Patch(Recogniser):
    """The fused forward of one module."""

    fp8_weights: ClassVar[tuple[str, ...]] = ()  # Names for the scales of each weight that it can multiply in FP8.
    falls_back_in_fp8: ClassVar[bool] = False  # True if its own forward calls projections that are patched for FP8.
    input_name: str | None = None  # Set if the forward takes one input, which `run` then always gets as `args[0]`.
    input_readers: tuple[str, tuple[str, ...]] | None = None  # see layer/narrowing.py
    fp8: Any = None  # the `Fp8State`, if it does
    options: Any = None  # what patches a copy of the module again; see pickles.py

    def __init__(self, module: nn.Module, counter: CallCounter, guard: Guard | None = None) -> None:
        # Weak, or the cycle would hold weights (and each step's DataParallel replicas) until the next collection.
        self.owner: Callable[[], Any] = weakref.ref(module)
        self.counter = counter
        self.guard = guard or Guard(module, replaced=())

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Serve one call, and count it."""
        raise NotImplementedError

    @staticmethod
    def gemm_counts(module: Any) -> list[int]:
        """The possible numbers of GEMMs for each of `fp8_weights`. With sharded experts only a call shows which."""
        return [1]

    def module(self) -> Any:
        module = self.owner()
        if module is None:
            raise ReferenceError(_OUTLIVED)
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (module := self.owner()) is None:
            raise ReferenceError(_OUTLIVED)
        if module.__dict__.get(ATTRIBUTE) is not self:  # removed, but reached through a wrapper that was put around it
            return type(module).forward(module, *args, **kwargs)
        if reason := self.guard.changed(module):
            return self.fall_back(reason, module, args, kwargs)
        if self.input_name is not None and (kwargs or len(args) != 1):
            if args or len(kwargs) != 1 or self.input_name not in kwargs:
                return self.fall_back("the call has further arguments", module, args, kwargs)
            args, kwargs = (kwargs[self.input_name],), {}
        return self.run(module, args, kwargs)

    def is_whole_call(self, module: nn.Module) -> bool:
        """Whether calling `module` would come straight to `run`, so that its kernel may be launched from elsewhere."""
        own = module.__dict__.get("forward")
        return (
            isinstance(own, MethodType)
            and own.__self__ is self
            and not _torch.has_hooks(module)
            and self.guard.changed(module) is None
        )

    def fall_back(self, reason: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.counter.count_fallback(reason)
        if self.fp8 is not None and self.fp8.counter is not self.counter and not self.falls_back_in_fp8:
            self.fp8.counter.count_fallback(reason)
        return type(module).forward(module, *args, **kwargs)

    def has_stock_forward(self) -> bool:
        """The class's forward is what was probed, so it must be what the instance runs, or an earlier patch of it."""
        module = self.owner()
        current, earlier = vars(module).get(forward_slot(module)), patch_of(module)
        return current in (None, class_forward(module)) or (earlier is not None and current == earlier.forward)

    def install(self) -> None:
        module = self.owner()
        self.take_forward(module)
        vars(module).update({_REPLICATE: self.replicate, "__reduce_ex__": self.reduce, ATTRIBUTE: self})
        if self.fp8 is not None:
            vars(module)[self.fp8.attribute] = self.fp8

    def take_forward(self, module: nn.Module) -> None:
        vars(module)[forward_slot(module)] = self.forward

    def remove(self) -> None:
        self.strip(vars(self.owner()))

    def strip(self, attributes: dict[str, Any]) -> None:
        """Takes the patch out of the module's attributes, or out of a copy of them."""
        if attributes.get("forward") == self.forward:
            del attributes["forward"]
        if attributes.get("_old_forward") == self.forward:
            attributes["_old_forward"] = class_forward(self.owner())
        del attributes[_REPLICATE], attributes["__reduce_ex__"], attributes[ATTRIBUTE]
        if self.fp8 is not None:
            del attributes[self.fp8.attribute]

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """The module's `__reduce_ex__`, which `copy` and `pickle` look up on the instance.

        A copy of the attributes would run the original's weights. So it is a stock module, and is patched again.
        """
        module = self.owner()
        stock = object.__new__(type(module))
        vars(stock).update(vars(module))
        self.strip(vars(stock))
        reduced = stock.__reduce_ex__(max(protocol, 2))
        return reduced if self.options is None else self.options.reduce_module(self, *reduced)

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, which would leave the replica running the original's weights."""
        module = self.owner()
        replica = getattr(type(module), _REPLICATE)(module)
        twin = self._twin(replica)
        for name, value in vars(module).items():
            if value is self:
                vars(replica)[name] = twin
            elif isinstance(value, MethodType) and value.__self__ is self:
                vars(replica)[name] = MethodType(value.__func__, twin)
        return replica

    def _twin(self, module: nn.Module) -> "Patch":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), owner=weakref.ref(module))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "Patch":
        """Reached through a wrapper, or through a parametrized module, whose class copies the attributes itself."""
        twin = self._twin(copy.deepcopy(self.owner(), memo))
        twin.fp8 = copy.deepcopy(self.fp8, memo)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """A wrapper that holds `patch.forward` is pickled with `module.forward`."""
        return operator.itemgetter(0), ([self.owner()],)


def patch_of(module: nn.Module) -> Patch | None:
    # Not getattr: wrappers such as PeftModel answer with the attributes of what they wrap.
    block = module.__dict__.get(ATTRIBUTE)
    return block if block is not None and block.owner() is module else None


def class_forward(module: nn.Module) -> MethodType:
    """What `module.forward` is while the instance has none of its own."""
    return MethodType(type(module).forward, module)


def forward_slot(module: nn.Module) -> str:
    """accelerate's hooks own `forward`, and call `_old_forward` once they have moved the weights into place."""
    return "_old_forward" if "_hf_hook" in vars(module) and "_old_forward" in vars(module) else "forward"
