"""What the linear layers share: their parameters, and the way from a call to its GEMMs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.autograd.function import cast_for_gemm
from fusedops.autograd.main_grad import MainGrads
from fusedops.fp8.context import model_init_recipe
from fusedops.fp8.linear import fp8_linear
from fusedops.fp8.parameter import Fp8Tensor
from fusedops.fp8.scaling import ScaledModule
from fusedops.nn.linear_gemm import layer_gemm, offsets_of
from fusedops.nn.parallel import MODES, Group, TensorParallel, size_of

_INITIAL_DEVIATION = 0.023
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

Device = torch.device | str | int | None


def require_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} is {value} but must be at least {least}")


def _parallelism(name: str, mode: str | None, group: Group, size: int, by_sequence: bool) -> TensorParallel | None:
    """None where there is nothing to exchange. As in Transformer Engine, a group's own size overrides `size`."""
    if mode is not None and mode not in MODES:
        raise ValueError(f"{name}: parallel_mode is {mode!r} but must be None, 'column' or 'row'")
    require_count(f"{name}: tp_size", size, 1)
    size = size if group is None else size_of(name, group)
    if mode is None or size == 1:
        return None
    parallel = TensorParallel(name, mode, size, bool(by_sequence))
    if group is not None:
        parallel.join(group)
    return parallel


class LinearBase(ScaledModule):
    """A weight, and a bias or None, for each suffix. Each holds `batch` GEMMs, one below another."""

    _takes_splits = True

    def __init__(
        self,
        suffixes: Sequence[str],
        batch: int,
        in_features: int,
        out_features: int,
        bias: bool,
        params_dtype: torch.dtype | None,
        parallel_mode: str | None,
        device: Device,
        fuse_wgrad_accumulation: bool,
        tp_group: Group,
        tp_size: int,
        sequence_parallel: bool,
    ) -> None:
        name, dtype = type(self).__name__, params_dtype or torch.get_default_dtype()
        require_count(f"{name}: in_features", in_features, 1)
        require_count(f"{name}: out_features", out_features, 1)
        if dtype not in _DTYPES:
            raise TypeError(f"{name}: params_dtype is {dtype} but must be float32, bfloat16 or float16")
        parallel = _parallelism(name, parallel_mode, tp_group, tp_size, sequence_parallel)
        if parallel is not None and parallel_mode == "column":
            out_features = parallel.share("out_features", out_features)
        elif parallel is not None:
            in_features = parallel.share("in_features", in_features)
        super().__init__(len(suffixes) * batch)
        self._parallel, self.parallel_mode = parallel, parallel_mode
        self.in_features, self.out_features = in_features, out_features
        self.use_bias, self.fuse_wgrad_accumulation = bool(bias), fuse_wgrad_accumulation
        self._weight_names = tuple(f"weight{suffix}" for suffix in suffixes)
        self._bias_names = tuple(f"bias{suffix}" for suffix in suffixes)

        rows, recipe = batch * out_features, model_init_recipe()
        for weight_name, bias_name in zip(self._weight_names, self._bias_names, strict=True):
            weight = self._draw(torch.empty(rows, in_features, dtype=dtype, device=device))
            if recipe is not None:
                weight = Fp8Tensor.quantize(weight, gemms=batch, blockwise=recipe.mxfp8())
            self.register_parameter(weight_name, nn.Parameter(weight))
            self.register_parameter(
                bias_name, nn.Parameter(torch.zeros(rows, dtype=dtype, device=device)) if bias else None
            )
        self._mark_shards()

    def _mark_shards(self) -> None:
        """Again wherever torch makes new parameters, which lack the old ones' attributes."""
        if self._parallel is not None:
            weights, biases = ([*map(self._parameters.get, names)] for names in (self._weight_names, self._bias_names))
            self._parallel.mark(weights, biases, self.scaling.gemms // len(weights))

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._mark_shards()
        return self

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self._mark_shards()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_shards()

    @property
    def tp_size(self) -> int:
        """The number of ranks among which the weights are cut."""
        return 1 if self._parallel is None else self._parallel.size

    def set_tensor_parallel_group(self, tp_group: Group) -> None:
        """For a layer that was built with only a `tp_size`, or unpickled."""
        if self._parallel is not None:
            self._parallel.join(tp_group)
            weights = self._named(self._weight_names)
            self._parallel.redraw(weights, self.scaling.gemms // len(weights), _INITIAL_DEVIATION)
        elif self.parallel_mode is not None and tp_group is not None:
            TensorParallel(type(self).__name__, self.parallel_mode, 1, False).join(tp_group)  # to refuse a larger one

    def _draw(self, weight: Tensor) -> Tensor:
        if self._parallel is None:
            return weight.normal_(0, _INITIAL_DEVIATION)
        return self._parallel.draw(weight, weight.shape[0] // self.out_features, _INITIAL_DEVIATION)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        for weight in self._named(self._weight_names):
            self._draw(weight)
        for bias in self._named(self._bias_names):
            bias.zero_()

    def _named(self, names: Sequence[str]) -> list[Tensor]:
        """Those that are not None. Pruning and sharding put other attributes in the parameters' place."""
        own = self._parameters  # Several times quicker than `getattr`.
        found = []
        for name in names:
            if (each := own[name] if name in own else getattr(self, name)) is not None:
                found.append(each)
        return found

    def _forward(self, x: Tensor, m_splits: Any, first: bool | None) -> Tensor:
        weights, biases, parallel = self._named(self._weight_names), self._named(self._bias_names), self._parallel
        if not isinstance(x, Tensor):
            raise TypeError(f"{type(self).__name__}: x must be a tensor, not {type(x).__name__}")
        if not x.ndim or x.shape[-1] != weights[0].shape[-1]:
            raise ValueError(
                f"{type(self).__name__}: x has shape {list(x.shape)} but must be [..., {weights[0].shape[-1]}]"
            )
        call = self.scaling.begin(x, None, None if parallel is None else parallel.group)
        if parallel is not None:
            x = parallel.before(cast_for_gemm(x)[0] if call is None else x)  # Cast first, it is half as much to send.
            biases = list(parallel.biases(biases))
        offsets = offsets_of(x, m_splits, self.scaling.gemms) if self._takes_splits else None
        fused = self.fuse_wgrad_accumulation
        if call is None:
            y = layer_gemm(x, weights, biases, offsets, MainGrads(weights, first) if fused else None)
        else:
            y = fp8_linear(x, weights, biases, offsets, call, is_first_microbatch=first, main_grads=fused)
        return y if parallel is None else parallel.after(y)

    def extra_repr(self) -> str:
        options = ", fuse_wgrad_accumulation=True" if self.fuse_wgrad_accumulation else ""
        if self._parallel is not None:
            options += f", parallel_mode={self.parallel_mode!r}, tp_size={self.tp_size}"
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}{options}"
