import re
from pathlib import Path

import pytest

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings, load_declared, load_settings, unknown_variables
from sandmesh_common.settings.services import GatewayServiceSettings
from scripts import generate_settings

CLEAN = 'log_level = "debug"\negress_dns = "192.0.2.1:53"\nworker_sandboxes = 7\n'


@pytest.fixture
def load(tmp_path):
    def load(content: str | bytes, **variables: str):
        raw = content.encode() if isinstance(content, str) else content
        (tmp_path / "sandmesh.toml").write_bytes(raw)
        return load_settings({"SANDMESH_HOME": str(tmp_path), **variables})

    return load


def test_a_variable_beats_the_file_which_beats_the_default(load):
    settings = load(CLEAN, SANDMESH_WORKER_SANDBOXES="9", SANDMESH_LOG_LEVEL=" ")
    assert (settings.worker_sandboxes, settings.log_level) == (9, "debug")
    assert settings.listen == "127.0.0.1:7070"


def test_a_variable_that_was_filled_from_a_saved_file_reads_like_a_clean_one(load):
    url = "postgresql://user:password@host/database"
    assert load("", SANDMESH_DATABASE_URL=f"\ufeff{url}\r\n").database_url == url


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.upper(),
        CLEAN.replace("_", "-"),
        CLEAN.replace("7", '" 7 "').replace("debug", " debug "),
        CLEAN.replace("log_level", "SANDMESH_LOG_LEVEL"),
        CLEAN + 'cache = ""\nlisten = " "',
        'log.level = "debug"\n[egress]\ndns = ["192.0.2.1:53"]\n[worker]\nsandboxes = 7',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('egres_dns = "192.0.2.1"', "no such setting; did you mean 'egress_dns'?"),
        ("worker_sandboxes = 0", "'worker_sandboxes' in "),
        ("worker_sandboxes = true", "is not true or false"),
        ("log_level = debug", "is not valid TOML: Invalid value (at line 1"),
        ('log_level =\xa0"debug"', "column 12); replace the no-break space there"),
        ("\nlog_level = \u201cdebug\u201d", "replace the left double quotation mark there"),
        ('log_level = "info"\nLOG-LEVEL = "debug"', "gives 'log_level' twice"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        ('cache = "a\\u0000b"', "'cache' in "),
    ],
)
def test_a_mistake_in_the_file_is_named(load, content, message):
    with pytest.raises(StartupError, match=re.escape(message)):
        load(content)


def test_a_relative_path_in_the_file_starts_from_the_file(load, tmp_path):
    assert load('egress_extra_ca = "roots.pem"').egress_extra_ca == tmp_path / "roots.pem"


def test_a_service_ignores_another_services_settings_but_not_an_unknown_key(tmp_path):
    variables = {"SANDMESH_HOME": str(tmp_path), "SANDMESH_POOL_SIZE": "many"}
    (tmp_path / "sandmesh.toml").write_text(CLEAN + 'store_secret_key = "hunter2"')
    settings = load_declared(GatewayServiceSettings, variables)
    assert settings.model_dump(exclude_unset=True) == {"home": tmp_path, "log_level": "debug"}

    (tmp_path / "sandmesh.toml").write_text("pool_sise = 1")
    with pytest.raises(StartupError, match="did you mean 'pool_size'"):
        load_declared(GatewayServiceSettings, variables)


def test_a_list_in_a_variable_has_commas(load):
    settings = load("", SANDMESH_EGRESS_DNS="192.0.2.1, [2001:db8::1]:5353")
    assert settings.egress_dns == ("192.0.2.1", "[2001:db8::1]:5353")


@pytest.mark.parametrize("name", ["SANDMESH_DATABASE_URL", "SANDMESH_STORE_SECRET_KEY"])
def test_a_bad_secret_is_named_and_not_shown(load, name):
    with pytest.raises(StartupError, match=f"^{name}: must") as raised:
        load("", **{name: "hunter2 hunter2"})
    assert "hunter2" not in str(raised.value)


def test_only_the_given_variables_are_read(load, monkeypatch):
    monkeypatch.setenv("SANDMESH_POOL_SIZE", "9")
    assert load("", sandmesh_pool_size="8").pool_size == Settings().pool_size == 2


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(StartupError, match="cannot read the settings file"):
        load_settings({"SANDMESH_CONFIG": str(tmp_path / "absent.toml")})


def test_the_clients_variables_are_not_taken_for_misspelt_settings():
    names = ("URL", "DATA_URL", "API_KEY", "CONFIG", "HOME", "LISTN")
    variables = {f"SANDMESH_{name}": "x" for name in names}
    assert unknown_variables(variables) == {"SANDMESH_LISTN": "SANDMESH_LISTEN"}


def test_every_setting_is_described_in_the_current_docs():
    assert [name for name, field in Settings.model_fields.items() if not field.description] == []
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == generate_settings.render(), "run python -m scripts.generate_settings"
