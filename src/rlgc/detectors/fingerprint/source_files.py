"""Digests of the user's source files and of those that they import, independent of the Python version."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import io
import json
import sysconfig
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

LIBRARY_ROOTS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2])
"""The standard library and rlgc itself."""
PACKAGE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}
DYNAMIC_IMPORT_FUNCTIONS = {"import_module", "__import__"}
LAYOUT_TOKENS = {tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT}


@cache
def _is_installed_from_source(package: str) -> bool:
    """Return whether pip installed `package` from a directory or a repository, so its version proves nothing."""
    with suppress(importlib.metadata.PackageNotFoundError):
        origin = json.loads(importlib.metadata.distribution(package).read_text("direct_url.json") or "{}")
        return package not in ("rlgc", "torch") and ("dir_info" in origin or "vcs_info" in origin)
    return False


def is_library_file(path: Path) -> bool:
    for directory_name, child_name in zip(path.parts, path.parts[1:], strict=False):
        if directory_name in PACKAGE_DIRECTORY_NAMES:
            return not _is_installed_from_source(child_name.removesuffix(".py"))
    return any(path.is_relative_to(root) for root in LIBRARY_ROOTS)


def normalize_source(source: str) -> str:
    """Return the tokens of `source`, without comments, blank lines or the width of its indentation."""
    try:
        tokens = list(tokenize.generate_tokens(io.StringIO(source).readline))
    except tokenize.TokenError, SyntaxError:
        return source
    return " ".join(
        tokenize.tok_name[token.type] if token.type in LAYOUT_TOKENS else token.string
        for token in tokens
        if token.type not in (tokenize.COMMENT, tokenize.NL)
    )


def _iterate_imports(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Yield the dotted name and the relative level of each possible import, in functions too."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, 0) for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                yield from ((f"{module}.{alias.name}" if module else alias.name, level) for alias in aliases)
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=[ast.Constant(str(name))]):
                if function in DYNAMIC_IMPORT_FUNCTIONS:
                    yield name, 0


@lru_cache(maxsize=1024)
def _parse_source(content: bytes) -> tuple[str, frozenset[tuple[str, int]]]:
    """Return the digest and the imports of a Python file."""
    try:
        source = importlib.util.decode_source(content)
        imports = frozenset(_iterate_imports(ast.parse(source)))
    except SyntaxError, ValueError:  # A worker may be written for another Python version.
        return hashlib.sha256(content).hexdigest(), frozenset()
    return hashlib.sha256(normalize_source(source).encode()).hexdigest(), imports


def _find_files_below(root: Path, name: str) -> Iterator[Path]:
    """Yield the file of each package and module along the dotted `name`."""
    for part in name.split("."):
        candidates = root / part / "__init__.py", root / f"{part}.py"
        yield from (path for path in candidates if path.is_file() and not is_library_file(path))
        root /= part


def find_module_files(name: str, import_roots: Sequence[Path]) -> Iterator[Path]:
    """Yield the user's files that `import name` may run, from `import_roots` or this process. Imports nothing."""
    roots = list(import_roots)
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name.partition(".")[0]):
            roots += [Path(location).parent for location in spec.submodule_search_locations or ()]
            if spec.has_location and spec.origin and not spec.submodule_search_locations:
                roots.append(Path(spec.origin).parent)
    for root in roots:
        yield from _find_files_below(root, name)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_files(paths: Iterable[Path], import_roots: Sequence[Path]) -> list[str]:
    """Return the sorted digests of `paths` and of the user's modules that they import, transitively."""
    digests: dict[Path, str] = {}
    pending = list(paths)
    while pending:
        path = pending.pop().resolve()
        if path in digests:
            continue
        if path.suffix != ".py":
            digests[path] = hash_file(path)
            continue
        digests[path], imports = _parse_source(path.read_bytes())
        for name, level in imports:
            if not level:
                pending += find_module_files(name, [path.parent, *import_roots])
            elif level <= len(path.parents):
                pending += _find_files_below(path.parents[level - 1], name)
    return sorted(digests.values())
