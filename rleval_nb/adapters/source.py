"""Reads from a layer's source what it changes. Training's layers must not be run to find out."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal

ANY_KEY = "*"
_Holds = Literal["result", "observation", "unsure", "other"]  # the first two are as the inner step gave them


def _parse(function: Callable[..., object]) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) else None


def _is_inner_step(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "step"


class _Flow:
    """Follows what an inner step returns through a function's variables, whatever the order of its branches."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._holds: dict[str, _Holds] = {}
        bound: set[int] = set()
        for node in sorted((each for each in nodes if isinstance(each, ast.Assign)), key=lambda each: each.lineno):
            value, target = self.holds(node.value), node.targets[0]
            if isinstance(target, ast.Tuple | ast.List) and value in ("result", "unsure"):
                first = target.elts[0]
                target = first.value if isinstance(first, ast.Starred) else first
                value = "observation" if value == "result" and target is first else value
            if isinstance(target, ast.Name):
                bound.add(id(target))
                self._holds[target.id] = value if self._holds.get(target.id, value) == value else "other"
        for other in nodes:
            if id(other) not in bound and (name := self._overwritten(other)):
                self._holds[name] = "other"

    def _overwritten(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.keyword) and node.arg == "out":
            return getattr(node.value, "id", None)
        if not isinstance(node, ast.Name | ast.Subscript) or not isinstance(node.ctx, ast.Store):
            return None
        while isinstance(node, ast.Subscript):
            if self.holds(node.value) == "result" and getattr(node.slice, "value", 0) != 0:
                return None  # the reward, a flag or the info
            node = node.value
        return getattr(node, "id", None)

    def holds(self, node: ast.AST | None) -> _Holds:
        match node:
            case ast.Name():
                return self._holds.get(node.id, "other")
            case ast.Tuple(elts=[first, *_]) | ast.List(elts=[first, *_]):
                found = self.holds(first)
                is_whole = found == ("result" if isinstance(first, ast.Starred) else "observation")
                return "result" if is_whole else "unsure" if found == "unsure" else "other"
            case ast.Starred(value=inner) | ast.Call(func=ast.Name(id="tuple" | "list"), args=[inner]):
                return self.holds(inner)
            case ast.Subscript(value=inner, slice=ast.Constant(value=0)) if self.holds(inner) == "result":
                return "observation"
            case ast.Subscript(value=inner, slice=ast.Slice(lower=None)) | ast.BinOp(left=inner, op=ast.Add()):
                return "result" if self.holds(inner) == "result" else "other"
            case ast.Call() if _is_inner_step(node):
                return "result"
            case ast.Call() if any(self.holds(each) == "result" for each in node.args):
                return "unsure"  # a helper gets all of it
        return "other"


def _own_changes(step: Callable[..., object]) -> tuple[bool, bool] | None:
    if (tree := _parse(step)) is None or len(tree.args.args) < 2:
        return None
    nodes, action = list(ast.walk(tree)), tree.args.args[1].arg
    calls = [node for node in nodes if isinstance(node, ast.Call) and _is_inner_step(node)]
    loops = (node for node in nodes if isinstance(node, ast.For | ast.While | ast.ListComp))
    repeats = any(_is_inner_step(inner) for loop in loops for inner in ast.walk(loop))
    given = [next(iter((*call.args, *(each.value for each in call.keywords))), None) for call in calls]
    stored = (node for node in nodes if isinstance(node, ast.Name | ast.Subscript) and isinstance(node.ctx, ast.Store))
    is_rebound = any(getattr(getattr(node, "value", node), "id", None) == action for node in stored)
    changes_action = repeats or is_rebound or any(getattr(each, "id", None) != action for each in given)
    flow = _Flow(nodes)
    returned = {flow.holds(node.value) for node in nodes if isinstance(node, ast.Return)}
    if not calls or ("unsure" in returned and not changes_action):
        return None
    return bool(returned - {"result", "unsure"}), changes_action


@lru_cache(maxsize=256)
def step_changes(cls: type) -> tuple[bool, bool] | None:
    """Whether a Gymnasium wrapper's ``step`` changes the observation, and the action. None if that cannot be told."""
    found = []
    for step in (vars(base)["step"] for base in cls.__mro__ if "step" in vars(base)):
        found.append(_own_changes(step))
        if "super" not in getattr(getattr(step, "__code__", None), "co_names", ()):
            break
    changes = any(each and each[0] for each in found), any(each and each[1] for each in found)
    return None if None in found and not any(changes) else changes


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
