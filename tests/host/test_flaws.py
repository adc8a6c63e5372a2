"""What is said of a kernel, from the strings by which distributions name theirs."""

import re
from datetime import date
from pathlib import Path

import pytest
from structlog.testing import capture_logs

from sandmesh_common.errors import StartupError
from sandmesh_common.host.fitness import require_fit_host, review_host
from sandmesh_common.host.flaws import FLAWS, TABLE_DATE, Verdict, assess, check_flaws
from sandmesh_common.host.kernel import running_kernel
from sandmesh_common.settings import Settings
from sandmesh_local.stack.layout import freeze_settings
from tests.host.trees import DEBIAN_12_FIXED, DEBIAN_12_OLD, INTEL, UBUNTU_RECENT, fake_host, kernel

VULNERABLE, FIXED, UNKNOWN = Verdict.VULNERABLE, Verdict.FIXED, Verdict.UNKNOWN
BY_ID = {flaw.id: flaw for flaw in FLAWS}
LIVE_PATCH = "sys/kernel/livepatch/patch_1/enabled"
AMD = {
    f"{INTEL}/ept": None,
    f"{INTEL}/nested": None,
    "sys/module/kvm_amd/parameters/npt": "Y",
    "sys/module/kvm_amd/parameters/nested": "1",
}


def verdict_on(root, flaw, files):
    return assess(BY_ID[flaw], running_kernel(fake_host(root, files), TABLE_DATE))


def ubuntu_hwe(day):
    banner = f"#29~24.04.1-Ubuntu SMP PREEMPT_DYNAMIC {day} 16:52:50 UTC 2026"[:64]
    return kernel("6.14.0-29-generic", banner, "Ubuntu 6.14.0-29.29~24.04.1-generic 6.14.8")


@pytest.mark.parametrize(
    ("files", "verdict"),
    [
        # Upstream's own.
        (kernel("6.12.112"), VULNERABLE),
        (kernel("6.12.113"), FIXED),
        (kernel("7.1.13"), VULNERABLE),
        (kernel("7.3.0"), FIXED),
        (kernel("8.0.1"), FIXED),
        (kernel("7.3.0-rc6"), UNKNOWN),
        (kernel("7.4.0-rc1"), FIXED),
        # The upstream version is not in the release.
        (DEBIAN_12_FIXED, FIXED),
        (DEBIAN_12_OLD, VULNERABLE),
        (kernel("6.1.0-54-amd64", "#1 SMP Debian 6.1.187-2 (2026-10-09)"), UNKNOWN),
        (kernel("6.12.113+deb13-amd64", "#1 SMP Debian 6.12.113-1 (2026-10-15)"), FIXED),
        (
            kernel("5.15.0-200-generic", "#210-Ubuntu", "Ubuntu 5.15.0-200.210-generic 5.15.223"),
            FIXED,
        ),
        (UBUNTU_RECENT, UNKNOWN),
        # Built before a fix existed, or on that day.
        (kernel("6.8.0-45-generic", "#45-Ubuntu SMP Fri Aug 30 12:02:04 UTC 2024"), VULNERABLE),
        (kernel("6.8.12-4-pve", "#1 SMP PMX 6.8.12-4 (2024-11-06T15:04Z)"), VULNERABLE),
        (kernel("7.2.9-arch1-1", "#1 SMP Tue, 06 Oct 2026 18:00:00 +0000"), VULNERABLE),
        (kernel("7.2.9-arch2-1", "#1 SMP Wed, 07 Oct 2026 23:00:00 +0000"), UNKNOWN),
        # The year is cut off.
        (ubuntu_hwe("Thu Oct 16"), VULNERABLE),
        (ubuntu_hwe("Fri Oct 16"), UNKNOWN),
        # Dates that a reproducible build made up, and ones that are no dates.
        (kernel("6.12.90-custom", "#1 SMP Tue Jan  1 00:00:00 UTC 1980"), UNKNOWN),
        (kernel("6.12.90-custom", "#1 SMP Sat Jan  1 00:00:00 UTC 2022"), UNKNOWN),
        (kernel("6.12.90-custom", "#1 SMP (2026-13-45)"), UNKNOWN),
        (kernel("6.12.90", "#1-NixOS SMP Tue Jan  1 00:00:00 UTC 1980"), VULNERABLE),
        (kernel("", ""), UNKNOWN),
        (DEBIAN_12_OLD | {LIVE_PATCH: "1"}, UNKNOWN),
        (DEBIAN_12_OLD | {LIVE_PATCH: "0"}, VULNERABLE),
    ],
)
def test_a_kernel_is_vulnerable_only_where_no_backport_can_hide(tmp_path, files, verdict):
    assert verdict_on(tmp_path, "CVE-2026-99999", files) == verdict


@pytest.mark.parametrize(
    ("release", "verdict"), [("5.15.80", FIXED), ("5.15.81", VULNERABLE), ("7.2.11", VULNERABLE)]
)
def test_a_release_from_before_a_flaw_and_a_series_that_ended_with_it(tmp_path, release, verdict):
    assert verdict_on(tmp_path, "CVE-2026-99312", kernel(release)) == verdict


def test_a_year_that_is_cut_off_is_never_guessed_too_early(tmp_path):
    root = fake_host(tmp_path, ubuntu_hwe("Thu Aug 14"))
    assert running_kernel(root, TABLE_DATE).built == date(2025, 8, 14)
    assert running_kernel(root, date(2031, 12, 1)).built == date(2031, 8, 14)


@pytest.mark.parametrize(
    ("files", "results", "named"),
    [
        ({}, ["ok"], set()),
        ({f"{INTEL}/nested": "Y"}, ["ok"], set()),
        (AMD, ["failed"], {"CVE-2026-99312"}),
    ],
)
def test_a_flaw_that_needs_nesting_on_amd_fails_only_such_a_host(tmp_path, files, results, named):
    findings = check_flaws(fake_host(tmp_path, kernel("6.12.113") | files), allowed=False)
    assert [finding.result for finding in findings] == results
    assert set(re.findall(r"CVE-[\d-]+", str(findings[0]))) == named
    assert f"table of {TABLE_DATE}" in findings[0].detail


@pytest.mark.parametrize(
    ("files", "result", "by_nesting"),
    [
        ({}, "ok", False),
        ({f"{INTEL}/nested": "Y"}, "failed", True),
        ({f"{INTEL}/ept": "N"}, "failed", False),
    ],
)
def test_shadow_paging_is_open_with_nesting_or_without_ept(
    monkeypatch, tmp_path, files, result, by_nesting
):
    monkeypatch.setattr("sandmesh_common.host.flaws.FLAWS", [BY_ID["CVE-2026-53359"]])
    (finding,) = check_flaws(fake_host(tmp_path, kernel("6.12.94") | files), allowed=False)
    assert (finding.result, "turn off nested" in finding.fix) == (result, by_nesting)


def test_a_worker_refuses_a_vulnerable_kernel_unless_it_is_allowed(tmp_path):
    root = fake_host(tmp_path, DEBIAN_12_OLD)
    settings = Settings(home=tmp_path)
    with pytest.raises(StartupError, match=r"6\.1\.190 or later.*ALLOW_VULNERABLE_KERNEL=true"):
        require_fit_host(settings, hardware_isolation=True, root=root)
    require_fit_host(settings, hardware_isolation=False, root=root)
    with capture_logs() as logs:
        allowed = settings.model_copy(update={"allow_vulnerable_kernel": True})
        require_fit_host(allowed, hardware_isolation=True, root=root)
    assert "has CVE-2026-99999" in logs[0]["problem"]


def test_a_worker_logs_what_cannot_be_known(tmp_path):
    with capture_logs() as logs:
        root = fake_host(tmp_path, UBUNTU_RECENT)
        require_fit_host(Settings(home=tmp_path), hardware_isolation=True, root=root)
    assert ["cannot be known" in event["problem"] for event in logs] == [True]


def test_the_worker_that_down_needs_starts_on_a_vulnerable_kernel(tmp_path):
    settings = Settings(home=tmp_path).model_copy(update={"run_folder": tmp_path / "run"})
    freeze_settings(settings)
    with capture_logs() as logs:
        root = fake_host(tmp_path / "root", DEBIAN_12_OLD)
        require_fit_host(settings, hardware_isolation=True, root=root)
    assert "has CVE-2026-99999" in logs[0]["problem"]


@pytest.mark.parametrize(
    ("driver", "kvm", "result"),
    [("auto", True, "failed"), ("qemu", True, "warning"), ("auto", False, "warning")],
)
def test_a_flaw_fails_a_review_only_where_kvm_would_be_used(tmp_path, driver, kvm, result):
    root = fake_host(tmp_path, DEBIAN_12_OLD, kvm=kvm)
    assert review_host(Settings(driver=driver), root)[0].result == result


def test_the_manual_shows_the_table_and_its_date():
    page = (Path(__file__).parents[2] / "docs/host.md").read_text()
    assert str(TABLE_DATE) in page
    for flaw in FLAWS:
        [row] = [line for line in page.splitlines() if line.startswith(f"| {flaw.id} ")]
        versions = [".".join(map(str, fix)).removesuffix(".0") for fix in flaw.fixed]
        assert row.endswith(f"| {', '.join(versions)} |")
