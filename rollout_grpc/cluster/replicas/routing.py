"""Which replica a request goes to."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from rollout_grpc.core.generation import GenerateRequest
from rollout_grpc.core.scoring import ScoreRequest

_BLOCK_TOKENS = 16
_BLOCK_CHARACTERS = 64
_MAX_ENTRIES = 1 << 18
# What one more sequence costs a replica, in prompt tokens that it would have to compute.
_TOKENS_PER_SEQUENCE = 256
# A group is not split while its replica has at most so many sequences more than the idlest one.
_TOLERATED_LEAD = 64


@dataclass(frozen=True, slots=True)
class Prefixes:
    """Hashes of a prompt's beginnings. Text is taken as it is: tokenising it twice is slow."""

    blocks: list[int]
    """The empty beginning, and then one for each further whole block."""
    prompt: tuple[int, ...] | str
    block_size: int

    @classmethod
    def of(cls, request: GenerateRequest | ScoreRequest) -> "Prefixes":
        prompt: tuple[int, ...] | str
        if isinstance(request, ScoreRequest):
            prompt = request.token_ids
        else:
            chat = "".join(f"{message.role}\0{message.content}\0" for message in request.messages)
            prompt = request.prompt_token_ids or request.prompt or chat
        size = _BLOCK_CHARACTERS if isinstance(prompt, str) else _BLOCK_TOKENS
        # Later images belong to later turns of the same conversation.
        blocks = [hash((request.adapter, request.images[:1]))]
        for end in range(size, len(prompt) + 1, size):
            blocks.append(hash((blocks[-1], prompt[end - size : end])))
        return cls(blocks, prompt, size)

    def ending_at(self, length: int) -> int:
        """Stands for a whole prompt that is this one's first `length` items."""
        block = length // self.block_size
        return hash((self.blocks[block], self.prompt[block * self.block_size : length], "end"))


class RoutingPolicy:
    """Remembers where prompts went. A replica is its index, and a set of them is a bit mask."""

    def __init__(self, max_sequences: int) -> None:
        self._max_sequences = max_sequences
        self._holders: OrderedDict[int, int] = OrderedDict()
        self._ends: OrderedDict[int, set[int]] = OrderedDict()
        """By a prompt's last whole block: the lengths of the prompts that have it."""

    def choose(self, prefixes: Prefixes, loads: Mapping[int, int]) -> int:
        """`loads` has the sequences that each available replica is working on."""
        matched = self._matched_blocks(prefixes, loads)
        idlest = min(loads.values())
        roomy = [index for index, load in loads.items() if not self._overloaded(load, idlest)]
        sticky = self._sticky_replicas(prefixes, max(matched.values()))
        chosen = min(
            [index for index in roomy if sticky >> index & 1] or roomy,
            key=lambda index: loads[index] * _TOKENS_PER_SEQUENCE - matched[index] * _BLOCK_TOKENS,
        )
        self._remember(prefixes, chosen)
        return chosen

    def forget(self, index: int | None = None) -> None:
        """One replica's cache is empty now, or everyone's."""
        if index is None:
            self._holders.clear()
            return
        for key, holders in list(self._holders.items()):
            self._holders[key] = holders & ~(1 << index)

    def _overloaded(self, load: int, idlest: int) -> bool:
        would_wait = idlest < self._max_sequences <= load
        return would_wait or load - idlest >= max(_TOLERATED_LEAD, idlest // 2)

    def _matched_blocks(self, prefixes: Prefixes, loads: Mapping[int, int]) -> dict[int, int]:
        matched = dict.fromkeys(loads, len(prefixes.blocks) - 1)
        matching = sum(1 << index for index in loads)
        for count, block in enumerate(prefixes.blocks[1:]):
            if ended := matching & ~self._holders.get(block, 0):
                matched |= {index: count for index in loads if ended >> index & 1}
                if not (matching := matching ^ ended):
                    break
        return matched

    def _sticky_replicas(self, prefixes: Prefixes, blocks: int) -> int:
        """Who was sent this very prompt, or an earlier turn of it. A shared preamble is not enough:
        it would send every group to one replica."""
        for block in range(blocks, -1, -1):
            for length in sorted(self._ends.get(prefixes.blocks[block], ()), reverse=True):
                fits = length <= len(prefixes.prompt)
                if fits and (holders := self._holders.get(prefixes.ending_at(length))):
                    return holders
        return 0

    def _remember(self, prefixes: Prefixes, index: int) -> None:
        holders = self._holders
        # Backwards, so that a prompt is forgotten from its end.
        for key in (prefixes.ending_at(len(prefixes.prompt)), *prefixes.blocks[:0:-1]):
            holders[key] = holders.pop(key, 0) | 1 << index
        last = prefixes.blocks[-1]
        self._ends[last] = self._ends.pop(last, set()) | {len(prefixes.prompt)}
        for table in (holders, self._ends):
            while len(table) > _MAX_ENTRIES:
                table.popitem(last=False)
