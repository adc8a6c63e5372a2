"""The guides and the README's program, each run from its own text."""

import re
import zipfile

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from tests.frameworks.environment import Environment
from tests.internet.packages import GIT_TOKEN
from tests.manual.pages import DOCS, blocks
from tests.manual.reader import open_reader
from tests.support.programs import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

GUIDES = DOCS / "guides"


@pytest.fixture(scope="module")
def stack(sealed_internet):
    with start_stack(sealed_internet.environment) as running:
        yield running


@pytest.fixture
def reader(stack, tmp_path):
    """Fails a page that leaves a sandbox or a snapshot behind."""
    with (
        Client(url=stack.url, api_key=stack.api_key) as client,
        open_reader(stack, tmp_path, {"GIT_TOKEN": GIT_TOKEN}) as opened,
    ):
        before = client.list(), client.snapshots.list()
        yield opened
        assert (client.list(), client.snapshots.list()) == before


def test_the_readme_prints_what_its_comments_say(reader):
    """Its other block is the tutorial's first step, and the command that runs these tests."""
    (program,) = (block for block in blocks(ROOT / "README.md") if block.language == "python")
    said = re.findall(r"print\(.*  # (.*)", program.text)
    assert reader.type(program).split() == said != []


def test_coding_agent(reader, internet):
    stand_ins = {"git.example.com": "git.test", "org/app.git": "org/granted.git"}
    reader.follow(GUIDES / "coding-agent.md", stand_ins)
    posted = {seen.path for seen in internet.seen(method="POST")}
    assert posted == {"/org/granted.git/git-upload-pack"}


def test_data_assistant(reader):
    reader.follow(GUIDES / "data-assistant.md", {})
    assert (reader.clone / "chart.png").read_bytes().startswith(b"\x89PNG")
    with zipfile.ZipFile(reader.clone / "totals.xlsx") as workbook:
        assert b"12432.16" in workbook.read("xl/worksheets/sheet1.xml")


def test_evaluation_harness(reader, tmp_path):
    # There is no package index here. Setup has installed the extra's packages, at their pins.
    installed = Environment("inspect", tmp_path, {}).programs.parent
    stand_ins = {
        "python3 -m venv ~/evals/venv": f"mkdir ~/evals; ln -s {installed} ~/evals/venv",
        "pip install -qq '.[inspect]'": "",
    }
    reader.follow(GUIDES / "evaluation-harness.md", stand_ins)


def test_from_e2b(reader, stack):
    reader.follow(GUIDES / "from-e2b.md", {"http://127.0.0.1:7070": stack.url})
