"""What each config needs besides small sizes, by its `model_type`: to be valid, or to have all its kinds of block."""

from .models import TRANSFORMERS_4, VOCAB

DERIVED = object()  # The config is left to work it out.

IMAGE_TOKEN = VOCAB - 1
VISION_START = VOCAB - 2


def _rope(**parameters):
    if TRANSFORMERS_4:
        return {"rope_scaling": {"rope_type": "default", **parameters}}
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, **parameters}}


_BOTH_ATTENTIONS = ["sliding_attention", "full_attention"]
_HEADS = {"head_dim": 16, "num_key_value_heads": 2}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1, "n_group": 1, "topk_group": 1}
_SECOND_ATTENDS = {"attn_layer_period": 2, "attn_layer_offset": 1}
_GEMMA4 = {"global_head_dim": 32, "per_layer_config": DERIVED}
_DRAFT = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 2}
_QWEN_VL = {"image_token_id": IMAGE_TOKEN, "vision_start_token_id": VISION_START}
_QWEN3_VL = _QWEN_VL | {"vision_config": {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}}
_SECTIONS = _rope(mrope_section=[2, 3, 3])
_IMAGE = {"image_token_index": IMAGE_TOKEN}

CHANGES = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"clip_qkv": 8.0, "rope_theta": 1e4}},
    "deepseek_v2": _EXPERTS,
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": 8, "head_dim": 24},
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n": {
        "vision_config": {"model_type": "siglip_vision_model", "vocab_offset": VOCAB, "rms_norm_eps": 1e-6}
        | {"vocab_size": 8},  # Its own tower needs timm.
        "audio_config": {"conf_num_hidden_layers": 1, "vocab_offset": VOCAB + 8},
    },
    # At its own 95%, so few units of a tiny MLP fire that the norm after it magnifies fp32's rounding.
    "gemma3n_text": {
        "num_hidden_layers": 2,
        "layer_types": _BOTH_ATTENTIONS,
        "activation_sparsity_pattern": [0.5, 0.0],
    },
    "gemma4_assistant": {"text_config": {"model_type": "gemma4_text", "enable_moe_block": False, **_DRAFT}},
    "gemma4_unified_assistant": {"text_config": {"model_type": "gemma4_unified_text", **_DRAFT}},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 24},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope"},
    "hunyuan_v1_dense": _HEADS,
    "hunyuan_v1_moe": _HEADS,
    "jamba": _SECOND_ATTENDS | {"use_mamba_kernels": False},
    "inkling2_loop_text": {"loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_num_passes": 2}
    | {"num_hidden_layers": 4, "layer_types": DERIVED, "n_layers_per_attn_res_block": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "ministral": _HEADS,
    "mllama_text_model": {"cross_attention_layers": [1]} | _rope(),
    "nemotron": _HEADS,
    # This is also the margin within which a second score gives the router a gradient. With a narrow one, a single
    # rounding decides whether there is any.
    "phimoe": {"router_jitter_noise": 0.5},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
    | {"indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [3, 4], "attn_layers": ["local", "local"]}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},  # It seeds its dropout at random.
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 4, "layers_block_type": DERIVED, "attn_layer_period": 1, "attn_layer_offset": 0}
    | {"use_mamba_kernels": False},
    "zamba2": {"use_mem_rope": True},
    "zaya": {"num_experts_per_tok": 1},
    # Vision-language models
    "gemma3": _IMAGE | {"mm_tokens_per_image": 4},
    "idefics3": {"image_token_id": IMAGE_TOKEN},
    "llama4": _IMAGE
    | {
        "vision_config": {"intermediate_size": 256, "projector_input_dim": 64, "projector_output_dim": 64}
        | {"vision_output_dim": 64}
    },
    "llava": _IMAGE | {"vision_config": {"patch_size": 8}},
    "mistral3": _IMAGE,
    "paligemma": _IMAGE | {"vision_config": {"patch_size": 8}},
    "qwen2_5_vl": _QWEN_VL | {"vision_config": {"fullatt_block_indexes": [1]}},
    "qwen2_5_vl_text": _SECTIONS,
    "qwen2_vl": _QWEN_VL,
    "qwen2_vl_text": _SECTIONS,
    "qwen3_5": _QWEN_VL,
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_vl_moe_text": _SECTIONS,
    "qwen3_vl_text": _SECTIONS,
}

if TRANSFORMERS_4:
    CHANGES["apertus"] = {"hidden_act": "relu2"}  # Its own cannot be built on the meta device.
    CHANGES["dbrx"] = {"attn_config": {"is_decoder": DERIVED}, "ffn_config": {"is_decoder": DERIVED}}
    CHANGES["phi4_multimodal"] = {"vision_config": {"num_hidden_layers": 1}, "audio_config": {"num_blocks": 1}}
