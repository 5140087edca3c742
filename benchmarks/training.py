"""A whole training step of a Hugging Face model, as each contender runs it.

The contenders are skeletons around one set of parameters and one optimizer. That lets them take turns on a card that
has room for only one of them.
"""

import sys
from unittest import mock

import torch

import fusedops
from benchmarks.building import holding, liger_tunes_experts

LEARNING_RATE = 1e-12  # Too small to move a bf16 weight: every step has the same loss and the same routing.
LORA_RANK = 16


class Workload:
    """Random bf16 weights, a batch of random tokens, and fused AdamW. `config` overrides the model type's defaults."""

    def __init__(self, device, tokens, *, batch, lora=False, optimizes=True, **config):
        self.config, self.lora = config, lora
        with torch.device("meta"):
            shapes = dict(self._skeleton(config).named_parameters(remove_duplicate=False))
        filled = {each: _random_like(each, device) for each in dict.fromkeys(shapes.values())}  # Tied ones stay tied.
        self.parameters = {name: filled[each] for name, each in shapes.items()}
        self.trained = [each for each in filled.values() if each.requires_grad]
        self.ids = torch.randint(config["vocab_size"], (batch, tokens // batch), device=device)
        self.optimizer = None
        if optimizes and device != "meta":
            self._start()

    def _skeleton(self, config):
        import transformers

        config = transformers.AutoConfig.for_model(**config)  # Its own copy, since patches write to it.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
        if not self.lora:
            return model
        import peft

        model.gradient_checkpointing_enable()
        adapters = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        return peft.get_peft_model(model, adapters)

    def _start(self):
        """Pay what PyTorch needs once (AdamW's state, library handles, attention plans), so that no contender does."""
        self.optimizer = torch.optim.AdamW(self.trained, LEARNING_RATE, fused=True)
        for each in self.trained:
            each.grad = torch.zeros_like(each)
        self.optimizer.step()  # Before any activation, or the state would pin their freed blocks.
        _causal_lm(self.model()).model(self.ids, use_cache=False).last_hidden_state.mean().backward()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()

    def model(self):
        """A new stock model that holds the shared parameters."""
        model = holding(self.parameters, self._skeleton, self.config)
        body = _causal_lm(model).model
        body.rotary_emb = type(body.rotary_emb)(body.config).to(self.ids.device)  # The only module with buffers.
        return model.train()

    def step(self, model):
        try:
            loss = model(input_ids=self.ids, labels=self.ids, use_cache=False).loss
            loss.backward()
            if self.optimizer is not None:
                self.optimizer.step()
        finally:  # A contender that fails must leave no gradients to the next.
            for each in self.trained:
                each.grad = None
        return loss.detach()


def _random_like(shape, device):
    values = torch.empty_like(shape, device=device)
    return torch.nn.Parameter(values.normal_(0, 0.02) if values.dim() > 1 else values.fill_(1), shape.requires_grad)


def _causal_lm(model):
    return model.get_base_model() if hasattr(model, "peft_config") else model


def _stepping(model):
    return lambda workload: workload.step(model)


def stock(workload):
    return _stepping(workload.model())


def patched(workload, **options):
    model = workload.model()
    report = fusedops.patch(model, **options)

    def review():
        fell_back = any(tally.fell_back for tally in report.calls.values())
        if report.left or fell_back or report.logits_built or not report.calls["loss"].fused:
            raise RuntimeError(f"not everything ran fused. {report}")

    step = _stepping(model)
    step.review = review
    return step


def compiled(workload, **options):
    """Each decoder layer and the loss function. A checkpoint is inside its layer's graph, which recomputes least."""
    model = workload.model()
    causal_lm, counters = _causal_lm(model), torch._dynamo.utils.counters
    counters.clear()
    layers = causal_lm.model.layers
    for index, layer in enumerate(layers):
        layers[index] = torch.compile(layer, dynamic=False, **options)
    causal_lm.loss_function = torch.compile(causal_lm.loss_function, dynamic=False, **options)

    def review():
        cache = "cold" if counters["inductor"]["fxgraph_cache_miss"] else "warm"
        return f"{counters['stats']['unique_graphs']} graphs, {cache} disk cache"

    step = _stepping(model)
    step.review = review
    return step


def with_liger(workload):
    """Liger also replaces globals of the model's source file. Those are in place only during its own steps."""
    from liger_kernel.transformers import _apply_liger_kernel_to_instance

    model = workload.model()
    causal_lm = _causal_lm(model)
    source = sys.modules[type(causal_lm).__module__]
    stock_globals = dict(vars(source))
    try:
        _apply_liger_kernel_to_instance(causal_lm, fused_linear_cross_entropy=True)
        replaced = {name: value for name, value in vars(source).items() if value is not stock_globals.get(name)}
    finally:
        vars(source).update(stock_globals)

    step = mock.patch.multiple(source, **replaced)(_stepping(model))
    if "num_experts" in workload.config:
        step.review = lambda: "experts tuned" if liger_tunes_experts() else "experts not tuned"
    return step
