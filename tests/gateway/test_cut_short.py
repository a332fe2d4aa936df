"""A reload never leaves the gateway more open by accident."""

from pathlib import Path

import pytest

from keepgate.config.load import parse_file
from keepgate.config.reload_checks import ValidConfig, check_reload
from keepgate.config.rewrite import edit_config
from keepgate.core.errors import ConfigError
from support.gateway import Gateway, eventually, own

KEY = "0123456789abcdef" * 2
CASCADE = """\
policy:
  low: 0.5
  high: 0.85
cloud:
  url: http://127.0.0.1:9/v1/predict
  spend:
    per_call: 0.01
    limit: 10
  max_per_second: 25
"""
SERVER = """\
server:
  keys:
    - {file: app.key, rights: [predict, admin]}
  allowed_hosts:
    - gate.example.org
"""


def named(sections, *names):
    body = "".join(f"    {line}\n" for line in sections.splitlines())
    return "cascades:\n" + "".join(f"  {name}:\n{body}" for name in names)


def parsed(text):
    return ValidConfig(
        text.encode(), parse_file(text.encode(), Path("keepgate.yaml")).shared.server
    )


NAMED = named(CASCADE, "doors", "lights")
FILES = {
    "flat": CASCADE + SERVER,
    "flat, server first": SERVER + CASCADE,
    "named": NAMED + SERVER,
    "named, server first": SERVER + NAMED,
    "no keys, Windows line ends": CASCADE.replace("\n", "\r\n"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_no_cut_at_any_byte_changes_what_is_in_force(name):
    whole, refused = parsed(FILES[name]), 0
    for length in range(len(FILES[name])):
        try:
            cut = parsed(FILES[name][:length])
        except ConfigError:
            continue
        try:
            check_reload(whole, cut)
        except ConfigError:
            refused += 1
        else:
            assert cut.content.strip() == whole.content.strip(), FILES[name][:length]
    assert refused > 5


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        (CASCADE, CASCADE.replace("0.85", "0.9").partition("  spend")[0], "cloud.spend"),
        (CASCADE, CASCADE.partition("  spend")[0] + "  retries: 1\n", "cloud.spend"),
        (CASCADE + "guard:\n  limit: 0.1\n", CASCADE, "guard"),
        (CASCADE + "autopilot: {budget: 0.1}\n", CASCADE, "autopilot"),
        (CASCADE + "ledger: {max_size: 90GB}\n", CASCADE, "ledger"),
        (NAMED, named(CASCADE.replace("0.85", "0.9"), "doors"), "cascades.lights"),
    ],
)
def test_a_file_both_edited_and_cut_is_refused_until_it_is_marked_whole(old, new, lost):
    with pytest.raises(ConfigError, match=f"cut short, at {lost};.*# end"):
        check_reload(parsed(old), parsed(new))
    for mark in ("# end\n", "#END", "  # End \r\n\r\n"):
        check_reload(parsed(old), parsed(new + mark))


ONE_KEY = CASCADE + SERVER.partition("  allowed_hosts")[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (CASCADE, CASCADE.replace("25", "2")),
        (CASCADE, CASCADE.replace("  spend:\n    per_call: 0.01\n    limit: 10\n", "")),
        (CASCADE, CASCADE.replace("max_per_second: 25", "max_share: 0.1")),
        (CASCADE, NAMED),
        (NAMED, named(CASCADE, "lights")),
        (NAMED, named(CASCADE, "doors", "windows")),
        (CASCADE, '{"policy": {"high": 0.5}}'),
        (CASCADE + "  retries: 1\n", CASCADE),
        (CASCADE + "  retries: 1\n", CASCADE.rstrip()),
        (CASCADE + "audit:\n  rate: 0.1\n", CASCADE.replace("0.85", "0.9")),
        (CASCADE + "guard:\n  limit: 0.1\n  action: alert\n", CASCADE + "guard:\n  limit: 0.1\n"),
        (CASCADE + "# a remark\n", CASCADE),
        (ONE_KEY + "    - {env: LEAKED, rights: [admin]}\n", ONE_KEY),
        (CASCADE + SERVER, CASCADE + "server:\n  allow_unauthenticated: true\n# end"),
    ],
)
def test_edits_that_were_meant_apply(old, new):
    check_reload(parsed(old), parsed(new))


@pytest.mark.parametrize("rest", ["# end\n", "server:\n  keys: []\n"])
def test_only_allow_unauthenticated_removes_the_last_key(rest):
    with pytest.raises(ConfigError, match="every API key would be switched off"):
        check_reload(parsed(CASCADE + SERVER), parsed(CASCADE + rest))


def test_a_file_that_keepgate_shortened_applies():
    old = "policy:\n  high: 0.8\n  high_by_class:\n    cat: 0.9\n    dog: 0.9\n"
    new = edit_config(old.encode(), Path("k.yaml"), {("policy", "high_by_class"): {}})
    check_reload(parsed(old), parsed(new.decode()))


POLICY = "policy:\n  low: 0.5\n  high: 0.85\n"


@pytest.mark.slow
@pytest.mark.parametrize("sections", [POLICY, named(POLICY, "edge")], ids=["flat", "named"])
def test_a_running_gateway_keeps_its_key_through_damage(tmp_path, sections):
    def status(key):
        headers = {"authorization": f"Bearer {key}"}
        return gateway.http.post("/v1/predict", json=own("a", 0.9), headers=headers).status_code

    (key_file := tmp_path / "app.key").write_text(KEY)
    # The flag lets a gateway start without keys. It does not say that these may go.
    with Gateway(tmp_path, sections + SERVER, arguments=["--allow-unauthenticated"]) as gateway:
        key_file.write_text("")
        eventually(lambda: "fewer than 16 characters" in gateway.log)
        assert (status(KEY), status("x")) == (200, 401)

        key_file.write_text(KEY)
        gateway.config.write_text(sections)
        eventually(lambda: "every API key would be switched off" in gateway.log)
        assert (status(KEY), status("x")) == (200, 401)

        gateway.config.write_text(sections + "server:\n  allow_unauthenticated: true\n# end\n")
        eventually(lambda: status("x") == 200)
