"""What a failed request to Hugging Face means, and whether to make it again."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from huggingface_hub import errors, utils

from q8codec.errors import FetchError

Answer = TypeVar("Answer")

PATIENCE_SECONDS = 60.0  # for how long a request may make no progress
FIRST_PAUSE_SECONDS = 0.25  # it doubles with each failure
_LONGEST_PAUSE_SECONDS = 15
_LEAST_TRIES = 3
_MOST_ASKED_SECONDS = 660  # two of the Hub's five-minute windows, and a little
_WORTH_TELLING_SECONDS = 4
_REFUSALS: list[tuple[type[Exception], str]] = [
    (
        errors.GatedRepoError,
        "the model is gated; accept its terms on huggingface.co, then run `hf auth login`",
    ),
    (
        errors.RepositoryNotFoundError,
        "there is no such model, or it is private and needs `hf auth login`",
    ),
    (errors.RevisionNotFoundError, "the model has no such revision"),
    (errors.RemoteEntryNotFoundError, "the model has no such file or folder"),
    (errors.OfflineModeIsEnabled, "HF_HUB_OFFLINE is set"),
]
# huggingface_hub raises these when its cache cannot stand in, with the Hub's failure as the cause.
_WRAPPERS = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError)
# HTTPError is the base of the HTTP library's errors, whichever library this release is built on.
_LOST = (errors.HTTPError, TimeoutError)  # type: ignore[attr-defined]


class Hiccup(Exception):
    """A faulty answer, which the next request may well not get."""


def _unwrapped(error: BaseException) -> BaseException:
    return error.__cause__ or error if isinstance(error, _WRAPPERS) else error


def status_of(error: BaseException) -> int | None:
    error = _unwrapped(error)
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def reason(error: BaseException) -> str:
    """For the user. The client's own text would show the signed address of a redirect."""
    error = _unwrapped(error)
    for kind, words in _REFUSALS:
        if isinstance(error, kind):
            return words
    if isinstance(error, errors.HfHubHTTPError):
        said = f" ({error.server_message:.200})" if error.server_message else ""
        return f"Hugging Face answered with status {error.response.status_code}{said}"
    text = " ".join(str(error).split())
    return f"the connection failed ({text or 'timed out'})" if isinstance(error, _LOST) else text


def warn(text: str) -> None:
    """Part of the text is a server's, which must not steer a terminal."""
    logging.getLogger("q8codec").warning("".join(filter(str.isprintable, text)))


def _may_pass(error: BaseException) -> bool:
    if status := status_of(error):
        return status in (408, 429) or status >= 500
    return isinstance(_unwrapped(error), (Hiccup, *_LOST))


def _asked_pause(error: BaseException) -> int:
    """In seconds, from the Hub's RateLimit header or the standard Retry-After."""
    if not isinstance(error := _unwrapped(error), errors.HfHubHTTPError):
        return 0
    limit = utils.parse_ratelimit_headers(error.response.headers)  # type: ignore[attr-defined]
    if limit and not limit.remaining:
        return limit.reset_in_seconds
    after = error.response.headers.get("Retry-After", "")
    return int(after) if after.isdecimal() else 0


class Patience:
    """The pauses between the tries of one request. Those that the server asks for are extra."""

    def __init__(self, place: str, seconds: float | None = None) -> None:
        self._place, self._seconds = place, PATIENCE_SECONDS if seconds is None else seconds
        self._most_asked = _MOST_ASKED_SECONDS if seconds is None else 0
        self.renew()

    def renew(self) -> None:
        """Start again, as after any progress."""
        self._deadline, self._tries, self._asked = time.monotonic() + self._seconds, 0, 0

    def pause_after(self, error: Exception) -> None:
        """Wait until the next try is due, or raise `FetchError` if there is to be none."""
        asked = _asked_pause(error)
        self._tries, self._asked = self._tries + 1, self._asked + asked
        is_late = self._tries >= _LEAST_TRIES and time.monotonic() >= self._deadline
        if is_late or self._asked > self._most_asked or not _may_pass(error):
            tries = f", after {self._tries} tries" if self._tries > 1 else ""
            raise FetchError(f"cannot fetch {self._place}: {reason(error)}{tries}") from error
        pause = max(asked, min(FIRST_PAUSE_SECONDS * 2**self._tries, _LONGEST_PAUSE_SECONDS))
        if pause >= _WORTH_TELLING_SECONDS:
            warn(f"{self._place}: {reason(error)}; trying again in {pause:.0f} s")
        self._deadline += asked
        time.sleep(pause)

    def __call__(self, request: Callable[[], Answer]) -> Answer:
        while True:
            try:
                return request()
            except Exception as error:  # the client, its HTTP library and the disk have their own
                self.pause_after(error)


def within(seconds: float, request: Callable[[], Answer]) -> Answer:
    """For the calls of huggingface_hub that take no timeout. A late one is left to itself."""
    future = Future[Answer]()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="q8codec request", daemon=True).start()
    deadline = time.monotonic() + seconds
    while not future.done() and time.monotonic() < deadline:
        wait([future], 0.1)  # in short steps, since Windows heeds Ctrl-C only between them
    return future.result(0)
