"""Dockerfiles, from their text to the steps of a plan."""

import fnmatch
import stat
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh._build_inputs import read_dockerfile
from sandmesh_common.dockerfile.copies import Download, Inline, Repository
from sandmesh_common.dockerfile.errors import DockerfileError, Problems
from sandmesh_common.dockerfile.modes import changed_mode
from sandmesh_common.dockerfile.parser import MAX_INSTRUCTIONS, parse
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.dockerfile.runs import Mount
from sandmesh_common.dockerfile.scope import Config, HealthCheck
from sandmesh_common.dockerfile.stages import make_plan
from sandmesh_common.dockerfile.words import Variables
from sandmesh_common.errors import MAX_MESSAGE_BYTES

CLEAN = """\
# A comment.
FROM base AS app
ENV A=1 \\
    # Between continued lines.

    B="two words"
COPY --chown=user ["a b", "/c/"]
RUN echo "it's" $A
"""


def meaning(text):
    found = parse(text, problems := Problems())
    problems.raise_any()
    return [(each.line, each.keyword, each.flags, each.arguments) for each in found]


def planned(text, arguments={}, target="", secrets=(), **bases):  # noqa: B006
    plan = make_plan(text, arguments, target, secrets, {"base": Config(cwd="/home")} | bases)
    plan.problems.raise_any()
    return plan


def actions(text, **options):
    steps = planned(f"FROM base\n{text}", **options).stages[-1].steps
    return [step.action for step in steps if step.action]


def test_instructions_keep_their_lines_flags_and_arguments():
    assert meaning(CLEAN) == [
        (2, "FROM", {}, ("base", "AS", "app")),
        (3, "ENV", {}, ("A=1", 'B="two words"')),
        (7, "COPY", {"chown": ["user"]}, ("a b", "/c/")),
        (8, "RUN", {}, ('echo "it\'s" $A',)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("FROM", "from").replace("ENV", "Env").replace("RUN ", "run\t"),
        CLEAN.replace("base AS ", "base\xa0AS\xa0"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.replace("# A comment.", "# escape=`").replace("\\", "`"),
    ],
)
def test_a_dockerfile_reads_the_same_however_it_was_saved(text):
    assert meaning(text) == meaning(CLEAN)


def test_a_utf16_file_reads_the_same(tmp_path):
    (tmp_path / "dockerfile").write_text(CLEAN, encoding="utf-16")
    assert read_dockerfile(tmp_path / "Dockerfile") == CLEAN


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("RUNN true", "'RUNN' is not an instruction"),
        ("HEALTHCHECK true", "needs CMD"),
        ("HEALTHCHECK --interval=5 CMD true", "needs a duration"),
        ("onbuild FROM base", "cannot follow ONBUILD"),
        ("ONBUILD COPY one", "needs a source"),
        ("STOPSIGNAL SIGNONE", "not a signal"),
        ("VOLUME $UNSET", "is empty"),
        ("EXPOSE 80/http", "not a port"),
        ("RUN --mont=a true", "has no flag '--mont'; it has --mount"),
        ("RUN --mount=type=volume,target=/a true", "type is one of"),
        ("RUN --mount=target=/a,size=1m true", "no option 'size'"),
        ("RUN --mount=target=.. true", "other than '/'"),
        ("RUN --mount=type=secret,id=a,required true", "'a' is required"),
        ("RUN --mount=type=ssh,required=true true", "no SSH agent"),
        ("RUN --mount='target=/a true", "never closed"),
        ("RUN --network=bridge true", "--network is one of"),
        ("RUN --device=gpu,required true", "no devices"),
        ("RUN cat <<EOF", "never ends"),
        ("COPY one", "needs a source and a destination"),
        ("COPY --from=1 a b", "earlier stage"),
        ("COPY --from=later a b\nFROM base AS later\nCOPY --from=0 a b", "earlier stage"),
        ("COPY --chmod=888 a b", "needs a mode"),
        ("COPY --link=yes a b", "true or false"),
        ("COPY --chown=a --chown=b a b", "given twice"),
        ("COPY https://a.test/b c", "use ADD"),
        ("ADD --checksum=sha256:00 https://a.test/b c", "64 hex digits"),
        ("ADD --checksum=00 a b", "which is a URL"),
        ("ADD git@a.test:b.git c", "no SSH agent"),
        ("ENV A", "needs NAME=VALUE"),
        ('ENV A="open', "never closed"),
        ("ENV A=${B:?give B}", "B: give B"),
        ("SHELL bash -c", "JSON list"),
        ("CMD [1]", "only strings"),
        ("FROM --platform=linux/arm64 base", "only the platform"),
        ("FROM $UNSET", "is empty"),
        ("FROM ${A:1:2}", "one of :-"),
        ("WORKDIR", "needs an argument"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_line(line, why):
    with pytest.raises(DockerfileError, match=f"^Dockerfile line 3: .*{why}"):
        planned(f"FROM base\n\n{line}\n")


def test_all_mistakes_are_reported_in_one_message_that_fits():
    with pytest.raises(DockerfileError) as few:
        planned("FROM a b\nEXPOSE x\nRUN true\nCOPPY a b")
    assert [line.split(":")[0][-1] for line in str(few.value).splitlines()] == ["1", "2", "4"]
    with pytest.raises(DockerfileError, match=r"and \d+ more, on lines \d+, ") as many:
        planned("FROM base\n" + "ÉXPOSE\n" * 500)
    assert len(str(many.value).encode()) < MAX_MESSAGE_BYTES


def test_what_an_unread_image_could_put_right_is_not_yet_a_mistake():
    text = "FROM image\nENV A=${B:?}\nENV C=$D\nSTOPSIGNAL $A\nVOLUME $C\nRUN --mount=target=. a"
    assert planned(text).outside_names == {"image": 1}
    assert planned(text, image=Config(cwd="/a", env={"B": "9", "D": "/d"})).stages[0].config.volumes
    with pytest.raises(DockerfileError) as refused:
        planned(text, image=Config())
    assert len(str(refused.value).splitlines()) == 4


@pytest.mark.parametrize(
    "platform", ["linux/x86_64", "Linux/AMD64", "amd64", "linux/amd64/v2", "$BUILDPLATFORM"]
)
def test_each_spelling_of_the_platform_is_accepted(platform):
    assert planned(f"FROM --platform={platform} base").outside_names == {"base": 1}


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$A/${A}b", "1/1b"),
        ("'$A'\"$A\"\\$A", "$A1$A"),
        ("${EMPTY:-x}${EMPTY-y}${NONE:-$A}", "x1"),
        ("${A:+x}${NONE:+y}${EMPTY+z}", "xz"),
        ('"a\\"b\\n" $', 'a"b\\n $'),
        ("${F#*.} ${F##*.} ${F%.*} ${F%%.*} ${F%x}", "b.c c a.b a a.b.c"),
        ("${F/./-} ${F//./} ${F/.*/$A} ${F//?/x} ${F#\\*}", "a-b.c abc a1 xxxxx a.b.c"),
    ],
)
def test_variables_and_quotes_are_read_as_a_shell_would(word, value):
    assert Variables({"A": "1", "EMPTY": "", "F": "a.b.c"}).expand(word) == value


@settings(max_examples=150)
@given(st.text("ab", max_size=6), st.text("ab*?", max_size=5))
def test_trimming_takes_the_shortest_or_longest_match(value, pattern):
    cuts = range(len(value) + 1)
    tails = [value[cut:] for cut in cuts if fnmatch.fnmatch(value[:cut], pattern)] or [value]
    heads = [value[:cut] for cut in cuts if fnmatch.fnmatch(value[cut:], pattern)] or [value]
    expected = {"#": tails[0], "##": tails[-1], "%": heads[-1], "%%": heads[0]}
    variables = Variables({"V": value})
    assert {each: variables.expand(f"${{V{each}{pattern}}}") for each in expected} == expected


@pytest.mark.parametrize(
    "text",
    [
        "ARG A=xx\n" + "ARG A=$A$A\n" * 100 + "FROM base",
        f"FROM base\nARG A={'x' * 60_000}\nCOPY {'$A ' * 1000} /",
        f"FROM base\nARG A={'x' * 60_000}\nENV B=${{A//*y/z}}",
        "FROM base\n" + "RUN true\n" * MAX_INSTRUCTIONS,
        f"FROM base\nARG {' '.join(f'a{n}=' for n in range(8000))}\n" + "RUN true\n" * 1900,
    ],
    ids=["doubling", "repeating", "matching", "instructions", "environments"],
)
def test_a_short_file_cannot_take_memory_or_time_without_end(text):
    with pytest.raises(DockerfileError, match=r"longer than|more than"):
        planned(text)


@settings(max_examples=200)
@given(
    st.sampled_from(["RUN", "COPY", "ADD", "ENV", "ARG", "FROM", "ONBUILD", "HEALTHCHECK"]),
    st.lists(
        st.sampled_from(
            [*"\"'\\ \n=,[]{}$/a", "${A", "<<", "--mount=", "--from=", "http://", "type=secret"]
        ),
        max_size=8,
    ),
)
def test_any_text_gives_a_plan_or_mistakes_with_their_lines(keyword, pieces):
    text = f"FROM base\n{keyword} {''.join(pieces)}"
    plan = make_plan(text, {}, bases={"base": Config()})
    assert plan.stages
    assert all(2 <= line <= text.count("\n") + 1 for line, _ in plan.problems)


def test_only_the_stages_that_the_target_needs_are_planned():
    text = (
        "ARG TAG=1\nFROM tools:$TAG AS Maker\nFROM --platform=linux/arm64 unused AS idle\n"
        "FROM docker:latest AS mounted\nFROM scratch AS final\nCOPY --from=maker a b\n"
        "COPY --from=other a b\nRUN --mount=from=mounted,target=/a true\nFROM later"
    )
    plan = planned(text, {"TAG": "2"}, "final")
    assert [stage.name for stage in plan.stages] == ["maker", "mounted", "final"]
    assert plan.outside_names == {"tools:2": 2, "docker:latest": 4, "other": 7}


def test_the_later_of_an_argument_and_a_variable_counts_and_only_the_variable_stays():
    text = (
        "ARG GLOBAL=g\nFROM base AS parent\nENV A=env B=env C=env\nARG C=arg KEPT=k\nFROM parent\n"
        "ARG A=arg B GLOBAL GIVEN=${NEVER:?} D=$A TARGETARCH TARGETSTAGE\n"
        "ARG E=arg\nENV E=env\nRUN a"
    )
    stage = planned(text, {"GIVEN": "given", "UNDECLARED": "x"}).stages[-1]
    assert stage.config.env == dict.fromkeys("ABCE", "env")
    assert stage.steps[-1].action.env == {
        "A": "arg",
        "B": "env",
        "C": "env",
        "D": "arg",
        "E": "env",
        "KEPT": "k",
        "GLOBAL": "g",
        "GIVEN": "given",
        "TARGETARCH": "amd64",
        "TARGETSTAGE": "default",
    }


def test_instructions_change_the_defaults():
    text = (
        "FROM base\nENV OLD style value\nENV PATH=/x:$PATH\nWORKDIR /a\nWORKDIR ../b\n"
        'SHELL ["bash", "-c"]\nENTRYPOINT serve $PORT\nEXPOSE 8080:80 53/UDP $NONE\nLABEL "a b"=c\n'
        'USER 1:2\nVOLUME ["/b", "/a"]\nSTOPSIGNAL RTMIN+3\nONBUILD RUN <<A\nb\nA\n'
        "HEALTHCHECK --timeout=1m0.5s --retries=3 CMD curl $HOST"
    )
    base = Config(env={"PATH": "/bin"}, cmd=("inherited",), volumes=("/c",))
    assert planned(text, base=base).stages[0].config == Config(
        user="1:2",
        cwd="/b",
        env={"OLD": "style value", "PATH": "/x:/bin"},
        entrypoint=("bash", "-c", "serve $PORT"),
        shell=("bash", "-c"),
        labels={"a b": "c"},
        ports=("53/udp", "80/tcp"),
        volumes=("/a", "/b", "/c"),
        health_check=HealthCheck(("CMD-SHELL", "curl $HOST"), timeout_seconds=60.5, retries=3),
        stop_signal="RTMIN+3",
        on_build=("RUN <<A\nb\nA",),
    )


def test_triggers_run_once_at_the_start_of_the_next_stage():
    text = "FROM base AS tools\nFROM image AS child\nONBUILD RUN own\nRUN first\nFROM child"
    image = Config(on_build=("COPY --from=tools a b",))
    stages = planned(text, image=image).stages
    steps = [[(step.instruction.line, str(step.instruction)) for step in s.steps] for s in stages]
    assert steps == [
        [],
        [(2, "ONBUILD COPY --from=tools a b"), (3, "ONBUILD RUN own"), (4, "RUN first")],
        [(5, "ONBUILD RUN own")],
    ]
    assert stages[-1].config.on_build == ()
    with pytest.raises(DockerfileError, match="line 1: FROM cannot follow ONBUILD"):
        planned("FROM image", image=Config(on_build=("FROM other",)))


@pytest.mark.parametrize(
    ("text", "command"),
    [
        ("RUN <<END\n# kept\n\na \\\nEND", "# kept\n\na \\\n"),
        ("RUN <<-'END'\n\ta $B\n\tEND", "a $B\n"),
        ("RUN a << A && b 3<<-B\n1\nA\n\t2\nB", "a << A && b 3<<-B\n1\nA\n\t2\nB"),
        ("RUN echo '<<A' $((1 << 2)) <<< b", "echo '<<A' $((1 << 2)) <<< b"),
        ("RUN echo \\\\\nUSER root", "echo \\\\"),
        ("RUN -- --not-a-flag", "--not-a-flag"),
    ],
)
def test_a_command_gets_its_here_documents_as_the_shell_needs_them(text, command):
    assert [run.argv for run in actions(text)] == [("/bin/sh", "-c", command)]


def test_a_copy_takes_here_documents_urls_and_repositories():
    text = (
        'ARG V=1\nADD <<one <<"two" a https://a.test/b%20c?d https://a.test/e.git#v$V:f/ g/\n'
        "'$V' \\$V\none\n$V\ntwo"
    )
    [copy] = actions(text)
    assert (copy.destination, copy.to_folder) == ("/home/g", True)
    assert copy.sources == (
        "a",
        Download("https://a.test/b%20c?d", "b c", "", unpacks=False),
        Repository("https://a.test/e.git", "v1", "f", "", False, True),
        Inline("one", "'1' $V\n"),
        Inline("two", "$V\n"),
    )


def test_mounts_get_buildkits_defaults():
    flags = (
        "target=.",
        "type=cache,dst=$DIR,sharing=locked,uid=5,mode=0700",
        'type=tmpfs,"target=/a b",size=2M',
        "type=secret,id=key",
        "type=secret,id=key,env=KEY",
        "type=secret,id=absent",
        "type=ssh",
    )
    text = f"ARG DIR=/cache\nRUN {' '.join(f'--mount={flag}' for flag in flags)} true"
    assert actions(text, secrets=["key"])[0].mounts == (
        Mount("bind", "/home", id="."),
        Mount("cache", "/cache", read_only=False, id="/cache", mode=0o700, owner=(5, 0)),
        Mount("tmpfs", "/a b", read_only=False, id="/a b", size_bytes=2 << 20),
        Mount("secret", "/run/secrets/key", id="key", mode=0o400),
        Mount("secret", "", id="key", env="KEY", mode=0o400),
    )


@pytest.mark.parametrize("text", ["+x", "u=rwX,go=rX", "a-w,u+s", "g=u,o=", "ug+w-r,+t", "0640"])
def test_a_mode_is_changed_as_chmod_changes_it(text, tmp_path):
    (tmp_path / "folder").mkdir()
    for name, mode in (("folder", 0o700), ("plain", 0o644), ("program", 0o750)):
        (path := tmp_path / name).touch()
        path.chmod(mode)
        subprocess.run(["chmod", "--", text, path], check=True, umask=0)
        expected = stat.S_IMODE(path.stat().st_mode)
        assert changed_mode(mode, text, is_folder=path.is_dir()) == expected


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python", "docker.io/library/python:latest"),
        ("team/app:v1", "docker.io/team/app:v1"),
        ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
        (f"Example.com/a:v1@sha256:{'0' * 64}", f"example.com/a@sha256:{'0' * 64}"),
    ],
)
def test_a_reference_is_completed_as_docker_does(text, full):
    assert str(parse_reference(text)) == full


@pytest.mark.parametrize("text", ["", "-flag", "oci:/etc", "me:secret@host/a", "docker://a", "A"])
def test_a_reference_names_nothing_but_an_image_in_a_registry(text):
    with pytest.raises(ValueError, match="an image is named"):
        parse_reference(text)
