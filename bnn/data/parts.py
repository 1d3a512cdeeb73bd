"""How sources name their training part and their test part."""

from bnn.errors import DataError

_TRAINING_WORDS = ("train", "training")
# In order of preference: validation images stand in where a set has no test images.
_TEST_WORDS = ("test", "testing", "val", "valid", "validation")


def part_words(training: bool) -> tuple[str, ...]:
    return _TRAINING_WORDS if training else _TEST_WORDS


def missing_part(source: object, training: bool, fix: str = "") -> DataError:
    """The other part never stands in: an accuracy on training images would mislead."""
    wanted, held = ("training", "test") if training else ("test", "training")
    fix = fix or f"pass a file or folder that has the {wanted} images"
    return DataError(f"{source} has {held} images, but no {wanted} images that bnn can read; {fix}")
