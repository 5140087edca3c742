"""One measured training run of `fusedops compare`."""

import gc
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from fusedops.cli.batches import Batch
from fusedops.cli.memory import peak_cpu_bytes
from fusedops.cli.results import Run, Setup, untimed_steps
from fusedops.cli.workload import Job

LOSS_SCALE = 1024.0  # float16's, at the start


def train(label: str, job: Job, *, model: Any = None, seed: int | None = None) -> Run:
    """From the weights as they are. `model` may be a wrapper of the job's, and `seed` another for dropout."""
    model, batches, setup, device = job.model if model is None else model, job.batches, job.setup, job.device
    on_gpu = device.type == "cuda"
    gc.collect()  # An earlier run's optimizer must not count towards this one's memory.
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    torch.manual_seed(setup.seed if seed is None else seed)
    step = _stepper(model, device, setup)
    losses: list[float] = []

    with tqdm(total=setup.steps, desc=f"{label:<7}", unit="step") as bar:

        def run(part: list[Batch]) -> float:
            seconds = 0.0
            for batch in part:
                begin = time.perf_counter()
                loss = step(batch, len(losses))
                if on_gpu:
                    torch.cuda.synchronize(device)
                seconds += time.perf_counter() - begin
                losses.append(loss.item())
                bar.set_postfix_str(f"loss {losses[-1]:.4f}", refresh=False)
                bar.update()
            return seconds

        untimed, timed = batches[: untimed_steps(setup.steps)], batches[untimed_steps(setup.steps) :]
        if on_gpu:
            run(untimed)
            seconds = run(timed)
            peak = torch.cuda.max_memory_allocated(device)
        else:
            # No later step has more tokens than these, so the profiler can stay out of the timed ones.
            peak = _resident_bytes(job) + peak_cpu_bytes(lambda: run(untimed))
            seconds = run(timed)
    return Run(losses, sum(batch.tokens for batch in timed) / seconds, peak)


def loss_of(model: Any, batch: Batch, setup: Setup) -> torch.Tensor:
    with torch.autocast(batch.inputs["input_ids"].device.type, torch.float16, enabled=setup.dtype == "float16"):
        return model(**batch.inputs, use_cache=False).loss


def _resident_bytes(job: Job) -> int:
    """The state dict also has the scales of quantised weights. Tensors that are one and the same count once."""
    inputs = [each for batch in job.batches for each in batch.inputs.values()]
    tensors = (*job.model.state_dict().values(), *job.model.buffers(), *inputs)
    return sum({each.data_ptr(): each.nbytes for each in tensors if isinstance(each, torch.Tensor)}.values())


def _stepper(model: Any, device: torch.device, setup: Setup) -> Callable[[Batch, int], torch.Tensor]:
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, setup.lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    # Adam's state underflows in float16, so those runs keep float32 weights.
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=setup.dtype == "float16")

    def step(batch: Batch, index: int) -> torch.Tensor:
        optimizer.param_groups[0]["lr"] = setup.lr * _schedule(index, setup.steps)
        loss = loss_of(model, batch, setup)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _schedule(index: int, steps: int) -> float:
    """Up in a line for a fifth of the steps, then down a cosine to a tenth."""
    rising = math.ceil(steps / 5)
    if index < rising:
        return (index + 1) / rising
    return 0.55 + 0.45 * math.cos(math.pi * (index + 1 - rising) / (steps - rising))
