"""BuildKit's forms in real builds. Each step costs seconds, so each Dockerfile has many forms."""

import os
import re
import tarfile

import pytest

from sandmesh import HealthCheck, InvalidArgumentError, StateError
from sandmesh_worker.storage import sparse
from tests.templates.images import Image, busybox_image, entry, folder, link, tar_of
from tests.templates.test_images import RAW_SOCKETS

TOKEN = "tok-5f1c0d9e7b3a"
KEY = "first-line-of-the-key\nsecond-line-of-the-key\n"

SYNTAX = """\
# syntax=docker/dockerfile:1
FROM --platform=linux/x86_64 base AS parent
ENV WHO=environment
ONBUILD ENV TRIGGERED=by-parent

FROM parent
ARG WHO=argument TARGETARCH FILE=app.tar.gz
VOLUME /data
HEALTHCHECK --interval=1m30s --retries=2 CMD ["check", "now"]
STOPSIGNAL SIGQUIT
COPY --chmod=u+x <<expanded <<-'plain' note absent* /opt/
${FILE%%.*} ${FILE/tar/zip}
expanded
\t$FILE
\tplain
RUN --network=none <<END
#!/usr/bin/env python3
import os, socket
with socket.create_server(("127.0.0.1", 0)) as server:
    socket.create_connection(server.getsockname())
resolver = open("/etc/resolv.conf").read().split()[1]
unreachable = socket.socket(type=socket.SOCK_DGRAM).connect_ex((resolver, 53))
seen = (os.environ[name] for name in ("WHO", "TARGETARCH", "TRIGGERED", "no_proxy"))
print(*seen, os.strerror(unreachable), file=open("seen", "w"))
END
RUN cat <<ONE >> seen && sh <<"TWO" >> seen
$WHO
ONE
ip rule | wc -l
TWO
"""

MOUNTS = """\
FROM base AS tools
RUN mkdir ~/tools && echo from a stage > ~/tools/file
FROM base
ARG ROUND
RUN --mount=target=src,source=src --mount=type=tmpfs,target=src/scratch,size=1m \\
    --mount=from=tools,source=/home/user/tools,target=/mnt/a/b,rw \\
    --mount=type=cache,target=/var/cache/kept,uid=1000 \\
    --mount=type=secret,id=key,uid=1000 --mount=type=secret,id=token,env=TOKEN \\
    --mount=type=secret,id=absent --mount=type=ssh <<END
set -e
printf mark-of-cache-%s, $ROUND >> /var/cache/kept/rounds
sed s/mark-of-cache-//g /var/cache/kept/rounds > seen
cat src/input /mnt/a/b/file >> seen
echo lost > /mnt/a/b/file
sudo touch src/new 2> /dev/null && exit 9
df --output=size src/scratch | tail -1 | tr -d ' ' >> seen
stat -c '%n %a %s' /run/secrets/* >> seen
echo "token: $TOKEN"; echo $(cat /run/secrets/key)
printf %.6s $TOKEN; sleep 0.2; echo between >&2; echo ${TOKEN#??????}
[ $ROUND != failing ]
END
"""

COPIES = """\
FROM {image} AS maker
FROM base
COPY --from=maker /made/ /srv/made/
COPY --from=maker --parents /made/./private/*/ /made/./current /srv/parents/
COPY --from=maker /links/* /none* /srv/followed/
COPY --parents --exclude=**/*.md --chmod=go-r src/**/*.py src/docs /srv/context/
"""


@pytest.fixture(autouse=True)
def _deletes_its_templates(client):
    before = {template.digest for template in client.templates.list()}
    yield
    for template in client.templates.list():
        if template.provenance and template.digest not in before:
            client.templates.delete(template.digest)


def write(context, files):
    for name, text in files.items():
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text(text)
    return context


def test_all_mistakes_are_reported_before_any_step_runs(client, stack, tmp_path):
    broken = "FROM base\nRUNN a\nCOPY --chmod=rwx a b\nRUN --mount=type=secret,id=a,required b\n"
    write(tmp_path, {"Dockerfile": broken})
    checked = stack.cli("template", "check", str(tmp_path))
    assert checked.returncode == 1
    assert re.findall(r"(?m)^sandmesh: .*?Dockerfile line (.)", checked.stderr) == ["2", "3", "4"]
    # The context is not even read.
    with pytest.raises(InvalidArgumentError, match="line 2"):
        client.templates.build("broken", dockerfile=broken, context=tmp_path / "missing")

    late = "FROM base\nRUN false\nCOPY kept gone ignored /\nEXPOSE $PATH\n"
    rules = {".dockerignore": "kept", "Dockerfile.dockerignore": "ignored"}
    write(tmp_path, {"Dockerfile": late, "kept": "", "ignored": "", **rules})
    client.templates.check(context=tmp_path)
    log = []
    with pytest.raises(StateError) as refused:
        client.templates.build("broken", context=tmp_path, on_log=log.append)
    first, second, third = str(refused.value).splitlines()
    assert "line 3: 'gone' does not exist" in first
    assert "line 3: 'ignored' does not exist" in second
    assert "line 4: " in third
    assert "==> RUN" not in "".join(log)


@pytest.mark.slow
def test_here_documents_arguments_and_metadata_are_read_as_buildkit_does(client, tmp_path):
    context = write(tmp_path, {"Dockerfile": SYNTAX, "note": "noted\n"})
    template = client.templates.build("forms", context=context, build_args={"NO_PROXY": "a"})

    assert template.health_check == HealthCheck(("CMD", "check", "now"), 90, None, None, None, 2)
    assert (template.volumes, template.stop_signal) == (("/data",), "SIGQUIT")
    assert (template.env["WHO"], template.on_build) == ("environment", ())
    with client.create("forms") as box:
        shown = box.run("cat seen /opt/*; stat -c %a /opt/plain; ls /dev/pipes").stdout.decode()
    assert shown.splitlines() == [
        "argument amd64 by-parent a Network is unreachable",
        *("argument", "3"),
        *("app app.zip.gz", "noted", "$FILE", "744"),
    ]
    again = client.templates.build("forms", context=context, build_args={"NO_PROXY": "b"})
    assert again.digest == template.digest


@pytest.mark.slow
def test_mounts_last_for_one_step_and_a_secret_is_left_nowhere(client, stack, tmp_path):
    context = write(tmp_path, {"Dockerfile": MOUNTS, "src/input": "from the context\n"})
    log = []

    def build(number, token=TOKEN):
        secrets, arguments = {"key": KEY.encode(), "token": token}, {"ROUND": number}
        return client.templates.build(
            "mounts", context=context, build_args=arguments, secrets=secrets, on_log=log.append
        )

    with pytest.raises(StateError, match=r"exited with 1: token: \*\*\* \*\*\* \*\*\*") as failed:
        build("failing")
    template = build("second")
    assert build("second", "another token").digest == template.digest

    with client.create("mounts") as box:
        assert box.run("cat seen").text.splitlines() == [
            "failing,second,from the context",
            *("from a stage", "1024", f"/run/secrets/key 400 {len(KEY)}"),
        ]
        assert box.run("ls -d src /mnt/a /var/cache/kept /run/secrets").stdout == b""
    assert TOKEN[6:] not in "".join(log) + str(failed.value) + repr(template)
    worker = stack.home / "worker"
    templates = [path for path in worker.glob("assets/files/*") if path.stat().st_blocks < 1 << 17]
    stored = [*worker.glob("build-cache/*/disk"), *worker.glob("build-logs/*")]
    stored += [*stack.home.glob("logs/*"), *stack.home.glob("controller/*.db*")]

    def holding(paths, text):
        mark = text.encode()
        return [path for path in paths if any(mark in data for _, data in sparse.read_chunks(path))]

    assert holding(templates, "failing,second,from the context")
    assert not holding(templates, "mark-of-cache-second")
    for secret in (TOKEN, KEY.split()[1]):
        assert not holding([*templates, *stored], secret)


@pytest.mark.slow
def test_copies_keep_links_attributes_and_parents(client, registry, tmp_path):
    capable = {"SCHILY.xattr.security.capability": RAW_SOCKETS}
    made = [
        entry("made/ping", "program\n", mode=0o755, pax_headers=capable),
        link("made/same", "made/ping", tarfile.LNKTYPE),
        link("made/current", "private"),
        folder("made/private", uid=7, gid=8, mode=0o750),
        entry("made/private/inner/file", "inner\n"),
        link("links/elsewhere", "/made/private/inner/file"),
        entry("dev/agpgart", kind=tarfile.CHRTYPE),
    ]
    image = Image([*busybox_image().layers, tar_of(made)], {"OnBuild": ["COPY note /made/"]})
    dockerfile = COPIES.format(image=registry.push("team/made", "1", image))
    sources = ("src/a/b/one.py", "src/a/skipped.txt", "src/docs/a.md", "src/docs/b.txt")
    write(tmp_path, {"Dockerfile": dockerfile, "note": "triggered\n"} | dict.fromkeys(sources, ""))
    os.setxattr(tmp_path / "note", "user.origin", b"\xffclient")

    logins = {registry.busybox.partition("/")[0]: registry.login}
    client.templates.build("copies", context=tmp_path, login=logins)

    with client.create("copies") as box:
        listed = box.run("sudo find /srv -mindepth 2 -printf '%P %y %m %U %n\\n' | sort").text
        attributes = "print(*(os.getxattr(*each) for each in zip(sys.argv[1::2], sys.argv[2::2])))"
        names = ("/srv/made/same", "security.capability", "/srv/made/note", "user.origin")
        shown = box.run(["python3", "-c", f"import os, sys; {attributes}", *names]).text
    assert shown == f"{RAW_SOCKETS.encode()!r} b'\\xffclient'\n"
    found = {name: facts for name, *facts in map(str.split, listed.splitlines())}
    assert found["made/same"] == found["made/ping"] == ["f", "755", "0", "2"]
    assert found["parents/private"][:3] == ["d", "750", "7"]
    assert found["parents/current"][0] == "l"
    assert {name: facts[1] for name, facts in found.items() if facts[0] == "f"} == {
        "made/note": "644",
        "made/ping": "755",
        "made/same": "755",
        "made/private/inner/file": "644",
        "parents/private/inner/file": "644",
        "followed/elsewhere": "644",
        "context/src/a/b/one.py": "600",
        "context/src/docs/b.txt": "600",
    }
