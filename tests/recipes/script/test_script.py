import textwrap

import pytest

from harness.placement import Placement
from tests.jobs import SPMD, config_of, devices

IMPORTS = """\
import json, sys, time
import torch, torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
"""
STEPS = """
def _mp_fn(index):
    x = torch.ones(4, device=torch_xla.device())
    for step in range(1, 9):
        x = {}
        torch_xla.sync()
        if index == 1 and step == 4:
            {}
"""


@pytest.fixture
def script(tmp_path):
    def write(body, function=":_mp_fn"):
        file = tmp_path / "train.py"
        file.write_text(IMPORTS + textwrap.dedent(body))
        return ["recipe=script", f"recipe.entry='{file}{function}'"]

    return write


def test_an_ordinary_script_trains_with_its_own_collectives(jobs, script, tmp_path, capsys):
    (tmp_path / "beside.py").write_text("RATE = 0.1")
    job = script("""
        from beside import RATE
        ARGUMENTS = sys.argv[1:]

        def _mp_fn(index):
            device = torch_xla.device()
            total = xm.all_reduce("sum", torch.ones(1, device=device) * index).item()
            model = torch.nn.Linear(1, 1, bias=False)
            model.weight.data.fill_(1 + index)
            xm.broadcast_master_param(model.to(device))
            optimizer = torch.optim.SGD(model.parameters(), RATE)
            data = torch.utils.data.DataLoader(torch.full((3, 1), float(index)), num_workers=1)
            for x in pl.MpDeviceLoader(data, device):
                optimizer.zero_grad()
                model(x).sum().backward()
                xm.optimizer_step(optimizer)
            weights = xm.mesh_reduce("weights", round(model.weight.item(), 5), list)
            xm.rendezvous("end")
            xm.master_print(json.dumps([ARGUMENTS, total, weights]))

        if __name__ == "__main__":
            raise AssertionError("the guard was ignored")
    """)
    metrics = jobs.run(*job, *devices(3), "recipe.args=[--steps,3,true,'a b']").metrics
    # The mean gradient is 1, so three steps take 0.3 off rank 0's weight.
    assert '[["--steps", "3", "true", "a b"], 3.0, [0.7, 0.7, 0.7]]' in capsys.readouterr().out
    assert metrics["syncs"] >= 3
    assert metrics["compiles"] > 0


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_a_function_gets_the_arguments_that_its_script_passes(jobs, script, capsys, start_method):
    job = script(f"""
        def _mp_fn(index, flags):
            print(index, (torch.ones(1, device="xla") * flags["scale"]).cpu().item())

        if __name__ == "__main__":
            torch_xla.launch(_mp_fn, args=({{"scale": 7}},), start_method="{start_method}")
    """)
    assert jobs.run(*job, *devices(2)).metrics["graphs"] == 2
    assert {"0 7.0", "1 7.0"} <= set(capsys.readouterr().out.splitlines())


def test_an_spmd_script(jobs, script, capsys):
    job = script("""
        xr.use_spmd()

        def _mp_fn(index):
            print(xr.global_runtime_device_count(), torch.ones(4, device="xla").sum().cpu().item())
    """)
    assert jobs.run(*job, *SPMD, *devices(2)).error is None
    assert "2 4.0" in capsys.readouterr().out
    error = jobs.run(*job, *devices(2)).error
    assert (error.exit_code, "runtime.mode=spmd" in error.message) == (2, True)


def test_a_script_that_never_uses_the_device_fails(jobs, script):
    error = jobs.run(*script("def _mp_fn(index): torch.ones(2).sum(); torch_xla.sync()")).error
    assert error.exit_code == 4
    assert "without executing one XLA graph" in error.message


def test_an_error_at_import_is_shown(jobs, script):
    error = jobs.run(*script("import no_such_package\ndef _mp_fn(index): pass")).error
    assert error.exit_code == 4
    assert "No module named 'no_such_package'" in error.message


def test_each_sync_is_a_heartbeat_of_its_own_rank(jobs, script):
    job = script(STEPS.format("x + 1; time.sleep(0.3)", "time.sleep(600)"))
    error = jobs.run(*job, *devices(2), "watchdog.step_s=1.5").error
    assert (error.exit_code, error.rank, error.step) == (5, 1, 4)
    assert "in _mp_fn" in error.message


def test_ranks_may_do_unequal_work(jobs, script):
    metrics = jobs.run(*script(STEPS.format("x + 1", "return")), *devices(2)).metrics
    assert (metrics["syncs"], metrics["cpu_fallbacks"]) == (8, [])


@pytest.mark.parametrize(
    ("step", "fault"), [("xm.all_reduce('sum', x)", "return"), ("x + 1", "sys.exit(0)")]
)
def test_a_rank_that_leaves_the_others_behind_fails_at_once(jobs, script, step, fault):
    error = jobs.run(*script(STEPS.format(step, fault)), *devices(2)).error
    assert (error.exit_code, error.rank, error.step) == (4, 1, 4)
    assert "early" in error.message


def test_a_graph_that_changes_at_every_step_is_counted(jobs, script, capsys):
    metrics = jobs.run(*script(STEPS.format("torch.cat([x, x])", "pass"))).metrics
    assert (metrics["compiles"], metrics["compiles_after_warmup"]) == (8, 6)
    assert "A compile after warm-up, by sync 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("body", "function", "words"),
    [
        ("def _mp_fn(index): pass", ":mp_fn", "Did you mean '_mp_fn'?"),
        ("def _mp_fn(index: pass", ":_mp_fn", "not valid Python"),
        ("", "x:_mp_fn", "No such file"),
    ],
)
def test_a_bad_entry_fails_the_preflight(script, body, function, words):
    config = config_of(*script(body, function))
    placement = Placement(device="cpu", reason="", devices=1, processes=1)
    (finding,) = config.recipe.check(config, placement)
    assert finding.status == "fail"
    assert words in finding.found
