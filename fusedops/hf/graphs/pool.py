"""The graphs of one model on one GPU, and the memory that they share."""

import gc
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Results = Sequence[Tensor | None]


class Graph(NamedTuple):
    """A replay may overwrite whatever was free at its `time`. Its `results` last only until the next replay."""

    replay: Callable[[], None]
    results: Results
    time: int


class Pool:
    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self.device, self.clock = device, itertools.count()
        self.buffers: dict[Hashable, Tensor] = {}  # what the graphs read their arguments from
        self.waiting: weakref.WeakSet[Any] = weakref.WeakSet()  # the replayed calls whose backward can be replayed too
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.generator = torch.cuda.default_generators[self.device.index]
        self.own_stream, self.last_stream = torch.cuda.Stream(self.device), torch.cuda.current_stream(self.device)

    def join_stream(self) -> None:
        """Before a model's call, which may be on another stream than the one before."""
        if (stream := torch.cuda.current_stream(self.device)) != self.last_stream:
            stream.wait_stream(self.last_stream)
            self.last_stream = stream

    @contextmanager
    def drawing_from(self, state: Tensor | None) -> Iterator[None]:
        """Repeats earlier draws, if there were any, and leaves the generator as it was."""
        if state is None:
            yield
            return
        later = self.generator.get_state()
        self.generator.set_state(state)
        try:
            yield
        finally:
            self.generator.set_state(later)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Loads what a capture could not. Waiting for the GPU raises here, where it would wreck a capture."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._on_own_stream():
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode(mode)

    def capture(self, function: Callable[[], Results]) -> Graph:
        graph, other, collects = torch.cuda.CUDAGraph(), next(iter(self.graphs), None), gc.isenabled()
        gc.disable()  # Freeing another graph would end the capture.
        try:
            with self._on_own_stream():  # `torch.cuda.graph` would wait for the GPU and empty the cache each time.
                graph.capture_begin(None if other is None else other.pool(), capture_error_mode="thread_local")
                try:
                    results = [None if each is None else each.detach().contiguous() for each in function()]
                finally:
                    graph.capture_end()
        finally:
            if collects:
                gc.enable()
        self.graphs.add(graph)
        return Graph(graph.replay, [None if each is None else _borrowed(each) for each in results], next(self.clock))

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        stream = torch.cuda.current_stream(self.device)
        self.own_stream.wait_stream(stream)
        try:
            with torch.cuda.stream(self.own_stream):
                yield
        finally:
            stream.wait_stream(self.own_stream)


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, which stays in the pool for later graphs. Else each size would keep a copy of every gradient."""
    interface = {"shape": (tensor.nbytes,), "typestr": "|u1", "data": (tensor.data_ptr(), False), "version": 2}
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape)
