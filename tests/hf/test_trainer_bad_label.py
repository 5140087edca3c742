"""A bad label stops transformers' Trainer before its step is taken or saved."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fusedops
from tests.test_bad_indices import assert_stops_on_the_gpu

from .models import VOCAB, losses, small, tokens
from .trainers import arguments, isolated

MESSAGE = rf"linear_cross_entropy: labels\[4\] is -1 but must be in \[0, {VOCAB}\) or be ignore_index, -100"


def trainer_for(folder, device):
    """(trainer, report). It saves every step and keeps two. The fourth of eight has a label of -1."""
    rows = [{"input_ids": ids, "labels": list(ids)} for ids in tokens(shape=(8, 12)).tolist()]
    rows[3]["labels"][5] = -1

    class InOrder(transformers.Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(rows)

    model = small(device=device)
    report = fusedops.patch(model)
    steps = {"max_steps": 8, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    saving = {"save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    settings = transformers.TrainingArguments(**arguments(folder, device, **steps, **saving))
    return InOrder(model, settings, train_dataset=rows), report


def last_saved(folder):
    assert sorted(each.name for each in folder.glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-3"]
    weights = load_file(folder / "checkpoint-3/model.safetensors")
    assert all(each.isfinite().all() for each in weights.values())
    return weights


def test_on_the_cpu(tmp_path):
    with isolated():
        trainer, report = trainer_for(tmp_path, "cpu")
        with pytest.raises(IndexError, match=MESSAGE):
            trainer.train()
    assert losses(report)[0] >= 3
    current = trainer.model.state_dict()
    assert all(torch.equal(current[name], saved) for name, saved in last_saved(tmp_path).items())


@pytest.mark.cuda
def test_on_the_gpu(tmp_path):
    source = f"from {__name__} import trainer_for; trainer_for({str(tmp_path)!r}, 'cuda')[0].train()"
    assert_stops_on_the_gpu(source, MESSAGE)
    last_saved(tmp_path)
