"""Tasks for `inspect eval`, whose model is `mockllm`."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import CORRECT, INCORRECT, Score, accuracy, scorer
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash
from inspect_ai.util import SandboxEnvironmentSpec, sandbox

from sandmesh.providers.inspect import SandmeshConfig


def model_that_runs(command):
    def answer(messages, *_):
        if messages[-1].role == "tool":
            return ModelOutput.from_content("mockllm", "done")
        return ModelOutput.for_tool_call("mockllm", "bash", {"command": command})

    return get_model("mockllm/model", custom_outputs=answer)


@scorer(metrics=[accuracy()])
def wrote_the_target():
    async def score(state, target):
        answer = (await sandbox().read_file("answer")).strip()
        return Score(value=CORRECT if answer == target.text else INCORRECT, answer=answer)

    return score


def running(command, samples, default=None):
    return Task(
        dataset=samples,
        solver=[use_tools(bash()), generate()],
        scorer=wrote_the_target(),
        model=model_that_runs(command),
        sandbox=default,
    )


@task
def each_kind(folder):
    """Each sample has a kind of configuration, and says what it sees and reaches."""
    allowing = SandmeshConfig(template="base", allow=["allowed.test"])
    compose = ("sandmesh", f"{folder}/compose.yaml")
    samples = {
        "plain": ("sandmesh", "user /home/user nothing"),
        "object": (SandboxEnvironmentSpec("sandmesh", allowing), "user /home/user reached"),
        "red": (compose, "root /srv/red nothing"),
        "blue": (compose, "root /srv/blue nothing"),
    }
    look = """
        reach=$(curl -fsm 60 -o /dev/null https://allowed.test/ && echo reached || echo nothing)
        echo $(whoami) $PWD $reach $(cat given) > answer
    """
    dataset = [
        Sample(
            "Look around.",
            id=name,
            target=f"{target} {name}",
            sandbox=spec,
            files={"given": name},
            metadata={"colour": name},
        )
        for name, (spec, target) in samples.items()
    ]
    return running(look, dataset)


@task
def one_command(command):
    config = SandmeshConfig(expiry_seconds=20)
    samples = [Sample("Go.", id=number, target="done") for number in (1, 2)]
    return running(command, samples, SandboxEnvironmentSpec("sandmesh", config))
