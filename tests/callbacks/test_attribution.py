import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from lightning.pytorch import LightningModule

import cfl
from benchmarks.device_blame import PLANTED, WrongLabels
from cfl.attribution.groups import group_of
from tests.toy import SMALL_TEXT_RUN, Recorder, same_weights, toy_fit

BY_DEVICE = {"by_device": True}


def test_shares_of_a_worked_example(tmp_path):
    # Window 1 leaves w at 1, which is its own test target. In window 2, device 0 moves by +3 with weight 1
    # and device 1 by -1 with weight 3, so w stays; in window 3 they move by +4 and +2, and w ends at 4.
    train = [2.0, 7.0, 9.0, 2.0, -1.0, -1.0, -1.0, 5.0]
    run, _ = toy_fit(
        tmp_path, [[1, 1, 1], [1, 3, 1]], targets=train + [1.0, 2.0, 6.0] * 2, attribution=BY_DEVICE
    )
    totals = run.table("attribution_totals").set_index(["probe", "trained_on"])
    assert totals.true_change.to_dict() == {
        (1, 2): 0,
        (1, 3): 4.5,
        (2, 2): 0,
        (2, 3): 1.5,
        (3, 2): 0,
        (3, 3): -10.5,
    }
    assert totals.residual.abs().max() == 0
    devices = run.table("attribution_devices").set_index(["probe", "trained_on", "device_id"])
    assert devices.loc[1, 3].contribution.tolist() == [1.5 * 4 / 2, 1.5 * 2 / 2]
    assert devices.loc[2, 2].values.tolist() == [[1, -1 * 3 / 4], [3, -1 * -3 / 4]]
    fgt = run.table("attribution_fgt")
    assert (
        fgt.contribution.tolist()
        == fgt.full_fgt.tolist()
        == run.summary["fgt_by_window"]
        == [4.5, 1.5, -10.5]
    )


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_a_bert_run_adds_up_and_is_not_changed_by_watching(tmp_path, engine):
    keys = SMALL_TEXT_RUN | {"federated.engine": engine, "federated.server_optimizer.lr": 0.7}
    keys |= {"regularizer": "ModelRegularizer"}
    run = cfl.fit(keys, out_dir=tmp_path / "on", attribution=BY_DEVICE | {"probe_size": 10_000})
    assert same_weights(run, cfl.fit(keys, out_dir=tmp_path / "off"))

    totals = run.table("attribution_totals").set_index(["probe", "trained_on"])
    for name in ("attribution", "attribution_devices"):
        sums = run.table(name).groupby(["probe", "trained_on"]).contribution.sum()
        np.testing.assert_allclose(sums, totals.attributed, atol=1e-6)
    np.testing.assert_allclose(totals.true_change, totals.full_change, atol=1e-6)
    assert totals.residual.abs().sum() < 0.01 * totals.true_change.abs().sum()
    fgt = run.table("attribution_fgt").groupby("probe")
    np.testing.assert_allclose(fgt.contribution.sum() + fgt.residual.first(), run.fgt.fgt, atol=1e-6)


def test_a_device_with_text_from_elsewhere_is_most_to_blame(tmp_path):
    rng = np.random.default_rng(0)
    rows = [
        (
            f"d{device}",
            window,
            split,
            f"turn {rng.choice(['on', 'off'])} the {rng.choice(['lamp', 'fan', 'oven'])}",
        )
        for device in range(8)
        for window in range(3)
        for split in ["train"] * 24 + ["test"] * 8
    ]
    frame = pd.DataFrame(rows, columns=["device_id", "week", "split", "text"])
    frame.loc[frame.week == 0, "split"] = "warmup"
    frame.loc[(frame.device_id == "d5") & (frame.week == 2), "text"] = "lamp lamp turn turn"
    data = {"source": frame, "window_column": "week", "split_column": "split", "start": "1", "windows": 2}
    keys = {"model.name": "scratch:nano", "warmup.epochs": 30, "warmup.lr": 0.005, "wandb.mode": "disabled"}
    run = cfl.fit(keys, data=data, out_dir=tmp_path, attribution=BY_DEVICE)
    devices = run.table("attribution_devices").query("probe == 1").set_index("device_id")
    assert (devices.contribution / devices.examples).idxmax() == "d5"


class Normalised(LightningModule):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(1)

    def loss(self, batch):
        output = self.norm(batch["target"][:, None])[:, 0]
        return (output - 1) ** 2, torch.ones(len(output), dtype=torch.long)


def test_batch_norm_statistics_are_averaged_and_get_their_own_share(tmp_path):
    targets = [1.0, 3.0, 5.0, 7.0, 0.0, 0.0]
    run, rounds = toy_fit(tmp_path, [[2, 2]], targets=targets, model=Normalised, attribution=BY_DEVICE)
    assert [float(round.after[2]) for round in rounds] == pytest.approx([0.2, 0.9 * 0.2 + 0.6])
    assert run.table("attribution_fgt").group.tolist()[:2] == ["norm", "norm statistics"]
    totals = run.table("attribution_totals")
    assert (totals.residual.abs() <= 0.01 * totals.true_change.abs()).all()
    np.testing.assert_allclose(run.table("attribution_devices").contribution, totals.attributed)


def test_batch_norm_on_a_single_example_is_explained(tmp_path):
    with pytest.raises(cfl.CflError, match=r"Normalised's BatchNorm .* one example.* LayerNorm"):
        toy_fit(tmp_path, [[1, 2]], model=Normalised)


@pytest.mark.parametrize("server", ["Adam", {"momentum": 0.9}, {"weight_decay": 0.1}])
def test_the_split_by_device_is_refused_where_it_would_not_be_exact(tmp_path, server):
    recorder = Recorder()
    with pytest.raises(cfl.CflError, match="not a weighted sum of its devices' deltas"):
        toy_fit(
            tmp_path,
            [[1, 1]],
            attribution=BY_DEVICE,
            federated={"server_optimizer": server},
            callbacks=[recorder],
        )
    assert recorder.rounds == []


@pytest.mark.parametrize("kind", ["bert", "distilbert", "roberta"])
def test_layer_groups(kind):
    shape = {"vocab_size": 10, "hidden_size": 4, "num_hidden_layers": 2, "num_attention_heads": 1}
    net = transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(kind, **shape))
    tensors = pd.Series([group_of(name) for name, _ in cfl.MaskedLM.wrap(net).named_parameters()])
    blocks = {f"block {i} {part}": n for i in (1, 2) for part, n in [("attention", 8), ("feed-forward", 4)]}
    embeddings = 2 if kind == "distilbert" else 3
    assert tensors.value_counts().to_dict() == blocks | {"embeddings": embeddings, "norms": 12, "head": 3}


class Softmax(LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(28 * 28, 10)

    def loss(self, batch):
        logits = self.linear(batch["image"].flatten(1))
        return torch.nn.functional.cross_entropy(logits, batch["label"], reduction="none"), torch.ones(
            len(logits)
        )


def test_devices_with_wrong_labels_for_an_old_task_rank_first(tmp_path, real_data):
    data = {"class_path": WrongLabels, "scenario": "idl", "root": real_data, "download": False, "devices": 20}
    data |= {"max_train_examples": 1000, "max_test_examples": 256}
    keys = {"federated.client_lr": 0.05, "federated.rounds_per_window": 3, "wandb.mode": "disabled"}
    run = cfl.fit(keys, data=data, model=Softmax, out_dir=tmp_path, attribution=BY_DEVICE)
    devices = run.table("attribution_devices").query("probe == 1").set_index("device_id")
    ranked = (devices.contribution / devices.examples).nlargest(PLANTED)
    assert sorted(ranked.index) == [f"device-{i:02d}" for i in range(PLANTED)]
