"""Each defence against sums worked by hand. One SGD step at rate 0.5 goes halfway to the batch's mean."""

import math

import numpy as np
import pytest
import torch

import cfl
from tests.toy import Mean, toy_fit, weights_of

# One device, with the targets 4, 10 and 2. Undefended, w goes 2, 6, 4. Every test target is 0.
THREE_WINDOWS = {"train": [[1, 1, 1]], "targets": [4.0, 10.0, 2.0, 0.0, 0.0, 0.0]}


def defence(name, **arguments):
    return {"class_path": name, **arguments}


def checkpoints(run):
    """The weight that was evaluated after each window, from its loss w² / 2."""
    return np.sqrt(2 * run.loss_matrix[1].to_numpy()[1:]).tolist()


@pytest.mark.parametrize(
    ("chosen", "expected"),
    [
        (defence("ServedAverage"), [2, 4, 4]),
        (defence("ServedAverage", share=0.25), [2, 3, 3.25]),
        (defence("ServedAverage", share=None), [2, (2 + 6) / 2, (2 + 6 + 4) / 3]),
        (defence("WindowAverage"), [2, 4, (4 + 3) / 2]),
        (defence("WindowAverage", share=None), [2, 4, 4 - 1 / 3]),
        # The updates are 2, 4 and -1.6, so the shares are 16 / (4 + 16) and 2.56 / (10 + 2.56).
        (defence("ImportanceAverage"), [2, 5.2, 5.2 - 1.6 * 2.56 / 12.56]),
        # A lone weight is the typical one, so each window adds an importance of 1.
        (defence("SI", strength=1), [2, 2 + 4 / 2, 4 - 1 / 3]),
        (defence("SI", strength=3, decay=0), [2, 2 + 4 / 4, 3 - 0.5 / 4]),
        # F is (2 - 4)², and then gains (4 - 10)². A step's move is divided by 1 + 0.5 · strength · F.
        (defence("EWC", strength=0.5), [2, 2 + 4 / 2, 4 - 1 / 11]),
        (defence("EWC", strength=0.5, decay=0.5), [2, 4, 4 - 1 / 10.5]),
        (defence("FedProx", mu=2), [1, 1 + 4.5 / 2, 3.25 - 0.625 / 2]),
    ],
    ids=str,
)
def test_worked_examples(tmp_path, chosen, expected):
    run, _ = toy_fit(tmp_path, **THREE_WINDOWS, defences=[chosen], attribution={"enabled": True})
    assert checkpoints(run) == pytest.approx(expected)
    assert weights_of(run)["w"].item() == pytest.approx(expected[-1])
    shares = run.table("attribution").query("probe == 1").contribution
    assert shares.tolist() == pytest.approx(np.diff(np.square(expected)) / 2)


def test_a_served_average_leaves_training_alone_and_averages_what_another_defence_left(tmp_path):
    _, rounds = toy_fit(tmp_path / "alone", **THREE_WINDOWS, defences=["ServedAverage"])
    assert [float(round.after) for round in rounds] == [2, 6, 4]
    both, _ = toy_fit(tmp_path / "both", **THREE_WINDOWS, defences=["ServedAverage", "WindowAverage"])
    assert checkpoints(both) == [2, (2 + 4) / 2, (3 + 3.5) / 2]


class Three(Mean):
    """The loss is ((a - target)² + (b - target²)²) / 2. The third weight is never used."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.zeros(3))

    def loss(self, batch):
        target = batch["target"]
        return ((self.w[0] - target) ** 2 + (self.w[1] - target**2) ** 2) / 2, torch.ones_like(batch["row"])


# Window 1 moves (a, b) by (1, 2). Undefended, window 2 then moves them by (1, 3.5).
TWO_WINDOWS = {"train": [[1, 1]], "targets": [2.0, 3.0, 0.0, 0.0], "model": Three}
# SI: the typical squared move is (1 + 16) / 5 = 3.4, so the raw importances are 1 / 4.4 and 4 / 7.4.
RAW = np.array([1 / 4.4, 4 / 7.4])


@pytest.mark.parametrize(
    ("chosen", "kept"),
    [
        ("ImportanceAverage", [1 / (1 + 1), 3.5**2 / (4 + 3.5**2)]),
        (defence("SI", strength=1, damping=1), 1 / (1 + RAW / (RAW @ [1 / 5, 4 / 5]))),
        (defence("EWC", strength=2), [1 / (1 + 1), 1 / (1 + 4)]),
    ],
    ids=str,
)
def test_each_weight_has_its_own_importance(tmp_path, chosen, kept):
    run, _ = toy_fit(tmp_path, **TWO_WINDOWS, defences=[chosen])
    assert weights_of(run)["w"].tolist() == pytest.approx([1 + kept[0], 2 + 3.5 * kept[1], 0])


@pytest.mark.parametrize(("share", "expected"), [(0, 5.5), (0.25, 4.5), (0.5, 3.5)])
def test_a_larger_replay_share_holds_the_model_nearer_to_the_old_window(tmp_path, share, expected):
    # w is 1 after window 1, and then goes halfway to the mean of a batch of old 2s and new 10s.
    data = {"train": [[4, 4]], "targets": [2.0] * 4 + [10.0] * 4 + [0.0] * 2}
    _, rounds = toy_fit(tmp_path, **data, replay="Unbounded", federated={"replay_share": share})
    assert float(rounds[-1].after) == expected


def test_si_spreads_its_pull_over_a_windows_rounds(tmp_path):
    keys = {"federated": {"rounds_per_window": 2}, "defences": [defence("SI", strength=2)]}
    _, rounds = toy_fit(tmp_path, **THREE_WINDOWS, **keys)
    assert [float(round.after) for round in rounds[:4]] == [2, 3, 3 + 3.5 / 2, 3 + (7.375 - 3) / 2]


@pytest.mark.parametrize(
    ("arguments", "fisher", "measured"),
    [({"batch_size": 1}, ((4 + 16) / 2 + 9) / 2, 3), ({"batch_size": 2}, (2 * 3**2 + 9) / 2, 3)],
)
def test_ewc_takes_the_mean_over_devices_of_each_ones_fisher(tmp_path, arguments, fisher, measured):
    # Window 1's targets are [5, 7] and [6], so w is 3. Window 2's are 5, for a move of 1.
    data = {"train": [[2, 1], [1, 1]], "targets": [5.0, 7.0, 5.0, 6.0, 5.0, 0.0, 0.0, 0.0, 0.0]}
    run, _ = toy_fit(tmp_path, **data, defences=[defence("EWC", strength=2, **arguments)])
    assert checkpoints(run) == pytest.approx([3, 3 + 1 / (1 + fisher)])
    assert run.summary["examples_measured"] == measured


class Logistic(Mean, cfl.Task):
    """The logits are (0, w), and the target is the label."""

    def logits(self, batch):
        return torch.cat([0 * self.w, self.w]).expand(len(batch["row"]), 2)

    def loss(self, batch):
        terms = torch.nn.functional.cross_entropy(
            self.logits(batch), batch["target"].long(), reduction="none"
        )
        return terms, torch.ones_like(batch["row"])


def test_distillation_follows_its_closed_form(tmp_path):
    def chance(w):
        return 1 / (1 + math.exp(-w))

    w = teacher = 0.25 + 0.5 * (1 - chance(0.25))  # two steps toward the label 1
    for _ in range(2):
        w -= 0.5 * (chance(w) + 5 * 2 * (chance(w / 2) - chance(teacher / 2)))
    keys = {"federated": {"local_epochs": 2}, "defences": [defence("Distillation", strength=5)]}
    run, _ = toy_fit(tmp_path, [[1, 1]], targets=[1.0, 0.0, 0.0, 0.0], model=Logistic, **keys)
    assert weights_of(run)["w"].item() == pytest.approx(w)


@pytest.mark.parametrize("name", ["ImportanceAverage", "SI", "EWC"])
def test_a_window_without_data_teaches_no_importance(tmp_path, name):
    run, _ = toy_fit(tmp_path, [[0, 1]], targets=[4.0, 0.0, 0.0], defences=[name])
    assert checkpoints(run) == [0, 2]


@pytest.mark.parametrize(
    ("keys", "on_device", "on_server", "down", "up"),
    [
        ({}, 0, 0, 6, 6),
        ({"defences": ["ServedAverage"]}, 0, 1, 6, 6),
        ({"defences": ["ImportanceAverage", "SI"]}, 0, 6, 6, 6),
        ({"defences": ["FedProx"]}, 1, 0, 6, 6),
        # In a window's first round the anchor is the model itself, so it is sent in two rounds of the four.
        ({"defences": ["Distillation"]}, 1, 1, 6 + 2, 6),
        ({"defences": ["Distillation"], "regularizer": "ModelRegularizer"}, 1, 2, 6 + 2, 6),
        ({"defences": ["EWC"]}, 2, 2, 6 + 2 + 4 + 2, 6 + 2),
        ({"replay": "Unbounded"}, 4, 0, 6, 6),  # two rows, each a number and a target
        ({"federated.drop_out": 1}, 0, 0, 6, 0),
    ],
    ids=str,
)
def test_costs_in_units_of_the_models_eight_bytes(tmp_path, keys, on_device, on_server, down, up):
    data = {"train": [[1, 1, 1]], "targets": [1.0, 0.0, 1.0, 0.0, 0.0, 0.0], "model": Logistic}
    run, _ = toy_fit(tmp_path, **data, **keys, **{"federated.rounds_per_window": 2})
    names = ("bytes_on_device", "bytes_on_server", "bytes_down", "bytes_up", "bytes_sent")
    assert [run.summary[name] / 8 for name in names] == [on_device, on_server, down, up, down + up]
    assert run.summary["epsilon"] is None


@pytest.mark.parametrize(
    ("defences", "message"),
    [
        (["Distillation"], "Make Mean a cfl.Task with a method logits"),
        (["ServedAverage", "ServedAverage"], "List it once"),
        ([defence("ServedAverage", share=0)], "share of ServedAverage must be above 0, and at most 1, not 0"),
        ([defence("WindowAverage", share=1.5)], "at most 1"),
        ([defence("SI", damping=0)], "above 0"),
        ([defence("EWC", strength=math.nan)], "0 or more"),
        ([defence("FedProx", mu=math.inf)], "0 or more"),
        (["Ewc"], "Give ServedAverage, WindowAverage"),
    ],
)
def test_mistakes_are_refused(tmp_path, defences, message):
    with pytest.raises(cfl.CflError, match=message):
        toy_fit(tmp_path, **THREE_WINDOWS, defences=defences)
