import pytest
import torch
from torch import backends

from cfl.attribution.probe import observe
from cfl.runtime.arithmetic import full_float32, in_fixed_order
from tests.toy import Mean, toy_fit

LEAVES = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")
NEWER = [f"backends.{name}.fp32_precision" for name in LEAVES]
OLDER = [
    "backends.cuda.matmul.allow_tf32",
    "backends.cudnn.allow_tf32",
    "torch.get_float32_matmul_precision()",
]
OTHERS = ["backends.fp32_precision", "backends.cudnn.benchmark", "backends.cudnn.deterministic"]
PINNED = ["ieee"] * 6 + [False, False, "highest"]
CALLERS = [
    "pass",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "backends.cuda.matmul.allow_tf32 = True; backends.cudnn.benchmark = True",
    "backends.cudnn.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.fp32_precision = 'ieee'",
]


def read(switches):
    def value(switch):
        try:
            return eval(switch)
        except RuntimeError:
            return "refused"

    return tuple(map(value, switches))


@pytest.fixture(autouse=True)
def torchs_defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    for switch in ("backends.fp32_precision", "backends.cudnn.fp32_precision", *NEWER):
        exec(f"{switch} = 'none'")
    backends.cudnn.allow_tf32, backends.cudnn.benchmark = True, False


@pytest.mark.parametrize("caller", CALLERS)
def test_a_run_is_in_full_float32_and_puts_the_callers_switches_back(tmp_path, monkeypatch, caller):
    seen, loss = set(), Mean.loss
    monkeypatch.setattr(Mean, "loss", lambda self, batch: seen.add(read(NEWER + OLDER)) or loss(self, batch))
    exec(caller)
    before = read(NEWER + OLDER + OTHERS)
    toy_fit(tmp_path, [[2, 2]], attribution={"enabled": True})
    assert seen == {tuple(PINNED)}
    assert read(NEWER + OLDER + OTHERS) == before


def test_a_probe_under_a_trainer_is_in_full_float32_and_its_training_is_not():
    torch.set_float32_matmul_precision("medium")
    assert observe(Mean(), torch.device("cpu"), {}, lambda: read(NEWER + OLDER)) == tuple(PINNED)
    with pytest.raises(ZeroDivisionError):
        observe(Mean(), torch.device("cpu"), {}, lambda: 1 / 0)
    assert torch.get_float32_matmul_precision() == "medium"


def test_a_switch_that_followed_another_still_does():
    backends.fp32_precision = "tf32"
    with full_float32():
        pass
    backends.fp32_precision = "ieee"
    assert read(NEWER) == ("ieee",) * 6


def test_products_are_exact_where_onednn_would_round_them():
    a = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    exact = a @ a
    torch.set_float32_matmul_precision("medium")
    if (a @ a - exact).abs().max() < 1e-3:
        pytest.skip("this CPU does not round float32 products")
    with full_float32():
        assert torch.equal(a @ a, exact)


def test_a_gpu_gets_kernels_with_a_fixed_order_for_a_while():
    def modes():
        fused = backends.cuda.mem_efficient_sdp_enabled(), backends.cuda.flash_sdp_enabled()
        return torch.are_deterministic_algorithms_enabled(), any(fused)

    with in_fixed_order(torch.device("cuda")):
        assert modes() == (True, False) and torch.is_deterministic_algorithms_warn_only_enabled()
    with in_fixed_order(torch.device("cpu")):
        assert modes() == (False, True)
