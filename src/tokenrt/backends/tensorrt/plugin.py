"""The one TensorRT plugin. It carries out any launch plan; its only field is the plan's id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tokenrt.bundle import Bundle
from tokenrt.bundle.launch_plan import Addresses, LaunchPlan, TacticChoice
from tokenrt.cuda.launcher import Launcher, load_kernels
from tokenrt.errors import TokenrtError

NAME, VERSION, NAMESPACE, FIELD = "TokenrtLaunchPlan", "1", "tokenrt", "plan"


@dataclass(frozen=True)
class LoadedPlan:
    plan: LaunchPlan
    choices: Sequence[TacticChoice]
    launcher: Launcher
    key: np.ndarray  # a PluginField does not own its buffer


# A plan's kernels stay loaded for as long as a backend holds it.
loaded_plans: WeakValueDictionary[int, LoadedPlan] = WeakValueDictionary()
launch_failures: list[Exception] = []  # TensorRT only prints what enqueue raises


def load_plans(
    bundle: Bundle, sm: int, choices: Mapping[int, Sequence[TacticChoice]]
) -> list[LoadedPlan]:
    """Load these plans' kernels, before any build or capture. They last as long as the result."""
    held = []
    for plan in bundle.compiled.plans:
        if chosen := choices.get(plan.id):
            if not (loaded := loaded_plans.get(plan.id)):
                launcher = load_kernels(bundle, sm, plan.kernels_of(chosen))
                loaded = LoadedPlan(plan, chosen, launcher, np.array([plan.id], np.int32))
            held.append(loaded_plans.setdefault(plan.id, loaded))
    return held


@cache  # also keeps the creator alive, which the registry does not
def register(trt: Any) -> Any:  # noqa: C901 (it counts the methods of both classes)
    """Define the plugin on this TensorRT's base classes, and register its creator."""
    # The lean runtime has no builder, and so no build capability.
    names = ("IPluginV3", "IPluginV3OneCore", "IPluginV3OneBuild", "IPluginV3OneRuntime")
    bases = [getattr(trt, name) for name in names if hasattr(trt, name)]
    kinds = trt.DataType
    types = {"float16": kinds.HALF, "float32": kinds.FLOAT, "int32": kinds.INT32}

    class Plugin(*bases):  # type: ignore[misc]
        def __init__(self, key: int) -> None:
            # What can fail comes first: 10.3 crashes if Python, not TensorRT, frees a plugin.
            self.key, self.loaded = key, loaded_plans[key]
            for base in bases:
                base.__init__(self)
            self.plugin_name, self.plugin_version = NAME, VERSION
            self.plugin_namespace = NAMESPACE
            self.num_outputs = len(self.loaded.plan.outputs)
            self.timing_cache_id = str(key)
            field = trt.PluginField(FIELD, self.loaded.key, trt.PluginFieldType.INT32)
            self.fields = trt.PluginFieldCollection([field])

        def get_capability_interface(self, capability: Any) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            return Plugin(self.key)

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            return self.fields

        def get_output_data_types(self, input_types: list[Any]) -> list[Any]:
            return [types[port.dtype] for port in self.loaded.plan.outputs]

        def get_output_shapes(
            self, inputs: list[Any], shape_inputs: Any, builder: Any
        ) -> list[Any]:
            shapes = []
            for port in self.loaded.plan.outputs:
                shapes.append(shape := trt.DimsExprs(1 + len(port.shape)))
                shape[0] = inputs[0][0]
                for axis, length in enumerate(port.shape, 1):
                    shape[axis] = builder.constant(length)
            return shapes

        def supports_format_combination(self, pos: int, in_out: list[Any], inputs: int) -> bool:
            plan, tensor = self.loaded.plan, in_out[pos].desc
            if len(plan.inputs) <= pos < inputs:  # the packed constants
                wanted = (trt.DataType.INT32, trt.TensorFormat.LINEAR)
            else:
                port = plan.inputs[pos] if pos < inputs else plan.outputs[pos - inputs]
                layout = trt.TensorFormat.HWC8 if port.is_map else trt.TensorFormat.LINEAR
                wanted = (types[port.dtype], layout)
            return (tensor.type, tensor.format) == wanted

        def configure_plugin(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Nothing to do: a plan holds for every batch."""

        def on_shape_change(self, inputs: list[Any], outputs: list[Any]) -> None:
            """Nothing to do: `enqueue` reads the batch."""

        def get_workspace_size(self, inputs: list[Any], outputs: list[Any]) -> int:
            return int(inputs[0].max[0]) * self.loaded.plan.workspace

        def set_tactic(self, tactic: int) -> None:
            """Nothing to do: the plan was tuned, as a chain, before TensorRT saw it."""

        def enqueue(
            self,
            input_descriptions: list[Any],
            output_descriptions: list[Any],
            inputs: list[int],
            outputs: list[int],
            workspace: int,
            stream: int,
        ) -> None:
            try:
                addresses = Addresses(inputs, outputs, inputs[-1], workspace)
                batch = int(input_descriptions[0].dims[0])
                loaded = self.loaded
                loaded.launcher.run(loaded.plan, loaded.choices, addresses, batch, stream)
            except Exception as error:
                launch_failures.append(error)
                raise

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name, self.plugin_version, self.plugin_namespace = NAME, VERSION, NAMESPACE
            self.example = np.zeros(1, np.int32)
            field = trt.PluginField(FIELD, self.example, trt.PluginFieldType.INT32)
            self.fields = trt.PluginFieldCollection([field])
            self.field_names = self.fields

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
            return Plugin(next(int(field.data[0]) for field in fields if field.name == FIELD))

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise TokenrtError(f"TensorRT refused to register the plugin {NAME}.")
    return creator
