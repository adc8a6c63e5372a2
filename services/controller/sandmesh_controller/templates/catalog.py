"""The templates that a project sees: the workers' built-in ones, and its own."""

import re
from dataclasses import dataclass

import sqlalchemy as sa

from sandmesh.v1.templates_pb2 import Template
from sandmesh_common import fields
from sandmesh_common.dockerfile.references import DIGEST
from sandmesh_common.dockerfile.stages import SCRATCH
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.models import Sandbox, Snapshot
from sandmesh_controller.db.template_models import Build, BuiltTemplate, Restriction, TemplateName
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker
from sandmesh_controller.limits import DEFAULT_TEMPLATE
from sandmesh_controller.resources import views
from sandmesh_controller.resources.sizes import with_size
from sandmesh_controller.scheduling import placement
from sandmesh_controller.templates import limits

_TAG = re.compile(rf"\w[\w.-]{{0,{limits.MAX_TAG_LENGTH - 1}}}", re.ASCII)
_RESERVED = (DEFAULT_TEMPLATE, SCRATCH, "sha256")
_MAX_NAMES_IN_ERROR = 10
_ALLOWED_DIGESTS = sa.select(Restriction.digests).where(
    Restriction.project_id == sa.bindparam("project_id"), Restriction.enforced == sa.true()
)
_NAME_OF_TEMPLATE = (TemplateName.project_id == BuiltTemplate.project_id) & (
    TemplateName.digest == BuiltTemplate.digest
)


@dataclass(frozen=True)
class Found:
    """A template, and where its disk is."""

    template: Template
    # Unset for a built-in template.
    worker_id: str | None = None
    store_id: str = ""


def plain_name(name: str) -> str:
    """Drops the default tag from a name."""
    return name.removesuffix(":latest")


def checked_name(name: str, field: str) -> str:
    stem, colon, tag = name.partition(":")
    fields.check_name(stem, field)
    if colon and not _TAG.fullmatch(tag):
        raise fields.invalid(field, f"has the invalid tag {fields.quoted(tag)}")
    if stem in _RESERVED:
        raise fields.invalid(field, f"must not be {stem!r}, which is reserved")
    return plain_name(name)


def look_up(tx: Transaction, project_id: str, name: str) -> Found | None:
    """Finds a template by name or digest, among the project's own and then the built-in ones."""
    name = plain_name(name)
    if name != DEFAULT_TEMPLATE:
        named = tx.sql.get(TemplateName, (project_id, name))
        if row := tx.sql.get(BuiltTemplate, (project_id, named.digest if named else name)):
            first = tx.sql.scalar(_names_of(row).limit(1))
            return Found(_view(row, named or first), row.worker_id, row.store_id)
    built_in = placement.load_templates(tx)
    return next(
        (Found(with_size(t)) for t in built_in if name and name in (t.name, t.digest)), None
    )


def find(tx: Transaction, project_id: str, name: str, field: str) -> Found:
    """As `look_up`, but raises an error that lists the templates that there are."""
    if found := look_up(tx, project_id, name):
        return found
    known = [template.name for template in placement.load_templates(tx) if template.name]
    if not known:
        raise placement.no_worker()
    own = sa.select(TemplateName.name).where(TemplateName.project_id == project_id)
    known += tx.sql.scalars(own.order_by(TemplateName.name).limit(_MAX_NAMES_IN_ERROR))
    listed = ", ".join(sorted(known)) + (", ..." if len(known) > _MAX_NAMES_IN_ERROR else "")
    message = f"there is no template {fields.quoted(name)}; there is: {listed}"
    raise ServiceError(Reason.NOT_FOUND, message, field=field)


def sort_key(template: Template) -> str:
    """Orders templates by name, and those that have lost theirs last."""
    return template.name or f"~{template.digest}"


def listing(tx: Transaction, project_id: str, after: str, count: int) -> list[Template]:
    """The first templates whose key is past `after`. One with several names is there for each."""
    query = sa.select(TemplateName.name, BuiltTemplate.digest).outerjoin_from(
        BuiltTemplate, TemplateName, _NAME_OF_TEMPLATE
    )
    rows = tx.sql.execute(query.where(BuiltTemplate.project_id == project_id))
    own = [Template(name=name, digest=digest) for name, digest in rows]
    every = sorted([*placement.load_templates(tx), *own], key=sort_key)
    page = [template for template in every if sort_key(template) > after][:count]
    for template in page:
        if row := tx.sql.get(BuiltTemplate, (project_id, template.digest)):
            template.MergeFromString(row.description)
    return [with_size(template) for template in page]


def admit(tx: Transaction, project_id: str, name: str) -> None:
    """Raises unless the project may have one more template, with this name."""
    counted = [(BuiltTemplate, limits.MAX_TEMPLATES_PER_PROJECT, "templates")]
    if tx.sql.get(TemplateName, (project_id, name)) is None:
        counted.append((TemplateName, limits.MAX_NAMES_PER_PROJECT, "names"))  # type: ignore[arg-type]
    for table, most, what in counted:
        count = sa.select(sa.func.count()).where(table.project_id == project_id)
        if (tx.sql.scalar(count) or 0) >= most:
            raise ServiceError(
                Reason.QUOTA_EXCEEDED, f"a project has at most {most} {what}; delete a template"
            )


def record(tx: Transaction, build: Build, template: Template) -> Template:
    """Points the build's name at what it made. A digest keeps the record of its first build."""
    template.provenance.builder = build.builder
    template.create_time.CopyFrom(views.timestamp(tx.now))
    row = tx.sql.get(BuiltTemplate, (build.project_id, template.digest))
    tx.sql.merge(
        BuiltTemplate(
            project_id=build.project_id,
            digest=template.digest,
            description=row.description if row else template.SerializeToString(),
            worker_id=build.worker_id,
            store_id=load_worker(tx, build.worker_id).store_id,
            name_time=tx.now,
        )
    )
    if named := tx.sql.get(TemplateName, (build.project_id, build.name)):
        tx.sql.get_one(BuiltTemplate, (build.project_id, named.digest)).name_time = tx.now
    tx.sql.merge(TemplateName(project_id=build.project_id, name=build.name, digest=template.digest))
    template.name = build.name
    return template


def delete(tx: Transaction, project_id: str, name: str) -> None:
    """Deletes a name, or a digest with all its names. A template goes with its last name.

    A worker keeps the files for as long as a sandbox or a snapshot has the digest.
    """
    found = find(tx, project_id, name, "name")
    if found.worker_id is None:
        raise fields.invalid("name", "is a built-in template, which cannot be deleted")
    row = tx.sql.get_one(BuiltTemplate, (project_id, found.template.digest))
    names = tx.sql.scalars(_names_of(row)).all()
    to_delete = [each for each in names if name == row.digest or each.name == plain_name(name)]
    for each in to_delete:
        tx.sql.delete(each)
    if len(to_delete) == len(names):
        tx.sql.delete(row)


def forget_unnamed(tx: Transaction) -> None:
    """Deletes the templates that have long had no name, and that nothing refers to."""
    query = sa.select(BuiltTemplate).where(
        BuiltTemplate.name_time < tx.now - limits.UNNAMED_SECONDS,
        ~sa.exists().where(_NAME_OF_TEMPLATE),
        *(
            ~sa.exists().where(
                user.project_id == BuiltTemplate.project_id,
                user.template_digest == BuiltTemplate.digest,
            )
            for user in (Sandbox, Snapshot)
        ),
    )
    for row in tx.sql.scalars(query).all():
        if row.digest not in restriction_of(tx, row.project_id).digests:
            tx.sql.delete(row)


def restriction_of(tx: Transaction, project_id: str) -> Restriction:
    return tx.sql.get(Restriction, project_id) or Restriction(project_id=project_id)


def checked_digests(digests: list[str], field: str) -> list[str]:
    fields.check_size(digests, limits.MAX_LISTED_DIGESTS, "digests", field)
    for index, digest in enumerate(digests):
        if not DIGEST.fullmatch(digest):
            raise fields.invalid(f"{field}[{index}]", "must be sha256: and 64 hex digits")
    return sorted(set(digests))


def check_allowed(tx: Transaction, sandbox: Sandbox) -> None:
    """Raises if the project's restriction does not list the sandbox's template."""
    enforced = tx.rows(_ALLOWED_DIGESTS, project_id=sandbox.project_id)
    if enforced and sandbox.template_digest not in enforced[0].digests:
        raise ServiceError(
            Reason.TEMPLATE_NOT_ALLOWED,
            f"the project allows only listed templates, and {sandbox.template_digest} is not "
            "among them; an admin can list it",
            field="sandbox.template",
        )


def _names_of(row: BuiltTemplate) -> "sa.Select[TemplateName]":
    same = (TemplateName.project_id == row.project_id) & (TemplateName.digest == row.digest)
    return sa.select(TemplateName).where(same).order_by(TemplateName.name)


def _view(row: BuiltTemplate, named: TemplateName | None) -> Template:
    template = with_size(Template.FromString(row.description))
    template.name = named.name if named else ""
    return template
