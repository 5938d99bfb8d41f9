"""What the general rules for shrinking a config miss. `...` leaves a field to the config."""

_SLIDING, _FULL, _LINEAR = "sliding_attention", "full_attention", "linear_attention"
_INDEXED = "indexed_attention"


def _layers(*types, name="layer_types"):
    return {name: list(types), "num_hidden_layers": len(types)}


# The later layers read the keys and values of the earlier ones.
_SHARED = _layers(_SLIDING, _FULL, _SLIDING, _FULL) | {"num_kv_shared_layers": 2}
_CONVOLUTIONS = _layers("conv", _FULL, "conv") | {"full_attn_idxs": ...}
_N_GRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "eos_token_id": 3}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}

SPECIAL = {
    "big_bird": {"attention_type": "original_full"},
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": _layers(_SLIDING, _FULL)
    | {"rope_parameters": {_SLIDING: _ROTARY | {"mrope_section": [2, 1, 1]}, _FULL: None}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note_text": {"head_dim": 16, "swa_head_dim": 24, "swa_qk_nope_head_dim": 16}
    | dict.fromkeys(["swa_num_attention_heads", "swa_num_key_value_heads"], 2)
    | dict.fromkeys(["swa_q_lora_rank", "swa_kv_lora_rank", "swa_v_head_dim"], 16),
    "emu3": {
        "vocabulary_map": {"<image>": 3, "<|extra_200|>": 2},
        "vq_config": {"base_channels": 32, "codebook_size": 16},
    },
    "gemma3n_text": _SHARED
    | {"intermediate_size": 48, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _layers(_LINEAR, _FULL),
    "inkling2_loop_text": _layers(*["hybrid_sliding", "hybrid"] * 3)
    | {"n_layers_per_attn_res_block": 2, "loop_layer_index_start": 2, "loop_layer_index_end": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_hidden_layers": 3},
    "kolibri1_1": _layers(_SLIDING, _INDEXED, _SLIDING, _INDEXED)
    | {"index_layers": [1], "kv_source_layers": [0, 1, 2, 1], "head_dim": 16}
    | {"index_pool_size": 24, "index_compression": 4, "index_num_heads": 2}
    | {"index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "mamba2": {"head_dim": 16},
    "minimax_m3_vl_text": _layers(_FULL, _INDEXED) | {"index_n_heads": 2},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "qwen4_exp_text": _N_GRAMS,
    "qwen4_moe_text": _N_GRAMS,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds_dim": (8, 24), "axial_pos_shape": (8, 16)},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _layers(_LINEAR, "hybrid", _LINEAR, "hybrid", name="layers_block_type"),
    "zaya": _layers("hybrid", "hybrid_sliding") | {"num_experts_per_tok": 1},
}

# BigBird's sparse attention looks ahead, so transformers itself leaves it out when it generates.
# Beyond that chunk size, xLSTM's own forward pass rounds its state to 16 bits, so it is no oracle.
UNCHECKED = {"Identity", "BigBirdBlockSparseAttention", "max_inference_chunksize"}

_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0, 1.1, 1.2, 1.3],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
    "original_max_position_embeddings": 16,
}

VARIANTS = {
    "falcon+alibi": {"alibi": True},
    "falcon+parallel": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "gemma4_text+experts": {
        "enable_moe_block": True,
        "top_k_experts": 2,
        "moe_intermediate_size": 16,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gemma4+vision-mask": {"text_config": {"use_bidirectional_attention": "vision"}},
    "gpt2+upcast": {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True},
    "reformer+local": {"attn_layers": ["local"] * 2},
    "xlnet+one-way": {"attn_type": "uni"},
    "gemma4_text+shared": _SHARED,
    "llama+dynamic": {
        "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    },
    "phi3+longrope": {"rope_parameters": _LONGROPE},
    "phimoe+longrope": {"rope_parameters": _LONGROPE | {"short_mscale": 1.1, "long_mscale": 1.3}},
}
"""Options that change how a family has to be run."""
