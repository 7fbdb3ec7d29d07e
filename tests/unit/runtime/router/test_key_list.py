import pytest

from pdserve_runtime.router.key_list import key_digest, read_key_list

CLEAN = "# keys of the chat\nfirst\n\nsec#ond # team b\nthird\t#c # d\n  #revoked\n"
NAMES = {key_digest(b"first"): "", key_digest(b"sec#ond"): "team b", key_digest(b"third"): "c # d"}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode(),
        CLEAN.strip().encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", " \N{NO-BREAK SPACE}\n\t").encode(),
        CLEAN.replace("the chat", "caf\xe9").encode("latin-1"),
        (CLEAN + CLEAN).encode(),
        *(CLEAN.replace("the chat", f"the{gap}chat").encode() for gap in "\f\x85\u2028"),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(saved):
    assert read_key_list(saved) == (NAMES, [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"alice sesame", "several words"),
        (b"Bearer sesame # a", "several words"),
        (b"sesame# a", "several words"),
        ("sesame\N{ZERO WIDTH SPACE}".encode(), "invisible character"),
        ("sesame".encode("utf-16"), "UTF-8"),
        (b"---", "no letter or digit"),
        (b"first # another name", "repeats a key"),
    ],
)
def test_an_unclear_line_admits_nobody_and_is_named_but_not_quoted(line, cause):
    names, (problem,) = read_key_list(b"first\n" + line)
    assert names == {key_digest(b"first"): ""}
    assert problem.startswith("line 2 ") and cause in problem
    assert "sesame" not in problem and "first" not in problem


def test_a_name_always_fits_a_label():
    names, problems = read_key_list(b"a\xff # caf\xe9\nb # " + b"long" * 100)
    assert (names, problems) == ({key_digest(b"a\xff"): "caf?", key_digest(b"b"): "long" * 16}, [])


def test_a_name_never_shows_a_key():
    names, _ = read_key_list(b"new # replaces old soon\nold # old")
    assert list(names.values()) == ["replaces [hidden] soon", "[hidden]"]
