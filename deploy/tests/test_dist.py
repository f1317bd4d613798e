"""The archive of `make dist`, in a container that has nothing but a base system, and no network."""

import os
import re

import examples
import pytest
from containers import ULIMITS
from support.cluster import ROOT
from tools import DEPLOY, attempt

pytestmark = pytest.mark.dist

UNPACK = "tar -xzf /archive.tar.gz -C /usr/local --strip-components=1"


def in_bare_container(script):
    limits = [f"--ulimit={limit}" for limit in ULIMITS]
    return attempt(
        *("podman", "run", "--rm", "--interactive", "--pull=never", "--network=none", *limits, "--workdir=/tmp"),
        *(f"--volume={os.environ['ARCHIVE']}:/archive.tar.gz:ro", os.environ["RUNTIME_IMAGE"]),
        *("bash", "-c", f"{UNPACK} && exec bash -e"),
        stdin=script,
    )


def test_the_tour_runs():
    done = in_bare_container(examples.script(ROOT / "README.md", "tabletd dev --demo"))
    examples.check(ROOT / "README.md", done.stdout, done.stderr)


def test_it_runs_from_any_folder_and_through_a_link():
    done = in_bare_container("mv /usr/local /opt/moved; ln -s /opt/moved/bin/tabletd /usr/bin; tabletd --version")
    assert done.stdout.startswith("tabletd "), done.stderr


def test_bash_completes_commands():
    done = in_bare_container("""
        . /usr/local/share/bash-completion/completions/tabletd
        COMP_WORDS=(tabletd reb) COMP_CWORD=1
        _tabletd tabletd reb tabletd
        echo "${COMPREPLY[@]}"
    """)
    assert done.stdout == "rebalance\n", done.stderr


def test_the_units_command_runs_both_roles_with_the_sample_settings():
    [command] = re.findall(r"^ExecStart=(.*)", (DEPLOY / "systemd/tabletd@.service").read_text(), re.MULTILINE)
    starts = [f"runuser -u tabletd -- {command.replace('%i', role)} >&2 &" for role in ("coordinator", "server")]
    done = in_bare_container(f"""{{
        useradd tabletd && install -d -o tabletd /var/lib/tabletd
        cp -r /usr/local/share/tabletd /etc/tabletd
        {" ".join(starts)}
        tabletd status --wait-green 60s >&2
        tabletd table create t --columns 'id INT' --key id && tabletd put t '{{"id":1}}' && tabletd scan t --count
    }}""")
    assert done.stdout.split()[-1:] == ["1"], done.stderr


def test_it_has_the_files_that_the_manual_asks_for():
    done = in_bare_container("""
        cd /usr/local/share/doc/tabletd
        test -x deploy/make-certificates.sh && cat deploy/prometheus/alerts.yml
    """)
    assert done.stdout == (DEPLOY / "prometheus/alerts.yml").read_text(), done.stderr
