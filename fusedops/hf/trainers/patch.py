"""Patches all of a trainer's language models alike, and takes part in the few of its methods that concern them."""

import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fusedops.hf.loss import smoothing, trl_divergence
from fusedops.hf.patcher import Patcher, remove_patches
from fusedops.hf.report import PatchError, Report
from fusedops.hf.trainers import fp8_scales, reference_log_probs

_logger = logging.getLogger("fusedops")


def is_trainer(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """By attribute: the policy, and whatever else can generate, such as a reference or a teacher. Not reward models."""
    models = {"model": trainer.model}
    seen = set(trainer.model.modules())
    for name, model in _attributes(trainer):
        if isinstance(model, nn.Module):
            generators = {each for each in model.modules() if hasattr(type(each), "generate")}
            if generators and seen.isdisjoint(generators):
                models[name] = model
                seen |= generators
    return models


def _attributes(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(trainer).items():
        yield name, value
        if type(value) is dict:  # several teachers
            yield from ((f"{name}_{index}", each) for index, each in enumerate(value.values()))


class TrainerPatch:
    """The methods that take `stock` run in place of the trainer's own, which they are given."""

    def __init__(self, options: Any, report: Report | None, logs_report: bool) -> None:
        self.options, self.report, self.logs_report = options, report, logs_report
        self.patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def install(self, trainer: Any) -> Report:
        _refuse_liger(trainer)
        methods: dict[str, Any] = {"train": self.train, "call_model_init": self.call_model_init}
        if "loss" in self.options.wanted:
            methods["compute_loss"] = self.compute_loss
        if self.logs_report:
            methods["_maybe_log_save_evaluate"] = self.after_step
        if self.options.recipe is not None:
            methods |= {"_save_rng_state": self.save_scales, "_load_optimizer_and_scheduler": self.load_scales}
        report = self.patch_new_models(models_of(trainer))
        if "loss" in self.options.wanted and trl_divergence.distils(type(trainer)):
            methods[trl_divergence.METHOD] = trl_divergence.FusedDivergence(type(trainer), report.calls["loss"])
        methods = {name: _Method(trainer, name, method) for name, method in methods.items()}
        _release(trainer)
        vars(trainer).update(methods)
        reference_log_probs.refresh(trainer, (sorted(self.options.wanted), repr(self.options.recipe)))
        return report

    def patch_new_models(self, models: dict[str, nn.Module]) -> Report:
        new = {name: model for name, model in models.items() if self.patched.isdisjoint(model.modules())}
        patcher = Patcher(self.options, self.report)
        patcher.patch_models({"" if name == "model" else name: model for name, model in new.items()})
        self.patched.update(new.values())
        self.report = patcher.report
        return patcher.report

    def train(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        _refuse_liger(trainer)
        self.patch_new_models(models_of(trainer))
        return stock(*args, **kwargs)

    def call_model_init(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock(*args, **kwargs)
        self.patch_new_models({"model": model})
        return model

    def compute_loss(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        smoother = trainer.label_smoother
        if not smoothing.is_stock(smoother) or trainer.compute_loss_func is not None:
            return stock(*args, **kwargs)
        trainer.label_smoother = smoothing.state.waiting = ours = smoothing.Smoother(smoother)
        try:
            return stock(*args, **kwargs)
        finally:
            smoothing.state.waiting = None
            if trainer.label_smoother is ours:
                trainer.label_smoother = smoother

    def after_step(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if self.logs_report and trainer.is_world_process_zero():
            # A warning, because logging shows nothing less until it is configured.
            _logger.warning("fusedops, after the first step:\n%s", str(self.report))
        self.logs_report = False
        return stock(*args, **kwargs)

    def save_scales(self, trainer: Any, stock: Any, folder: str) -> None:
        """Every rank saves its generators, before the checkpoint is complete and before older ones are deleted."""
        stock(folder)
        fp8_scales.save(models_of(trainer), folder, trainer.args)

    def load_scales(self, trainer: Any, stock: Any, folder: str | None) -> None:
        stock(folder)
        if folder is not None:
            fp8_scales.load(models_of(trainer), folder, trainer.args)


def unpatch(trainer: Any) -> None:
    for model in models_of(trainer).values():
        remove_patches(model)
    _release(trainer)
    reference_log_probs.refresh(trainer, None)


def _release(trainer: Any) -> None:
    for name, method in list(vars(trainer).items()):
        if isinstance(method, _Method):
            delattr(trainer, name)
            if method.own is not None:
                setattr(trainer, name, method.own)


def _refuse_liger(trainer: Any) -> None:
    if trainer.args.use_liger_kernel:
        raise PatchError(
            "patch: with `use_liger_kernel=True`, Liger-Kernel would replace the patched blocks. Turn it off"
        )


class _Method:
    """Stands for one method of one trainer. A strong reference would make a cycle, which would hold the models."""

    def __init__(self, trainer: Any, name: str, function: Callable[..., Any]) -> None:
        self.owner, self.name, self.function = weakref.ref(trainer), name, function
        own = vars(trainer).get(name)
        self.own: Any = own.own if isinstance(own, _Method) else own  # one that the instance had already

    @property
    def __wrapped__(self) -> Any:
        trainer = self.owner()
        return self.own or getattr(type(trainer), self.name).__get__(trainer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.owner(), self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the trainer gets its class's method."""
        return getattr, (self.owner(), self.name)
