"""Patches all of a trainer's language models alike, and takes part in the few of its methods that concern them."""

import functools
import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fusedops.hf.loss import smoothing, trl_divergence
from fusedops.hf.patcher import Patcher, remove_patches
from fusedops.hf.report import PatchError, Report
from fusedops.hf.trainers import fp8_scales, optimizer, reference_log_probs

_logger = logging.getLogger("fusedops")
_STOCK = "_fusedops_stock_class"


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

    def __init__(self, options: Any, report: Report | None, logs_report: bool, selects_optimizer: bool) -> None:
        self.options, self.report, self.logs_report = options, report, logs_report
        self.selects_optimizer = selects_optimizer
        self.patched: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def install(self, trainer: Any) -> Report:
        _refuse_liger(trainer)
        methods: dict[str, Any] = {"train": self.train, "call_model_init": self.call_model_init}
        if "loss" in self.options.wanted:
            methods["compute_loss"] = self.compute_loss
        if self.selects_optimizer:
            optimizer.check(trainer)
            methods["create_optimizer"] = optimizer.create
        if self.logs_report:
            methods["_maybe_log_save_evaluate"] = self.after_step
        if self.options.recipe is not None:
            methods |= {"_save_rng_state": self.save_scales, "_load_optimizer_and_scheduler": self.load_scales}
            methods |= {"evaluate": self.keeping_scales, "predict": self.keeping_scales}
        report = self.patch_new_models(models_of(trainer))
        stock = _stock_class(trainer)
        if "loss" in self.options.wanted and trl_divergence.distils(stock):
            methods[trl_divergence.METHOD] = trl_divergence.FusedDivergence(stock, report.calls["loss"])
        trainer.__class__ = _subclass(stock, methods)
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
        if self.selects_optimizer:
            optimizer.check(trainer)
        self.patch_new_models(models_of(trainer))
        return stock(*args, **kwargs)

    def call_model_init(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock(*args, **kwargs)
        self.patch_new_models({"model": model})
        return model

    def compute_loss(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if not smoothing.is_stock(trainer.label_smoother) or trainer.compute_loss_func is not None:
            return stock(*args, **kwargs)
        with smoothing.fused(trainer.label_smoother, trainer.model):
            return stock(*args, **kwargs)

    def after_step(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if self.logs_report and trainer.is_world_process_zero():
            # A warning, because logging shows nothing less until it is configured.
            _logger.warning("fusedops, after the first step:\n%s", str(self.report))
        self.logs_report = False
        return stock(*args, **kwargs)

    def keeping_scales(self, trainer: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
        """Evaluation would move them, and a resumed run does not evaluate just when an unbroken one does."""
        with fp8_scales.kept(models_of(trainer)):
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
    trainer.__class__ = _stock_class(trainer)
    reference_log_probs.refresh(trainer, None)


def _refuse_liger(trainer: Any) -> None:
    if trainer.args.use_liger_kernel:
        raise PatchError(
            "patch: with `use_liger_kernel=True`, Liger-Kernel would replace the patched blocks. Turn it off"
        )


def _stock_class(trainer: Any) -> Any:
    return vars(type(trainer)).get(_STOCK, type(trainer))


def _subclass(stock: Any, methods: dict[str, Callable[..., Any]]) -> type:
    """For one trainer. Methods on the instance would tie it into a cycle, which would hold its models."""

    def override(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(stock, name))
        def method(trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
            return methods[name](trainer, getattr(stock, name).__get__(trainer), *args, **kwargs)

        return method

    def reduce(trainer: Any, protocol: int) -> tuple[Any, ...]:
        """A copy is of the stock class."""
        return object.__new__, (stock,), *stock.__reduce_ex__(trainer, max(protocol, 2))[2:]

    members = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "__reduce_ex__": reduce}
    members |= {_STOCK: stock} | {name: override(name) for name in methods}
    return type(stock)(stock.__name__, (stock,), members)
