"""Making text safe to show: no control characters, and no secrets in its URLs."""

import re

# All control characters but tab and newline; those that reorder text; and undecodable bytes.
_UNSAFE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


# A secret key can hold a slash. A port is no password, and nor is the hub's `name@revision`.
_LOGIN = re.compile(
    r"""(?<=://)
    ( [^/\s\[:]* : (?! [:\s] | $ | \d+([/?#]|\W*(\s|$)) )  # a colon that no port follows
      ( [^\s?#]*@(?!\S*@) | \S* )  # all the rest, if the password's end is in doubt
    | [^/\s?#]*@ )""",
    re.VERBOSE,
)
# In a bucket's keys, `?` is a wildcard and `#` a letter. On the web, only `part-?.jsonl` is a glob.
_QUERY = re.compile(
    r"""( ://[^\s?#]* (?=[?#]\S*=)
        | ://\S*?/\S*?\.[a-z]\w* (?=[?#]\w)
        | (?<!s3)(?<!gs)(?<!hf)(?<!file):// [^\s?#]* (?!\?[^\s#]*\.[a-z]\w{0,6}\W*(?:\s|$))
    ) [?#]\S+""",
    re.VERBOSE | re.IGNORECASE,
)


def without_secrets(text: str) -> str:
    """Remove the user, password, query string and fragment of any URL in `text`."""
    return _QUERY.sub(r"\1", _LOGIN.sub("", text)) if "://" in text else text


def safe_message(text: str) -> str:
    """Make an error or a log line safe to show. It may quote any file name or record."""
    return printable(without_secrets(text))


def printable(text: str) -> str:
    """Escape the characters that could steer a terminal, as JSON would write them."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
