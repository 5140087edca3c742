"""Running transformers' and TRL's trainers on tiny models, and what to compare afterwards."""

import contextlib
import os
from unittest import mock

import accelerate
import tokenizers
import torch
import transformers

from .models import VOCAB, assert_attention_ran, gradients, tokens


@contextlib.contextmanager
def isolated():
    """Trainers leave their device and precision in globals and the environment, and may turn TF32 on."""
    try:
        with (
            mock.patch.dict(os.environ),
            mock.patch("transformers.training_args.is_torch_tf32_available", lambda: False),
            mock.patch.object(type(torch.backends.cuda.matmul), "__setattr__", lambda *_: None),
        ):
            yield
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
        accelerate.state.GradientState._reset_state()
        torch.compiler.reset()


def arguments(folder, device, **changes):
    """Two steps of two batches. Adam would magnify the rounding of gradients that are nearly zero."""
    return {
        **{"output_dir": str(folder), "use_cpu": device == "cpu", "report_to": [], "disable_tqdm": True},
        **{"per_device_train_batch_size": 2, "per_device_eval_batch_size": 4, "gradient_accumulation_steps": 2},
        **{"max_steps": 2, "optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0.0, "logging_steps": 1},
        **{"save_strategy": "no", "bf16": False, "gradient_checkpointing": False, "dataloader_pin_memory": False},
        **changes,
    }


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{i}>": i for i in range(VOCAB)}, "<0>"))
    special = {"pad_token": "<0>", "bos_token": "<1>", "eos_token": "<2>"}
    words.add_tokens([f"<{i}>" for i in range(3, VOCAB)])  # so that a text is split at them
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special)


def examples(model):
    """Eight, with different numbers of labels, of which the model gets about half right."""
    ids = tokens(shape=(8, 12))
    with torch.no_grad():
        predicted = model(ids.to(model.device)).logits.argmax(-1).roll(1, 1).cpu()
    labels = torch.where(ids % 2 == 0, predicted, ids)
    for index, row in enumerate(labels):
        row[:index] = -100
    return [{"input_ids": a, "labels": b} for a, b in zip(ids.tolist(), labels.tolist(), strict=True)]


class Recorder(transformers.TrainerCallback):
    """Each step's gradients and logged values, by name."""

    LOGGED = ("loss", "entropy", "mean_token_accuracy", "aux_loss")

    def __init__(self):
        self.results = {}

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.results |= {(state.global_step + 1, name): each.clone() for name, each in gradients(model).items()}

    def on_log(self, args, state, control, logs, **_):
        for name, value in logs.items():
            if name.removeprefix("eval_") in self.LOGGED:
                self.results[state.global_step, name] = torch.tensor(float(value))


def recorded(trainer, **options):
    """Trains, then evaluates."""
    trainer.add_callback(recorder := Recorder())
    trainer.train(**options)
    trainer.evaluate()
    return recorder.results


@contextlib.contextmanager
def recorded_graphs():
    """Whatever back end a trainer asks for, graphs run as they are. Yields a list that receives their code."""
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append("".join(each.code for each in graph.modules() if isinstance(each, torch.fx.GraphModule)))
        return graph.forward

    with mock.patch("torch.compile", lambda model, **options: compile_(model, **{**options, "backend": backend})):
        yield graphs


def assert_ran_fused(report, kinds=("mlp", "rope", "norm", "loss")):
    """For runs in which checkpointing or generation sets the number of calls."""
    for kind in kinds:
        assert report.calls[kind].fused, f"no {kind} ran fused\n{report}"
    assert not any(counter.fell_back for kind, counter in report.calls.items() if kind != "attention"), report
    assert_attention_ran(report)
