"""Settings, and calls to a real S3 service. None writes, so none waits for it to warm up."""

import datetime
import http.server
import os
import ssl
import threading
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.settings import load_settings
from sandmesh_worker.storage import bucket as buckets
from sandmesh_worker.storage import retries


def start(env, **changes):
    changed = {f"SANDMESH_STORE_{name.upper()}": str(value) for name, value in changes.items()}
    bucket = buckets.connect(load_settings(env | changed, file=False))
    bucket.check()
    return bucket


class FakeService(http.server.BaseHTTPRequestHandler):
    """Lists an empty bucket."""

    def do_GET(self):
        body = b"<ListBucketResult/>"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def private_service(tmp_path):
    """The endpoint of a `FakeService` over TLS, and the file that has its root."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=store"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, root = serialization.Encoding.PEM, tmp_path / "root"
    root.write_bytes(certificate.public_bytes(pem))
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    (tmp_path / "key").write_bytes(private)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(root, tmp_path / "key")
    with http.server.HTTPServer(("127.0.0.1", 0), FakeService) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        (thread := threading.Thread(target=server.serve_forever, args=[0.02])).start()
        yield {"endpoint": f"https://127.0.0.1:{server.server_port}", "ca": root}
        server.shutdown()
        thread.join()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("url", "https://sandmesh/a"),
        ("url", "s3://sandmesh/../a"),
        ("url", ""),
        ("endpoint", "127.0.0.1:9000"),
        ("endpoint", "http://user:hunter2@127.0.0.1"),
        ("endpoint", "http://127.0.0.1:port"),
        ("region", "us east"),
        ("access_key", ""),
        ("access_key", "unknown"),
        ("secret_key", ""),
        ("secret_key", "hunter2"),
        ("secret_key", "hunter2\nhunter2"),
        ("ambient_credentials", "true"),
        ("ca", "/nowhere"),
        ("ca", __file__),
        ("cache_mib", "-1"),
    ],
)
def test_a_bad_setting_stops_start_up_with_its_name(store_env, name, value):
    with pytest.raises(StartupError, match=f"(?i)store_{name}") as refusal:
        start(store_env, **{name: value})
    assert "hunter2" not in str(refusal.value)


def test_a_bucket_that_the_key_cannot_list_stops_start_up(store_env):
    with pytest.raises(StartupError, match=r"SANDMESH_STORE_\w+: cannot list the bucket other"):
        start(store_env, url="s3://other")


def test_amazons_variables_and_files_are_not_used(store_env, monkeypatch, tmp_path):
    (tmp_path / "config").write_text("not [a config")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "missing")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", store_env["SANDMESH_STORE_ACCESS_KEY"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", store_env["SANDMESH_STORE_SECRET_KEY"])
    assert start(store_env).keys("") == {}
    with pytest.raises(StartupError, match="STORE_ACCESS_KEY: is needed"):
        start(store_env, access_key="", secret_key="")


def test_a_private_ca_is_trusted_only_when_it_is_named(store_env, private_service, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    assert start(store_env, **private_service).keys("") == {}
    with pytest.raises(StartupError, match="STORE_CA"):
        start(store_env, endpoint=private_service["endpoint"])


def test_a_worker_that_finds_no_credentials_does_not_start(store_env, monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(StartupError, match=r"STORE_AMBIENT_CREDENTIALS.*NoCredentialsError"):
        start(store_env, access_key="", secret_key="", ambient_credentials="true")


def test_a_service_that_is_down_does_not_stop_start_up(store_env, monkeypatch):
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    bucket = start(store_env, endpoint="http://127.0.0.1:1")
    with pytest.raises(ServiceError) as refusal:
        bucket.touch("a")
    assert (refusal.value.reason, refusal.value.retry_after) == (Reason.STORE_UNAVAILABLE, 5)
