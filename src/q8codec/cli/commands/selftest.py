"""`q8 selftest`."""

from typing import TYPE_CHECKING

import click

from q8codec.cli import options
from q8codec.cli.terminal import show, show_json, table

if TYPE_CHECKING:
    from q8codec.judging.selftest import GoldenResult

_WORDS = {True: "ok", False: "FAILED", None: "-"}


def _case_table(title: str, cases: list["GoldenResult"]) -> list[str]:
    checks = list(dict.fromkeys(check for case in cases for check in case.passed))
    rows = [[c.name, f"{c.values:,}", *(_WORDS[c.passed.get(k)] for k in checks)] for c in cases]
    lines = table([[title, "values", *checks], *rows], "<>" + "<" * len(checks))
    return [*lines, ""] if cases else []


@click.command()
@click.option("--all", "everything", is_flag=True, help="List every check, not only failures.")
@options.as_json
def selftest(everything: bool, as_json: bool) -> None:
    """Prove on this CPU that every type matches llama.cpp."""
    from q8codec.jit.target import host
    from q8codec.judging.selftest import Goldens

    goldens, target = Goldens(), host()
    cases, build = list(goldens.run()), goldens.manifest["llama.cpp"]
    results = [result for case in cases for result in case.passed.values()]
    if as_json:
        show_json({"ok": all(results), "llama.cpp": build, "cpu": target.cpu, "cases": cases})
    else:
        types, newer = goldens.manifest["types"], goldens.manifest["newer llama.cpp"]["types"]
        listed = [case for case in cases if everything or not all(case.passed.values())]
        show(
            *_case_table("Q8_0 case", [c for c in listed if c.name not in types]),
            *_case_table("type", [c for c in listed if c.name in types]),
            f"Tried {len(cases) - len(types)} golden cases of Q8_0, and {len(types)} other types.",
            f"{build} lacks {' and '.join(newer)}, so their values come from a newer llama.cpp.",
            f"{'OK' if all(results) else 'FAILED'}: {sum(results)} of {len(results)} checks"
            f" match llama.cpp {build} on {target.cpu} ({target.triple})",
        )
    if not all(results):
        raise click.exceptions.Exit(options.CHECK_FAILED)
