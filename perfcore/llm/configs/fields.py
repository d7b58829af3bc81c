"""Typed reading of a config's fields. Every complaint names the field."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from perfcore.errors import InputError, quoted

MAX_LAYERS = 2048
MAX_SIZE = 2**24  # of any dimension; the largest vocabularies are near 2**18
MAX_CONTEXT = 2**31

# transformers leaves these out of a nested config when they equal its defaults, but always writes
# them at the top level. There, a missing one is a mistake, and a default would be another model's.
_CORE_SIZES = frozenset(
    ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")
)


class Fields:
    """One config, with its family's defaults and the other names that its fields go by."""

    def __init__(
        self,
        config: Mapping[str, Any],
        defaults: Mapping[str, Any],
        aliases: Mapping[str, str],
        prefix: str = "",
        *,
        abridged: bool = False,
    ) -> None:
        self._config, self._defaults, self._aliases = config, defaults, aliases
        self._prefix, self._abridged = prefix, abridged
        self._sizes: dict[str, int] = {}
        self.defaulted: dict[str, Any] = {}
        self.doubts: list[str] = []  # reasons why the count may not be the checkpoint's

    def _spellings(self, key: str) -> list[str]:
        return [name for name in (self._aliases.get(key, ""), key) if name]

    def _given(self, key: str) -> list[str]:
        return [name for name in self._spellings(key) if name in self._config]

    def has(self, key: str) -> bool:
        return any(self._config[name] is not None for name in self._given(key))

    def name(self, key: str) -> str:
        """The field as this config spells it."""
        return self._prefix + (self._given(key) or [key])[0]

    def shown(self, key: str) -> str:
        """The field with its value, for a message."""
        default = "" if self._given(key) else " by default"
        return f"{self.name(key)} ({self.raw(key)}{default})"

    def raw(self, key: str) -> Any:
        names = self._given(key)
        if not names:
            default = self._defaults.get(key)
            if key in _CORE_SIZES and not self._abridged:
                return None
            if default:
                self.defaulted[key] = default
            return default
        values = [self._config[name] for name in names]
        if len(values) > 1 and values[0] != values[-1]:
            raise InputError(
                f"{self._prefix}{names[0]} is {quoted(values[0])} but {names[-1]}, which means "
                f"the same, is {quoted(values[-1])}"
            )
        return values[0]

    def optional(self, key: str, low: int = 1, high: int = MAX_SIZE) -> int | None:
        """A whole number, or None where the field or its default is null."""
        value = number = self.raw(key)
        if value is None:
            return None
        if (isinstance(value, float) and value.is_integer()) or (
            isinstance(value, str) and re.fullmatch(r"[0-9]{1,12}", value)
        ):
            number = int(value)
        if type(number) is not int or not low <= number <= high:
            raise InputError(
                f"{self.name(key)} must be a whole number from {low} to {high:,}, "
                f"got {quoted(value)}"
            )
        if high == MAX_SIZE:
            self._sizes[key] = number
        return number

    def size(self, key: str, low: int = 1, high: int = MAX_SIZE) -> int:
        number = self.optional(key, low, high)
        if number is not None:
            return number
        if self._given(key):
            raise InputError(f"{self.name(key)} is null, and must be a whole number")
        raise InputError(f"{self._prefix}{' or '.join(self._spellings(key))} is missing")

    def flag(self, key: str) -> bool:
        """Null is false, as it is to transformers."""
        value = self.raw(key)
        if value is not None and not isinstance(value, bool):
            raise InputError(f"{self.name(key)} must be true or false, got {quoted(value)}")
        return bool(value)

    def choice(self, key: str, options: Collection[str]) -> str | None:
        value = self.raw(key)
        return None if value is None else self._one_of(key, value, options)

    def _one_of(self, key: str, value: object, options: Collection[str]) -> str:
        if not isinstance(value, str) or value not in options:
            raise InputError(f"{self.name(key)} has {quoted(value)}; expected {', '.join(options)}")
        return value

    def depth(self) -> int:
        return self.size("num_hidden_layers", high=MAX_LAYERS)

    def per_layer(self, key: str, options: Collection[str], form: type = list) -> list[str] | None:
        """One of `options` for each layer, where the config lists them."""
        listed = self.raw(key)
        if listed is None:
            return None
        if not isinstance(listed, list | str) or not isinstance(listed, form):
            raise InputError(f"{self.name(key)} must name each layer's kind, got {quoted(listed)}")
        if not 1 <= len(listed) <= MAX_LAYERS:
            raise InputError(f"{self.name(key)} must have from 1 to {MAX_LAYERS:,} layers")
        if self.has("num_hidden_layers") and len(listed) != self.depth():
            raise InputError(
                f"{self.name(key)} has {len(listed)} layers, which contradicts "
                f"{self.shown('num_hidden_layers')}"
            )
        return [self._one_of(key, kind, options) for kind in listed]

    def quotient(self, key: str, divisor_key: str) -> int:
        whole, rest = divmod(self.size(key), self.size(divisor_key))
        if rest:
            raise InputError(f"{self.shown(key)} must be a multiple of {self.shown(divisor_key)}")
        return whole

    def largest_size(self) -> str:
        return self.shown(max(self._sizes, key=self._sizes.__getitem__))

    def defaults_used(self) -> str:
        return ", ".join(f"{key}={json.dumps(value)}" for key, value in self.defaulted.items())
