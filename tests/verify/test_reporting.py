"""What a check's ending becomes, and how arguments are read."""

from types import SimpleNamespace

import pytest

from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.verify.boundaries.named_sites import parse_site
from sandmesh_checks.verify.cli import main
from sandmesh_checks.verify.report import Report, print_report
from sandmesh_checks.verify.runner import MAX_DETAIL_CHARACTERS, run_check
from sandmesh_checks.verify.subject import Check
from sandmesh_common.host.findings import Finding


def result_of(run):
    return run_check(Check("name", "claim", "control", run), SimpleNamespace(worker=None))


def test_a_failed_control_or_a_crash_is_a_failure():
    dead = result_of(lambda _: control(False, "the network is dead"))
    assert (dead.outcome, "nothing is proved" in dead.detail) == ("failed", True)
    assert result_of(lambda _: int("from the guest")).outcome == "failed"


def test_a_guests_words_are_bounded_and_harmless_in_the_table(capsys):
    result = result_of(lambda _: expect(False, "\033[2J\nvm 9 passed" * 1000))
    print_report(Report("host", boundaries={"vm": [result]}), as_json=False)
    printed = capsys.readouterr().out
    assert len(result.detail) == MAX_DETAIL_CHARACTERS
    assert "\033" not in printed
    assert "\nvm 9 passed" not in printed


def test_a_worker_that_could_not_be_checked_fails_the_run():
    report = Report("deployed", boundaries={"vm": [result_of(lambda _: None)]})
    assert report.passed
    report.errors.append("worker wrk_1 could not be checked")
    assert not report.passed


def test_a_vulnerable_kernel_fails_the_run_and_advice_does_not(capsys):
    report = Report("host", boundaries={"vm": [result_of(lambda _: None)]})
    report.host.append(Finding("smt", "warning", "SMT is on", "turn it off"))
    assert report.passed
    report.host.append(Finding("kernel", "failed", "it has a flaw", "update it"))
    assert not report.passed
    print_report(report, as_json=False)
    printed = capsys.readouterr().out
    assert "warning  smt       SMT is on; turn it off" in printed
    assert "Failed:\n  host kernel: it has a flaw; update it" in printed


def test_a_site_is_read_as_people_type_it():
    assert parse_site(" Allowed.Test.\r\n") == "https://allowed.test"
    assert parse_site("HTTP://bücher.test:80/A?b#c") == "http://xn--bcher-kva.test/A?b"


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ("--allowed-site a.test --blocked-site b.test", "need --deployed"),
        ("--deployed --allowed-site a.test", "give both"),
        ("--deployed --only nothing", "choose from vm, network"),
        ("--deployed --allowed-site 203.0.113.10", "by name"),
        ("--deployed --allowed-site *.a.test", "by name"),
        ("--deployed --allowed-site file:///a.test", "by name"),
        ("--deployed --allowed-site a.test:8080", "port 80 or 443"),
    ],
)
def test_a_mistaken_argument_is_named(capsys, arguments, advice):
    with pytest.raises(SystemExit) as ending:
        main(["verify", *arguments.split()])
    assert (ending.value.code, advice in capsys.readouterr().err) == (2, True)
