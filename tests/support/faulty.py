"""A real server process, whose forward pass fails for prompts that begin with certain tokens."""

import contextlib
from unittest import mock

from tests.support import servers
from tests.support.programs import ROOT

RAISES, EXHAUSTS_MEMORY, KILLS_THE_ENGINE, LOSES_THE_GPU = 291, 292, 293, 294


@contextlib.contextmanager
def faulty_server(model, *flags):
    plain_command = servers.server_command

    def command(*arguments, **options):
        words = plain_command(*arguments, **options)
        return [__name__ if word == "rollout_grpc.serve" else word for word in words]

    with contextlib.ExitStack() as stack:
        with mock.patch.object(servers, "server_command", command):
            server = stack.enter_context(servers.running_server(model, *flags, cwd=ROOT))
        yield server


class Fatal(BaseException):
    """Nothing that keeps a failure to its request catches it."""


def lose_the_gpu(patch):
    """Like a sticky CUDA error: this call fails, and so does every later wait for the GPU."""
    import torch

    patch(torch.cuda, "is_initialized", lambda: True)
    patch(torch.cuda, "synchronize", mock.Mock(side_effect=RuntimeError("CUDA error: on cue")))
    torch.cuda.synchronize()


def main():
    import torch

    from rollout_grpc import serve
    from rollout_grpc.engine.engine import Engine

    plain_init = Engine.__init__

    def init(engine, runner, *arguments, **options):
        plain_forward = runner.forward

        def forward(spans, contexts, future_tokens):
            firsts = {context.token_ids[0] for context in contexts}
            logits = plain_forward(spans, contexts, future_tokens)
            if RAISES in firsts:
                raise IndexError("a fault on cue")
            if EXHAUSTS_MEMORY in firsts:
                torch.empty(1 << 60, dtype=torch.uint8)
            if KILLS_THE_ENGINE in firsts:
                raise Fatal("a fault on cue")
            if LOSES_THE_GPU in firsts:
                lose_the_gpu(setattr)
            return logits

        runner.forward = forward
        plain_init(engine, runner, *arguments, **options)

    Engine.__init__ = init
    serve.main()


if __name__ == "__main__":
    main()
