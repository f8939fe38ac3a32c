"""The record that an expression keeps of the call that made it, for its text and its pickle."""

from collections.abc import Sequence
from typing import Any

from cupyops.compiler.graph.node import Node
from cupyops.proximal.expression import SUM, Call, Coefficient, LinOp


def call(
    name: str, node: Node, *arguments: Any, is_complex: bool | None = None, **keywords: Any
) -> LinOp:
    """Return the expression for a node, which reads as this call. Keywords are plain data."""
    named = [f", {key}={value!r}" for key, value in keywords.items()]
    record = (name, *arguments, {"keywords": keywords}) if keywords else (name, *arguments)
    return LinOp(node, record, [f"{name}(", *_words(arguments), *named, ")"], is_complex=is_complex)


def parsed(record: Call) -> tuple[str, list[Any], dict[str, Any]]:
    """Return the name, the arguments and the keywords in the record of a call."""
    name, *arguments = record
    has_keywords = type(arguments[-1]) is dict and "keywords" in arguments[-1]
    keywords = arguments.pop()["keywords"] if has_keywords else {}
    return name, arguments, keywords


def changed(**options: tuple[Any, Any]) -> dict[str, Any]:
    """Return the options that differ from their defaults, given a pair of those for each."""
    return {name: value for name, (value, default) in options.items() if value != default}


def _words(arguments: Sequence[Any]) -> list[Any]:
    return [word for argument in arguments for word in (", ", *_spelled(argument))][1:]


def _spelled(argument: Any) -> list[Any]:
    if isinstance(argument, list):
        return ["[", *_words(argument), "]"]
    if isinstance(argument, LinOp):
        return [(argument, SUM)]
    return [argument if isinstance(argument, Coefficient) else repr(argument)]
