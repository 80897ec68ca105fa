"""Acting at the moment when a program imports a module. It imports nothing heavy itself."""

import importlib.machinery
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import ModuleType

Hook = Callable[[str], AbstractContextManager[None]]


class ImportHook:
    """A finder that runs the bodies of some modules inside `hook(name)`, and leaves the finding to the others."""

    def __init__(self, wants: Callable[[str], bool], hook: Hook) -> None:
        self._wants, self._hook = wants, hook

    def install(self) -> None:
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:  # A new list, since an import may be walking through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._wants(name) or self not in sys.meta_path:
            return None
        later = [each for each in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(each, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        # These loaders serve one module each.
        if spec and isinstance(loader := spec.loader, importlib.machinery.SourceFileLoader):
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                with self._hook(name):
                    execute(module)

            vars(loader)["exec_module"] = exec_module
        return spec


def when_imported(name: str, act: Callable[[ModuleType], None]) -> ImportHook:
    """Call `act` with the module, now or as soon as it is imported. An error of it is the import's."""

    @contextmanager
    def acting(_: str) -> Iterator[None]:
        yield
        act(sys.modules[name])

    hook = ImportHook(name.__eq__, acting)
    if module := sys.modules.get(name):
        act(module)
    else:
        hook.install()
    return hook
