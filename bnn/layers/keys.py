"""What a layer's entry in model.yaml is made of. Add keys, but never change a meaning."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from bnn.values import MAX_ELEMENTS, MAX_REACH, Pair
from bnn.yaml_files import Schema

Storage = Literal["binary", "integer", "float", "number", "flag", "index"]


@dataclass(frozen=True)
class Array:
    """What one of a layer's arrays must be. A `number` is an integer or a float."""

    shape: tuple[int, ...]
    storage: Storage
    range: Pair = (-1, 1)  # of integers


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def repeated(*lengths: int) -> BeforeValidator:
    """Repeat a short list to the last of `lengths`: a size of 3 is [3, 3]."""

    def repeat(value: object) -> list[Any]:
        numbers = _listed(value)
        if len(numbers) not in lengths:
            raise ValueError(f"give {' or '.join(map(str, lengths))} numbers, not {len(numbers)}")
        return numbers * (lengths[-1] // len(numbers))

    return BeforeValidator(repeat)


def _printable(text: str) -> str:
    if not text.strip() or any(ord(c) < 32 or 127 <= ord(c) < 160 for c in text):
        raise ValueError("a name can't be blank, or hold line breaks or control characters")
    return text


OneOrMore = BeforeValidator(_listed)
Name = Annotated[str, Field(max_length=1000), AfterValidator(_printable)]
Count = Annotated[int, Field(ge=1, le=MAX_ELEMENTS)]
Reach = Annotated[int, Field(ge=1, le=MAX_REACH)]
Margin = Annotated[int, Field(ge=0, le=MAX_REACH)]
Sizes = Annotated[tuple[Reach, Reach], repeated(1, 2)]
Padding = Annotated[tuple[Margin, Margin, Margin, Margin], repeated(1, 2, 4)]


class LayerKeys(Schema):
    """The keys of every entry. Each kind of layer adds its own."""

    type: str
    name: Name | None = None
    inputs: Annotated[tuple[Name, ...], OneOrMore] = ()
