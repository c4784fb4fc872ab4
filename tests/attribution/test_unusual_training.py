"""Modules and Trainers that are not plain. Plain PyTorch gives the right value for each."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback, ModelPruning, WeightAveraging
from torch import nn
from torch.ao.quantization import FakeQuantize
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from cfl.attribution import tracked
from cfl.attribution.callback import ForgettingAttribution


def task(first, shift):
    ids = torch.arange(first, first + 10).view(5, 2)
    return ids, (ids[:, 0] + shift) % 3


OLD, NEW = [task(0, 0)], [task(6, 1)] * 4


def losses(module, batch):
    return F.cross_entropy(module(batch[0]), batch[1], reduction="none")


class Net(lightning.LightningModule):
    def __init__(self, middle=nn.Tanh, bag=False, reentrant=None, **lookup):
        super().__init__()
        torch.manual_seed(1)
        self.table, self.reentrant = (nn.EmbeddingBag if bag else nn.Embedding)(16, 5, **lookup), reentrant
        self.body = nn.Sequential(nn.Linear(5, 6), middle(), nn.Linear(6, 3))

    def forward(self, ids):
        states = self.table(ids)
        states = states.mean(1) if states.dim() == 3 else states
        if self.reentrant is None:
            return self.body(states)
        states = states.requires_grad_() if torch.is_grad_enabled() else states
        return checkpoint(self.body, states, use_reentrant=self.reentrant)

    def training_step(self, batch, _):
        return losses(self, batch).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.2)


def fit(module, *callbacks):
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=list(callbacks), **off)
    trainer.fit(module, torch.utils.data.DataLoader(NEW, batch_size=None))
    return module


@torch.no_grad()
def old_loss(module):
    return float(losses(module.eval(), OLD[0]).mean())


def explained(build, before=(), after=()):
    """Train under the callback, which must account for the whole change in the old loss."""
    attribution = ForgettingAttribution(OLD, losses)
    change = old_loss(fit(build(), *before, attribution, *after)) - old_loss(build())
    totals = attribution.totals().iloc[0]
    assert abs(change) > 0.01 and totals.true_change == pytest.approx(change, abs=1e-5)
    assert totals.attributed == pytest.approx(change, rel=0.03, abs=2e-3)
    return attribution


def assert_same_shares(first, second):
    assert first.by_tensor().contribution.tolist() == pytest.approx(
        second.by_tensor().contribution.tolist(), abs=1e-5
    )


def pruning(**options):
    return ModelPruning("l1_unstructured", amount=0.4, **options)


def halve(_, module):
    module.body[0].weight.data.mul_(0.5)


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    "mover",
    [
        WeightAveraging,
        pruning,
        lambda: pruning(make_pruning_permanent=False, use_lottery_ticket_hypothesis=False),
        lambda: LambdaCallback(on_fit_end=halve),
    ],
)
def test_another_callback_moves_the_weights(mover, side):
    names = explained(Net, **{side: [mover()]}).by_tensor().parameter
    assert sorted(names) == sorted(dict(Net().named_parameters()))


def test_a_module_that_came_pruned():
    def build():
        prune.l1_unstructured((module := Net()).body[0], "weight", 0.5)
        return module

    shares = explained(build).by_element()["old"]["body.0.weight"]
    assert ((shares == 0) == (build().body[0].weight_mask == 0)).all()


def with_frozen_layer():
    (module := Net()).body[0].requires_grad_(False)
    return module


def test_a_frozen_layer_that_something_moves_is_followed_or_named(monkeypatch):
    explained(with_frozen_layer, after=[LambdaCallback(on_train_epoch_end=halve)])
    monkeypatch.setattr(tracked, "MAX_FROZEN_COPIED", 0)
    attribution = ForgettingAttribution(OLD, losses)
    with pytest.warns(UserWarning, match=r"frozen parameter body\.0\.weight changed"):
        final = fit(with_frozen_layer(), attribution, LambdaCallback(on_train_epoch_end=halve))
    assert attribution.totals().true_change[0] == pytest.approx(old_loss(final) - old_loss(Net()), abs=1e-5)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_steps_that_the_trainer_does_not_count(with_optimizer):
    class ByHand(Net):
        automatic_optimization = False

        def training_step(self, batch, _):
            self.zero_grad()
            self.manual_backward(losses(self, batch).mean())
            if with_optimizer:
                return self.optimizers(use_pl_optimizer=False).step()
            for parameter in self.parameters():
                parameter.data -= 0.2 * parameter.grad

    attribution = explained(ByHand)
    assert attribution.totals().steps[0] == 8
    assert_same_shares(attribution, explained(Net))


class Merging(nn.Linear):
    """Folds an offset into its bias in eval mode, as some LoRA layers do."""

    def __init__(self):
        super().__init__(6, 6)

    def train(self, mode=True):
        self.bias.data += self.training - mode
        return super().train(mode)


class Clamping(nn.Linear):
    """Edits a weight, a buffer and an attribute in its forward pass."""

    def __init__(self):
        super().__init__(6, 6)
        self.register_buffer("seen", torch.zeros((), dtype=torch.long))
        self.calls = 0

    def forward(self, inputs):
        self.weight.data.mul_(0.99)
        self.seen += 1
        self.calls += 1
        return super().forward(inputs) + 0.01 * self.calls * inputs


@pytest.mark.parametrize(
    "options",
    [
        {"max_norm": 1.0},
        {"max_norm": 1.0, "bag": True},
        {"middle": Merging},
        {"middle": Clamping},
        {"middle": FakeQuantize},
        {"middle": lambda: nn.utils.spectral_norm(nn.Linear(6, 6))},
    ],
)
def test_observing_changes_nothing(options):
    alone = copy.deepcopy(fit(Net(**options)).state_dict())
    observed = fit(Net(**options), ForgettingAttribution(OLD, losses)).state_dict()
    torch.testing.assert_close(observed, alone, rtol=0, atol=0)


@pytest.mark.parametrize("bag", [False, True])
def test_max_norm_is_part_of_the_path(bag):
    explained(lambda: Net(bag=bag, max_norm=1.0))


@pytest.mark.parametrize("bag", [False, True])
def test_sparse_gradients(bag):
    assert_same_shares(explained(lambda: Net(bag=bag, sparse=True)), explained(lambda: Net(bag=bag)))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_activations(reentrant):
    def behind_a_frozen_table(**options):
        (module := Net(**options)).table.requires_grad_(False)
        return module

    for build in (Net, behind_a_frozen_table):
        assert_same_shares(explained(lambda build=build: build(reentrant=reentrant)), explained(build))
    explained(lambda: Net(lambda: nn.BatchNorm1d(6), reentrant=reentrant))
