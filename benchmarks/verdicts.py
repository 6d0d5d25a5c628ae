"""How often verify is wrong on real weights, in every type.

    python benchmarks/verdicts.py [changes] [sources] [mixes]

changes  Weights are changed before llama.cpp quantizes them. Each tensor should fail.
sources  Sound tensors from both builds, of weights that are pruned, on a grid and so on.
mixes    Files from both builds of llama-quantize, with and without an importance matrix.

The model is the first two layers of GPT-2, whose rows suit every type, with llama-imatrix's matrix.
Of each matrix it takes a few rows.
"""

import sys
from collections import Counter

import numpy as np

import llama_cpp
from changed_weights import CHANGES, SOURCES, changed, write_imatrix
from harness import heading, row, scratch
from q8codec import convert_model, decode, open_gguf, verify_model, write_gguf
from q8codec.codec.labels import byte_dtype
from q8codec.formats.registry import ENCODED_FORMATS, needs_importances, takes_importances
from q8codec.llama_cpp.mixes import MIXES

LAYERS, TOKENS, ROWS, MIXED_ROWS = 2, 2048, 32, 96
MATRICES = ["blk.0.attn_output.weight", "blk.1.attn_qkv.weight", "blk.1.ffn_up.weight"]
ENCODERS = [(kind, False) for kind in ENCODED_FORMATS if not needs_importances(kind)]
ENCODERS += [(kind, True) for kind in ENCODED_FORMATS if takes_importances(kind) and kind != "Q8_0"]


def small_gpt2(folder):
    """The model, cut short once its importance matrix has been measured, and that matrix."""
    whole, short, model, imatrix = (
        folder / name for name in ("whole", "short", "model", "imatrix")
    )
    convert_model("hf://openai-community/gpt2", whole, dtype="f16")
    with open_gguf(whole) as gpt2:
        kept = tuple(f"blk.{layer}." for layer in range(LAYERS))
        tensors = {n: t for n, t in gpt2.tensors.items() if n.startswith(kept) or "blk." not in n}
        keys = {**gpt2.metadata, "gpt2.block_count": np.uint32(LAYERS)}
        write_gguf(short, tensors, keys)
        text = ["-f", llama_cpp.installed("newer/README.md"), "--chunks", 2]
        llama_cpp.run("llama-imatrix", "-m", short, "-o", imatrix.with_suffix(".gguf"), *text)
        tensors["token_embd.weight"] = tensors["token_embd.weight"][:TOKENS].astype(np.float16)
        write_gguf(model, tensors, {k: v for k, v in keys.items() if "tokenizer" not in k})
    return model, imatrix.with_suffix(".gguf")


def samples(model, imatrix):
    """Of each matrix, rows that include those with the largest weights, and its importances."""
    with open_gguf(model) as weights, open_gguf(imatrix) as sums:
        for name in MATRICES:
            x = np.array(weights.tensors[name], np.float32)
            rows = np.argsort(np.abs(x).max(axis=1))[np.linspace(0, len(x) - 1, ROWS).astype(int)]
            counts = np.array(sums.tensors[f"{name}.counts"])
            yield x[rows], np.array(sums.tensors[f"{name}.in_sum2"]) / counts


def statuses(folder, kind, weighted, cases, **options):
    """Each case is a source, importances and the bytes to verify."""
    names = [f"t{number}.weight" for number in range(len(cases))]
    source, model, imatrix = (folder / name for name in ("source", "made", "matrix"))
    write_gguf(source, {name: x for name, (x, _, _) in zip(names, cases, strict=True)})
    packed = [data.view(byte_dtype(kind, False)) for _, _, data in cases]
    recorded = {"quantize.imatrix.file": "matrix"} if weighted else {}
    write_gguf(model, dict(zip(names, packed, strict=True)), recorded)
    if weighted and not options:
        write_imatrix(imatrix, {name: case[1] for name, case in zip(names, cases, strict=True)})
        options = {"imatrix": imatrix}
    return [tensor.status for tensor in verify_model(model, source, **options).tensors]


def of_changes(folder, matrices):
    """A change that leaves the decoded values as they were is not counted."""
    tried, passed, plausible, worst = Counter(), Counter(), Counter(), {}
    for kind, weighted in ENCODERS:
        cases, labels = [], []
        for x, importance in matrices:

            def made(values, given=importance if weighted else None, kind=kind):
                return llama_cpp.encode(values, kind, given, newer=True)

            sound = decode(made(x), type=kind)
            for change in ((name, n) for name, (_, amounts) in CHANGES.items() for n in amounts):
                data = made(changed(x, *change))
                if not np.array_equal(y := decode(data, type=kind), sound):
                    cases.append((x, importance, data))
                    labels.append((change, np.square(y - x).sum() / np.square(sound - x).sum()))
        known = statuses(folder, kind, weighted, cases)
        unknown = statuses(folder, kind, weighted, cases, unknown_imatrix=True)
        for (change, excess), strict, loose in zip(labels, known, unknown, strict=True):
            tried[change] += 1
            plausible[change] += loose != "failed"
            if strict != "failed":
                passed[change] += 1
                worst[change] = max(worst.get(change, (0, "")), (excess, kind))
    heading(
        "Change", "Tensors", "Pass", "Most squared error in those", "Pass with --unknown-imatrix"
    )
    for change, count in tried.items():
        most = "{:.3f} times, in {}".format(*worst[change]) if change in worst else ""
        row("{} {:g}".format(*change), count, passed[change], most, plausible[change])
    row("all", tried.total(), passed.total(), "", plausible.total())


def of_sources(folder, matrices):
    tried, refused = Counter(), {name: [] for name in SOURCES}
    for kind, weighted in ENCODERS:
        cases, labels = [], []
        for (name, make), (x, importance) in ((s, m) for s in SOURCES.items() for m in matrices):
            source = np.array(make(x), np.float32)
            for newer in (False, True):
                data = llama_cpp.encode(source, kind, importance if weighted else None, newer)
                # ggml ruins a few such tensors, and to refuse one of those is no mistake.
                if np.square(decode(data, type=kind) - source).sum() <= np.square(source).sum():
                    cases.append((source, importance, data))
                    labels.append(name)
        tried.update(labels)
        for options in [{}, {"unknown_imatrix": True}][: 1 + weighted]:
            found = statuses(folder, kind, weighted, cases, **options)
            for name, status in zip(labels, found, strict=True):
                refused[name] += [kind + " (unknown)" * bool(options)] * (status == "failed")
    heading("Source", "Tensors", "Refused")
    for name, kinds in refused.items():
        row(name, tried[name], ", ".join([str(len(kinds)), *kinds]))
    row("all", tried.total(), sum(map(len, refused.values())))


def of_mixes(folder, model, imatrix):
    heading("Mix", "Files", "Exact", "Refused")
    totals, made, source = Counter(), folder / "made", folder / "few rows"
    with open_gguf(model) as whole:
        rows = {n: t[:MIXED_ROWS] if len(t.shape) > 1 else t for n, t in whole.tensors.items()}
        write_gguf(source, rows, whole.metadata)
    for mix in MIXES:
        found = Counter()
        for build, given in ((b, g) for b in ("llama", "native") for g in (None, imatrix)):
            options = ["--imatrix", given] if given else []
            try:
                llama_cpp.run("llama-quantize", *options, source, made, mix, 1, build=build)
            except RuntimeError:  # the build lacks the mix, or the mix needs importances
                continue
            reports = [verify_model(made, source, imatrix=given)]
            reports += [verify_model(made, source, unknown_imatrix=True)] if given else []
            # With so few rows, the shapes contradict the keys.
            kinds = {failure.kind for report in reports for failure in report.failures}
            is_exact = all(tensor.status in ("exact", "equal") for tensor in reports[0].tensors)
            found.update(files=1, exact=is_exact, refused=bool(kinds - {"contradiction"}))
        row(mix, found["files"], found["exact"], found["refused"])
        totals.update(found)
    row("all", totals["files"], totals["exact"], totals["refused"])


with scratch() as folder:
    parts = sys.argv[1:] or ["changes", "sources", "mixes"]
    model, imatrix = small_gpt2(folder)
    if "changes" in parts:
        of_changes(folder, list(samples(model, imatrix)))
    if "sources" in parts:
        of_sources(folder, list(samples(model, imatrix)))
    if "mixes" in parts:
        of_mixes(folder, model, imatrix)
