import pytest

# pytester forgets the modules that an inner run imports, and torch cannot be imported twice.
import logitcheck.logits.comparison  # noqa: F401

pytest_plugins = ["pytester"]

PLUGIN = ["-p", "logitcheck.testing.plugin"]
TESTS = """
import os
import pytest
import torch

LOGITS = 4 * torch.randn(32, 200, generator=torch.Generator().manual_seed(0))
LOGITS /= float(os.environ.get("TEMPERATURE", 1))

@pytest.mark.parametrize("label", ["a/b", "a.b", "A.b"])
def test_model(logit_golden, label):
    logit_golden(LOGITS + len(label) * LOGITS.roll(sum(label.encode()), 1))

class TestTwice:
    def test_model(self, logit_golden):
        logit_golden(LOGITS, "prefill", max_kl=1e-3, top_k=5, targets=LOGITS.argmax(-1))
        logit_golden(LOGITS.flip(0), "decode")
"""


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makepyfile(test_it=TESTS)
    return lambda *arguments: pytester.runpytest_inprocess(*PLUGIN, *arguments)


def goldens(pytester):
    return {
        path.relative_to(pytester.path): path.read_bytes() for path in pytester.path.rglob("*.safetensors")
    }


def test_a_missing_golden_fails_and_is_not_written(run, pytester):
    result = run()
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["*no golden at*goldens/test_it/*", "*pytest --logitcheck-update"])
    assert goldens(pytester) == {}


def test_record_then_pass_then_catch_a_change(run, pytester, monkeypatch):
    run("--logitcheck-update").assert_outcomes(passed=4)
    recorded = goldens(pytester)
    assert len({str(path).lower() for path in recorded}) == 5

    result = run()
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(
        ["*nearest to the limit*", "*TestTwice::test_model (decode)", "  PASSED: *0% of*"]
    )

    monkeypatch.setenv("TEMPERATURE", "1.5")
    result = run()
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["E*Likely cause (scale)*temperature 1.5*"])
    assert "pytest_plugin.py" not in result.stdout.str()
    assert goldens(pytester) == recorded


def test_nan_never_replaces_a_golden(run, pytester, monkeypatch):
    run("--logitcheck-update", "-o", "logitcheck_golden_dir=data")
    recorded = goldens(pytester)
    assert {path.parts[0] for path in recorded} == {"data"}
    monkeypatch.setenv("TEMPERATURE", "nan")
    run("--logitcheck-update", "-o", "logitcheck_golden_dir=data").assert_outcomes(failed=4)
    assert goldens(pytester) == recorded


def test_two_checks_cannot_share_a_golden(run, pytester):
    pytester.makepyfile(test_it=TESTS.replace('"decode"', '"prefill"'))
    result = run("--logitcheck-update")
    result.assert_outcomes(passed=3, failed=1)
    result.stdout.fnmatch_lines(["*called twice*"])


@pytest.mark.slow
def test_xdist_workers_record_and_report(run, pytester):
    pytest.importorskip("xdist")
    result = run("-p", "xdist.plugin", "-n", "2", "--logitcheck-update")
    result.assert_outcomes(passed=4)
    assert result.stdout.lines.count("  recorded") == 5
    run().assert_outcomes(passed=4)


def test_the_entry_point_loads_without_torch(pytester):
    pytester.makepyfile(
        "import sys\n"
        "def test_it(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('logitcheck')\n"
        "    assert 'torch' not in sys.modules\n"
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


SHARED = """
import torch

def test_model(logit_golden):
    logit_golden(4 * torch.randn(32, 200, generator=torch.Generator().manual_seed({seed})), 3)
"""


def test_tests_of_one_name_in_two_folders_get_a_golden_each(run, pytester):
    pytester.makeini("[pytest]\nlogitcheck_golden_dir = ../goldens\naddopts = --import-mode=importlib")
    pytester.makepyfile(**{f"{name}/test_model": SHARED.format(seed=seed) for seed, name in enumerate("ab")})
    run("a", "b", "--logitcheck-update").assert_outcomes(passed=2)
    run("a", "b").assert_outcomes(passed=2)
    assert {str(path.parent) for path in goldens(pytester)} == {
        "goldens/a/test_model",
        "goldens/b/test_model",
    }


def test_a_golden_without_its_tests_folder_is_migrated_once(run, pytester):
    pytester.makeini("[pytest]\nlogitcheck_golden_dir = ../goldens\naddopts = --import-mode=importlib")
    pytester.makepyfile(**{f"{name}/test_model": SHARED.format(seed=0) for name in "ab"})
    run("a", "--logitcheck-update").assert_outcomes(passed=1)
    (pytester.path / "goldens/a/test_model").rename(pytester.path / "goldens/test_model")
    ((old, content),) = goldens(pytester).items()

    migrating = run("a", "b")
    migrating.assert_outcomes(passed=2, warnings=2)
    migrating.stdout.fnmatch_lines(["*copied the golden *goldens/test_model/* to *goldens/a/test_model/*"])
    assert goldens(pytester)[old] == content

    (pytester.path / old).unlink()
    run("a", "b").assert_outcomes(passed=2, warnings=0)


def test_a_migration_copies_the_golden_and_not_todays_logits(run, pytester):
    pytester.makeini("[pytest]\nlogitcheck_golden_dir = ../goldens\naddopts = --import-mode=importlib")
    pytester.makepyfile(**{f"{name}/test_model": SHARED.format(seed=seed) for seed, name in enumerate("ab")})
    run("a", "--logitcheck-update").assert_outcomes(passed=1)
    (pytester.path / "goldens/a/test_model").rename(pytester.path / "goldens/test_model")
    for _ in range(2):
        run("b").assert_outcomes(failed=1)


def test_an_incomplete_check_fails_its_test_and_records_nothing(run, pytester):
    pytester.makepyfile(
        test_it="""
        import torch

        def test_values(logit_golden):
            logit_golden(torch.randn(8, 200).topk(20).values)
        """
    )
    result = run("--logitcheck-update")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["  INCOMPLETE: Every row is in falling order*"])
    assert goldens(pytester) == {}
