"""Every load and store of interpreted kernels, by launch and by program."""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from tokenrt.plugins.interpreter import InterpretedLauncher


class Accesses:
    def __init__(self, monkeypatch):
        self.launches = []
        launch, run, call = (
            InterpretedLauncher.launch,
            InterpretedLauncher.run,
            InterpretedFunction.__call__,
        )

        def spied_run(launcher, plan, choices, addresses, *rest):
            self.addresses = addresses
            run(launcher, plan, choices, addresses, *rest)

        def spied_launch(launcher, which, *rest):
            touched = {kind: defaultdict(list) for kind in ("read", "write", "early")}
            self.launches.append(SimpleNamespace(launch=which, waited=set(), **touched))
            launch(launcher, which, *rest)

        def spied_call(function, *arguments, **named):
            if function.fn.__name__ == "await_inputs":
                self.launches[-1].waited.add(interpreter_builder.grid_idx)
            return call(function, *arguments, **named)

        def spy(method, kind, mask_at):
            original = getattr(interpreter_builder, method)

            def spied(*arguments, **named):
                now, program = self.launches[-1], interpreter_builder.grid_idx
                pointers, size = arguments[0].data, arguments[0].get_element_ty().primitive_bitwidth
                mask = np.broadcast_to(arguments[mask_at].data, pointers.shape).astype(bool)
                assert program in now.waited or kind == "read", "a store comes before the wait"
                every_byte = pointers[mask][:, None].astype(np.int64) + np.arange(size // 8)
                getattr(now, kind if program in now.waited else "early")[program].append(
                    every_byte.ravel()
                )
                return original(*arguments, **named)

            monkeypatch.setattr(interpreter_builder, method, spied)

        monkeypatch.setattr(InterpretedLauncher, "run", spied_run)
        monkeypatch.setattr(InterpretedLauncher, "launch", spied_launch)
        monkeypatch.setattr(InterpretedFunction, "__call__", spied_call)
        spy("create_masked_load", "read", 1)
        spy("create_masked_store", "write", 2)

    def check(self, plan, constant_bytes, batch):
        at = self.addresses
        constants, workspace = (
            (at.constants, constant_bytes),
            (at.workspace, batch * plan.workspace),
        )
        inputs, outputs = (
            [(start, batch * port.nbytes) for start, port in zip(starts, ports, strict=True)]
            for starts, ports in ((at.inputs, plan.inputs), (at.outputs, plan.outputs))
        )
        for each in self.launches:
            reads, writes, early = map(by_program, (each.read, each.write, each.early))
            assert len(np.unique(writes)) == len(writes) > 0, each.launch.kernel
            assert not np.isin(reads, writes).any(), each.launch.kernel
            assert within(early, [constants]), each.launch.kernel
            assert within(writes, [workspace, *outputs]), each.launch.kernel
            assert within(reads, [workspace, constants, *inputs, *outputs]), each.launch.kernel


def by_program(touched):
    """All addresses, each once for every program that touched it."""
    each = [np.unique(np.concatenate(parts)) for parts in touched.values()]
    return np.concatenate([np.empty(0, np.int64), *each])


def within(addresses, regions):
    return np.any([(a <= addresses) & (addresses < a + size) for a, size in regions], 0).all()
