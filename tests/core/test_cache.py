import h5py
import pytest
import torch

from dcs_fscil.core.cache import Cache
from dcs_fscil.core.errors import UserError
from dcs_fscil.core.plug_ins import plug_in
from dcs_fscil.core.records import Record, read_record
from dcs_fscil.core.watched_files import files_read_by, watch_files


@pytest.mark.parametrize(("kept", "second"), [(True, 1), (False, 2)])
def test_work_is_done_once_where_there_is_a_folder(tmp_path, kept, second):
    entry = Cache(tmp_path if kept else None).entry("kind", value=1)
    with pytest.raises(ZeroDivisionError):
        entry.once(lambda: 1 / 0)
    assert entry.once(lambda: {"call": torch.tensor(1)})["call"] == 1
    assert entry.once(lambda: {"call": torch.tensor(2)})["call"] == second


def test_an_entry_records_what_made_it(tmp_path):
    entry = Cache(tmp_path).given(first=1).entry("kind", code=read_record)
    entry.save(Record({}))
    assert {"first", "precision", "dcs_fscil.core.records.read_record"} <= read_record(entry.path).notes[
        "made_from"
    ].keys()


def test_inputs_of_one_name_both_count(tmp_path):
    paths = {Cache(tmp_path).given(value=a).entry("kind", value=b).path for a in (1, 2) for b in (1, 2)}
    assert len(paths) == 4


def test_a_change_is_said_once_and_only_of_labelled_work(tmp_path, capsys):
    for label in ("cat", "dog", None):
        Cache(tmp_path).entry("kind", label, rate=1, label_too=label).save(Record({}))
    assert not capsys.readouterr().err
    cache = Cache(tmp_path)
    for label in ("cat", "dog", "fox", None):
        cache.entry("kind", label, rate=2, label_too=label)
    assert capsys.readouterr().err == f"Not reusing what is in {tmp_path / 'kind'}. It differs in: rate.\n"


def letters(folder):
    return {"letter": torch.tensor([ord(path.read_text()) for path in sorted(folder.iterdir())])}


def test_a_folder_that_was_listed_counts_by_its_names(tmp_path):
    watch_files(__name__)
    (folder := tmp_path / "letters").mkdir()
    for count, letter in enumerate("ab", 1):
        (folder / letter).write_text(letter)
        assert len(Cache(tmp_path).call("kind", letters, folder)["letter"]) == count


def test_work_in_parts_is_not_reused_if_a_file_changed_between_them(tmp_path):
    watch_files(__name__)
    (folder := tmp_path / "letters").mkdir()
    entry = Cache(tmp_path).entry("kind", code=letters)
    for letter in "ab":
        (folder / "file").write_text(letter)
        entry.save(Record(letters(folder)))
    assert not Cache(tmp_path).entry("kind", code=letters).load()


def test_an_installed_plug_in_s_reads_count_but_not_those_of_a_library(tmp_path, monkeypatch):
    (package := tmp_path / "site-packages/installed_reader").mkdir(parents=True)
    (package / "__init__.py").write_text("from .inner import read")
    (package / "inner.py").write_text("import torch\ndef read(path): return torch.load(path)")
    monkeypatch.syspath_prepend(package.parent)
    torch.save(torch.ones(1), weights := tmp_path / "weights.pt")
    plug_in("torch.nn:Flatten")
    plug_in("installed_reader:read")(weights)
    assert str(weights) in files_read_by({"installed_reader"}) and not files_read_by({"torch"})


def test_a_damaged_entry_is_named_with_its_remedy(tmp_path):
    entry = Cache(tmp_path).entry("kind")
    entry.save(Record({}))
    entry.path.write_bytes(b"")
    with pytest.raises(UserError, match="is damaged.*delete it"):
        entry.load()


def test_a_file_that_h5py_opens_is_noticed(tmp_path):
    watch_files(__name__)
    h5py.File(file := f"{tmp_path}/weights.h5", "w").close()
    h5py.File(file).close()
    assert file in files_read_by({f"{__name__}.test_a_file_that_h5py_opens_is_noticed"})
