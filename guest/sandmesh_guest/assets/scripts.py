"""The shell scripts on the agent's disk. Root runs them by `/proc/1/fd`, in any image."""

from pathlib import Path

from sandmesh_guest import runc_link
from sandmesh_guest.descriptors import AGENT_PATH
from sandmesh_guest.trust.locations import ENVIRONMENT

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
_TRUST = "".join(f'"{name}={value}",' for name, value in ENVIRONMENT.items())
_RUNC = f"""
# Runs the sandbox's own runc, and has the containers of containerd and BuildKit trust the CA.
for folder in {" ".join(runc_link.FOLDERS)}; do
    [ ! -x $folder/runc ] || break
done
verb= engine= process= previous=
for word; do
    case $verb$word in create | run | exec | delete) verb=$word ;; esac
    case $word in */buildkit/* | */io.containerd.*) engine=1 ;; esac
    [ "$previous" != --process ] || process=$word
    previous=$word
done
edit() {{ $disk/run python3 -I -S -B -X utf8 -m sandmesh_guest.runc "$@" < /dev/null; }}
is_edited() {{ [ -s "{runc_link.CONTAINER_RECORDS}/$word" ]; }}
case $verb:$engine in
create:1) edit create "$@" ;;
delete:*) ! is_edited || edit delete "$@" ;;
exec:*)
    # Not with Python, whose start would slow every `docker exec` and health check by a third.
    # The process's own variables come later, so they win.
    if [ "$process" ] && is_edited; then
        $disk/busybox sed -i 's|"env":\\["|"env":[{_TRUST}"|' "$process"
    fi ;;
run:1)
    # BuildKit takes the step's layer as soon as this ends.
    edit create "$@"
    $folder/runc "$@"
    status=$?
    ! is_edited || edit delete "$@"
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
