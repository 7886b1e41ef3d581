"""Where a plan's buffers lie: those that are never needed at the same time share memory."""

from collections.abc import Sequence

from tokenrt.bundle.launch_plan import aligned
from tokenrt.plugins.planning import Buffer, Step


def place_buffers(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's place and the workspace's size, in bytes for each image.

    A buffer is needed from the first step that names it to the last, under any tactic. Launches
    that overlap change nothing, since each waits for the last before it touches a buffer.
    """
    lives: dict[Buffer, range] = {}
    for at, step in enumerate(steps):
        calls = (call for tactic in step.tactics for call in tactic.calls)
        for buffer in (view.buffer for call in calls for view in call.arguments):
            if buffer.space == "workspace":
                lives[buffer] = range(lives[buffer].start if buffer in lives else at, at + 1)
    places: dict[Buffer, int] = {}
    for buffer in sorted(lives, key=lambda each: -each.nbytes):
        life, place = lives[buffer], 0
        for other in sorted(places, key=places.__getitem__):
            coincide = lives[other].start < life.stop and life.start < lives[other].stop
            if coincide and place + buffer.nbytes > places[other]:
                place = max(place, places[other] + aligned(other.nbytes))
        places[buffer] = place
    return places, max((at + aligned(each.nbytes) for each, at in places.items()), default=0)
