"""Has a trainer build our AdamW in place of the one that its arguments name."""

from collections.abc import Callable
from typing import Any

from fusedops.hf.report import PatchError
from fusedops.optim import AdamW

# By `TrainingArguments.optim`.
_STATE_BITS = dict.fromkeys(("adamw_torch", "adamw_torch_fused"), 32)
_STATE_BITS |= dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit"), 8)


def check(trainer: Any) -> None:
    """Raises unless the trainer has our optimizer, or has yet to build one that ours can stand for."""
    if reason := _obstacle(trainer):
        raise PatchError(f"patch: optimizer=True, but {reason}")


def create(trainer: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The trainer still makes the groups, and still clips: it logs the norm, and shows callbacks clipped gradients."""
    check(trainer)
    given = trainer.optimizer_cls_and_kwargs
    settings, stands_in = trainer.args, given is None and trainer.optimizer is None
    if stands_in:
        options = {"lr": settings.learning_rate, "betas": (settings.adam_beta1, settings.adam_beta2)}
        options |= {"eps": settings.adam_epsilon, "state_bits": _STATE_BITS[_name(settings)]}
        trainer.optimizer_cls_and_kwargs = AdamW, options
    try:
        optimizer = stock(*args, **kwargs)
    finally:
        trainer.optimizer_cls_and_kwargs = given
    check(trainer)  # A subclass may build its own.
    if stands_in and _name(settings) != "adamw_torch_fused":
        # As for the one that ours stands for, an fp16 overflow must skip `step`, or the schedule would move on.
        trainer.optimizer._step_supports_amp_scaling = False
    return optimizer


def _name(settings: Any) -> str:
    return getattr(settings.optim, "value", settings.optim)


def _obstacle(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed keeps master weights and optimizer state of its own"
    if trainer.is_fsdp_enabled and getattr(trainer.accelerator.state.fsdp_plugin, "fsdp_version", 1) == 1:
        return "FSDP1 cannot gather its state for a checkpoint. Use FSDP2"
    if trainer.optimizer is not None or trainer.optimizer_cls_and_kwargs is not None:
        held = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it
        kind = trainer.optimizer_cls_and_kwargs[0] if held is None else type(held)
        if isinstance(kind, type) and issubclass(kind, AdamW):
            return None
        return f"the trainer has an optimizer of its own, {kind!r}"
    if _name(trainer.args) not in _STATE_BITS:
        return f"`optim` is {_name(trainer.args)!r}. Ours can stand for {', '.join(_STATE_BITS)}"
    if trainer.args.optim_args:
        return f"ours takes no `optim_args`, which are {trainer.args.optim_args!r}"
    return None
