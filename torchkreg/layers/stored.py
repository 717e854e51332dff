"""A module whose buffers are sized by the data it was fitted to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

FORMAT_VERSION = 1


class StoredModule(nn.Module):
    """Saves and loads fitted buffers of any shape, with plain settings and a format version.

    Subclasses list the names of their fitted buffers, which are None until set, and of the attributes
    that are saved beside them, which must survive JSON. A state dict holds only tensors.
    """

    FITTED: ClassVar[tuple[str, ...]] = ()
    SETTINGS: ClassVar[tuple[str, ...]] = ()
    format_version: Tensor

    def __init__(self) -> None:
        super().__init__()
        with torch.inference_mode(False):
            self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
        for name in self.FITTED:
            self.register_buffer(name, None)

    @property
    def device(self) -> torch.device:
        return self.format_version.device

    def _settings(self) -> dict[str, Any]:
        return {"model": self._kind(), **{name: getattr(self, name) for name in self.SETTINGS}}

    def _kind(self) -> str:
        """What a saved model must share with this one, because loading cannot supply it."""
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("torchkreg."))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(list(json.dumps(self._settings()).encode()), dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        settings = _decode(state)
        for name in self.SETTINGS:
            setattr(self, name, settings[name])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if prefix + "format_version" in state_dict and prefix + "_extra_state" in state_dict:
            self._make_room(
                {key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)}
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _make_room(self, saved: dict[str, Tensor]) -> None:
        if (version := int(saved["format_version"])) > FORMAT_VERSION:
            raise ValueError(
                f"the state dict has format {version}, but this release reads up to {FORMAT_VERSION}"
            )
        if (kind := _decode(saved["_extra_state"])["model"]) != self._kind():
            raise ValueError(f"the state dict is of a {kind}, but this model is a {self._kind()}")
        with torch.inference_mode(False):
            for name in self.FITTED:
                setattr(
                    self, name, torch.empty_like(saved[name], device=self.device) if name in saved else None
                )
            for name, parameter in self.named_parameters(recurse=False):
                parameter.data = parameter.data.to(saved.get(name, parameter).dtype)

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """Undo changes to this module's own attributes, buffers and parameters if the block raises."""
        attributes, buffers, device = dict(vars(self)), dict(self._buffers), self.device
        parameters = [(parameter, parameter.detach().clone()) for parameter in self.parameters(recurse=False)]
        try:
            yield
        except BaseException:
            self.to(device)
            vars(self).clear()
            vars(self).update(attributes)
            self._buffers.update(buffers)
            for parameter, value in parameters:
                parameter.data.copy_(value)
            raise


def _decode(state: Tensor) -> dict[str, Any]:
    return json.loads(bytes(state.to(torch.uint8).tolist()))
