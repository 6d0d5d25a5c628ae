"""Networks fail. What can pass is retried from where it stopped, and the rest is a clear error."""

import os
import signal
import subprocess
import threading
import time

import pytest
from huggingface_hub import constants

from mock_hub import TOKEN
from q8codec import FileError, open_gguf, quantize_model, write_gguf
from q8codec.storage import network, ranges, remote
from support import Q8, normal

DATA = 1 << 16  # the header, and what is fetched with it, end before this
SILENCES = ("stall", "silence")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_gguf(folder / "m.gguf", {"a.weight": normal(2048, 1024, dtype="f2")})
    quantize_model(folder / "m.gguf", folder / "expected.gguf")
    return folder / "m.gguf"


@pytest.fixture
def job(hub, model, tmp_path, monkeypatch):
    """Quantizes in some sixteen requests, and checks the bytes or that there is no output."""
    monkeypatch.setattr(remote, "_REQUEST_BYTES", 1 << 18)
    hub.repositories["m"] = {"m.gguf": model}
    (folder := tmp_path / "out").mkdir()

    def run(**options):
        try:
            quantize_model("hf://a/m", folder / "out.gguf", remote=True, **options)
        except BaseException:
            assert not os.listdir(folder)
            raise
        assert (folder / "out.gguf").read_bytes() == model.with_name("expected.gguf").read_bytes()

    return run


def in_the_data(request):
    return request.action == "stored" and request.first > DATA


def fail(hub, fault, times=1, when=in_the_data):
    faults = [fault] * times
    hub.fault = lambda request: faults.pop() if faults and when(request) else None
    return faults


@pytest.fixture
def hiccup(hub, monkeypatch):
    """One fault. The timeout is short only until a silence has begun."""

    def arrange(fault, when):
        faults, usual = [fault], constants.HF_HUB_DOWNLOAD_TIMEOUT
        monkeypatch.setattr(network, "PATIENCE_SECONDS", 60)
        if fault in SILENCES:
            constants.HF_HUB_DOWNLOAD_TIMEOUT = 0.5  # the hub fixture puts it back

        def once(request):
            if not (faults and when(request)):
                return None
            constants.HF_HUB_DOWNLOAD_TIMEOUT = usual
            return faults.pop()

        hub.fault = once
        return faults

    return arrange


@pytest.mark.parametrize(
    "fault", ["cut", "short", "stall", "silence", "other range", 408, 429, 500, 502, 503, 403]
)
def test_a_hiccup_is_retried_from_where_it_stopped(hub, job, hiccup, model, fault):
    left = hiccup(fault, in_the_data)
    job()
    assert not left
    # On a busy machine a short timeout also strikes sound requests, whose bytes come again.
    if fault not in ("other range", *SILENCES):
        assert hub.sent["m.gguf"] == model.stat().st_size
    firsts = [request.first for request in hub.requests if in_the_data(request)]
    assert len(set(firsts)) >= 15 + (fault in ("cut", "short", "stall"))


@pytest.mark.parametrize("action", ["revision", "tree", "resolve", "stored"])
@pytest.mark.parametrize("fault", [429, 503, "silence"])
def test_a_hiccup_at_the_start(job, hiccup, action, fault):
    left = hiccup(fault, lambda request: request.action == action)
    job()
    assert not left


def test_tries_that_make_progress_never_run_out(hub, job, monkeypatch):
    monkeypatch.setattr(network, "PATIENCE_SECONDS", 0)
    left = fail(hub, "cut", times=12, when=lambda r: in_the_data(r) and r.first > 14.9 * 2**18)
    job()
    assert not left


@pytest.mark.parametrize(
    "headers", [{"Retry-After": "200"}, {"RateLimit": '"resolvers";r=0;t=200'}]
)
def test_the_pause_that_the_server_asks_for_is_kept(hub, job, monkeypatch, caplog, headers):
    pauses = []
    clock = type("Clock", (), {"sleep": pauses.append, "monotonic": time.monotonic})
    monkeypatch.setattr(network, "time", clock)
    fail(hub, (429, headers))
    job()
    assert pauses == [200]
    assert "status 429; trying again in 200 s" in caplog.text


def test_an_expired_link_is_replaced(hub, job):
    def first_link_expires(request):
        first = next((each.link for each in hub.requests if each.link), None)
        return 403 if in_the_data(request) and request.link == first else None

    hub.fault = first_link_expires
    job()
    assert 1 < sum(request.action == "resolve" for request in hub.requests) <= 9


def test_the_hub_is_asked_for_a_link_only_once(hub, job):
    job()
    assert [r.action for r in hub.requests if not r.link] == ["revision", "tree", "resolve"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (503, r"answered with status 503, after \d+ tries$"),
        ((429, {"Retry-After": "86400"}), "answered with status 429$"),
        (403, r"its download link was refused \(403\)"),
        (416, "answered with status 416$"),
        (200, "something other than the file"),
        ("other range", "another range"),
        ("other size", r"it is listed with [\d,]+ bytes, but has"),
        ("silence", "the connection failed"),
    ],
)
def test_a_fault_that_lasts_is_an_error(hub, job, monkeypatch, fault, words):
    def start_failing(request):
        if fault == "silence" and request.action == "stored":
            monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
        return fault if in_the_data(request) else None

    hub.fault = start_failing
    with pytest.raises(FileError, match=f"cannot fetch hf://a/m/m.gguf: .*{words}") as caught:
        job(threads=2)
    assert "127.0.0.1" not in str(caught.value)


def test_a_server_that_ignores_ranges(hub, job, monkeypatch):
    monkeypatch.setattr(ranges, "_MOST_SKIPPED_BYTES", 1 << 20)
    hub.fault = lambda request: "no ranges"
    with open_gguf("hf://a/m", remote=True) as model:
        assert (model.tensors["a.weight"][9] == normal(2048, 1024, dtype="f2")[9]).all()
    with pytest.raises(FileError, match="sends only whole files; download this one first"):
        job()
    fail(hub, "no ranges", when=lambda request: in_the_data(request) and request.first > 2 << 20)
    job()


def test_a_read_that_failed_can_be_made_again(hub, job):
    with open_gguf("hf://a/m", remote=True) as model:
        fail(hub, 416)
        with pytest.raises(FileError, match="416"):
            model.tensors["a.weight"][1000]
        assert model.tensors["a.weight"][1000].any()


def test_a_gated_model_and_where_its_token_goes(hub, job, monkeypatch):
    hub.gated.add("m")
    with pytest.raises(FileError, match="the model is gated; accept its terms"):
        job()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    hub.requests.clear()
    fail(hub, 403)
    job()
    tokens = {(bool(request.link), request.token) for request in hub.requests}
    assert tokens == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_progress(job, model):
    steps = []
    job(progress=lambda *step: steps.append(step))
    assert steps == [(n << 20, 4 << 20) for n in range(1, 5)]


def test_a_failure_on_one_thread_does_not_wait_for_anothers_stall(hub, job):
    def stop(*_):
        raise KeyboardInterrupt

    hub.fault = lambda request: "silence" if request.link and request.first > 1.2 * 2**20 else None
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        job(threads=3, progress=stop)
    assert time.monotonic() - start < constants.HF_HUB_DOWNLOAD_TIMEOUT


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_ctrl_c_during_a_stall(hub, job, tmp_path):
    stalled = threading.Event()
    hub.fault = lambda request: stalled.set() or "stall" if request.link and request.first else None
    with subprocess.Popen(
        [*Q8, "quantize", "hf://a/m", tmp_path / "out/out.gguf", "--remote", "--threads", "2"],
        env=hub.environment(tmp_path, HF_HUB_DOWNLOAD_TIMEOUT="600"),
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        has_stalled = stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60)[1] == b"q8: interrupted\n"
    assert (has_stalled, process.returncode, os.listdir(tmp_path / "out")) == (True, 130, [])
