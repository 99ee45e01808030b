"""Faults planted in the backend's own binaries are caught. Triton's interpreter sees none."""

import io
import itertools

import kernel_cases as cases
import pytest
import triton
from elftools.elf.elffile import ELFFile
from emulator.encoding import split

from dsv41_stream.errors import StreamError

pytestmark = pytest.mark.usefixtures("hip")
S_NOP = 0xBF800000
WMMA_NUMBERS = itertools.count()


def changed(binary, change):
    image = bytearray(binary)
    text = ELFFile(io.BytesIO(binary)).get_section_by_name(".text")
    start = text["sh_offset"]
    while start < text["sh_offset"] + text["sh_size"]:
        encoded = split(binary[start : start + 12])
        image[start : start + encoded.size] = change(encoded).to_bytes(encoded.size, "little")
        start += encoded.size
    return bytes(image)


@pytest.fixture
def plant(monkeypatch):
    """Has `change(encoded)` give each instruction's new bits, in every binary that is loaded."""
    compile_kernel = triton.compile

    def plant(change):
        def compile_and_change(*arguments, **options):
            compiled = compile_kernel(*arguments, **options)
            compiled.kernel = changed(compiled.kernel, change)
            return compiled

        monkeypatch.setattr(triton, "compile", compile_and_change)

    return plant


def no_barriers(encoded):
    return S_NOP if encoded.name == "S_BARRIER" else encoded.word


def one_vector_load_too_few(encoded):
    is_waiting = encoded.name == "S_WAITCNT" and encoded.word >> 10 & 63 < 63
    return encoded.word + (is_waiting << 10)


def one_lds_load_too_few(encoded):
    is_waiting_for_some = encoded.name == "S_WAITCNT" and 0 < encoded.word >> 4 & 63 < 63
    return encoded.word + (is_waiting_for_some << 4)


def lds_offsets_too_far(encoded):
    return encoded.word | 0xF000 * (encoded.name == "DS_LOAD_B128")


def stores_without_a_base(encoded):
    is_store = encoded.name.startswith("GLOBAL_STORE")
    return encoded.word & ~(127 << 48) | 90 << 48 if is_store else encoded.word


def wmma_of_its_own_sums(encoded):
    """Only every third, or the sums would stay zero in both halves."""
    dst_as_source = encoded.word & ~(255 << 32) | (encoded.word & 255) << 32
    is_chosen = "WMMA" in encoded.name and next(WMMA_NUMBERS) % 3 == 0
    return dst_as_source if is_chosen else encoded.word


@pytest.mark.parametrize(
    "fault, finding",
    [
        (no_barriers, "a race in LDS"),
        (one_vector_load_too_few, "before the wait for its load, vmcnt"),
        (one_lds_load_too_few, "before the wait for its load, lgkmcnt"),
        (lds_offsets_too_far, "bytes of LDS"),
        (stores_without_a_base, "global_store"),
        (wmma_of_its_own_sums, "different WMMA operands"),
    ],
)
def test_the_launch_is_stopped(found, plant, findings, fault, finding):
    plant(fault)
    with pytest.raises(StreamError, match="could not run a kernel"):
        cases.CASES["gemm Q2_K"]().run(found.backend)
    assert finding in findings.read_text()
    findings.write_text("")


def test_unsigned_dot_products_give_a_wrong_result(found, plant):
    plant(lambda encoded: encoded.word & ~(3 << 61 if "DOT4" in encoded.name else 0))
    assert "relative error" in cases.CASES["gemv Q8_0"]().mismatch(found.backend)
