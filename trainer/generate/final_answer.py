"""Locates the final number or formula in a text, and compares it with a reference's.

Decimals and their fractions are compared exactly, and everything else by math-verify. Its own search is not used,
because it misses the number in `<answer>42</answer>` and reads the text between two prices as LaTeX.
"""

import re
from decimal import Decimal
from fractions import Fraction

from trainer.generate.math_process import verify_latex

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\w))?"
_SIGN = r"(?:(?<![\w)])-\$?)?"
_RATIONAL = re.compile(rf"({_SIGN})(?:(\d+) (?=\d+/))?({_DECIMAL})(?: ?/ ?({_DECIMAL}))?")
_OPERATOR = r"(?:[-+*×÷]|\\times|\\cdot|\\div)"
_ARITHMETIC = re.compile(rf"-?{_DECIMAL}(?: *{_OPERATOR} *{_DECIMAL})+")

_BRACES = r"\{[^{}]*+\}"
for _ in range(5):
    _BRACES = rf"\{{(?:[^{{}}]|{_BRACES})*+\}}"
_BOXED = re.compile(rf"\\(?:boxed|fbox)\s*({_BRACES})?")
_CANDIDATE = re.compile(
    # Delimited LaTeX. A `$` before a digit starts a price, so it closes nothing.
    r"\$\$(?P<display>[^$]{1,500})\$\$|\\\[(?P<brackets>.{1,500}?)\\\]|\\\((?P<parentheses>.{1,500}?)\\\)"
    r"|(?<!\\)\$(?P<inline>(?:\\\$|[^$\n]){1,500})(?<!\\)\$(?!\d)"
    # A fraction, a root or a multiple of pi without delimiters
    rf"|(?P<bare>-?(?<![\d.])(?:\d++(?:\.\d++)? ?)?\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:[\w\\^/+-]|{_BRACES})*+)"
    # A number with its operators. A hyphen is punctuation more often than subtraction.
    rf"|(?<![\^_])(?P<number>{_RATIONAL.pattern}(?: ?[+*×÷^/] ?(?:-?{_DECIMAL}|{_BRACES}))*)",
    re.DOTALL,
)
_PROSE = re.compile(r"(?<![^\s(])(?!sin|cos|tan|log|ln)[^\W\d_]{2,}(?![^\s.,:!?)])")
_FORMULA_CHARACTERS = re.compile(r"(?:\\[$%!,]|[ a-zA-Z0-9\\{}()\[\]^_+\-/=<>|&.,])+")
_FORMULA_SYNTAX = re.compile(r"\\[a-zA-Z]|\^|\d[a-z](?![a-z])|[\d)] ?[-+/] ?[a-z]\b|\b[a-z] ?[-+/]|, ?\S")
_QUANTITY = re.compile(rf"{_RATIONAL.pattern} [a-zA-Z/]+(?:\^\d)?")  # such as `5 m/s`
_REPLACEMENTS = {"\N{MINUS SIGN}": "-", "{,}": ",", ",\\!": ",", "π": "\\pi "}


def has_final_answer(reference: str) -> bool:
    expression = _find_expression(reference)
    if _RATIONAL.fullmatch(expression):
        return _parse_rational(expression) is not None
    return bool(expression) and verify_latex(expression)


def match_final_answer(completion: str, reference: str) -> bool:
    actual = _find_expression(completion)
    expected = _find_expression(reference)
    if not actual or not expected:
        return False
    if actual == expected:
        return True
    expected_value = _parse_rational(expected)
    actual_value = _parse_rational(actual)
    if expected_value is not None:
        if actual_value is not None:
            return actual_value == expected_value
        if _ARITHMETIC.fullmatch(actual):  # evaluating `12 + 30` would reward a copy of the question
            return False
    return verify_latex(_format_latex(expected_value) or expected, _format_latex(actual_value) or actual)


def _format_latex(value: Fraction | None) -> str:
    """Formats through Decimal, since `str` refuses integers of over 4,300 digits."""
    return "" if value is None else f"\\frac{{{Decimal(value.numerator)}}}{{{Decimal(value.denominator)}}}"


def _find_expression(text: str) -> str:
    """Returns the last `\\boxed` argument, the text if it is one formula, the last number or formula, or ""."""
    for old, new in _REPLACEMENTS.items():
        text = text.replace(old, new)
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text)
    if boxed := _BOXED.findall(text):
        return boxed[-1][1:-1].strip()
    formula = text.strip().removesuffix(".")
    return formula if _is_formula(formula) else _find_last_candidate(text)


def _is_formula(text: str) -> bool:
    """Returns whether all of `text` is undelimited mathematics that is more than a number with its unit."""
    if not _FORMULA_CHARACTERS.fullmatch(text) or text.startswith(("\\(", "\\[")):
        return False
    has_syntax = bool(_FORMULA_SYNTAX.search(re.sub(_DECIMAL, "0", text)))
    return has_syntax and not _QUANTITY.fullmatch(text) and not _has_prose(text)


def _find_last_candidate(text: str) -> str:
    for match in reversed(list(_CANDIDATE.finditer(text))):
        candidate = match[str(match.lastgroup)].strip()
        if match.lastgroup in ("bare", "number"):
            return candidate
        if _has_prose(candidate) or candidate.startswith("^"):
            if nested := _find_last_candidate(candidate):
                return nested
        elif re.search(r"\d|\\pi|\\infty", candidate):
            return re.split(r"=|\\approx", candidate)[-1].strip(" .,\n")
    return ""


def _has_prose(text: str) -> bool:
    return bool(_PROSE.search(re.sub(rf"\\(?:text\w*|mbox|mathrm){_BRACES}", "", text)))


def _parse_rational(expression: str) -> Fraction | None:
    """Parses a decimal, a fraction of decimals or a mixed number."""
    match = _RATIONAL.fullmatch(expression)
    if not match:
        return None
    parts = (match[2] or "0", match[3], match[4] or "1")
    integer, numerator, denominator = (Fraction(Decimal(part.replace(",", ""))) for part in parts)
    if denominator == 0:
        return None
    value = integer + numerator / denominator
    return -value if match[1] else value
