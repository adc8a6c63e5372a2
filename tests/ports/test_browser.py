"""What a real browser lets one preview's page do to another."""

import json
from urllib.parse import unquote

from sandmesh_checks.harness.waiting import wait_until
from tests.ports.browser import browse
from tests.ports.servers import web_site, websocket_echo

SIBLING = """<body><script type="module">
const [target, socket, domain] = %s;
const settled = (thing, ...events) =>
  new Promise(done => events.forEach(name => thing.addEventListener(name, () => done(name))));
const embed = tag => settled(
  document.body.appendChild(Object.assign(document.createElement(tag), {src: `${target}/${tag}`})),
  "load", "error");
for (const method of ["GET", "POST"])
  await fetch(`${target}/fetch`, {method, mode: "no-cors", credentials: "include"}).catch(() => {});
await Promise.all(["img", "script", "iframe"].map(embed));
document.cookie = `sandmesh-preview=tossed; Domain=${domain}; Path=/report`;
document.cookie = `control=tossed; Domain=${domain}`;
parent.postMessage(await settled(new WebSocket(socket), "open", "error"), "*");
</script>"""
PRIVATE = """<link rel="icon" href="data:,"><script>
onmessage = event => fetch("/report?" + JSON.stringify([event.data, document.cookie]));
</script><iframe src="%s/page"></iframe>"""


def test_a_sibling_page_cannot_use_or_spoil_a_private_preview(rig, visit, site):
    private = visit(site.port)
    onward = f"<script>location = '{private.origin}{private.link}'</script>"
    with web_site() as other, websocket_echo(onward) as (echo_port, handshakes):
        sibling = visit(other.port, public=True)
        # So that the browser holds this one's cookie too, its link is followed on the way.
        echo = visit(echo_port)
        facts = [
            private.origin,
            echo.origin.replace("http", "ws"),
            rig.settings.preview_site.domain,
        ]
        site.pages["/"] = PRIVATE % sibling.origin
        other.pages["/page"] = SIBLING % json.dumps(facts)
        other.pages["/"] = f"<script>location = '{echo.origin}{echo.link}'</script>"

        with browse(sibling.origin):
            report = wait_until(lambda: site.seen[1:], "the page's report")[0]

    assert [seen["path"].partition("?")[0] for seen in site.seen] == ["/", "/report"]
    assert json.loads(unquote(report["path"].partition("?")[2])) == ["error", "control=tossed"]
    assert report["headers"]["cookie"] == "control=tossed"
    assert handshakes == []
    assert "ticket" not in json.dumps(site.seen)
