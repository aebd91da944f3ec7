import shutil
import subprocess
import sys
from functools import cache

import pytest

from kuaisim import InputError
from kuaisim.core.native import build
from kuaisim.core.native import library as native
from kuaisim.core.native.library import follow, host_paths, library, mixed_notes, path_name, using

WIDTHS = {"native-avx512": 16, "native-avx2": 8, "native-neon": 4, "native-sse2": 4}
BEST = host_paths()[0]


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.delenv("KUAISIM_KERNELS", raising=False)
    monkeypatch.setattr(native, "_chosen", [])
    monkeypatch.setattr(native, "_load", cache(native._load.__wrapped__))


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A small source in place of the kernels, which is quick to compile."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setattr(build, "BUILT", tmp_path / "built")

    def write(answer):
        exported = '__attribute__((visibility("default")))'
        (tmp_path / "a.c").write_text(f"{exported} int answer(void) {{ return {answer}; }}\n")
        native._chosen.clear()
        native._load.cache_clear()

    return write


def test_the_default_is_the_widest_library_that_this_machine_runs():
    assert path_name() == BEST
    assert library().vector_width() == max(WIDTHS[path] for path in host_paths()[:-1])


@pytest.mark.parametrize("path", host_paths())
def test_the_variable_chooses_a_path(path, monkeypatch):
    monkeypatch.setenv("KUAISIM_KERNELS", path)
    assert path_name() == path
    assert (library() and library().vector_width()) == WIDTHS.get(path)


@pytest.mark.parametrize("value", ["pytorch", *sorted(WIDTHS.keys() - host_paths())])
def test_a_path_that_this_machine_lacks_is_refused(value, monkeypatch):
    monkeypatch.setenv("KUAISIM_KERNELS", value)
    with pytest.raises(InputError, match=f"KUAISIM_KERNELS '{value}'.* from: auto, .*torch"):
        library()


def test_using_ends_with_its_block():
    with using(None):
        assert (library(), path_name()) == (None, "torch")
    assert path_name() == BEST


def test_a_process_follows_another_as_far_as_it_may(monkeypatch):
    for path in [*reversed(host_paths()), "torch"]:
        follow(path)
        assert path_name() == path
    follow("native-avx512")
    assert path_name() == BEST
    monkeypatch.setenv("KUAISIM_KERNELS", "torch")
    follow("torch")
    follow(BEST)
    assert path_name() == "torch"


def test_an_edited_source_is_built_again_and_replaces_its_library(source):
    for answer in (1, 2):
        source(answer)
        assert library().answer() == answer
        assert len(list(build.BUILT.iterdir())) == 1


def test_without_a_compiler_an_outdated_library_gives_way_to_pytorch(source, monkeypatch, caplog):
    source(1)
    assert library().answer() == 1
    source(2)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    assert path_name() == "torch"
    follow(BEST)
    assert library() is None
    (message,) = caplog.messages
    assert "ziglang" in message
    assert "make install" in message


def test_a_damaged_library_gives_way_to_pytorch(source, caplog):
    source(1)
    build.BUILT.mkdir()
    (build.BUILT / build.file_name(native.target_of(BEST))).write_text("damaged")
    assert library() is None
    assert len(caplog.messages) == 1


def test_a_compilers_error_is_reported(source):
    source("undeclared")
    with pytest.raises(build.BuildError, match="undeclared"):
        build.build(["linux-neon"])
    assert not list(build.BUILT.iterdir())


@pytest.mark.skipif(not shutil.which("readelf"), reason="readelf is not on the PATH")
@pytest.mark.parametrize("target", [name for name in build.TARGETS if name.startswith("linux")])
def test_a_library_needs_nothing_that_a_python_process_may_lack(target):
    build.build([target])
    listed = ["readelf", "--dyn-syms", "--wide", build.BUILT / build.file_name(target)]
    symbols = [line.split() for line in subprocess.check_output(listed, text=True).splitlines()]
    assert any(words[-1:] == ["vector_width"] for words in symbols)
    needed = {words[-1] for words in symbols if "UND" in words[:-1]}
    assert needed <= {"memcpy", "memmove", "memset"}


@pytest.mark.parametrize(
    ("records", "is_mixed"),
    [
        ([], False),
        (["torch", "torch"], False),
        (["native-avx2", "native-avx2+torch-gpu"], False),
        (["native-avx2+torch"], True),
        (["native-avx2", "native-avx512"], True),
    ],
)
def test_only_a_mix_of_the_cpus_paths_gets_a_note(records, is_mixed):
    assert len(mixed_notes("results", records)) == is_mixed
