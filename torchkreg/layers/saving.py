"""A module whose buffers are sized by the data it was fitted to, and how it is saved."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchkreg.core import plain
from torchkreg.core.modules import tensors_of, transaction
from torchkreg.layers.structure import require_same

FORMAT_VERSION = 2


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

    def _kind(self) -> str:
        return next(c.__name__ for c in type(self).__mro__ if c.__module__.startswith("torchkreg."))

    def _structure(self) -> dict[str, Any]:
        """The parts that a saved model must share with this one, because loading cannot supply them."""
        return {}

    def _check_loaded(self) -> None:
        """Raise an error if the fitted buffers do not belong together."""

    def get_extra_state(self) -> Tensor:
        fitted = [name for name in self.FITTED if getattr(self, name) is not None]
        return plain.encode(
            {"model": self._kind(), "fitted": fitted} | {name: getattr(self, name) for name in self.SETTINGS}
        )

    def set_extra_state(self, state: Tensor) -> None:
        settings = plain.decode(state)
        for name in self.SETTINGS:
            setattr(self, name, settings[name])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if structure := self._structure():
            destination[prefix + "structure"] = plain.encode(structure)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As for any module, but a state dict that is refused leaves this one as it was."""
        with all_or_nothing(self):
            return super().load_state_dict(state_dict, strict, assign)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict,
        strict: bool,
        missing: list,
        unexpected: list,
        errors: list,
    ) -> None:
        saved = {key.removeprefix(prefix): t for key, t in state_dict.items() if key.startswith(prefix)}
        state_dict.pop(prefix + "structure", None)
        with all_or_nothing(self) if prefix else nullcontext():
            if "_extra_state" in saved or any(name in saved for name in self.FITTED):
                self._make_room(saved)
                if self._structure() and "structure" not in saved and saved["format_version"] > 1:
                    missing.append(prefix + "structure")
            if prefix + "format_version" in state_dict:
                state_dict[prefix + "format_version"] = torch.tensor(
                    FORMAT_VERSION, device=saved["format_version"].device
                )
            super()._load_from_state_dict(
                state_dict, prefix, metadata, strict, missing, unexpected, own := list[str]()
            )
            if own:
                raise RuntimeError("\n".join(own))
            self._check_loaded()
            # Inside another module, torch would load the children only after this has been committed.
            for name, child in self.named_children() if prefix else ():
                part = {
                    key.removeprefix(f"{name}."): t for key, t in saved.items() if key.startswith(f"{name}.")
                }
                child.load_state_dict(part, False, metadata.get("assign_to_params_buffers", False))

    def _make_room(self, saved: dict[str, Tensor]) -> None:
        _require_keys(saved, ["format_version", "_extra_state"])
        if (version := int(saved["format_version"])) > FORMAT_VERSION:
            raise ValueError(
                f"the state dict has format {version}, but this release reads up to {FORMAT_VERSION}"
            )
        settings = plain.decode(saved["_extra_state"])
        if settings["model"] != self._kind():
            raise ValueError(
                f"the state dict is of a {settings['model']}, but this model is a {self._kind()}"
            )
        if "structure" in saved:
            require_same(plain.decode(saved["structure"]), json.loads(json.dumps(self._structure())))
        # Format 1 lists neither its structure nor its buffers, so it is taken as it comes.
        fitted = settings["fitted"] if version > 1 else [name for name in self.FITTED if name in saved]
        _require_keys(saved, fitted)
        with torch.inference_mode(False):
            for name in self.FITTED:
                setattr(
                    self, name, torch.empty_like(saved[name], device=self.device) if name in fitted else None
                )
            for name, parameter in self.named_parameters(recurse=False):
                parameter.data = parameter.data.to(saved.get(name, parameter).dtype)


def all_or_nothing(module: nn.Module) -> AbstractContextManager[None]:
    """A `transaction` that covers every tensor but the fitted buffers, which are only ever replaced."""
    stored = (part for part in module.modules() if isinstance(part, StoredModule))
    fitted = {id(getattr(part, name)) for part in stored for name in part.FITTED}
    return transaction(module, (tensor for tensor in tensors_of(module) if id(tensor) not in fitted))


def _require_keys(saved: dict[str, Tensor], names: list[str]) -> None:
    if absent := [name for name in names if name not in saved]:
        raise RuntimeError(
            f"the state dict lacks {', '.join(absent)}, without which the rest is another model. A sharded "
            "model is saved by whole_state_dict, and an embedding alone loads into model.embedding"
        )
