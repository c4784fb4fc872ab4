"""The defences and privacy on small transformers: what they change, and what must hold under all of them."""

import importlib.util
import signal

import numpy as np
import pytest
import torch

import cfl
from tests.runs.test_resume import Disturb, send
from tests.runtime.test_ranks import RUN, assert_agree, launch
from tests.toy import SMALL_TEXT_RUN, Recorder, assert_same_results

PLAIN = {key: value for key, value in SMALL_TEXT_RUN.items() if not key.startswith("replay")}
ROUNDS = {
    "federated.server_schedule": "ExponentialLR",
    "federated.server_schedule.gamma": 0.9,
    "federated.replay_share": 0.3,
    "federated.drop_out": 0.2,
    "attribution.by_device": True,
    "attribution.probe_size": 8,
}
EVERYTHING = ROUNDS | {
    "defences": "[ServedAverage,WindowAverage,ImportanceAverage,SI,EWC,Distillation,FedProx]"
}
PRIVATE = ROUNDS | {
    "defences": "[ServedAverage,SI,FedProx]",
    "privacy.clip_norm": 0.15,
    "privacy.noise_multiplier": 0.1,
}
accounts = pytest.mark.skipif(
    not importlib.util.find_spec("dp_accounting"), reason="needs the extra `privacy`"
)
combined = pytest.mark.parametrize(
    "keys", [pytest.param(EVERYTHING, id="everything"), pytest.param(PRIVATE, id="private", marks=accounts)]
)


def fit(out_dir, *layers, **keys):
    recorder = Recorder()
    return cfl.fit([PLAIN, *layers], out_dir=out_dir, callbacks=[recorder], **keys), recorder.rounds


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(
    "name", ["ServedAverage", "WindowAverage", "ImportanceAverage", "SI", "EWC", "Distillation"]
)
def test_a_defence_leaves_window_one_alone_and_then_holds_the_model_nearer_to_it(tmp_path, plain, name):
    def drift(run):
        """How far each device's test losses moved from checkpoint 1 to the last."""
        losses = run.table("device_losses").groupby("checkpoint").loss_sum.apply(np.array)
        return np.linalg.norm(losses[3] - losses[1])

    more = {"strength": 20} if name == "Distillation" else {}  # four short rounds barely move the outputs
    run, _ = fit(tmp_path, defences=[{"class_path": name, **more}])
    assert run.loss_matrix.iloc[:2].equals(plain[0].loss_matrix.iloc[:2])
    assert 0 < drift(run) < 0.95 * drift(plain[0])
    assert run.summary["engine"] == "fast"
    assert run.summary["examples_trained"] == plain[0].summary["examples_trained"]


def test_fedprox_shortens_a_round(tmp_path, plain):
    _, rounds = fit(tmp_path, defences=[{"class_path": "FedProx", "mu": 5}])
    assert 0 < rounds[0].update.norm() < 0.7 * plain[1][0].update.norm()


@accounts
def test_noise_has_its_size_on_every_tensor(tmp_path):
    class Names(cfl.Callback):
        def on_fit_start(self, run):
            self.views = run.weights.views

    def first_update(noise, *callbacks):
        keys = {"privacy": {"clip_norm": 0.1, "noise_multiplier": noise}, "data.windows": 2}
        recorder = Recorder()
        cfl.fit([PLAIN, keys], out_dir=tmp_path / str(noise), callbacks=[recorder, *callbacks])
        return recorder.rounds[0].update

    names = Names()
    noise = (first_update(2, names) - first_update(0)) / (2 * 0.1 / 7)
    for name, part in names.views(noise).items():
        assert float(part.square().mean().sqrt()) == pytest.approx(1, abs=4.5 / (2 * part.numel()) ** 0.5), (
            name
        )
    assert torch.count_nonzero(noise) > 0.9999 * len(noise)


@combined
def test_they_combine_resume_bit_for_bit_and_attribution_adds_up(tmp_path, keys):
    config = [SMALL_TEXT_RUN, keys]
    for index in (3, 4):  # within window 2, and at its end
        with pytest.raises(cfl.Interrupted):
            cfl.fit(config, out_dir=tmp_path / "a", callbacks=[Disturb([index], send(signal.SIGTERM))])
    resumed, whole = (cfl.fit(config, out_dir=tmp_path / name, callbacks=[Disturb()]) for name in "ab")
    assert_same_results(resumed, whole)
    assert resumed.summary | {"seconds": 0} == whole.summary | {"seconds": 0}
    assert whole.summary["engine"] == "fast"
    totals = whole.table("attribution_totals")
    by_device = whole.table("attribution_devices")  # with a row for what belongs to no device
    assert by_device.contribution.sum() == pytest.approx(whole.table("attribution").contribution.sum())
    assert totals.residual.abs().sum() < 0.02 * totals.true_change.abs().sum()


@combined
def test_attribution_follows_the_evaluated_model(tmp_path, keys):
    run = cfl.fit([SMALL_TEXT_RUN, keys, {"attribution.probe_size": 10**6}], out_dir=tmp_path)
    shares = run.table("attribution").groupby(["trained_on", "probe"]).contribution.sum().unstack()
    np.testing.assert_allclose(shares, run.loss_matrix.diff().iloc[2:], atol=2e-4, rtol=0.02)


@pytest.mark.slow
@combined
def test_two_ranks_agree_with_one(tmp_path, keys):
    alone = cfl.fit([RUN, keys], out_dir=tmp_path / "alone")
    result = launch(tmp_path / "two", 2, **keys)
    assert result.returncode == 0, result.stderr
    assert_agree(tmp_path / "two", alone)
    summary = cfl.load_run(tmp_path / "two").summary
    assert all(
        summary[name] == alone.summary[name] for name in ("epsilon", "bytes_sent", "examples_measured")
    )


@combined
@pytest.mark.parametrize(
    "task",
    [
        {},
        pytest.param({"model": "CausalLM"}, marks=pytest.mark.slow),
        {"model": "Classifier", "data.label_column": "intent"},
        {"model": "CausalLM", "model.lora_rank": 2},
    ],
    ids=["masked", "causal", "classifier", "adapter"],
)
def test_every_task_trains_under_them_as_on_the_reference_engine(tmp_path, keys, task):
    quick = {
        "model.name": "scratch:nano",
        "model.dropout": 0,
        "data.windows": 2,
        "attribution.by_device": False,
    }
    config = [SMALL_TEXT_RUN, keys, task | quick]
    (run, fast), (_, reference) = (
        fit(tmp_path / e, *config, federated={"engine": e}) for e in ("fast", "reference")
    )
    assert (fast[-1].after - reference[-1].after).norm() < 1e-4 * (fast[-1].after - fast[0].before).norm()
    assert run.summary["bytes_up"] >= fast[0].after.nbytes * sum(len(round.jobs) for round in fast) > 0
