"""A box out of a tensor, as one of several senders holds it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Slice:
    """In each dimension, `sizes` indices from `offsets` on."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def ends(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.offsets, self.sizes, strict=False)))

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.offsets, self.ends))

    def lies_in(self, shape: tuple[int, ...]) -> bool:
        """An empty one does not."""
        return len(self.offsets) == len(self.sizes) == len(shape) and all(
            0 <= start < end <= size
            for start, end, size in zip(self.offsets, self.ends, shape, strict=True)
        )

    def __str__(self) -> str:
        return f"[{', '.join(f'{span.start}:{span.stop}' for span in self.index)}]"
