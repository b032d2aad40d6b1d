"""Where and how securely to connect, from the fields and extras of an Airflow MySQL connection."""

import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pymysql import cursors
from pymysql.charset import charset_by_name

from airflow_provider_mysqllock._values.parsing import parse_flag, parse_seconds

_CURSORS: dict[str, type[cursors.Cursor]] = {
    "sscursor": cursors.SSCursor,
    "dictcursor": cursors.DictCursor,
    "ssdictcursor": cursors.SSDictCursor,
}
_TLS_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_TLS_FILES = {"ca", "capath", "cert", "key", "key_password", "password", "cipher"}
_TLS_FLAGS = {
    "verify_cert": "VERIFY_CA",
    "verify_identity": "VERIFY_IDENTITY",
    "check_hostname": "VERIFY_IDENTITY",
}
_SAFE_CHARSETS = {
    *("utf8mb4", "utf8mb3", "utf8", "ascii", "latin1", "latin2", "latin5", "latin7"),
    *("cp850", "cp852", "cp1250", "cp1251", "cp1257", "koi8r", "macroman", "tis620"),
}
"""Python and the server agree on every character of these, and none has a backslash as one of its bytes."""


@dataclass(frozen=True)
class Endpoint:
    conn_id: str
    driver_args: Mapping[str, Any] = field(repr=False)
    """For ``pymysql.connect``. The password is in here."""
    tls_required: bool
    single_node: bool
    """The user vouches that every locker reaches this one node, whatever it is part of."""

    @classmethod
    def parse(
        cls,
        conn_id: str,
        *,
        host: str | None,
        port: int | str | None,
        login: str | None,
        password: str | None,
        schema: str | None,
        extra: Mapping[str, Any],
    ) -> Self:
        extra = normalise_extra(extra)
        try:
            tls, tls_required = _tls(extra)
            driver_args = {
                "host": (host or "").strip() or "localhost",
                "port": int(port or 3306),
                "unix_socket": extra.get("unix_socket"),
                "user": login,
                # PyMySQL would encode text as Latin-1; the mysql client and mysqlclient send UTF-8.
                "password": (password or "").encode(),
                "database": schema or None,
                "charset": safe_charset(extra.get("charset", "utf8mb4")),
                "cursorclass": _CURSORS.get(str(extra.get("cursor")).strip().lower(), cursors.Cursor),
                "connect_timeout": parse_seconds("connect_timeout", extra.get("connect_timeout", 10)),
                "ssl": tls,
                "ssl_disabled": tls is None,
            }
            return cls(conn_id, driver_args, tls_required, parse_flag("single_node", extra.get("single_node", False)))
        except (ValueError, OSError) as error:
            raise ValueError(f"Connection {conn_id!r}: {error}") from error


def safe_charset(asked: object) -> str:
    """The charset to talk to the server in. In an unsafe one, text can change or run as SQL.

    For example, Python writes a yen sign as a backslash in sjis. utf8mb4 takes the place of such a charset: the
    server converts text to each column's own charset in any case.
    """
    charset = str(asked).strip().lower().replace("utf-8", "utf8")
    if charset_by_name(charset) is None:
        raise ValueError(f"charset {charset!r} is not a MySQL character set.")
    return charset if charset in _SAFE_CHARSETS else "utf8mb4"


def normalise_extra(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Keys as the docs spell them (``SSL-Mode`` is ``ssl_mode``), without the ones left blank."""
    return {key.strip().lower().replace("-", "_"): value for key, value in extra.items() if value not in (None, "")}


def _tls_settings(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the ``ssl`` object of mysqlclient and the ``ssl_*`` keys of the other drivers."""
    given = extra.get("ssl", {})
    if isinstance(given, str) and given.lstrip().startswith("{"):
        try:
            given = json.loads(given)
        except ValueError as error:
            raise ValueError(f"the extra 'ssl' is not valid JSON ({error}).") from None
    if not isinstance(given, Mapping):
        given = {"enabled": True} if parse_flag("ssl", given) else {}
    flat = {key: value for key, value in extra.items() if key != "ssl" and key.startswith(("ssl", "tls"))}
    settings = {
        key.removeprefix("ssl").removeprefix("_"): value for key, value in (normalise_extra(given) | flat).items()
    }
    if unknown := settings.keys() - _TLS_FILES - _TLS_FLAGS.keys() - {"mode", "disabled", "enabled"}:
        raise ValueError(f"the TLS setting {min(unknown)!r} is not supported, and will not be ignored. Remove it.")
    return settings


def _tls_mode(settings: Mapping[str, Any], iam: bool) -> str:
    """The strictest mode that any setting asks for."""
    asked = [mode for flag, mode in _TLS_FLAGS.items() if parse_flag(flag, settings.get(flag, False))]
    if iam or "enabled" in settings:  # An IAM token travels as a clear-text password.
        asked.append("REQUIRED")
    if "mode" in settings:
        mode = str(settings["mode"]).strip().upper().replace("-", "_")
        if mode not in _TLS_MODES:
            raise ValueError(f"ssl_mode must be one of {', '.join(_TLS_MODES)}, not {settings['mode']!r}.")
        asked.append(mode)
    if "DISABLED" not in asked and settings.keys() & _TLS_FILES:
        has_ca = bool(settings.keys() & {"ca", "capath"})
        asked.append("VERIFY_CA" if has_ca and "verify_cert" not in settings else "REQUIRED")
    if parse_flag("ssl_disabled", settings.get("disabled", False)):
        asked.append("DISABLED")
    if "DISABLED" in asked and set(asked) != {"DISABLED"}:
        raise ValueError("its extras both turn TLS off and ask for it.")
    return max(asked, key=_TLS_MODES.index, default="PREFERRED")


def _tls(extra: Mapping[str, Any]) -> tuple[ssl.SSLContext | None, bool]:
    settings = _tls_settings(extra)
    mode = _tls_mode(settings, parse_flag("iam", extra.get("iam", False)))
    if mode == "DISABLED" or (mode == "PREFERRED" and "unix_socket" in extra):
        return None, False
    # Not create_default_context(): it loads the system's CAs, which is slow, and few modes need them.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "VERIFY_IDENTITY"
    try:
        if not mode.startswith("VERIFY"):
            context.verify_mode = ssl.CERT_NONE
        elif settings.keys() & {"ca", "capath"}:
            context.load_verify_locations(settings.get("ca"), settings.get("capath"))
        else:
            context.load_default_certs()
        if "cert" in settings:
            password = settings.get("key_password", settings.get("password", ""))
            context.load_cert_chain(settings["cert"], settings.get("key"), password)
    except OSError as error:
        files = [settings[key] for key in ("ca", "capath", "cert", "key") if key in settings]
        raise ValueError(f"its TLS files {files} cannot be loaded: {error}") from error
    if "cipher" in settings:
        context.set_ciphers(settings["cipher"])
    return context, mode != "PREFERRED"
