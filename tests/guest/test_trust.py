"""The CA in trust stores: their formats, programs that arrive later, and containers."""

import json
import os
import sqlite3
import subprocess
from contextlib import closing

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.serialization import pkcs12
from hypothesis import given
from hypothesis import strategies as st

from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_egress.proxy.ca import CertificateAuthority
from sandmesh_guest.trust import certificates, edits, keystores, nss

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
PEMS = [CertificateAuthority.create(name).certificate_pem for name in (" An  Old CA", "Nöw", "Own")]
OLD, NEW, OWN = (certificates.parse(pem)[0] for pem in PEMS)
EMPTY_JKS = bytes.fromhex("feedfeed0000000200000000e2686e45fb43dfa4d992dd41ceb6b21c6330d792")


@pytest.mark.parametrize("pem", PEMS, ids=range(3))
def test_a_subjects_hash_is_openssls(pem):
    theirs = subprocess.check_output(["openssl", "x509", "-noout", "-hash"], input=pem)
    assert certificates.parse(pem)[0].subject_hash == theirs.decode().strip()


def test_a_pkcs12_store_keeps_its_own_certificates_and_one_with_a_password_is_left_alone():
    own = [pkcs12.PKCS12Certificate(x509.load_der_x509_certificate(OWN.der), b"own")]
    locked = pkcs12.serialize_java_truststore(own, serialization.NoEncryption())
    assert keystores.edit(locked, [], [NEW.der]) == locked
    store = certificates.encode(certificates.SEQUENCE, *certificates.children(locked)[:2])
    changed = keystores.edit(keystores.edit(store, [], [OLD.der]), [OLD.der], [NEW.der])
    loaded = pkcs12.load_pkcs12(changed, None).additional_certs
    found = {each.certificate.public_bytes(serialization.Encoding.DER) for each in loaded}
    assert found == {OWN.der, NEW.der}
    assert keystores.edit(changed, [NEW.der], []) == store


@given(st.data())
def test_a_keystore_that_is_still_being_written_is_left_alone(data):
    whole = keystores.edit(EMPTY_JKS, [], [OWN.der, OLD.der])
    assert keystores.edit(whole, [OWN.der, OLD.der], []) == EMPTY_JKS != whole
    part = data.draw(st.integers(0, len(whole) - 1).map(lambda size: whole[:size]) | st.binary())
    assert keystores.edit(part, [], [NEW.der]) == part


def test_a_browsers_database_keeps_its_own_certificates(tmp_path):
    database = nss.edit(nss.edit(b"", [OWN, OLD], [OWN, OLD]), [OLD, NEW], [NEW])
    assert nss.edit(database, [NEW], [NEW]) == database
    (tmp_path / "db").write_bytes(database)
    with closing(sqlite3.connect(tmp_path / "db")) as sql:
        values = [value for (value,) in sql.execute("SELECT a11 FROM nssPublic")]
    assert values == [OWN.der, None, NEW.der, None]
    assert nss.edit(b"damaged" * 99, [NEW], [NEW]) == b"damaged" * 99


def test_a_file_that_a_program_wrote_again_is_not_taken_back_even_if_it_is_the_same(tmp_path):
    made = edits.Edits()
    for name in ("ours", "theirs"):
        made.write(f"{tmp_path}/{name}/bundle", b"roots")
    os.utime(tmp_path / "theirs/bundle", (1, 1))
    edits.revert(made.changes)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "theirs", tmp_path / "theirs/bundle"]


def test_a_file_that_grows_while_it_is_read_is_not_cut(tmp_path):
    (path := tmp_path / "cacerts").write_bytes(b"half")

    def unchanged(content):
        path.write_bytes(b"half and half")
        return content

    edits.Edits().update(str(path), unchanged)
    assert path.read_bytes() == b"half and half"


@pytest.mark.asyncio(loop_scope="session")
async def test_a_keystore_and_a_certifi_that_are_unpacked_anywhere_get_the_ca(box):
    unpack = f"""
        mkdir -p /tmp/any/lib/security /tmp/any/site-packages/certifi; cd /tmp/any
        echo {EMPTY_JKS.hex()} | xxd -r -p > lib/security/cacerts
        echo 'from .core import where' > site-packages/certifi/__init__.py
        echo 'def where(): return "its own"' > site-packages/certifi/core.py
    """
    await box.text(unpack)
    (ca,) = certificates.parse(box.identity.ca_certificate)

    async def trusted():
        return ca.der in (await box.run(["cat", "/tmp/any/lib/security/cacerts"])).stdout

    await async_wait_until(trusted)
    script = "import site; site.addsitedir('site-packages'); import certifi; print(certifi.where())"
    assert await box.text(["env", "-i", "python3", "-c", script], cwd="/tmp/any") == BUNDLE


@pytest.mark.asyncio(loop_scope="session")
async def test_no_new_folder_is_missed_while_it_is_still_being_made(box):
    # The look-up leaves the name in the kernel's cache as absent, and the loop spends its turn.
    make = """for (1..60) {
        mkdir "$_-packages"; -e "$_-packages/certifi";
        $n++ for 1..20000; mkdir "$_-packages/certifi"
    }"""
    await box.text(["mkdir", "/tmp/many"])
    await box.text(["perl", "-e", make], cwd="/tmp/many")

    async def all_found():
        return await box.text("ls /tmp/many/*/*.pth | wc -l") == "60"

    await async_wait_until(all_found)


# It shows what the container would see, and adds to its bundle as a build's step might.
FAKE_RUNC = """#!/bin/sh
cd /tmp/buildkit/step; jq -r '.process.env[]' config.json | grep -e SSL_CERT_FILE -e PIP_CERT
grep -c BEGIN root/etc/real; echo added >> root/etc/real; exit 3
"""


@pytest.mark.asyncio(loop_scope="session")
async def test_a_container_has_the_ca_only_while_it_runs(box):
    config = {"root": {"path": "root"}, "process": {"cwd": "/", "env": ["PIP_CERT=own"]}}
    prepare = f"""
        mkdir -p /tmp/buildkit/step/root/etc/ssl/certs; cd /tmp/buildkit/step
        echo '{json.dumps(config)}' > config.json; echo own > root/etc/real
        ln -s /etc/real root{BUNDLE}; find root > before
        ! which runc; echo "$RUNC" > /usr/sbin/runc; chmod +x /usr/sbin/runc
    """
    await box.text(prepare, user="root", env={"RUNC": FAKE_RUNC})
    ran = await box.run("runc --log x run --bundle /tmp/buildkit/step one", user="root")
    seen = ["PIP_CERT=own", f"SSL_CERT_FILE={BUNDLE}", "1"]
    assert (ran.exit_code, ran.stderr) == (3, b"")
    assert [line for line in ran.stdout.decode().split() if "NIX" not in line] == seen
    left = "cd /tmp/buildkit/step; find root | diff before - && cat root/etc/real"
    assert await box.text(left) == "own\nadded"
    await box.text("rm /usr/sbin/runc", user="root")
    assert (await box.run(["which", "runc"], user="root")).exit_code == 1
