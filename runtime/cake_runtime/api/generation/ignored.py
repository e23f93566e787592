"""Tells the client and the log which parameters were ignored, or refuses them under --strict."""

import logging
import math
from collections.abc import Iterable
from itertools import islice
from urllib.parse import quote

from cake_runtime.api.errors import ApiError
from cake_runtime.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

IGNORED_HEADER = "X-Cake-Ignored-Parameters"
MAX_NAMES = 32
_NAME_CHARACTERS = 64


class IgnoredParameters:
    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._log = ThrottledLog(log, math.inf)

    def report(self, names: Iterable[str]) -> dict[str, str]:
        """Returns the response's headers."""
        first = list(islice(dict.fromkeys(names), MAX_NAMES))
        if first and self._strict:
            name = first[0][:_NAME_CHARACTERS]
            raise ApiError(
                f"this server does not honour {name!r}; leave it out, or serve without --strict",
                name.partition(".")[0],
                "unsupported_parameter",
            )
        escaped = [quote(name[:_NAME_CHARACTERS], safe="")[:_NAME_CHARACTERS] for name in first]
        for name in escaped:
            self._log.warning(f"ignoring the parameter {name}; --strict refuses it instead")
        return {IGNORED_HEADER: ", ".join(escaped)} if escaped else {}
