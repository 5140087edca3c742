"""`patch(trainer, optimizer=True)`."""

import copy

import accelerate
import pytest
import torch
import transformers

import fusedops
from fusedops.hf import PatchError
from fusedops.optim import AdamW
from tests.support.accuracy import assert_same_results
from tests.support.optimizers import assert_same_training

from .models import assert_same, small
from .test_trainer_patch import _isolated, trainer  # noqa: F401
from .trainers import examples

# So large an eps keeps Adam from magnifying the rounding of gradients that are nearly zero.
SETTINGS = {"adam_beta1": 0.5, "adam_beta2": 0.7, "adam_epsilon": 1e-2, "weight_decay": 0.3, "max_grad_norm": 0.5}


def test_it_trains_as_with_torchs_adamw(device, tmp_path):
    rows, results = examples(model := small(device=device)), []
    for selected in (False, True):
        ours = trainer(copy.deepcopy(model), rows, tmp_path, optim="adamw_torch", **SETTINGS)
        fusedops.patch(ours, optimizer=selected)
        ours.train()
        assert isinstance(ours.optimizer.optimizer, AdamW) == selected and ours.optimizer_cls_and_kwargs is None
        results.append(ours.model.state_dict())
    assert_same(*results)


def test_it_resumes_in_8_bits_with_the_same_bits(device, tmp_path):
    rows, trainers = examples(model := small(device=device).bfloat16()), []
    for checkpoint in (None, str(tmp_path / "checkpoint-1")):
        ours = trainer(copy.deepcopy(model), rows, tmp_path, optim="adamw_8bit", save_strategy="steps", save_steps=1)
        fusedops.patch(ours, optimizer=True)
        ours.train(resume_from_checkpoint=checkpoint)
        trainers.append(ours)
    assert any("codes" in state for state in ours.optimizer.state.values())
    assert_same_training(*(each.optimizer for each in trainers))
    assert_same_results(*(each.model.state_dict() for each in trainers))


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_an_overflow_holds_the_schedule_back_as_with_torchs_adamw(optim, tmp_path):
    rows, skipped = examples(model := small()), []
    for selected in (False, True):
        fusedops.patch(ours := trainer(copy.deepcopy(model), rows, tmp_path, optim=optim), optimizer=selected)
        scaler = torch.amp.GradScaler("cpu")
        optimizer = accelerate.optimizer.AcceleratedOptimizer(ours.create_optimizer(), scaler=scaler)
        scaler.scale(ours.model.lm_head.weight.sum() * torch.inf).backward()
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
    assert skipped[0] == skipped[1]


class WithItsOwn(transformers.Trainer):
    def create_optimizer(self, *args):
        self.optimizer = torch.optim.SGD(self.model.parameters())
        return self.optimizer


def test_what_it_cannot_stand_for_is_refused(tmp_path):
    rows = examples(model := small())
    with pytest.raises(TypeError, match="needs a Trainer"):
        fusedops.patch(model, optimizer=True)
    with pytest.raises(PatchError, match="`optim` is 'sgd'"):
        fusedops.patch(trainer(model, rows, tmp_path), optimizer=True)
    for change, cause in (({"is_deepspeed_enabled": True}, "DeepSpeed"), ({"optimizer": object()}, "of its own")):
        vars(ours := trainer(model, rows, tmp_path, optim="adamw_torch")).update(change)
        with pytest.raises(PatchError, match=cause):
            fusedops.patch(ours, optimizer=True)
    fusedops.patch(ours := trainer(model, rows, tmp_path, WithItsOwn, optim="adamw_torch"), optimizer=True)
    with pytest.raises(PatchError, match=r"of its own.*SGD"):
        ours.train()
