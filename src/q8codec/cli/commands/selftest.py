"""`q8 selftest`."""

import click

from q8codec.cli import options
from q8codec.cli.terminal import show, show_json, table


@click.command()
@options.as_json
def selftest(as_json: bool) -> None:
    """Prove on this CPU that the bytes are llama.cpp's."""
    from q8codec.codec.selftest import Goldens
    from q8codec.jit.target import host

    goldens, target = Goldens(), host()
    cases, build = list(goldens.run()), goldens.manifest["llama.cpp"]
    results = [result for case in cases for result in case.passed.values()]
    if as_json:
        show_json({"ok": all(results), "llama.cpp": build, "cpu": target.cpu, "cases": cases})
    else:
        checks = list(cases[0].passed)
        words = {True: "ok", False: "FAILED", None: "-"}
        rows = [[c.name, f"{c.values:,}", *(words[c.passed.get(k)] for k in checks)] for c in cases]
        show(
            *table([["case", "values", *checks], *rows], "<>" + "<" * len(checks)),
            f"{'OK' if all(results) else 'FAILED'}: {sum(results)} of {len(results)} checks"
            f" match llama.cpp {build} on {target.cpu} ({target.triple})",
        )
    if not all(results):
        raise click.exceptions.Exit(options.CHECK_FAILED)
