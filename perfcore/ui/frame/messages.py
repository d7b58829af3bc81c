"""Text from users and libraries on a page, and errors as one line each."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import streamlit as st

from perfcore.errors import InputError, PerfcoreError
from perfcore.experiments.spec import with_labels

DRAWN_PARAMS = "drawn params"  # the session's key for those of the controls on the page

_MOST_NOTICES = 8
# Nothing that Streamlit's Markdown acts on: no markup, emoji code, arrow or address.
_PLAIN = re.compile(r"(?!.*(www\.|--|\b_|_\b))[^\W\d](: |[\w ,.;()'/+=%?·×−–-])*", re.IGNORECASE)


def literal(text: str) -> str:
    """Text from a user or a library, as a code span that Markdown leaves alone."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"


def as_text(text: str) -> str:
    """A user's sentence for Markdown: as it is where that is safe, and otherwise as code."""
    return text if _PLAIN.fullmatch(text) else text and literal(text)


def labelled(message: object) -> str:
    """For Markdown, with each parameter called what its control is called."""
    drawn, text = st.session_state.get(DRAWN_PARAMS, ()), str(message)
    # In the middle of a sentence, "step" or "number" is as likely to be the plain word.
    named = [p for p in drawn if p.label.lower() != p.name or text.startswith(f"{p.name} ")]
    return as_text(with_labels(text, named))


def show_notices(notices: Sequence[str]) -> None:
    """They quote names from a file, which an alert would render as Markdown."""
    if notices:
        more = [f"… and {len(notices) - _MOST_NOTICES} more"] * (len(notices) > _MOST_NOTICES)
        with st.container(key=f"notices {hash(tuple(notices))}"):
            st.text("\n".join([*notices[:_MOST_NOTICES], *more]))


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the page with the message of an error that is meant for the user."""
    try:
        yield
    except InputError as error:
        st.error(f"{labelled(str(error).removesuffix('.'))}. Change it in the sidebar.")
        st.stop()
    except PerfcoreError as error:
        st.error(literal(str(error)))
        st.stop()
