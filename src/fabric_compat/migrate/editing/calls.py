"""Read and rewrite the arguments of a call, and keep their layout."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence

import libcst as cst

NOT_LITERAL: object = type("NotLiteral", (), {})()
_PLAIN = cst.Module([])
_TIGHT = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_SPACED = cst.Comma(whitespace_after=cst.SimpleWhitespace(" "))
_NAMED_CONSTANTS = {"True": True, "False": False, "None": None}
_LITERALS = frozenset(
    {
        cst.Integer,
        cst.Float,
        cst.Imaginary,
        cst.SimpleString,
        cst.ConcatenatedString,
        cst.UnaryOperation,
        cst.List,
        cst.Tuple,
    }
)


def literal(node: cst.CSTNode) -> object:
    """The value of a constant, or of a list of them. Anything else is `NOT_LITERAL`."""
    if type(node) is cst.Name:
        return _NAMED_CONSTANTS.get(node.value, NOT_LITERAL)
    if type(node) not in _LITERALS:
        return NOT_LITERAL
    if type(node) is cst.SimpleString and node.value[0] in "'\"" and "\\" not in node.value and "\r" not in node.value:
        return node.raw_value
    try:
        return ast.literal_eval(f"({_PLAIN.code_for_node(node)})")
    except (ValueError, SyntaxError, TypeError):
        return NOT_LITERAL


def last_name(node: cst.CSTNode | None) -> str:
    """Return `c` for `a.b.c` and for `a.b.c()`."""
    # LibCST's classes are abstract, which makes `isinstance` slow, and this is the function that is called most.
    if type(node) is cst.Call:
        return last_name(node.func)
    return node.value if type(node) is cst.Name else node.attr.value if type(node) is cst.Attribute else ""


def receiver(call: cst.Call) -> cst.BaseExpression | None:
    return call.func.value if isinstance(call.func, cst.Attribute) else None


def is_starred(call: cst.Call) -> bool:
    return any(arg.star for arg in call.args)


def positions(call: cst.Call, order: Sequence[str], skip: int = 0) -> dict[str, int]:
    """Return the index in `call.args` of each parameter's argument. Those after a `*` are unknown, and left out."""
    found: dict[str, int] = {}
    is_certain = True
    for index, argument in enumerate(call.args[skip:], skip):
        is_certain = is_certain and not argument.star
        if argument.keyword is not None:
            found[argument.keyword.value] = index
        elif is_certain and index - skip < len(order):
            found[order[index - skip]] = index
    return found


def arguments(call: cst.Call, order: Sequence[str] = (), skip: int = 0) -> dict[str, cst.BaseExpression]:
    return {name: call.args[index].value for name, index in positions(call, order, skip).items()}


def keyword(name: str, value: cst.BaseExpression | str, like: cst.Arg | None = None) -> cst.Arg:
    value = cst.parse_expression(value) if isinstance(value, str) else value
    if like is None:
        return cst.Arg(value, cst.Name(name), _TIGHT)
    return like.with_changes(value=value, keyword=cst.Name(name), equal=like.equal if like.keyword else _TIGHT)


def with_keywords(
    call: cst.Call, names: Mapping[int, str | None], values: Mapping[str, cst.BaseExpression | str]
) -> cst.Call:
    """Give arguments new `names` by index (`None` removes one) and `values` by new name. Other values are appended."""
    kept: list[cst.Arg] = []
    for index, old in enumerate(call.args):
        if index not in names:
            kept.append(old)
        elif (name := names[index]) is not None:
            kept.append(keyword(name, values.get(name, old.value), old))
        elif kept and _has_comment(old) and not _has_comment(kept[-1]):
            kept[-1] = kept[-1].with_changes(comma=old.comma, whitespace_after_arg=old.whitespace_after_arg)
    added = [keyword(name, value) for name, value in values.items() if name not in names.values()]
    # The accelerator reads best in front of the other keywords.
    front = next((index for index, arg in enumerate(kept) if arg.keyword or arg.star == "**"), len(kept))
    kept[front:front] = [arg for arg in added if last_name(arg.keyword) == "accelerator"]
    return with_arguments(call, [*kept, *(arg for arg in added if arg not in kept)])


def with_arguments(call: cst.Call, args: Sequence[cst.Arg]) -> cst.Call:
    """Replace the arguments. The new last one gets the call's old ending, and the others a comma like its first."""
    if not call.args or not args:
        return call.with_changes(args=args, whitespace_before_args=cst.SimpleWhitespace(""))
    end = _after(call.args[-1])
    # The indentation of an argument that starts a line.
    between = _after(call.args[0]) if len(call.args) > 1 else call.whitespace_before_args
    laid_out = []
    for index, argument in enumerate(args):
        is_last, own = index == len(args) - 1, _after(argument)
        was_last = argument.comma is cst.MaybeSentinel.DEFAULT or own is end
        if not (is_last or was_last):
            laid_out.append(argument)
            continue
        space = _with_comments_of(own, end if is_last else between)
        if is_last and call.args[-1].comma is cst.MaybeSentinel.DEFAULT:
            laid_out.append(argument.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_arg=space))
        else:
            comma = cst.Comma(whitespace_after=space) if is_last or not space.empty else _SPACED
            laid_out.append(argument.with_changes(comma=comma, whitespace_after_arg=cst.SimpleWhitespace("")))
    return call.with_changes(args=laid_out)


def _after(argument: cst.Arg) -> cst.BaseParenthesizableWhitespace:
    has_own = isinstance(argument.comma, cst.Comma) and argument.whitespace_after_arg.empty
    return argument.comma.whitespace_after if has_own else argument.whitespace_after_arg  # type: ignore[union-attr]


def _with_comments_of(
    own: cst.BaseParenthesizableWhitespace, model: cst.BaseParenthesizableWhitespace
) -> cst.BaseParenthesizableWhitespace:
    if not isinstance(model, cst.ParenthesizedWhitespace):
        return own if any(_comments(own)) else model
    if isinstance(own, cst.ParenthesizedWhitespace):
        return model.with_changes(first_line=own.first_line, empty_lines=own.empty_lines)
    return model.with_changes(first_line=cst.TrailingWhitespace(), empty_lines=())


def _has_comment(argument: cst.Arg) -> bool:
    return any(_comments(_after(argument)))


def _comments(node: cst.CSTNode) -> Iterator[cst.Comment]:
    return (child for child in walk(node) if isinstance(child, cst.Comment))


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending = [node]
    while pending:
        yield (current := pending.pop())
        pending.extend(reversed(current.children))


def make_call(function: str | cst.BaseExpression, *values: cst.BaseExpression) -> cst.Call:
    function = cst.parse_expression(function) if isinstance(function, str) else function
    return cst.Call(function, [cst.Arg(value) for value in values])


def make_attribute(value: cst.BaseExpression, path: str) -> cst.BaseExpression:
    for name in path.split("."):
        value = cst.Attribute(value, cst.Name(name))
    return value
