from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from dcs_fscil.core.plug_ins import with_options

if TYPE_CHECKING:
    from numbers import Integral


def deferred(width: Integral = 8, folder: Path | None = None) -> tuple[Integral, Path | None]:
    return width, folder


def quoted(width: "Integral" = 8, folder: "Path | None" = None) -> "tuple[Integral, Path | None]":  # noqa: UP037
    return width, folder


@pytest.mark.parametrize("function", [deferred, quoted])
def test_options_are_read_when_an_annotation_is_for_type_checkers_only(function):
    options = {"width": "16", "folder": "photos"}
    assert with_options(function, options, "model.options")() == (16, Path("photos"))
