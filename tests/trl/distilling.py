"""What the tests of distillation share."""

import torch

from rollout_client.trl import AsyncDistillationConfig, AsyncDistillationTrainer
from tests.trl.parts import SETTINGS


def config(folder, **changes):
    settings = SETTINGS | {"token_budget": 192, "max_staleness": 2}
    return AsyncDistillationConfig(str(folder), **settings | changes)


class Recording(AsyncDistillationTrainer):
    """Keeps every batch that it trains on."""

    batches = ()

    def training_step(self, model, inputs, *args, **kwargs):
        self.batches += (inputs,)
        return super().training_step(model, inputs, *args, **kwargs)

    def check_scores(self, *teachers):
        """Compares every score with a plain forward pass, and returns which teachers scored."""
        used = set()
        for batch in self.batches:
            row = {name: values[0] for name, values in batch.items()}
            starts = (row["position_ids"] == 0).nonzero().flatten().tolist()
            for start, end in zip(starts, [*starts[1:], len(row["input_ids"])], strict=True):
                index = int(row["teacher_id_idx"][start]) if len(teachers) > 1 else 0
                used.add(index)
                self._check_sample(teachers[index], row, slice(start, end))
        return used

    def _check_sample(self, teacher, row, span):
        tokens = row["input_ids"][span]
        with torch.no_grad():
            logits = teacher(tokens[None]).logits[0]
        table = torch.log_softmax(logits / self.args.teacher_temperature, dim=-1)
        for position in row["completion_mask"][span].nonzero().flatten():
            ids = row["teacher_topk_ids"][span][position]
            scores = row["teacher_topk_logprobs"][span][position][ids >= 0]
            ids, right = ids[ids >= 0], table[position - 1]
            top = ids[: self.args.teacher_top_k]
            # By value, since rounding decides the order of two that are nearly equal.
            best = right.topk(self.args.teacher_top_k).values
            torch.testing.assert_close(right[top], best, atol=1e-4, rtol=0)
            assert ids.tolist() == list(dict.fromkeys([*top.tolist(), int(tokens[position])]))
            torch.testing.assert_close(scores, right[ids], atol=1e-3, rtol=0)
