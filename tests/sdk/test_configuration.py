import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh import ConfigurationError
from sandmesh._config import Endpoint, resolve_config
from sandmesh.profile import Profile, load_profile, profile_path, save_profile

PROFILE = Profile("http://127.0.0.1:1", "http://127.0.0.1:2", "smk_local")


@pytest.fixture
def home(tmp_path):
    save_profile(PROFILE, tmp_path / "profile.toml")
    return {"SANDMESH_HOME": str(tmp_path)}


def test_a_profile_is_private_and_keeps_its_key_out_of_its_repr(tmp_path):
    path = save_profile(PROFILE, profile_path(tmp_path, {}))
    assert path == tmp_path / ".config/sandmesh/profile.toml"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert load_profile(path) == PROFILE
    assert "smk_" not in repr(PROFILE)


@given(st.text().map(str.strip))
def test_any_text_survives_a_profile(text):
    profile = Profile("url", "", text)
    assert Profile.from_toml(profile.to_toml()) == profile


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_profile_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = PROFILE.to_toml().replace("\n", "\r\n").replace("api_key", "API_KEY")
    (tmp_path / "p").write_bytes(text.encode(encoding))
    assert load_profile(tmp_path / "p") == PROFILE


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 2", "upgrade"),
        ('url = "x"', "'api_key' is missing"),
        ('url = "x"\napikey = "y"', "'apikey' is not one"),
        ("url = ", "line 1|end of document"),
    ],
)
def test_a_bad_profile_is_refused_with_its_cause(tmp_path, text, cause):
    (tmp_path / "p").write_text(text)
    with pytest.raises(ConfigurationError, match=cause):
        load_profile(tmp_path / "p")


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ((None, None), {}, (1, "smk_local")),
        ((None, None), {"SANDMESH_API_KEY": " env\r"}, (1, "env")),
        ((None, None), {"SANDMESH_URL": "127.0.0.1:3", "SANDMESH_API_KEY": "env"}, (3, "env")),
        (("127.0.0.1:4", "arg"), {"SANDMESH_URL": "x", "SANDMESH_API_KEY": "env"}, (4, "arg")),
        (("http://127.0.0.1:1/", None), {}, (1, "smk_local")),
    ],
)
def test_arguments_beat_variables_which_beat_the_profile(home, arguments, variables, expected):
    config = resolve_config(*arguments, home | variables)
    assert (config.endpoint.port, config.api_key) == expected


def test_the_profiles_key_is_never_sent_to_another_stack(home):
    assert resolve_config("http://127.0.0.1:9", None, home).api_key == ""


def test_an_empty_key_does_not_fall_back_to_another(home):
    assert resolve_config(None, "", home | {"SANDMESH_API_KEY": "env"}).api_key == ""


@pytest.mark.parametrize(
    ("url", "origin", "is_local"),
    [
        (" HTTP://LocalHost:7070/ ", "http://localhost:7070", True),
        ("127.0.0.2:1", "http://127.0.0.2:1", True),
        ("http://[::1]:7071/v1/sessions/x", "http://[::1]:7071", True),
        ("https://sandmesh.example", "https://sandmesh.example:443", False),
        ("localhost.example", "http://localhost.example:80", False),
    ],
)
def test_urls_are_read_as_typed(url, origin, is_local):
    endpoint = Endpoint.parse(url, "url")
    assert (endpoint.url, endpoint.is_local) == (origin, is_local)


@pytest.mark.parametrize(
    "url", ["", "ftp://x", "http://x:99999", "http://me:hunter2@x", "http://["]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(ConfigurationError, match=r"^SANDMESH_URL is not a URL such as \S+$"):
        Endpoint.parse(url, "SANDMESH_URL")


@pytest.mark.parametrize("url", [None, "https://127.0.0.1:1", "http://127.0.0.1:1"])
def test_a_profile_with_tls_says_what_to_trust_for_its_own_stack_alone(tmp_path, url):
    secure = Profile("https://127.0.0.1:1", "https://127.0.0.1:2", "smk_local", "box.lan", "PEM")
    assert load_profile(save_profile(secure, tmp_path / "profile.toml")) == secure
    home = {"SANDMESH_HOME": str(tmp_path)}
    own, other = resolve_config(url, "key", home), resolve_config("https://a.test", "key", home)
    assert (own.endpoint.url, own.data_endpoint.url) == (secure.url, secure.data_url)
    assert (own.roots, own.endpoint.tls_name, own.data_endpoint.tls_name) == (
        b"PEM",
        *["box.lan"] * 2,
    )
    assert (other.roots, other.endpoint.tls_name, other.data_endpoint) == (None, "", None)


def test_a_broken_profile_does_not_stop_a_client_that_needs_none(tmp_path):
    (tmp_path / "profile.toml").write_text("url = ")
    assert resolve_config("a.test", "key", {"SANDMESH_HOME": str(tmp_path)}).api_key == "key"
