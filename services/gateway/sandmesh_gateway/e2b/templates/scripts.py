"""The shell scripts that give an image what programs for E2B expect. Each runs as root.

A script's first line is its title, which the build's log shows in its place.
"""

HOME = "/home/user"
STANDARD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

# /etc/profile replaces `PATH`. The agent puts it back in a sandbox, and this file in a step.
_KEEP_PATH = "/etc/profile.d/00-build-path.sh"
_BEGIN = f"""set -e; PATH=$PATH:{STANDARD_PATH}
has() {{ command -v "$1" > /dev/null; }}"""
_ADD_USER = """add_user() {
    if id -u "$1" > /dev/null 2>&1; then return; fi
    if has useradd; then
        if grep -q "^$1:" /etc/group; then set -- -g "$1" "$1"; fi
        useradd -m -s /bin/bash "$@"
        return
    fi
    number=1000
    while grep -qs "^[^:]*:[^:]*:$number:" /etc/passwd /etc/group; do number=$((number + 1)); done
    echo "$1:x:$number:$number::/home/$1:/bin/bash" >> /etc/passwd
    grep -qs "^$1:" /etc/group || echo "$1:x:$number:" >> /etc/group
    if [ -f /etc/shadow ]; then echo "$1:*:::::::" >> /etc/shadow; fi
    mkdir -p "/home/$1"
    chown "$number:$number" "/home/$1"
}"""
# A `WORKDIR` cannot look up a home, so `/home/NAME` becomes a link to one that is elsewhere.
_LINK_HOME = """link_home() {
    while IFS=: read -r login _ number _ _ home _; do
        if [ "$1" != "$login" ] && [ "$1" != "$number" ]; then continue; fi
        if [ -d "$home" ] && [ ! -e "/home/$1" ]; then mkdir -p /home; ln -sf "$home" "/home/$1"; fi
    done < /etc/passwd
}"""

# Only bash is required, so that an image builds without a network.
SET_UP = f"""# Setting up `user`, sudo and the usual tools
{_BEGIN}
{_ADD_USER}
{_LINK_HOME}
ss=iproute2 pgrep=procps
if has dnf || has microdnf || has yum; then ss=iproute pgrep=procps-ng; fi
if has pacman; then pgrep=procps-ng; fi
install_packages() {{
    if has apt-get; then
        apt-get -qq -o Acquire::Retries=0 update &&
            DEBIAN_FRONTEND=noninteractive apt-get -qqy --no-install-recommends install "$@"
    elif has apk; then apk add -q --no-cache "$@"
    elif has dnf; then dnf -qy install "$@"
    elif has microdnf; then microdnf -y install "$@"
    elif has yum; then yum -qy install "$@"
    elif has pacman; then pacman -Syu --noconfirm --needed "$@"
    else false
    fi
}}
set --
[ -x /bin/bash ] || set -- bash
for tool in sudo curl git jq less; do has $tool || set -- "$@" $tool; done
has ss || set -- "$@" $ss
has pgrep || set -- "$@" $pgrep
if [ $# != 0 ] && ! install_packages ca-certificates "$@"; then
    if [ ! -x /bin/bash ]; then
        echo "the image has no /bin/bash, which E2B's SDKs need, and it could not be installed" >&2
        exit 1
    fi
    echo "Going on without $*, which could not be installed; skip_cache tries again"
fi
add_user user
link_home user
mkdir -p {HOME} /etc/sudoers.d /etc/profile.d
chown -h user {HOME}
echo 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 440 /etc/sudoers.d/user
cat > {_KEEP_PATH} <<'END'
if [ -n "${{BASH_VERSION-}}" ] && [ -r /proc/$$/environ ]; then
    while IFS= read -r -d '' _variable; do
        case $_variable in PATH=*) PATH=${{_variable#PATH=}}:$PATH ;; esac
    done < /proc/$$/environ
    unset _variable
fi
END"""

# Opening the folders of /usr/local is enough to install there, and copies no file up.
FINISH = f"""# Giving `user` its home, /code and /usr/local
{_BEGIN}
rm -f {_KEEP_PATH}
mkdir -p {HOME} /code /usr/local
chown -hR "user:$(id -g user)" {HOME}
chmod -R 777 /code
if has find; then
    find /usr/local -type d ! -perm -777 -exec chmod a+rwx {{}} +
else
    chmod -R a+rwX /usr/local
fi"""


def add_user(name: str) -> str:
    """Adds a user, or links `/home/NAME` to the home of one that exists.

    `name` has been checked to hold only a name's characters and variables.
    """
    return f"""# Adding the user {name} if it is missing
name="{name}"; name=${{name%%:*}}
{_BEGIN}
{_ADD_USER}
{_LINK_HOME}
case $name in *[!0-9]*) add_user "$name" ;; esac
link_home "$name"
"""
