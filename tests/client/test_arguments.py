import inspect
import io
import sys
from dataclasses import fields

import numpy as np
import PIL.Image
import pydantic
import pytest
import torch

from rollout_client import AsyncRolloutClient, ChatMessage, InvalidRequestError, RolloutClient
from rollout_client.calls import GenerateOptions, generate_message
from rollout_grpc.core.generation import SamplingParams
from tests.support.programs import run

TEXT = {"type": "text", "text": "hi"}


class Point(pydantic.BaseModel):
    x: int


def message(prompt=(1,), **options):
    return generate_message(prompt, options, stream=False)


@pytest.mark.parametrize(
    "prompt",
    [
        [3, 4, 5],
        (3, 4, 5),
        range(3, 6),
        np.array([3, 4, 5], dtype=np.uint16),
        list(np.array([3, 4, 5])),
        torch.tensor([3, 4, 5]),
        torch.tensor([[3, 4, 5]]),
        list(torch.tensor([3, 4, 5])),
    ],
)
def test_token_ids_come_in_any_container(prompt):
    assert message(prompt).prompt_token_ids == [3, 4, 5]


def test_chat_messages_come_as_mappings_or_values():
    row = {"role": "user", "content": "hi", "tool_calls": None}
    assert message([row]) == message([ChatMessage("user", "hi")])
    assert message([row]).messages[0].content == "hi"


def test_images_come_beside_the_messages_or_inside_them():
    inside = [{"role": "user", "content": [{"type": "image", "image": b"a", "text": None}, TEXT]}]
    beside = [{"role": "user", "content": [{"type": "image"}, TEXT]}]
    plain = message([ChatMessage("user", "hi", 1)], images=[b"a"])
    assert (plain.images, plain.messages[0].image_count) == ([b"a"], 1)
    assert message(inside) == message(beside, images=bytearray(b"a")) == plain
    with pytest.raises(InvalidRequestError, match="not both"):
        message(inside, images=[b"b"])


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
def test_a_pil_image_keeps_its_pixels(mode):
    pixels = np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)
    image = PIL.Image.fromarray(pixels).convert(mode)
    sent = PIL.Image.open(io.BytesIO(message(images=[image]).images[0]))
    assert np.array_equal(sent.convert("RGBA"), image.convert("RGBA"))


@pytest.mark.parametrize(
    ("prompt", "named"),
    [
        ([5, 6, -100], "-100 at position 2"),
        (torch.tensor([5, -100]), "-100 at position 1"),
        ([5, 2**32], "position 1"),
        ([5, 1.5], "1.5 at position 1"),
        (torch.tensor([True]), "True at position 0"),
        ([], "empty"),
        ("", "empty"),
        (None, "None"),
        (b"ab", "b'ab'"),
        (["one", "two"], "not a batch"),
        (torch.ones(2, 2, dtype=torch.long), "not a batch"),
        ({"input_ids": [1]}, "input_ids"),
        ("a\ud800", "position 1"),
        ([{"role": "user"}], "Message 0's content"),
        ([{"role": "user", "content": "a"}, 5], "Message 1"),
        ([{"role": "user", "content": [{"type": "text"}]}], "Message 0's text"),
        ([{"role": "user", "content": "a", "audio": "b"}], "audio.*chat template"),
        ([{"role": "user", "content": [{"type": "video"}]}], "video"),
        ([{"role": "user", "content": [{"type": "image", "url": "a.png"}]}], "url"),
        ([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}], "are not opened"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
    ],
)
def test_a_wrong_prompt_is_refused_by_name(prompt, named):
    with pytest.raises(InvalidRequestError, match=named):
        message(prompt)


def test_options_come_in_the_forms_that_configs_hold():
    assert message(top_k=None, min_p=None, stop=None) == message()
    assert message(stop="END").sampling.stop == ["END"]
    assert message(stop_token_ids={7}).sampling.stop_token_ids == [7]
    assert message(logit_bias={"7": np.float32(1)}) == message(logit_bias={np.int64(7): 1})
    assert message(json_schema={"const": "é"}) == message(json_schema='{"const": "é"}')
    assert message(json_schema=Point) == message(json_schema=Point.model_json_schema())
    plain = message(n=2, seed=1, temperature=0.5, ignore_eos=True)
    one, half = np.int64(1), np.float32(0.5)
    assert message(n=one + 1, seed=one, temperature=half, ignore_eos=one == 1) == plain


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("seed", -1),
        ("top_p", "1"),
        ("stop", 5),
        ("stop_token_ids", 5),
        ("stop", [""]),
        ("ignore_eos", "no"),
        ("return_routed_experts", "no"),
        ("adapter", 5),
        ("request_id", b"r"),
        ("min_tokens", -1),
        ("presence_penalty", 2.5),
        ("frequency_penalty", float("nan")),
        ("logit_bias", {1: 101}),
        ("logit_bias", {"a": 1}),
        ("logit_bias", {1: 1, "1": 2}),
        ("logit_bias", [1]),
        ("bad_words", [""]),
        ("allowed_token_ids", []),
        ("choices", []),
        ("choices", "yes"),
        ("regex", ""),
        ("json_schema", {"const": object()}),
        pytest.param("json_schema", " " * 300_000, id="long-schema"),
        ("tools", [{}]),
        ("parse_reply", True),
    ],
)
def test_a_wrong_option_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequestError, match=name):
        message(**{name: value})


def test_an_unknown_option_is_refused_with_the_known_ones():
    with pytest.raises(TypeError, match=r"max_new_tokens.*max_tokens"):
        message(max_new_tokens=3)


def test_every_sampling_parameter_is_an_option():
    assert {field.name for field in fields(SamplingParams)} <= GenerateOptions.__optional_keys__


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {
            name: inspect.signature(member).parameters
            for name, member in inspect.getmembers(kind, inspect.isfunction)
            if name == "__init__" or not name.startswith("_")
        }

    assert methods(RolloutClient) == methods(AsyncRolloutClient)


def test_the_client_and_the_servers_front_import_neither_torch_nor_transformers():
    code = "import sys, rollout_client, rollout_grpc.serve; print(*sys.modules)"
    assert not {"torch", "transformers", "PIL"} & set(run([sys.executable, "-c", code]).split())
