"""`hf://owner/name[@revision][/file]`, through huggingface_hub and its cache."""

import re
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from q8codec.errors import FileError, missing_extra
from q8codec.files.gguf.schema import SHARD_NAME, shard_name
from q8codec.files.identify import Format, describe
from q8codec.files.safetensors import weight_map
from q8codec.files.weights import choose_weights
from q8codec.storage.stores import InputFile

try:
    import huggingface_hub as hub
    from huggingface_hub import errors
except ImportError:
    raise missing_extra("an hf:// source", "hub") from None

_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(.*))?")
_OFFLINE = "it is not in the cache, and Hugging Face cannot be reached (is HF_HUB_OFFLINE set?)"
_CAUSES: list[tuple[type[Exception], str]] = [
    (
        errors.GatedRepoError,
        "the model is gated; accept its terms on huggingface.co, then run `hf auth login`",
    ),
    (
        errors.RepositoryNotFoundError,
        "there is no such model, or it is private and needs `hf auth login`",
    ),
    (errors.RevisionNotFoundError, "the model has no such revision"),
    (errors.LocalEntryNotFoundError, _OFFLINE),
    (errors.EntryNotFoundError, "the model has no such file"),
]


class _Repository(NamedTuple):
    name: str
    revision: str | None

    def download(self, file: str) -> Path:
        return Path(hub.hf_hub_download(self.name, file, revision=self.revision))

    def files(self) -> list[str]:
        try:
            return hub.list_repo_files(self.name, revision=self.revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception as error:  # no answer, in the HTTP library's own terms
            try:
                folder = Path(
                    hub.snapshot_download(self.name, revision=self.revision, local_files_only=True)
                )
            except errors.LocalEntryNotFoundError as absent:
                raise absent from error
            return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _companions(path: Path) -> list[str]:
    """The other files that this one needs, relative to its folder."""
    if match := SHARD_NAME.fullmatch(path.name):
        return [shard_name(match[1], number, int(match[3])) for number in range(int(match[3]))]
    with closing(InputFile(path)) as file:
        return sorted(set(weight_map(file).values())) if describe(file) == Format.INDEX else []


def _fetch(repository: _Repository, inside: PurePosixPath, place: str) -> Path:
    if not inside.suffix:
        files = [PurePosixPath(file) for file in repository.files()]
        if inside not in files or any(file.parent == inside for file in files):
            inside /= choose_weights((file.name for file in files if file.parent == inside), place)
    path = repository.download(str(inside))
    for name in _companions(path):
        repository.download(str(inside.parent / name))
    return path


def fetch(address: str) -> Path:
    """Download the files of one model, and no others. Gives the one to open."""
    place, match = f"hf://{address}", _ADDRESS.fullmatch(address)
    if not match:
        raise FileError(f"{place} is not of the form hf://owner/name[@revision][/file]")
    repository = _Repository(match[1], match[2] and unquote(match[2]))
    try:
        return _fetch(repository, PurePosixPath(match[3] or ""), place)
    except FileError:
        raise
    except Exception as error:  # the client, its HTTP library and the disk each have their own
        known = (cause for kind, cause in _CAUSES if isinstance(error, kind))
        cause = next(known, None) or " ".join(str(error).split())
        refusal = getattr(getattr(error.__cause__, "response", None), "status_code", None)
        if cause == _OFFLINE and refusal:
            cause = f"it is not in the cache, and Hugging Face answered with status {refusal}"
        raise FileError(f"cannot fetch {place}: {cause}") from None
