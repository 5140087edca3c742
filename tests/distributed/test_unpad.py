"""Attention and unpadding under DDP and FSDP, where each rank keeps a different number of tokens."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import fusedops
from tests.hf.attention_cases import batch_of, counts, model_on
from tests.hf.models import LAYERS, TRANSFORMERS_4, assert_as_accurate, assert_same, gradients

from .ranks import mesh_of, whole

pytestmark = [pytest.mark.ranks(2), pytest.mark.skipif(TRANSFORMERS_4, reason="transformers 4 keeps its attention")]


def wrapped(model, how, device):
    if how == "ddp":
        return DistributedDataParallel(model)
    if how == "fsdp1":
        policy = ModuleWrapPolicy({type(model.model.layers[0])})
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=model.device)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh_of(device))
    return model


@pytest.mark.parametrize("how", ["ddp", "fsdp1", "fsdp2"])
def test_data_parallel(how, device):
    def step(model):
        model = wrapped(model, how, device)
        loss = model(**batch_of(("right", "left")[dist.get_rank()], device)).loss
        loss.backward()
        return {"loss": loss.detach(), **whole(gradients(model))}

    stock = copy.deepcopy(model := model_on(device, "eager"))
    exact = step(copy.deepcopy(stock).float())
    report = fusedops.patch(model, strict=True)
    if stock.dtype == torch.float32:
        assert_same(step(model), exact)
    else:
        assert_as_accurate(step(model), step(stock), exact, stock.dtype)
    assert counts(report) == (LAYERS, 0) and counts(report, "unpad") == (1, 0), report
