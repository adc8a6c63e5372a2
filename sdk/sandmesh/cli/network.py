"""`egress` and `policy`: a sandbox's network policy and log, and the named policies."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from sandmesh.cli import denials, options
from sandmesh.cli.access import connect, for_each
from sandmesh.cli.dispatch import new_group
from sandmesh.cli.options import Keywords, including
from sandmesh.cli.printing import age, complain, format_time, print_json, say, show, show_table
from sandmesh.errors import InvalidArgumentError
from sandmesh.records import NetworkPolicy

egress_command = new_group()
policy_command = new_group()

Rules = Annotated[list[str], Argument(metavar="RULE...")]
Description = Annotated[str | None, Option(metavar="TEXT", help="What it is for.")]


@egress_command.command("log")
def show_log(
    sandbox: options.SandboxArgument,
    denied: Annotated[bool, Option("--denied", help="Only denials.")] = False,
    as_json: options.Json = False,
) -> None:
    """List what a sandbox was allowed and denied."""
    with connect() as client:
        log = client.get(sandbox).egress_log(denied_only=denied)
    show_table(
        log,
        as_json,
        {
            "TIME": lambda entry: format_time(entry.time),
            "VERDICT": lambda entry: "allowed" if entry.allowed else "denied",
            "KIND": lambda entry: entry.kind,
            "HOST": lambda entry: entry.host,
            "PORT": lambda entry: entry.port or None,
            "REASON": lambda entry: entry.reason,
            "RULE": lambda entry: entry.rule,
            "COUNT": lambda entry: entry.count,
            "REQUEST": lambda entry: f"{entry.method} {entry.path}".strip(),
        },
    )
    if log.dropped:
        complain(f"{log.dropped} more entries were dropped by the log's bound")
    denials.report_handshakes(log)


@egress_command.command("explain")
@including(given=options.policy_options)
def explain_decision(
    words: Annotated[list[str], Argument(metavar="[SANDBOX] URL", help="A URL or host:port.")],
    given: Keywords,
    method: Annotated[str, Option("--method", "-X", help="The HTTP method.")] = "GET",
    as_json: options.Json = False,
) -> None:
    """Say which rule decides a URL, and why. Nothing is sent to it.

    It judges by the sandbox's policy, or the one given here, or else the project's default.
    """
    from sandmesh._requests import network_policy
    from sandmesh.policy import RuleError, explain
    from sandmesh.v1 import network_pb2

    *sandbox, url = words
    if len(sandbox) + bool(given) > 1:
        raise BadParameter("give one URL, and a sandbox or a policy but not both")
    policy = given.get("policy")
    if sandbox or not given or isinstance(policy, str):
        policy = _fetch_policy(sandbox[0] if sandbox else None, policy)
    message = network_policy(
        policy, given.get("allow"), given.get("deny"), None, given.get("allow_public")
    )
    try:
        verdict = explain(message or network_pb2.NetworkPolicy(), url, method.upper())
    except RuleError as error:
        raise InvalidArgumentError(str(error), reason="INVALID_RULE") from None
    show(verdict, as_json, verdict.message)


def _fetch_policy(sandbox: str | None, name: str | None) -> NetworkPolicy:
    with connect() as client:
        if sandbox is not None:
            policy = client.get(sandbox).info.network_policy
        elif name is not None:
            policy = client.policies.get(name).network_policy
        else:
            defaults = (named for named in client.policies.list() if named.name == "default")
            policy = next((named.network_policy for named in defaults), NetworkPolicy())
    return NetworkPolicy(rules=policy.effective_rules, allow_public=policy.allow_public)


@egress_command.command("suggest")
def suggest_rules(sandbox: options.SandboxArgument, as_json: options.Json = False) -> None:
    """Print allow rules for what was denied. The guest chose these names: read them first."""
    with connect() as client:
        box = client.get(sandbox)
        log = box.egress_log(denied_only=True)
    granted = {rule.text for rule in box.info.network_policy.effective_rules}
    rules = [rule for rule in denials.rules_for(log) if rule not in granted]
    show(rules, as_json, *rules)
    denials.report_handshakes(e for e in log if granted.isdisjoint(denials.rules_for([e])))


@egress_command.command("show")
def show_policy(sandbox: options.SandboxArgument, as_json: options.Json = False) -> None:
    """List a sandbox's rules, with the guarantee of each."""
    with connect() as client:
        _print_rules(client.get(sandbox).info.network_policy, as_json)


@egress_command.command("allow")
def allow_rules(
    sandbox: options.SandboxArgument, rules: Rules, as_json: options.Json = False
) -> None:
    """Add allow rules."""
    with connect() as client:
        box = client.sandbox(sandbox)
        box.allow(*rules)
    _print_rules(box.info.network_policy, as_json)


@egress_command.command("revoke")
def revoke_rules(
    sandbox: options.SandboxArgument, rules: Rules, as_json: options.Json = False
) -> None:
    """Remove allow rules, and cut their open connections."""
    with connect() as client:
        box = client.sandbox(sandbox)
        box.revoke(*rules)
    _print_rules(box.info.network_policy, as_json)


@egress_command.command("set")
@including(given=options.policy_options)
def set_policy(
    sandbox: options.SandboxArgument, given: Keywords, as_json: options.Json = False
) -> None:
    """Replace the whole policy. With no option, deny everything."""
    with connect() as client:
        box = client.sandbox(sandbox)
        box.set_policy(**given)
    _print_rules(box.info.network_policy, as_json)


def _print_rules(policy: NetworkPolicy, as_json: bool) -> None:
    if as_json:
        print_json(policy)
        return
    if policy.name:
        say(f"It follows the policy {policy.name!r}.")
    if policy.effective_rules:
        show_table(
            policy.effective_rules,
            False,
            {
                "ACTION": lambda rule: rule.action,
                "RULE": lambda rule: rule.text,
                "GUARANTEE": lambda rule: rule.guarantee,
            },
        )
    if policy.allow_public:
        say("Any public destination is allowed, unless a rule denies it.")
    elif not policy.effective_rules:
        say("Everything is denied.")


@policy_command.command("create")
@including(rules=options.rule_options)
def create_policy(
    name: options.Name,
    rules: Keywords,
    description: Description = None,
    as_json: options.Json = False,
) -> None:
    """Create a named policy. The one named `default` applies where a create gives none."""
    with connect() as client:
        policy = client.policies.create(name, description=description or "", **rules)
    show(policy, as_json, policy.name)


@policy_command.command("update")
@including(rules=options.rule_options)
def update_policy(
    name: options.Name,
    rules: Keywords,
    deny_all: Annotated[bool, Option("--deny-all", help="Remove every rule.")] = False,
    description: Description = None,
    as_json: options.Json = False,
) -> None:
    """Replace a policy's rules, in every sandbox that follows it."""
    if (rules and deny_all) or not (rules or deny_all or description is not None):
        raise BadParameter("give new rules or --deny-all, or a --description")
    if deny_all:
        rules = {"allow": []}
    with connect() as client:
        policy = client.policies.update(name, description=description, **rules)
    show(policy, as_json, policy.name)


@policy_command.command("ls")
def list_policies(as_json: options.Json = False) -> None:
    """List named policies."""
    with connect() as client:
        policies = client.policies.list()
    show_table(
        policies,
        as_json,
        {
            "NAME": lambda policy: policy.name,
            "RULES": lambda policy: len(policy.network_policy.effective_rules),
            "PUBLIC": lambda policy: policy.network_policy.allow_public,
            "UPDATED": lambda policy: age(policy.update_time),
            "DESCRIPTION": lambda policy: policy.description,
        },
    )


@policy_command.command("inspect")
def inspect_policy(name: options.Name, as_json: options.Json = True) -> None:
    """Print a policy as JSON."""
    with connect() as client:
        print_json(client.policies.get(name))


@policy_command.command("rm")
def delete_policies(names: options.Names) -> int:
    """Delete policies that no sandbox follows."""
    return for_each(names, lambda client, name: client.policies.delete(name))
