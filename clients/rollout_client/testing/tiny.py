"""A tiny random chat model that can call tools, built without the network."""

import os
from typing import Any

from rollout_client.testing.checkpoints import no_progress_bars

_START, _END, _PAD = "<|im_start|>", "<|im_end|>", "<|pad|>"
_TAGS = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# A message renders the same whatever follows it, which multi-turn trainers rely on.
_CHAT_TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'tool' %}<tool_response>{{ message.content }}</tool_response>"
    "{% else %}{{ message.content or '' }}{% endif %}"
    "{% for call in message.tool_calls or [] %}"
    "{% set called = call.function or call %}"
    "<tool_call>{{ {'name': called.name, 'arguments': called.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
    "<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_RESPONSE_TEMPLATE = {
    "start_anchor": f"{_START}assistant\n",
    "defaults": {"role": "assistant"},
    "fields": {
        "content": {"close": _END, "content_args": {"strip": False}, "repeats": True, "join": ""},
        "tool_calls": {
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}
_CONFIG: dict[str, Any] = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    # Large enough that a wrong token of context shows in the logprobs.
    "initializer_range": 0.2,
}


def tiny_chat_model(folder: str | os.PathLike[str], *, seed: int = 0, **config: Any) -> str:
    """Saves a Llama with one token per byte, and returns the folder.

    `config` overrides fields of its `LlamaConfig`. torch's random state is left as it was.
    """
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = _tokenizer()
    vocabulary: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
    }
    with torch.random.fork_rng(devices=[]), no_progress_bars():
        torch.default_generator.manual_seed(seed)
        LlamaForCausalLM(LlamaConfig(**_CONFIG | vocabulary | config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return os.fspath(folder)


def _tokenizer() -> Any:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([_START, _END, _PAD])
    backend.add_tokens(list(_TAGS))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token=_END,
        pad_token=_PAD,
        chat_template=_CHAT_TEMPLATE,
        response_template=_RESPONSE_TEMPLATE,
    )
