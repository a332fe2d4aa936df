import math


def differences(old, new, path=""):
    """Where `new` lacks or changes something of `old`. It may add keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from differences(value, new[key], f"{path}.{key}")
            else:
                yield f"{path}.{key} is gone"
    elif isinstance(old, list) and isinstance(new, list):
        if len(old) != len(new):
            yield f"{path} had {len(old)} items, and has {len(new)}"
        for index, pair in enumerate(zip(old, new, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
    elif type(old) is float and type(new) in (int, float):
        # Fits differ in their last digits between processors; a time must not differ at all.
        if not math.isclose(old, new, abs_tol=min(1e-6 * max(abs(old), 1), 1e-3), rel_tol=0):
            yield f"{path} was {old!r}, and is {new!r}"
    elif old != new:
        yield f"{path} was {old!r:.200}, and is {new!r:.200}"


def assert_kept(old, new, name=""):
    found = list(differences(old, new, name))
    assert not found, "\n".join([f"{len(found)} differences from the release:", *found[:25]])
