"""What the choice of a kernel depends on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Hardware:
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    allows_wgmma: bool = True  # off, to measure on Hopper what Ampere and Ada run

    @property
    def has_tensor_bits(self) -> bool:
        """Whether 1-bit AND is native. Turing has only XOR, and Blackwell emulates both."""
        return (8, 0) <= self.capability <= (9, 0)

    @property
    def has_wgmma(self) -> bool:
        return self.capability == (9, 0) and self.allows_wgmma
