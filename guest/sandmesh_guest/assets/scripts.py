"""The shell scripts on the agent's disk. Root runs them by `/proc/1/fd`, in any image."""

from pathlib import Path

from sandmesh_guest import runc_link
from sandmesh_guest.descriptors import AGENT_PATH

_RUN = """
# run PROGRAM [ARGUMENT...]: runs a program of this disk, with this disk's libraries.
program=$1
shift
unset LD_PRELOAD
for loader in $disk/usr/lib/*/ld-linux-*; do :; done
exec $loader --inhibit-cache --library-path ${loader%/*} $disk/usr/bin/$program "$@"
"""
_MODPROBE = """
# The kernel runs it for a module that it lacks.
exec $disk/run modprobe --dirname $disk "$@"
"""
_RUNC = f"""
# Runs the sandbox's own runc, and has the containers of containerd and BuildKit trust the CA.
for folder in {" ".join(runc_link.FOLDERS)}; do
    [ ! -x $folder/runc ] || break
done
verb= engine=
for word; do
    case $verb$word in create | run | exec | delete) verb=$word ;; esac
    case $word in */buildkit/* | */io.containerd.*) engine=1 ;; esac
done
edit() {{ $disk/run python3 -I -S -B -X utf8 -m sandmesh_guest.runc "$@" < /dev/null; }}
if_edited() {{ [ ! -s "{runc_link.CONTAINER_RECORDS}/$word" ] || edit "$@"; }}
case $verb:$engine in
create:1) edit create "$@" ;;
exec:* | delete:*) if_edited $verb "$@" ;;
run:1)
    # BuildKit takes the step's layer as soon as this ends.
    edit create "$@"
    $folder/runc "$@"
    status=$?
    if_edited delete "$@"
    exit $status
esac
exec $folder/runc "$@"
"""
SCRIPTS = {
    name: f"#!{AGENT_PATH}/busybox sh\ndisk={AGENT_PATH}{text}"
    for name, text in {"run": _RUN, "modprobe": _MODPROBE, "runc": _RUNC}.items()
}


def write(tree: Path) -> None:
    for name, text in SCRIPTS.items():
        (tree / name).write_text(text)
        (tree / name).chmod(0o755)
    (tree / "usr/bin/modprobe").symlink_to("kmod")
