"""FP8 in a layer of your own.

`ScaledModule` gives a module a `Scaling` as `self.scaling`, and saves it in the state_dict. Call its `begin` once in
every forward, with FP8 on or off: that is what tells a checkpoint's recomputation from a new call.
"""

import torch

import fusedops
from fusedops import fp8


class Experts(fp8.ScaledModule):
    def __init__(self, experts: int, inputs: int, outputs: int) -> None:
        super().__init__(gemms=experts)
        self.weight = torch.nn.Parameter(0.02 * torch.randn(experts, outputs, inputs))

    def forward(self, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        call = self.scaling.begin(x)  # None if FP8 is off
        if call is None:
            return fusedops.grouped_linear(x, self.weight, offsets)
        return fp8.fp8_linear(x, [self.weight], None, offsets, call)


if __name__ == "__main__":
    experts = Experts(2, 64, 128).bfloat16()
    with fp8.fp8_autocast():
        experts(torch.randn(32, 64, dtype=torch.bfloat16), torch.tensor([20, 32])).sum().backward()
    print(list(experts.state_dict()["fp8.scales"].shape))  # input, weight and gradient, for each expert
