"""Folders on Hugging Face, through huggingface_hub and its cache.

When the Hub does not answer, a repository is whatever the cache holds of it.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from q8codec.errors import FileError, missing_extra
from q8codec.storage.folders import Folder, Listing
from q8codec.storage.stores import Inputs

try:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors
except ImportError:
    raise missing_extra("an hf:// source", "hub") from None

_FORM = "hf://owner/name[@revision][/path], hf://owner/name:TAG, or a link to huggingface.co"
_TAGGED = re.compile(r"(.+):([\w.-]+)")
_ANSWERS: list[tuple[type[Exception], str]] = [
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
]


def _cause(error: BaseException) -> str:
    """Why a download failed. The cache's own error holds the Hub's as its cause."""
    for kind, answer in _ANSWERS:
        if isinstance(error, kind) or isinstance(error.__cause__, kind):
            return answer
    if not isinstance(error, errors.LocalEntryNotFoundError):
        return " ".join(str(error).split())
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        status = error.__cause__.response.status_code
        return f"it is not in the cache, and Hugging Face answered with status {status}"
    return "it is not in the cache, and Hugging Face cannot be reached (is HF_HUB_OFFLINE set?)"


@contextmanager
def _fetching(place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and the disk each have their own
        raise FileError(f"cannot fetch {place}: {_cause(error)}") from None


class _Repository:
    """One commit of a repository, and the paths of its files under `top`."""

    def __init__(self, uri: hub.HfUri, top: PurePosixPath) -> None:
        self.id, self.type, self.revision = uri.id, uri.type, uri.revision
        root = hub.HfUri(uri.type, uri.id, uri.revision).to_uri()
        self.address = root.replace("hf://models/", "hf://", 1)
        self.offline_because: Exception | None = None
        self.uncached: set[PurePosixPath] = set()  # offline: files known to exist, but not here
        try:
            self.files = self._list_online(top)
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # no answer, in the HTTP library's own terms
            self.offline_because = error
            with self._explaining_absence():
                self.files = self._list_cache()

    @contextmanager
    def _explaining_absence(self) -> Iterator[None]:
        """What the cache lacks is lacking for the reason that the Hub gave no listing."""
        try:
            yield
        except errors.LocalEntryNotFoundError as absent:
            raise absent from self.offline_because or absent.__cause__

    def _list_online(self, top: PurePosixPath) -> set[PurePosixPath]:
        # A branch can move while we work, so everything is asked of the commit that it names now.
        named = self.revision or constants.DEFAULT_REVISION
        self.revision = hub.resolve_revision(self.id, repo_type=self.type, revision=named).resolved
        entries = hub.list_repo_tree(
            self.id,
            "/".join(top.parts),
            recursive=True,
            revision=self.revision,
            repo_type=self.type,
        )
        return {PurePosixPath(entry.path) for entry in entries if isinstance(entry, hub.RepoFile)}

    def _list_cache(self) -> set[PurePosixPath]:
        # Asking for no file in particular accepts a snapshot that was filtered.
        snapshot = hub.snapshot_download(
            self.id,
            repo_type=self.type,
            revision=self.revision,
            local_files_only=True,
            ignore_patterns="*",
        )
        root = Path(snapshot)
        paths = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
        cached = set(map(PurePosixPath, paths))
        with suppress(errors.CachedRepoTreeNotFoundError):
            known = hub.get_cached_repo_tree(self.id, repo_type=self.type, revision=self.revision)
            self.uncached = {PurePosixPath(file.path) for file in known} - cached
        self.revision = root.name  # a snapshot is named after its commit
        return cached

    def download(self, file: PurePosixPath) -> Path:
        with self._explaining_absence():
            path = hub.hf_hub_download(
                self.id,
                str(file),
                repo_type=self.type,
                revision=self.revision,
                local_files_only=self.offline_because is not None,
            )
        return Path(path)


class HubFolder(Folder):
    is_local = False

    def __init__(self, repository: _Repository, inside: PurePosixPath, inputs: Inputs) -> None:
        self._repository, self._inside, self.inputs = repository, inside, inputs

    @property
    def title(self) -> str:
        return self._repository.id.rpartition("/")[2]

    def place(self, name: str = "") -> str:
        return "/".join([self._repository.address, *(self._inside / name).parts])

    def child(self, name: str) -> "HubFolder":
        return HubFolder(self._repository, self._inside / name, self.inputs)

    def has(self, name: str) -> bool:
        return self._inside / name in self._repository.files

    def expects(self, name: str) -> bool:
        return self.has(name) or self._inside / name in self._repository.uncached

    def fetch(self, name: str) -> Path:
        with _fetching(self.place(name)):
            return self._repository.download(self._inside / name)

    def _names(self, files: set[PurePosixPath]) -> list[str]:
        inside = self._inside
        return sorted(str(file.relative_to(inside)) for file in files if inside in file.parents)

    def uncached_files(self) -> list[str]:
        return [name for name in self._names(self._repository.uncached) if "/" not in name]

    def _list(self) -> Listing:
        names = self._names(self._repository.files)
        folders = {name.partition("/")[0] for name in names if "/" in name}
        return Listing([name for name in names if "/" not in name], list(folders))


def _parse(address: str) -> tuple[hub.HfUri, str | None]:
    """huggingface_hub parses all but the `:TAG` of llama.cpp and Ollama."""
    if tagged := _TAGGED.fullmatch(address):
        with suppress(errors.HfUriError):
            uri = hub.parse_hf_uri(tagged[1], constants.ENDPOINT)
            if not uri.path_in_repo:  # in a path, a colon is part of a name
                return uri, tagged[2]
    try:
        return hub.parse_hf_uri(address, constants.ENDPOINT), None
    except errors.HfUriError as error:
        raise FileError(f"cannot fetch {address}: {error.msg.strip()} Write {_FORM}.") from None


def resolve_address(address: str, inputs: Inputs) -> tuple[HubFolder, str | None, str | None]:
    """The folder, the name of the file in it if the address is a file's, and the tag if any."""
    uri, tag = _parse(address)
    if uri.is_bucket:
        raise FileError(f"{address} is in a bucket, not a repository: download it first")
    path = PurePosixPath(uri.path_in_repo)
    with _fetching(address):
        parent = HubFolder(_Repository(uri, path.parent), path.parent, inputs)
    if not path.name or path.name in parent.listing.folders:
        return parent.child(path.name), None, tag
    return parent, path.name, tag
