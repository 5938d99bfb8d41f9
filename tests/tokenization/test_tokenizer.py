import pytest
from tokenizers import processors

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.generation import ChatMessage, GenerateRequest
from rollout_grpc.tokenization.tokenizer import TextCodec
from tests.support.models import CHAT_TEMPLATE, tiny_tokenizer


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


@pytest.mark.parametrize("field", ["prompt", "messages"])
def test_text_that_is_far_too_long_is_refused_before_it_is_tokenised_whole(field, monkeypatch):
    tokenizer, text = tiny_tokenizer(), "🙂" * 655_360
    tokenizer.add_tokens(["x" * 128])  # By its length alone, the text might fit.
    codec, encode, lengths = TextCodec(tokenizer), tokenizer.encode, []
    codec.max_model_len = 40_960
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **kw: lengths.append(len(text)) or encode(text, **kw)
    )
    prompt = {"prompt": text} if field == "prompt" else {"messages": (ChatMessage("user", text),)}
    with pytest.raises(InvalidRequestError, match="context holds 40,960") as refusal:
        codec.encode(GenerateRequest(**prompt))
    assert (refusal.value.field, sum(lengths) < 40_960) == (field, True)
    assert len(codec.encode(GenerateRequest(prompt="x" * 128 * 5000))) == 5000
