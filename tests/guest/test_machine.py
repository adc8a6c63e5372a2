"""What works on a Debian machine works in a guest: modules, filesystems, and what init does."""

import shutil
import signal
from dataclasses import replace

import pytest

from sandmesh_guest.assets import make_read_only_disk
from sandmesh_worker.guest import Identity
from tests.guest.boxes import open_box

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_a_command_that_starts_a_session_keeps_its_output_and_status(box):
    inner = "sleep 0.3; echo hi; exit 7"
    for argv in (["setsid", "sh", "-c", inner], f"exec setsid sh -c '{inner}'"):
        result = await box.run(argv)
        assert (result.stdout, result.exit_code) == (b"hi\n", 7)
    assert "Z" not in await box.text(["ps", "-eo", "state="])


@pytest.mark.parametrize("prefix", [[], ["setsid"]])
async def test_a_signal_reaches_a_commands_children_and_no_other_command(box, prefix):
    other = await box.start(["cat"], stdin=True)
    child = "trap 'echo child; exit' TERM; echo ready; while :; do sleep 1; done"
    process = await box.start([*prefix, "sh", "-c", f'trap : TERM; sh -c "{child}"'])
    await box.expect(process, b"ready")
    await box.guest.signal(process, signal.SIGTERM)
    assert (await box.collect(process)).stdout == b"ready\nchild\n"
    await box.run("kill 0")
    await box.guest.write_input(other, b"alive", close=True)
    assert (await box.collect(other)).text == "alive"


async def test_the_kernels_modules_load_on_demand_and_by_name(box):
    script = """
        ip link add b0 type bridge; ip tuntap add t0 mode tun; nft list ruleset
        modprobe dummy; touch /lib/modules/$(uname -r)/build; losetup --find
    """
    assert await box.text(["sh", "-ec", script], user="root") == "/dev/loop0"
    loaded = set((await box.text("cut -d' ' -f1 /proc/modules")).split())
    assert {"bridge", "tun", "nf_tables", "dummy", "loop"} <= loaded


async def test_kvm_and_systemd_say_that_they_cannot_work(box):
    for command, cause in (
        ("modprobe kvm_intel", b"cannot run KVM"),
        ("systemctl start x", b"service"),
    ):
        result = await box.run(command, user="root")
        assert (result.exit_code, cause in result.stderr) == (1, True), result
    await box.text(["test", "!", "-e", "/dev/kvm"])


async def test_swap_and_overlays_work_on_the_disks_own_folder(box):
    script = """
        cd /mnt/disk; mkdir upper work merged; fallocate -l 8M swap; chmod 600 swap
        sudo sh -ec 'mkswap -q swap; swapon swap
            mount -t overlay x -o lowerdir=/etc,upperdir=upper,workdir=work merged
            echo changed > merged/passwd; umount merged; grep -c /mnt/disk/swap /proc/swaps
            swapoff swap'
        cat upper/passwd
    """
    assert await box.text(["sh", "-ec", script]) == "1\nchanged"


@pytest.mark.slow
async def test_a_cgroup_at_the_top_is_within_the_limit_on_memory(box):
    script = "mkdir /sys/fs/cgroup/own; echo $$ > /sys/fs/cgroup/own/cgroup.procs; tail /dev/zero"
    assert (await box.run(f"{script}; exit $?", user="root")).exit_code == 137
    assert "CONSTRAINT_MEMCG" in await box.text("dmesg | grep oom-kill: | tail -1", user="root")


FIRST_BOOT = """
    flock /var/lock/x true
    echo 1 > /run/stale.pid; echo kept > /var/lib/docker/note
    mkdir -p /etc/tmpfiles.d /etc/sysctl.d /etc/modules-load.d
    printf '# A comment\\nd /var/run/app 2750 user sudo -\\nd /run/x 755 nobody-of-that-name\\n' \\
        > /etc/tmpfiles.d/app.conf
    printf 'd /run/app 700\\nd /run/lock 755\\n' > /etc/tmpfiles.d/later.conf
    printf 'fs.file-max = 123456\\nvm.nr_hugepages = 999\\nno.such = 1\\n\\377\\n' \\
        > /etc/sysctl.d/app.conf
    printf 'no_such_module\\ndummy\\n' > /etc/modules-load.d/app.conf
"""
BUILD_STEP = """
    install -d -o user -m 700 /run/built; echo kept > /run/built/note; echo 1 > /run/built/old.pid
    head -c 1M /dev/zero > /run/built/large; test ! -e /lib/modules/$(uname -r)
    rm -r /mnt/* /var/lib/containers; mkdir /mnt/disk; echo kept > /mnt/disk/note
"""


async def test_a_boot_does_what_init_would_and_keeps_what_a_build_put_in_run(template):
    async with template.create() as first:
        await first.text(["sh", "-ec", FIRST_BOOT], user="root")
        await first.guest.prepare(replace(first.identity, building=True))
        await first.text(["sh", "-ec", BUILD_STEP], user="root")
        await first.guest.flush()
        disk = await template.host.copy(first.machine.spec.writable_disk)
    machine = await template.host.boot(writable_disk=disk, memory_mib=256)
    async with open_box(template.host, machine, template.identity) as box:
        await box.text("flock /var/lock/y true && test ! -e /run/stale.pid -a ! -e /run/lock/x")
        folders = await box.text("stat -c '%a %U:%G' /run/app /run/built /run/lock")
        assert folders.splitlines() == ["2750 user:sudo", "700 user:root", "1777 root:root"]
        assert await box.text("cd /run/built; ls; wc -c < large") == "large\nnote\n1048576"
        notes = "cat /run/built/note /mnt/disk/note /var/lib/docker/note"
        assert await box.text(notes) == "kept\nkept\nkept"
        assert (
            await box.text("cat /proc/sys/fs/file-max; grep -c ^dummy /proc/modules") == "123456\n1"
        )


@pytest.mark.slow
async def test_an_image_of_one_program_gets_modules_roots_and_its_own_docker_folder(
    template, tmp_path
):
    shutil.copy(template.host.assets.busybox.path, tmp_path / "busybox")
    (tmp_path / "busybox").chmod(0o755)
    (folder := tmp_path / "var/lib/docker").mkdir(parents=True)
    (folder / "note").write_text("from the image")
    disk = template.host.new_path("template")
    make_read_only_disk(disk, tmp_path, label="image")
    disk.chmod(0o444)
    machine = await template.host.boot(template_disk=disk, memory_mib=128)
    identity = Identity("tiny", ca_certificate=template.identity.ca_certificate)
    async with open_box(template.host, machine, identity) as box:
        assert await box.text(["/busybox", "id", "-u"]) == "0"
        await box.text(["/busybox", "ip", "link", "add", "b0", "type", "bridge"])
        assert await box.text(["/busybox", "cat", "/var/lib/docker/note"]) == "from the image"
        assert "/var/lib/docker ext4" in await box.text(["/busybox", "cat", "/proc/mounts"])
        bundle = (await box.run(["/busybox", "cat", "/etc/ssl/certs/ca-certificates.crt"])).stdout
        assert identity.ca_certificate in bundle
        assert bundle.count(b"BEGIN CERTIFICATE") > 50
