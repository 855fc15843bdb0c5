"""The documented examples run as they stand."""

import json
import re
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

from ringattn.config.options import Options
from tests.helpers.processes import ENVIRONMENT, ROOT
from tests.helpers.tiny import SMOL

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "code",
    [
        code
        for page in ("README.md", "docs/usage.md", "docs/documents.md")
        for code in examples(page, "python")
    ],
    ids=lambda code: str(len(code)),
)
def test_python_examples(code, chatty, tmp_path):
    (tmp_path / "example.py").write_text(code.replace(SMOL, chatty))
    launcher = (
        ["torchrun", "--standalone", "--nproc-per-node=2"]
        if "init_process_group" in code
        else [sys.executable]
    )
    done = subprocess.run([*launcher, "example.py"], cwd=tmp_path, env=ENVIRONMENT, capture_output=True)
    assert done.returncode == 0 and done.stdout, done.stderr


def test_every_option_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    names = {setting.name for kind in Options.__subclasses__() for setting in fields(kind)}
    assert len(names) > 40 and {name for name in names if f"`{name}`" not in text} == set()


def test_documented_flags_exist(cli):
    lines = [
        line
        for page in PAGES
        for code in examples(page, "sh")
        for line in code.replace("\\\n", "").splitlines()
    ]
    commands = [found for line in lines if (found := re.search(r"ringattn ((?:eval )?\w+)( .*)", line))]
    for found in commands:
        status, out, _ = cli(*found[1].split(), "--help")
        assert (
            status == 0
            and [flag for flag in re.findall(r" (--[a-z-]+)", found[2]) if f"{flag} " not in out] == []
        )
    assert len(commands) > 10


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_script_for_several_hosts(chatty):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        shared = {"HEAD": "127.0.0.1", "HOSTS": "2", "RANKS": "1", "PORT": str(probe.getsockname()[1])}
    args = [
        ROOT / "launch/several-hosts.sh",
        "generate",
        "--model",
        chatty,
        "--prompt",
        "Hi",
        "--json",
        "--max-tokens=3",
    ]
    hosts = [
        subprocess.Popen(args, env=ENVIRONMENT | shared | {"HOST_RANK": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    (first, _), (second, _) = (host.communicate() for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0]
    assert json.loads(first)["token_ids"] and not second
