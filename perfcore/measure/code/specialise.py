"""A workload's methods as plain functions for one case, with all the code that they reach.

What depends only on the case or the card is written as its value, and a branch that is not taken is
left out. So are annotations and checks of arguments. Triton functions keep their bodies as written.
"""

import ast
import copy
import inspect
import re
import sys
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from itertools import zip_longest
from types import FunctionType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from triton.runtime.jit import JITCallable

from perfcore.kernels import _nvrtc
from perfcore.measure.code import syntax
from perfcore.measure.code.source import Ran, lines_of, node_of, parsed, text_of
from perfcore.measure.code.syntax import bound_in, defined_by, read_in, unparsed
from perfcore.workloads.base import Workload

_RUNS = ("perfcore.workloads", "perfcore.kernels")  # other modules only describe the case
CUDA_FOLDER = "CUDA_FOLDER"  # where a script writes its CUDA C++ files
_KEPT_CALL = "its figure is read from the call's result, and is not the call's time"
_WHOLE_MODEL = "it builds a whole model from a config, which takes more than a short file"


class NoScriptError(Exception):
    """Its message completes "There is no script: ..."."""


class _NoValueError(Exception):
    """It cannot be written down."""


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _is_ours(module: object) -> bool:
    return isinstance(module, ModuleType) and module.__name__.startswith("perfcore.")


class Program:
    """The imports and definitions gathered so far, each after those that it needs."""

    def __init__(self, workload: Workload, ran: Ran, taken: set[str]) -> None:
        self.workload, self.ran = workload, ran
        self.imports: set[str] = set()
        self.definitions: list[str] = []
        self._names: dict[object, str] = {}
        self.taken = set(taken)

    def _claim(self, key: object, name: str) -> str:
        while name in self.taken:
            name += "_"
        self.taken.add(name)
        self._names[key] = name
        return name

    def result_of(self, function: Any) -> str:
        """What a launcher's rule gave each time, such as the card's SMs or the chosen tile."""
        values = self.ran.results.get(getattr(function, "__code__", None), [])  # type: ignore[arg-type]
        if not values or values[0] is None or inspect.isgeneratorfunction(function):
            raise _NoValueError
        is_plain = all(isinstance(value, int | str | tuple) for value in values)
        if not is_plain or len(set(map(repr, values))) > 1 or "tensor(" in repr(values[0]):
            raise _NoValueError
        return self.written(values[0])

    def imported(self, statement: ast.Import | ast.ImportFrom, name: str) -> str:
        alias = next(a for a in statement.names if (a.asname or a.name).partition(".")[0] == name)
        if isinstance(statement, ast.ImportFrom) and str(statement.module).startswith("perfcore"):
            return self.reference(import_module(str(statement.module)), alias.name)
        alone = copy.copy(statement)
        alone.names = [alias]
        self.imports.add(ast.unparse(alone))
        return name

    def reference(self, module: ModuleType, name: str) -> str:
        """The script's name for a global of the module."""
        if module is _nvrtc and name == "_FOLDER":
            return CUDA_FOLDER
        path = str(module.__file__)
        body = parsed(text_of(path)).body
        node = next((each for each in reversed(body) if name in defined_by(each)), None)
        if isinstance(node, ast.Import | ast.ImportFrom):
            return self.imported(node, name)
        if node is None or (module, name) in self._names:
            return self._names.get((module, name), name)  # or else it is built in
        for each in sorted(defined_by(node)):
            self._claim((module, each), each)
        if isinstance(getattr(module, name), JITCallable):
            self.definitions.append(self._as_written(module, node))
        else:
            own: Any = copy.deepcopy(node)
            own = _Rewriter(self, module, own).visit(own)
            own.name = self._names[module, name]
            self.definitions.append(unparsed(own))
        return self._names[module, name]

    def _as_written(self, module: ModuleType, node: Any) -> str:
        text = lines_of(str(module.__file__), node.lineno, node.end_lineno)
        text = syntax.with_short_signature(node, text)
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} | {node.name}
        for name in sorted(names - bound_in(node)):
            if _is_ours(inner := getattr(module, name, None)):
                pattern = rf"(?<![\w.]){name}\.(\w+)"
                text = re.sub(pattern, partial(lambda m, at: self.reference(m, at[1]), inner), text)
            elif (renamed := self.reference(module, name)) != name:
                text = re.sub(rf"(?<![\w.]){name}\b", renamed, text)
        return text

    def method(self, name: str, after: type | None = None) -> str:
        """The function that stands for a method, or for the one that `super()` finds."""
        classes = type(self.workload).__mro__
        owner = next(
            c for c in classes[classes.index(after) + 1 if after else 0 :] if name in vars(c)
        )
        if (owner, name) not in self._names:
            member = vars(owner)[name]
            function = getattr(member, "func", None) or inspect.unwrap(member)
            node = copy.deepcopy(node_of(function.__code__))
            node.name, node.decorator_list = self._claim((owner, name), name), []
            node.args.args = node.args.args[not isinstance(member, staticmethod) :]
            node = _Rewriter(self, sys.modules[owner.__module__], node, owner).visit(node)
            if isinstance(member, cached_property):
                self.imports.add("from functools import cache")
                node.decorator_list = [_expression("cache")]
            self.definitions.append(unparsed(node))
        return self._names[owner, name]

    def written(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, str, torch.dtype) or (
            type(value) is float and value - value == 0
        ):
            return repr(value)
        if type(value) in (tuple, list) or isinstance(value, Generator):
            items = "".join(f"{self.written(item)}, " for item in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, tuple) and (kind := type(value)).__module__.startswith(_RUNS):
            fields = (f"{key}={self.written(item)}" for key, item in value._asdict().items())  # type: ignore[attr-defined]
            made = self.reference(sys.modules[kind.__module__], kind.__name__)
            return f"{made}({', '.join(fields)})"
        if type(value) is dict and all(type(item) in (bool, int, str) for item in value.values()):
            return repr(value)
        if isinstance(value, partial):
            self.imports.add("from functools import partial")
            keywords = (f"{name}={self.written(item)}" for name, item in value.keywords.items())
            return (
                f"partial({', '.join([*map(self.written, (value.func, *value.args)), *keywords])})"
            )
        name = getattr(value, "__name__", "")
        if isinstance(value, FunctionType) and value.__module__.startswith(_RUNS):
            module = sys.modules[value.__module__]
            if getattr(module, name, None) is value:
                return self.reference(module, name)
            if name == "<lambda>" and not value.__closure__:
                node = copy.deepcopy(node_of(value.__code__))
                return ast.unparse(_Rewriter(self, module, node).visit(node))
        if name and getattr(F, name, None) is value:
            self.imports.add("import torch.nn.functional as F")
            return f"F.{name}"
        raise _NoValueError


class _Rewriter(ast.NodeTransformer):
    """One definition. `owner` is its class, if it is a method of the workload."""

    def __init__(
        self, program: Program, module: ModuleType, root: ast.AST, owner: type | None = None
    ) -> None:
        self._program, self._module, self._owner = program, module, owner
        self._fields = root.body if isinstance(root, ast.ClassDef) else []
        self._local = bound_in(root) - (defined_by(root) if isinstance(root, ast.stmt) else set())
        self._reads = read_in(root)
        self._late: dict[str, ast.ImportFrom] = {}  # imported inside the function

    def _member(self, node: ast.AST) -> Any:
        """What `self.name` is, without calling it."""
        if self._owner and isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            return inspect.getattr_static(self._program.workload, node.attr, None)
        return None

    def _is_method(self, node: ast.AST) -> bool:
        if not (self._owner and isinstance(node, ast.Attribute)):
            return False
        member = getattr(type(self._program.workload), node.attr, None)
        is_own = ast.unparse(node.value) in ("self", "super()")
        return is_own and isinstance(member, FunctionType | cached_property)

    def _is_known(self, node: ast.expr) -> bool:
        """Whether it depends on the case alone, and evaluating it runs none of the timed code."""
        parts = list(ast.walk(node))
        names = {each.id for each in parts if isinstance(each, ast.Name)} - bound_in(node)
        if "self" not in names or names & self._local - {"self"} or isinstance(node, ast.Starred):
            return False
        for each in parts:
            if isinstance(each, ast.Lambda) or self._is_method(each):
                return False
            if isinstance(self._member(each), torch.device):
                return False
            if isinstance(each, ast.Call):
                root = re.split(r"\W", ast.unparse(each.func))[0]
                called = vars(self._module).get(root)
                home = called if isinstance(called, ModuleType) else inspect.getmodule(called)
                if home and home.__name__.startswith(("torch", *_RUNS)):
                    return False
        return True

    def visit(self, node: Any) -> Any:
        if self._owner and isinstance(node, ast.expr) and self._is_known(node):
            if isinstance(getattr(node, "ctx", None), ast.Store):
                is_model = "model" in self._program.workload.params
                raise NoScriptError(_WHOLE_MODEL if is_model else _KEPT_CALL)
            scope = vars(self._module) | {"self": self._program.workload}
            try:
                return _expression(self._program.written(eval(ast.unparse(node), scope)))
            except (_NoValueError, LookupError):  # perhaps on a branch that is not taken
                pass
        return super().visit(node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if self._owner and node.id == "self":
            raise NoScriptError(_WHOLE_MODEL)
        if node.id in self._late:
            node.id = self._program.imported(self._late[node.id], node.id)
        elif node.id not in self._local:
            node.id = self._program.reference(self._module, node.id)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        ran = self._module is not _nvrtc  # whose launch was caught, so its calls gave no results
        if ran and isinstance(node.func, ast.Name) and node.func.id not in self._local:
            with suppress(_NoValueError):
                return _expression(self._program.result_of(vars(self._module).get(node.func.id)))
        return self.generic_visit(node)

    def _module_named(self, name: str) -> Any:
        if (late := self._late.get(name)) is None:
            return None if name in self._local else vars(self._module).get(name)
        real = next(alias.name for alias in late.names if (alias.asname or alias.name) == name)
        return sys.modules.get(f"{late.module}.{real}") or (
            import_module(f"{late.module}.{real}") if late.module == "perfcore.kernels" else None
        )

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        if self._is_method(node):
            after = self._owner if isinstance(node.value, ast.Call) else None
            is_cached = isinstance(
                getattr(type(self._program.workload), node.attr), cached_property
            )
            return _expression(self._program.method(node.attr, after) + "()" * is_cached)
        if isinstance(self._member(node), torch.device):
            return _expression("DEVICE")
        if isinstance(node.value, ast.Name) and _is_ours(
            inner := self._module_named(node.value.id)
        ):
            self._program.taken |= {node.attr} & self._local  # which would hide the bare name
            return _expression(self._program.reference(inner, node.attr))
        return self.generic_visit(node)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> Any:
        if not str(node.module).startswith("perfcore"):
            return node
        self._late |= dict.fromkeys(defined_by(node), node)
        return None

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement, following in zip_longest(statements, statements[1:]):
            if kept and isinstance(kept[-1], ast.Return):
                break
            if isinstance(statement, ast.If) and self._always_returned(statement, following):
                return kept + self._block(statement.body)
            visited = self.visit(statement)
            kept += visited if isinstance(visited, list) else [visited] * bool(visited)
        return kept

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        body, node.body, node.returns = node.body, [], None
        self.generic_visit(node)
        if about := ast.get_docstring(ast.Module(body, [])):  # the rest is about other cases
            body[0] = ast.Expr(ast.Constant(" ".join(about.partition("\n\n")[0].split())))
        node.body = syntax.without_dead_values(self._block(body)) or [ast.Pass()]
        return node

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(node.arg)

    def visit_Assign(self, node: ast.Assign) -> ast.Assign:
        node.value = self.visit(node.value)
        node.targets = [*map(self.visit, node.targets)]
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if any(node is field for field in self._fields):
            return self.generic_visit(node)
        return node.value and self.visit(ast.Assign([node.target], node.value))

    def _binds_for_later(self, check: ast.If) -> bool:
        later = (each for each in self._reads if each.lineno > (check.end_lineno or 0))
        return any(each.id in bound_in(check.test) for each in later)

    def _ran(self, node: ast.stmt) -> bool:
        lines = range(node.lineno, (node.end_lineno or 0) + 1)
        return any((self._module.__file__, line) in self._program.ran.lines for line in lines)

    def _may_be_decided(self, node: ast.If) -> bool:
        """Whether the path that a launcher took here can stand for the test."""
        return self._ran(node) and ":=" not in ast.unparse(node.test)

    def _always_returned(self, node: ast.If, following: ast.stmt | None) -> bool:
        is_exit = isinstance(node.body[-1], ast.Return) and not node.orelse
        is_decided = is_exit and self._may_be_decided(node) and self._ran(node.body[-1])
        return is_decided and following is not None and not self._ran(following)

    def visit_If(self, node: ast.If) -> Any:
        if self._may_be_decided(node):
            if not self._ran(node.body[0]):
                return self._block(node.orelse)
            if node.orelse and not self._ran(node.orelse[0]):
                return self._block(node.body)
        is_check = isinstance(node.body[-1], ast.Raise) and not self._binds_for_later(node)
        if is_check and self._module.__name__.startswith(_RUNS) and self._module is not _nvrtc:
            return self._block(node.orelse)
        node.test = self.visit(node.test)
        if isinstance(node.test, ast.Constant):
            return self._block(node.body if node.test.value else node.orelse)
        node.body, node.orelse = self._block(node.body) or [ast.Pass()], self._block(node.orelse)
        return node

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        node.test = self.visit(node.test)
        if isinstance(node.test, ast.Constant):
            return self.visit(node.body if node.test.value else node.orelse)
        node.body, node.orelse = self.visit(node.body), self.visit(node.orelse)
        return node

    def visit_With(self, node: ast.With) -> Any:
        if ast.unparse(node.items[0]).startswith("launching("):
            return self._block(node.body)
        return self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> Any:
        """A workload's handlers only reword a library's error."""
        if node.handlers and not node.finalbody and "workloads" in self._module.__name__:
            return self._block(node.body + node.orelse)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        is_aside = ast.unparse(node).startswith(("_check_", "announce("))
        return None if is_aside else self.generic_visit(node)
