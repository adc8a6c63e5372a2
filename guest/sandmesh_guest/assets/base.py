"""The `base` template: Debian with the tools that most jobs reach for."""

from sandmesh_guest.assets.recipe import Recipe

_PACKAGES = (
    *("nodejs", "npm", "python-is-python3", "python3", "python3-pip", "python3-venv"),
    *("adduser", "bash", "hostname", "kmod", "login", "mount", "passwd", "sudo", "tzdata"),
    *("e2fsprogs", "lsof", "procps", "psmisc", "time"),
    *("ca-certificates", "curl", "git", "gpg", "openssh-client", "rsync", "wget"),
    *("iproute2", "iputils-ping", "netbase", "netcat-openbsd", "nftables"),
    *("bsdextrautils", "file", "jq", "less", "make", "nano", "patch", "ripgrep", "tree", "xxd"),
    *("bzip2", "unzip", "xz-utils", "zip", "zstd"),
)
_SETUP = r"""
useradd --create-home --uid 1000 --shell /bin/bash --groups sudo user
chmod 755 /home/user
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user

# A sandbox is disposable, so `pip install` and `npm install -g` need no ceremony.
printf '[global]\nbreak-system-packages = true\nroot-user-action = ignore\n' > /etc/pip.conf
echo 'prefix=/home/user/.local' > /home/user/.npmrc
mkdir -p /home/user/.local/bin /home/user/.local/lib
chown -R user:user /home/user

# The agent is process 1, and ends the machine on these signals.
printf '#!/bin/sh\nkill -USR2 1\n' > /usr/local/sbin/poweroff
printf '#!/bin/sh\nkill -TERM 1\n' > /usr/local/sbin/reboot
chmod 755 /usr/local/sbin/poweroff /usr/local/sbin/reboot

# Scripts assume it. Packages' own scripts still see that systemd is not running.
cat > /usr/local/bin/systemctl <<'END'
#!/bin/sh
if [ -n "${DPKG_MAINTSCRIPT_PACKAGE-}" ] && [ ! -x /usr/bin/systemctl ]; then exit 1; fi
case " $* " in
    *" start "* | *" stop "* | *" restart "* | *" reload "* | *" status "* | *" --now "*) ;;
    *) if [ -x /usr/bin/systemctl ]; then exec /usr/bin/systemctl "$@"; fi ;;
esac
echo "systemd does not run in a sandbox. Use: sudo service NAME start|stop|restart|status" >&2
exit 1
END
chmod 755 /usr/local/bin/systemctl
"""

BASE = Recipe(
    name="base",
    packages=_PACKAGES,
    setup=_SETUP,
    user="user",
    cwd="/home/user",
    env={
        "LANG": "C.UTF-8",
        "PATH": "/home/user/.local/bin:/usr/local/sbin:/usr/local/bin:"
        "/usr/sbin:/usr/bin:/sbin:/bin",
    },
    needs_mib=2000,
)
