import random
from dataclasses import replace

import pytest

from rollout_grpc.tokenization.detokenizer import Detokenizer
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.support.models import VOCAB_SIZE, sentencepiece_tokenizer, tiny_tokenizer

BYTES, PIECES = tiny_tokenizer(), sentencepiece_tokenizer()
BOTH = pytest.mark.parametrize("tokenizer", [BYTES, PIECES], ids=["byte-level", "sentencepiece"])


def streamed(tokenizer, token_ids, stop=(), prompt=()):
    vocabulary, pieces = TextCodec(tokenizer).vocabulary, []
    detokenizer = Detokenizer(vocabulary, stop, vocabulary.context(prompt))
    for token in token_ids:
        if detokenizer.add(token):
            break
        pieces.append(detokenizer.take(last=False))
    return [*pieces, detokenizer.take(last=True)]


def test_a_character_that_spans_tokens_is_sent_whole():
    assert streamed(BYTES, BYTES.encode("é🙂")) == ["", "é", "", "", "", "🙂", ""]


@BOTH
def test_the_prompts_text_and_the_completions_are_the_text_of_all_the_ids(tokenizer):
    rng, parts = random.Random(0), ["a", "b", " ", " is", "é", "🙂", "\n", tokenizer.eos_token]
    for _ in range(500):
        token_ids = tokenizer.encode("".join(rng.choices(parts, k=14)), add_special_tokens=False)
        whole = tokenizer.decode(token_ids, skip_special_tokens=True)
        cut, stop = rng.randrange(10), "".join(rng.choices("ab é🙂", k=rng.randint(1, 3)))
        prompt, rest = token_ids[:cut], token_ids[cut:]
        # A character that the prompt only begins belongs to the completion.
        starts = (tokenizer.decode(prompt[:end], skip_special_tokens=True) for end in range(11))
        expected = whole.removeprefix([text for text in starts if "\ufffd" not in text][-1])
        assert "".join(streamed(tokenizer, rest, prompt=prompt)) == expected
        assert "".join(streamed(tokenizer, rest, [stop], prompt)) == expected.partition(stop)[0]


def test_any_ids_give_the_tokenizers_own_text():
    rng, awkward = random.Random(0), [*BYTES.encode("é🙂<|im_end|>"), VOCAB_SIZE - 1]
    for _ in range(500):
        token_ids = rng.choices(rng.choice([awkward, range(VOCAB_SIZE)]), k=60)
        whole = BYTES.decode(token_ids, skip_special_tokens=True)
        assert "".join(streamed(BYTES, token_ids)) == whole


def test_a_stray_byte_does_not_spoil_the_character_before_it():
    token_ids = [*"é".encode(), 0x80, PIECES.convert_tokens_to_ids("▁is")]
    assert "".join(streamed(PIECES, token_ids)) == "é\ufffd is"


@BOTH
def test_repeating_any_token_takes_linear_time(tokenizer):
    plain, decoded = TextCodec(tokenizer).vocabulary, []
    counting = replace(plain, decode=lambda ids: decoded.append(len(ids)) or plain.decode(ids))
    for token in range(VOCAB_SIZE):
        decoded.clear()
        detokenizer = Detokenizer(counting)
        for _ in range(200):
            detokenizer.add(token)
        assert sum(decoded) < 200 * 12
        assert detokenizer.take(last=True) == tokenizer.decode([token] * 200, True)


@BOTH
def test_the_text_does_not_depend_on_how_the_tokens_are_cut_into_pieces(tokenizer):
    rng, vocabulary = random.Random(0), TextCodec(tokenizer).vocabulary
    clean = tokenizer.encode("the boat é is 🙂 red", add_special_tokens=False)
    for _ in range(300):
        parts = [rng.choice([clean, clean, rng.choices(range(VOCAB_SIZE), k=5)]) for _ in range(9)]
        prompt, token_ids = clean[: rng.randrange(9)], [token for part in parts for token in part]
        detokenizer, text, at = Detokenizer(vocabulary, (), vocabulary.context(prompt)), "", 0
        while at < len(token_ids):
            detokenizer.extend(token_ids[at : (at := at + rng.choice([1, 2, 7, 100]))])
            text += detokenizer.take(last=at >= len(token_ids))
        assert text == "".join(streamed(tokenizer, token_ids, prompt=prompt))


@BOTH
@pytest.mark.parametrize("stop", [(), ("never",)])
def test_a_sample_that_resumes_after_any_piece_neither_repeats_nor_loses_text(tokenizer, stop):
    rng, vocabulary = random.Random(0), TextCodec(tokenizer).vocabulary
    for _ in range(40):
        token_ids = rng.choices(range(VOCAB_SIZE), k=30)
        whole = "".join(streamed(tokenizer, token_ids))
        first, sent, at = Detokenizer(vocabulary, stop), "", 0
        while at < len(token_ids):
            first.extend(token_ids[at : (at := at + rng.choice([1, 2, 7]))])
            sent += first.take(last=False)
            second = Detokenizer(vocabulary, stop)
            second.resume(token_ids[:at], len(sent))
            early = second.take(last=False)
            second.extend(token_ids[at:])
            assert sent + early + second.take(last=True) == whole
