"""AdamW under DDP, FSDP2 and tensor parallelism, and through torch.distributed.checkpoint."""

import copy
import math
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from fusedops.optim import AdamW
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.optimizers import parameters, set_gradients, snapshot

from .ranks import everyones, mesh_of, whole

pytestmark = pytest.mark.ranks(2)


class Network(torch.nn.Module):
    """Two ranks split one head unevenly, and the second has none of the other."""

    def __init__(self):
        super().__init__()
        self.body, self.heads = torch.nn.Linear(64, 64), torch.nn.ModuleList(torch.nn.Linear(64, n) for n in (33, 1))

    def forward(self, x):
        return sum(head(self.body(x)).square().mean() for head in self.heads)


def built(how, device, dtype, bits):
    torch.manual_seed(0)
    model = Network().to(device, dtype)
    if how == "ddp":
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif how == "fsdp2":
        fully_shard(model, mesh=mesh_of(device))
    return model, AdamW(model.parameters(), max_grad_norm=0.1, state_bits=bits)


def train(model, optimizer, seeds):
    like = optimizer.param_groups[0]["params"][0]
    for seed in seeds:
        x = torch.randn(4, 64, generator=torch.Generator().manual_seed(seed * 2 + dist.get_rank()))
        model(x.to(like.device, like.dtype)).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_ddp_replicas_keep_the_same_bits(device):
    model, optimizer = built("ddp", device, torch.bfloat16, 8)
    train(model, optimizer, range(3))
    for each in (optimizer.grad_norm, *snapshot(optimizer).values()):
        assert_same_bits(everyones(each.reshape(-1))[0], each.reshape(-1))
    assert all(state["step"] == 3 for state in optimizer.state.values())


def test_fsdp2_trains_as_ddp_does(device):
    results = []
    for how in ("fsdp2", "ddp"):
        model, optimizer = built(how, device, torch.float32, 32)
        train(model, optimizer, range(3))
        results.append(whole(snapshot(optimizer)) | {"norm": optimizer.grad_norm})
    torch.testing.assert_close(*results, atol=1e-7, rtol=1e-5)


def test_any_placements_share_one_norm_and_skip_together(device):
    mesh, plain = mesh_of(device), parameters(device, torch.bfloat16, [(4, 128), (4, 96), (5, 33), (4, 64), (2, 32)])
    set_gradients(plain, 0)
    placed = copy.deepcopy(plain)
    placed[-1].grad = plain[-1].grad
    for index, placement in enumerate((Shard(1), Shard(1), Shard(0), Replicate())):
        placed[index] = torch.nn.Parameter(distribute_tensor(placed[index].detach(), mesh, [placement]))
        placed[index].grad = distribute_tensor(plain[index].grad.clone(), mesh, [placement])
    share = plain[3].grad / dist.get_world_size()
    placed[3].grad = type(placed[3].grad).from_local(share, mesh, [Partial()])
    ours, expected = (AdamW(each, max_grad_norm=1.0, state_bits=8) for each in (placed, plain))
    ours.step()
    expected.step()
    torch.testing.assert_close(ours.grad_norm, expected.grad_norm)
    torch.testing.assert_close(list(whole(dict(enumerate(placed))).values()), plain)
    assert ["codes" in ours.state[each] for each in placed] == [True, dist.get_world_size() == 1, False, True, True]

    before = whole(snapshot(ours))
    if dist.get_rank() == 0:
        placed[2].grad.to_local()[0, 0] = math.inf
    ours.step()
    assert_same_results(whole(snapshot(ours)), before)


@pytest.mark.parametrize("bits", [32, 8])
def test_a_checkpoint_resumes_with_the_same_bits_and_loads_unsharded(device, bits):
    def state_of(model, optimizer, **options):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer, **options), strict=True))

    def restore(run, state, **options):
        set_state_dict(*run, model_state_dict=state["model"], optim_state_dict=state["optim"], **options)

    unbroken, resumed, from_whole, alone = (built(how, device, torch.bfloat16, bits) for how in [*["fsdp2"] * 3, None])
    train(*unbroken, range(2))
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folders := [own])
        dcp.save(state_of(*unbroken), checkpoint_id=folders[0])
        for run in (resumed, alone):
            dcp.load(state := state_of(*run), checkpoint_id=folders[0])
            restore(run, state)
        dist.barrier()
    assert_same_results(snapshot(alone[1]), whole(snapshot(unbroken[1])))
    options = StateDictOptions(full_state_dict=True)
    restore(from_whole, copy.deepcopy(state_of(*unbroken, options=options)), options=options)
    for run in (unbroken, resumed, from_whole):
        train(*run, (2, 3))
        assert_same_results(whole(snapshot(run[1])), whole(snapshot(unbroken[1])))


def test_fsdp1_cannot_be_clipped(device):
    model = FullyShardedDataParallel(Network().to(device), device_id=torch.empty(0, device=device).device)
    with pytest.raises(ValueError, match="under FSDP1"):
        train(model, AdamW(model.parameters(), max_grad_norm=1.0), [0])
