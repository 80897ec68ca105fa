"""Telling a URL from a path, showing either safely, and reaching a URL through fsspec."""

import re
from collections.abc import Mapping
from typing import Any

_EXTRAS = {"http": "http", "https": "http", "s3": "s3", "s3a": "s3"}


def is_url(path: str) -> bool:
    return "://" in path and not path.startswith("file://")


def shown(name: str) -> str:
    """For a message: without a URL's password or signature, and with no character that steers a terminal."""
    if is_url(name):
        name = re.sub(r"(?<=://)[^/@]*@|\?.*", "", name)
    return name if name.isprintable() else ascii(name)


def file_system(url: str, options: Mapping[str, Any], refusal: type[Exception] = ValueError) -> tuple[Any, str]:
    """fsspec's file system for the URL, and the path within it. It keeps no listing, since others write there too."""
    import fsspec

    try:
        return fsspec.url_to_fs(url, **{"use_listings_cache": False, **options})
    except ValueError as error:
        raise refusal(f"{shown(url)} is not a URL that fsspec knows: {error}.") from None
    except ImportError as error:
        if extra := _EXTRAS.get(url.partition("://")[0]):
            raise ImportError(f'{shown(url)} needs: pip install "outsize[{extra}]"') from error
        raise
