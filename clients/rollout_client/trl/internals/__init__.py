"""Every use of a name that TRL does not make public. Each module checks its names on import.

TRL's modules are never changed. Where one of its functions builds a part that we replace, a private
copy of the function runs with that name bound to ours. The base classes here turn TRL's private
methods into the hooks that the rest of the adapter fills in.
"""

import builtins
import types
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any


def require(
    module: types.ModuleType, has: Mapping[str, str], uses: Mapping[str, str] | None = None
) -> None:
    """Fails now for a library whose insides have moved, and not in the middle of a run.

    `has` lists the attributes of each class, and `uses` the names or texts in each function.
    """

    def find(path: str) -> Any:
        found: Any = module
        for name in filter(None, path.split(".")):
            found = getattr(found, name, None)
        return found

    def used_by(function: str) -> tuple[object, ...]:
        code = find(f"{function}.__code__")
        return (*code.co_names, *code.co_consts) if code else ()

    missing = [
        f"{owner}.{name}".lstrip(".")
        for owner, names in has.items()
        for name in names.split()
        if find(f"{owner}.{name}") is None
    ] + [
        f"{name} in {function}"
        for function, names in (uses or {}).items()
        for name in names.split()
        if name not in used_by(function)
    ]
    if missing:
        package = module.__name__.partition(".")[0]
        raise ImportError(
            f"{package} {version(package)} lacks what the adapter relies on: {', '.join(missing)}. "
            "Install a version that has it with: pip install 'rollout-grpc[trl]'"
        )


def rebound(
    function: Any, texts: Mapping[str, str] | None = None, /, **names: object
) -> Callable[..., Any]:
    """A copy of `function` with some of its literal `texts` replaced, and some of its `names`.

    Those are globals, or what it imports by itself.
    """

    def import_(
        name: str, globals_: Any = None, locals_: Any = None, wanted: Any = (), level: int = 0
    ) -> object:
        module = builtins.__import__(name, globals_, locals_, wanted, level)
        if names.keys().isdisjoint(wanted or ()):
            return module
        return types.SimpleNamespace(**vars(module) | names)

    code = function.__code__
    constants = ((texts or {}).get(c, c) if isinstance(c, str) else c for c in code.co_consts)
    copy = types.FunctionType(
        code.replace(co_consts=tuple(constants)),
        function.__globals__ | names | {"__builtins__": vars(builtins) | {"__import__": import_}},
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def record(trainer: object, metric: str, values: list[float]) -> None:
    """For the next line of the training log. A trainer that is not TRL's own may keep none."""
    if (metrics := getattr(trainer, "_metrics", None)) is not None:
        metrics["train"][metric].extend(values)
