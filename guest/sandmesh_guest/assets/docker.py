"""The `docker` template: `base`, with Docker, Buildx and Compose, and the daemon running."""

from dataclasses import replace

from sandmesh_guest.assets.base import BASE

_PACKAGES = ("docker-buildx", "docker-cli", "docker-compose", "docker.io")
_SERVICE = "/usr/local/sbin/start-docker"
_SETUP = rf"""
usermod --append --groups docker user
# Otherwise Docker's init script tries to mount the cgroups of version 1.
echo 'cgroup2 /sys/fs/cgroup cgroup2 noauto 0 0' >> /etc/fstab

cat > {_SERVICE} <<'END'
#!/bin/sh
# Starts the Docker daemon, and waits until it answers.
set -e
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
answers() {{
    [ -S /run/docker.sock ] &&
        curl -sf -o /dev/null --unix-socket /run/docker.sock http://localhost/_ping
}}
wait_for() {{
    daemon=$1
    shift
    until "$@"; do
        kill -0 "$daemon" 2>/dev/null || {{ tail -n 5 /var/log/docker.log >&2; exit 1; }}
        sleep 0.5
    done
}}
if answers; then exit 0; fi
# Daemons that were killed, as at the end of a build's step, leave these.
pgrep -x dockerd > /dev/null || rm -f /run/docker.sock /run/docker.pid /run/docker-ssd.pid
# First, since dockerd waits only 15 seconds for a containerd of its own.
if ! pgrep -x containerd > /dev/null; then
    rm -f /run/containerd/containerd.sock
    setsid containerd >> /var/log/docker.log 2>&1 &
    wait_for $! test -S /run/containerd/containerd.sock
fi
service docker start > /dev/null
wait_for "$(cat /run/docker-ssd.pid)" answers
# So that a boot snapshot has the client in its memory.
docker ps > /dev/null
END
chmod 755 {_SERVICE}
"""

DOCKER = replace(
    BASE,
    name="docker",
    packages=(*BASE.packages, *_PACKAGES),
    setup=BASE.setup + _SETUP,
    needs_mib=3500,
    memory_mib=1024,
    disk_mib=10240,
    service=(_SERVICE,),
)
