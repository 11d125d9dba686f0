"""Other releases of SGLang, made by editing a few lines of the installed one's source."""

import ast
import subprocess
import zipfile

import pytest

from accel.sglang import TESTED_VERSION
from accel.sglang.features import FEATURES
from accel.sglang.features.base import AROUND, Feature, Hook
from accel.sglang.releases import compare
from accel.sglang.releases.needs import Need
from accel.sglang.releases.source import Source
from tests.commands.running import in_subprocess
from tests.serving import releases, servers

pytestmark = servers.needs_sglang


@pytest.fixture(scope="module")
def site():
    return next(servers.BIN.parent.glob("lib/*/site-packages"))


@pytest.fixture(scope="module")
def tested(site):
    return Source(site, "sglang")


def misfits(source):
    return {f.name: found for f in FEATURES if (found := compare.problems_of(f, source))}


@pytest.fixture
def edited(site, tested):
    """Gives the misfits of a release in which one module has `new` for `old`."""

    def find(module, old, new):
        text = (site / f"sglang/srt/{module.replace('.', '/')}.py").read_text()
        assert old in text
        tree, source = ast.parse(text.replace(old, new)), Source(site, "sglang")
        source.tree = lambda name: tree if name == f"sglang.srt.{module}" else tested.tree(name)
        return misfits(source)

    return find


def test_every_feature_fits_the_tested_release(tested):
    assert misfits(tested) == {}


def test_the_record_is_the_tested_releases(tested):
    """A name that is not recorded yet is no fault."""
    now, recorded = compare.record_of(FEATURES, tested), compare.recorded()
    shared = [path for path in now if now[path] and recorded.get(path)]
    assert len(shared) > 30
    assert {path: now[path] for path in shared} == {path: recorded[path] for path in shared}


def test_a_hook_that_is_not_recorded_only_has_to_exist(tested):
    def problems(name):
        hook = Hook(f"managers.scheduler:Scheduler.{name}", AROUND, "validation:batch_alike")
        return compare.problems_of(Feature("new", bool, (hook,)), tested)

    assert problems("init_idle_sleeper") == []
    assert problems("nothing") == ["managers.scheduler:Scheduler.nothing is missing"]


@pytest.mark.parametrize(
    ("module", "old", "new", "feature", "cause"),
    [
        ("lora.lora", "def _process_weight(", "def _take(", "LoRA", "_process_weight is missing"),
        ("lora.lora", "loaded_weight: torch.Tensor,", "", "LoRA", "_process_weight was (self,"),
        ("lora.utils", "def get_hidden_dim(", "def sizes(", "LoRA", "get_hidden_dim is missing"),
        ("lora.utils", "def get_hidden_dim(", "def get_hidden_dim(x,", "LoRA", "needs layer_idx"),
        (
            "lora.backend.base_backend",
            "def forward_with_base(",
            "def run(",
            "LoRA on a CPU",
            "forward_with_base is missing",
        ),
    ],
    ids=["a target", "its signature", "an import", "a call", "an overridden method"],
)
def test_a_change_costs_only_the_feature_that_needs_it(edited, module, old, new, feature, cause):
    found = edited(module, old, new)
    assert list(found) == [feature]
    assert cause in found[feature][0]


@pytest.mark.parametrize(
    ("ours", "theirs", "fits"),
    [
        ("a, *args, **kwargs): f(*args, **kwargs)", "(a, c, d, *, e)", True),
        ("a, *args, **kwargs): f(args[0])", "(a, c, b)", False),
        ("a, *args, **kwargs): f(args[0])", "(a, b, c)", True),
        ("a, *args, **kwargs): pass", "(b, a)", False),
        ("a, *args, **kwargs): pass", "async (a, b)", False),
        ("a, b): pass", "(a, b, c)", False),
        ("a, b, **kwargs): pass", "(a, b, c)", False),
        ("a, b, **kwargs): pass", "(a, b, *, c)", True),
    ],
)
def test_a_new_signature_fits_if_the_hook_reads_nothing_that_has_moved(ours, theirs, fits):
    (hook,) = ast.parse(f"def hook(result, {ours}").body
    assert compare._still_fits(Need("", True, hook, leading=1), "(a, b)", theirs) == fits


def test_the_script_reports_on_a_wheel_by_feature(site, tested, tmp_path):
    """The wheel has the modules that are read, but for one."""
    read, source = set(), Source(site, "sglang")
    source.tree = lambda name: read.add(name.replace(".", "/")) or tested.tree(name)
    misfits(source)
    with zipfile.ZipFile(wheel := tmp_path / "other.whl", "w") as archive:
        archive.writestr(f"sglang-{releases.VERSION}.dist-info/METADATA", "")
        for stem in read - {"sglang/srt/lora/backend/lora_registry"}:
            for name in (f"{stem}.py", f"{stem}/__init__.py"):
                if (site / name).is_file():
                    archive.write(site / name, name)
    result = in_subprocess(servers.ROOT / "scripts/compare-sglang", wheel)
    lines = result.out.splitlines()
    assert (result.code, lines[0]) == (1, f"SGLang {releases.VERSION}, against {TESTED_VERSION}")
    assert [line for line in lines if line.startswith("REFUSED")] == ["REFUSED  LoRA on a CPU"]
    assert "ok       LoRA" in lines


def test_the_self_check_stops_a_server_whose_hooks_fit_and_whose_answers_are_wrong(llama, tmp_path):
    env = releases.as_untested(tmp_path, servers.with_plugin(tmp_path, "releases"))
    command = (*servers.ACCEL_SERVE, llama)
    with (
        pytest.raises(AssertionError, match="the self-check failed"),
        servers.running(command, "--kv int4 --pool-gb 0.01", tmp_path, env),
    ):
        pass
    log = (tmp_path / "server.log").read_text()
    assert "decoding differs from transformers" in log
    assert "Application startup complete" not in log


@pytest.mark.exhaustive
def test_an_engine_checks_itself_too_and_against_its_prefill(llama, tmp_path):
    """Dummy weights are none that transformers could load."""
    env = releases.as_untested(tmp_path, servers.with_plugin(tmp_path, "forking_plugin"))
    options = f"model_path='{llama}', load_format='dummy', accel_kv='int2', accel_pool_gb=0.01"
    code = f"import sglang; sglang.Engine({options}, log_level='warning').shutdown()"
    done = subprocess.run(
        [servers.BIN / "python", "-c", code], env=env, capture_output=True, text=True
    )
    assert "passed on SGLang 1.0.2: decoding differs from the server's prefill" in done.stderr
