"""Loading operator libraries. Detectron's operators are built in, and no other library can be loaded."""

__all__ = ["GetImportedOpsLibraries", "InitOpsLibrary"]

_libraries: set[str] = set()


def InitOpsLibrary(name: str, trigger_lazy: bool = True) -> None:
    """Note the name and load nothing. An operator that is then missing is reported where it is used."""
    _libraries.add(name)


def GetImportedOpsLibraries() -> set[str]:
    """The names that `InitOpsLibrary` was given."""
    return _libraries
