"""Finds secrets: by their shape, with Kingfisher's rules, and by the name that they are given."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import kingfisher_sdk

from trainquake.scenario.secret_references import HIDDEN, REFERENCE

#: Shorter values would match all over a log.
SHORTEST = 6

_SECRET_VARIABLE = re.compile(
    r"SECRET|PASSW(OR)?D|PASSPHRASE|CREDENTIAL|COOKIE|PRIVATE|WEBHOOK|(API|ACCESS|AUTH)_?(KEY|TOKEN)|AUTHORIZATION"
    r"|(^|_)(TOKEN|KEY|AUTH|PASS|PAT|DSN)(_|$)|TOKEN$|_PWD$",
    re.IGNORECASE,
)
_VARIABLE_OF_A_PATH = re.compile(r"_(FILE|PATH|DIR|SOCK)$", re.IGNORECASE)
_SWITCHES = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none", "null")

#: How the name of a flag, a key or a header ends if it is a secret's, and if it only may be.
_SURE = "secret|passw(?:or)?d|passphrase|credentials?|token|authorization|bearer|cookie|webhook(?:[_-]?url)?"
_DOUBTFUL = "key|auth|pass|pwd|sig|signature"
_SURE_NAME = re.compile(rf"({_SURE}|(api|access|account|auth|private|secret)[ _-]?key|^-*pwd)$")
_PASSWORD_NAME = re.compile(r"[a-z][_.-](pass|pwd)$")
_DOUBTFUL_NAME = re.compile(rf"({_DOUBTFUL})$")
_HARMLESS_NAME = re.compile(
    r"((pad|bos|eos|unk|mask|sep|cls|stop|per|use)[ _-]?token|(cache|hash|public)[ _-]?key"
    r"|(for|back)ward[_-]pass|(fwd|bwd|first|second|last|single|two|multi|per|grad|low|high|band)[_-]pass)$"
)
#: In YAML a value may be on the line after its key.
_LINE_BREAK = r":[ \t]*+(?:[>|][+-]?)?\r?\n"
#: The end of such a name, and what follows it in a command, a URL, a header, YAML, JSON, a repr or a table.
_NAMED_VALUE = re.compile(
    rf"(?=[abckpstw])(?:{_SURE}|{_DOUBTFUL})"
    rf"(?P<gap>{_LINE_BREAK}[ \t]++(?!\S+:\s)|"
    r"""\\?['"]\]? ?[:,=] ?(?=b?\\?['"])|[ \t]*+(?:=>|[:=|│]|\.{3,}+)[ \t]*+|[ \t]++)"""
    r"""(?=(?:b?(?P<quote>\\?['"]))?(?:(?:Basic|Bearer|Token|ApiKey|Bot) )?"""
    r"""(?:(?(quote)|(?!))(?P<quoted>(?:(?!(?P=quote))(?:\\.|[^\\\n])){1,4000})(?P=quote)(?!\w)"""
    r"""|(?P<word>[^\s'"&;,-][^\s'"&;]{0,4000}+)))""",
    re.IGNORECASE,
)
#: The end of a text whose secret is known only with what follows: part of a private key, or a bare name.
UNFINISHED = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY(?s:(?!-----END).){0,16000}\Z"
    rf"|(?im:^[ \t-]*+[\w.-]{{0,80}}(?:{_SURE}|{_DOUBTFUL}){_LINE_BREAK}\Z)"
)
_NAME = re.compile(
    r"(?<![\w-])(?:--[\w.-]++|(?:(?:api|access|secret|cache|hash|public|per) )?[\w-]++)$", re.IGNORECASE
)
#: A shell's variable, a line of code in a traceback, a mask, or what has been hidden already.
_STAND_IN = re.compile(
    r"\$[A-Z_][A-Z0-9_]*$|\$[{(]|\{run_dir\}|(self|args|cfg|config|os)\.|Optional\[|\*+$|\[redacted"
)
#: What has no name, and what Kingfisher knows only in some forms: a password in a URL, a webhook,
#: `wandb login KEY`, `--user me:PASSWORD` and Hugging Face's tokens.
_IN_A_URL = re.compile(
    r"://[^/\s:@]*+:([^/\s]+)@|://([^/\s:@]{16,})@"
    r"""|(https?://(?:hooks?\.[\w.:-]++/|[^\s'"]{1,200}?/(?:web)?hook\w{0,4}/(?=[^\s'"]{0,200}?[\w-]{20}))[^\s'",]++)"""
)
#: A password that was not escaped may hold `/` and `@`. It runs to the URL's last `@`, or to the
#: first one before a dotted host name and a path. Digits and a slash after the colon are a port.
_UNESCAPED_PASSWORD = re.compile(
    r"""://[^/\s:\[]*+:(?!\d+/|\$?\{|\$[A-Z_][A-Z0-9_]*+@|\*++@)"""
    r"""((?:(?!://|@[\w-]++(?:\.[\w-]++)++(?::\d++)?/)[^\s'"]){1,200})@"""
)
_OF_A_LOGIN = re.compile(
    r"""(?:\b(?=hf_[A-Za-z0-9]{30})|login\s(?=[0-9a-f]{40})|--user[\s=]['"]?[^\s:]{1,80}:)([^\s'"]{6,})"""
)
_NUMBER_OR_CODE = re.compile(r"\d{1,9}|\d+\.\d+\S{0,4}|[a-z_][\w.]*[(\[].*")
_OF_A_TENSOR = re.compile(r"[a-z_]+([./][\w-]+)+")
#: A word that names the next one in a command: a flag, or a key such as HUB.TOKEN or db_password.
_KEY_WORD = re.compile(r"-[^=]*|\w+[._-][\w.-]+|[A-Z]+")
#: A word that is all one setting, so that its value goes on to its end.
_SETTING = re.compile(r"(?:--[\w.-]+=)?[+~]*([\w.-]+)=(\S+)")
#: What follows an `&` belongs to the value, unless it is a query's next key or a shell's `&&`.
_AFTER_AN_AMPERSAND = re.compile(r"""(?:&(?![\w.-]++=)[^\s'"&;]{1,4000}+)++""")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class Secret(NamedTuple):
    value: str
    #: The variable, the flag or the key that it was given as, if any.
    name: str = ""


@functools.cache
def scanner() -> kingfisher_sdk.Scanner:
    """It takes a moment to load. Scanning is offline: only Kingfisher's `Validator` asks a provider."""
    # The rules of low confidence take digests for secrets.
    return kingfisher_sdk.Scanner(kingfisher_sdk.Rules(confidence="medium"), base64=False)


def is_secret_variable(name: str, value: str) -> bool:
    if value.lower() in _SWITCHES or (_VARIABLE_OF_A_PATH.search(name) and value.startswith("/")):
        return False
    return bool(_SECRET_VARIABLE.search(name)) and not REFERENCE.search(value) and value != HIDDEN


def looks_random(value: str) -> bool:
    """Whether it is unlikely to turn up as an ordinary word or number."""
    return len(value) >= 20 or bool(
        len(value) >= 8 and re.search(r"\d", value) and re.search("[A-Za-z]", value)
    )


def _looks_like_a_key(value: str) -> bool:
    """Whether it counts as a secret after a secret's name, even in prose or in a list of names."""
    is_mixed = re.search(r"\d", value) and re.search("[A-Za-z]", value)
    return len(value) >= 12 and bool(is_mixed) and not _OF_A_TENSOR.fullmatch(value)


def in_text(text: str) -> Iterator[Secret]:
    if "\x1b" in text:
        text = _COLOUR.sub("", text)
    yield from _by_name(text)
    yield from _by_shape(text)


def in_data(data: Any, name: str = "") -> Iterator[Secret]:
    """A value is named by its key, and a word of a list by the flag or the key before it."""
    if isinstance(data, dict):
        for key, value in data.items():
            yield from in_data(value, str(key))
    elif isinstance(data, list):
        words = [word for word in data if isinstance(word, str)]
        for before, word in zip(["", *map(str, data)], data, strict=False):
            is_a_value = before.startswith("-") or not str(word).startswith("-")
            is_named = is_a_value and (_KEY_WORD.fullmatch(before) or _looks_like_a_key(str(word)))
            yield from in_data(word, before if is_named and "=" not in before else "")
        if words:
            yield from _by_shape("\n".join(words))
    elif isinstance(data, str):
        flag, equals, value = data.partition("=")
        if name and not data.startswith("--") and _is_secret(name, data):
            yield Secret(data, name)
        elif equals and re.fullmatch(r"--[\w.-]+", flag) and _is_secret(flag, value):
            yield Secret(value, flag)
        elif (setting := _SETTING.fullmatch(data)) and _is_secret(setting[1], setting[2].strip("'\"")):
            yield Secret(setting[2].strip("'\""), setting[1])
        yield from in_text(data)


def _by_shape(text: str) -> Iterator[Secret]:
    found = [finding.secret for finding in scanner().scan(text.encode(errors="replace")) if finding.visible]
    if "hf_" in text or "login" in text or "--user" in text:
        found += _OF_A_LOGIN.findall(text)
    if "://" in text:
        found += [part for parts in _IN_A_URL.findall(text) for part in parts]
        found += _UNESCAPED_PASSWORD.findall(text)
    return (Secret(value) for value in found if _may_be_secret(value))


def _by_name(text: str) -> Iterator[Secret]:
    for match in _NAMED_VALUE.finditer(text):
        gap, end = match["gap"], match.start("gap")
        values = [match["quoted"] or match["word"].rstrip(",)]}")]
        is_a_key = _looks_like_a_key(values[0])
        may_be_a_flag = text[end - 6 : end] == "Bearer" or "--" in text[max(0, end - 80) : end]
        if gap.isspace() and not (is_a_key or may_be_a_flag):
            continue
        if not (named := _NAME.search(text, max(0, end - 80), end)):
            continue
        name, start = named[0], named.start()
        is_prose = gap.isspace() and not (name.startswith("--") or name == "Bearer")
        is_in_a_list = "," in gap and "-" not in name
        if (is_prose or is_in_a_list) and not (is_a_key and _SURE_NAME.search(name.lower())):
            continue
        if start and REFERENCE.match(text, start - 1):
            continue
        if match["word"] and (rest_of_word := _AFTER_AN_AMPERSAND.match(text, match.end("word"))):
            values.append(match["word"] + rest_of_word[0])
        if ":" in gap and not match["quote"]:
            # In YAML and in a cookie, a value goes on after a space or a semicolon.
            rest = text[match.end() : match.end() + 4000].partition("\n")[0]
            before = text[max(0, start - 80) : start].rpartition("\n")[2]
            if "\n" in gap and before.strip(" -"):
                # "if password:", in a traceback
                continue
            if name.lower().endswith("cookie"):
                values.append(re.split("['\"]", rest)[0].strip())
            elif not before.strip(" -") and re.search("pass|secret", name, re.IGNORECASE):
                values.append(rest.partition(" #")[0].strip())
            elif name.lower() == "token" and not looks_random(values[0]):
                # "Unexpected token: lambda"
                continue
        yield from (Secret(value, name) for value in values if _is_secret(name, value))


def _is_secret(name: str, value: str) -> bool:
    """Stricter than for a variable, since `--text-key content` and `--eos-token </s>` are no secrets."""
    name = name.lower()
    if _SURE_NAME.search(name):
        fits = value != name and not (name.endswith("token") and _NUMBER_OR_CODE.fullmatch(value))
    elif _PASSWORD_NAME.search(name):
        fits = bool(re.search("[A-Za-z]", value))
    else:
        is_ordinary = _NUMBER_OR_CODE.fullmatch(value) or _OF_A_TENSOR.fullmatch(value)
        is_long = len(value) >= 16 and re.search(r"\d", value)
        fits = bool(_DOUBTFUL_NAME.search(name) and is_long and not is_ordinary)
    return fits and not _HARMLESS_NAME.search(name) and _may_be_secret(value) and not _is_a_path(value)


def _may_be_secret(value: str) -> bool:
    # A word's closing brace may have been cut off.
    return len(value) >= SHORTEST and not _STAND_IN.match(value) and not REFERENCE.search(value + "}")


def _is_a_path(value: str) -> bool:
    if re.fullmatch(r"[\w./~-]+\.(py|json|ya?ml|toml|txt|pem)", value):
        return True
    return value.startswith(("/", "./", "../", "~/")) and os.path.exists(os.path.expanduser(value))
