"""An Op says how to call each contender; a Case gives it sizes and targets."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

# Other ways to make our own call. They are shown beside it, and are no peers.
VARIANTS = (
    "portable",  # the kernels for any card and alignment
    "no-epilogue",  # gated_mlp on cuBLASLt and the standalone activation
    "activation-only",  # torch's Linears around our activation, as for projections that are not plain
    "tuned",  # Llama 4 with autotuning, and its shared expert on a second stream
    "bf16",  # the same call without FP8
    "current",  # FP8 with current scaling in place of delayed
    "two-ops",  # rms_norm and then rope, in place of norm_rope
    "separate-add",  # an ordinary weight gradient, which is then added to main_grad
    "all-labels",  # the same loss with no label ignored
    "adamw8",  # a whole step with our AdamW, at state_bits=8
    "graphs",  # a whole step with graphs=True
)


@dataclass(frozen=True)
class Built:
    """A contender that is set up outside the timing: `build` takes the inputs, and returns the function of them.

    If the function has an attribute `leaves`, those tensors are differentiated too.
    """

    build: Callable


@dataclass(frozen=True)
class Variant:
    call: Callable | Built
    context: Callable = contextlib.nullcontext  # Around forward and backward.


@dataclass(frozen=True)
class Op:
    """Every callable but `inputs` takes the op's inputs, in order."""

    inputs: Callable  # (device, tokens, **sizes) -> tensors; those that require grad are differentiated
    ours: Callable | Built
    eager: Callable | Built  # Also what torch.compile is given.
    traffic: Callable  # The fewest bytes that a step can move.
    flops: Callable = lambda *inputs: 0
    native: Callable | Built | None = None  # PyTorch's own fused call.
    bmm: Callable | Built | None = None
    liger: Callable | Built | None = None
    flash: Callable | Built | None = None
    trl: Callable | Built | None = None
    variants: dict[str, Variant] = field(default_factory=dict)
    only_if_named: tuple = ()  # Contenders that take minutes to start.
    shares_inputs: bool = False  # Only where no contender overwrites them.
    trains: bool = True  # Otherwise a step is forward alone.
    cpu_sizes: dict = field(default_factory=dict)  # These replace a case's on the CPU.


@dataclass(frozen=True)
class Case:
    name: str
    op: Op
    tokens: int
    sizes: dict
    targets: tuple = ()
    host_bound: bool = False  # Host timings swing, so these get many more rounds.
    without: tuple = ()  # Contenders that this case leaves out.
    crowded: bool = False  # Another stream keeps some of the GPU busy during the rounds.
