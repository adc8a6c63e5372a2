"""Harbor's own E2B environment, unmodified, on a task that it builds from a Dockerfile."""

import json

import pytest

from tests.e2b.leftovers import deleting_what_is_built
from tests.e2b.sdk_process import e2b_variables
from tests.frameworks.environment import Environment
from tests.support.debian_images import SLIM
from tests.templates.images import Image, entry, tar_of
from tests.templates.registry import serve_registry

pytestmark = pytest.mark.slow

TASK = {
    "instruction.md": "Write the sum of the numbers in numbers.txt to sum.txt.",
    "task.toml": 'version = "1.0"\n[environment]\ncpus = 1\nmemory_mb = 512\n',
    "environment/Dockerfile": """\
FROM {image}
ARG COUNT=100
ENV APP=/app PATH=/opt/tools:$PATH
WORKDIR /app
COPY --chmod=755 tools/ /opt/tools/
RUN seq $COUNT > numbers.txt
""",
    "environment/tools/add": "#!/bin/sh\nawk '{ sum += $1 } END { print sum }' \"$@\"\n",
    "solution/solve.sh": '#!/bin/bash\nadd numbers.txt > "$APP/sum.txt"\n',
    "tests/test.sh": """\
#!/bin/bash
[ "$(cat /app/sum.txt) $(whoami) [$COUNT]" = "5050 root []" ]
echo $((1 - $?)) > /logs/verifier/reward.txt
""",
}


def test_the_oracle_solves_a_task_with_a_dockerfile(stack, client, tmp_path):
    harbor = Environment("harbor", tmp_path, e2b_variables(stack))
    # Harbor has no way to give a registry's login.
    with serve_registry(tmp_path, is_open=True) as registry, deleting_what_is_built(stack, client):
        # It lacks sudo and more, and has nowhere to install them from.
        layers = [SLIM.layer().read_bytes(), tar_of([entry("etc/apt/sources.list")])]
        image = registry.push("debian", "slim", Image(layers))
        for name, text in TASK.items():
            (path := tmp_path / "task" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text.replace("{image}", image))
        output = harbor.run("harbor", "run", "-p", "task", "-a", "oracle", "-e", "e2b")
    [result] = (json.loads(path.read_text()) for path in tmp_path.glob("jobs/*/*/result.json"))
    assert result["exception_info"] is None, (result["exception_info"], output)
    assert result["verifier_result"]["rewards"] == {"reward": 1.0}
    assert not list(client.list(labels={"environment_name": "task"}))
