"""Reads a pickle as a description: nothing that it names is imported or called."""

import io
import pickle
from typing import Any, ClassVar, Self


class Record:
    """A subclass stands for a name in the pickle, and an instance for a call of that name."""

    origin: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        record = super().__new__(cls)
        record.arguments = arguments
        record.state = None
        record.entries = {}
        return record

    def __call__(self, *_: Any) -> Self:
        """A pickle may call what a call returned. The first call stands for the whole chain."""
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def extend(self, _: Any) -> None:
        """A pickle fills a subclass of list in this way. No reader needs those items."""


class Describer(pickle.Unpickler):
    def find_class(self, module: str, name: str, /) -> type[Record]:
        # Every callable that a pickle can reach comes from here.
        return type("Record", (Record,), {"origin": f"{module}.{name}"})


def describe(pickled: bytes) -> Any:
    """Returns plain values and containers as they are, and a `Record` for everything else."""
    try:
        return Describer(io.BytesIO(pickled)).load()
    except (pickle.UnpicklingError, AttributeError, EOFError, IndexError, TypeError) as error:
        raise ValueError(f"a pickle that cannot be read as data ({error})") from error


def name_of(described: Any) -> str:
    """Names what a record stands for, for use in an error message."""
    origin: str = getattr(described, "origin", repr(described))
    # cloudpickle stores what a script defines as code, and not by name.
    if origin.endswith("._make_skeleton_class") and len(getattr(described, "arguments", ())) > 1:
        return f"the code of the class {described.arguments[1]}"
    return "the code of a function" if origin.startswith("cloudpickle.") else origin
