"""Requests for a range of a file on Hugging Face. One that fails resumes where it stopped."""

import re
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any, NamedTuple

from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from q8codec.storage.network import Hiccup, Patience

_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
# From a server that ignores ranges, this much is read and thrown away. Any header fits in it.
_MOST_SKIPPED_BYTES = 64 << 20
_NO_RANGES = "the server sends only whole files; download this one first, with `hf download`"


class _Link(NamedTuple):
    url: str
    takes_token: bool  # only the Hub may see it


class RangeClient:
    """For one file of one commit, from any number of threads."""

    def __init__(self, url: str, size: int, place: str) -> None:
        self._url, self._size, self._place = url, size, place
        # Where the Hub last sent us. Going there directly saves a round trip, and the Hub limits
        # how often it may be asked.
        self._link: _Link | None = None
        self._skipped, self._serves_ranges = 0, False

    def _raise_for_status(self, response: Any) -> None:
        try:
            hf_raise_for_status(response)
        except errors.HfHubHTTPError as error:
            is_the_hubs_word = response.url == self._url or type(error) is not errors.HfHubHTTPError
            if is_the_hubs_word or response.status_code not in (400, 401, 403, 404, 410):
                raise
            raise Hiccup(f"its download link was refused ({response.status_code})") from None

    def _first_byte(self, response: Any, offset: int) -> int:
        """Where in the file the body starts. That is `offset`, unless the server ignores ranges."""
        headers = response.headers
        if response.status_code == 206:
            match = _CONTENT_RANGE.fullmatch(headers.get("Content-Range", ""))
            if not match or int(match[1]) != offset or "Content-Encoding" in headers:
                raise Hiccup("the server sent another range than the one asked for")
            if match[2] not in ("*", str(self._size)):
                raise ValueError(f"it is listed with {self._size:,} bytes, but has {match[2]}")
            self._serves_ranges = True
            return offset
        if response.status_code != 200 or headers.get("Content-Length") != str(self._size):
            raise Hiccup("the server sent something other than the file")
        if offset and self._skipped + offset > _MOST_SKIPPED_BYTES:
            raise (Hiccup if self._serves_ranges else ValueError)(_NO_RANGES)
        self._skipped += offset
        return 0

    def _chunks(self, link: _Link | None, start: int, end: int) -> Generator[bytes, None, None]:
        """The range from its start, for as long as one answer lasts."""
        url, takes_token = link or _Link(self._url, takes_token=True)
        headers = build_hf_headers(token=None if takes_token else False, library_name="q8codec")
        headers |= {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", url, headers=headers, timeout=timeout, follow_redirects=True
        ) as response:
            self._raise_for_status(response)
            position = self._first_byte(response, start)
            if not link:  # the client drops the token when a redirect leaves the Hub
                self._link = _Link(str(response.url), "Authorization" in response.request.headers)
            for chunk in response.iter_raw():
                if wanted := chunk[max(start - position, 0) : max(end - position, 0)]:
                    yield wanted
                position += len(chunk)
                if position > end:  # and not at it: only a body that is read out frees its socket
                    return
        if position <= start:
            raise Hiccup("the server sent nothing")

    def fill(self, buffer: memoryview, offset: int, is_wanted: Callable[[], bool]) -> None:
        """Fill the buffer with the bytes at `offset`, unless they are wanted no longer.

        Raises:
            FetchError: The Hub refused, or tries made no progress for too long.
        """
        patience = Patience(self._place)
        while buffer and is_wanted():
            link = self._link
            try:
                with closing(self._chunks(link, offset, offset + len(buffer))) as chunks:
                    for chunk in chunks:
                        buffer[: len(chunk)] = chunk
                        buffer, offset = buffer[len(chunk) :], offset + len(chunk)
                        patience.renew()
                        if not is_wanted():
                            return
            except Exception as error:  # the client and its HTTP library each have their own
                # A link lasts only so long. Another thread may have fetched a new one already.
                if self._link is link:
                    self._link = None
                if buffer and is_wanted():
                    patience.pause_after(error)
