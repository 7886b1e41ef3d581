"""Turns a list of ops into a launch plan."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from tokenrt import plugins
from tokenrt.bundle.launch_plan import (
    Argument,
    Condition,
    Join,
    Launch,
    LaunchPlan,
    PlannedOp,
    Port,
    aligned,
)
from tokenrt.bundle.targets import ARCHITECTURES
from tokenrt.plugins.planner.workspace import place_buffers
from tokenrt.plugins.planning import Call, ConstantPool, Kernel, Planner, Step, Tactic, View
from tokenrt.plugins.standard.graph import MatchedOp
from tokenrt.utils.files import digest

MOST_ELEMENTS = 2**31 - 2**20  # kernels count in 32 bits, and their last tile may overhang


@dataclass
class Plans:
    """Launch plans for these SMs, with the kernels and constants that they share.

    Each step keeps the tactics that suit `batch` on one of the SMs. If `batch` is None, it keeps
    the tactics for every load.
    """

    sms: Collection[int]
    batch: int | None
    pool: ConstantPool = field(default_factory=ConstantPool)
    plans: dict[int, LaunchPlan] = field(default_factory=dict)
    kernels: dict[str, Kernel] = field(default_factory=dict)
    wanted: dict[tuple[str, int], None] = field(default_factory=dict)  # (kernel, SM), in order

    @property
    def jobs(self) -> list[tuple[Kernel, int]]:
        return [(self.kernels[name], sm) for name, sm in self.wanted]

    def join(
        self, ops: Sequence[MatchedOp], inputs: Mapping[str, Port], outputs: Mapping[str, Port]
    ) -> Join | None:
        """Joins the ops into one plan. Returns None if a tensor is too large for the kernels."""
        planner = Planner(self.pool, batch=self.batch or 1)
        views = {
            name: View.whole(space, port, at)  # type: ignore[arg-type]
            for space, ports in (("input", inputs), ("output", outputs))
            for at, (name, port) in enumerate(ports.items())
        }
        planned = []
        for op in ops:
            views.setdefault(op.outputs[0], View.whole("workspace", op.node.output))
            made = [views[name] for name in op.outputs]
            plan = plugins.op_of(op.node.kind).part("plan").plan
            first = len(planner.steps)
            plan(planner, op.node, [views[each.stored] for each in op.inputs], *made)
            covers = dict.fromkeys(filter(None, (name.split("@")[0] for name in op.covers)))
            planned.append(PlannedOp(op.name, len(planner.steps) - first, tuple(covers)))
            for name, (row, rows, column, columns) in op.parts.items():
                views[name] = made[0].lines(row, rows).columns(column, columns)
        kind = "+".join(dict.fromkeys(op.node.kind for op in ops))
        join = self.finish(planner, kind, tuple(inputs.values()), tuple(outputs.values()))
        if join is None:
            return None
        names = tuple(op.name for op in ops)
        return replace(
            join, nodes=names, inputs=tuple(inputs), outputs=tuple(outputs), ops=tuple(planned)
        )

    def finish(
        self, planner: Planner, kind: str, inputs: tuple[Port, ...], outputs: tuple[Port, ...]
    ) -> Join | None:
        buffers = {view.buffer for call in _calls(planner.steps) for view in call.arguments}
        constants = {each for each in buffers if each.space == "constants"}
        if max(each.elements for each in buffers - constants) * (self.batch or 1) > MOST_ELEMENTS:
            return None
        start = min((each.place for each in constants), default=0)
        end = max((each.place + aligned(each.nbytes) for each in constants), default=0)
        steps = list(map(self._suited, planner.steps))
        # Buffers are placed using all tactics, so that the layout is the same for any set of SMs.
        places, workspace = place_buffers(planner.steps)

        def argument(view: View) -> Argument:
            buffer, offset = view.buffer, view.start * np.dtype(view.dtype).itemsize
            if buffer.space == "constants":
                return Argument("constants", 0, buffer.place - start + offset)
            return Argument(buffer.space, places.get(buffer, buffer.place), offset)

        def launch(call: Call) -> Launch:
            arguments = tuple(map(argument, call.arguments))
            return Launch(call.kernel.name, call.grid, arguments, call.rows)

        launches = tuple(
            tuple(dict.fromkeys(tuple(map(launch, each.calls)) for each in step.tactics))
            for step in steps
        )
        conditions = tuple(
            Condition(at, step.only_if[0].buffer.place, step.only_if[1])
            for at, step in enumerate(steps)
            if step.only_if
        )
        plan = LaunchPlan(0, kind, inputs, outputs, workspace, launches, conditions)
        key = int(digest(msgspec.json.encode(plan))[:8], 16) >> 1  # a plugin's field is INT32
        self.plans[key] = replace(plan, id=key)
        return Join((), key, constants=(start, end))

    def _suited(self, step: Step) -> Step:
        kept = []
        for tactic in step.tactics:
            sms = [sm for sm in self.sms if self._suits(tactic, step.rows, sm)]
            if not sms:
                continue
            kept.append(tactic)
            for call in tactic.calls:
                self.kernels[call.kernel.name] = call.kernel
                self.wanted |= {(call.kernel.name, sm): None for sm in sms}
        return replace(step, tactics=kept)

    def _suits(self, tactic: Tactic, rows: int, sm: int) -> bool:
        (fewest, most), (low, high) = ARCHITECTURES[sm].multiprocessors, tactic.loads
        if tactic.only_sm not in (None, sm):
            return False
        if tactic.shared_bytes > ARCHITECTURES[sm].shared_bytes:
            return False
        return not self.batch or low * fewest <= rows * self.batch < high * most


def _calls(steps: Iterable[Step]) -> Iterable[Call]:
    return (call for step in steps for tactic in step.tactics for call in tactic.calls)
