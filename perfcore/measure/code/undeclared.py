"""A plugin's file without perfcore: its declarations go, and so do its other variants."""

import ast
import copy
import re
from typing import Any

from perfcore.measure.code.source import parsed

_API = ("experiment", "param", "reference", "variant")
_LEFT_OUT = ("from __future__", "if __name__ ==")


class _Undeclaring(ast.NodeTransformer):
    def __init__(self, line: int) -> None:
        self._line = line  # that declares the variant
        self._api: dict[str, str] = {}  # names that lead to perfcore, and what they are there
        self.chosen: ast.FunctionDef | ast.Assign | None = None
        self.declared: list[ast.FunctionDef] = []

    def _declaration(self, node: ast.AST) -> str | None:
        """Which function of the API it names or calls."""
        root, *rest = ast.unparse(node).partition("(")[0].split(".")
        name = ".".join(rest) or self._api.get(root)
        return name if root in self._api and name in _API else None

    def _is_chosen(self, node: Any) -> bool:
        return bool(node.lineno <= self._line <= node.end_lineno)

    def visit_Import(self, node: ast.Import) -> Any:
        self._api |= {a.asname or a.name: "" for a in node.names if a.name == "perfcore"}
        node.names = [alias for alias in node.names if alias.name != "perfcore"]
        return node if node.names else ast.Pass()

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if node.module != "perfcore" or any(alias.name not in _API for alias in node.names):
            return node
        self._api |= {alias.asname or alias.name: alias.name for alias in node.names}
        return ast.Pass()

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        kept: list[ast.expr] = []
        for decorator in node.decorator_list:
            if not (kind := self._declaration(decorator)):
                kept.append(decorator)
                continue
            self.declared.append(node)
            if kind == "experiment":
                self._api[node.name] = ""
            elif self._is_chosen(decorator):  # it never saw the decorators above it
                self.chosen, kept = node, []
        node.decorator_list = kept
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> Any:
        if self._declaration(node.value) == "experiment":
            self._api[ast.unparse(node.targets[0])] = ""
            return ast.Pass()
        if self._declaration(node.value) and self._is_chosen(node.value):
            self.chosen = node
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if not self._declaration(node.value):
            return self.generic_visit(node)
        if not self._is_chosen(node):
            return ast.Pass()
        self.chosen = ast.Assign([ast.Name("timed_variant", ast.Store())], self.visit(node.value))
        return self.chosen

    def visit_Call(self, node: ast.Call) -> Any:
        """`perfcore.param(8192)` is 8192, and `experiment.variant(function)` is the function."""
        given = [*node.args, *(each.value for each in node.keywords if each.arg == "default")]
        if given and self._declaration(node):
            return self.visit(given[0])
        return self.generic_visit(node)


def undeclared(text: str, line: int, builder: str) -> tuple[list[ast.stmt], str | None]:
    """What `builder` and the variant of that line need, and the variant's name there."""
    tree, walker = copy.deepcopy(parsed(text)), _Undeclaring(line)
    body = ast.fix_missing_locations(walker.visit(tree)).body[bool(ast.get_docstring(tree)) :]
    if not any(node is walker.chosen for node in body):
        return [], None
    chosen: Any = walker.chosen
    name = getattr(chosen, "name", None) or ast.unparse(chosen.targets[0])
    texts = {node: ast.unparse(node) for node in body if not isinstance(node, ast.Pass)}
    texts = {node: text for node, text in texts.items() if not text.startswith(_LEFT_OUT)}
    for node in reversed(list(texts)):  # what only another variant used goes with it
        if isinstance(node, ast.FunctionDef) and node is not chosen and node.name != builder:
            others = "\n".join(text for other, text in texts.items() if other is not node)
            is_plain = node in walker.declared or not node.decorator_list
            has_no_effect = is_plain or any("jit" in ast.unparse(d) for d in node.decorator_list)
            if node.name == name or (has_no_effect and not re.search(rf"\b{node.name}\b", others)):
                del texts[node]
    return [*texts], name
