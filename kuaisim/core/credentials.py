"""Finding and removing the passwords and tokens in URIs.

A URI that holds one is refused where the user gives it, because command lines and experiment
files are recorded by shells, by Ray and in the results. Credentials are also removed from error
messages, and from whatever earlier releases stored.
"""

import re
from collections.abc import Mapping
from typing import Any

# A password is often pasted unescaped, so it may hold a slash, a space or an @ of its own.
_PASSWORD = re.compile(
    r"""(?: (?<=\w://) | (?<=\w:/) ) [^/:\s\[]* :  # A user's name, and then
        (?! \d{1,5} (?: [/?\s'"] | $ | [,).] (?![^/\s]*@) ) )  # not a port,
        .*? @ (?:\S*@)?  # but a password.
      | (?<=s3://) [^/:\s]+ : \S* @  # A bucket has no port.
      | (?: (?<=http://) | (?<=https://) ) [^/\s]+ @  # A token in place of a name.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SECRET_OPTION = re.compile(
    r"""(?<=[?&])
    (?: (?: key | sig | [\w.-]* (?:access|account|api|secret|shared) [_-]? key (?:_?id)?
          | [\w.-]* (?:password|passwd|pwd|secret|token|signature|credential|connect) )
        = [^&\s'"]+
      | [\w.-]+ = [^&\s'"@]* : [^&\s'"@]* @ [^&\s'"]*
    ) &?""",
    re.VERBOSE | re.IGNORECASE,
)


def without_credentials(value: Any) -> Any:
    """Remove the credentials from every URI in a text, or in nested lists and mappings."""
    if isinstance(value, Mapping):
        return {without_credentials(key): without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if not isinstance(value, str):
        return value
    text = _PASSWORD.sub("", value)
    text, removed = _SECRET_OPTION.subn("", text)
    return text.rstrip("?&") if removed else text


def uri_with_credentials(value: object) -> str | None:
    """Return the first text that holds credentials, searching nested lists and mappings too."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        for part in value:
            found = uri_with_credentials(part)
            if found:
                return found
    if isinstance(value, str) and ":/" in value and without_credentials(value) != value:
        return value
    return None
