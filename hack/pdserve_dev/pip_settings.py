"""The user's pip settings, restated for uv and for image builds, which do not read them."""

import ast
import os
from dataclasses import dataclass
from typing import Self

from pdserve_dev import commands, paths

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")


@dataclass(frozen=True)
class PipSettings:
    index_url: str = ""
    extra_index_urls: tuple[str, ...] = ()
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    cert: str = ""

    @classmethod
    def read(cls) -> Self:
        listing = commands.output([paths.VENV_BIN / "python", "-m", "pip", "config", "list"])
        return cls.parse(listing, os.environ)

    @classmethod
    def parse(cls, listing: str, environment: commands.Environment) -> Self:
        """Read the output of `pip config list`, with pip's own order of precedence."""
        entries = dict(line.split("=", 1) for line in listing.splitlines() if "=" in line)

        def setting(name: str) -> str:
            for section in (":env:", "install", "global"):
                if value := entries.get(f"{section}.{name}"):
                    return str(ast.literal_eval(value))
            return ""

        bundles = [setting("cert"), *(environment.get(name, "") for name in _CA_VARIABLES)]
        return cls(
            index_url=setting("index-url"),
            extra_index_urls=tuple(setting("extra-index-url").split()),
            find_links=tuple(setting("find-links").split()),
            trusted_hosts=tuple(setting("trusted-host").split()),
            cert=next(filter(None, bundles), ""),
        )

    def uv_environment(self) -> dict[str, str]:
        """Our environment with these settings added. The user's own UV_ variables win."""
        has_own_sources = self.index_url or self.extra_index_urls or self.find_links
        settings = {
            "UV_DEFAULT_INDEX": self.index_url,
            "UV_INDEX": " ".join(self.extra_index_urls),
            # Pick the best version from all indexes, as pip does. uv would use only the first.
            "UV_INDEX_STRATEGY": "unsafe-best-match" if self.extra_index_urls else "",
            "UV_FIND_LINKS": ",".join(self.find_links),
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
            "SSL_CERT_FILE": self.cert,
            # The tests need torch only on the CPU, and the default build is 3 GB larger. A site
            # with sources of its own may be unable to reach PyTorch's index.
            "UV_TORCH_BACKEND": "" if has_own_sources else "cpu",
        }
        return {name: value for name, value in settings.items() if value} | dict(os.environ)

    def image_pip_conf(self, *, cert_path: str) -> str:
        """A pip.conf for an image build, which sees none of this machine's folders."""

        def remote(*sources: str) -> str:
            return " ".join(s for s in sources if s.startswith(("http://", "https://")))

        settings = {
            "index-url": remote(self.index_url),
            "extra-index-url": remote(*self.extra_index_urls),
            "find-links": remote(*self.find_links),
            "trusted-host": " ".join(self.trusted_hosts),
            "cert": cert_path if self.cert else "",
        }
        return "[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items() if v)
