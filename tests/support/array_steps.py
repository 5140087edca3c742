"""Each op's forward and explicit backward on NumPy, CuPy or JAX arrays. This file does without torch."""

import importlib
from functools import partial

import numpy as np

import fusedops
from fusedops import ops
from fusedops.ops.loss_options import make_divergence_options, make_options


def give(library, array):
    """A copy of a NumPy array in `library`: "numpy", "cupy", "jax-cpu" or "jax-cuda"."""
    name, _, platform = library.partition("-")
    module, array = importlib.import_module(name), np.array(array, order="C")
    return module.device_put(array, module.devices(platform)[0]) if platform else module.asarray(array)


def take(library, array):
    """The other way. The array must be of that library, and on its device."""
    name, _, platform = library.partition("-")
    module = importlib.import_module(name)
    if platform:
        assert isinstance(array, module.Array) and array.devices() == {module.devices(platform)[0]}
    else:
        assert type(array) is module.ndarray
    return array.get() if name == "cupy" else np.array(array)


def _add_rms_norm(dy, dsum, x, residual, weight):
    dx, dweight = ops.add_rms_norm.backward(dy, dsum, ops.add_rms_norm.forward(x, residual, weight)[1], weight)
    return dx, dx, dweight


def _attention(dy, q, k, v, sinks, cu_seqlens, **mask):
    kept = ops.attention.forward(q, k, v, sinks=sinks, cu_seqlens=cu_seqlens, **mask)
    return ops.attention.backward(dy, q, k, v, *kept, sinks=sinks)


def _with_biases(function):
    return lambda *arrays, **options: function(*arrays[:-2], gate_up_bias=arrays[-2], down_bias=arrays[-1], **options)


def _cross_entropy(dloss, logits, labels, reduction="mean", **formula):
    options = make_options("test", **formula)
    kept = ops.cross_entropy.forward(logits, labels, options, reduction)
    return ops.cross_entropy.backward(dloss, logits, labels, kept.normalisers, kept.divisor, options)


def _linear_cross_entropy(*arrays, reduction="mean", chunk_tokens=None, **formula):
    return ops.linear_cross_entropy.backward(*arrays, make_options("test", **formula), reduction, chunk_tokens)


def _linear_divergence(*arrays, reduction="mean", chunk_tokens=None, **formula):
    return ops.linear_divergence.backward(*arrays, make_divergence_options(**formula), reduction, chunk_tokens)


def _distil(*arrays, **options):
    return fusedops.linear_divergence(*arrays[:5], bias=arrays[5], teacher_bias=arrays[6], **options)


# Each takes the incoming gradients, the inputs and the public function's options, and returns the inputs' gradients.
BACKWARD = {
    "swiglu": ops.swiglu.backward,
    "gated_activation": ops.gated_activation.backward,
    "packed_gated_activation": ops.gated_activation.backward_packed,
    "rope": lambda dq, dk, q, k, cos, sin: ops.rope.backward(dq, dk, cos, sin),
    "norm_rope": ops.norm_rope.backward,
    "rms_norm": ops.rms_norm.backward,
    "add_rms_norm": _add_rms_norm,
    "layer_norm": ops.layer_norm.backward,
    "poly_norm": ops.poly_norm.backward,
    "attention": _attention,
    "causal_conv1d": ops.causal_conv1d.backward,
    "gated_delta_rule": ops.gated_delta_rule.backward,
    "gated_mlp": ops.gated_mlp.backward,
    "packed_gated_mlp": ops.gated_mlp.backward_packed,
    "grouped_linear": lambda *arrays: ops.grouped_linear.backward(*arrays[:-1]),
    "moe_experts": _with_biases(ops.moe_experts.backward),
    "cross_entropy": _cross_entropy,
    "linear_cross_entropy": _linear_cross_entropy,
    "linear_divergence": _linear_divergence,
    "token_log_probs": lambda *arrays, return_entropy: ops.token_log_probs.backward(*arrays),
}
FORWARD = {name: getattr(fusedops, name) for name in BACKWARD} | {
    "moe_experts": _with_biases(fusedops.moe_experts),
    "linear_divergence": _distil,
    "attention": lambda *arrays, **mask: fusedops.attention(*arrays[:3], sinks=arrays[3], cu_seqlens=arrays[4], **mask),
}


def step(name, inputs, grads, options):
    """The outputs, and then the gradients."""
    results = FORWARD[name](*inputs, **options), BACKWARD[name](*grads, *inputs, **options)
    return [array for each in results for array in (each if isinstance(each, tuple) else (each,))]


def step_on(library, name, inputs, grads, options):
    """`step` from and to NumPy arrays. It checks that nothing it was given is written to."""
    given = [list(map(partial(give, library), each)) for each in (inputs, grads)]
    results = [take(library, array) for array in step(name, *given, options)]
    for array, original in zip(given[0] + given[1], inputs + grads, strict=True):
        assert take(library, array).tobytes() == original.tobytes()
    return results
