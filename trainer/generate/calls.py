"""Finds the tool calls in a completion's content, in the syntaxes that chat templates use."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

Call = tuple[str, Any]  # a tool's name, and its arguments

# A call's name and body, and an argument's name and value
_TAGS = (
    (r"<function=([^>\s]+)>(.*?)</function>", r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>"),
    (
        r'<[^<>]{0,16}(?:function|invoke) name="([^"]+)">(.*?)</[^<>]{0,16}(?:function|invoke)>',
        r'name="([^"]+)"[^>]*>(.*?)</[^<>]*param[^<>]*>',
    ),
    (
        r"<tool_call>\s*([\w.-]+)\s*((?:<arg_key>.*?)?)</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
)
_CALL_TAG = re.compile(r"<(?:tool|function)_?calls?>")
_OBJECT = re.compile(r'\{\s*["}]')
_JSON_CALL_START = re.compile(r'\{\s*"name"\s*:\s*"[^"]*"\s*,\s*"(?:arguments|parameters)"')
_PYTHON_CALLS = re.compile(r"[\w.]+\(.*\)", re.DOTALL)
_UNQUOTED_ARGUMENTS = re.compile(r"[^{]*\{[\w.-]+:")
_DELIMITED_STRING_OR_KEY = re.compile(r'<\|"\|>(.*?)<\|"\|>|(?<=[{,])([\w.-]+)(?=:)', re.DOTALL)
_ARGUMENT_KEYS = {"arguments", "parameters", "args"}
_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def find_calls(text: str, tool_names: Collection[str] = (), call_prefix: str = "") -> list[Call]:
    """Reads XML-like tags, Python calls and JSON objects. `call_prefix` precedes a tool's name in this template."""
    for call, argument in _TAGS:
        if tagged := re.findall(call, text, re.DOTALL):
            return [(name, _tagged_arguments(body, argument)) for name, body in tagged]
    has_prefix = bool(call_prefix) and call_prefix in text
    if has_prefix:
        tool_names = {*tool_names, *re.findall(rf"{re.escape(call_prefix)}[\s\[]*([\w.-]+)", text)}
    json_text = _convert_to_json(text) if has_prefix and _UNQUOTED_ARGUMENTS.match(text) else text
    calls = _find_python_calls(text, tool_names) or list(_find_json_calls(json_text, tool_names))
    return calls or ([build_unparsed_call(text)] if has_prefix or _CALL_TAG.search(text) else [])


def build_unparsed_call(text: str) -> Call:
    """Returns a call that equals only one with the same text, apart from white space."""
    return "", " ".join(text.split())


def same_calls(actual: Sequence[Call], expected: Sequence[Call]) -> bool:
    """In any order, and with the arguments in any order."""
    return sorted(map(_canonical, actual)) == sorted(map(_canonical, expected))


def _canonical(call: Call) -> str:
    whole_numbers = json.loads(json.dumps(call), parse_float=_number)
    return json.dumps(whole_numbers, sort_keys=True)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _find_python_calls(text: str, tool_names: Collection[str]) -> list[Call]:
    """Reads calls with literal keyword arguments, separated by commas or newlines. Nothing is executed."""
    starts = [text.find(f"{name}(") for name in tool_names if f"{name}(" in text]
    source = _PYTHON_CALLS.match(text, min(starts)) if starts else None
    if not source or "{" in text[: source.start()]:  # inside a JSON argument
        return []
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        module = _JsonConstants().visit(ast.parse(source[0]))
        expressions = [getattr(statement, "value", statement) for statement in module.body]
        calls = []
        for node in (node for expression in expressions for node in getattr(expression, "elts", [expression])):
            if not isinstance(node, ast.Call) or node.args:
                return []
            arguments = {keyword.arg: ast.literal_eval(keyword.value) for keyword in node.keywords}
            calls.append((ast.unparse(node.func), json.loads(json.dumps(arguments))))
        return calls
    return []


class _JsonConstants(ast.NodeTransformer):
    """Templates serialize the arguments of Python calls with `tojson`."""

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _convert_to_json(text: str) -> str:
    """Quotes the keys and strings of Gemma's syntax: `{city:<|"|>Oslo<|"|>}`."""
    return _DELIMITED_STRING_OR_KEY.sub(lambda match: json.dumps(match[2] or match[1]), text)


def _find_json_calls(text: str, tool_names: Collection[str]) -> Iterator[Call]:
    """An outermost JSON object is a call if it has a name and arguments, or if one of `tool_names` precedes it."""
    decoder = json.JSONDecoder()
    end = 0
    for opening in _OBJECT.finditer(text):
        start = opening.start()
        if start < end:
            continue
        words = re.findall(r"[\w.-]+", text[end:start].replace("functions.", " "))
        names = [word for word in words if word in tool_names]
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):  # an object nested in a malformed one is no call
            if names or _JSON_CALL_START.search(text, start):
                yield build_unparsed_call(text)
            return
        function = value["function"] if isinstance(value.get("function"), dict) else value
        name = function.get("name")
        argument_keys = function.keys() & _ARGUMENT_KEYS
        if isinstance(name, str) and argument_keys:
            yield name, _parsed(function[min(argument_keys)])
        elif names:
            yield names[-1], value
        elif isinstance(name, str) and name in tool_names and len(function) == 1:
            yield name, {}


def _tagged_arguments(body: str, argument: str) -> Any:
    if body.lstrip().startswith("{"):
        return _parsed(body)
    return {name: _parsed(value) for name, value in re.findall(argument, body, re.DOTALL)}


def _parsed(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
