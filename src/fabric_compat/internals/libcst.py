"""Index a LibCST tree in one pass of its code generator, which is several times faster than its metadata providers."""

from __future__ import annotations

from typing import Any

import libcst as cst
from libcst._nodes.internal import CodegenState

# Punctuation and white space, about which no rule asks.
_LAYOUT = frozenset(
    {
        *(cst.SimpleWhitespace, cst.ParenthesizedWhitespace, cst.TrailingWhitespace, cst.EmptyLine, cst.Newline),
        *(cst.Comma, cst.Dot, cst.Colon, cst.AssignEqual, cst.LeftParen, cst.RightParen),
        *(cst.LeftSquareBracket, cst.RightSquareBracket, cst.LeftCurlyBrace, cst.RightCurlyBrace),
    }
)


class TreeIndex(CodegenState):
    """The tokens of a module, and the parent and the place of each node.

    `nodes` is in the order of the text. `spans` has the indices of each node's first token and of the token after its
    last, by the node's `id`, which is hashed faster than the node. `inner_spans` leaves out the parentheses, commas and
    comments around a node, where it has any.
    """

    def __init__(self, module: cst.Module) -> None:
        super().__init__(module.default_indent, module.default_newline)
        self.nodes: list[cst.CSTNode] = []
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.spans: dict[int, tuple[int, int]] = {}
        self.inner_spans: dict[int, tuple[int, int]] = {}
        self._open: list[tuple[cst.CSTNode, int]] = [(module, 0)]
        self._recording: list[tuple[cst.CSTNode, int, cst.CSTNode | None, cst.CSTNode | None]] = []
        vars(self)["add_token"] = self.tokens.append
        module._codegen(self)
        del self.parents[module]

    def before_codegen(self, node: cst.CSTNode) -> None:
        if type(node) not in _LAYOUT:
            self.nodes.append(node)
            self.parents[node] = self._open[-1][0]
            self._open.append((node, len(self.tokens)))

    def after_codegen(self, node: cst.CSTNode) -> None:
        if type(node) not in _LAYOUT:
            self.spans[id(node)] = (self._open.pop()[1], len(self.tokens))

    def record_syntactic_position(
        self, node: cst.CSTNode, *, start_node: cst.CSTNode | None = None, end_node: cst.CSTNode | None = None
    ) -> Any:
        """Return a context for the node's own tokens. The index serves as that context, which saves making one."""
        self._recording.append((node, len(self.tokens), start_node, end_node))
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        node, start, first, last = self._recording.pop()
        if error[0] is None:
            self.inner_spans[id(node)] = (
                self.find_span(first)[0] if id(first) in self.spans else start,
                self.find_span(last)[1] if id(last) in self.spans else len(self.tokens),
            )

    def find_span(self, node: object) -> tuple[int, int]:
        return self.inner_spans.get(id(node)) or self.spans[id(node)]
