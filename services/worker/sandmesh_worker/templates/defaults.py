"""Converts between a template's defaults and the settings that a Dockerfile reads and changes."""

from dataclasses import fields

from sandmesh_common.dockerfile.scope import Config
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.templates import limits


def config_of(template: Template) -> Config:
    return Config(**{field.name: getattr(template, field.name) for field in fields(Config)})


def with_config(template: Template, config: Config) -> Template:
    return checked(template.changed(**vars(config)))


def checked(template: Template) -> Template:
    """Returns the template, or raises `ValueError` if its defaults are too large or hold a NUL."""
    if len(template.encode()) > limits.MAX_DEFAULTS_BYTES:
        raise ValueError(
            f"the environment, labels and commands are over {limits.MAX_DEFAULTS_BYTES >> 10} KiB"
        )
    texts = (template.user, template.cwd, *template.env, *template.env.values())
    if any("\0" in text for text in (*texts, *template.entrypoint, *template.cmd)):
        raise ValueError("a default has a NUL character")
    return template
