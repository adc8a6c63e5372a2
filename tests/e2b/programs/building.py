"""Builds templates with an unmodified SDK, from files that it writes in a given folder."""

import os
import sys
import traceback
from pathlib import Path

import e2b
from e2b import Sandbox, Template


def build(template, name, **options):
    log = []
    info = Template.build(
        template, name, memory_mb=512, on_build_logs=lambda e: log.append(e.message), **options
    )
    return info, log


def a_small_build():
    Path("note.txt").write_text("copied")
    template = Template(file_context_path=".").from_base_image().copy("note.txt", "/srv/")
    info, log = build(template, "small", tags=["default", "v1"])
    assert log[-2].startswith("Built sha256:"), log
    assert Template.exists("small:v1")
    assert not Template.exists("small:v2")
    assert Template.assign_tags("small:v1", "stable").build_id == info.build_id
    Template.remove_tags("small", "v1")
    assert [each.tag for each in Template.get_tags("small")] == ["default", "stable"]
    with Sandbox.create("small:default") as box:
        assert box.files.read("/srv/note.txt") == "copied"


def a_real_size():
    for index in range(3000):
        (folder := Path(f"site/{index % 50}")).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.bin").write_bytes(os.urandom(10_000))
    Path("site/index.html").write_text("served")

    def steps():
        return (
            Template(file_context_path=".")
            .from_base_image()
            .set_envs({"PORT": "8123", "PATH": "/opt/tools:$PATH", "TEXT": "two\nlines"})
            .set_user("web")
            .set_workdir("/srv/site")
            .copy("site", ".")
            .run_cmd('echo "$PWD $USER $TEXT ${PATH%%:*}" > facts; seq 3000')
        )

    def serving():
        return steps().set_start_cmd("python3 -m http.server $PORT", e2b.wait_for_port(8123))

    first, log = build(serving(), "site")
    assert "Uploaded 'site'" in log
    assert "cached" not in log[log.index("==> WORKDIR /srv/site") :]
    assert [line for line in log if line.isdecimal()] == [str(n) for n in range(1, 3001)]
    with Sandbox.create("site") as box:
        shown = box.commands.run(
            "curl -s localhost:8123/ localhost:8123/facts; find . -name '*.bin' -user web | wc -l;"
            'echo "$USER $PWD [$PORT]"'
        )
        assert (
            shown.stdout == "served/srv/site web two\nlines /opt/tools\n3000\nweb /srv/site []\n"
        ), shown

    second, log = build(serving(), "site:latest")
    assert "Skipping upload of 'site', already cached" in log
    assert "3000" not in log, log

    failing = steps().skip_cache()
    failing = failing.run_cmd("echo why >&2; exit 7")  # The failing step.
    shown = "it was built"
    try:
        build(failing.run_cmd("true"), "site")
    except e2b.BuildException:
        shown = traceback.format_exc()
    assert "step 6: the command exited with 7: why" in shown, shown
    assert "# The failing step." in shown, shown

    tags = {each.tag: each.build_id for each in Template.get_tags("site")}
    assert tags == {"default": first.build_id, "latest": second.build_id}
    builds = [(each.status, each.tags) for each in Template.list_builds("site").next_items()]
    assert builds == [("error", []), ("ready", ["latest"]), ("ready", ["default"])]
    assert Template.get_info("site").default_build.memory_mb == 512
    pages, listed = Template.list(limit=1), []
    while pages.has_next:
        listed += [each.template_id for each in pages.next_items()]
    assert listed.count("site") == listed.count("base") == 1
    assert Template.delete("site")
    assert not Template.exists("site")
    assert not Template.delete("site")


def with_packages(package):
    sources = "/etc/apt/sources.list"
    template = (
        Template()
        .from_base_image()
        .set_envs({"PIP_INDEX_URL": "https://pypi.test/simple"})
        .set_envs({"NPM_CONFIG_REGISTRY": "https://npm.test", "NPM_CONFIG_AUDIT": "false"})
        .run_cmd(f"rm -f {sources}.d/*", user="root")
        .run_cmd(f"echo 'deb [trusted=yes] https://apt.test/ ./' > {sources}", user="root")
        .apt_install(package)
        .pip_install(package)
        .npm_install(package)
    )
    build(template, "packages")
    with Sandbox.create("packages") as box:
        shown = box.commands.run(f"{package}; python -m {package}; node -r {package} -e ''")
        assert shown.stdout == "hello from apt\nhello from pip\nhello from npm\n", shown
    assert Template.delete("packages")


def with_a_login(image, username, password):
    shown = "it was built"
    try:
        build(Template().from_image(image, username, "wrong"), "private")
    except e2b.BuildException as error:
        shown = str(error)
    assert "authentication required" in shown, shown
    _, log = build(Template().from_image(image, username, password), "private")
    assert password not in "".join(log)
    with Sandbox.create("private") as box:
        assert box.commands.run("whoami; cat /private").stdout == "user\nmine"


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    builds = (a_small_build, a_real_size, with_packages, with_a_login)
    {each.__name__: each for each in builds}[sys.argv[1]](*sys.argv[3:])
    print("passed")
