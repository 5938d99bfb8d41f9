"""A server whose next replies a test dictates, and the clients that agents use."""

from contextlib import aclosing
from dataclasses import replace

import anthropic
import openai

ADD_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
CALL = '<tool_call>\n{"name": "add", "arguments": {"a":3,"b":4}}\n</tool_call>'
THOUGHT = "<think>\nA sum.\n</think>\n\n"


class Playback:
    """Stands for a backend. Without a reply to play, the model samples."""

    def __init__(self):
        self.replies, self.requests = [], []

    def over(self, backend):
        self.backend, self.tokenizer = backend, backend.codec.tokenizer
        return self

    def __getattr__(self, name):
        return getattr(self.__dict__["backend"], name)

    def play(self, *replies):
        """A reply may be followed by an error, in a tuple."""
        self.replies[:], self.requests[:] = replies, []

    def prompt(self, call=-1):
        return self.tokenizer.decode(self.requests[call].prompt_token_ids)

    async def generate(self, request):
        self.requests.append(request)
        reply = self.replies.pop(0) if self.replies else None
        reply, error = reply if isinstance(reply, tuple) else (reply, None)
        if reply is not None:
            tokens = self.tokenizer.encode(reply + self.tokenizer.eos_token)
            request = replace(request, script=(tuple(tokens),) * request.n)
        async with aclosing(self.backend.generate(request)) as pieces:
            async for piece in pieces:
                if error:
                    yield replace(piece, finish_reason=None)
                    raise error
                for part in _in_small_pieces(piece) if request.stream else [piece]:
                    yield part


def _in_small_pieces(piece):
    """How the engine cuts a stream depends on timing."""
    per_token = "token_ids", "logprobs", "policy_versions", "top_logprobs", "sampling_masks"
    per_token += "raw_logprobs", "entropies"
    starts = range(0, len(piece.token_ids) or 1, 3)
    for at in starts:
        part = replace(piece, **{name: getattr(piece, name)[at : at + 3] for name in per_token})
        if at:
            part = replace(part, text="", prompt_token_ids=())
        yield part if at == starts[-1] else replace(part, finish_reason=None)


def openai_client(base_url, api_key="-"):
    """It raises at any reply that departs from the package's types."""
    return openai.OpenAI(
        base_url=base_url,
        api_key=api_key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False, verify=False),
        _strict_response_validation=True,
    )


def anthropic_client(base_url, api_key="-"):
    return anthropic.Anthropic(
        base_url=base_url,
        api_key=api_key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False, verify=False),
        _strict_response_validation=True,
    )
