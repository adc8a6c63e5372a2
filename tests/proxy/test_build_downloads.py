"""`ADD` of URLs and repositories, from the test internet and under the build's policy."""

import hashlib

import pytest

from sandmesh import StateError
from tests.internet.packages import GIT_TOKEN

pytestmark = pytest.mark.slow

PAGE = f"sha256:{hashlib.sha256(b'site allowed.test' + bytes([10])).hexdigest()}"
DOCKERFILE = f"""\
FROM scratch AS fetched
ADD --checksum={PAGE} https://allowed.test/redirect?https://allowed.test/ /out/page
FROM base
COPY --from=fetched /out /srv/
ADD --unpack https://npm.test/greeting-1.0.0.tgz http://allowed.test/a%20b.txt /srv/
ADD --keep-git-dir https://git.test/org/granted.git#main /srv/clone
"""


def test_add_fetches_files_and_repositories_and_checks_them(online_client, internet):
    def build(dockerfile, allow):
        return online_client.templates.build(
            "added", dockerfile=dockerfile, allow=allow, secrets={"GIT_AUTH_TOKEN": GIT_TOKEN}
        )

    build(DOCKERFILE, ["allowed.test", "npm.test", "git.test"])
    with online_client.create("added") as box:
        shown = box.run(
            "cd /srv; stat -c %a page; sudo cat page 'a b.txt' package/index.js clone/README; "
            f"sudo git -C clone log --format=%s; sudo grep -rl {GIT_TOKEN} ."
        )
    online_client.templates.delete("added")
    assert shown.text.splitlines() == [
        *("600", "site allowed.test", "site allowed.test"),
        *('console.log("hello from npm")', "hello from git", "Start"),
    ]

    internet.reset()
    away = "FROM base\nADD https://allowed.test/redirect?https://blocked.test/ /a"
    with pytest.raises(StateError, match=r"line 2: the network policy did not allow blocked\.test"):
        build(away, ["allowed.test"])
    assert "blocked.test" not in {seen.name for seen in internet.seen()}
    with pytest.raises(StateError, match=rf"line 2: the download has the checksum \S+, not {PAGE}"):
        build(f"FROM base\nADD --checksum={PAGE} https://allowed.test/bytes/3 /a", ["allowed.test"])
