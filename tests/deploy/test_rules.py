import re

from support.deploy import DEPLOY, ROOT, output_of, program, read_yaml

[GROUP] = read_yaml(DEPLOY / "prometheus/alerts.yml")["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"]}
CASES = ROOT / "tests/deploy/alert_cases.yml"


def test_the_rules_pass_their_promtool_cases():
    output_of(program("promtool"), "test", "rules", CASES, CASES.with_name("fleet_cases.yml"))


def test_every_alert_has_a_silent_case_and_a_firing_one():
    checks = [check for case in read_yaml(CASES)["tests"] for check in case["promql_expr_test"]]
    seen = {(re.search(r"Keepgate\w+", c["expr"])[0], bool(c["exp_samples"])) for c in checks}
    assert seen == {(name, firing) for name in ALERTS for firing in (False, True)}


def test_every_alert_links_to_its_runbook_entry():
    entries = re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    links = [rule["annotations"]["runbook_url"] for rule in ALERTS.values()]
    assert entries == list(ALERTS)
    assert links == [f"docs/runbook.md#{entry.lower()}" for entry in entries]
