"""Splits Python source into its definitions, and hashes each one's syntax tree.

A hash ignores comments, docstrings, annotations, layout and line endings, and is the same on every Python version.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_NO_EFFECT = {"ctx", "kind", "type_comment", "annotation", "returns"}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    """A function, a method, or another statement of a module or a class."""

    names: frozenset[str]
    """The names that it binds, each prefixed with its enclosing classes, as in `BboxLoss.forward`."""
    lines: range
    hash: str


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _shape(node: Any) -> Any:
    if isinstance(node, list):
        return [_shape(each) for each in node if not _is_docstring(each)]
    if not isinstance(node, ast.AST):
        return node
    if isinstance(node, ast.JoinedStr):  # some Pythons put empty text between the parts
        return ["JoinedStr", [_shape(part) for part in node.values if getattr(part, "value", None) != ""]]
    fields = ((name, _shape(value)) for name, value in ast.iter_fields(node) if name not in _NO_EFFECT)
    return [type(node).__name__, *((name, value) for name, value in fields if value is not None and value != [])]


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _FUNCTIONS):
        return {statement.name}
    return {node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}


def _within(statements: Iterable[ast.stmt], prefix: str) -> Iterator[Definition]:
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            yield from _within(statement.body, f"{prefix}{statement.name}.")
        elif not (_is_docstring(statement) or isinstance(statement, ast.Import | ast.ImportFrom)):
            first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
            yield Definition(
                frozenset(prefix + name for name in _bound(statement)),
                range(first, (statement.end_lineno or first) + 1),
                hashlib.blake2b(ascii((prefix, _shape(statement))).encode(), digest_size=5).hexdigest(),
            )


def definitions(source: bytes) -> list[Definition]:
    """Return the source's definitions. Imports are left out: an imported name is checked where it is defined."""
    return list(_within(ast.parse(source).body, ""))
