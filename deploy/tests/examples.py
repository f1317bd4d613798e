"""The shell examples of a Markdown page, as one script whose output can be checked.

A `console` block shows what its commands print. A block marked `no-run` needs other machines or tools, or an accident.
"""

import re
from dataclasses import dataclass
from pathlib import Path

MARK = "\N{SYMBOL FOR RECORD SEPARATOR}"
BLOCK = re.compile(r"^( *)```(sh|console)( no-run)?\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
# Times, and what is counted from them.
VARYING = re.compile(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\d{15,}|(?<=snapshot )\d+|(?<= in )[\d.]+(?= s)")


@dataclass
class Step:
    command: str
    prints: list[str] | None
    runs: bool


def steps_of(page: Path) -> list[Step]:
    steps = []
    for indent, kind, no_run, body in BLOCK.findall(page.read_text()):
        for line in re.sub(r"\\\n\s*", "", body).splitlines():
            line = line.removeprefix(indent)
            if kind == "sh" and line and not line.startswith("#"):
                steps.append(Step(line, None, not no_run))
            elif kind == "console" and line.startswith("$ "):
                steps.append(Step(line[2:], [], not no_run))
            elif kind == "console" and (printed := steps[-1].prints) is not None:
                printed.append(line)
    return steps


def script(page: Path, start: str, prepare: str = "") -> str:
    """`start` runs a cluster in the background, unless the page starts its own."""
    lines = ["set -e", "exec </dev/null"]
    if start:
        # The cluster is green before it has its demo table, and prints its addresses after.
        greeted = "timeout 60 sh -c 'until grep -qs \"^coordinator 1:\" node.log; do sleep 0.05; done'"
        lines += [f"{start} >node.log 2>&1 &", greeted, "tabletd status --wait-green 60s >/dev/null"]
        lines += [f"{{ :; {prepare}\n}} >&2"]
    for step in steps_of(page):
        if step.runs:
            lines += [f"echo {MARK}", step.command]
    # Whole, so that the shell has read all of it before a command can read the standard input.
    return "{\n" + "\n".join([*lines, f"echo {MARK}"]) + "\n}\n"


def check(page: Path, output: str, errors: str) -> None:
    steps, printed = [step for step in steps_of(page) if step.runs], output.split(f"{MARK}\n")[1:]
    assert steps, f"{page.name} has no example"
    assert len(printed) == len(steps) + 1, (
        f"failed: {steps[len(printed) - 1].command if printed else 'the start'}\n{errors}"
    )
    for step, text in zip(steps, printed, strict=False):
        if step.prints is not None:
            shown, real = (
                [VARYING.sub("*", line).split() for line in lines] for lines in (step.prints, text.splitlines())
            )
            assert real == shown, f"{step.command} printed:\n{text}"
