"""One measured training run of `fusedops compare`."""

import gc
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from tqdm import tqdm

from fusedops.cli.memory import peak_cpu_bytes
from fusedops.cli.results import Run, Setup

LOSS_SCALE = 1024.0  # float16's, at the start


def train(label: str, model: Any, batches: torch.Tensor, setup: Setup) -> Run:
    device = batches.device
    on_gpu = device.type == "cuda"
    gc.collect()  # An earlier run's optimizer must not count towards this one's memory.
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    torch.manual_seed(setup.seed)
    step = _stepper(model, device, setup)
    losses: list[float] = []

    with tqdm(total=setup.steps, desc=f"{label:<7}", unit="step") as bar:

        def run(part: torch.Tensor) -> float:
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

        untimed, timed = batches[: setup.untimed_steps], batches[setup.untimed_steps :]
        if on_gpu:
            run(untimed)
            seconds = run(timed)
            peak = torch.cuda.max_memory_allocated(device)
        else:
            # Every step after the first needs the same memory, so the profiler can stay out of the timed ones.
            resident = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), batches))
            peak = resident + peak_cpu_bytes(lambda: run(untimed))
            seconds = run(timed)
    return Run(losses, timed.numel() / seconds, peak)


def loss_of(model: Any, batch: torch.Tensor, setup: Setup) -> torch.Tensor:
    with torch.autocast(batch.device.type, torch.float16, enabled=setup.dtype == "float16"):
        return model(input_ids=batch, labels=batch, use_cache=False).loss


def _stepper(model: Any, device: torch.device, setup: Setup) -> Callable[[torch.Tensor, int], torch.Tensor]:
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, setup.lr, betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    # Adam's state underflows in float16, so those runs keep float32 weights.
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=setup.dtype == "float16")

    def step(batch: torch.Tensor, index: int) -> torch.Tensor:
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
