"""With `precompute_ref_log_probs`, a TRL trainer scores its data as it is built, and so before it is patched.

The patched policy rounds otherwise, which would give it margins before any training. So the data is scored again.
"""

import re
import sys
from typing import Any

import torch

_COLUMN = re.compile(r"ref_\w*logps")


def refresh(trainer: Any, settings: Any) -> None:
    """`settings` are those of the patch, or None for the stock model. TRL keeps a cache for each."""
    key = getattr(trainer, "_precompute_model_hash", None)
    if key is None or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:  # Shards cannot be hashed.
        return
    weights = key[0] if isinstance(key, tuple) else key
    wanted = weights if settings is None else (weights, settings)
    # Without a model of its own the reference is the policy as it was, which may have changed since.
    if wanted == key or sys.modules["trl.trainer.utils"].hash_module(trainer.ref_model or trainer.model) != weights:
        return
    trainer._precompute_model_hash, args = wanted, trainer.args

    def scored(data: Any, name: str, batch_size: int) -> Any:
        if isinstance(data, dict):
            return {name: scored(each, name, batch_size) for name, each in data.items()}
        columns = _untouched_scores(data)
        batch_size = args.precompute_ref_batch_size or batch_size
        return trainer._precompute_ref_logps(data.remove_columns(columns), name, batch_size) if columns else data

    with torch.random.fork_rng(devices=()):  # A data loader draws a seed.
        trainer.train_dataset = scored(trainer.train_dataset, "train", args.per_device_train_batch_size)
        trainer.eval_dataset = scored(trainer.eval_dataset, "eval", args.per_device_eval_batch_size)


def _untouched_scores(data: Any) -> list[str]:
    """Their columns, if they still hold just what TRL has put in its cache."""
    for file in getattr(data, "cache_files", ()):
        cached = type(data).from_file(file["filename"])
        names = cached.column_names
        is_scores = all(_COLUMN.fullmatch(name) and name in data.column_names for name in names)
        if is_scores and data.select_columns(names).to_dict() == cached.to_dict():
            return names
    return []
