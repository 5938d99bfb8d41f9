"""Tiny random vision-language checkpoints with their processors, and simple images."""

import io

import torch
import transformers
from PIL import Image, ImageDraw

from rollout_grpc.multimodal.loading import without_video
from tests.support.models import END_OF_TURN, VOCAB_SIZE, roughened, tiny_tokenizer

_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% for part in message['content'] %}"
    "{{ 'IMAGE' if part['type'] == 'image' else part['text'] }}"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt else '' }}"
)
_TEXT = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": END_OF_TURN,
    "eos_token_id": END_OF_TURN,
}
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
    "initializer_range": 0.2,
}


def tiny_vlm(family="idefics3", seed=0):
    """A model and its processor. The default is SmolVLM's family; it cuts an image into tiles."""
    processor, settings = _FAMILIES[family]()
    config = transformers.AutoConfig.for_model(family, initializer_range=0.2, **settings)
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for matrix in (p for p in model.parameters() if p.ndim > 1):
            matrix.normal_(std=0.2)
    return roughened(model), processor


def save_vlm(model, processor, folder):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def square(colour, size=(64, 48)):
    image = Image.new("RGB", size, "white")
    left, top, half = size[0] // 2, size[1] // 2, min(size) // 3
    ImageDraw.Draw(image).rectangle((left - half, top - half, left + half, top + half), colour)
    return image


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def processed(processor, text, images):
    """The model's inputs as a trainer makes them."""
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


def oracle_image_logprobs(model, inputs, completion):
    """By the model's own forward pass. A sampled image token is read as an ordinary one."""
    inputs, prompt = dict(inputs), inputs["input_ids"]
    given = torch.tensor([completion])
    for name in [name for name in inputs if "type_ids" in name or name == "attention_mask"]:
        inputs[name] = torch.cat([inputs[name], given * 0 + (name == "attention_mask")], dim=1)
    embeddings, image_token = model.get_input_embeddings().weight, model.config.image_token_id
    inputs["input_ids"] = torch.cat([prompt, given.masked_fill(given == image_token, 0)], dim=1)

    def restore(module, args, output):
        if output.shape[:2] == inputs["input_ids"].shape:
            scale = getattr(module, "embed_scale", 1)
            output[:, prompt.shape[1] :][given == image_token] = embeddings[image_token] * scale

    with torch.no_grad(), model.get_input_embeddings().register_forward_hook(restore):
        logits = model(**inputs, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
    return logits.float().log_softmax(-1)[range(len(completion)), list(completion)].tolist()


def _tokenizer(*unnamed, **named):
    backend = tiny_tokenizer().backend_tokenizer
    backend.add_special_tokens([*unnamed, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        extra_special_tokens=named,
    )


def _template(placeholder):
    return _CHAT_TEMPLATE.replace("IMAGE", placeholder)


def _idefics3():
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *tiles)
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, tokenizer, 4, _template("<image>"))
    return processor, {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER,
        "image_token_id": processor.image_token_id,
        "pad_token_id": END_OF_TURN,
        "scale_factor": 2,
    }


def _llava():
    tokenizer = _tokenizer(image_token="<image>")
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    return processor, {
        "text_config": _TEXT | {"model_type": "llama"},
        "vision_config": _TOWER | {"model_type": "clip_vision_model"},
        "image_token_id": tokenizer.image_token_id,
    }


def _gemma3():
    tokenizer = _tokenizer(image_token="<soft>", boi_token="<image>", eoi_token="</image>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<image>"), 4)
    layers = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, {
        "text_config": _TEXT | layers | {"query_pre_attn_scalar": 12},
        "vision_config": _TOWER,
        "mm_tokens_per_image": 4,
        "image_token_index": tokenizer.image_token_id,
        "boi_token_index": tokenizer.boi_token_id,
        "eoi_token_index": tokenizer.eoi_token_id,
    }


def _qwen(kind, tower, text=None, patch=8):
    tokenizer = _tokenizer("<a>", "</a>", image_token="<image>", video_token="<video>")
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=patch, size={"shortest_edge": 256, "longest_edge": 4096}
    )
    processor = without_video(kind)(images, tokenizer, None, _template("<a><image></a>"))
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 2]}
    return processor, {
        "text_config": _TEXT | {"rope_parameters": rope} | (text or {}),
        "vision_config": {"depth": 2, "num_heads": 2, "patch_size": patch} | tower,
        "image_token_id": tokenizer.image_token_id,
        "video_token_id": tokenizer.video_token_id,
    }


def _qwen2_vl():
    return _qwen(transformers.Qwen2VLProcessor, {"embed_dim": 16, "hidden_size": 48})


_QWEN3_TOWER = {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 48}
_QWEN3_TOWER |= {"num_position_embeddings": 16}


def _qwen3_vl():
    return _qwen(transformers.Qwen3VLProcessor, _QWEN3_TOWER | {"deepstack_visual_indexes": [0]})


def _qwen3_5():
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [1, 1, 1]}
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "rope_parameters": rope | {"partial_rotary_factor": 0.5},
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    return _qwen(transformers.Qwen3VLProcessor, _QWEN3_TOWER, text)


_FAMILIES = {
    "idefics3": _idefics3,
    "llava": _llava,
    "gemma3": _gemma3,
    "qwen2_vl": _qwen2_vl,
    "qwen3_vl": _qwen3_vl,
    "qwen3_5": _qwen3_5,
}
