"""Fetching a named dataset's files into the cache."""

import hashlib
import http.client
import logging
import os
import urllib.request
from pathlib import Path

from covey.errors import DataError

logger = logging.getLogger("covey")


def cache_folder() -> Path:
    """`$COVEY_CACHE`, or `covey` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "covey"
    return Path(os.environ.get("COVEY_CACHE") or default).expanduser()


def download(url: str, target: Path, sha256: str) -> None:
    """Fetch `url`. `target` appears only once the file is whole and has the right hash."""
    logger.warning("Downloading %s to %s", url, target)
    partial = target.with_name(f"{target.name}.{os.getpid()}.part")
    mend = f"Try again, or fetch the file yourself and put it in {target.parent}."
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        digest = hashlib.sha256()
        with urllib.request.urlopen(url, timeout=60) as response, partial.open("wb") as file:
            while piece := response.read(2**20):
                digest.update(piece)
                file.write(piece)
        if digest.hexdigest() != sha256:
            raise DataError(f"{url} arrived cut short or changed: its SHA-256 is not the published one. {mend}")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"Could not download {url}: {error}. {mend}") from None
    finally:
        if partial.exists():
            partial.unlink()
