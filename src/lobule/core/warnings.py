"""Warnings that programs identify by a code, and people read as text."""

from typing import Self

UNKNOWN_CODE = "other"


class WarningMessage(str):
    """The text of a warning, with a stable snake_case `code`. docs/findings.md lists the codes."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        message = super().__new__(cls, text)
        message.code = code
        return message

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


def get_warning_code(warning: str) -> str:
    """Return the code of `warning`, or `UNKNOWN_CODE` if it is a plain string."""
    return warning.code if isinstance(warning, WarningMessage) else UNKNOWN_CODE
