"""The `dashboard` command: save a W&B workspace whose panels show what `fit` or `localize` logs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cfl.commands.report import Parser
from cfl.errors import CflError, require
from cfl.report.settings import WandbConfig
from cfl.report.wandb_session import cause_of, without_error_reports


def main(argv: Sequence[str]) -> int:
    """Save the workspace as a new view of the project, and print its address."""
    options = _parser().parse_args(list(argv))
    without_error_reports()
    import wandb

    try:
        logged_in = wandb.login(prompt=False, verify=False)
        require(
            logged_in,
            "A dashboard needs W&B online. Run `wandb login` or set WANDB_API_KEY, and unset WANDB_MODE.",
        )
        entity = options.entity or wandb.Api().default_entity
        require(entity, "This W&B login has no default user or team. Give --entity.")
        saved = build(entity, options.project, options.group, options.command).save()
    except CflError:
        raise
    except Exception as error:  # W&B's client raises many unrelated kinds
        raise CflError(
            f"W&B did not save the dashboard ({cause_of(error)}). Check the login, --entity and --project. "
            "A project exists once a run has been logged or synced to it."
        ) from error
    print(f"Dashboard: {saved.url}")
    return 0


def build(entity: str, project: str, group: str | None, command: str) -> Any:
    """The workspace. Runs are grouped by setting, so a line is a mean over seeds."""
    import wandb_workspaces.workspaces as ws

    filters = [
        ws.Metric("JobType").isin([command, "report"]),
        *([ws.Metric("Group") == group] if group else []),
    ]
    sections = _fit_panels() if command == "fit" else _localize_panels()
    return ws.Workspace(
        entity=entity,
        project=project,
        name=f"cfl {command}" + (f": {group}" if group else ""),
        sections=[ws.Section(name=name, panels=panels, is_open=True) for name, panels in sections.items()],
        settings=ws.WorkspaceSettings(x_axis="window", max_runs=30),
        runset_settings=ws.RunsetSettings(filters=ws.And(*filters), groupby=[ws.Config("setting")]),
    )


def _fit_panels() -> dict[str, list[Any]]:
    return {
        "How much was forgotten": [
            _line("FgT of window 1", "fgt/window_01", "window", "nats"),
            _line("FgT, mean over windows", "fgt/mean", "window", "nats"),
            _line("FgT, pooled", "fgt/pooled", "window", "nats"),
            _line("Pooled test loss", "loss/pooled", "window", "nats"),
            _lines("FgT by window", r"^fgt/window_\d+$"),
            _lines("Test loss by window", r"^loss/window_\d+$"),
        ],
        "Where": [
            _chart("Mean FgT by layer (nats)", "sweep/fgt_by_layer", label="layer", value="contribution"),
            _chart(
                "Change in earlier windows' loss, by layer (nats)",
                "sweep/layers_over_time",
                x="trained_on",
                y="contribution",
                stroke="layer",
            ),
            _table("sweep/fgt_by_layer_table"),
        ],
        "Where, in each run": [
            _chart(
                "Mean FgT by layer (nats)", "charts/attribution_by_layer", label="group", value="contribution"
            ),
        ],
        "What did best, at what cost": [
            _bars("Final loss (nats)", "final_loss"),
            _bars("Old examples stored", "stored_examples"),
            _bars("Examples trained on", "examples_trained"),
            _chart("RCP against the static run (%)", "sweep/rcp", label="setting", value="rcp"),
            _table("sweep/settings"),
            _table("sweep/differences"),
        ],
        "Was training stable": [
            _line("Training loss", "train/loss", "round", "nats"),
            _line("Norm of the mean delta", "train/update_norm", "round", "L2 norm"),
            _line("Largest device's weight", "train/largest_weight", "round", "share of the cohort"),
        ],
    }


def _localize_panels() -> dict[str, list[Any]]:
    title = "Change in task 1's probe loss during task 2 (nats)"
    return {
        "How much was forgotten": [
            _line("Accuracy on task 1", "accuracy/task_01", "window", "share correct"),
            _line("FgT of task 1", "fgt/window_01", "window", "nats"),
            _bars("Change in task 1's test loss during task 2 (nats)", "full_change"),
        ],
        "Where": [
            _chart(title, "charts/attribution_by_layer", label="parameter", value="contribution"),
            _chart(title, "charts/attribution_over_time", x="step", y="contribution", stroke="parameter"),
            _table("tables/attribution_totals"),
            _table("sweep/localize_layers"),
        ],
    }


def _line(title: str, key: str, axis: str, unit: str) -> Any:
    from wandb_workspaces.reports.v2 import LinePlot

    return LinePlot(title=title, x=axis, y=[key], title_x=axis, title_y=unit, groupby_rangefunc="stderr")


def _lines(title: str, pattern: str) -> Any:
    from wandb_workspaces.reports.v2 import LinePlot

    return LinePlot(
        title=title,
        x="window",
        metric_regex=pattern,
        title_x="window",
        title_y="nats",
        groupby_rangefunc="stderr",
    )


def _bars(title: str, key: str) -> Any:
    from wandb_workspaces.reports.v2 import BarPlot

    return BarPlot(title=title, metrics=[key], groupby_rangefunc="stderr")


def _table(key: str) -> Any:
    from wandb_workspaces.reports.v2 import WeavePanelSummaryTable

    return WeavePanelSummaryTable(table_name=key)


def _chart(title: str, key: str, **fields: str) -> Any:
    from wandb_workspaces.reports.v2 import CustomChart

    chart = CustomChart.from_table(f"{key}_table", chart_fields=fields, chart_strings={"title": title})
    chart.chart_name = "wandb/bar/v0" if "label" in fields else "wandb/line/v0"
    return chart


def _parser() -> Parser:
    parser = Parser(
        prog="cfl dashboard",
        description="Save a ready W&B workspace for a project's runs, as a new view. It needs a W&B login.",
    )
    parser.add_argument(
        "--project", metavar="NAME", default=WandbConfig.project, help="The runs' wandb.project."
    )
    parser.add_argument("--entity", metavar="NAME", help="The W&B user or team; by default, the login's.")
    parser.add_argument("--group", metavar="NAME", help="Show only this wandb.group, such as a sweep's name.")
    parser.add_argument("--command", choices=["fit", "localize"], default="fit", help="Whose runs to show.")
    return parser
