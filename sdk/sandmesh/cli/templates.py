"""`sandmesh template`: builds and manages templates."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from sandmesh._text import decode_saved
from sandmesh.cli import inputs, options, values
from sandmesh.cli.access import connect, connect_as_user, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.options import Keywords
from sandmesh.cli.printing import age, print_json, show, show_log, show_table, size

template_command = new_group()

_Stem = Annotated[str | None, Argument(metavar="[NAME]", help="Only this name, with any tag.")]


def _dockerfile_options(
    context: Annotated[
        str | None, Argument(metavar="[CONTEXT]", help="A folder with a Dockerfile, such as `.`")
    ] = None,
    file: Annotated[
        str | None, Option("--file", "-f", metavar="FILE", help="Another Dockerfile, or -.")
    ] = None,
    build_arg: Annotated[
        list[str] | None, Option(metavar="NAME[=VALUE]", help="Set an ARG, or pass on your own.")
    ] = None,
    target: Annotated[str | None, Option(metavar="STAGE", help="Stop at this stage.")] = None,
    secret: Annotated[
        list[str] | None,
        Option(metavar="id=ID[,src=FILE|,env=NAME]", help="For RUN --mount=type=secret."),
    ] = None,
) -> Keywords:
    try:
        dockerfile = decode_saved(inputs.read_bytes(file)) if file == "-" else file and Path(file)
    except ValueError as error:
        raise BadParameter(f"the Dockerfile: {error}") from None
    return {
        "context": context,
        "dockerfile": dockerfile,
        "build_args": values.variables(build_arg),
        "target": target,
        "secrets": dict(map(inputs.read_build_secret, secret or ())),
    }


@options.including(given=_dockerfile_options)
def _source_options(
    given: Keywords,
    image: Annotated[
        str | None, Option(metavar="REFERENCE", help="Build from an image in a registry.")
    ] = None,
    archive: Annotated[
        str | None, Option(metavar="PATH", help="Build from `docker save` or an OCI layout.")
    ] = None,
    sandbox: Annotated[
        str | None, Option(metavar="ID", help="Build from a sandbox's files.")
    ] = None,
) -> Keywords:
    sources = (given["context"] or given["dockerfile"], image, archive, sandbox)
    if sum(each is not None for each in sources) != 1:
        raise BadParameter("give one source: a folder, --image, --archive or --sandbox")
    return given | {"image": image, "archive": archive, "sandbox": sandbox}


def _login_options(
    username: Annotated[
        str | None, Option(metavar="NAME", help="Log in to the registry. Asks for the password.")
    ] = None,
    password_file: Annotated[
        str | None, Option(metavar="FILE", help="Read the password from here; - for stdin.")
    ] = None,
    registry: Annotated[
        str | None, Option(metavar="HOST", help="Where to log in. By default, that of --image.")
    ] = None,
) -> dict[str, tuple[str, str]]:
    if username is None:
        if password_file or registry:
            raise BadParameter("--password-file and --registry need --username")
        return {}
    return {registry or "": (username, inputs.read_hidden("password", password_file))}


def _start_options(
    start: Annotated[
        str | None, Option(metavar="COMMAND", help="Have this running in every new sandbox.")
    ] = None,
    start_default: Annotated[
        bool, Option("--start-default", help="The same, for the image's ENTRYPOINT and CMD.")
    ] = False,
    ready_port: Annotated[
        int | None, Option(metavar="PORT", help="It is ready when it listens here.")
    ] = None,
    ready_path: Annotated[
        str | None, Option(metavar="PATH", help="And when a GET of this succeeds there.")
    ] = None,
    ready_command: Annotated[
        str | None, Option(metavar="COMMAND", help="It is ready when this succeeds.")
    ] = None,
    ready_timeout: Annotated[
        float | None, options.duration_option(help="How long it may take to be ready.")
    ] = None,
) -> Keywords:
    if start and start_default:
        raise BadParameter("give --start or --start-default, not both")
    return {
        "start": start or start_default,
        "ready_port": ready_port,
        "ready_path": ready_path,
        "ready_command": ready_command,
        "ready_timeout": ready_timeout,
    }


@template_command.command("build")
@options.including(
    source=_source_options,
    login=_login_options,
    startup=_start_options,
    network=options.policy_options,
)
def build_template(
    name: Annotated[str, Argument(metavar="NAME[:TAG]", help="What to call it.")],
    source: Keywords,
    login: dict[str, tuple[str, str]],
    startup: Keywords,
    network: Keywords,
    vcpus: Annotated[
        int | None,
        Option("--vcpus", "--cpus", metavar="N", help="For the steps, and its sandboxes."),
    ] = None,
    memory: Annotated[
        int | None, options.size_option("--memory", "-m", help="For the steps, and its sandboxes.")
    ] = None,
    disk: Annotated[
        int | None, options.size_option(help="What the steps, and its sandboxes, may write.")
    ] = None,
    no_cache: Annotated[bool, Option("--no-cache", help="Run every step again.")] = False,
    extra_names: Annotated[
        list[str] | None, Option("--tag", metavar="NAME[:TAG]", help="Call it this too.")
    ] = None,
    timeout: Annotated[float | None, options.duration_option(help="Give up after this.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Do not show the log.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build a template, and print its digest."""
    with connect() as client:
        template = client.templates.build(
            name,
            login=login,
            vcpus=vcpus,
            memory_mib=memory,
            disk_mib=disk,
            no_cache=no_cache,
            extra_names=extra_names,
            timeout=timeout,
            on_log=None if quiet else show_log,
            **source | startup | network,
        )
    show(template, as_json, template.digest)


@template_command.command("prepare")
@options.including(image=options.image_options)
def prepare_template(
    image: Keywords,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Such as docker.")] = None,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Do not show the log.")] = False,
    as_json: options.Json = False,
) -> None:
    """Build and boot now what a first use would, and print its digest."""
    if (name is None) == (not image):
        raise BadParameter("give a template's name or --image")
    with connect() as client:
        template = client.templates.prepare(name, on_log=None if quiet else show_log, **image)
    show(template, as_json, template.digest)


@template_command.command("check")
@options.including(given=_dockerfile_options)
def check_dockerfile(given: Keywords) -> None:
    """Report a Dockerfile's mistakes, and build nothing."""
    if given["context"] is None and given["dockerfile"] is None:
        raise BadParameter("give a folder, or --file")
    with connect() as client:
        client.templates.check(**given)


@template_command.command("ls")
def list_templates(name: _Stem = None, as_json: options.Json = False) -> None:
    """List templates."""
    with connect() as client:
        templates = client.templates.list(name)
    show_table(
        templates,
        as_json,
        {
            "NAME": lambda template: template.name,
            "SOURCE": lambda each: each.provenance.kind if each.provenance else "built-in",
            "SIZE": lambda each: size(each.size_bytes) if each.digest else None,
            "CREATED": lambda each: each.create_time and age(each.create_time),
            "DIGEST": lambda template: template.digest or "built on first use",
        },
    )


@template_command.command("inspect")
def inspect_template(name: options.Name, as_json: options.Json = True) -> None:
    """Print a template, with its provenance, as JSON."""
    with connect() as client:
        print_json(client.templates.get(name))


@template_command.command("tag")
def tag_template(
    name: options.Name,
    new_names: Annotated[list[str], Argument(metavar="NEW_NAME[:TAG]...")],
    as_json: options.Json = False,
) -> None:
    """Point more names at a template, and print its digest."""
    with connect() as client:
        template = client.templates.tag(name, *new_names)
    show(template, as_json, template.digest)


@template_command.command("builds")
def list_builds(name: _Stem = None, as_json: options.Json = False) -> None:
    """List the builds of the last 7 days."""
    with connect() as client:
        builds = client.templates.builds(name)
    show_table(
        builds,
        as_json,
        {
            "ID": lambda build: build.id,
            "NAMES": lambda build: ",".join(build.names),
            "STATE": lambda build: build.state,
            "CREATED": lambda build: build.create_time and age(build.create_time),
        },
    )


@template_command.command("logs")
def show_build_log(
    build: Annotated[str, Argument(metavar="NAME", help="A template, or a build's id.")],
) -> None:
    """Print a build's log, and follow it until the build ends."""
    import codecs

    with connect() as client:
        for text in codecs.iterdecode(client.templates.logs(build), "utf-8", "replace"):
            show_log(text, sys.stdout)


@template_command.command("cancel")
def cancel_builds(builds: Annotated[list[str], Argument(metavar="BUILD...")]) -> int:
    """Stop builds, by their ids."""
    return for_each(builds, lambda client, build: client.templates.cancel(build))


@template_command.command("rm")
def delete_templates(names: options.Names) -> int:
    """Delete templates. Sandboxes and snapshots of them are unaffected."""
    return for_each(names, lambda client, name: client.templates.delete(name))


@template_command.command("restrict")
def restrict_templates(
    names: Annotated[
        list[str] | None,
        Argument(metavar="[TEMPLATE]...", help="Digests, or names for the digests they have now."),
    ] = None,
    off: Annotated[bool, Option("--off", help="Allow any template again.")] = False,
    as_json: options.Json = False,
) -> None:
    """Allow new sandboxes only of these templates (needs an admin's login), or show the list."""
    if names and off:
        raise BadParameter("give templates or --off, not both")
    with connect_as_user() if names or off else connect() as client:
        templates = client.templates

        def digest_of(name: str) -> str:
            return templates.get(name).digest or templates.prepare(name, on_log=show_log).digest

        digests = [name if name.startswith("sha256:") else digest_of(name) for name in names or ()]
        found = templates.restrict(digests or None) if names or off else templates.restriction()
    allowed = found.digests or ["no template is allowed"]
    show(found, as_json, *(allowed if found.enforced else ["any template is allowed"]))
