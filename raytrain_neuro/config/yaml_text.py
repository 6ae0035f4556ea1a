"""Reads YAML as people write it, within limits."""

import itertools
import re
from pathlib import Path
from typing import Any

import yaml

from raytrain_neuro.data.files.text import open_text
from raytrain_neuro.messages import InputError

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 20
_NUMBER = re.compile(r"^[-+]?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?$")
_REPLACED = {f"tag:yaml.org,2002:{kind}" for kind in ("bool", "int", "float", "timestamp", "value", "null")}


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars: `1e-4` is a number, while `no`, `1:30`, `007` and dates stay text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [resolver for resolver in resolvers if resolver[0] not in _REPLACED]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


for _kind, _pattern, _first in (
    ("bool", re.compile(r"^(?:true|false)$", re.I), "tTfF"),
    ("null", re.compile(r"^(?:~|null|Null|NULL|None|)$"), ["~", "n", "N", ""]),
    ("int", re.compile(r"^[-+]?(?:0|[1-9]\d{0,30})$"), "-+0123456789"),
    ("float", _NUMBER, "-+.0123456789"),
):
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", _pattern, list(_first))


def read_yaml(path: Path) -> Any:
    with open_text(path) as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: a space file may hold at most {MAX_BYTES >> 20} MB.")
    return parse_yaml(text, str(path))


def parse_yaml(text: str, origin: str) -> Any:
    # Editors and web pages put in tabs, no-break spaces and typographic signs, none of which YAML accepts.
    plain = {0xA0: " ", 0x2212: "-", 0x201C: '"', 0x201D: '"', 0x1A: None}
    try:
        loader = _Loader(text.translate(plain).expandtabs(4))
        node = loader.get_single_node()
        if node is None:
            return None
        _check(node, origin, 0, [MAX_VALUES])
        return loader.construct_document(node)
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MAX_DEPTH} deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {str(error).splitlines()[0]}.") from error


def _check(node: yaml.Node, origin: str, depth: int, allowance: list[int]) -> None:
    """Walk the document as if its aliases were expanded, before anything expands them."""
    allowance[0] -= 1
    if depth > MAX_DEPTH:
        raise RecursionError
    if allowance[0] < 0:
        raise InputError(f"{origin}: holds more than {MAX_VALUES:,} values once its aliases are expanded.")
    children = []
    if isinstance(node, yaml.SequenceNode):
        children = node.value
        if node.flow_style:
            _refuse_decimal_commas(children, origin)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                raise InputError(f"{origin}, line {key.start_mark.line + 1}: {key.value} is given twice.")
            seen.add(str(key.value))
            children += [key, value]
        if node.flow_style:
            _refuse_decimal_commas(children, origin)
    for child in children:
        _check(child, origin, depth + 1, allowance)


def _refuse_decimal_commas(items: list[yaml.Node], origin: str) -> None:
    """In brackets, YAML would silently read [0,1, 0,5] as four values."""
    pairs = list(itertools.pairwise(items))
    tight = [(left, right) for left, right in pairs if right.start_mark.index == left.end_mark.index + 1]
    for left, right in tight:
        whole_numbers = str(left.value).isdigit() and str(right.value).isdigit()
        if whole_numbers and (len(tight) < len(pairs) or re.match(r"0\d", right.value)):
            raise InputError(
                f"{origin}, line {left.start_mark.line + 1}: {left.value},{right.value} is ambiguous. "
                f"Write {left.value}.{right.value} for one number, or put a space after the comma for two."
            )
