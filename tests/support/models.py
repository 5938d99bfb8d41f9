"""Tiny random checkpoints, and the plain forward pass that says what is right."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END_OF_TURN = 257
VOCAB_SIZE = 300
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)


def tiny_model(family="llama", seed=0, **changes):
    """Its weights are large, so that a wrong or missing token of context shows in the logits."""
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 512,
        "initializer_range": 0.2,
        "tie_word_embeddings": True,
        "bos_token_id": None,
        "pad_token_id": None,
        "eos_token_id": END_OF_TURN,
    }
    if family == "gpt2":
        del settings["num_key_value_heads"], settings["head_dim"]
    config = transformers.AutoConfig.for_model(family, **settings | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return roughened(model)


def roughened(model):
    """Biases start at 0 and norms at 1, where leaving them out would go unseen."""
    with torch.no_grad():
        for vector in (p for p in model.parameters() if p.ndim == 1):
            vector.add_(torch.randn_like(vector), alpha=0.1)
    return model.eval()


def tiny_moe(seed=0, **changes):
    """A Qwen3-MoE with two layers, each of which routes a token to 2 of 4 experts."""
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return tiny_model("qwen3_moe", seed, **experts | changes)


def tiny_tokenizer():
    """One token per byte, "ab" as id 256, and two chat markers."""
    vocabulary = {c: i for i, c in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_end|>", "<|im_start|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def sentencepiece_tokenizer():
    """Llama 2's kind: a word carries its space, the first loses it, and bytes fill the gaps."""
    words = ["the", "boat", "is", "red"]
    merges = [("▁" + word[:end], word[end]) for word in words for end in range(len(word))]
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", "<unk>", "▁"]
    pieces += [*sorted(set("".join(words))), *(left + right for left, right in merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(vocabulary, merges, chat_template=CHAT_TEMPLATE)


def save_checkpoint(model, folder, tokenizer=None, **options):
    model.save_pretrained(folder, **options)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    return str(folder)


def oracle_logits(model, prompt, completion):
    """One row for each token of `completion`: the logits that it was sampled from."""
    with torch.no_grad():
        tokens = torch.tensor([[*prompt, *completion]], device=model.device)
        return model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].float().cpu()


def oracle_logprobs(model, prompt, completion, temperature=1.0):
    table = torch.log_softmax(oracle_logits(model, prompt, completion) / temperature, dim=-1)
    return table[range(len(completion)), list(completion)].tolist()
