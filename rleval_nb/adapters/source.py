"""Reads from a layer's source what it changes. Training's layers must not be run to find out."""

import ast
import inspect
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache

ANY_KEY = "*"


def _parse(function: Callable[..., object]) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) else None


def _is_inner_step(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step"


def _first(node: ast.AST | None) -> ast.AST | None:
    """The first of the values that it stands for, with any star, slice or sum of tuples taken off."""
    if isinstance(node, ast.Tuple | ast.List) and node.elts:
        return _first(node.elts[0]) if isinstance(node.elts[0], ast.Starred | ast.Subscript) else node.elts[0]
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return _first(node.left)
    if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "tuple" and node.args:
        return _first(node.args[0])
    return _first(node.value) if isinstance(node, ast.Starred | ast.Subscript) else node


def _assignments(tree: ast.AST) -> Counter[str]:
    """How often each variable is bound or written into."""
    counts: Counter[str] = Counter()
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node.value if isinstance(node, ast.Subscript) else node
            counts.update([target.id] if isinstance(target, ast.Name) else [])
    return counts


@lru_cache(maxsize=256)
def step_changes(step: Callable[..., object]) -> tuple[bool, bool] | None:
    """Whether a Gymnasium wrapper's ``step`` changes the observation, and the action. None without a source."""
    if (tree := _parse(step)) is None or len(tree.args.args) < 2:
        return None
    nodes, counts, action = list(ast.walk(tree)), _assignments(tree), tree.args.args[1].arg
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_inner_step(node)]
    if not calls:
        return None
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While | ast.ListComp))
    repeats = any(_is_inner_step(inner) for loop in loops for inner in ast.walk(loop))
    given = [value for call in calls for value in (*call.args, *(each.value for each in call.keywords))]
    changes_action = repeats or counts[action] > 0 or any(getattr(each, "id", None) != action for each in given)
    unchanged: set[str] = set()
    for node in sorted((each for each in nodes if isinstance(each, ast.Assign)), key=lambda each: each.lineno):
        value, target = _first(node.value), _first(node.targets[0])
        if (_is_inner_step(value) or getattr(value, "id", None) in unchanged) and isinstance(target, ast.Name):
            counts[target.id] -= 1
            unchanged.add(target.id)
    returned = [_first(node.value) for node in nodes if isinstance(node, ast.Return)]
    kept = {name for name in unchanged if not counts[name]}
    return not all(_is_inner_step(each) or getattr(each, "id", None) in kept for each in returned), changes_action


def _written(tree: ast.AST, batches: set[str]) -> Iterator[ast.AST]:
    for node in ast.walk(tree):
        target: ast.AST | None = None
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            target = node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            if node.func.attr in ("set", "set_", "update") and getattr(node.func.value, "id", None) in batches:
                yield node.args[0] if node.args else node
            elif node.func.attr.endswith("_"):  # in place
                target = node.func.value
        while isinstance(target, ast.Subscript):
            if getattr(target.value, "id", None) in batches:
                yield target.slice
            target = target.value


@lru_cache(maxsize=256)
def keys_written(method: Callable[..., object]) -> frozenset[str] | None:
    """The last part of each key that a transform's method sets in its tensordicts. None without a source."""
    if (tree := _parse(method)) is None:
        return None
    found = set()
    for key in _written(tree, {each.arg for each in tree.args.args[1:]}):
        last = key.elts[-1] if isinstance(key, ast.Tuple) and key.elts else key
        is_text = isinstance(last, ast.Constant) and isinstance(last.value, str)
        found.add(ast.literal_eval(last) if is_text else "reward" if "reward" in ast.unparse(last) else ANY_KEY)
    return frozenset(found)
