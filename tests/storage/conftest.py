import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, hf_api
from huggingface_hub.utils import _http

from mock_hub import mock_hub
from q8codec.storage import network


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock Hub with no repositories yet, to which this process talks without long pauses."""
    with mock_hub({}) as hub:
        hub.cache = tmp_path / "cache"
        settings = {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint
            + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.cache),
            "HF_HOME": str(tmp_path),
            "HF_TOKEN_PATH": str(tmp_path / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DOWNLOAD_TIMEOUT": 30,
            "HF_HUB_DISABLE_SYMLINKS": True,  # Wine only pretends to make a link
            "HF_HUB_DISABLE_SYMLINKS_WARNING": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.endpoint)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.delenv("HF_TOKEN", raising=False)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setattr(network, "FIRST_PAUSE_SECONDS", 0.001)
        monkeypatch.setattr(network, "PATIENCE_SECONDS", 0.05)
        close_session()
        yield hub
        hub.closing.set()
        for thread in threading.enumerate():
            if thread.name == "q8codec request":
                thread.join(10)
        close_session()
