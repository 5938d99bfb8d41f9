"""Builds a tiny random model of any family, from its default config."""

import copy
import dataclasses
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.families.special import SPECIAL, UNCHECKED, VARIANTS
from tests.support.models import roughened

VOCAB_SIZE = 160
CONTEXT = 128
# Longer than anything that the server tries at start-up, as in a real model, so that it has to
# choose right without seeing a window at work.
WINDOW = 16
_MAX_PARAMETERS = 20_000_000

_SIZES = [
    (VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size"),
    (CONTEXT, "max_position_embeddings n_positions max_seq_len max_target_positions n_ctx"),
    (CONTEXT, "context_length"),
    (WINDOW, "sliding_window sliding_window_size window_size attention_window_size floor_scale"),
    (WINDOW, "local_attention local_attention_window_len keep_window_size attention_chunk_size"),
    (WINDOW, "chunk_size mamba_chunk_size block_size rel_extent"),
    (WINDOW, "local_attn_chunk_length lsh_attn_chunk_length original_max_position_embeddings"),
    (WINDOW, "index_topk indexer_budget log_scaling_n_floor heavily_compressed_attention"),
    (32, "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim"),
    (32, "lru_width input_embedding_size output_embedding_size embedding_dim hidden_size_global"),
    (32, "adapter_in_dim adapter_out_dim adapter_input_size"),
    (48, "intermediate_size n_inner ffn_dim d_inner dff dim_ff decoder_ffn_dim encoder_ffn_dim"),
    (48, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size"),
    (48, "first_dense_intermediate_size mlp_only_intermediate_size"),
    (64, "mamba_d_ssm encoder_hash_byte_group_vocab ngram_vocab_size_base"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "expert_ffn_hidden_size moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank"),
    (16, "expert_intermediate_size shared_experts_intermediate_size o_lora_rank moe_latent_size"),
    (16, "index_head_dim indexer_head_dim mamba_d_head mamba_head_dim downsample_hidden_size"),
    (8, "head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim kv_channels d_head dim_head"),
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim hidden_size_per_layer_input"),
    (8, "mamba_d_state state_size ssm_state_size swa_head_dim swa_v_head_dim laurel_rank"),
    (8, "attention_head_size"),
    (4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads attention_heads"),
    (4, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (4, "linear_num_value_heads linear_num_heads swa_num_attention_heads rotary_dim"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (4, "mamba_n_heads mamba_num_heads index_block_size indexer_compress_ratio split_ngram_parts"),
    # With few heads, an indexer scores many keys exactly 0, and chooses among them at random.
    (32, "index_n_heads indexer_n_heads"),
    (2, "num_key_value_heads linear_num_key_heads swa_num_key_value_heads index_topk_blocks"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_k moe_top_k top_k_experts"),
    (2, "zero_expert_num"),
    (1, "n_group topk_group n_groups first_k_dense_replace max_window_layers num_dense_layers"),
    (1, "n_shared_experts indexer_kv_heads"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
# These are worth having even where the default is None.
_ALWAYS = {"sliding_window", "log_scaling_n_floor", "head_dim", "num_key_value_heads"}
_ALWAYS |= {"num_experts", "num_local_experts", "n_routed_experts", "n_shared_experts"}
_ALWAYS |= {"num_experts_per_tok", "n_group", "topk_group"}
_ALWAYS |= {name for name in _SMALL if name.startswith("indexer_")}
_REACH = re.compile(r"window|chunk|block_size|topk|budget|extent|floor|local_|original_max")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "depth")


def family_names():
    return sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS])


def build(name, seed):
    family = name.partition("+")[0]
    default = transformers.AutoConfig.for_model(family)
    config = _shrunk(default, VARIANTS.get(name, {}))
    loader = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        sizes = {n: p.numel() for n, p in loader.from_config(config).named_parameters()}
    if sum(sizes.values()) > _MAX_PARAMETERS:
        raise ValueError(f"It stays large, most of all {max(sizes, key=sizes.get)}.")
    torch.manual_seed(seed)
    model = loader.from_config(config, attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        # So large that a wrong or missing token of context shows in the logits.
        for matrix in (p for p in model.parameters() if p.ndim > 1 and p.is_floating_point()):
            matrix.normal_(std=0.15)
    return roughened(model)


def what_shrinking_hides(model):
    """Parts of the full-sized model that this one lacks, and windows that no check outgrows."""
    text = model.config.get_text_config(decoder=True)
    reaches = {k for k, v in _numbers(text.to_dict()) if _REACH.search(k) and v > 2 * WINDOW}
    try:
        with torch.device("meta"):
            default = type(model)(type(model.config)())
    except Exception:  # Some families' defaults describe no model.
        default = model
    ours, all_ = ({type(m).__name__ for m in x.get_decoder().modules()} for x in (model, default))
    return sorted((reaches | (all_ - ours)) - UNCHECKED)


def _numbers(table):
    for name, value in table.items():
        if type(value) is int:
            yield name, value
        elif isinstance(value, dict) and not name.endswith("_config"):
            yield from _numbers(value)


def _shrunk(default, special):
    # A family's language model may be a family of its own.
    special = copy.deepcopy(SPECIAL.get(default.model_type, {}) | special)
    fields = [field.name for field in dataclasses.fields(default) if field.init]
    values = {name: vars(default).get(name) for name in fields}
    changes = _fewer_layers(values)
    for name, value in values.items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[name] = _shrunk(value, special.get(name, {}))
        elif name in _SMALL and (type(value) is int or (name in _ALWAYS and value is None)):
            changes[name] = _SMALL[name]
        elif isinstance(value, dict) and any(_SMALL.get(key) == WINDOW for key in value):
            changes[name] = {k: WINDOW if _SMALL.get(k) == WINDOW else v for k, v in value.items()}
        elif name.endswith(("_token_id", "_token_index")) and isinstance(value, int | list):
            changes[name] = value if isinstance(value, int) and value < 4 else 3
        elif name in ("is_decoder", "use_sliding_window"):
            changes[name] = True
    if "kv_lora_rank" in changes:  # Latent attention has one key for each head.
        changes["num_key_value_heads"] = 4
    changes |= {k: v for k, v in special.items() if not hasattr(changes.get(k), "model_type")}
    return type(default)(**{name: value for name, value in changes.items() if value is not ...})


def _fewer_layers(values):
    """Keeps one layer of each kind, and the last one."""
    names = [name for name in _DEPTHS if isinstance(values.get(name), int)]
    depth = values[names[0]] if names else None
    lists = {k: v for k, v in values.items() if isinstance(v, list | tuple) and len(v) == depth}
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({0, 1, len(kinds) - 1, *map(kinds.index, kinds)}) if len(set(kinds)) > 1 else []
    if not kept or depth < 3:
        lists.pop("layer_types", None)  # The config makes its own, perhaps with a window.
        return dict.fromkeys(names, 2) | {k: [v[0]] * 2 for k, v in lists.items()}
    return dict.fromkeys(names, len(kept)) | {k: [v[i] for i in kept] for k, v in lists.items()}
