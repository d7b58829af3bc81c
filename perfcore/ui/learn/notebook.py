"""A viewer's guesses and notes. They stay in their browser, so the server keeps nothing of them."""

import uuid
from collections.abc import Mapping

import streamlit as st

LONGEST_NOTE = 2000
_KEY = "notebook"
# Each entry is stored alone, so that two tabs do not overwrite each other's.
_SCRIPT = """export default function ({ data, setTriggerValue }) {
  const prefix = "perfcore.learn.";
  const done = (window.perfcoreWrites ??= new Set());
  for (const [key, [id, text]] of Object.entries(data.changes)) {
    if (done.has(id)) continue;
    done.add(id);
    text ? localStorage.setItem(prefix + key, text) : localStorage.removeItem(prefix + key);
  }
  if (data.is_wanted) {
    const ours = Object.entries(localStorage).filter(([key]) => key.startsWith(prefix));
    const named = ours.map(([key, text]) => [key.slice(prefix.length), text]);
    setTriggerValue("stored", { entries: Object.fromEntries(named) });
  }
}"""


class Notebook:
    """Texts by key. An empty one is no entry."""

    def __init__(self) -> None:
        self._stored: dict[str, str] | None = None  # until the browser has sent them
        self._changes: dict[str, tuple[str, str]] = {}  # each with an id, to be written once

    def get(self, key: str) -> str:
        return self._changes[key][1] if key in self._changes else (self._stored or {}).get(key, "")

    def put(self, key: str, text: str) -> None:
        self._changes[key] = (uuid.uuid4().hex, text)

    def load(self, entries: Mapping[str, object]) -> None:
        """A browser's strings can hold half a character, which could not be sent back to it."""
        cut = {key: str(text)[:LONGEST_NOTE] for key, text in entries.items()}
        self._stored = {key: text.encode(errors="replace").decode() for key, text in cut.items()}

    def sync(self) -> None:
        """Write the changes to the browser, and ask it once for what it has."""
        st.components.v2.component(_KEY, js=_SCRIPT)(
            key=f"{_KEY} sync",
            data={"changes": self._changes, "is_wanted": self._stored is None},
            on_stored_change=lambda: self.load(st.session_state[f"{_KEY} sync"].stored["entries"]),
        )


def mine() -> Notebook:
    notebook: Notebook = st.session_state.setdefault(_KEY, Notebook())
    return notebook
