import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, processors

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage, GenerateRequest
from rollout_grpc.model.text import TextCodec
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer


def streamed(tokenizer, token_ids, stop=()):
    stream, pieces = TextCodec(tokenizer).stream(stop), []
    for token in token_ids:
        if stream.add(token):
            break
        pieces.append(stream.take(last=False))
    return [*pieces, stream.take(last=True)]


def test_a_character_that_spans_tokens_is_sent_whole():
    tokenizer = tiny_tokenizer()
    assert streamed(tokenizer, tokenizer.encode("é🙂")) == ["", "é", "", "", "", "🙂", ""]


def test_joined_pieces_equal_the_decoded_text_up_to_the_first_stop_string():
    tokenizer, rng = tiny_tokenizer(), random.Random(0)
    for _ in range(300):
        token_ids = tokenizer.encode(
            "".join(rng.choices(["a", "b", "é", "🙂", "<|im_end|>"], k=14))
        )
        token_ids.insert(rng.randrange(10), rng.randrange(300))
        stop = "".join(rng.choices("abé🙂", k=rng.randint(1, 3)))
        whole = tokenizer.decode(token_ids, skip_special_tokens=True)
        assert "".join(streamed(tokenizer, token_ids)) == whole
        assert "".join(streamed(tokenizer, token_ids, [stop])) == whole.partition(stop)[0]


def test_a_space_that_belongs_to_the_next_word_survives():
    backend = Tokenizer(models.BPE({"▁a": 0, "▁": 1, "b": 2}, []))
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    assert "".join(streamed(tokenizer, [0, 0, 3, 0, 1, 1, 2])) == "a a a  b"


def test_the_beginning_of_sequence_token_is_never_doubled():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", bos)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + CHAT_TEMPLATE
    for prompt in ({"prompt": "x"}, {"prompt": "<s>x"}, {"messages": (ChatMessage("user", "x"),)}):
        token_ids = TextCodec(tokenizer).encode(GenerateRequest(**prompt))
        assert (token_ids[0], token_ids.count(bos)) == (bos, 1)


@pytest.mark.parametrize(
    ("template", "named"),
    [(None, "no chat template"), ("{{ raise_exception('roles must alternate') }}", "alternate")],
)
def test_messages_that_cannot_be_rendered_are_refused(template, named):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(InvalidRequestError, match=named):
        TextCodec(tokenizer).encode(GenerateRequest(messages=(ChatMessage("user", "x"),)))
