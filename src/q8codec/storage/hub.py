"""Addresses and folders on Hugging Face."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from q8codec.errors import FileError, missing_extra
from q8codec.storage.folders import Folder, Listing
from q8codec.storage.stores import InputFile, Inputs

try:
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    from q8codec.storage.remote import RemoteFile
    from q8codec.storage.repository import Repository
except ImportError:
    raise missing_extra("an hf:// source", "hub") from None

_FORM = "hf://owner/name[@revision][/path], hf://owner/name:TAG, or a link to huggingface.co"
_TAGGED = re.compile(r"(.+):([\w.-]+)")
# Settings, tokenizers and cards are read whole, so they are always downloaded.
_DESCRIBING = (".json", ".jinja", ".md", ".model", ".txt")


class HubFolder(Folder):
    is_local = False

    def __init__(
        self, repository: Repository, inside: PurePosixPath, inputs: Inputs, remote: bool
    ) -> None:
        self._repository, self._inside, self.inputs = repository, inside, inputs
        self._remote = remote

    @property
    def title(self) -> str:
        return self._repository.id.rpartition("/")[2]

    def _path(self, name: str) -> str:
        return str(self._inside / name)

    def place(self, name: str = "") -> str:
        return "/".join([self._repository.address, *(self._inside / name).parts])

    def child(self, name: str) -> "HubFolder":
        return HubFolder(self._repository, self._inside / name, self.inputs, self._remote)

    def has(self, name: str) -> bool:
        return self._path(name) in self._repository.sizes

    def expects(self, name: str) -> bool:
        if not self.has(name):
            self._repository.require_known_absent(self._path(name))
        return self.has(name)

    def fetch(self, name: str) -> Path:
        if not self.expects(name):
            raise FileError(f"cannot fetch {self.place(name)}: the model has no such file")
        return self._repository.download(self._path(name))

    def open(self, name: str) -> InputFile:
        repository, path = self._repository, self._path(name)
        is_weights = self.has(name) and not name.endswith(_DESCRIBING)
        if not (self._remote and is_weights) or repository.is_cached(path):
            return super().open(name)
        repository.require_online(path)
        address = f"{repository.pinned_address}/{path}"

        def open_remote() -> InputFile:
            url, size = repository.url_of(path), repository.sizes[path]
            file = RemoteFile(url, size, self.place(name), address)
            file.request_start()
            return file

        return self.inputs.once(address, open_remote)

    def _list(self) -> Listing:
        start = "".join(f"{part}/" for part in self._inside.parts)
        names = [path[len(start) :] for path in self._repository.sizes if path.startswith(start)]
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


def resolve_address(
    address: str, inputs: Inputs, remote: bool
) -> tuple[HubFolder, str | None, str | None]:
    """The folder, the name of the file in it if the address is a file's, and the tag if any."""
    uri, tag = _parse(address)
    if uri.is_bucket:
        raise FileError(f"{address} is in a bucket, not a repository: download it first")
    path = PurePosixPath(uri.path_in_repo)
    repository = Repository(uri, "/".join(path.parent.parts))
    parent = HubFolder(repository, path.parent, inputs, remote)
    if not path.name or path.name in parent.listing.folders:
        return parent.child(path.name), None, tag
    return parent, path.name, tag
