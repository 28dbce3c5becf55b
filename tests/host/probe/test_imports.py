import importlib
import sys

import pytest

from trainquake.host.probe import imports


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(imports, "_executed", set())

    def write(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()

    yield write
    for name in ("inner", "outer"):
        sys.modules.pop(name, None)


def ask_for_outer_once_inner_is_there():
    seen = []
    imports.after("inner", lambda: imports.after("outer", lambda: seen.append(sys.modules["outer"].value)))
    return seen


def test_a_module_that_is_being_imported_is_waited_for(write):
    write("inner", "")
    write("outer", "import inner\nvalue = 1")
    seen = ask_for_outer_once_inner_is_there()
    importlib.import_module("outer")
    assert seen == [1]


def test_an_import_that_fails_is_waited_for_again(write):
    write("inner", "")
    write("outer", "import inner\nraise KeyError")
    seen = ask_for_outer_once_inner_is_there()
    with pytest.raises(KeyError):
        importlib.import_module("outer")
    write("outer", "value = 2")
    importlib.import_module("outer")
    assert seen == [2]


def test_a_callback_that_asks_for_its_own_module_is_answered_at_once(write):
    write("inner", "")
    seen = []
    imports.after(
        "inner", lambda: (imports.after("inner", lambda: seen.append("first")), seen.append("second"))
    )
    importlib.import_module("inner")
    assert seen == ["first", "second"]
