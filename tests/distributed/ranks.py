"""Processes that stay alive as the ranks of a gloo group, and run the functions that they are sent."""

import contextlib
import datetime
import functools
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import tempfile
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

PATIENCE = 180  # seconds, for a start or a test, on a busy machine
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

# The ranks are forks of one server, so they share its imports' time and memory. A fork of pytest's own process would
# inherit the locks of autograd's and OpenMP's threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    __name__,
    "functorch.compile",
    "fusedops.hf",
    "networkx",
    "torch._inductor.compile_fx",
    "torch.distributed.tensor.debug",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
]


class Ranks:
    def __init__(self, count):
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        # An import that looked at a GPU would leave CUDA broken in every fork.
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()
        self.count, self._folder = count, tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(count):
            ours, theirs = _CONTEXT.Pipe()
            process = _CONTEXT.Process(target=_serve, args=(rank, count, self._folder.name, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, function, arguments):
        """On every rank. The first failure ends the wait, since the others may be stuck in a collective."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        waiting, deadline = list(self._pipes), time.monotonic() + PATIENCE
        while waiting:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {[*map(self._pipes.index, waiting)]} did not finish", pytrace=False)
            for pipe in ready:
                waiting.remove(pipe)
                try:
                    failure = pipe.recv()
                except (EOFError, ConnectionError):
                    failure = "its process died"
                if failure is not None:
                    pytest.fail(f"rank {self._pipes.index(pipe)} of {self.count}: {failure}", pytrace=False)

    def close(self):
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join(PATIENCE)
            pipe.close()
        self._folder.cleanup()


def _join(backend, folder, rank, count):
    store = dist.FileStore(os.path.join(folder, "store"), count)
    timeout = datetime.timedelta(seconds=PATIENCE)
    dist.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=timeout)


def _serve(rank, count, folder, pipe):
    os.environ.update(LOOPBACK, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    torch.set_num_threads(1)
    while True:
        try:
            function, arguments = pipe.recv()
            if not dist.is_initialized():
                _join("gloo", folder, rank, count)
            torch.manual_seed(0)
            function(**arguments)
        except EOFError:
            return
        except BaseException:  # pytest's own failures are no Exceptions.
            pipe.send(traceback.format_exc())
        else:
            pipe.send(None)


@contextlib.contextmanager
def only_rank(backend):
    """This process, as a group of one."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        for name, value in {**LOOPBACK, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
            patch.setenv(name, value)
        _join(backend, folder, 0, 1)
        try:
            yield
        finally:
            mesh_of.cache_clear()
            dist.destroy_process_group()


@functools.cache
def mesh_of(device, *names):
    """All the ranks in a row, or with two names in two rows (in one, if there is one rank)."""
    count = dist.get_world_size()
    rows = min(2, count)
    return init_device_mesh(
        device, (rows, count // rows) if len(names) == 2 else (count,), mesh_dim_names=names or None
    )


def loaded(stock, **parallelism):
    """As `from_pretrained` shards it over CPU ranks."""
    # transformers puts the ranks on whatever accelerator torch was built for.
    on_cpu = mock.patch.object(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
    with tempfile.TemporaryDirectory() as own, on_cpu:
        dist.broadcast_object_list(folders := [own])
        stock.save_pretrained(folders[0])
        dist.barrier()
        options = {"distributed_config": DistributedConfig(**parallelism), "use_kernels": False}  # no downloads
        model = transformers.AutoModelForCausalLM.from_pretrained(folders[0], **options)
        dist.barrier()
    return model.train()


def whole(results):
    """With each DTensor gathered."""
    return {name: _gathered(each) if isinstance(each, DTensor) else each for name, each in results.items()}


def _gathered(tensor):
    cut, *others = tensor.placements
    if others or not hasattr(cut, "split_factor"):
        return tensor.full_tensor()
    # torch 2.11 cannot gather a packed weight's shards.
    pieces = [local.chunk(cut.split_factor, cut.dim) for local in everyones(tensor.to_local())]
    return torch.cat([piece for part in zip(*pieces, strict=True) for piece in part], cut.dim)


def everyones(tensor):
    """Each rank's `tensor`, all of one shape."""
    tensors = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
    dist.all_gather(tensors, tensor.detach().contiguous())
    return tensors
