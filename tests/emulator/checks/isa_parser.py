"""Parses the pseudocode that AMD's ISA guide gives for each instruction, into nested tuples."""

import re

TOKEN = re.compile(
    r"\d+'[A-Z](?=\()"  # a cast, as in 64'U(x)
    r"|(?:\d+')?(?:0x[0-9a-f]+|\d+(?:\.\d+)?)[FUL]*"  # a number, as in 8'0xff or 1ULL
    r"|\w+|\*\*|<<|>>|<>|&&|\|\||[-+<>=!]=|\S"
)
LEVELS = ["||", "&&", "|", "^", "&", "== != <>", "< <= > >=", "<< >>", "+ -", "* / %", "**"]
PRECEDENCE = {symbol: level for level, symbols in enumerate(LEVELS) for symbol in symbols.split()}
BLOCK_ENDS = ("elsif", "else", "endif", "endfor", ")", "")


def parse(text):
    parser = _Parser(text)
    block = parser.block()
    parser.expect("")
    return block


class _Parser:
    def __init__(self, text):
        code = re.sub("//.*", "", text)
        self._tokens = ["", *reversed(TOKEN.findall(code))]

    def peek(self):
        return self._tokens[-1]

    def take(self):
        return self._tokens.pop()

    def accept(self, token):
        found = self.peek() == token
        if found:
            self.take()
        return found

    def expect(self, token):
        assert self.accept(token), f"expected {token!r} before {self.peek()!r}"

    def block(self):
        statements = []
        while self.peek() not in BLOCK_ENDS:
            statements.append(self.statement())
            self.accept(";")
        return statements

    def statement(self):
        if self.accept("declare"):
            name = self.take()
            type_ = []
            while self.peek() != ";":
                type_.append(self.take())
            return ("declare", name, "[" in type_)
        if self.accept("if"):
            return self.conditional()
        if self.accept("for"):
            return self.loop()
        if self.accept("break"):
            return ("break",)
        if self.accept("return"):
            return ("return", self.expression())
        target = self.expression()
        if self.accept("="):
            return ("assign", target, self.expression())
        if self.peek() in ("+=", "-="):
            return ("assign", target, ("binary", self.take()[0], target, self.expression()))
        return ("return", target)  # a lambda's value

    def conditional(self):
        condition = self.expression()
        self.expect("then")
        chosen = self.block()
        if self.accept("elsif"):
            return ("if", condition, chosen, [self.conditional()])
        otherwise = self.block() if self.accept("else") else []
        self.expect("endif")
        return ("if", condition, chosen, otherwise)

    def loop(self):
        name = self.take()
        self.expect("in")
        first = self.expression()
        self.expect(":")
        last = self.expression()
        self.expect("do")
        body = self.block()
        self.expect("endfor")
        return ("for", name, first, last, body)

    def expression(self):
        condition = self.binary(0)
        if not self.accept("?"):
            return condition
        chosen = self.expression()
        self.expect(":")
        return ("choose", condition, chosen, self.expression())

    def binary(self, lowest_level):
        left = self.unary()
        while PRECEDENCE.get(self.peek(), -1) >= lowest_level:
            symbol = self.take()
            left = ("binary", symbol, left, self.binary(PRECEDENCE[symbol] + 1))
        return left

    def unary(self):
        if self.peek() in ("-", "+", "~", "!"):
            return ("unary", self.take(), self.unary())
        node = self.primary()
        while self.peek() in (".", "["):
            if self.take() == ".":
                node = ("view", node, self.take())
                continue
            first = self.expression()
            last = self.expression() if self.accept(":") else None
            self.expect("]")
            node = ("index", node, first, last)
        return node

    def several(self, end):
        items = []
        while not self.accept(end):
            items.append(self.expression())
            self.accept(",")
        return items

    def primary(self):
        token = self.take()
        if token == "(":
            [inner] = self.several(")")
            return inner
        if token == "{":
            return ("join", self.several("}"))
        if token == "lambda":
            self.expect("(")
            names = [name for _, name in self.several(")")]
            self.expect("(")
            body = self.block()
            self.expect(")")
            return ("lambda", names, body)
        if self.accept("("):
            return ("cast" if "'" in token else "call", token, self.several(")"))
        return ("number" if token[0].isdigit() else "name", token)
