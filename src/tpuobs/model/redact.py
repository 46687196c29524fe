"""Masks secrets in settings, command lines and text before they are stored."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

MASK = "***"

_SECRET_WORDS = {"password", "passwd", "pwd", "passphrase", "secret", "apikey", "authorization"}
_SECRET_WORDS |= {"passwords", "secrets"}
_SECRET_LAST_WORDS = {"credential", "credentials", "cookie", "signature", "sig", "auth", "webhook"}
_SECRET_LAST_WORDS |= {"creds", "cookies", "webhooks", "dsn"}
_SECRET_KEYS = {"api", "access", "private", "secret", "account", "license", "encryption", "wandb"}
_SECRET_KEYS |= {"signing", "auth", "client", "ssh", "openai", "service", "app", "master"}
_SECRET_KEYS |= {"anthropic", "gemini", "claude", "cohere", "groq", "openrouter", "comet", "hf"}
_SECRET_KEYS |= {"huggingface", "neptune", "kaggle", "github", "slack", "aws", "azure", "google"}
# A `pass` is otherwise a model's or a compiler's.
_LOGINS = {"db", "database", "mysql", "postgres", "pg", "mongo", "redis", "smtp", "mail", "ftp"}
_LOGINS |= {"user", "admin", "root", "login", "proxy", "registry", "ssh", "auth"}
_RUN_TOGETHER = re.compile(
    f"({'|'.join(_SECRET_KEYS | _LOGINS)})(token|keys?|pass|password|secret)"
)
# Last words that only say what form the value has.
_FORMS = {"json", "yaml", "pem", "base", "b", "str", "string", "value", "v"}
# In a language model's config, these tokens are vocabulary.
_VOCABULARY = {"bos", "eos", "eot", "pad", "unk", "sep", "cls", "mask", "start", "end", "stop"}
_VOCABULARY |= {"per", "special", "image", "video", "audio", "next", "first", "last", "class"}
_VOCABULARY |= {"max", "min", "num", "n", "blank", "padding", "sentinel", "prefix", "new", "eod"}
_VOCABULARY_ENTRY = re.compile(r"""["']?(-?\d{1,7}|<[^\s<>]{1,40}>)["')\]}]{0,4}""")

# A password may hold a slash, but digits and a slash are a port and a path.
_URL_USER = re.compile(
    r"(?<=://)(?:([^/\s:@]{0,256}:)?[^/\s]{1,2048}|([^/\s:@\[]{0,256}:)(?!\d{1,5}/)[^\s@]{1,256})@"
)
_NAMED = re.compile(
    r"""(?<![\w.-])(?:([\w.-]{1,80}+)(?:=(?!=)| = |["']: ?|: )|(-[\w.-]{1,80}+) {1,8}+(?!-))"""
)
_VALUE = re.compile(r""""[^"]*"|'[^']*'|["']?(?i:Bearer |Basic |Token |ApiKey )?[^\s&,;"']+""")
_KNOWN_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|sk-[\w-]{32,}|AKIA[0-9A-Z]{16}"
    r"|AIza[\w-]{35}|ya29\.[\w.-]{20,}|xox[abps]-[\w-]{10,}|github_pat_\w{22,}|glpat-[\w-]{20,})"
    r"""|(?<=[?&]key=)[^\s&,;"']+"""
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*"
)


def _words(name: str) -> list[str]:
    words: list[str] = []
    for word in re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        words += joined.groups() if (joined := _RUN_TOGETHER.fullmatch(word)) else [word]
    while words and (words[-1] in _FORMS or words[-2:] == ["webhook", "url"]):
        words.pop()
    return words


def is_secret(name: str, value: object = None) -> bool:
    """Under a name that ends in `token`, an id or a mark such as `<eod>` is no secret."""
    if not (words := _words(name)):
        return False
    *before, last = words
    if last == "token":
        is_entry = isinstance(value, str) and _VOCABULARY_ENTRY.fullmatch(value)
        return not (is_entry or isinstance(value, int) or _VOCABULARY.intersection(before))
    if last in ("key", "keys"):
        return bool(_SECRET_KEYS.intersection(before))
    if last == "pass":
        return not before or before[-1] in _LOGINS
    return last in _SECRET_LAST_WORDS or bool(_SECRET_WORDS.intersection(words))


def _mask_named_values(text: str) -> str:
    """Looks inside other values too, as in --env=API_KEY=... or url=https://host?token=..."""
    parts, taken = [], 0
    for named in _NAMED.finditer(text):
        name = named[1] or named[2]
        value = named.start() >= taken and is_secret(name) and _VALUE.match(text, named.end())
        if value and is_secret(name, value[0]):
            parts += [text[taken : named.end()], MASK]
            taken = value.end()
    return "".join(parts) + text[taken:]


def mask_text(text: str) -> str:
    text = _URL_USER.sub(lambda match: f"{match[1] or match[2] or ''}{MASK}@", text)
    return _KNOWN_SHAPES.sub(MASK, _mask_named_values(text))


def mask_command(arguments: Sequence[Any]) -> list[Any]:
    """The arguments need not all be text."""
    pairs = zip(["", *arguments], arguments, strict=False)
    return [_mask_argument(before, argument) for before, argument in pairs]


def _mask_argument(before: object, argument: Any) -> Any:
    flag = before if isinstance(before, str) and re.fullmatch(r"-[\w.-]+", before) else ""
    if flag and is_secret(flag, argument) and not str(argument).startswith("--"):
        return MASK
    if not isinstance(argument, str):
        return argument
    name, sign, value = argument.partition("=")
    if sign and re.fullmatch(r"[\w.+-]+", name) and is_secret(name, value):
        return f"{name}={MASK}"
    return mask_text(argument)
