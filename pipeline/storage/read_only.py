"""The base class of folders that can only be read."""

from collections.abc import Iterable
from typing import Any, NoReturn

from pipeline.storage.folders import Folder


class ReadOnly(Folder):
    def temporary(self) -> str:
        self._refuse()

    def put(self, key: str, data: Any, scratch: Folder) -> None:
        self._refuse()

    def put_file(self, key: str, temporary: str) -> None:
        self._refuse()

    def settle(self, keys: Iterable[str]) -> None:
        self._refuse()

    def remove(self, keys: Iterable[str]) -> None:
        self._refuse()

    def _refuse(self) -> NoReturn:
        raise PermissionError(f"{self} can only be read")
