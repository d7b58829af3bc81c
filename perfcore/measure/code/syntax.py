"""Python's syntax trees: the names in them, what nothing reads, and writing them out."""

import ast
import copy
import re
import tokenize
from collections.abc import Iterable, Sequence
from itertools import pairwise

_WIDTH = 100


def unparsed(node: ast.AST) -> str:
    """With long lines broken after commas that lie in brackets."""
    lines = ast.unparse(ast.fix_missing_locations(node)).splitlines()
    breaks: dict[int, list[int]] = {}
    depth = quoted = 0
    for token in tokenize.generate_tokens(iter(f"{line}\n" for line in lines).__next__):
        kind = tokenize.tok_name[token.exact_type]
        quoted += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        depth += (kind in ("LPAR", "LSQB", "LBRACE")) - (kind in ("RPAR", "RSQB", "RBRACE"))
        if kind == "COMMA" and depth and not quoted:
            breaks.setdefault(token.end[0] - 1, []).append(token.end[1])
    for number, columns in breaks.items():
        line, pieces = lines[number], [""]
        margin = " " * (len(line) - len(line.lstrip()) + 3)
        for start, stop in pairwise([0, *columns, len(line)]):
            if pieces[-1] and len(pieces[-1]) + stop - start > _WIDTH:
                pieces.append(margin)
            pieces[-1] += line[start:stop]
        lines[number] = "\n".join(pieces)
    return "\n".join(lines)


def bound_in(node: ast.AST) -> set[str]:
    names = set()
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            names.add(each.id)
        elif isinstance(each, ast.arg):
            names.add(each.arg)
        elif isinstance(each, ast.FunctionDef) and each is not node:
            names.add(each.name)
    return names


def read_in(node: ast.AST) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]


def defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    return bound_in(statement) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()


def _names_read(nodes: Iterable[ast.AST]) -> set[str]:
    parts = [part for node in nodes for part in ast.walk(node)]
    updated = [part.target for part in parts if isinstance(part, ast.AugAssign)]
    names = (part for part in parts if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def without_dead_values(body: list[ast.stmt]) -> list[ast.stmt]:
    """A function's statements, less the assignments that call nothing and that nothing reads."""
    parts = (part for statement in body for part in ast.walk(statement))
    read = _names_read(part for part in parts if isinstance(part, ast.FunctionDef | ast.Lambda))
    kept: list[ast.stmt] = []
    for statement in reversed(body):
        is_message = isinstance(getattr(statement, "value", None), ast.JoinedStr)
        has_effect = not is_message and any(
            isinstance(part, ast.Call)
            or (isinstance(part, ast.Attribute | ast.Subscript) and isinstance(part.ctx, ast.Store))
            for part in ast.walk(statement)
        )
        if has_effect or not isinstance(statement, ast.Assign) or bound_in(statement) & read:
            kept.insert(0, statement)
            read |= _names_read([statement])
    return kept


def needed_by(user: str, definitions: Sequence[str]) -> list[str]:
    """Those that the code `user` reaches, in their order. An import is a definition too."""
    nodes = {text: ast.parse(text).body[0] for text in definitions}
    read, kept = _names_read([ast.parse(user)]), set[str]()
    while more := {text for text, node in nodes.items() if defined_by(node) & read} - kept:
        kept |= more
        read |= _names_read(nodes[text] for text in more)
    return [text for text in definitions if text in kept]


def with_short_signature(node: ast.FunctionDef, text: str) -> str:
    """A Triton function's `text` from its `def` on, with only the annotations that Triton reads."""
    head = copy.deepcopy(node)
    head.body, head.returns = [ast.Pass()], None
    for argument in head.args.args:
        if argument.annotation and "constexpr" not in ast.unparse(argument.annotation):
            argument.annotation = None
    body = re.split(r"\)(?: -> .*)?:\n", text, maxsplit=1)[1]
    return unparsed(head).removesuffix("    pass") + body
