"""The models that a server has, by name, as its config changes."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from headrace.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    printable,
)
from headrace.serving import config
from headrace.serving.config import Batching, ModelConfig
from headrace.serving.options import Options
from headrace.serving.servable import Servable
from headrace.serving.status import log, quoted
from headrace.serving.versions import ServedModel, Version

Choice = int | str | None
"""A version's number or its label. None stands for the latest."""


class Manager:
    def __init__(self, options: Options, batching: Batching | None) -> None:
        self._options, self._batching = options, batching
        self.models: dict[str, ServedModel] = {}
        """Also those that have left the config, whose status can still be asked for."""
        self._config: list[ModelConfig] = []
        self._folders = list(options.allow_models_under)
        self._load_slots = asyncio.Semaphore(max(options.num_load_threads, 1))
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._config_watcher: asyncio.Task[None] | None = None

    def find(self, name: str, choice: Choice) -> Servable:
        if not name:
            raise InvalidArgumentError("ModelSpec has no name specified.")
        model, number = self.models.get(name), self._number(name, choice)
        if model and (found := model.latest if number is None else model.available.get(number)):
            return found
        name = quoted(name)
        request = f"Latest({name})" if number is None else f"Specific({name}, {number})"
        raise NotFoundError(f"Servable not found for request: {request}")

    def _number(self, name: str, choice: Choice) -> int | None:
        if not isinstance(choice, str):
            return choice
        if name not in self._watchers or choice not in self.models[name].config.labels:
            raise InvalidArgumentError(f"Unrecognized servable version label: {quoted(choice)}")
        return self.models[name].config.labels[choice]

    def status(self, name: str, choice: Choice) -> list[Version]:
        """The newest first."""
        versions = self.models[name].versions if name in self.models else {}
        if not versions and not isinstance(choice, int):
            raise NotFoundError(f"Could not find any versions of model {quoted(name)}")
        if (number := self._number(name, choice)) is None:
            return [versions[n] for n in sorted(versions, reverse=True)]
        if number not in versions:
            raise NotFoundError(f"Could not find version {number} of model {quoted(name)}")
        return [versions[number]]

    async def start(self, configs: list[ModelConfig]) -> None:
        """Returns once each model has a version that serves."""
        options = self._options
        self._folders += (each.base_path for each in configs)
        self._config = configs
        models = [self._model(each) for each in configs]
        for model in models[:1]:
            model.wants_example = bool(options.rest_api_port)
        await asyncio.gather(*(model.refresh() for model in models))
        for model in models:
            while model.problem:
                if options.model or model.has_given_up:
                    raise model.problem
                await asyncio.sleep(options.file_system_poll_wait_seconds or 1)
                await model.refresh()
        for model in models:
            if not options.allow_version_labels_for_unavailable_models:
                for version in model.config.labels.values():
                    self._require_available(model.config.name, version)
            self._watch(model, has_looked=True)
        if options.model_config_file and options.model_config_file_poll_wait_seconds > 0:
            self._config_watcher = asyncio.create_task(self._poll_config())

    async def stop(self) -> None:
        tasks = [x for x in (*self._watchers.values(), self._config_watcher) if x]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def reload(self, configs: list[ModelConfig]) -> None:
        """For a client. It waits for the models that are new, as TensorFlow Serving does."""
        config.require_under(self._folders, configs)
        for model in self._apply(configs):
            await model.first_look.wait()
            if model.problem:
                raise FailedPreconditionError(
                    f"Model {quoted(model.config.name)} did not become available: {model.problem}"
                )

    def _apply(self, configs: list[ModelConfig]) -> list[ServedModel]:
        """All of it or nothing. Gives the models that are new."""
        self._check_labels(configs)
        before, self._config = {each.name: each for each in self._config}, configs
        for name in before.keys() - {each.name for each in configs}:
            self._watchers.pop(name).cancel()
            self.models[name].withdraw_all()
        for each in configs:
            if each != before.get(each.name):
                self._watch(self._model(each), has_looked=False)
        return [self.models[each.name] for each in configs if each.name not in before]

    def _check_labels(self, configs: Sequence[ModelConfig]) -> None:
        """The flag frees only labels that are new, so that one in use never leads nowhere."""
        is_lenient = self._options.allow_version_labels_for_unavailable_models
        before = {each.name: each.labels for each in self._config}
        for each in configs:
            for label, version in each.labels.items():
                was = before.get(each.name, {}).get(label)
                if was != version and not (is_lenient and was is None):
                    self._require_available(each.name, version)

    def _require_available(self, name: str, version: int) -> None:
        if name not in self.models or version not in self.models[name].available:
            raise FailedPreconditionError(
                f"Request to assign label to version {version} of model {quoted(name)}, "
                "which is not currently available for inference"
            )

    def _model(self, given: ModelConfig) -> ServedModel:
        fresh = ServedModel(given, self._options, self._batching, self._load_slots)
        model = self.models.setdefault(given.name, fresh)
        model.config = given
        return model

    def _watch(self, model: ServedModel, *, has_looked: bool) -> None:
        if not has_looked:
            model.changed.set()
        if model.config.name not in self._watchers:
            model.first_look.clear()
            self._watchers[model.config.name] = asyncio.create_task(model.watch())

    async def _poll_config(self) -> None:
        path, complaint = self._options.model_config_file, ""
        assert path
        while True:
            await asyncio.sleep(self._options.model_config_file_poll_wait_seconds)
            try:
                configs = await asyncio.to_thread(config.read_models, path)
                if configs != self._config:
                    self._apply(configs)
                    self._folders = [*{*self._folders, *(each.base_path for each in configs)}]
                complaint = ""
            except Error as error:
                if complaint != (complaint := str(error)):
                    log.error("The config stays as it was: %s", printable(complaint))
