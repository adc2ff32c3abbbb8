"""Keeps tokens and passwords out of everything that the harness shows or stores.

Every line of every worker's log passes through here. So each pattern is linear, and runs only
when a plain substring test says that it could match.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"(?:token|secrets?|password|passwd|passphrase|credentials?|authorization|cookie|sshpass"
    r"|(?:api|access|account|secret|private|auth|license|master|signing|encryption)_?keys?"
    r"|_(?:pass|pwd|pat|auth))$"
)
# A variable's name is weaker evidence in HF_TOKEN_WRITE or OPENAI_KEY, so its value must agree.
_SECRET_WORD = re.compile(r"(?:^|_)(?:token|secret|password|key|auth)(?:_|$)")
_ABOUT_A_SECRET = re.compile(r"_(?:file|path|dir|sock|url|uri|name|type|host|endpoint|version)$")
_MODEL_TOKEN = re.compile(
    r"(?:^|_)(?:[be]os|pad|unk|sep|cls|mask|start|stop|end|next|first|last|per|new|special)_token$"
    r"|_(?:forward|backward|first|second|single|compiler|hlo)_pass$"
)
_NO_SECRET = re.compile(
    r"(?i)true|false|yes|no|on|off|none|null|auto|(?:en|dis)abled|\*+|\.+|<.*|\$[{(]?[a-z_]+[)}]?"
)

_VALUE = (
    r"""(?:Some\()?(?:\\?"(?P<double>(?:[^"\\\n]|\\[^"\n])+)|'(?P<single>[^'\n]+)|(?P<bare>%s))"""
)
_NAME_ENDS = ("token", "secret", "pass", "pwd", "key", "auth", "credential", "cookie", "_pat")
# NAME=value, "name": "value", Header: value, --name value and '--name', 'value'.
_NAMED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{3,80})(?P<link>\\?["']? ?[:=](?![:=]) {0,8}|\\?["']?, ?| {1,8})"""
)
_NAMED_VALUE = re.compile(_VALUE % r"""[^\s"'\\][^\s"']{0,4096}""")
_NEXT_PAIR = re.compile(r"[&;,][\w-]+=")
_LINKING_WORDS = re.compile("an?|and|for|i[fnst]|must|o[fnr]|the|to|was|with")
_HEADER_VALUE = re.compile(_VALUE % r"""[^\s"'\\][^\n\r"']*""")
_QUERY = re.compile(
    r"(?i)([?&;](?:[\w-]{0,40}(?:token|secret|password|signature|credential|api[_-]?key)"
    r"""|sig|key|auth|pwd|pass|passwd|jwt)=)[^\s&"'<>]+"""
)
_BEARER = re.compile(r"(Bearer +)(?=[\w.~+/-]{0,40}[0-9_.-][\w-])[\w.~+/=-]{8,}")
_TOKEN_STARTS = re.compile(r"hf_|gh[pousr]_|github_|glpat-|sk-|xox|A[KS]IA|AIza|ya29|pypi-|eyJ|---")
_TOKEN = re.compile(
    r"(?<![\w-])(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}"
    r"|glpat-[\w-]{20,}|sk-(?:(?:proj|ant|svcacct)-[\w-]{20,}|[A-Za-z0-9]{32,})|xox[a-z]-[\w-]{10,}"
    r"|A[KS]IA[A-Z0-9]{16}\b|AIza[\w-]{35}|ya29\.[\w.-]{20,}|pypi-Ag[\w-]{30,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:(?:\s|\\n){1,4}[A-Za-z0-9+/=]+)+)"
)

_WORD_WITH_AT = re.compile(r"(?<!\S)[^\s@]*@\S*")
_AUTHORITY = re.compile(r'[^/?#]*?(?=[/?#]|"[,}\]]|$)')
_HOST_AND_PORT = re.compile(r"(?:localhost|[\w-]+\.[\w.-]+|\[[\w:.%]+\])(?::\d{1,5})?")
_ENDPOINT = re.compile(r"@(?!sha\d)(?:[\w.-]+|\[[\w:.]+\]):\d{1,5}\b")
_USER = re.compile(r"(?<![\w.%-])[\w.%-]*:")


def redact(text: str) -> str:
    literals, pattern = _environment_secrets()
    # First, while no other rule has changed a part of them.
    if any(map(text.__contains__, literals)):
        text = pattern.sub(MASK, text)
    if "@" in text:
        text = _WORD_WITH_AT.sub(_mask_userinfo, text)
    if "=" in text and ("?" in text or "&" in text or ";" in text):
        text = _QUERY.sub(rf"\1{MASK}", text)
    if any(map(text.lower().__contains__, _NAME_ENDS)):
        text = _mask(text, _named_values(text))
    if "Bearer " in text:
        text = _BEARER.sub(rf"\1{MASK}", text)
    return _TOKEN.sub(MASK, text) if _TOKEN_STARTS.search(text) else text


def redact_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {redact_json(key): _redact_named(key, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        options = [item if _is_option(item) else None for item in value]
        return [_redact_named(*pair) for pair in zip([None, *options], value, strict=False)]
    return redact(value) if isinstance(value, str) else value


def _redact_named(name: Any, value: Any) -> Any:
    named = isinstance(name, str) and _names_a_secret(name)
    # Hydra reads `--password, 1234` as a number.
    scalar = isinstance(value, str) or (isinstance(value, int) and _is_option(name))
    return MASK if named and scalar and _could_be_secret(str(value)) else redact_json(value)


def _is_option(item: Any) -> bool:
    return isinstance(item, str) and item.startswith("-") and "=" not in item


def _snake_case(name: str) -> str:
    return "_".join(_NAME_WORD.findall(name)).lower()


@lru_cache(maxsize=4096)
def _names_a_secret(name: str) -> bool:
    name = _snake_case(name)
    return bool(_SECRET_NAME.search(name)) and not _MODEL_TOKEN.search(name)


def _could_be_secret(value: str) -> bool:
    return bool(value) and not value.startswith("--") and not _NO_SECRET.fullmatch(value)


def _mask(text: str, spans: Iterator[tuple[int, int]]) -> str:
    kept, offset = [], 0
    for start, end in spans:
        kept.append(text[offset:start])
        offset = end
    return MASK.join([*kept, text[offset:]])


def _named_values(text: str) -> Iterator[tuple[int, int]]:
    done = 0
    for named in _NAMED.finditer(text):
        name, link = named["name"], named["link"]
        is_option = name.startswith("--")
        if named.start() < done or not (is_option or ":" in link or "=" in link):
            continue
        if not _names_a_secret(name):
            continue
        is_header = name.lower().endswith(("authorization", "cookie"))
        found = (_HEADER_VALUE if is_header else _NAMED_VALUE).match(text, named.end())
        if not found:
            continue
        start, done = found.span(found.lastgroup or 0)
        if bare := found["bare"]:
            # In a list or a query, the value ends where the next item starts.
            item = bare.split(",")[0] if link == "," else _NEXT_PAIR.split(bare, 1)[0]
            done = start + len(item.rstrip(".,;)]}`\\") or item)
        value = text[start:done]
        if _could_be_secret(value) and not (bare and _is_prose(name, link, value)):
            yield start, done


def _is_prose(name: str, link: str, value: str) -> bool:
    """Parsers and decoders speak of tokens too, and advice names variables and options."""
    if "=" not in link and _LINKING_WORDS.fullmatch(value):
        return True
    return name.lower() == "token" and len(value) < 16 and (":" in link or value.isdigit())


def _mask_userinfo(word: re.Match[str]) -> str:
    return _mask(word[0], _userinfo(word[0]))


def _userinfo(word: str) -> Iterator[tuple[int, int]]:
    """Where `user:password` is, in each URL of a word. A password may hold @, / or #."""
    bare, *urls = word.split("://")
    endpoints = [endpoint.start() for endpoint in _ENDPOINT.finditer(bare)]
    # Without a scheme, only a port tells this from an e-mail address or an image's digest.
    if endpoints and (user := _USER.search(bare, 0, endpoints[-1])):
        yield user.start(), endpoints[-1]
    offset = len(bare)
    for url in urls:
        offset += len("://")
        authority = next(_AUTHORITY.finditer(url))[0]
        has_password = ":" in authority and not _HOST_AND_PORT.fullmatch(authority)
        end = (url if has_password else authority).rfind("@")
        if end > 0:
            yield offset, offset + end
        offset += len(url)


def _environment_secrets() -> tuple[tuple[str, ...], re.Pattern[str]]:
    # The mapping's own dict: decoding os.environ for each line would cost more than all the rest.
    raw = getattr(os.environ, "_data", os.environ)
    return _compile_secrets(tuple(raw), tuple(raw.values()))


@lru_cache(maxsize=1)
def _compile_secrets(
    names: tuple[str | bytes, ...], values: tuple[str | bytes, ...]
) -> tuple[tuple[str, ...], re.Pattern[str]]:
    forms = set()
    for name, value in zip(map(os.fsdecode, names), map(os.fsdecode, values), strict=True):
        for secret in _secrets_in(name, value.strip()):
            raw = os.fsencode(secret)
            forms |= {secret, unquote(secret), quote(raw, safe=""), quote_plus(raw)}
            forms |= {json.dumps(secret)[1:-1], repr(secret)[1:-1]}
            # Logs are redacted line by line.
            forms |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= 16}
    literals = sorted(filter(_stands_out, forms), key=len, reverse=True)
    # A short one is masked only as a whole word, since it may be part of an ordinary one.
    escaped = (
        re.escape(form) if len(form) >= 8 else rf"(?<![^\W_]){re.escape(form)}(?![^\W_])"
        for form in literals
    )
    return tuple(literals), re.compile("|".join(escaped))


def _stands_out(secret: str) -> bool:
    """Whether masking it everywhere leaves ordinary words and numbers alone."""
    shortest = 6 if secret.isdigit() else 5 if secret.isalpha() else 4
    return len(secret) >= shortest and _could_be_secret(secret)


def _secrets_in(name: str, value: str) -> Iterator[str]:
    words = _snake_case(name)
    is_path = value.startswith(("/", "~/", "./")) and (Path(value).suffix or os.access(value, 0))
    if _names_a_secret(name) and not (is_path and "pass" not in words):
        yield value
        yield value.removeprefix("Bearer ").removeprefix("Basic ")
    may_be_named = _SECRET_WORD.search(words) and not (is_path or _ABOUT_A_SECRET.search(words))
    if may_be_named and len(value) >= 8 and re.search(r"\d[A-Za-z]|[A-Za-z]\d", value):
        yield value
    for word in _WORD_WITH_AT.findall(value):
        for start, end in _userinfo(word):
            user, _, password = word[start:end].partition(":")
            # A long name with no password is a token.
            yield password or (user if len(user) >= 16 else "")
    yield from (found[0].partition("=")[2] for found in _QUERY.finditer(value))
