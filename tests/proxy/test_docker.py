"""Debian's Docker and Compose in a sandbox, under an allowlist, with a real registry."""

import pytest

from sandmesh_checks.harness.guests import CURL, attempt, denials
from sandmesh_checks.harness.guests import run as run_as_root
from sandmesh_checks.harness.internet.layout import BLOCKED_ORIGIN, CDN, SPEAKER
from sandmesh_checks.harness.waiting import wait_until
from tests.ports.visitor import Visitor
from tests.support.debian_images import SLIM, postgres_over_slim
from tests.support.public_registry import public_registry
from tests.templates.images import Image

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

RULES = ["registry.test", "allowed.test", "db.test:22"]
PATH = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
COMPOSE = """
services:
  app:
    build: .
    ports: ["8000:8000"]
    restart: always
    depends_on: [db]
  db:
    image: registry.test/postgres
    restart: always
"""
# wget reads no variable. The bundle is replaced as `update-ca-certificates` would, in less time.
DOCKERFILE = """
FROM registry.test/slim
RUN wget -qO /page https://allowed.test && cd /etc/ssl/certs \\
    && cat *.pem > new && mv new ca-certificates.crt \\
    && env -i curl -sS https://allowed.test >> /page
COPY app.pl /
CMD ["perl", "/app.pl"]
"""
# Each request gets the page, its count in the database, and its count in this process.
APP = r"""
use IO::Socket::INET;
sub query {
    my $db = IO::Socket::INET->new("db:5432") or return;
    my $start = pack("N", 3 << 16) . "user\0postgres\0\0";
    print $db pack("N", 4 + length $start), $start;
    print $db "Q", pack("N", 5 + length $_[0]), "$_[0]\0X\0\0\0\4";
    join("", <$db>) =~ /visit (\d+)/ and $1;
}
my $listener = IO::Socket::INET->new(LocalPort => 8000, Listen => 5, ReuseAddr => 1) or die;
while (my $client = $listener->accept) {
    sysread($client, $_, 9999);
    my $stored = query("create table if not exists visits (n int); insert into visits values (1);"
        . "select 'visit ' || count(*) from visits") or next;
    print $client "HTTP/1.0 200 OK\r\n\r\n", `head -1 /page`;
    print $client "$stored stored, ", ++$served, " served";
}
"""


def run(box, command, **options):
    return run_as_root(box, command, **{"user": None, "timeout": 600} | options)


def wait_for_app(box):
    def answer():
        return attempt(box, f"{CURL} localhost:8000").text

    return wait_until(answer, "the application", timeout=300)


@pytest.fixture(scope="module")
def registry(sealed_internet):
    server = "/usr/lib/postgresql/17/bin/postgres -k /tmp -D /etc/postgresql/17/main"
    postgres = {"Env": [PATH], "User": "postgres", "Cmd": server.split()}
    slim = SLIM.layer().read_bytes()
    images = {
        "slim": Image([slim], {"Env": [PATH]}),
        "postgres": Image([slim, postgres_over_slim()], postgres),
    }
    with public_registry(sealed_internet, images):
        yield


@pytest.fixture(scope="module")
def composed(online_client, registry):
    """A sandbox whose application has had one visit."""
    with online_client.create("docker", allow=[], idle_action="none") as box:
        assert attempt(box, "docker pull registry.test/slim", user=None).exit_code == 1
        assert ("registry.test", 0, "no_rule") in denials(box)
        box.set_policy(allow=RULES)
        for name, text in {
            "compose.yaml": COMPOSE,
            "Dockerfile": DOCKERFILE,
            "app.pl": APP,
        }.items():
            box.files.write(f"shop/{name}", text, parents=True)
        run(box, "cd shop && docker compose up --detach")
        assert wait_for_app(box) == "site allowed.test\n1 stored, 1 served"
        yield box


def test_an_application_and_its_database_go_on_after_a_suspend_and_in_a_fork(composed):
    def visit(box):
        return Visitor(box.preview(8000).url).enter().get().body.decode().splitlines()[1]

    assert visit(composed) == "2 stored, 2 served"
    composed.suspend()
    assert visit(composed) == "3 stored, 3 served"
    (child,) = composed.fork()
    with child:
        assert [visit(child), visit(child)] == ["4 stored, 4 served", "5 stored, 5 served"]
        assert visit(composed) == "4 stored, 4 served"
        fetch = f"docker exec shop-app-1 sh -c '{CURL} https://allowed.test; echo $SSL_CERT_FILE'"
        assert run(child, fetch) == "site allowed.test\n/etc/ssl/certs/ca-certificates.crt\n"


def test_a_built_image_has_nothing_of_the_ca(composed):
    search = """
        docker save shop-app > /tmp/image.tar; docker history --no-trunc shop-app > /tmp/history
        grep -ac "$(sed -n 3p $NODE_EXTRA_CA_CERTS)" /tmp/image.tar $SSL_CERT_FILE
        grep -ac -e sandmesh -e SSL_CERT_FILE=/etc /tmp/image.tar /tmp/history; rm /tmp/image.tar
    """
    counts = [line.rpartition(":")[2] for line in run(composed, search).splitlines()]
    assert counts == ["0", "1", "0", "0"]


def test_a_container_gains_nothing_by_forged_names_or_a_shared_address(composed, internet):
    tricks = [
        f"--resolve blocked.test:443:{CDN} https://blocked.test",
        "-H 'Host: blocked.test' https://allowed.test",
        "--request-target http://blocked.test/ http://allowed.test",
        "https://allowed.test",
    ]
    each = "--silent --max-time 60 --output /dev/null --write-out '%{http_code} ' "
    script = f"""
        getent hosts db.test | cut -d' ' -f1; getent hosts blocked.test
        echo {BLOCKED_ORIGIN} allowed.test db.test >> /etc/hosts
        curl {" --next ".join(each + trick for trick in tricks)}
        (exec 3<> /dev/tcp/db.test/22) 2> /dev/null; echo $?
    """
    # It asks the blocked address for names, and believes its own /etc/hosts.
    container = [
        "docker",
        "run",
        "--rm",
        "--dns",
        BLOCKED_ORIGIN,
        "registry.test/slim",
        "bash",
        "-c",
    ]
    assert run(composed, [*container, script]) == f"{SPEAKER}\n403 403 403 200 1\n"
    assert {seen.name for seen in internet.seen(kind="http")} == {"allowed.test"}
    assert internet.packets(BLOCKED_ORIGIN) == 0
    assert not internet.seen(name="blocked.test")
    composed.allow(f"{BLOCKED_ORIGIN}:22")
    run(composed, [*container, f"exec 3<> /dev/tcp/{BLOCKED_ORIGIN}/22"])
    assert internet.packets(BLOCKED_ORIGIN) > 0


def test_a_container_out_of_memory_or_tasks_leaves_the_sandbox_usable(online_client, registry):
    with online_client.create("docker", allow=RULES) as box:
        container = ["docker", "run", "--quiet", "registry.test/slim"]
        assert attempt(box, [*container, "tail", "/dev/zero"], timeout=600).exit_code == 137
        bomb = (
            "$| = 1; while (defined(my $child = fork)) { $child or sleep 600, exit } print 'full'"
        )
        process = box.start([*container, "perl", "-e", f"{bomb}; sleep 600"])
        assert next(iter(process.output(timeout=600))).data == b"full"
        run(box, "docker kill $(docker ps --quiet)")


def test_images_and_volumes_outlive_a_restart_and_go_into_a_template(online_client, composed):
    (child,) = composed.fork()
    with child:
        stored = int(wait_for_app(child).split()[2])
        child.restart()
        assert wait_for_app(child).endswith(f"{stored + 1} stored, 1 served")
        run(child, "cd shop && docker compose down --timeout 1")
        online_client.templates.build("pulled", sandbox=child.id)
    with online_client.create("pulled", offline=True) as box:
        assert run(box, "docker run --rm shop-app head -1 /page") == "site allowed.test\n"


def test_a_templates_steps_can_start_docker_and_it_keeps_their_images(online_client, tmp_path):
    (tmp_path / "Dockerfile").write_text("""
        FROM docker
        RUN sudo start-docker && sudo tar -c -C /proc/1/fd/1000/ busybox | docker import - one
        RUN sudo start-docker && docker tag one two && echo kept > /mnt/disk/note
    """)
    online_client.templates.build("tagged", context=tmp_path)
    with online_client.create("tagged") as box:
        read = "docker run -v /mnt/disk:/disk two /busybox cat /disk/note; stat -fc %T /mnt/disk"
        assert run(box, read) == "kept\next2/ext3\n"
