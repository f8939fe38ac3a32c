"""The text of an expression, as it was written."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

from cupyops.proximal.expression import (
    ATOM,
    Constant,
    LinOp,
    Variable,
    Word,
    as_coefficient,
    origin_of,
    parts_of,
)


def names_of(variables: Sequence[Variable]) -> dict[Variable, str]:
    return {variable: f"x{i}" for i, variable in enumerate(variables)}


def spelled(x: LinOp, template: str = "{}", known: Mapping[Variable, str] | None = None) -> str:
    """Return the text of an expression, inside a template.

    A part that occurs twice gets a name, and so does each variable unless their names are `known`.
    """
    parts = parts_of(x)
    uses = Counter(operand for part in parts for operand in origin_of(part).operands)
    variables = known or names_of(x.variables())
    texts: dict[LinOp, tuple[str, int]] = {v: (name, ATOM) for v, name in variables.items()}
    definitions = [] if known else [f"{name} = {v!r}" for v, name in variables.items()]
    names = (f"t{i}" for i in count())

    def spell(word: Word) -> str:
        if not isinstance(word, tuple):
            return str(word)
        operand, least_tightness = word
        text, tightness = texts[operand]
        return text if tightness >= least_tightness else f"({text})"

    for part in parts:
        if isinstance(part, Constant):
            texts[part] = str(as_coefficient(part)), ATOM
        elif part not in texts:
            origin = origin_of(part)
            texts[part] = "".join(map(spell, origin.words)), origin.tightness
            if uses[part] > 1:
                name = next(names)
                definitions.append(f"{name} = {texts[part][0]}")
                texts[part] = name, ATOM
    where = f", where {'; '.join(definitions)}" if definitions else ""
    return template.format(texts[x][0]) + where
