"""`sandmesh bench`. No test here asserts a time."""

import json
import os
import subprocess
import sys

import pytest

from sandmesh.cli import main
from sandmesh_bench.figures import Row, Series, Target

QUICK = "services,pool,empty,burst,true,resume,cold,streams,help"


def bench(*options, **env):
    argv = [sys.executable, "-m", "sandmesh", "bench", *options]
    return subprocess.run(argv, capture_output=True, text=True, env=os.environ | env)


@pytest.mark.slow
def test_a_small_run_measures_each_chosen_row_beside_its_floor():
    ran = bench("--json", "--only", QUICK, "--rounds=1", "--sandboxes=2", "--stream-mib=1")
    # Its stack fails the run if `down` leaves anything.
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert result["driver"]["name"] in ("firecracker", "qemu")
    assert "cores of" in result["host"]["hardware"]
    rows = {row["name"]: row for row in result["rows"]}
    parts = {"output", "upload", "download", "true-cpu"}
    assert set(rows) == set(QUICK.split(",")) - {"streams"} | parts
    assert {"gateway's Envoy", "egress's Envoy"} < set(rows.pop("services")["measured"]["stages"])
    for row in rows.values():
        assert row["floors"][0]["samples"]
        assert row["own_ms"] is not None
        assert min(row["measured"]["median"], row["measured"]["p95"]) > 0
    assert {"create", "in the worker: policy"} < set(rows["pool"]["measured"]["stages"])
    assert [floor["median"] > 0 for floor in rows["true"]["floors"]] == [True, True]
    assert rows["burst"]["targets"][0]["met"]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_parking_forking_and_building_take_the_room_of_what_changed():
    chosen = "working,memory,changes,template,write,uploads"
    ran = bench("--json", "--only", chosen, "--rounds=1", "--data-mib=400")
    assert ran.returncode == 0, ran.stderr
    rows = {row["name"]: row for row in json.loads(ran.stdout)["rows"]}
    assert all(row["measured"]["median"] > 0 for row in rows.values())
    for name in ("working-room", "template", "uploads"):
        assert rows[name]["targets"][0]["met"], rows[name]


@pytest.mark.slow
def test_a_rollback_is_measured_beside_a_wake():
    ran = bench("--json", "--only", "rollback", "--rounds=1")
    assert ran.returncode == 0, ran.stderr
    (row,) = json.loads(ran.stdout)["rows"]
    assert "in the worker: greeting" in row["measured"]["stages"]
    assert row["floors"][0]["median"] > 0


@pytest.mark.slow
def test_a_create_from_docker_is_measured_beside_three_floors():
    ran = bench("--json", "--only", "docker", "--rounds=1")
    assert ran.returncode == 0, ran.stderr
    (row,) = json.loads(ran.stdout)["rows"]
    assert [floor["median"] > 0 for floor in row["floors"]] == [True] * 3


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_shell_call_a_cell_and_a_first_result_are_each_measured_beside_a_floor():
    ran = bench("--json", "--only", "shell,cell,e2b-cell", "--rounds=1")
    assert ran.returncode == 0, ran.stderr
    rows = json.loads(ran.stdout)["rows"]
    assert [row["name"] for row in rows] == ["shell", "cell", "first-result", "e2b-cell"]
    assert all(row["floors"][0]["median"] > 0 for row in rows)


def test_a_host_with_no_guest_is_told_what_to_do(tmp_path):
    ran = bench("--only", "pool", SANDMESH_CACHE=str(tmp_path))
    assert ran.returncode == 1
    assert "sandmesh up" in ran.stdout


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (["--only", "pool,pol"], "'pol' is not one of"),
        (["--only", ""], "is not one of"),
        (["--rounds", "0"], "from 1 to"),
        (["--sandboxes", "many"], "from 1 to"),
    ],
)
def test_a_bad_option_is_refused_before_anything_starts(capsys, options, advice):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *options])
    assert advice in capsys.readouterr().err


def test_a_row_gives_its_spread_and_says_which_targets_it_misses():
    series = Series("A call")
    for number in range(1, 102):
        series.add(number, {"half": number / 2})
    targets = [Target("the time", 51, 50), Target("the rate", 51, 50, at_least=True)]
    row = Row("call", series, targets=targets)
    told = row.to_json()
    assert (told["measured"]["median"], told["measured"]["p95"]) == (51, 96)
    assert told["measured"]["stages"] == {"half": {"median": 25.5, "p95": 48}}
    assert Series("A rate", "MiB/s", series.samples).to_json()["p95"] == 6
    assert [target["met"] for target in told["targets"]] == [False, True]
    assert "MISSED: the time is 51.0; at most 50" in str(row)
