"""A call that a release accepted is still accepted, and means the same."""

import json
from pathlib import Path

import pytest

from tests.promises.surface import MODULES, surface

RELEASED = json.loads((Path(__file__).parents[1] / "data/signatures.json").read_text("utf-8"))


def accepts_all_calls_of(new, old):
    if isinstance(old, str):
        return new in (old, "writable")
    positional = [each for each in old if "POSITIONAL" in each]
    may_be_left_out = all(" = " in each or "VAR_" in each for each in new if each not in old)
    return new[: len(positional)] == positional and set(old) <= set(new) and may_be_left_out


@pytest.mark.parametrize("module", MODULES)
def test_released_names_keep_their_parameters(module):
    present = surface(module)
    released = {k.partition(":")[2]: v for k, v in RELEASED.items() if k.startswith(f"{module}:")}
    assert released
    assert released.keys() <= present.keys()
    assert [k for k, old in released.items() if not accepts_all_calls_of(present[k], old)] == []


@pytest.mark.parametrize(
    "new",
    [
        ["y: POSITIONAL_OR_KEYWORD", "k: KEYWORD_ONLY = 1"],
        ["x: POSITIONAL_OR_KEYWORD", "k: KEYWORD_ONLY = 2"],
        ["x: POSITIONAL_OR_KEYWORD"],
        ["w: POSITIONAL_OR_KEYWORD = 0", "x: POSITIONAL_OR_KEYWORD", "k: KEYWORD_ONLY = 1"],
        ["x: POSITIONAL_OR_KEYWORD", "k: KEYWORD_ONLY = 1", "needed: KEYWORD_ONLY"],
    ],
)
def test_a_break_is_noticed(new):
    old = ["x: POSITIONAL_OR_KEYWORD", "k: KEYWORD_ONLY = 1"]
    assert accepts_all_calls_of([*old, "more: KEYWORD_ONLY = None"], old)
    assert not accepts_all_calls_of(new, old)
