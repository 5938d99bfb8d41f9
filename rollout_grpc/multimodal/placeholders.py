"""Where a prompt's images stand among its tokens."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rollout_grpc.core.errors import InvalidRequestError

_IMAGE_KEYS = 1 << 62
"""The prefix cache's keys from here to twice as much are images', and no token's."""


@dataclass(frozen=True)
class Expansion:
    """What the model's processor makes of one image's placeholder."""

    digest: int
    """Of the file."""
    token_ids: tuple[int, ...]
    marks: Mapping[str, tuple[int, ...]]
    """The processor's other inputs for each token, such as token types. They are 0 for text."""
    before: str = ""
    after: str = ""
    """Plain text around the tokens. A tokenizer may merge it with the prompt's own."""


@dataclass(frozen=True)
class ImageSet:
    """A request's images. They go through the processor together, as they do in a trainer."""

    files: tuple[bytes, ...]
    expansions: tuple[Expansion, ...]

    @property
    def key(self) -> tuple[int, ...]:
        return tuple(expansion.digest for expansion in self.expansions)


@dataclass(frozen=True)
class PlacedImages:
    images: ImageSet
    starts: tuple[int, ...]

    def __iter__(self) -> Iterator[tuple[int, Expansion]]:
        return zip(self.starts, self.images.expansions, strict=True)

    @property
    def end(self) -> int:
        """The position after the last image."""
        return self.starts[-1] + len(self.images.expansions[-1].token_ids)

    def cache_keys(self) -> dict[int, int]:
        """By position: the prefix cache knows an image's first token by the image."""
        return {
            start: _IMAGE_KEYS + (expansion.digest + len(expansion.token_ids)) % _IMAGE_KEYS
            for start, expansion in self
        }


def expand(
    token_ids: Sequence[int],
    images: ImageSet,
    placeholder: int,
    around: Sequence[Sequence[list[int]]],
) -> tuple[tuple[int, ...], PlacedImages]:
    """Finds each image's placeholder, whether it is that one token or already expanded.

    `around` holds, for each image, the tokens that go before and after one that is expanded here.
    """
    given, expansions = tuple(token_ids), images.expansions
    # Bare placeholders that stand side by side can look like one expansion.
    repeats = expansions[0].token_ids.count(placeholder) > 1
    all_bare = repeats and given.count(placeholder) == len(expansions)
    expanded: list[int] = []
    starts: list[int] = []
    at = 0
    while at < len(given):
        whole = expansions[len(starts)].token_ids if len(starts) < len(expansions) else ()
        if (
            whole
            and not all_bare
            and given[at] == whole[0]
            and given[at : at + len(whole)] == whole
        ):
            starts.append(len(expanded))
            expanded += whole
            at += len(whole)
            continue
        if given[at] != placeholder:
            expanded.append(given[at])
        elif whole:
            before, after = around[len(starts)]
            starts.append(len(expanded) + len(before))
            expanded += [*before, *whole, *after]
        else:
            raise _miscounted(images, placeholder, f"has a further one at position {at}")
        at += 1
    if len(starts) < len(expansions):
        raise _miscounted(images, placeholder, f"has {len(starts)}")
    return tuple(expanded), PlacedImages(images, tuple(starts))


def _miscounted(images: ImageSet, placeholder: int, found: str) -> InvalidRequestError:
    sizes = ", ".join(str(len(expansion.token_ids)) for expansion in images.expansions)
    return InvalidRequestError(
        f"The prompt needs {len(images.files)} placeholder(s), one for each image, but {found}. "
        f"A placeholder is the image token (id {placeholder}), or its whole expansion by the "
        f"model's processor ({sizes} tokens for these images)."
    )
