"""Text nets give what protobuf's own parser gives, in memory that is proportional to the file."""

import tracemalloc

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

from c2dropout.proto import caffe2_pb2, read_net

SIZE = 200_000


def with_argument(text):
    return 'op { type: "Fill" arg { name: "values" ' + text + " } }"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.pbtxt"


PARTS = ["a", "7", "é", "中", " " * 70, "#", "{", ">", "layer", " cuda_gpu_id "]
PARTS += [r"\\", r"\"", r"\'", r"\n", r"\001", r"\377", r"\x7f", r"\u00e9", r"\U0001f600"]
RUNS = st.tuples(st.sampled_from(PARTS), st.sampled_from([1, 2, 253, 254, 255, 256, 257, 600]))


@given(st.lists(RUNS, max_size=5), st.sampled_from("\"'"), st.sampled_from(["utf-8", "utf-16", "utf-32-be"]))
def test_a_long_string_is_read_whole(path, runs, quote, encoding):
    # The first part fills all but the last unit of a piece, so that the cut falls among the runs.
    string = r"\t" * 255 + "".join(part * count for part, count in runs)
    text = with_argument(f"s: {quote}{string}{quote} # {quote}\n i: 1")
    path.write_text(text, encoding)
    assert read_net(path) == text_format.Parse(text, caffe2_pb2.NetDef())


LARGE = {
    "one string": with_argument('s: "' + "a" * SIZE * 5 + '"'),
    "escapes": with_argument('s: "' + r"\001" * (SIZE // 4) + '"'),
    "escapes and letters": with_argument('s: "' + r"\nx" * (SIZE // 3) + '"'),
    "backslashes": with_argument('s: "' + "\\" * SIZE + '"'),
    "one line of numbers": with_argument("floats: [" + "0.125, " * (SIZE // 7) + "1]"),
    "many lines": with_argument("ints: 12\n" * (SIZE // 9)),
    "many strings": with_argument('strings: "ab" ' * (SIZE // 14)),
    "a comment": with_argument("#" + ' "\\#{' * (SIZE // 5) + "\n"),
    "many comments": with_argument("#\n" * (SIZE // 2)),
    "blanks": with_argument(" \t" * (SIZE // 2)),
}
BROKEN = {
    "an open string": 'name: "' + r"\001" * (SIZE // 4),
    "words": " ".join(f"w{n}" for n in range(SIZE // 6)),
}


@pytest.mark.parametrize("kind", [*LARGE, *BROKEN])
def test_memory_is_proportional_to_the_file(path, kind):
    size = path.write_text({**LARGE, **BROKEN}[kind])
    tracemalloc.start()
    try:
        if kind in LARGE:
            assert len(read_net(path).op) == 1
        else:
            with pytest.raises(ValueError, match=r"missing ending quote|no field named"):
                read_net(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * size


def test_a_mistake_on_a_long_line_gets_a_short_message_with_its_cause(path):
    path.write_text("\n\n" + with_argument('s: "' + "a" * SIZE + '" i: many'))
    with pytest.raises(ValueError, match=r"not a NetDef in text format \(3:.*parse integer: many") as caught:
        read_net(path)
    assert len(str(caught.value)) < len(str(path)) + 300


@pytest.mark.parametrize("character", ["\0", "\x1b"])
def test_a_control_character_is_named(path, character):
    path.write_text("\n" + with_argument(character))
    with pytest.raises(ValueError, match=rf"control character '\\x{ord(character):02x}' at line 2"):
        read_net(path)


@pytest.mark.parametrize("length", [*range(130), 5000])
def test_a_binary_net_is_never_taken_for_text(path, length):
    net = caffe2_pb2.NetDef(name=("<" * length), op=[{"type": "Iter", "output": ["count"]}])
    path.write_bytes(net.SerializeToString())
    assert read_net(path) == net
