"""Finds the containers that a model's code modifies in place. They are state, such as caches and logs, not config."""

import ast
import dis
import inspect
import linecache
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType

MUTATING_METHODS = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "clear", "sort", "reverse", "fill"),
    *("update", "setdefault", "popitem", "move_to_end", "add", "discard", "subtract", "__setitem__"),
}
MUTATING_FUNCTIONS = {"heappush", "heappop", "heappushpop", "heapreplace", "insort", "shuffle", "copyto", "setattr"}
"""Library functions that modify their first argument."""
ACCESSOR_METHODS = {"get", "values", "items"}
CALL_METHODS = {"forward", "__call__"}
"""A caller names the instance instead of these."""

type Argument = tuple[str | None, int | str | None]
"""The name of a function, or None for any function, and the index or the keyword of an argument."""


def is_mutating_method(name: str) -> bool:
    is_in_place_tensor_method = name.endswith("_") and not name.endswith("__")
    return name in MUTATING_METHODS or is_in_place_tensor_method


@lru_cache(maxsize=256)
def _index_functions(source: str) -> dict[tuple[str, int], list[ast.AST]]:
    """Return the functions of `source` by `co_name` and `co_firstlineno`."""
    functions: dict[tuple[str, int], list[ast.AST]] = defaultdict(list)
    try:
        tree = ast.parse(source)
    except SyntaxError, ValueError:
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            functions["<lambda>", node.lineno].append(node)
        elif isinstance(node, ast.FunctionDef):
            functions[node.name, min([node.lineno, *(item.lineno for item in node.decorator_list)])].append(node)
    return dict(functions)


def _find_references(*expressions: ast.expr) -> Iterator[str]:
    """Yield each `variable` or `.attribute` whose value, or an item of it, one of `expressions` may evaluate to."""
    for expression in expressions:
        match expression:
            case ast.Name(id=name):
                yield name
            case ast.Attribute(attr=name):
                yield f".{name}"
            case ast.Subscript(value=value) | ast.Starred(value=value):
                yield from _find_references(value)
            case ast.Call(func=ast.Attribute(value=value, attr=method)) if method in ACCESSOR_METHODS:
                yield from _find_references(value)
            case ast.Call(func=ast.Name(id="getattr"), args=[_, ast.Constant(str(name)), *_]):
                yield f".{name}"
            case ast.Tuple(elts=values) | ast.List(elts=values) | ast.BoolOp(values=values):
                yield from _find_references(*values)
            case ast.IfExp(body=body, orelse=alternative):
                yield from _find_references(body, alternative)


class _FunctionEffects:
    """What the body of one function modifies, and what it passes to the functions that it calls."""

    def __init__(self, code: CodeType, definitions: list[ast.AST]) -> None:
        self._name = code.co_name
        self._parameters = [name for name in inspect.getargs(code).args if name not in ("self", "cls")]
        self._locals = {*code.co_varnames, *code.co_cellvars}.difference(self._parameters)
        self._mutated: set[str] = set()
        self._aliases: dict[str, set[str]] = defaultdict(set)
        self._arguments: dict[Argument, set[str]] = defaultdict(set)
        for definition in definitions:
            for node in ast.walk(definition):
                self._visit_node(node)

    def _visit_node(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(value=value, ctx=ast.Store() | ast.Del()):
                self._mutated.update(_find_references(value))
            case ast.Attribute(value=value, attr=method) if is_mutating_method(method):
                self._mutated.update(_find_references(value))
            case ast.Call(func=ast.Name(id=callee) | ast.Attribute(attr=callee), args=arguments, keywords=keywords):
                slots = [*enumerate(arguments), *((keyword.arg, keyword.value) for keyword in keywords)]
                for slot, value in slots:
                    self._arguments[callee, slot].update(_find_references(value))
                    self._arguments[None, slot].update(_find_references(value))
            case ast.Assign(targets=targets, value=value):
                self._add_aliases(targets, value)
            case ast.For(target=target, iter=value) | ast.comprehension(target=target, iter=value):
                self._add_aliases([target], value)
            case ast.NamedExpr() | ast.AnnAssign() if node.value:
                self._add_aliases([node.target], node.value)

    def _add_aliases(self, targets: list[ast.expr], value: ast.expr) -> None:
        for target in _find_references(*(target for target in targets if not isinstance(target, ast.Subscript))):
            self._aliases[target].update(_find_references(value))

    def resolve_mutations(self, mutated_arguments: set[Argument]) -> tuple[set[str], set[Argument]]:
        """Return the names that the function modifies, and those of its own arguments that it modifies."""
        passed = (references for argument, references in self._arguments.items() if argument in mutated_arguments)
        pending = list(self._mutated.union(*passed))
        references = set()
        while pending:
            if (reference := pending.pop()) not in references:
                references.add(reference)
                pending += self._aliases.get(reference, ())
        names = {reference.removeprefix(".") for reference in references - self._locals}
        own_arguments: set[Argument] = set()
        for index, parameter in enumerate(self._parameters):
            if parameter in references:
                callee = None if self._name in CALL_METHODS and index else self._name  # Index 0 is the input.
                own_arguments |= {(callee, index), (callee, parameter)}
        return names, own_arguments


def find_mutated_names(functions: list[CodeType]) -> set[str]:
    """Return the variables and attributes that `functions` modify: directly, through an alias or in a call."""
    names: set[str] = set()
    effects = []
    for code in functions:
        source = "".join(linecache.getlines(code.co_filename))
        if definitions := _index_functions(source).get((code.co_name, code.co_firstlineno)):
            effects.append(_FunctionEffects(code, definitions))
        elif _may_mutate(code):  # Without source, the receiver is unknown.
            names.update(code.co_names, code.co_freevars, code.co_varnames)

    mutated_arguments: set[Argument] = {(name, 0) for name in MUTATING_FUNCTIONS}
    previous_count = 0
    while len(mutated_arguments) > previous_count:
        previous_count = len(mutated_arguments)
        for function in effects:
            mutated_names, own_arguments = function.resolve_mutations(mutated_arguments)
            names |= mutated_names
            mutated_arguments |= own_arguments
    return names


def _may_mutate(code: CodeType) -> bool:
    stores_item = any(instruction.opname == "STORE_SUBSCR" for instruction in dis.get_instructions(code))
    return stores_item or any(map(is_mutating_method, code.co_names))
