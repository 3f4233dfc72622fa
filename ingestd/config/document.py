"""YAML into plain values, remembering the line of each key.

PyYAML's own constructor follows YAML 1.1, where `no` is false, `010` is 8, `1:30` is 90, `1e6` is text and
the last of two equal keys wins. So PyYAML only parses here. Whatever is not plainly a number, a boolean or
null stays text, and the schema converts it once it knows which type is wanted.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from ingestd.config.fields import Key
from ingestd.config.given import MAX_DEPTH, Given
from ingestd.config.text import read_text
from ingestd.errors import ConfigError

MAX_VALUES = 1_000_000  # aliases can multiply a short file without bound

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,30}|0x[0-9a-f]{1,30})")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|[-+]?\.inf|\.nan")
_UNTAGGED = "untagged"

# Text pasted from a web page or a word processor.
_PLAIN_CHARACTERS = str.maketrans(
    {"\N{NO-BREAK SPACE}": " ", "\N{NARROW NO-BREAK SPACE}": " ", "\N{ZERO WIDTH SPACE}": None}
)
_CURLY_QUOTES = "\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}\N{DOUBLE LOW-9 QUOTATION MARK}"


class _Parser(yaml.BaseLoader):
    def resolve(self, kind: object, value: object, implicit: object) -> str:
        return _UNTAGGED


class Document(Given):
    """One YAML file."""

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path.absolute().parent)
        self.path = path
        self._value_count = 0
        text = read_text(path).translate(_PLAIN_CHARACTERS)
        root = self._parse([line.rstrip(" \t") for line in text.split("\n")])
        self.value = None if root is None else self._convert(root, ())

    def _error(self, line: int, message: str) -> ConfigError:
        return ConfigError(f"{self.path}:{line}: {message}")

    def _parse(self, lines: list[str]) -> yaml.Node | None:
        text = "\n".join(lines)
        try:
            roots = [root for root in yaml.compose_all(text, _Parser) if root.value != ""]
        except yaml.MarkedYAMLError as error:
            raise self._error(*_explain_syntax(error, lines)) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise self._error(
                line, f"holds the control character {error.character:#04x}; remove it"
            ) from None
        except RecursionError:
            raise ConfigError(f"{self.path}: nested more than {MAX_DEPTH} levels deep") from None
        if len(roots) > 1:
            raise self._error(_line(roots[1]), "a second YAML document starts here; remove the --- above it")
        return roots[0] if roots else None

    def _convert(self, node: yaml.Node, key: Key) -> Any:
        self._value_count += 1
        if len(key) > MAX_DEPTH or self._value_count > MAX_VALUES:
            raise self._error(_line(node), "too large or too deeply nested; does an alias refer to itself?")
        if isinstance(node, yaml.MappingNode):
            converted = {}
            for name, (name_node, value_node) in self._entries(node).items():
                self.lines[*key, name] = _line(name_node)
                converted[name] = self._convert(value_node, (*key, name))
            return converted
        if isinstance(node, yaml.SequenceNode):
            self.lines.update({(*key, index): _line(item) for index, item in enumerate(node.value)})
            return [self._convert(item, (*key, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node)

    def _entries(self, node: yaml.MappingNode, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A map's own entries, over those that it takes from others with `<<`."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            if not isinstance(name, str):
                raise self._error(_line(name_node), "a key must be a plain name, not a list or a map")
            if name in own:
                raise self._error(
                    _line(name_node),
                    f"{name!r} is already set on line {_line(own[name][0])}; remove one or merge the two",
                )
            if name != "<<":
                own[name] = name_node, value_node
                continue
            for source in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                if not isinstance(source, yaml.MappingNode) or depth > MAX_DEPTH:
                    raise self._error(_line(name_node), "<< takes an alias of another map, as in <<: *name")
                merged = self._entries(source, depth + 1) | merged
        return merged | own

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text: str = node.value
        if node.tag != _UNTAGGED and not re.fullmatch(
            r"tag:yaml.org,2002:(str|int|float|bool|null)", node.tag
        ):
            raise self._error(_line(node), f"the tag {node.tag} has no meaning here; write the value itself")
        if node.tag.endswith(":str") or (node.style and node.tag == _UNTAGGED):
            return text
        if text.startswith(tuple(_CURLY_QUOTES)):
            raise self._error(_line(node), f'{text} has typographic quotes; use plain ones (") or none')
        lower = text.lower()
        if lower in _CONSTANTS:
            return _CONSTANTS[lower]
        if _INTEGER.fullmatch(lower):
            return int(lower, 0)
        if _FLOAT.fullmatch(lower) and not lower.isdecimal():
            return float(lower.replace(".inf", "inf").replace(".nan", "nan"))
        return text


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _explain_syntax(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The line of a syntax error, and its cause in the user's terms."""
    problem, context = error.problem or "", error.context or ""
    index = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    opened = error.context_mark.line if error.context_mark else index
    if "\t" in lines[index].partition("#")[0]:
        return index + 1, "YAML does not allow a tab here; replace it with spaces"
    if "://[" in lines[index]:
        return index + 1, 'an IPv6 address in a list needs quotes, as in ["tcp://[::1]:31001"]'
    if re.match(r"\s*\w+: +\{[\w.:]+\}[^\s#]", lines[index]):
        return index + 1, 'a value that starts with a brace needs quotes, as in name: "{sample}/run"'
    if "double-quoted" in context and "escape" in problem:
        return index + 1, "a backslash in double quotes starts an escape; use / or single quotes"
    if "quoted scalar" in context:
        return opened + 1, "the quote that opens here is never closed"
    if "flow" in context:
        return opened + 1, "a comma or a closing bracket is missing in the [...] or {...} here"
    if "simple key" in context:
        return opened + 1, "expected 'key: value', with a space after the colon"
    if "mapping values" in problem or "block" in context or "document start" in problem:
        for near in range(index - 1, -1, -1):
            if re.match(r"\s*\w+(:(?!//)\S|\s*=)", lines[near]):
                return near + 1, "expected 'key: value', with a space after the colon"
        return index + 1, "this line does not fit those above; check its indentation, and the colons on both"
    return index + 1, f"not valid YAML: {problem}; a value that starts with a symbol needs quotes"
