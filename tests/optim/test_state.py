"""Saving and loading the optimizer's state. tests/data/adamw_v1.pt is `released()`, at format version 1."""

import copy
import io
from pathlib import Path

import pytest
import torch

from fusedops.optim import AdamW
from tests.support.accuracy import assert_same_bits, assert_same_results
from tests.support.optimizers import (
    FORMS,
    assert_same_training,
    master,
    moments,
    parameters,
    parameters_of,
    snapshot,
    train,
)


def twin_of(optimizer, kind=AdamW, **options):
    return kind([torch.nn.Parameter(each.detach().clone()) for each in parameters_of(optimizer)], **options)


def released():
    return train(AdamW(parameters("cpu", torch.bfloat16, [(3,), (2, 32), (3, 11)]), state_bits=8), range(3))


@pytest.mark.parametrize(("dtype", "bits"), FORMS.values(), ids=FORMS)
def test_a_run_resumes_with_the_same_bits(device, dtype, bits):
    unbroken = train(AdamW(parameters(device, dtype), 1e-4, max_grad_norm=1.0, state_bits=bits), range(2))
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    from_file, direct = twin_of(unbroken, state_bits=bits), twin_of(unbroken, state_bits=bits)
    from_file.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    direct.load_state_dict(unbroken.state_dict())
    copied = copy.deepcopy(unbroken)
    train(unbroken, (2, 3))
    for resumed in (from_file, direct, copied):
        assert_same_training(train(resumed, (2, 3)), unbroken)


def test_a_group_that_is_added_after_loading_clips_with_the_others():
    ours = twin_of(saved := AdamW(parameters("cpu"), max_grad_norm=1.0))
    ours.load_state_dict(saved.state_dict())
    ours.add_param_group({"params": parameters("cpu")})
    assert ours.param_groups[1]["max_grad_norm"] == 1.0


def test_version_1_still_loads(device):
    saved = torch.load(Path(__file__).parents[1] / "data" / "adamw_v1.pt", weights_only=True)
    weights = [torch.nn.Parameter(each.detach().to(device)) for each in parameters_of(released())]
    (ours := AdamW(weights)).load_state_dict(saved)
    for weight, state in zip(weights, saved["state"].values(), strict=True):
        torch.testing.assert_close(
            moments(ours.state[weight]), moments(state), atol=1e-9, rtol=1e-6, check_device=False
        )
        assert ours.state[weight]["step"] == 3 and torch.equal(
            ours.state[weight]["remainder"].cpu(), state["remainder"]
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_torchs_state_loads(device, dtype):
    theirs = train(torch.optim.AdamW(parameters(device, dtype), 3e-3, (0.8, 0.9)), range(2))
    (ours := twin_of(theirs, max_grad_norm=1e4)).load_state_dict(theirs.state_dict())
    wide = torch.optim.AdamW([torch.nn.Parameter(each.detach().float().clone()) for each in parameters_of(theirs)])
    wide.load_state_dict(copy.deepcopy(theirs.state_dict()))
    for weight, expected in zip(*(parameters_of(train(each, [2])) for each in (ours, wide)), strict=True):
        torch.testing.assert_close(master(ours, weight), expected.detach(), atol=1e-8, rtol=1e-6)
    assert ours.grad_norm > 0


def test_state_is_converted_to_the_optimizers_bits(kernel_device):
    plain = train(AdamW(parameters(kernel_device, torch.bfloat16)), range(2))
    (coded := twin_of(plain, state_bits=8)).load_state_dict(plain.state_dict())
    (back := twin_of(plain)).load_state_dict(coded.state_dict())
    before, packed, after = (each.state[parameters_of(each)[-1]] for each in (plain, coded, back))
    assert packed.keys() == {"step", "codes", "scales", "remainder"} and after.keys() == before.keys()
    assert_same_bits(after["remainder"], before["remainder"])
    for exact, rounded, expanded in zip(*map(moments, (before, packed, after)), strict=True):
        assert (rounded - exact).norm() < 0.02 * exact.norm()
        torch.testing.assert_close(expanded, rounded, atol=1e-9, rtol=1e-6)


def test_hooks_see_the_whole_state():
    source, seen = released(), []
    ours = twin_of(source, state_bits=8)
    ours.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["state"][1]["codes"]))
    ours.register_load_state_dict_post_hook(lambda _: seen.append(ours.state[parameters_of(ours)[1]]["codes"]))
    ours.load_state_dict(source.state_dict())
    assert_same_bits(*seen)


SPOILED = {
    "format version 2": lambda saved: saved["param_groups"][0].update(format_version=2),
    "amsgrad": lambda saved: saved["param_groups"][0].update(amsgrad=True),
    "Adam's": lambda saved: saved["param_groups"][0].update(decoupled_weight_decay=False),
    r"groups of \[2\]": lambda saved: saved["param_groups"][0]["params"].pop(),
    "no scales": lambda saved: saved["state"][2].pop("scales"),
    r"codes is torch.uint8 \[11, 3, 2\]": lambda saved: saved["state"][2]["codes"].transpose_(0, 1),
    "remainder is torch.float32": lambda saved: saved["state"][2].update(remainder=torch.zeros(3, 11, 2)),
}


@pytest.mark.parametrize("cause", SPOILED)
def test_bad_state_is_refused_and_changes_nothing(cause):
    SPOILED[cause](saved := copy.deepcopy(released().state_dict()))
    before = snapshot(optimizer := train(released(), [3]))
    with pytest.raises(ValueError, match=cause):
        optimizer.load_state_dict(saved)
    assert_same_results(snapshot(optimizer), before)
