"""Parse a statement into a tree. Nothing in it is ever run as code.

statement = claim {"&" claim}
claim     = "(" statement ")" | sum comparison sum {comparison sum}
sum       = product {("+" | "-") product}
product   = factor {("*" | "/") factor}
factor    = {"+" | "-"} (number | name ["[" label {"," label} "]"] | "(" sum ")")
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

MOST_CHARACTERS, _DEEPEST = 20_000, 40
PLAIN_NAME = r"[^\W\d][\w.:]*"
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<name>{PLAIN_NAME}|`[^`]+`)
    | (?P<index>\[(?:"[^"]*"|'[^']*'(?=\s*[],])|[^]])*+\])
    | (?P<comparison><=|>=|==|[<>=≤≥])
    | (?P<symbol>[-−+*/&()])
    | (?P<other>!=|\S)
    )""",
    re.VERBOSE,
)
_LABEL = re.compile(r"""\s*(?:"(?P<double>[^"]*)"|'(?P<single>[^']*)'|(?P<bare>[^,]*?))\s*(?:,|\]\Z)""")
_SPELLINGS = {"==": "=", "≤": "<=", "≥": ">=", "−": "-"}
_HINTS = {
    "!=": "To weigh a difference against an equality, pass the equality as against=.",
    "|": "There is no 'or'. A name that holds such a character goes in backticks.",
    "or": "There is no 'or'. Test each part on its own.",
    "and": "Join claims with &.",
    ",": "Join claims with &.",
    "(": "There are no functions: make it a pm.Deterministic. A name with brackets goes in backticks.",
    "`": "This backtick is never closed.",
    "[": "This bracket is never closed.",
    "*": "There are no powers: make it a pm.Deterministic.",
    "^": "There are no powers: make it a pm.Deterministic.",
}

Span = tuple[int, int]


class StatementError(Exception):
    """What is wrong with a statement, and where."""

    def __init__(self, message: str, span: Span) -> None:
        super().__init__(message)
        self.span = span


@dataclass(frozen=True)
class Token:
    kind: str
    text: str
    span: Span


@dataclass(frozen=True)
class Label:
    text: str
    is_quoted: bool
    span: Span


@dataclass(frozen=True)
class Name:
    text: str
    labels: tuple[Label, ...]
    span: Span


@dataclass(frozen=True)
class Number:
    value: float
    span: Span


@dataclass(frozen=True)
class Chain:
    """Operands with an operator between each two: a sum, a product, or comparisons."""

    operands: tuple["Name | Number | Chain", ...]
    operators: tuple[str, ...]
    span: Span


Node = Name | Number | Chain


def parse(text: str) -> list[Chain]:
    """A chain of comparisons for each claim."""
    parser = _Parser(text)
    claims = parser.statement()
    parser.expect("end", "& or the end")
    return claims


def names_in(node: Node) -> Iterator[Name]:
    if isinstance(node, Name):
        yield node
    for operand in node.operands if isinstance(node, Chain) else ():
        yield from names_in(operand)


def _labels(index: Token) -> tuple[Label, ...]:
    labels, at = [], 1
    while at < len(index.text) and (found := _LABEL.match(index.text, at)):
        kind, at = str(found.lastgroup), found.end()
        start, stop = (index.span[0] + end for end in found.span(kind))
        if kind == "bare" and start == stop:
            raise StatementError("Expected a label or a position.", (start, start + 1))
        labels.append(Label(found[kind], kind != "bare", (start, stop)))
    return tuple(labels)


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens, self._at, depth = [], 0, 0
        for found in _TOKEN.finditer(text.rstrip()):
            kind = str(found.lastgroup)
            self._tokens.append(Token(kind, _SPELLINGS.get(found[kind], found[kind]), found.span(kind)))
            if (depth := depth + (found[kind] == "(") - (found[kind] == ")")) > _DEEPEST:
                raise StatementError(f"Brackets go over {_DEEPEST} deep.", found.span(kind))
        self._tokens.append(Token("end", "", (len(text.rstrip()), len(text.rstrip()) + 1)))

    @property
    def _next(self) -> Token:
        return self._tokens[self._at]

    def _take(self, *wanted: str) -> Token | None:
        """The next token, if it is of one of these kinds or is one of these symbols."""
        token = self._next
        if (token.text if token.kind == "symbol" else token.kind) not in wanted:
            return None
        self._at += token.kind != "end"
        return token

    def _unexpected(self, wanted: str) -> StatementError:
        token = self._next
        found = "the statement ends" if token.kind == "end" else f"found {token.text!r}"
        return StatementError(
            f"Expected {wanted}, but {found}. {_HINTS.get(token.text, '')}".strip(), token.span
        )

    def expect(self, wanted: str, words: str) -> None:
        if not self._take(wanted):
            raise self._unexpected(words)

    def statement(self) -> list[Chain]:
        claims = self._claim()
        while self._take("&"):
            claims += self._claim()
        return claims

    def _claim(self) -> list[Chain]:
        if self._opens_a_statement():
            self._take("(")
            claims = self.statement()
            self.expect(")", "')'")
            return claims
        before = self._at
        chain = self._chain(self._sum, "comparison")
        if not any(token.kind == "comparison" for token in self._tokens[before : self._at]):
            raise self._unexpected("a comparison, such as = 0 or > 0")
        assert isinstance(chain, Chain)
        return [chain]

    def _opens_a_statement(self) -> bool:
        depth = 0
        for at in range(self._at, len(self._tokens)):
            token = self._tokens[at]
            if (depth := depth + (token.text == "(") - (token.text == ")")) <= 0:
                return False
            if token.kind == "comparison":
                return True
        return False

    def _chain(self, operand: Callable[[], Node], *operators: str) -> Node:
        start, operands, between = self._next.span[0], [operand()], []
        while token := self._take(*operators):
            between.append(token.text)
            operands.append(operand())
        span = start, self._tokens[self._at - 1].span[1]
        return Chain(tuple(operands), tuple(between), span) if between else operands[0]

    def _sum(self) -> Node:
        return self._chain(lambda: self._chain(self._factor, "*", "/"), "+", "-")

    def _factor(self) -> Node:
        start, is_negative = self._next.span[0], False
        while sign := self._take("+", "-"):
            is_negative ^= sign.text == "-"
        node = self._unsigned()
        return Chain((Number(0.0, node.span), node), ("-",), (start, node.span[1])) if is_negative else node

    def _unsigned(self) -> Node:
        if token := self._take("number"):
            if not math.isfinite(value := float(token.text)):
                raise StatementError("This number is too large.", token.span)
            return Number(value, token.span)
        if token := self._take("name"):
            labels, end = tuple[Label, ...](), token.span[1]
            while index := self._take("index"):
                labels, end = labels + _labels(index), index.span[1]
            return Name(token.text.strip("`"), labels, (token.span[0], end))
        self.expect("(", "a name or a number")
        node = self._sum()
        self.expect(")", "')'")
        return node
