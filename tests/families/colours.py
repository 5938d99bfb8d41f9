"""A trained vision-language model sees what it is sent, through a real server and the client."""

import torch
import transformers

from rollout_client import RolloutClient
from rollout_grpc.multimodal.loading import load_processor
from tests.support.servers import running_server
from tests.support.vision import oracle_image_logprobs, square

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = {"type": "text", "text": "What colour is the square? Answer in a sentence."}
_CHAT = [{"role": "user", "content": [{"type": "image"}, _QUESTION]}]
# The processor cuts so wide a picture into 5 tiles, and a square one into 17.
_PICTURES = {colour: square(colour, (640, 160)) for colour in ("red", "blue")}


def check_colours():
    """Returns the answers and the largest error of a logprob."""
    options = {"max_tokens": 12, "temperature": 0, "return_prompt_token_ids": True}
    with (
        running_server(MODEL, "--kv-cache-tokens", 4096) as server,
        RolloutClient(server.address) as client,
    ):
        samples = {
            c: client.generate(_CHAT, images=[p], **options)[0] for c, p in _PICTURES.items()
        }

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    processor = load_processor(MODEL, model.config, trust_remote_code=False)
    text = processor.apply_chat_template(_CHAT, add_generation_prompt=True)
    errors = []
    for colour, sample in samples.items():
        assert colour in sample.text.lower(), f"It calls a {colour} square {sample.text!r}."
        inputs = processor(text=[text], images=[[_PICTURES[colour]]], return_tensors="pt")
        assert list(sample.prompt_token_ids) == inputs["input_ids"][0].tolist(), "The ids differ."
        right = oracle_image_logprobs(model, inputs, sample.token_ids)
        errors += [abs(a - b) for a, b in zip(sample.logprobs, right, strict=True)]
    assert max(errors) < 1e-3, f"Logprobs are off by {max(errors):.2g}."
    return f"{[sample.text for sample in samples.values()]}; logprobs within {max(errors):.2g}"
