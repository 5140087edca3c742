"""A tiny model of any class, from its default config with every size made small."""

import torch
import transformers

from .config_changes import CHANGES, DERIVED, VISION_START
from .models import TRANSFORMERS_4, VOCAB

MOST_PARAMETERS = 4_000_000
MOST_LAYERS = 4

# The value, and the attributes that get it.
_SIZES = [
    (VOCAB, "vocab_size decoder_vocab_size vocab_size_per_layer_input audio_vocab_size encoder_hash_byte_group_vocab"),
    (VOCAB, "pronunciation_vocab_size shape_vocab_size ngram_vocab_size_base"),
    (VISION_START, "unpadded_vocab_size"),
    (64, "hidden_size d_model n_embd emb_dim embed_dim embedding_dim embedding_size word_embed_proj_dim lru_width"),
    (64, "input_embedding_size output_embedding_size hidden_size_global out_hidden_size projection_dim ple_embed_dim"),
    (64, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length"),
    (80, "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim"),
    (80, "encoder_ffn_dim d_inner dff dim_ff feed_forward_size mlp_dim first_dense_intermediate_size"),
    (2, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks depth"),
    (2, "num_decoder_layers num_encoder_layers num_layers_per_stack"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads"),
    (4, "num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (16, "head_dim d_head dim_head kv_channels attention_head_size swa_head_dim global_head_dim"),
    (8, "sliding_window sliding_window_size attention_chunk_size attention_window_size rotary_dim"),
    # Latent and sparse attention
    (16, "q_lora_rank kv_lora_rank o_lora_rank qk_rope_head_dim v_head_dim"),
    (8, "qk_nope_head_dim"),
    (32, "index_head_dim"),
    (2, "index_n_heads index_num_heads o_groups"),
    # Experts
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk moe_top_k zero_expert_num"),
    (1, "n_group num_expert_group topk_group first_k_dense_replace"),
    (24, "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size shared_intermediate_size"),
    (24, "moe_shared_expert_intermediate_size shared_experts_intermediate_size router_hidden_size"),
    # State spaces and linear attention, whose defaults take gigabytes in a forward pass
    (8, "state_size ssm_state_size mamba_d_state chunk_size mamba_chunk_size time_step_rank mamba_dt_rank"),
    (8, "mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (4, "linear_num_heads linear_num_value_heads"),
    (2, "linear_num_key_heads n_groups"),
    # Others
    (16, "hidden_size_per_layer_input laurel_rank adapter_rank hc_lowrank pronunciation_embed_dim shape_embed_dim"),
    (16, "image_size"),
    (4, "patch_size"),
    (0, "pad_token_id num_kv_shared_layers"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
    (0.1, "initializer_range"),  # large enough for attention to depend on positions
    (True, "is_decoder"),
]
SIZES = {name: value for value, names in _SIZES for name in names.split()}


def tiny_model(model_class):
    """In fp32 on the CPU, in training mode. It is first weighed on the meta device."""
    with torch.device("meta"):
        outline = model_class._from_config(_shrink(model_class.config_class, {}))
    size = sum(each.numel() for each in (*outline.parameters(), *outline.buffers()))
    if size > MOST_PARAMETERS:
        largest, _ = max(outline.state_dict().items(), key=lambda item: item[1].numel())
        raise MemoryError(f"it still has {size:,} parameters, most of all in {largest}")
    torch.manual_seed(0)
    model = model_class._from_config(_shrink(model_class.config_class, {})).float()
    with torch.no_grad():
        for parameter in model.parameters():
            # Initial ones or zeros would hide a weight that is misapplied, or a whole branch.
            if parameter.is_floating_point() and parameter.numel() and parameter.min() == parameter.max():
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.train()


def _shrink(config_class, changes):
    changes = CHANGES.get(config_class.model_type, {}) | changes
    own = {name: dict(changes.pop(name, {})) for name in config_class.sub_configs}
    # A part with a `model_type` takes the place of the default one.
    chosen = {
        name: _shrink(transformers.CONFIG_MAPPING[part.pop("model_type")], part)
        for name, part in own.items()
        if "model_type" in part
    }
    accepted = {name: chosen[name] for name in chosen if config_class.sub_configs[name] is transformers.AutoConfig}
    default = config_class(**accepted)
    settings = {name: SIZES[name] for name, value in vars(default).items() if name in SIZES and value is not None}
    settings = _one_layer_of_each_kind(default, settings) | accepted
    if "kv_lora_rank" in settings:  # Latent attention has a key for every head.
        settings["num_key_value_heads"] = SIZES["num_attention_heads"]
    for name in own.keys() - chosen.keys():
        if (part := getattr(default, name, None)) is not None or own[name]:
            part = _shrink(config_class.sub_configs[name] if part is None else type(part), own[name])
            # In transformers 4, not every config takes its parts as objects.
            settings[name] = part.to_dict() if TRANSFORMERS_4 and config_class.model_type != "dbrx" else part
    config = config_class(**{name: value for name, value in (settings | changes).items() if value is not DERIVED})
    vars(config).update(chosen)
    return config


def _one_layer_of_each_kind(default, settings):
    """Hybrid models list something for each layer, and their first two layers may be alike."""
    count = vars(default).get("num_hidden_layers")
    lists = {name: each for name, each in vars(default).items() if isinstance(each, list) and len(each) == count}
    lists = {name: each for name, each in lists.items() if name not in SIZES and each != list(range(count))}
    if not lists:
        return settings
    kinds = list(zip(*lists.values(), strict=True))
    layers = [layer for layer, kind in enumerate(kinds) if kinds.index(kind) == layer][:MOST_LAYERS]
    layers = layers if len(layers) > 1 else [0, 0]
    return settings | {"num_hidden_layers": len(layers)} | {name: [lists[name][at] for at in layers] for name in lists}
