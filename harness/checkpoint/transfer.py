"""Requests to storage: several at once, tried again if the fault may pass, and failing in words."""

import errno
import logging
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal, TypeVar

from harness.errors import InputError, WorkerError

Action = Literal["list", "read", "write", "delete"]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# How many files one rank holds in memory on their way, and how many small requests it has open.
FILES_AT_ONCE, REQUESTS_AT_ONCE = 8, 32
# How much of the state goes into one file, or to a device in one transfer.
PIECE_BYTES = 16 << 20
# gcsfs itself tries 408, 429, 5xx and lost connections six times. These are for what it leaves,
# and for network disks.
RETRY_WAITS_S = (0.5, 2.0, 8.0)
_PASSING = (errno.EIO, errno.ESTALE, errno.EAGAIN)
_PERMISSIONS = {"list": "list", "read": "get", "write": "create", "delete": "delete"}

# gcsfs logs a traceback for each error that it then raises.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class StorageError(InputError, OSError):
    """Storage refused a request. The message names the file, the cause and the fix."""


class StorageOutage(StorageError):
    """Storage kept failing. It ends a run as a failed worker does, since a restart may help."""

    exit_code, kind = WorkerError.exit_code, WorkerError.kind


def bytes_in_flight(own_bytes: int) -> int:
    """The host memory that a rank needs to save or load its `own_bytes` of a checkpoint."""
    # A file is there as tensors, in safetensors' two buffers and in the request's body.
    return 4 * min(own_bytes, FILES_AT_ONCE * PIECE_BYTES)


def request(action: Action, url: str, call: Callable[[], _Result]) -> _Result:
    """Return what `call` does. Only an absent file is left for the caller to explain."""
    waits = iter(RETRY_WAITS_S)
    while True:
        try:
            return call()
        except Exception as error:  # each fsspec backend has errors of its own
            if isinstance(error, FileNotFoundError | NotADirectoryError) and action != "write":
                raise FileNotFoundError(url) from error
            if not _may_pass(error) or (wait := next(waits, None)) is None:
                raise _explained(action, url, error) from error
        time.sleep(wait)


def _may_pass(error: Exception) -> bool:
    # An aiohttp error is one that gcsfs has already tried again.
    lost = isinstance(error, TimeoutError | ConnectionError) and not _of_http_client(error)
    return lost or getattr(error, "errno", None) in _PASSING


def _of_http_client(error: Exception) -> bool:
    return type(error).__module__.startswith(("aiohttp.", "requests."))


def _explained(action: Action, url: str, error: Exception) -> StorageError:
    said = " ".join(str(getattr(error, "strerror", None) or error).split()) or type(error).__name__
    status = str(getattr(error, "code", ""))
    failed = f"Cannot {action} {url}"
    # gcsfs turns a 403 into this, with the request's address and then the server's own words.
    if forbidden := re.match(r"Forbidden: \S+ ?(.*)", said):
        named = re.search(r"storage\.[a-z]+\.\w+", forbidden[1])
        permission = named[0] if named else f"storage.objects.{_PERMISSIONS[action]}"
        return StorageError(
            f"{failed}: the permission {permission} is missing (403: {forbidden[1]}). Grant this "
            "account roles/storage.objectUser on the bucket."
        )
    if status == "401":
        return StorageError(
            f"{failed}: there are no valid credentials ({said}). Attach a service account that has "
            f"storage.objects.{_PERMISSIONS[action]}, or run "
            "`gcloud auth application-default login`."
        )
    if re.fullmatch(r"408|429|5\d\d", status) or _may_pass(error) or _of_http_client(error):
        return StorageOutage(f"{failed}, though it was tried several times: {said}.")
    if isinstance(error, FileNotFoundError) and "://" in url:
        return StorageError(f"{failed}: there is no such bucket. Check its name, or create it.")
    if isinstance(error, PermissionError):
        return StorageError(f"{failed}: {said}. Give this user the permission to {action} there.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(f"{failed}: {said}. Make room there, or set train.checkpoint_root.")
    return StorageError(f"{failed}: {said}.")


def in_parallel(
    function: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int = REQUESTS_AT_ONCE
) -> Iterator[_Result]:
    """As `map`, working at most `at_once` items ahead of the caller, which bounds the memory."""
    ahead: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(at_once) as pool:
        for item in items:
            if len(ahead) == at_once:
                yield ahead.popleft().result()
            ahead.append(pool.submit(function, item))
        while ahead:
            yield ahead.popleft().result()
