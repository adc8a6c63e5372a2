"""What is masked in a command before a report stores it."""

import pytest

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common import stays
from sandmesh_worker.history import redaction


def kept_of(argv, *values):
    hidden = redaction.patterns(values)
    return redaction.describe(Process(argv=argv), hidden, only_program=False).argv


@pytest.mark.parametrize(
    ("argv", "kept"),
    [
        (["curl", "https://a.example/p?t=1&u", "-v"], ["curl", "https://a.example/p?***", "-v"]),
        (["git clone https://me:p@w@a.example/r ."], ["git clone https://me:***@a.example/r ."]),
        (["curl", "-H", "X-Key: a b", "u"], ["curl", "-H", "X-Key: ***", "u"]),
        (["curl", "-sH", 'A: Token t="x"', "u"], ["curl", "-sH", "A: ***", "u"]),
        (["curl --header='Cookie: a' u"], ["curl --header='Cookie: ***' u"]),
        (["curl -sH 'A: Token t=\"x\"' u"], ["curl -sH 'A: ***' u"]),
        (['curl -H "A: t=\\"x y\\"" u'], ['curl -H "A: ***" u']),
        (['run(["curl", "-H", "A: b c", u])'], ['run(["curl", "-H", "A: ***", u])']),
        (["export API_KEY=a,b; TOKEN='c d'e make"], ["export API_KEY=***; TOKEN=*** make"]),
        (["sh", "-c", "TOKEN=x make"], ["sh", "-c", "TOKEN=*** make"]),
        (["env", "PGPASSWORD=a b", "psql"], ["env", "PGPASSWORD=***", "psql"]),
        (['os.environ["SECRET"] = "a b"\nf()'], ['os.environ["SECRET"] = ***\nf()']),
        (["process.env.AUTH = `a`; f()"], ["process.env.AUTH = ***; f()"]),
        (['f(api_key="a", b={"token": "c"})'], ['f(api_key=***, b={"token": ***})']),
        (['KEY = """\na "b"\n""" + c'], ["KEY = *** + c"]),
    ],
)
def test_credentials_in_urls_headers_and_assignments_are_masked(argv, kept):
    assert kept_of(argv) == kept


def test_what_only_resembles_a_credential_is_kept():
    argv = ["http://a:80/", "", "a ? b : c", "sorted(a, key=len)", "author='me'", "token == 'x'"]
    assert kept_of(argv) == argv


def test_one_mask_hides_nothing_from_another_rule():
    values = ("https://a.example", "postgres", "abcdef", "defghi", "xyzxyz")
    argv = ["https://a.example/v1?t=pw", "postgres://u:pw@db", "abcdefghi", "xyzxyzxyz"]
    assert kept_of(argv, *values) == ["***/v1?***", "***://u:***@db", "***", "***"]


@pytest.mark.parametrize("secret", ["SECRET-VALUE", "://u:SECRET@db"])
def test_a_long_command_is_cut_and_leaves_no_part_of_a_secret(secret):
    hidden = redaction.patterns(["SECRET-VALUE"])
    for room in range(14):
        argv = ["é" * 100, "x" * (stays.MAX_ARGV_BYTES - 201 - room) + secret + "y" * 9]
        command = redaction.describe(Process(argv=argv), hidden, only_program=False)
        assert command.argv_truncated
        assert "S" not in command.argv[1]
        assert len("\0".join(command.argv).encode()) <= stays.MAX_ARGV_BYTES + len("**")
