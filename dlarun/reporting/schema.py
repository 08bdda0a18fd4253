"""Checks parsed JSON against type hints, so that a damaged file is refused at the door, by name."""

from functools import cache
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NoReturn,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from dlarun.errors import FileError

_LARGEST = 1e18  # thirty years in nanoseconds
_WORDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def _refuse(where: str, expected: str) -> NoReturn:
    raise FileError(f"these results are damaged: {where.lstrip('.')} should be {expected}. Measure again.")


@cache
def _fields(hint: Any) -> dict[str, Any]:
    return get_type_hints(hint, include_extras=True)


def _check_object(value: Any, hint: Any, where: str) -> None:
    if not isinstance(value, dict):
        _refuse(where, "an object")
    if is_typeddict(hint):
        for key, field in _fields(hint).items():
            if key in value:
                check(value[key], field, f"{where}.{key}")
            elif hint.__total__:
                _refuse(f"{where}.{key}", "there")
    else:
        for key, item in value.items():
            check(item, get_args(hint)[1], f"{where}.{key}")


def _check_list(value: Any, hint: Any, where: str) -> None:
    items = get_args(hint)
    if not isinstance(value, list) or (get_origin(hint) is tuple and len(value) != len(items)):
        _refuse(where, "a list" if get_origin(hint) is list else f"a list of {len(items)}")
    # Samples come by the million, so sound ones are checked all at once.
    if items[0] is int and set(map(type, value)) == {int} and min(value) >= 0 and max(value) < _LARGEST:
        return
    for index, item in enumerate(value):
        check(item, items[0], f"{where}[{index}]")


def check(value: Any, hint: Any, where: str) -> None:
    """`Annotated[A, B]` is checked as B. Every whole number in results is a count or a time."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        check(value, arguments[1], where)
    elif origin in (Union, UnionType):
        if value is not None:
            check(value, next(option for option in arguments if option is not NoneType), where)
    elif origin is Literal:
        if value not in arguments:
            _refuse(where, f"one of {', '.join(arguments)}")
    elif origin is dict or is_typeddict(hint):
        _check_object(value, hint, where)
    elif origin in (list, tuple):
        _check_list(value, hint, where)
    elif hint in (int, float):
        if type(value) not in (int, hint) or not (0 if hint is int else -_LARGEST) <= value < _LARGEST:
            _refuse(where, _WORDS[hint])
    elif hint is not Any and not isinstance(value, hint):
        _refuse(where, _WORDS[hint])
