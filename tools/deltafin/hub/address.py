"""Where a repository's files are."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from deltafin.errors import DeltafinError

HUB = "https://huggingface.co"


@dataclass(frozen=True)
class Address:
    host: str  # a URL with no login and no final slash, safe to print and to record
    path: str  # with a slash at each end
    login: str | None = field(default=None, repr=False)  # "user:password", if the URL had them

    @classmethod
    def parse(cls, host: str, path: str, variable: str = "K3_HF_HOST") -> "Address":
        """`host` is a URL, or a bare host that means HTTPS. Slashes around either part are optional."""
        try:
            url = urlsplit(host if "://" in host else f"https://{host.lstrip('/')}")
            valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        except ValueError:
            valid = False
        if not valid or re.search(r"[\s?#\\]", host):  # the value is not quoted back: it may hold a password
            raise DeltafinError(
                f"{variable} is not valid; set it to a host such as mirror.example.org, "
                "or a URL such as http://127.0.0.1:8080."
            )
        login, _, location = url.netloc.rpartition("@")
        return cls(f"{url.scheme}://{location}{url.path.rstrip('/')}", clean_path(path), unquote(login) or None)

    def url(self, name: str) -> str:
        return self.host + self.path + quote(name)

    def __str__(self) -> str:
        return self.host + self.path


def clean_path(path: str) -> str:
    parts = [part for part in path.split("/") if part]
    if ".." in parts or re.search(r"[?#\\]|://", path):
        raise DeltafinError(
            "K3_HF_PATH is not valid; set it to a plain path such as /moonshotai/Kimi-K3/resolve/main/, "
            "and put the host in K3_HF_HOST."
        )
    return "".join(f"/{quote(unquote(part), safe='@:+,=')}" for part in parts) + "/"


def origin(url: str) -> tuple[str, str | None, int]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
