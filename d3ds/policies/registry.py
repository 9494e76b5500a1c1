"""Loads a policy's class by name, and hashes the code of a user's policy."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from d3ds.config.section import unknown_key_hint
from d3ds.errors import D3dsError
from d3ds.policies.base import Policy

BUILT_IN = {
    "d3": "d3ds.policies.d3:D3",
    "balance": "d3ds.policies.balance:Balance",
    "shuffle": "d3ds.policies.baselines:AsDrawn",
    "replay": "d3ds.policies.baselines:Replay",
    "greats": "d3ds.policies.greats:Greats",
    "reshuffle": "d3ds.experimental.controls:Reshuffle",
    "d3_reversed": "d3ds.experimental.controls:D3Reversed",
    "gradient_norm": "d3ds.experimental.controls:GradientNorm",
    "high_loss": "d3ds.experimental.loss_selection:HighLoss",
    "moderate_loss": "d3ds.experimental.loss_selection:ModerateLoss",
    "self_paced": "d3ds.experimental.loss_selection:SelfPaced",
}
"""Built-in names are short for references, which are loaded as a user's are."""


def policy_class(name: str) -> type[Policy]:
    """Import a built-in policy, `file.py:Class` or `module:Class`. This runs its code."""
    source, _, attribute = BUILT_IN.get(name, name).rpartition(":")
    try:
        module = (
            _run_file(Path(source).expanduser())
            if source.endswith(".py")
            else import_module(source)
        )
    except Exception as error:  # whatever the user's module raises
        raise D3dsError(f"policy: cannot load {source}: {_described(error)}") from error
    classes = {
        key: value
        for key, value in vars(module).items()
        if inspect.isclass(value) and issubclass(value, Policy) and value is not Policy
    }
    if attribute not in classes:
        hint = f"; {unknown_key_hint(attribute, list(classes))}" if classes else ""
        raise D3dsError(
            f"policy: {source} has no subclass of d3ds.Policy named '{attribute}'{hint}"
        )
    return classes[attribute]


def _run_file(path: Path) -> ModuleType:
    """Run a file from its source, since cached bytecode misses an edit made within a second."""
    path, source = path.resolve(), path.read_bytes()
    name = f"d3ds_policy_{_hash([bytes(path), source])}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:  # as for a script, its neighbours can be imported
            sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _described(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} ({error.filename})"
    line, trace = "", error.__traceback__
    while trace is not None:
        if trace.tb_frame.f_code.co_name == "<module>" and not line:
            line = f"line {trace.tb_lineno}: "
        trace = trace.tb_next
    return f"{line}{type(error).__name__}: {error}"


def code_digest(objects: Iterable[Any]) -> str:
    """Hash the files that define these objects' classes, and the local files that those import."""
    files: dict[Path, bytes] = {}
    compiled = []
    for kind in (kind for item in objects for kind in type(item).__mro__):
        if kind.__module__.partition(".")[0] in ("d3ds", *sys.stdlib_module_names):
            continue
        path = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
        if path.suffix == ".py" and path.is_file():
            _add_with_imports(path.resolve(), files)
        else:  # typed at a prompt
            methods = [m.__code__ for m in vars(kind).values() if inspect.isfunction(m)]
            compiled += [code.co_code + repr(code.co_consts).encode() for code in methods]
    return _hash([*files.values(), *compiled])


def _add_with_imports(path: Path, files: dict[Path, bytes]) -> None:
    if path in files or not path.is_file():
        return
    files[path] = path.read_bytes()
    for node in ast.walk(ast.parse(files[path])):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
                stem = name.strip(".").replace(".", "/")
                if stem and not stem.startswith("d3ds"):
                    _add_with_imports(path.parent / f"{stem}.py", files)
                    _add_with_imports(path.parent / stem / "__init__.py", files)


def _hash(contents: Iterable[bytes]) -> str:
    return hashlib.blake2b(b"\0".join(contents), digest_size=16).hexdigest()
