"""Makes every request to a server: it looks up an object, lists a folder or reads a range.

fsspec's file systems send the requests. Three of their defaults would spoil a run, and are avoided:

- They cache listings for good, and `glob`, `walk` and `exists` take a failed request for an absent
  file. So only `info` and `ls` are called.
- `cat_file` returns whatever is there now. So each read is tied to the version that was listed.
- s3fs gives up on a stopped server within seconds, yet nests three retry loops around a silent one,
  and the HTTP file system never retries. So theirs are off, and tenacity retries to a deadline.
"""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import fsspec
import tenacity

from d3ds.config.urls import scheme_of
from d3ds.console import log
from d3ds.data.remote import hub
from d3ds.data.remote.answers import ask_once
from d3ds.errors import D3dsError
from d3ds.extras import require

T = TypeVar("T")

LIBRARIES = {
    "s3": "s3fs",
    "gs": "gcsfs",
    "hf": "huggingface_hub",
    "https": "aiohttp",
    "http": "aiohttp",
}
CONNECTIONS = 32
RETRY_VARIABLE = "D3DS_RETRY_SECONDS"

_RETRY_SECONDS = 120.0
_HUB_RETRY_SECONDS = 330.0  # it limits the requests in each 5 minutes
_MISTAKE_SECONDS = 5.0
"""A lone process gives up this soon on what is more likely a wrong address or key than a fault."""
_VERSION_KEYS = ("ETag", "generation", "blob_id", "xet_hash", "Last-Modified")
_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ~/.aws/credentials. "
    "A public bucket needs FSSPEC_S3_ANON=true",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "hf": "HF_TOKEN",
    "https": "FSSPEC_HTTPS",
    "http": "FSSPEC_HTTP",
}

_answered: set[str | None] = set()


class ObjectInfo(NamedTuple):
    """A server gives this of an object without sending it."""

    size: int
    version: str
    """An ETag or the like, which changes when the object is rewritten. It may be empty."""
    is_folder: bool = False
    pinned: str = ""
    """On the hub, the URL at the commit that was listed."""

    @property
    def identity(self) -> tuple[int, str, bool]:
        """Runs store a hash of this, so it stays the same when another file is committed."""
        return self.size, self.version, self.is_folder


class Missing(D3dsError):
    """There is no object at the URL."""


class NoRanges(D3dsError):
    """The web server sends only whole files."""


class _Refused(D3dsError):
    """The server does not accept the credentials."""


class _NoCredentials(D3dsError):
    """No credentials were found. A role's lookup fails like this when it is throttled."""


class _NoAnswer(D3dsError):
    """The request failed in a way that may pass, such as a cut connection or HTTP 503."""


def changed(path: object) -> D3dsError:
    return D3dsError(f"{path}: the file has changed while it was in use")


def look_up(url: str) -> ObjectInfo | None:
    """Return None if nothing is there."""
    if url.startswith("http") and "?" in url:  # a wildcard, which a server would take for a query
        return None
    return ask_once(_look_up, url)


def _look_up(url: str) -> ObjectInfo | None:
    try:
        pinned = _pinned(url)
        details = _ask(url, lambda fs: fs.info(pinned or url))
    except Missing:
        return None
    if (info := _info_of(details, pinned)) is None:
        raise D3dsError(f"{url}: the server does not give its size. Download the file instead")
    return info


def list_folder(url: str) -> dict[str, ObjectInfo | None]:
    """Map each name to its info, or to None if a web server's index page gives only the name."""
    return ask_once(_list_folder, url)


def _list_folder(url: str) -> dict[str, ObjectInfo | None]:
    is_web = url.startswith("http")
    try:
        pinned = _pinned(url)
        listed = _ask(url, lambda fs: fs.ls(pinned or url + "/" * is_web, detail=True))
    except Missing:
        return {}
    found: dict[str, ObjectInfo | None] = {}
    for details in sorted(listed, key=lambda details: details["type"] == "directory"):
        folder, _, name = details["name"].rstrip("/").rpartition("/")
        if is_web:
            is_inside = folder == url and not {"?", "#", ":"} & set(name)
        else:  # a bucket may list the folder itself, as an empty object
            is_inside = folder and details["name"].rstrip("/") != url.partition("://")[2]
        if is_inside:
            found[name] = _info_of(details, pinned and f"{pinned}/{name}")
    return found


def read_range(url: str, info: ObjectInfo, start: int, stop: int, *, retry: bool = True) -> bytes:
    """Read these bytes, or raise if the object is no longer the one that `info` describes."""
    scheme = scheme_of(url)

    def read(fs: Any) -> bytes:
        if info.pinned:
            return hub.read_range(info.pinned, start, stop)
        options = {}
        if scheme in ("http", "https"):  # or the range would be one of the compressed bytes
            options["headers"] = fs.kwargs.get("headers", {}) | {"Accept-Encoding": "identity"}
        with fs.open(url, size=info.size, cache_type="none", **options) as file:
            if scheme == "s3" and info.version:
                file.details = {"name": url, "size": info.size}  # or it would ask for them
                file.read_kw = file.read_kw | {"IfMatch": info.version}
            file.seek(start)
            return bytes(file.read(stop - start))

    content = _ask(url, read, retry)
    if len(content) != stop - start:
        raise changed(url)
    check_unchanged(url, info, retry=retry)
    return content


def check_unchanged(url: str, info: ObjectInfo, *, retry: bool = True) -> None:
    """Look the object up again. S3 checks each read itself, and a commit cannot change."""
    if scheme_of(url) == "s3" or info.pinned:
        return

    def fresh_details(fs: Any) -> Any:
        fs.invalidate_cache(url)
        return fs.info(url)

    if _info_of(_ask(url, fresh_details, retry)) != info:
        raise changed(url)


def download(url: str, path: Path) -> None:
    _ask(url, lambda fs: fs.get_file(url, str(path)))


def forget_connections() -> None:
    """Make the next request read the libraries' settings again."""
    _file_system.cache_clear()


os.register_at_fork(after_in_child=forget_connections)


def _pinned(url: str) -> str:
    has_commits = url.startswith("hf://") and not url.startswith("hf://buckets/")
    return _ask(url, lambda _: hub.at_a_commit(url)) if has_commits else ""


def _info_of(details: dict[str, Any], pinned: str = "") -> ObjectInfo | None:
    if details["type"] == "directory" or str(details.get("url", "")).endswith("/"):
        return ObjectInfo(0, "", is_folder=True)
    if details["size"] is None:
        return None
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return ObjectInfo(int(details["size"]), str(version), pinned=pinned)


@cache
def _file_system(scheme: str) -> Any:
    require(LIBRARIES[scheme], f"a URL with {scheme}://")
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if scheme == "s3":
        ours = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = ours | fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    system = fsspec.filesystem(scheme, **options)
    system.retries = 1
    return system


def _ask(url: str, request: Callable[[Any], T], retry: bool = True) -> T:
    """Call `request` with the URL's file system, and repeat it while the failure may pass."""

    def is_late(state: Any) -> bool:
        seconds = _retry_seconds(url, state.outcome.exception())
        return state.attempt_number > 1 and state.seconds_since_start >= seconds

    def prepare_retry(state: Any) -> None:
        if not isinstance(error := state.outcome.exception(), _NoAnswer):
            forget_connections()  # a client keeps its credentials, or its lack of them
        if state.attempt_number == 8:
            log.warning("still trying: %s", str(error).partition(". ")[0])

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((_NoAnswer, _NoCredentials, _Refused)),
        stop=is_late if retry else tenacity.stop_after_attempt(1),
        wait=tenacity.wait_random_exponential(0.05, max=10),  # so that ranks do not ask in step
        before_sleep=prepare_retry,
        reraise=True,
    )
    return retrying(_attempt, url, request)


def _attempt(url: str, request: Callable[[Any], T]) -> T:
    try:
        answer = request(_file_system(scheme_of(url)))
        _answered.add(scheme_of(url))
        return answer
    except D3dsError:
        raise
    except Exception as error:  # each library has its own classes
        failure = _translate(url, error)
    raise failure  # with no chained error: that can quote a key, or the signed URL of a redirect


def _retry_seconds(url: str, error: BaseException) -> float:
    default = _HUB_RETRY_SECONDS if scheme_of(url) == "hf" else _RETRY_SECONDS
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
    if is_alone and (isinstance(error, _Refused) or scheme_of(url) not in _answered):
        default = _MISTAKE_SECONDS
    try:
        return float(os.environ.get(RETRY_VARIABLE) or default)
    except ValueError:
        raise D3dsError(f"{RETRY_VARIABLE} should be a number of seconds") from None


def _translate(url: str, error: BaseException) -> D3dsError:
    """Classify a library's error by its cause: the HTTP file system wraps all as "not found"."""
    cause = error
    while not (status := _status_of(cause)) and cause.__cause__:
        cause = cause.__cause__
    name = type(cause).__name__
    reason = f"HTTP {status}" if status else name
    # A bucket behind https:// answers 403 for an absent file, unless it may be listed.
    is_absent = isinstance(error, FileNotFoundError) and status == 403
    if status in (404, 410) or is_absent or isinstance(cause, FileNotFoundError):
        return Missing(f"{url}: there is no such file")
    if status in (412, 416):
        return changed(url)
    if status in (400, 401, 403) or isinstance(cause, PermissionError) or "Credential" in name:
        return (_NoCredentials if "Credential" in name else _Refused)(
            f"{url}: access is refused ({reason}). The credentials are missing, wrong or expired; "
            f"they come from {_CREDENTIALS[str(scheme_of(url))]}. Mend them, then run the same "
            "command again"
        )
    if isinstance(cause, ValueError) and "range requests" in str(cause):
        return NoRanges(f"{url}: the server does not send parts of files. Download the file")
    is_misuse = isinstance(cause, ValueError | TypeError) or "Validation" in name
    if is_misuse or (0 < status < 500 and status not in (408, 429)):
        return D3dsError(f"cannot read {url} ({reason}). Check the URL and the library's settings")
    if status in (429, 503):  # the server is there, and asks for patience
        _answered.add(scheme_of(url))
    return _NoAnswer(
        f"cannot read {url}: the server has not answered ({reason}). "
        "Once it does, run the same command again"
    )


def _status_of(error: Any) -> int:
    """Return the HTTP status in an error of botocore, httpx, aiohttp or gcsfs, or else 0."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return int(response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
    for owner, key in ((response, "status_code"), (error, "status"), (error, "code")):
        if isinstance(status := getattr(owner, key, None), int):
            return status if status >= 300 else 0
    return 0
