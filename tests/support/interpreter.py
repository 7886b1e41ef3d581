"""Single ops and whole plans in Triton's interpreter, in this process."""

import onnx

from tokenrt.bundle import GRAPH
from tokenrt.bundle.launch_plan import TacticChoice
from tokenrt.plugins.interpreter import InterpretedLauncher, fewest_programs, interpret
from tokenrt.plugins.planner.joining import plan_graph
from tokenrt.plugins.planner.launch_plans import Plans
from tokenrt.plugins.testing.torch_ops import Device, TorchOp, plan_alone


def run_interpreted(plan, choices, launcher, *data):
    return interpret(plan, choices, launcher.kernels.values(), *data)


INTERPRETER = Device("Triton's interpreter", "cpu", (87, 90), InterpretedLauncher, run_interpreted)


def interpreted(node):
    plans = Plans(INTERPRETER.sms, None)
    join = plan_alone(plans, node)
    return TorchOp(INTERPRETER, InterpretedLauncher(plans.kernels.values()), plans, join)


def graph_of(bundle):
    return onnx.load_from_string(bundle.read(GRAPH))


def run_outputs(model, images, names, tactic=None):
    """`tactic` counts round each step's own; by default it is the quickest."""
    compiled, plans = plan_graph(model, None, [90])
    plan = compiled.plan(compiled.whole)
    choices = fewest_programs(plan)
    if tactic is not None:
        choices = [TacticChoice(tactic % len(step)) for step in plan.steps]
    constants = bytes(plans.pool.content[slice(*compiled.whole.constants)])
    asked = list(map(compiled.whole.outputs.index, names))
    outputs = interpret(plan, choices, plans.kernels.values(), constants, [images], asked)
    return dict(zip(names, outputs, strict=True))


def run_whole(model, images, tactic=None):
    return run_outputs(model, images, ["logits"], tactic)["logits"]
