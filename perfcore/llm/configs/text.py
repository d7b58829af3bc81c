"""A config.json as a dictionary, however an editor saved it or a person pasted it."""

import json
import pickle
import re
import threading
import unicodedata
from typing import Any

from perfcore import files
from perfcore.errors import InputError, quoted
from perfcore.processes.child import Child, Report

MAX_BYTES = 5_000_000
_MOST_MARKS = 500_000
_MOST_CHARS_IN_PROCESS = 100_000  # a longer text could hold up a server's other viewers
_MOST_CHARS_TO_TIDY = 1_000_000

Config = dict[str, Any]

_one_child = threading.Lock()

_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_FOREIGN = re.compile(
    rf"{_STRING}|'(?P<single>(?:[^'\\\n]|\\.)*+)(?P<closed>')?"
    r"|(?P<comment>(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z))|\b(?P<word>True|False|None)\b"
)
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[}}\]])")
_FENCE = re.compile(r"^[ \t]*+(?:```|~~~)", re.MULTILINE)
_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPOGRAPHY = str.maketrans("“”„‘’", '"""\'\'', "\ufeff\u200b")  # noqa: RUF001


def special_float(entry: dict[str, Any]) -> Any:
    """A hook for JSON objects: transformers saves an infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if list(entry) == ["__float__"] else entry


def _as_json(match: re.Match[str]) -> str:
    if match["closed"]:
        return json.dumps(match["single"])
    if match["comment"]:
        return "\n" * match[0].count("\n")
    return _WORDS.get(match["word"], match[0])


def _tidy(text: str) -> str:
    """Undo what chat, word processors and `print(config)` do. Line numbers stay as they were."""
    text = unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY)
    if fence := _FENCE.search(text):
        text = "\n" * text.count("\n", 0, fence.start()) + text[fence.end() :]
    before, brace, rest = _FOREIGN.sub(_as_json, text).partition("{")
    if not brace or before.rstrip().endswith("[") or re.search(r'"\s*:', before):
        raise InputError("not a config.json: expected one JSON object, in braces")
    return "\n" * before.count("\n") + _LAST_COMMA.sub(lambda m: m[1] or " ", brace + rest)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> Config:
    config: Config = {}
    for key, value in pairs:
        if config.setdefault(key, value) is not value and config[key] != value:
            raise InputError(
                f"{quoted(key)} is given twice, as {quoted(config[key])} and {quoted(value)}"
            )
    return config


def _load(text: str) -> Any:
    decoder = json.JSONDecoder(object_pairs_hook=_without_conflicts, strict=False)
    try:
        return decoder.decode(text)
    except json.JSONDecodeError:
        if len(text) > _MOST_CHARS_TO_TIDY:
            raise
        text = _tidy(text)
    config, end = decoder.raw_decode(text, text.index("{"))
    if re.search(r'[{}]|"\s*:', text[end:]):
        raise json.JSONDecodeError("more follows the end of the config", text, end)
    return config


def parse(data: bytes | str) -> Config:
    text = files.text_of(
        data.encode(errors="replace") if isinstance(data, str) else data, MAX_BYTES
    )
    if text.lstrip().startswith("<"):
        raise InputError("it is a web page or XML; save the raw config.json instead")
    if sum(map(text.count, ",[{'#")) > _MOST_MARKS:
        raise InputError("not a config.json: it holds hundreds of thousands of values")
    if not text.strip():
        raise InputError("the config is empty")
    if len(text) <= _MOST_CHARS_IN_PROCESS:
        return from_text(lambda stage: None, text)
    with _one_child, Child(__name__) as child:
        config: Config = child.call("from_text", text)
    return config


def from_text(report: Report, text: str) -> Config:
    try:
        config = _load(text)
        if len(text) > _MOST_CHARS_IN_PROCESS:
            pickle.dumps(config)  # as the child will, which fails on less nesting than reading does
    except InputError:
        raise
    except json.JSONDecodeError as error:
        cut_short = not error.doc[error.pos :].strip()
        cause = "it ends before its closing brace" if cut_short else error.msg.removesuffix(" at")
        raise InputError(f"not valid JSON at line {error.lineno}: {cause}") from None
    except RecursionError:
        raise InputError("not a config.json: it is nested too deeply") from None
    except ValueError:
        raise InputError("not a config.json: it holds a number of thousands of digits") from None
    if not isinstance(config, dict):
        raise InputError("not a config.json: expected one JSON object, in braces")
    return config
