"""Keeps paths and names as they were typed: Hydra and YAML would read 2027_01_02 as a number."""

import re
from typing import Any

_TEXT_KEY = re.compile(
    r"(out_dir|data_dir|cache_dir|site|same_code|ood(\.[\w-]+)?|extra_ood|validation_ood|shifted"
    r"|dataset\.(path|test_path|validation_path|image_dir|label_column|name|ood)"
    r"|model\.backbone|prior|prior\.images|weights"
    r"|(model|loss|prior|detector|measurement)\.name"
    r"|hydra\.launcher\.(partition|account|qos|constraint|gres|setup)"
    r"|hydra\.launcher\.\w+_parameters\.[\w-]+)"
)
# Its groups are put in a list, which replaces an earlier value. Hydra would merge a dict into it.
_GROUPED_KEY = "ood"
# In these, true and false are switches.
_HAS_SWITCH = re.compile(r"same_code|.*_parameters\..*")
_CALL = re.compile(r"\s*(range|glob|choice|sort|shuffle|tag|str|int|float|bool)\((.*)\)\s*")
# A bracket, or one value: in quotes already, or up to the next bare comma or bracket.
_PIECE = re.compile(
    r"""[\[\]{}]|(?P<name>\s*[\w-]+\s*:)?"""
    r"""(?:\s*(?:'[^']*'|"[^"]*")\s*|(?:\$\{[^}]*\}|[^,\[\]{}])*)"""
)
_NULLS = ("null", "Null", "NULL", "???")


def _stays_text(key: str, word: str) -> bool:
    switch = word.lower() in ("true", "false") and _HAS_SWITCH.fullmatch(key)
    return bool(_TEXT_KEY.fullmatch(key)) and not switch and word not in _NULLS


def quote_override(argument: str) -> str:
    """The override with its text in quotes, and any other value that is not ASCII too."""
    written, equals, value = argument.partition("=")
    call = _CALL.fullmatch(value)
    if not equals or argument.startswith("-") or "\\" in value or (call and call[1] != "choice"):
        return argument
    key = written.lstrip("+~")
    return (
        f"{written}=choice({_quoted(key, call[2])})" if call else f"{written}={_quoted(key, value)}"
    )


def _quoted(key: str, value: str) -> str:
    # Each open bracket, with the key of what it holds.
    within = [("", key)]

    def quote(piece: re.Match[str]) -> str:
        nonlocal key
        bracket, outer = within[-1]
        name = piece["name"] if bracket == "{" and piece["name"] else ""
        word = piece[0].removeprefix(name).strip()
        if name:
            key = f"{outer}.{name.rstrip(':').strip()}"
        if word in ("[", "{"):
            within.append((word, key))
            if (word, key, bracket) == ("{", _GROUPED_KEY, ""):
                return "[{"
        elif word in ("]", "}"):
            key = within.pop()[1] if bracket else key
            if (word, key, bracket, len(within)) == ("}", _GROUPED_KEY, "{", 1):
                return "}]"
        elif word and word[0] not in "'\"" and (_stays_text(key, word) or not word.isascii()):
            return name + "'" + word.replace("'", "\\'") + "'"
        return piece[0]

    return _PIECE.sub(quote, value)


def as_written(key: str, parsed: Any, written: Any) -> Any:
    """A config file's node, with text as in `written`, the same node read as nothing but text."""
    if isinstance(parsed, dict) and isinstance(written, dict):
        # An experiment's sweep holds overrides, so its keys start again from the top.
        prefix = "" if re.fullmatch(r"|hydra\.sweeper\.params|grids\.[^.]+", key) else f"{key}."
        found = {k: as_written(f"{prefix}{k}", v, written.get(k)) for k, v in parsed.items()}
        is_grouped = not prefix and isinstance(found.get(_GROUPED_KEY), dict)
        return found | {_GROUPED_KEY: [found[_GROUPED_KEY]]} if is_grouped else found
    if isinstance(parsed, list) and isinstance(written, list):
        return [as_written(key, *pair) for pair in zip(parsed, written, strict=True)]
    is_scalar = isinstance(parsed, int | float) and isinstance(written, str)
    switch = isinstance(parsed, bool) and _HAS_SWITCH.fullmatch(key)
    return written if is_scalar and not switch and _TEXT_KEY.fullmatch(key) else parsed
