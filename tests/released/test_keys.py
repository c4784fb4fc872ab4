"""Every command, flag, config key and shipped config of release 0.1.0 is still accepted."""

import io
from contextlib import redirect_stdout, suppress

import pytest
import yaml

from cfl.cli import main
from tests.released import commands

SHARED = """seed=1 out_dir=elsewhere checkpoint.every_seconds=5 wandb.mode=online,offline,disabled wandb.project=p
    wandb.group=g wandb.entity=e attribution.rule=left,trapezoid attribution.probe_size=9 attribution.tolerance=0.5"""
IMAGES = "data.root=images data.download=false data.max_train_examples=9 data.max_test_examples=9"
REPLAY = "replay.size=9 replay.rounding=floor"
SERVER = "federated.server_optimizer"

# Under each command line, its keys, each with one or more values other than its default.
KEYS = {
    "fit": f"""{SHARED} regularizer=ModelRegularizer
        replay=NaiveUniform,ApproximateUniform,FixedProportion,Unbounded
        callbacks=tests.released.plugins.Tally
        data.source=rows.csv data.device_column=d data.time_column=t data.text_column=x data.window_column=w
        data.split_column=s data.start=2024-03-01 data.windows=3 data.window_length=6mo data.test_length=1d
        data.max_test_examples=9 data.validation_fraction=0.1 data.shuffle_time=true data.max_devices=9 data.seed=1
        data.tokenizer=scratch:nano data.max_tokens=9 data.cut_vocabulary=true data.time_format=ms
        data.day_first=true data.timezone=Europe/Paris data.separator=tab data.quoting=false data.encoding=cp1251
        data.skip_bad_rows=true data.synthetic.devices=9 data.synthetic.drift=0 data.synthetic.rate=2
        data.synthetic.warmup_weeks=2 model.dropout=0.3
        model.name=scratch:nano,scratch:micro,scratch:mini,scratch:small,scratch:base
        warmup.epochs=0.5 warmup.lr=0.01 warmup.batch_size=9 warmup.max_examples=9 warmup.seed=1
        federated.rounds_per_window=9 federated.cohort_size=9 federated.local_epochs=2 federated.client_batch_size=9
        federated.client_lr=0.5 federated.client_clip_norm=2,null federated.max_examples_per_device=9
        federated.weighting=uniform federated.include_idle_devices=true federated.engine=fast,reference
        federated.schedule=static federated.memory_budget_mb=99 federated.eval_batch_size=9
        {SERVER}.lr=0.5 {SERVER}.momentum=0.9
        {SERVER}.dampening=0.1 {SERVER}.weight_decay=0.1 {SERVER}.nesterov=true
        attribution.enabled=true attribution.by_device=true fabric.accelerator=cpu,cuda fabric.devices=2,auto,[1]
        fabric.num_nodes=2 fabric.precision=64-true,bf16-mixed,16-mixed,64""",
    "fit --seed 1": f"""data=ImageData model=CNN callbacks+=tests.released.plugins.Tally
        {SERVER}=Adam,AdamW,Adagrad,RMSprop,torch.optim.Adamax""",
    "fit --replay NaiveUniform": "replay.init_args.size=9 replay.rounding=floor",
    "fit --replay Unbounded --regularizer ModelRegularizer": "replay=NoReplay regularizer=null",
    f"fit --data ImageData --model CNN --{SERVER} Adam": f"data=TextData model=MaskedLM {SERVER}=SGD",
    "fit --replay ApproximateUniform": REPLAY,
    "fit --replay FixedProportion": f"{REPLAY} replay.p=0.5",
    "fit --regularizer ModelRegularizer": "regularizer.mu=0.5",
    f"fit --{SERVER} Adam": f"{SERVER}.lr=0.5 {SERVER}.eps=0.1",
    "fit --callbacks tests.released.plugins.Tally": "callbacks.file_name=other.txt",
    "fit --data ImageData --model CNN": f"""{IMAGES} data.scenario=itl,idl data.domain=inverted data.devices=9
        data.dirichlet_alpha=0.5 data.validation_fraction=0.1 data.seed=1 model.dropout=0.5 model.heads=2""",
    "inspect": "data.source=rows.csv replay=NaiveUniform",
    "localize": f"""{SHARED} {IMAGES} scenario=idl,icl domain=inverted max_tasks=2 epochs_per_task=1 batch_size=9
        lr=0.1 dropout=0.5 accelerator=cpu,cuda attribution.enabled=false attribution.save_steps=true""",
}
CONFIGS = {
    "fit": "alexa_like commits federated_mnist paper_scale",
    "localize": "mnist_icl mnist_idl mnist_itl",
}
GRIDS = "control_equal_compute control_time_shuffled drift_check fgt_laptop fgt_paper localize_paper"
FLAGS = {
    "fit": "--config --print_config",
    "inspect": "--config --print_config",
    "localize": "--config --print_config",
    "sweep": "--config --out_dir --list --index --jobs --submit --dry_run --print_config --sbatch. --sbatch_report.",
    "report": "--out_dir --wandb auto online offline disabled",
    "dashboard": "--project --entity --group --command fit localize",
}


def output(line):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(line.split()) == 0, line
    return printed.getvalue()


def printed_config(line):
    return yaml.safe_load(output(f"{line} --print_config"))


def leaves(value, path=""):
    if not isinstance(value, dict):
        return {(path, str(value))}
    return set().union(*(leaves(item, f"{path}.{key}") for key, item in value.items()))


@pytest.mark.parametrize("line", KEYS)
def test_every_key_is_accepted_and_changes_the_config(line):
    """Every key's first value goes in one command, every second value in the next, and so on."""
    keys = {key: values.split(",") for key, values in (entry.split("=") for entry in KEYS[line].split())}
    before = leaves(printed_config(line))
    for turn in range(max(map(len, keys.values()))):
        flags = [f"--{key} {values[turn]}" for key, values in keys.items() if turn < len(values)]
        changed = leaves(printed_config(" ".join([line, *flags]))) - before
        assert len(changed) >= len(flags), (flags, changed)


def test_an_unknown_key_is_refused():
    assert main(["fit", "--federated.no_such_key", "1", "--print_config"]) == 2


@pytest.mark.parametrize("command", CONFIGS)
def test_the_shipped_configs_are_found_from_any_folder(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for name in CONFIGS[command].split():
        assert "seed" in printed_config(f"{command} --config configs/{name}.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("name", GRIDS.split())
def test_the_shipped_grids_are_found_from_any_folder(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert "seed" in printed_config(f"sweep --index 0 --config configs/sweeps/{name}.yaml")


@pytest.mark.parametrize("command", FLAGS)
def test_every_command_has_its_flags(capsys, command):
    with suppress(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert [flag for flag in FLAGS[command].split() if flag not in text] == []
    assert command in output("--help")


def test_version():
    assert output("--version").startswith("cfl ")


def test_a_sweep_takes_the_flags_for_slurm(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "grid.yaml").write_text(commands.GRID)
    text = output(
        "sweep --config grid.yaml --submit --dry_run --jobs 2 --index 0-1 --seed 3 "
        "--sbatch.time 8:00:00 --sbatch_report.time 0:05:00"
    )
    assert all(
        part in text for part in ("0-1%2", "8:00:00", "0:05:00", "sweep_array.sbatch", "report.sbatch")
    )
