"""Prints every exported name, with its members and arguments. A release's Python runs it too."""

import importlib
import inspect
import json

PACKAGES = ("keepgate", "keepgate_calibrators", "keepgate_models")


def arguments(function):
    """Each argument's position and default, and whether it can be named or left out."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return {}
    found = {}
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        facts = found[each.name] = {}
        if each.kind != each.KEYWORD_ONLY:
            facts["position"] = position
        if each.kind != each.POSITIONAL_ONLY:
            facts["named"] = True
        if each.default is not each.empty:
            facts["optional"] = True
        if isinstance(each.default, str | int | float):
            facts["default"] = each.default
    return found


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("keepgate")]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    contexts = {"__enter__", "__exit__", "__aenter__", "__aexit__"}
    return sorted(name for name in names if not name.startswith("_") or name in contexts)


def describe(value):
    if not (callable(value) and inspect.isroutine(value)):
        return {}
    return {"arguments": arguments(value), "async": inspect.iscoroutinefunction(value)}


def exports():
    values = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in map(importlib.import_module, PACKAGES)
        for name in package.__all__
    }
    found = {}
    for name, value in values.items():
        found[name] = describe(value)
        if inspect.isclass(value):
            bases = [b for b in value.__mro__ if b in values.values() or b.__module__ == "builtins"]
            found[name] = {"arguments": arguments(value), "is": {b.__name__: True for b in bases}}
            found |= {f"{name}.{m}": describe(getattr(value, m, None)) for m in members(value)}
    return found


if __name__ == "__main__":
    print(json.dumps(exports()))
