"""A code object, as LLVM's "User Guide for AMDGPU Backend" lays it out, made ready to run."""

import ctypes
import io
import struct
from ctypes import c_uint32, c_void_p
from functools import cache

import msgpack
from elftools.elf.elffile import ELFFile

from .encoding import split
from .operands import UnsupportedError, bits
from .steps import steps_of
from .structures import Kernel, Step

# LDS bytes, scratch bytes, the entry's distance, COMPUTE_PGM_RSRC1 and 2, and the code's properties
DESCRIPTOR = struct.Struct("<I I 8x q 24x I I H")
USER_SGPRS_BEFORE_ARGUMENTS = (4, 2, 2)  # a scratch descriptor, the dispatch packet, the queue
FLOAT_MODE = 0xF0  # round to the nearest, keep subnormals


class Binary:
    def __init__(self, image, library):
        elf = ELFFile(io.BytesIO(image))
        [note] = elf.get_section_by_name(".note").iter_notes()
        [metadata] = msgpack.unpackb(note["n_descdata"])["amdhsa.kernels"]
        self.name = metadata[".name"]
        self._memory = _load_segments(elf)
        self.kernel = Kernel(
            name=self.name.encode(),
            image=ctypes.addressof(self._memory),
            image_bytes=len(self._memory),
            max_threads=metadata[".max_flat_workgroup_size"],
        )
        self._read_arguments(metadata[".args"])
        [symbol] = elf.get_section_by_name(".dynsym").get_symbol_by_name(metadata[".symbol"])
        self._entry = self._read_descriptor(symbol["st_value"])
        text = elf.get_section_by_name(".text")
        self._assemble(self._decode(text["sh_addr"] + text["sh_size"]), library)

    def instruction(self, address):
        return split(self._memory[address : address + 12])

    def describe(self, address):
        opcode = self.instruction(address).name.lower()
        return f"{self.name}+{address - self._entry:#x} {opcode}"

    def _read_arguments(self, arguments):
        given = [entry for entry in arguments if not entry[".value_kind"].startswith("hidden")]
        array = c_uint32 * len(given)
        self.kernel.argument_count = len(given)
        self.kernel.argument_offsets = array(*(entry[".offset"] for entry in given))
        self.kernel.argument_sizes = array(*(entry[".size"] for entry in given))
        offsets = {entry[".value_kind"]: entry[".offset"] for entry in arguments}
        self.kernel.grid_offset = offsets.get("hidden_block_count_x", -1)

    def _read_descriptor(self, address):
        """Returns the address of the first instruction."""
        lds, scratch, entry, rsrc1, rsrc2, properties = DESCRIPTOR.unpack_from(
            self._memory, address
        )
        is_wave32 = bits(properties, 10, 1)
        is_ieee = bits(rsrc1, 23, 1)
        if not is_wave32 or not is_ieee or bits(rsrc1, 12, 8) != FLOAT_MODE:
            raise UnsupportedError(f"{self.name} is not wave32 code with IEEE floats")
        kernel = self.kernel
        kernel.lds_bytes = lds
        kernel.scratch_bytes = scratch
        kernel.vgprs = 8 * (bits(rsrc1, 0, 6) + 1)
        for i, count in enumerate(USER_SGPRS_BEFORE_ARGUMENTS):
            kernel.arguments_sgpr += count * bits(properties, i, 1)
        free_sgpr = bits(rsrc2, 1, 5)
        for axis in range(3):
            is_wanted = bits(rsrc2, 7 + axis, 1)
            kernel.group_id_sgprs[axis] = free_sgpr if is_wanted else -1
            free_sgpr += is_wanted
        return address + entry

    def _decode(self, end):
        """Each instruction's steps, by its address."""
        instructions = {}
        address = self._entry
        while address < end:
            try:
                encoded = self.instruction(address)
                instructions[address] = steps_of(encoded)
            except UnsupportedError as error:
                where = f"{self.name}+{address - self._entry:#x}"
                raise UnsupportedError(f"{where} needs {error}, which is not emulated") from None
            address += encoded.size
        instructions[end] = [Step("S_CODE_END")]
        return instructions

    def _assemble(self, instructions, library):
        first_step = {}
        count = 0
        for address, steps in instructions.items():
            first_step[address] = count
            count += len(steps)

        opcodes = {step.opcode for steps in instructions.values() for step in steps}
        if missing := sorted(name for name in opcodes if not function_address(library, name)):
            raise UnsupportedError(
                f"{self.name} needs {', '.join(missing)}, which tests/emulator/machine lacks"
            )
        packed = []
        for address, steps in instructions.items():
            for step in steps:
                if "BRANCH" in step.opcode:
                    step = step._replace(literal=first_step[address + 4 + 4 * step.literal])
                packed.append(step.pack(address, function_address(library, step.opcode)))
        self.kernel.steps = b"".join(packed)
        self.kernel.step_count = count
        self.first_steps = {  # of the instructions that have any, less the end's marker
            address: first_step[address]
            for address, steps in instructions.items()
            if steps and steps[0].opcode != "S_CODE_END"
        }


@cache
def function_address(library, opcode):
    """None if `machine/` has no such opcode."""
    return ctypes.cast(getattr(library, opcode, None), c_void_p).value


def _load_segments(elf):
    segments = list(elf.iter_segments("PT_LOAD"))
    size = max(segment["p_vaddr"] + segment["p_memsz"] for segment in segments)
    memory = ctypes.create_string_buffer(size)
    for segment in segments:
        start = segment["p_vaddr"]
        memory[start : start + segment["p_filesz"]] = segment.data()
    return memory
