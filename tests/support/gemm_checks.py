"""References for the raw matrix kernels, and `check_call`, which holds a call against them.

A reference takes a `precision` and the call's arguments, and returns for each output its values and which rows are
written. It runs three times: as eager PyTorch would, in float64, and on magnitudes for the accuracy test's terms.
"""

import itertools

import torch
import torch.nn.functional as F

from fusedops import _C
from tests.support import references
from tests.support.accuracy import assert_accurate, assert_same_bits

GEMM_KERNELS = (
    "grouped_gemm",
    "grouped_weight_gradient",
    "grouped_bias_gradient",
    "grouped_gate_forward",
    "grouped_gate_backward",
    "dense_gemm",
)
UPDATED_KERNELS = ("grouped_gemm", "grouped_gate_forward", "grouped_gate_backward")
ALL = slice(None)


class Eager:
    def given(self, tensor):
        return tensor

    def linear(self, tensor):
        """For what a result is linear in."""
        return self.given(tensor)

    def rounded(self, tensor, dtype):
        return tensor.to(dtype)

    def product(self, a, b):
        """In fp32, not yet rounded. On the GPU, 16-bit operands go to the tensor cores."""
        if a.is_cuda and a.dtype != torch.float32 and a.numel() and b.numel():
            return torch.mm(a.contiguous(), b.contiguous(), out_dtype=torch.float32)
        return a.float() @ b.float()


class Exact(Eager):
    def given(self, tensor):
        return tensor.double()

    def rounded(self, tensor, dtype):
        return tensor

    def product(self, a, b):
        return a @ b


class Terms(Exact):
    def linear(self, tensor):
        return tensor.double().abs()


def _inside(index, matrix):
    return (index >= 0) & (index < len(matrix))


def _groups(offsets, rows):
    ends = [rows] if offsets is None else offsets.tolist()
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def _with_groups(tensor, rank):
    return tensor if tensor.ndim == rank else tensor[None]


def _grouped(precision, x, weight, offsets, bias, gather):
    """Only the rows of the groups."""
    dtype, x = x.dtype, precision.linear(references.gathered(x, gather))
    weight = precision.linear(_with_groups(weight, 3))
    bias = None if bias is None else precision.linear(_with_groups(bias, 2))
    parts = [x.new_empty(0, weight.shape[1])]
    for group, rows in enumerate(_groups(offsets, len(x))):
        if rows.stop > rows.start:
            part = precision.product(x[rows], weight[group].T)
            parts.append(part if bias is None else part + bias[group])
    return precision.rounded(torch.cat(parts), dtype)


def _updated(precision, values, offsets, low, low_weight):
    return values if low is None else values + _grouped(precision, low, low_weight, offsets, None, None)


def grouped_gemm(precision, x, weight, offsets, bias, gather, scatter, low, low_weight, y, zero_rest, **settings):
    values = _updated(precision, _grouped(precision, x, weight, offsets, bias, gather), offsets, low, low_weight)
    if zero_rest:
        values = F.pad(values, (0, 0, 0, len(y if scatter is None else scatter) - len(values)))
    if scatter is None:
        return {"y": (values, slice(len(values)))}
    scatter = scatter[: len(values)].long()
    return {"y": (values[_inside(scatter, y)], scatter[_inside(scatter, y)])}


def _sums(precision, parts, like, before=None):
    total = torch.stack(parts).reshape(like.shape) if parts else precision.given(like)
    return precision.rounded(total if before is None else total + precision.linear(before), like.dtype), ALL


def grouped_weight_gradient(precision, dy, x, offsets, dy_gather, x_gather, dweight, accumulate, **settings):
    dy, x = precision.linear(references.gathered(dy, dy_gather)), precision.linear(references.gathered(x, x_gather))
    parts = [precision.product(dy[rows].T, x[rows]) for rows in _groups(offsets, len(x))]
    return {"dweight": _sums(precision, parts, dweight, dweight if accumulate else None)}


def grouped_bias_gradient(precision, dy, offsets, gather, scales, dbias):
    dy = precision.linear(references.gathered(dy, gather).float())
    dy = dy if scales is None else dy * precision.linear(scales)[:, None]
    return {"dbias": _sums(precision, [dy[rows].sum(0) for rows in _groups(offsets, len(dy))], dbias)}


def _gate(pre, activation, layout, limit, up_offset, **settings):
    return references.gated_hidden(pre, activation, layout, limit, up_offset)


def grouped_gate_forward(precision, x, weight, up_weight, offsets, bias, gather, low, low_weight, pre, hidden, **gate):
    if up_weight is not None:
        weight = torch.cat((_with_groups(weight, 3), _with_groups(up_weight, 3)), dim=1)
    values = _updated(precision, _grouped(precision, x, weight, offsets, bias, gather), offsets, low, low_weight)
    rows = slice(len(values))
    # Backward makes hidden again from the stored pre, so that is what it must agree with.
    return {"pre": (values, rows), "hidden": (precision.linear(_gate(precision.given(pre[rows]), **gate)), rows)}


def grouped_gate_backward(
    precision, dy, weight, offsets, gather, low, low_weight, pre, scales, dpre, scaled_hidden, dscales, **gate
):
    dh = _updated(precision, _grouped(precision, dy, weight, offsets, None, gather), offsets, low, low_weight)
    rows = slice(len(dh))
    scales = 1.0 if scales is None else precision.linear(scales[rows, None])
    leaf = precision.given(pre[rows]).detach().requires_grad_()
    hidden = _gate(leaf, **gate)
    (gradient,) = torch.autograd.grad(hidden, leaf, precision.rounded(dh * scales, pre.dtype))
    hidden = precision.linear(hidden.detach())
    products = F.pad(references.widen(dh) * hidden, (0, -dh.shape[1] % 128))
    return {
        "dpre": (precision.linear(gradient), rows),
        "scaled_hidden": (precision.rounded(hidden * scales, pre.dtype), rows),
        "dscales": (products.view(len(dh), products.shape[1] // 128, 128).sum(2), rows),
    }


def dense_gemm(precision, x, weight, bias, y, accumulate, **settings):
    values = precision.product(precision.linear(x), precision.linear(weight).T)
    values = values if bias is None else values + precision.linear(bias)
    return {"y": _sums(precision, [values], y, y if accumulate else None)}


def lora_gemm(precision, x, weight, bias, low, low_weight, **settings):
    return {"y": (_updated(precision, _grouped(precision, x, weight, None, bias, None), None, low, low_weight), ALL)}


def outputs_of(kernel, call):
    names = [name for name, role, *_ in _C.KERNELS[kernel] if role.endswith("out") and name != "workspace"]
    return {name: call[name] for name in names if call[name] is not None}


def launch(kernel, call):
    getattr(_C, kernel)(*(call[name] for name, *_ in _C.KERNELS[kernel]))
    return outputs_of(kernel, call)


def _memory(tensor):
    """All of a tensor's storage, as integers."""
    integer = {2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return torch.empty(0, dtype=integer, device=tensor.device).set_(tensor.untyped_storage())


def _view_like(memory, tensor):
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def memories_of(call):
    return {name: _memory(value).clone() for name, value in call.items() if torch.is_tensor(value)}


def assert_only_written(call, memories, written):
    """Since `memories_of`, nothing has changed in or around any array but the rows that `written` names."""
    for name, before in memories.items():
        after = _memory(call[name])
        if name in written or name == "workspace":
            rows = written.get(name, ALL)
            _view_like(before, call[name])[rows] = _view_like(after, call[name])[rows]
        assert torch.equal(after, before), f"{name} was written where it should not be"


def check_call(kernel, call, *, references_on=None):
    """The outputs meet the accuracy test, and nothing else is written. Returns them."""
    for name, value in call.items():  # pytest shows this on failure.
        print(name, (value.dtype, *value.shape, value.stride()) if torch.is_tensor(value) else value)
    memories = memories_of(call)
    added_to = {name: tensor.clone() for name, tensor in outputs_of(kernel, call).items() if call.get("accumulate")}
    outputs = launch(kernel, call)

    given = {name: v.to(references_on) if torch.is_tensor(v) else v for name, v in (call | added_to).items()}
    eager, exact, terms = (globals()[kernel](precision, **given) for precision in (Eager(), Exact(), Terms()))
    written = {name: exact[name][1] for name in outputs}
    for name, rows in written.items():
        ours = outputs[name].to(references_on)[rows]
        assert ours.isfinite().all(), f"{name} has {(~ours.isfinite()).sum().item()} values that are not finite"
        assert_accurate(ours, eager[name][0], exact[name][0], terms[name][0], name=name)
    assert_only_written(call, memories, written)
    return outputs


def assert_same_outputs(ours, expected, rows=ALL):
    for name in expected:
        assert_same_bits(ours[name][rows], expected[name][rows], name=name)
