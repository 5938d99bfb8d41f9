"""The synchronous trainer on a dataset of images."""

import asyncio

import pytest
import torch
from datasets import Dataset

from rollout_client.training.batches import Batch, Group
from rollout_client.training.sampler import Sampler
from rollout_client.training.server import Target
from rollout_client.trl import GRPOTrainer
from tests.support.vision import save_vlm, square, tiny_vlm
from tests.trl import parts
from tests.trl.parts import GAP, grpo_config, low_ids, steps


def squares():
    """The same words for each, so that only the pixels tell the prompts apart."""
    glass = square("blue").convert("RGBA")
    glass.putalpha(60)
    images = [square("red"), glass, square("green").convert("P"), square("yellow").convert("L")]
    question = [{"role": "user", "content": "Which colour?"}]
    return Dataset.from_list([{"prompt": question, "image": image} for image in images])


def test_grpo_trains_on_images(tmp_path):
    folder = save_vlm(*tiny_vlm(), tmp_path / "model")
    trainer = GRPOTrainer(folder, low_ids, grpo_config(tmp_path, max_steps=2), squares())
    trainer.add_callback(
        parts.AtTrainEnd(lambda: trainer.rollout_client.verify_weights(trainer.model))
    )
    trainer.train()

    assert [step[GAP] < 1e-3 for step in steps(trainer)] == [True] * 2
    towers = (model.model.vision_model for model in (trainer.model, tiny_vlm()[0]))
    assert not all(map(torch.equal, *(tower.parameters() for tower in towers)))


def fond_of_its_image_token():
    model, processor = tiny_vlm()
    model.lm_head.weight.data *= 0.2
    model.lm_head.weight.data[processor.image_token_id] *= 7
    return model, processor


def test_a_format_holds_although_the_policy_likes_its_image_token(tmp_path):
    def reward(completions, **_):
        texts.extend(completion[0]["content"] for completion in completions)
        return list(range(len(completions)))

    texts, (model, processor) = [], fond_of_its_image_token()
    args = grpo_config(tmp_path, max_steps=1, vllm_structured_outputs_regex="[0-9]{2}")
    GRPOTrainer(model, reward, args, squares(), processing_class=processor).train()
    assert [len(text) == 2 and text.isdigit() for text in texts] == [True] * 8


@pytest.mark.parametrize("top_k", [0, 5])
def test_an_image_token_that_the_policy_draws_is_drawn_again(top_k, tmp_path):
    model, processor = fond_of_its_image_token()
    drawn = []

    def reward(completion_ids, **_):
        drawn.extend(completion_ids)
        return low_ids(completion_ids)

    def count():
        drawn.append(trainer.rollout_client.info().counters.generated_tokens)

    args = grpo_config(tmp_path, max_steps=1, top_k=top_k)
    callbacks = [parts.AtTrainEnd(count)]
    trainer = GRPOTrainer(
        model, reward, args, squares(), processing_class=processor, callbacks=callbacks
    )
    trainer.train()

    *completions, generated = drawn
    assert generated > sum(map(len, completions))
    assert not any(processor.image_token_id in ids or len(ids) > 8 for ids in completions)
    assert steps(trainer)[0][GAP] < 1e-3


def test_what_is_drawn_again_does_not_depend_on_which_group_is_answered_first(server):
    def sample(late):
        class Uneven(Sampler):
            async def sample(self, prompt, **options):
                samples = await super().sample(prompt, **options)
                await asyncio.sleep(0.02 * (prompt[0] == late))
                return samples

        groups = [Group([token], [], size=2) for token in (5, 6)]
        batch = Batch(groups, {"max_tokens": 8}, banned=tuple(range(100)))
        sampler = Uneven(Target(address=server.address, timeout=60), lambda: 0, seed=0)
        return [completion.token_ids for completion in asyncio.run(batch.sample(sampler))]

    assert sample(late=5) == sample(late=6)
