"""Hydra loads sweepers only from this namespace, so this one hands the sweep back to the app."""

from collections.abc import Callable
from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class GridSweeper(Sweeper):
    """Calls the task function once for the whole grid instead of once for each point."""

    def __init__(self, params: dict[str, Any] | None) -> None:
        self.params = params or {}

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self.loader = hydra_context.config_loader
        self.task_function: Callable[..., Any] = task_function
        self.config = config

    def sweep(self, arguments: list[str]) -> Any:
        overrides = [f"{key}={value}" for key, value in self.params.items()] + arguments
        return self.task_function(self.config, self.loader, overrides)
