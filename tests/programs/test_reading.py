"""The text forms that the CPU's compiler never writes. tests/rehearsal reads real dumps."""

import pytest

from harness.programs import hlo, memory, work
from harness.programs.hlo import Array

# As a TPU prints it: tiled layouts, a batched matmul as a convolution, an asynchronous collective.
TPU = """HloModule step, is_scheduled=true

%sum (a: f32[], b: f32[]) -> f32[] {
  %a = f32[]{:T(128)} parameter(0)
  %b = f32[]{:T(128)} parameter(1)
  ROOT %add = f32[]{:T(128)} add(%a, %b)
}

%fused (l: bf16[4,8,16], r: bf16[4,16,32]) -> f32[4,8,32] {
  %l = bf16[4,8,16]{2,1,0:T(8,128)(2,1)} parameter(0)
  %r = bf16[4,16,32]{2,1,0:T(8,128)(2,1)S(1)} parameter(1)
  ROOT %c = f32[4,8,32]{2,1,0:T(8,128)} convolution(%l, %r), \
window={size=4 stride=3 lhs_dilate=4}, dim_labels=0bf_0io->0bf
}

%body (t: (f32[10])) -> (f32[10]) {
  %t = (f32[10]{0}) parameter(0)
  %e = f32[10]{0} get-tuple-element(%t), index=0
  %n = f32[10]{0} negate(%e), metadata={op_name="100%fused (x), y=1"}
  ROOT %u = (f32[10]{0}) tuple(%n)
}

ENTRY %main (x: bf16[4,8,16], y: bf16[4,16,32], z: (f32[10])) -> f32[4,8,32] {
  %x = bf16[4,8,16]{2,1,0:T(8,128)(2,1)} parameter(0)
  %y = bf16[4,16,32]{2,1,0:T(8,128)(2,1)} parameter(1)
  %z = (f32[10]{0}) parameter(2)
  %w = (f32[10]{0}) while(%z), condition=%test, body=%body, \
backend_config={"known_trip_count":{"n":"5"}}
  %f = f32[4,8,32]{2,1,0:T(8,128)} fusion(%x, %y), kind=kOutput, calls=%fused
  %g = (f32[4,8,32]{2,1,0}, f32[16,8,32]{2,1,0}) all-gather-start(%f), dimensions={0}
  ROOT %s = f32[4,8,32]{2,1,0:T(8,128)} all-reduce(%f), replica_groups={{0,1}}, to_apply=%sum
}
"""


def test_work_in_a_tpus_spelling():
    module = hlo.parse(TPU)
    assert work.flops(module) == 2 * 4 * 8 * 16 * 32 + 5 * 10
    assert work.collective_bytes(module) == 4 * (16 + 4) * 8 * 32
    assert work.operations(module)["negate f32[10]"] == 5


def test_values_that_share_an_address_count_once():
    found = memory.parse(
        "BufferAssignment:\n"
        "allocation 0: size 400, parameter 0, shape |f32[100]| at ShapeIndex {}:\n"
        " value: <1 p0 @0> (size=400,offset=0): f32[100]{0}\n"
        "allocation 1: size 120, preallocated-temp:\n"
        " value: <2 early @0> (size=40,offset=0): f32[10]{0}\n"
        " value: <3 late @0> (size=80,offset=0): f32[20]{0}\n"
        " value: <4 beside @0> (size=40,offset=80): bf16[20]{0}\n"
        "allocation 2: size 999, color 1, preallocated-temp:\n"
        "\nTotal bytes used: 1519\n"
    )
    assert found.bytes == 520
    assert [buffer.instruction for buffer in found.buffers] == ["p0", "late", "beside"]


@pytest.mark.parametrize(
    ("array", "as_written", "least"),
    [
        (Array("f32", (1024, 128)), 1024 * 128 * 4, 1024 * 128 * 4),
        (Array("f32", (1024, 16)), 1024 * 128 * 4, 1024 * 16 * 4),
        (Array("f32", (9, 129)), 16 * 256 * 4, 136 * 128 * 4),
        (Array("bf16", (5, 1, 128)), 5 * 2 * 128 * 2, 8 * 128 * 2),
        (Array("f32", (130,)), 256 * 4, 256 * 4),
    ],
)
def test_tiles(array, as_written, least):
    assert memory.padded_bytes(array) == as_written
    assert memory.least_padded_bytes(array) == min(least, as_written)
