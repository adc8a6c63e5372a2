"""The unmodified SDKs against a real stack. The steps and their checks are in `scenarios.py`."""

from contextlib import closing
from itertools import product

import pytest

from tests.e2b.sdk_process import VERSIONS, Sdk, run_program


@pytest.fixture(scope="class", params=list(product(VERSIONS, ("sync", "async"))), ids="-".join)
def sdk(variables, request):
    with closing(Sdk(variables, *request.param)) as running:
        yield running


class TestEachPythonSdk:
    @pytest.mark.parametrize(
        "scenario",
        [
            "a_sandbox_is_described_listed_and_given_more_time",
            "metrics_are_measured",
            "network_rules_are_set_and_replaced",
            "a_command_gives_its_output_and_its_status",
            "a_background_command_is_listed_fed_rejoined_and_killed",
            "a_timeout_ends_the_command_too",
            "a_terminal_takes_keys_and_a_new_size",
            "files_are_written_and_read_in_every_form",
            "entries_are_made_listed_moved_and_removed",
            "a_watch_reports_changes",
            "a_signed_url_opens_one_file_for_one_purpose",
            "what_is_unsupported_says_so",
            "a_pause_keeps_memory_for_forks_snapshots_and_a_connect",
        ],
    )
    def test_that(self, sdk, scenario):
        sdk.play(scenario)


@pytest.mark.slow
def test_a_timeout_can_pause_and_use_can_resume(variables):
    with closing(Sdk(variables, VERSIONS[-1], "sync")) as current:
        current.play("a_timeout_can_pause_and_use_can_resume")


@pytest.mark.slow
def test_a_disk_boots_without_its_memory(variables):
    with closing(Sdk(variables, VERSIONS[-1], "sync")) as current:
        current.play("a_disk_boots_without_its_memory")


def test_the_npm_package_runs_commands_and_moves_files(variables):
    run_program(variables, "smoke.cjs")
