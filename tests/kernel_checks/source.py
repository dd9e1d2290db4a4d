"""The source that MLX generates for Metal, and the two forms of it that Linux can compile."""

import re
from pathlib import Path

import mlx.core as mx
from clang import cindex

HERE = Path(__file__).parent
OPENCL = ["-x", "clcpp", "-target", "spir64", "-cl-std=clc++2021", "-cl-no-stdinc", "-Werror", f"-I{HERE}"]
# Metal has no double.
OPENCL += ["-Xclang", "-cl-ext=-cl_khr_fp64,-__opencl_c_fp64"]
POSITIONS = {
    "threadgroup_position_in_grid": "Position{group, 0, 0}",
    "thread_index_in_threadgroup": "worker",
    "thread_index_in_simdgroup": "worker % 32",
    "simdgroup_index_in_threadgroup": "worker / 32",
}
BUFFER_SLOTS = 31


def dtype(name):
    return getattr(mx, "bool_" if name == "bool" else name)


class Source:
    def __init__(self, name, header, body, settings, inputs, outputs):
        """`inputs` and `outputs` are (name, type, shape)."""
        kernel = mx.fast.metal_kernel(name, [it[0] for it in inputs], [it[0] for it in outputs], body, header)
        template = [(key, dtype(it) if isinstance(it, str) else it) for key, it in settings.items()]
        shapes, types, events = [it[2] for it in outputs], [dtype(it[1]) for it in outputs], []

        def apply(*arrays):
            one = (1, 1, 1)
            return kernel(
                inputs=arrays,
                output_shapes=shapes,
                output_dtypes=types,
                template=template,
                grid=one,
                threadgroup=one,
                stream=mx.gpu,
            )

        # Only while it exports a function does MLX generate Metal source without a GPU.
        mx.export_function(events.append, apply, *(mx.zeros(it[2], dtype(it[1])) for it in inputs))
        self.function, self.text = next(
            it["arguments"][:2] for it in events if it.get("name") == "CustomKernel"
        )
        self.parameters = re.findall(r"^  (.+) (\w+) \[\[", self.text, re.MULTILINE)
        assert self.text.count("[[buffer(") <= BUFFER_SLOTS

    def as_plain_function(self, qualifier):
        """Neither form can have a template kernel, so its arguments become declarations."""
        text, declarations = self.text.split("\ntemplate [[host_name")[0], ""
        if template := re.search(r"template <([^>]*)>\n\[\[kernel\]\]", text):
            arguments = re.search(r"<([^<]*)>;\s*$", self.text)[1].split(", ")
            for parameter, argument in zip(template[1].split(", "), arguments):
                kind, name = parameter.split()
                declarations += (
                    f"typedef {argument} {name};\n"
                    if kind == "typename"
                    else f"constant constexpr {kind} {name} = {argument};\n"
                )
        text = text.replace(template[0] if template else "[[kernel]]", declarations + qualifier)
        return re.sub(r" \[\[[\w()]+\]\]", "", text).replace("uint3 ", "Position ")

    def address_space_errors(self):
        text = '#include "opencl.h"\n' + self.as_plain_function("__kernel")
        unit = cindex.Index.create().parse("kernel.clcpp", OPENCL, [("kernel.clcpp", text)])
        return [f"{it.spelling} at: {text.splitlines()[it.location.line - 1]}" for it in unit.diagnostics]

    def for_the_host(self):
        """With a function `enter`, which takes the buffers in the signature's order."""
        arguments = (
            POSITIONS.get(name, f"({kind}) buffers[{n}]") for n, (kind, name) in enumerate(self.parameters)
        )
        return f"""#include "host.h"
            {self.as_plain_function("static")}
            extern "C" void enter(void** buffers, uint group, uint worker) {{
                {self.function}({", ".join(arguments)});
            }}
            extern "C" [[gnu::visibility("hidden")]] char __bss_start[], _end[];
            extern "C" void find_static_memory(char** ends) {{ ends[0] = __bss_start, ends[1] = _end; }}"""
