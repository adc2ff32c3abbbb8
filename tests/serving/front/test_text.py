"""Stop strings, and characters that span tokens."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.serving.front.text import Decoder, StopFilter, load_tokenizer
from tests.language_models import TOKENIZER_IDS, write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer(folder)


def filtered(pieces, stops, keep=False):
    stop, text = StopFilter(stops, keep), ""
    for number, piece in enumerate(pieces, 1):
        text += stop.add(piece, last=number == len(pieces))
        if stop.stopped:
            break
    return text


@pytest.mark.parametrize(
    ("pieces", "stop", "text"),
    [
        (["hello", "()", " more"], ")", "hello("),
        ([" is", " Paris", "."], "Pari", " is "),
        ([" is", " Par", "is", "."], "Paris", " is "),
        ([" is", " Par", "ma"], "Paris", " is Parma"),
        (["a Par"], "Paris", "a Par"),
    ],
)
def test_a_stop_inside_or_across_tokens(pieces, stop, text):
    assert filtered(pieces, [stop]) == text


@given(
    st.lists(st.text("ab", max_size=4), min_size=1, max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    st.booleans(),
)
def test_the_cut_does_not_depend_on_where_tokens_end(pieces, stops, keep):
    whole = wanted = "".join(pieces)
    for end in range(len(whole) + 1):
        if ending := [stop for stop in stops if whole[:end].endswith(stop)]:
            wanted = whole[: end if keep else end - max(map(len, ending))]
            break
    assert filtered(pieces, stops, keep) == wanted


def test_a_character_over_several_tokens_comes_whole(tokenizer):
    decoder = Decoder(tokenizer)
    pieces = [decoder.add(token) for token in tokenizer.encode("🤗한").ids]
    assert pieces == ["", "", "", "🤗", "", "", "한"]


@given(st.lists(st.integers(0, TOKENIZER_IDS - 1), max_size=20))
def test_pieces_add_up_to_the_text_of_any_tokens(tokenizer, ids):
    decoder = Decoder(tokenizer)
    assert "".join(map(decoder.add, ids)) + decoder.flush() == tokenizer.decode(ids)
