"""The shape of one forward pass: a prefill, a part of one, or a decode step."""

from dataclasses import dataclass

from perfcore.llm.model import reach


@dataclass(frozen=True)
class ForwardPass:
    """`batch` sequences each bring `query_len` tokens, the last of which is number `context`."""

    batch: int
    query_len: int
    context: int
    decoding: bool

    @property
    def phase(self) -> str:
        return "decode" if self.decoding else "prefill"

    @property
    def tokens(self) -> int:
        return self.batch * self.query_len

    @property
    def scored_tokens(self) -> int:
        """A prompt needs logits only at its end."""
        return self.tokens if self.decoding else self.batch

    def pairs(self, window: int | None) -> int:
        """Query and key pairs under a causal mask, a token with itself included."""

        def up_to(tokens: int) -> int:
            seen = reach(window, tokens)
            return seen * (seen + 1) // 2 + (tokens - seen) * seen

        return self.batch * (up_to(self.context) - up_to(self.context - self.query_len))

    def keys_read(self, window: int | None) -> int:
        return self.batch * (reach(window, self.context - self.query_len + 1) + self.query_len - 1)


def prefill(batch: int, context: int) -> ForwardPass:
    return ForwardPass(batch, context, context, decoding=False)


def decode(batch: int, context: int, drafted: int = 0) -> ForwardPass:
    """The last of `context` tokens, and any `drafted` tokens after it that are to be checked."""
    return ForwardPass(batch, 1 + drafted, context + drafted, decoding=True)
