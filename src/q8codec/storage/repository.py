"""One commit of a repository on Hugging Face: which files it has, and their download.

A file that is out of reach is not a file that does not exist. So the list of a commit's files is
kept in the cache beside them, and without a list only the cache's own record shows an absence.
"""

import json
import math
import os
from contextlib import suppress
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from q8codec.errors import FetchError, NotCachedError
from q8codec.storage.network import Patience, reason, status_of, warn, within

_LISTING_TIMEOUTS = 3  # a listing can be several requests


class Repository:
    """`sizes` has its files by their paths. Unless `is_listed`, it has only those in the cache."""

    def __init__(self, uri: hub.HfUri, top: str) -> None:
        """Of a data set, which can have millions of files, only those under `top` are listed."""
        self.id, self.type = uri.id, uri.type
        self.address = self._address_at(uri.revision)
        cache = Path(constants.HF_HUB_CACHE).expanduser()
        self._cache = cache / repo_folder_name(repo_id=uri.id, repo_type=uri.type)
        self._out_of_reach: BaseException | None = None  # why the Hub is asked no more
        # A branch can move while we work, so everything is asked of the commit that it names now.
        self.commit = self._resolve(uri.revision or constants.DEFAULT_REVISION)
        self.pinned_address = self._address_at(self.commit)
        self._snapshot = self._cache / "snapshots" / self.commit
        self._saved_list = self._cache / "q8codec" / f"{self.commit}.json"
        listed = self._list("" if uri.type == "model" else top)
        self.is_listed = bool(listed)
        self.sizes = listed or self._list_cache()

    def _address_at(self, revision: str | None) -> str:
        return hub.HfUri(self.type, self.id, revision).to_uri().replace("hf://models/", "hf://", 1)

    def _resolve(self, revision: str) -> str:
        def ask(*, offline: bool = False) -> str:
            return hub.resolve_revision(
                self.id, repo_type=self.type, revision=revision, local_files_only=offline
            ).resolved

        def ask_in_time() -> str:
            return within(constants.HF_HUB_DOWNLOAD_TIMEOUT, ask)

        try:
            return Patience(self.address, seconds=0)(ask_in_time)
        except FetchError as error:
            failure = error.__cause__ or error
            if isinstance(failure, errors.RevisionNotFoundError):
                raise
        with suppress(errors.RevisionResolutionError):
            cached = ask(offline=True)
            warn(f"{self.address}: {reason(failure)}; using the commit that is in the cache")
            return cached
        # A busy Hub is worth a longer wait, but a machine with no network should soon say so.
        if status_of(failure):
            return Patience(self.address)(ask_in_time)
        raise NotCachedError(f"{self.address} is not in the cache, and {reason(failure)}")

    def _list(self, top: str) -> dict[str, int]:
        """As the Hub has it or, failing that, as it was saved. It is empty if neither can tell."""

        def ask() -> dict[str, int]:
            entries = hub.list_repo_tree(
                self.id, top, recursive=True, revision=self.commit, repo_type=self.type
            )
            sizes = {each.path: each.size for each in entries if isinstance(each, hub.RepoFile)}
            if not top:
                self._save_list(sizes)
            return sizes

        def ask_in_time() -> dict[str, int]:
            seconds = _LISTING_TIMEOUTS * constants.HF_HUB_DOWNLOAD_TIMEOUT
            return within(seconds if self.type == "model" else math.inf, ask)

        try:
            return ask_in_time()
        except Exception as error:  # the client and its HTTP library each have their own
            failure: BaseException = error
        saved, has_cache = self._list_as_saved(), any(self._snapshot.glob("*"))
        if saved and status_of(failure):
            return saved
        if status_of(failure) or not has_cache:
            try:
                return Patience(self.address)(ask_in_time)
            except FetchError as error:
                failure = error.__cause__ or error
                if not has_cache or isinstance(failure, errors.RemoteEntryNotFoundError):
                    raise
        self._out_of_reach = failure
        return saved

    def _save_list(self, sizes: dict[str, int]) -> None:
        unfinished = self._saved_list.with_suffix(f".{os.urandom(6).hex()}")
        with suppress(OSError):  # a cache can be read-only
            # `hf cache ls` takes a repository to be damaged if a branch has no snapshot.
            self._snapshot.mkdir(parents=True, exist_ok=True)
            unfinished.parent.mkdir(exist_ok=True)
            unfinished.write_text(json.dumps(sizes), "ascii")
            unfinished.replace(self._saved_list)

    def _list_as_saved(self) -> dict[str, int]:
        """By us or, failing that, by `snapshot_download`."""
        with suppress(OSError, ValueError):
            return dict(json.loads(self._saved_list.read_bytes()))
        with suppress(errors.CachedRepoTreeNotFoundError):
            known = hub.get_cached_repo_tree(self.id, repo_type=self.type, revision=self.commit)
            return {file.path: file.size for file in known}
        return {}

    def _list_cache(self) -> dict[str, int]:
        files = filter(Path.is_file, self._snapshot.rglob("*"))
        return {file.relative_to(self._snapshot).as_posix(): file.stat().st_size for file in files}

    def _in_cache(self, path: str) -> object:
        """The file's path, or a mark that the Hub has no such file, or None if neither is known."""
        return hub.try_to_load_from_cache(self.id, path, revision=self.commit, repo_type=self.type)

    def is_cached(self, path: str) -> bool:
        return isinstance(self._in_cache(path), str)

    def require_known_absent(self, path: str) -> None:
        """For a path that is not in `sizes`."""
        if not self.is_listed and self._in_cache(path) is None and self._out_of_reach:
            raise NotCachedError(
                f"cannot tell whether {self.address} has {path}: it is not in the cache, and"
                f" {reason(self._out_of_reach)}. Try again online, or name the folder"
                f" {self._snapshot} to use only the files that it has"
            )

    def require_online(self, path: str) -> None:
        if cause := self._out_of_reach:
            raise NotCachedError(f"{self.address}/{path} is not in the cache, and {reason(cause)}")

    def url_of(self, path: str) -> str:
        return hub.hf_hub_url(self.id, path, repo_type=self.type, revision=self.commit)

    def download(self, path: str) -> Path:
        def ask() -> str:
            return hub.hf_hub_download(self.id, path, repo_type=self.type, revision=self.commit)

        if not self.is_cached(path):
            self.require_online(path)
        return Path(Patience(f"{self.address}/{path}")(ask))
