"""The parts of a run: built in and chosen by name, or the user's, chosen by `_target_`."""

import pkgutil
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, Self

from pydantic import Field

from mpt_sweep.errors import UserError, suggestion
from mpt_sweep.specs.base import Line, Spec, digest

JOINT_LOSSES = ("joint_ce", "joint_intersection")
MPT_LOSSES = ("conditional_ce", *JOINT_LOSSES)
LOGIT_SCORES = ("softmax", "energy", "max_energy")


class Quantity(Spec):
    """Something that a detector reports of each image. Its mean over a set is a figure."""

    name: Line
    higher_is_better: bool = True
    # What a diverged run counts as. None leaves it out.
    if_diverged: float | None = None
    # Whether it means nothing on OOD images, as an accuracy does.
    needs_labels: bool = False


class Component(Spec):
    """A model, loss, prior, detector or measurement, as a run stores it."""

    always_hashed = ("options", "target", "code")

    name: Line
    options: dict[str, Any] = Field(default_factory=dict)
    target: str | None = None
    # A hash of the user's source, so that edited code is never taken for what was run.
    code: str | None = None
    # Of our own arithmetic for a detector, raised when what it stored before may be wrong.
    revision: int = 0
    # What planning found out of its size and cost. No part of its identity.
    measured: dict[str, float] = Field(default_factory=dict)
    # What a detector reports besides its score, stored so that a report need not ask it.
    quantities: tuple[Quantity, ...] = ()

    def identity(self) -> dict[str, Any]:
        fields = super().identity().items()
        return {key: value for key, value in fields if key not in ("measured", "quantities")}

    @cached_property
    def key(self) -> str:
        revised = f"-r{self.revision}" if self.revision else ""
        if self.target is None and not self.options:
            return self.name + revised
        fields = {name: getattr(self, name) for name in ("name", *Component.always_hashed)}
        return f"{self.name}-{digest(fields, 8)}{revised}"

    def details(self) -> dict[str, Any]:
        """All but the name that tells this from another."""
        own = {"_target_": self.target, "code": self.code} if self.target else {}
        return self.options | own | ({"revision": self.revision} if self.revision else {})

    def is_revision_of(self, other: "Component") -> bool:
        """Whether the two differ in nothing but an edit to the code, the user's or ours."""
        same = (self.name, self.target, self.options) == (other.name, other.target, other.options)
        return same and (self.code, self.revision) != (other.code, other.revision)


class Entry(Spec):
    """A built-in component. Its fields are its options; its methods build it and give its cost.

    Each kind has a base class that names a package, and any subclass there that has a `name` is
    found. Planning reads those modules, so they import torch only inside their methods.
    """

    kind: ClassVar[str]
    package: ClassVar[str]
    name: ClassVar[str]
    # Fields that are found out, and not chosen.
    measured: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def builtins(cls) -> dict[str, type[Self]]:
        """The entries of this kind, by name."""
        return _entries(cls)

    @classmethod
    def named(cls, name: str) -> type[Self]:
        if name not in (entries := cls.builtins()):
            raise UserError(f"there is no {cls.kind} named {name}.{suggestion(name, entries)}")
        return entries[name]

    @classmethod
    def of(cls, component: Component) -> Self:
        """The entry behind a component that has no `_target_`."""
        key = (cls.kind, component.key, *component.measured.values())
        if key not in _MADE:
            _MADE[key] = cls.named(component.name)(**component.options, **component.measured)
        return _MADE[key]

    def component(self) -> Component:
        """This entry with its options, as runs store it."""
        options = self.identity()
        measured = {name: options.pop(name) for name in self.measured if name in options}
        return Component(name=self.name, options=options, measured=measured)


_MADE: dict[tuple[object, ...], Any] = {}


@cache
def _entries(base: Any) -> dict[str, Any]:
    package = import_module(base.package)
    modules = [
        import_module(f"{base.package}.{each.name}")
        for each in pkgutil.iter_modules(package.__path__)
    ]
    classes = (each for module in modules for each in vars(module).values())
    return {
        vars(each)["name"]: each
        for each in classes
        if isinstance(each, type) and issubclass(each, base) and "name" in vars(each)
    }
