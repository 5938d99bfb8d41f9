"""Images give the logprobs that the model and its processor give a trainer."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage
from rollout_grpc.core.weights import InFlight
from rollout_grpc.model.lora import Lora, LoraFactors
from rollout_grpc.multimodal.decoding import decode_images
from rollout_grpc.multimodal.encoder import ImagePositions
from tests.families.manual import run_page
from tests.support.engines import SteppedEngine
from tests.support.models import oracle_logprobs
from tests.support.vision import (
    file_of,
    oracle_image_logprobs,
    processed,
    save_vlm,
    square,
    tiny_vlm,
)

RED, BLUE, TALL = square("red"), square("blue"), square("green", (20, 70))
RUNNERS = {
    "idefics3": "flat",
    "llava": "flat",
    "gemma3": "native",
    "qwen2_vl": "flat",
    "qwen3_vl": "native",
    "qwen3_5": "flat",
}


class Served:
    def __init__(self, family, folder, **options):
        self.model, self.processor = tiny_vlm(family)
        self.family, self.folder = family, save_vlm(self.model, self.processor, folder)
        self.engine = SteppedEngine(self.folder, max_step_tokens=13, **options)
        self.placeholder = self.processor.image_token

    def start(self, prompt, images, **fields):
        files = tuple(map(file_of, images))
        fields = {"max_tokens": 6, "seed": 0, "return_prompt_token_ids": True} | fields
        return self.engine.start(prompt, images=files, **fields)

    def check(self, call, text, images, model=None):
        self.engine.finish()
        inputs = processed(self.processor, text, images)
        assert call.prompt_token_ids == inputs["input_ids"][0].tolist()
        right = oracle_image_logprobs(model or self.model, inputs, call.token_ids)
        assert call.logprobs == pytest.approx(right, abs=2e-4)

    def encode(self, text):
        return self.processor.tokenizer.encode(text, add_special_tokens=False)


@pytest.fixture(scope="module", params=RUNNERS)
def any_family(request, tmp_path_factory):
    return Served(request.param, tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return Served("idefics3", tmp_path_factory.mktemp("vlm"))


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    return Served("idefics3", tmp_path_factory.mktemp("vlm"), runner="native")


@pytest.fixture(params=["flat", "native"])
def served(request):
    return request.getfixturevalue(request.param)


def test_a_batch_of_different_images_and_plain_text_is_exact(any_family):
    served, placeholder = any_family, any_family.placeholder
    assert served.engine.parts.accepts_images, served.engine.lines
    assert served.engine.parts.runner == RUNNERS[served.family]
    cases = [
        (f"What is\n{placeholder}\nhere?", [RED]),
        (f"What is\n{placeholder}\nhere?", [BLUE]),
        (f"{placeholder} and {placeholder}?", [TALL, RED]),
        (f"{placeholder} and {placeholder}?", [TALL, BLUE]),
    ]
    calls = [served.start(text, images, max_tokens=20) for text, images in cases]
    plain = served.engine.start([5, 6, 7], max_tokens=20)
    for call, case in zip(calls, cases, strict=True):
        served.check(call, *case)
    assert calls[0].logprobs != calls[1].logprobs
    right = oracle_logprobs(served.model, plain.prompt, plain.token_ids)
    assert plain.logprobs == pytest.approx(right, abs=2e-4)


def test_a_placeholder_may_be_bare_or_expanded_in_ids_or_in_text(any_family):
    served, images = any_family, [RED, TALL]
    text = f"Is {served.placeholder} like {served.placeholder}?"
    expanded = processed(served.processor, text, images)["input_ids"][0].tolist()
    for prompt in (served.encode(text), expanded, served.processor.tokenizer.decode(expanded)):
        served.check(served.start(prompt, images), text, images)


def test_scores_count_from_the_ids_as_given_and_a_sampled_image_token_is_plain(any_family):
    served, text = any_family, f"See {any_family.placeholder}"
    inputs = processed(served.processor, text, [RED])
    completion = [7, served.model.config.image_token_id, *range(40, 60)]
    right = oracle_image_logprobs(served.model, inputs, completion)
    for prompt in (served.encode(text), inputs["input_ids"][0].tolist()):
        call = served.engine.start_scoring(
            prompt + completion, start=len(prompt), images=(file_of(RED),)
        )
        served.engine.finish()
        assert [p.logprob for p in call.positions] == pytest.approx(right, abs=2e-4)


def test_images_side_by_side_are_exact_or_refused_by_name(any_family):
    served, text = any_family, any_family.placeholder * 2
    if served.family.startswith("qwen"):
        with pytest.raises(InvalidRequestError, match=r"tell images\[0\] from images\[1\]"):
            served.start(text, [RED, TALL])
    else:
        served.check(served.start(text, [RED, TALL]), text, [RED, TALL])


def test_messages_put_images_where_they_claim_them_or_in_the_last_user_turn(flat):
    def rendered(*counts):
        turns = zip(["user", "assistant", "user"], counts, strict=True)
        parts = [(r, [{"type": "image"}] * n + [{"type": "text", "text": "Hm"}]) for r, n in turns]
        chat = [{"role": role, "content": content} for role, content in parts]
        text = flat.processor.apply_chat_template(chat, add_generation_prompt=True)
        chat[1]["content"] = "Hm"
        assert flat.engine.parts.admission.codec.encode_chat(chat) == tuple(flat.encode(text))
        return text

    def messages(first, last):
        user = [ChatMessage("user", "Hm", count) for count in (first, last)]
        return user[0], ChatMessage("assistant", "Hm"), user[1]

    images = [RED, BLUE]
    flat.check(flat.start([], images, messages=messages(1, 1)), rendered(1, 0, 1), images)
    flat.check(flat.start([], images, messages=messages(0, 0)), rendered(0, 0, 2), images)


def test_the_prefix_cache_keeps_an_image_and_ends_where_another_begins(flat):
    text = f"Once more: {flat.placeholder}?"
    calls = []
    for image in (RED, RED, BLUE):
        calls.append(flat.start(text, [image]))
        flat.check(calls[-1], text, [image])
    assert calls[1].cached_prompt_tokens == calls[1].prompt_tokens - 1
    assert calls[2].cached_prompt_tokens == len("Once more: ")


def test_a_group_of_separate_calls_preprocesses_and_encodes_its_image_once(served, monkeypatch):
    counts = {"preprocess": 0, "forward": 0}

    def count(kind, name):
        def counted(self, *args, **kwargs):
            counts[name] += 1
            return own(self, *args, **kwargs)

        own = getattr(kind, name)
        monkeypatch.setattr(kind, name, counted)

    count(type(served.processor.image_processor), "preprocess")
    count(type(served.model.model.vision_model), "forward")
    for index in range(4):
        served.start(f"{index}: {served.placeholder}", [square("orange")], n=2)
        served.engine.finish()
    assert counts == {"preprocess": 1, "forward": 1}


def test_a_commit_outdates_an_encoded_image(served):
    text, (new, _) = f"{served.placeholder}!", tiny_vlm(seed=1)
    served.check(served.start(text, [RED]), text, [RED])
    served.engine.commit(new)
    served.check(served.start(text, [RED]), text, [RED], new)
    served.engine.commit(served.model)
    served.engine.finish()


def test_an_adapter_on_the_vision_tower_changes_its_own_requests_alone(served):
    name, (merged, _) = "model.vision_model.encoder.layers.0.mlp.fc1", tiny_vlm()
    factors = LoraFactors(torch.randn(2, 16), torch.randn(24, 2), 0.5)
    merged.get_submodule(name).weight.data += 0.5 * factors.b @ factors.a
    served.engine.engine.commit_adapter("eyes", Lora({name: factors}), None, InFlight.KEEP)
    served.engine.finish()
    text = f"{served.placeholder}?"
    plain, adapted = served.start(text, [BLUE]), served.start(text, [BLUE], adapter="eyes")
    served.check(plain, text, [BLUE])
    served.check(adapted, text, [BLUE], merged)


@pytest.mark.parametrize(
    ("prompt", "images", "named"),
    [
        ("No placeholder", [RED], "needs 1 placeholder.* has 0"),
        ("<image><image>", [RED], "further one at position 1"),
        ("<image>", [], "no images"),
        ("<image>" + "x" * 500, [RED], "with its images, but the context holds 512"),
    ],
)
def test_a_prompt_that_does_not_fit_its_images_is_refused(flat, prompt, images, named):
    with pytest.raises(InvalidRequestError, match=named):
        flat.start(prompt, images)


def test_an_image_after_the_start_of_scoring_is_refused(flat):
    with pytest.raises(InvalidRequestError, match="before start, which is 1"):
        flat.engine.start_scoring(flat.encode("A <image> b"), images=(file_of(RED),))


def test_a_text_model_refuses_images(engine):
    assert not engine.parts.accepts_images
    for start in (engine.start, engine.start_scoring):
        with pytest.raises(InvalidRequestError, match="text alone"):
            start([1, 2], images=(file_of(RED),))
    with pytest.raises(InvalidRequestError, match="text alone"):
        engine.parts.admission.codec.encode_chat([{"role": "user", "content": [{"type": "image"}]}])


def test_a_forced_flat_runner_serves_text_and_says_why_it_takes_no_images(tmp_path):
    served = Served("qwen3_vl", tmp_path, runner="flat")
    call = served.engine.generate([5, 6, 7], max_tokens=5)
    right = oracle_logprobs(served.model, call.prompt, call.token_ids)
    assert call.logprobs == pytest.approx(right, abs=2e-4)
    with pytest.raises(InvalidRequestError, match=r"more ways.*--runner native"):
        served.start(served.placeholder, [RED])


def test_images_that_the_flat_runner_would_misplace_get_the_native_one(tmp_path, monkeypatch):
    monkeypatch.setattr(ImagePositions, "between", lambda _, *span: np.arange(*span)[None])
    served = Served("qwen2_vl", tmp_path)
    assert "logits for an image" in served.engine.parts.runner_reason
    text = f"See {served.placeholder}."
    served.check(served.start(text, [RED]), text, [RED])


def _turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(TALL.rotate(90, expand=True), exif=exif)


def _see_through(mode):
    image = Image.new("RGBA", RED.size)
    image.paste("red", (16, 8, 49, 41))
    return file_of(image.convert(mode))


GREY = Image.new("RGB", (8, 8), (100, 100, 100))
FILES = {
    "JPEG": (file_of(GREY, "JPEG"), GREY),
    "CMYK": (file_of(GREY.convert("CMYK"), "JPEG"), GREY),
    "WebP": (file_of(RED, "WEBP", lossless=True), RED),
    "animation": (file_of(RED, "WEBP", lossless=True, save_all=True, append_images=[BLUE]), RED),
    "rotation": (_turned(), TALL),
    "palette": (file_of(RED.convert("P")), RED),
    "grey": (file_of(GREY.convert("L")), GREY),
    "16 bits": (file_of(Image.new("I;16", GREY.size, 100 * 257)), GREY),
    "alpha": (_see_through("RGBA"), RED),
    "alpha in a palette": (_see_through("P"), RED),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_becomes_the_picture_that_a_viewer_shows(name):
    file, right = FILES[name]
    (image,) = decode_images((file,))
    assert (image.mode, image.size, image.tobytes()) == ("RGB", right.size, right.tobytes())


@pytest.mark.parametrize(
    ("file", "named"),
    [
        (b"", "not a PNG"),
        (__file__.encode(), "not a path, a URL"),
        (file_of(RED, "BMP"), "not a PNG"),
        (file_of(RED)[:80], "damaged"),
        (file_of(Image.new("1", (8000, 8000))), "64,000,000 pixels together"),
    ],
    ids=["empty", "path", "format", "cut", "pixels"],
)
def test_a_bad_file_is_refused_by_its_index(flat, file, named):
    with pytest.raises(InvalidRequestError, match=rf"images\[1\].*{named}"):
        flat.engine.start("<image><image>", images=(file_of(RED), file))


def test_the_manuals_example_runs(flat):
    names = run_page("images.md", flat.folder)
    scored = [position.logprob for position in names["scores"].positions]
    assert scored == pytest.approx(names["group"][0].logprobs, abs=2e-4)


def test_too_many_images_are_refused_before_they_are_all_processed(served):
    reader, files = served.engine.parts.admission.images, (file_of(RED),) * 200
    with pytest.raises(InvalidRequestError, match=r"The first \d\d? of the 200 images"):
        reader.read(files, context=40)
    assert len(reader.read(files[:6], context=4096).expansions) == 6


def test_the_engine_does_not_wait_for_another_callers_images(served):
    reader = served.engine.parts.admission.images
    images = reader.read((file_of(RED),))
    with ThreadPoolExecutor(1) as engine, reader._processing:
        assert "pixel_values" in engine.submit(reader.pixels, images).result(20)
