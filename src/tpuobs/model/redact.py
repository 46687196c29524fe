"""Masks secrets in settings, command lines and text before they are stored."""

from __future__ import annotations

import re
from collections.abc import Sequence

MASK = "***"

_SECRET_WORDS = {"password", "passwd", "pwd", "passphrase", "secret", "apikey", "authorization"}
_SECRET_LAST_WORDS = {"credential", "credentials", "cookie", "signature", "sig", "auth", "webhook"}
_SECRET_KEYS = {"api", "access", "private", "secret", "account", "license", "encryption", "wandb"}
_SECRET_KEYS |= {"signing", "auth", "client", "ssh", "openai", "service", "app", "master"}
# In a language model's config, these tokens are vocabulary.
_VOCABULARY = {"bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop"}
_VOCABULARY |= {"per", "special", "image", "video", "audio", "next", "first", "last", "class"}
_VOCABULARY |= {"max", "min", "num", "n", "blank", "padding", "sentinel", "prefix", "new"}

_URL_USER = re.compile(r"(?<=://)([^/\s:@]{0,256}:)?[^/\s]{1,2048}@")
_ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})(=|["']: ?|: )("[^"]*"|'[^']*'|(?:Bearer |Basic )?[^\s&,;"']+)"""
)
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|AKIA[0-9A-Z]{16}"
    r"|AIza[\w-]{35}|ya29\.[\w.-]{20,}|xox[abps]-[\w-]{10,})"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)


def is_secret(name: str) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    words = re.findall(r"[a-z]+", spaced.lower())
    if not words:
        return False
    *before, last = words
    if last == "token":
        return not _VOCABULARY.intersection(before)
    if last == "key":
        return bool(_SECRET_KEYS.intersection(before))
    return last in _SECRET_LAST_WORDS or bool(_SECRET_WORDS.intersection(words))


def _mask_assignment(match: re.Match[str], depth: int = 0) -> str:
    name, sign, value = match.groups()
    if is_secret(name):
        return name + sign + MASK
    if depth < 4:  # as in --env=API_KEY=... or url=https://host?token=...
        value = _ASSIGNMENT.sub(lambda inner: _mask_assignment(inner, depth + 1), value)
    return name + sign + value


def mask_text(text: str) -> str:
    text = _URL_USER.sub(lambda match: f"{match[1] or ''}{MASK}@", text)
    return _KNOWN_SHAPES.sub(MASK, _ASSIGNMENT.sub(_mask_assignment, text))


def mask_command(arguments: Sequence[str]) -> list[str]:
    masked = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, sign, _ = argument.partition("=")
        follows_secret_flag = before.startswith("-") and "=" not in before and is_secret(before)
        if follows_secret_flag and not argument.startswith("--"):
            masked.append(MASK)
        elif sign and re.fullmatch(r"[\w.+-]+", name) and is_secret(name):
            masked.append(f"{name}={MASK}")
        else:
            masked.append(mask_text(argument))
    return masked
