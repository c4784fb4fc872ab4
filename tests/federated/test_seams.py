"""Each seam, on the model that can be followed by hand. A step at rate 0.5 goes halfway to the batch's mean."""

import contextlib
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import cfl
from cfl.defences.buffers import Buffers
from cfl.federated.cohorts import kept_by
from tests.runs.test_resume import Disturb, send
from tests.toy import Mean, assert_same_results, toy_fit, weights_of

# Device 0 trains on [4], device 1 on [8, 8, 8]: their first deltas are 2 and 4.
TWO_DEVICES = {"train": [[1], [3]], "targets": [4.0, 8.0, 8.0, 8.0, 0.0, 1.0]}
# One device, with the targets 4 and then 10, and test targets of 0.
TWO_WINDOWS = {"train": [[1, 1]], "targets": [4.0, 10.0, 0.0, 0.0]}


def path(rounds):
    return [float(round.after) for round in rounds]


def part(base, **members):
    return type("Mine", (base,), members)()


@pytest.mark.parametrize(
    ("key", "chosen", "expected"),
    [
        ("sampler", part(cfl.Sampler, sample=lambda self, found, rng: found.devices[found.examples > 1]), 4),
        ("sampler", part(cfl.Sampler, reporting=lambda self, cohort, rng: cohort[:1]), 2),
        ("sampler", part(cfl.Sampler, reporting=lambda self, cohort, rng: cohort[:0]), 0),
        ("aggregator", part(cfl.Aggregator, clip_norm=3.0), (2 + 3 * 3) / 4),
        ("aggregator", part(cfl.Aggregator, weight=lambda self, examples: examples**2), (2 + 9 * 4) / 10),
        ("aggregator", part(cfl.Aggregator, needs_deltas=True, combine=lambda s, c, r: c.deltas.prod(0)), 8),
        ("server_rule", part(cfl.ServerRule, step=lambda self, weights, update: weights.load(-update)), -3.5),
    ],
)
def test_worked_examples(tmp_path, key, chosen, expected):
    assert path(toy_fit(tmp_path, **TWO_DEVICES, federated={key: chosen})[1]) == pytest.approx([expected])


def test_a_defence_adds_a_penalty_and_keeps_rows(tmp_path):
    pull = part(cfl.Defence, penalty=lambda self, model, parameters, batch: 2 * parameters["w"].sum())
    assert path(toy_fit(tmp_path / "pull", **TWO_WINDOWS, defences=[pull])[1]) == [1, 4.5]

    class Keeps(cfl.Defence):
        def on_window_start(self, window):
            self.window = window

        def kept_rows(self, device):
            return self.federation.data.partition.train.of(device)[: self.window - 1]

    run, rounds = toy_fit(tmp_path / "keep", **TWO_WINDOWS, defences=[Keeps])
    assert path(rounds) == [2, 4.5] and run.summary["stored_examples"] == 1


@pytest.mark.parametrize("seed", range(40))
def test_kept_rows_are_each_devices_own_old_ones_once_or_are_refused(seed):
    draw = np.random.default_rng(seed)
    rows, owners, windows = draw.integers(0, 30, 40), draw.integers(0, 3, 40), draw.integers(1, 4, 40)
    train = cfl.RowIndex.build(rows, owners, windows, 3, 3)  # devices may share a row
    partition, old = cfl.Partition(list("abc"), train, train, train, rows[:0]), np.flatnonzero(windows < 3)
    pairs = np.stack([owners, rows], 1)[draw.choice(old, 12)]
    pairs[0] += draw.integers(-1, 2) * np.array([0, 1])
    pairs[1, 0] = draw.integers(3) if seed % 2 else pairs[1, 0]
    halves = [Buffers.build(half[:, 1], half[:, 0], 3) for half in np.split(pairs, 2)]
    keepers = [part(cfl.Defence, kept_rows=lambda *_: [], all_kept_rows=lambda _, h=h: h) for h in halves]
    asked = set(map(tuple, pairs.tolist()))
    if asked <= set(zip(owners[old], rows[old], strict=True)):
        kept = kept_by(keepers, partition, 3)
        assert list(zip(kept.holders(), kept.rows, strict=True)) == sorted(asked)
    else:
        with pytest.raises(cfl.CflError, match="own training rows"):
            kept_by(keepers, partition, 3)


class Halves(cfl.Defence):
    def on_window_end(self, window):
        self.federation.weights.load(self.federation.weights.flat() / 2)


class ServesHalf(cfl.Defence):
    def served(self, weights):
        return weights / 2


@pytest.mark.parametrize(
    ("defence", "trained", "served"), [(Halves, [2, 5.5], 2.75), (ServesHalf, [2, 6], 3)]
)
def test_evaluation_attribution_and_the_saved_model_follow_the_served_weights(
    tmp_path, defence, trained, served
):
    run, rounds = toy_fit(tmp_path, **TWO_WINDOWS, defences=[defence], attribution={"by_device": True})
    assert path(rounds) == trained and weights_of(run)["w"].item() == served
    assert run.loss_matrix[1].tolist() == [0, 0.5, served**2 / 2]
    assert run.table("attribution").contribution.tolist() == pytest.approx([served**2 / 2 - 0.5] * 2)
    after_the_round = 5.5 if defence is Halves else 3
    devices = run.table("attribution_devices").query("device_id == 'device-0'")
    assert devices.contribution.tolist() == pytest.approx([after_the_round**2 / 2 - 0.5] * 2)


class Counting:
    """A part whose effect depends on how often it has acted, and on torch's generator."""

    calls = 0

    def count(self):
        self.calls += 1
        return self.calls

    def state_dict(self):
        return {"calls": self.calls}


class Rotating(Counting, cfl.Sampler):
    def sample(self, candidates, rng):
        return [self.count() % 3]


class Fading(Counting, cfl.Aggregator):
    def combine(self, cohort, rng):
        return cohort.delta / self.count() + rng.normal()


class Jittering(Counting, cfl.ServerRule):
    def step(self, weights, update):
        weights.load(weights.flat() + update + torch.rand(1) / self.count())


class Shrinking(Counting, cfl.Defence):
    def on_round_end(self, round):
        self.federation.weights.load(round.after - torch.rand(1) / self.count())


def test_every_part_resumes_with_its_state(tmp_path):
    federated = {
        "sampler": Rotating(),
        "aggregator": Fading,
        "server_rule": Jittering,
        "rounds_per_window": 2,
    }
    keys = {"train": [[1, 2]] * 3, "federated": federated, "defences": [Shrinking, Shrinking]}
    for index in (1, 2, 3):
        with pytest.raises(cfl.Interrupted):
            toy_fit(tmp_path / "a", **keys, callbacks=[Disturb([index], send(signal.SIGTERM))])
    assert_same_results(*(toy_fit(tmp_path / name, **keys, callbacks=[Disturb()])[0] for name in "ab"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"federated": {"sampler": part(cfl.Sampler, sample=lambda *_: [0, 0])}}, "distinct device numbers"),
        ({"federated": {"sampler": part(cfl.Sampler, reporting=lambda *_: [5])}}, "distinct device numbers"),
        ({"defences": [part(cfl.Defence, kept_rows=lambda *_: [1])]}, "rows from earlier windows"),
        ({"defences": [part(cfl.Defence, kept_rows=lambda *_: [3])]}, "rows from earlier windows"),
        (
            {"defences": [ServesHalf, part(ServesHalf, serves_first=True)]},
            "Mine works on the trained weights",
        ),
        ({"federated": {"aggregator": Fading}, "attribution": {"by_device": True}}, "weighted mean"),
    ],
)
def test_a_part_that_breaks_its_contract_is_refused(tmp_path, keys, message):
    with pytest.raises(cfl.CflError, match=message):
        toy_fit(tmp_path, **TWO_WINDOWS, **keys)


@pytest.mark.parametrize(
    "steer", [lambda model: model.w.data.add_(1), lambda model: model.requires_grad_(False)]
)
def test_a_callback_that_touches_the_weights_is_refused(tmp_path, steer):
    callback = part(cfl.Callback, on_round_start=lambda self, run, jobs: steer(run.model))
    with pytest.raises(cfl.CflError, match="on_round_start changed or froze"):
        toy_fit(tmp_path, **TWO_DEVICES, callbacks=[callback])


def test_a_callback_cannot_edit_the_cohort_or_the_settings(tmp_path):
    class Meddles(cfl.Callback):
        def on_round_start(self, run, jobs):
            run.config.federated.cohort_size = 1
            for edit in (
                lambda: jobs.pop(),
                lambda: jobs[1].steps.pop(),
                lambda: jobs[1].steps[0].rows.fill(0),
            ):
                with contextlib.suppress(AttributeError, ValueError):
                    edit()

        def on_round_end(self, run, round):
            round.after.zero_(), round.record.clear()

    run, _ = toy_fit(tmp_path, **TWO_DEVICES, federated={"rounds_per_window": 2}, callbacks=[Meddles()])
    assert weights_of(run)["w"].item() == 5.25 and run.table("rounds").examples.tolist() == [4, 4]


def test_a_task_makes_its_own_batches_and_scores(tmp_path):
    class Doubled(Mean, cfl.Task):
        def make_batch(self, data, rows, key):
            return {"target": 2 * data.batch(rows, key)["target"]}

        def scores(self, batch):
            return {"distance": (self.w - batch["target"]).abs()}

    run, rounds = toy_fit(tmp_path, **TWO_DEVICES, model=Doubled)
    assert path(rounds) == [7] and run.summary["distance_by_window"] == [(7 + 5) / 2]
    assert run.table("score_distance").score_sum.tolist() == [2, 12]


def test_fit_saves_each_rounds_delta_and_gradients(tmp_path):
    toy_fit(tmp_path, [[1, 1, 1]], targets=[4.0, 10.0, 2.0, 0.0, 1.0, 2.0], attribution={"save_steps": True})
    steps = [load_file(path) for path in sorted((tmp_path / "steps").iterdir())]
    names = ["delta/w", "gradient/1/w", "gradient/2/w", "gradient/3/w"]  # w goes 2, 6, 4
    assert np.array([[step[name].item() for name in names] for step in steps]).tolist() == [
        [4, 4, 3, 2],
        [-2, 5, 4, 3],
    ]


def test_a_defence_sees_the_last_ones_move_and_a_callback_the_served_model(tmp_path):
    seen = []
    doubles = part(
        cfl.Defence, on_round_end=lambda self, round: self.federation.weights.load(2 * round.after)
    )
    looks = part(cfl.Callback, on_window_end=lambda self, run, window: seen.append(run.model.w.item()))
    _, rounds = toy_fit(tmp_path, **TWO_DEVICES, defences=[doubles, doubles, ServesHalf], callbacks=[looks])
    assert path(rounds) == [14] and seen == [7]


def test_any_noised_aggregator_rules_out_a_statistic(tmp_path):
    with pytest.raises(cfl.CflError, match="EWC has devices report a statistic"):
        toy_fit(
            tmp_path,
            **TWO_WINDOWS,
            defences=["EWC"],
            federated={"aggregator": part(cfl.Aggregator, adds_noise=True)},
        )
