"""The README and the manual: their examples run as printed, and their links lead somewhere."""

import os
import re
import shlex

import examples
import pytest
from support.cluster import BINARY, ROOT
from tools import DEPLOY, attempt

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
DEV = "tabletd dev"
USERS = "tabletd table create users --columns 'id INT' --key id --buckets 4"
# What each page says that its examples start from. Those of grpc.md run in tests/cluster.
STARTS = {
    "README.md": ("tabletd dev --demo",),
    "docs/applications.md": (DEV,),
    "docs/lake.md": (DEV,),
    "docs/loading.md": (DEV,),
    "docs/operations.md": ("tabletd dev --servers 4", USERS),
    "docs/restore.md": (DEV,),
    "docs/security.md": ("",),
    "docs/tables.md": (DEV,),
    "docs/undo.md": (DEV,),
}


def test_every_page_with_examples_is_run():
    with_examples = {page for page in PAGES if any(step.runs for step in examples.steps_of(page))}
    assert with_examples == {ROOT / name for name in [*STARTS, "docs/grpc.md"]}


@pytest.mark.parametrize("name", STARTS)
def test_the_examples_run_in_order(name, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/tabletd").symlink_to(BINARY)
    (tmp_path / "deploy").symlink_to(DEPLOY)
    # A network of its own has the default ports free, and the nodes end with the shell.
    apart = ("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc")
    done = attempt(
        *(*apart, f"--wd={tmp_path}", "bash", "-c", "ip link set lo up && exec bash"),
        stdin=examples.script(ROOT / name, *STARTS[name]),
        env={"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}:/usr/sbin"},
    )
    examples.check(ROOT / name, done.stdout, done.stderr)


def test_the_commands_that_cannot_be_run_here_have_real_flags():
    steps = (step for page in PAGES for step in examples.steps_of(page) if not step.runs)
    commands = [shlex.split(step.command.partition(" < ")[0], comments=True) for step in steps]
    commands = [words[1:] for words in commands if words[0] == "tabletd"]
    assert commands
    for words in commands:
        done = attempt(BINARY, *words, "--help")
        assert done.returncode == 0, f"{words}: {done.stderr}"


def test_every_link_has_its_file_and_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"
