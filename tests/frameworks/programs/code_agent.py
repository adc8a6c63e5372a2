"""A smolagents `CodeAgent` with its E2B executor. A script takes the model's place."""

import PIL.Image
from smolagents import ChatMessage, CodeAgent, Model, tool

STEPS = [
    "print(double(len(names)))\nundefined",
    "import numpy, PIL.Image\nnoise = numpy.random.default_rng(0).integers(0, 255, (400, 400, 3))",
    "final_answer({'image': PIL.Image.fromarray(noise.astype('uint8')), 'first': names[0]})",
]


class FakeModel(Model):
    def generate(self, messages, **options):
        return ChatMessage(role="assistant", content=f"<code>\n{STEPS.pop(0)}\n</code>")


@tool
def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


with CodeAgent([double], FakeModel(), executor_type="e2b", verbosity_level=0) as agent:
    answer = agent.run("Draw noise.", additional_args={"names": ["é", "b"]})
    failed = str(agent.memory.steps[1].error)
    assert failed.startswith("4\n"), failed
    assert "NameError" in failed
    assert (answer["first"], answer["image"].size) == ("é", (400, 400))
    image = agent.python_executor("PIL.Image.new('RGB', (3, 2))").output
    assert isinstance(image, PIL.Image.Image)
    sandbox = agent.python_executor.sandbox
assert not sandbox.is_running()
print("passed")
