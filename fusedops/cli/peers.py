"""The other ways to speed a model up, which `fusedops compare` can train beside stock and patched."""

import importlib.util
import time
from contextlib import nullcontext
from typing import Any

import torch
from tqdm import tqdm

from fusedops.cli import errors, memory, models, training
from fusedops.cli.results import InputError, PeerRun
from fusedops.cli.workload import Job


def _compile(job: Job) -> Any:
    return torch.compile(job.model)


def _liger(job: Job) -> Any:
    """As Trainer's `use_liger_kernel` applies it."""
    if obstacles := _liger_lacks(job.device):
        raise InputError(f"Liger-Kernel needs {' and '.join(obstacles)}")
    from liger_kernel.transformers import monkey_patch

    inner = models.unwrapped(job.model)
    if inner.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:  # It would silently do nothing.
        raise InputError(f"this release of Liger-Kernel has no kernels for {inner.config.model_type} models")
    monkey_patch._apply_liger_kernel_to_instance(model=inner)
    return job.model


def _liger_lacks(device: torch.device) -> list[str]:
    lacks = [] if device.type == "cuda" else ["a GPU"]
    return lacks + ([] if importlib.util.find_spec("liger_kernel") else ["its package (pip install liger-kernel)"])


# Liger comes last: it changes the model and transformers' modules for good.
PEERS = {"compile": _compile, "liger": _liger}


def train(name: str, job: Job) -> PeerRun | str:
    """Its run, or why there is none."""
    try:
        job.reset()
        # Triton launches on the current device, wherever the tensors are.
        with torch.cuda.device(job.device) if job.device.type == "cuda" else nullcontext():
            model = PEERS[name](job)
            seconds = _warm_up(name, model, job)
            job.reset()
            return PeerRun(**vars(training.train(name, job, model=model)), warm_up_seconds=seconds)
    except BrokenPipeError:
        raise
    except InputError as error:
        return str(error)
    except Exception as error:
        return "out of memory" if memory.ran_out(error) else f"{type(error).__name__}: {errors.first_line(error)}"


def _warm_up(name: str, model: Any, job: Job) -> float:
    """Both peers compile on first use, and may again for a batch of another shape. A long job would not notice."""
    begin = time.perf_counter()
    batches = job.batches[:1] if job.setup.layout == "full" else job.batches
    for batch in tqdm(batches, desc=f"{name}, warming up", unit="batch"):
        training.loss_of(model, batch, job.setup).backward()
        model.zero_grad()
    if job.device.type == "cuda":
        torch.cuda.synchronize(job.device)
    return time.perf_counter() - begin
