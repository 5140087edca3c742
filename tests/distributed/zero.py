"""Running a model and its stock twin under DeepSpeed, on CPU ranks."""

import contextlib
import copy
import logging
import os
import tempfile
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn import functional

import fusedops
from tests.hf.attention_cases import batch_of
from tests.hf.models import VOCAB, assert_attention_ran, losses

# No weight outlives its module's call, and gradients are reduced a few at a time, so a wrong order shows.
SMALL_BUCKETS = {"reduce_bucket_size": 6000, "allgather_bucket_size": 6000}
PARTITIONED = {
    **{"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0},
    **{"stage3_prefetch_bucket_size": 6000, "stage3_max_live_parameters": 6000},
}


def config_of(stage, dtype=torch.float32, defaults=False, accumulated=2):
    tight = {} if defaults else SMALL_BUCKETS | (PARTITIONED if stage == 3 else {})
    return {
        **{"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": accumulated, "gradient_clipping": 0.0},
        **{"zero_allow_untested_optimizer": True, "bf16": {"enabled": dtype == torch.bfloat16}},
        "zero_optimization": {"stage": stage, **tight},
    }


@contextlib.contextmanager
def deepspeed_session():
    """Yields the package, and takes back what it does to the process, which other tests share."""
    with (
        mock.patch.dict(os.environ, DS_ACCELERATOR="cpu"),
        mock.patch.object(functional, "linear", functional.linear),
    ):
        import deepspeed

        # It would compile an all-reduce of its own, for half a minute.
        with mock.patch("deepspeed.comm.torch.build_shm_op", lambda: None):
            deepspeed.init_distributed("gloo")
            yield deepspeed


@contextlib.contextmanager
def engine_of(model, config, momentum=0.0):
    with deepspeed_session() as deepspeed:
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 0.05, momentum)
        engine = deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(config))[0]
        yield engine
        engine.destroy()


@contextlib.contextmanager
def recorded_warnings():
    """Python's, and those that DeepSpeed logs."""
    handler, logger, messages = logging.Handler(logging.WARNING), logging.getLogger("DeepSpeed"), set()
    handler.emit = lambda record: messages.add(record.getMessage())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logger.addHandler(handler)
        try:
            yield messages
        finally:
            logger.removeHandler(handler)
    messages.update(str(each.message) for each in caught)


@contextlib.contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        yield folders[0]
        dist.barrier()


def batch_at(step, layouts=("full", "full")):
    """Other tokens for each step and rank. `layouts` are by rank, and the ranks swap them at each step."""
    batch = batch_of(layouts[(dist.get_rank() + step) % 2], "cpu")
    ids = 3 + (batch["input_ids"] + 7 * step + 31 * dist.get_rank()) % (VOCAB - 3)
    return batch | {"input_ids": ids, "labels": ids.where(batch["labels"] >= 0, -100)}


def full_gradients(engine):
    from deepspeed.utils import safe_get_full_grad

    return {name: safe_get_full_grad(each).clone() for name, each in engine.named_parameters() if each.requires_grad}


def weights_of(engine):
    from deepspeed.utils import safe_get_full_fp32_param

    return {name: safe_get_full_fp32_param(each).clone() for name, each in engine.named_parameters()}


CALLS = 3  # ZeRO-3 records the order of the modules in the first, and then prefetches by it. The last follows a step.


MIXED = ("full", "right")  # In each call one rank's batch is padded: rank 0's once, and rank 1's twice.


def train(engine, layouts=("full", "full"), backward=None, calls=CALLS):
    """The losses and each step's gradients."""
    results = {}
    for step in range(calls):
        loss = engine(**batch_at(step, layouts)).loss
        (backward or engine.backward)(loss)
        results[step, "loss"] = loss.detach()
        if engine.is_gradient_accumulation_boundary():
            results |= {(step, name): each for name, each in full_gradients(engine).items()}
        engine.step()
    return results


def run(make, config, work=train, patch=None, strict=True, **options):
    """`work(engine)` and the report, for a model patched "before" or "after" DeepSpeed gets it, or not at all."""
    with deepspeed_session():
        torch.manual_seed(0)
        model = make()
        report = fusedops.patch(model, strict=strict) if patch == "before" else None
        with engine_of(model, config, **options) as engine:
            report = fusedops.patch(engine, strict=strict) if patch == "after" else report
            torch.manual_seed(1)
            return work(engine), report


def assert_fused(report, calls=CALLS, built=0, unpadded=False):
    assert losses(report) == (calls, 0, built), report
    assert report.calls["unpad"].fused == unpadded * (1 + dist.get_rank()), report  # See `MIXED`.
    assert all(block.kind == "unpad" for block in report.left), report
    assert report.counts["mlp"] + report.counts["moe"], report
    for kind in ("mlp", "moe", "norm", "rope"):
        assert report.calls[kind].fused >= calls * report.counts[kind] and not report.calls[kind].fell_back, report
    assert_attention_ran(report)
