"""The one exception that users see, and the limits that raise it."""

from numbers import Real

CLOSED = "This model has been closed. Load it again."
VERBOSE = "TOKENRT_VERBOSE"  # in the environment, so that child processes have it too
ONE_COMMAND = "TOKENRT_COMMAND_PID"  # this process runs one command, and its inputs stand still

MAX_IMAGE_PIXELS = 80_000_000
MAX_INPUT_SIDE = 2048
MAX_BATCH = 256
MAX_BATCH_PIXELS = 64 * 1024 * 1024  # keeps every kernel's offsets inside 32 bits


class TokenrtError(Exception):
    """A failure whose message names the cause and the next step."""


def check_max_drop(max_drop: float | None) -> None:
    if max_drop is not None and not (isinstance(max_drop, Real) and 0 <= max_drop <= 100):
        raise TokenrtError(f"MAX_DROP is {max_drop!r}; it is in points of accuracy, 0 to 100.")


def check_input_limits(size: tuple[int, int], batch: int = 1) -> None:
    height, width = size
    if not (min(size) >= 32 and max(size) <= MAX_INPUT_SIDE):
        raise TokenrtError(f"SIZE is {height}x{width}; each side must be 32 to {MAX_INPUT_SIDE}.")
    if not 1 <= batch <= MAX_BATCH:
        raise TokenrtError(f"BATCH is {batch}; it must be 1 to {MAX_BATCH}.")
    if batch * height * width > MAX_BATCH_PIXELS:
        raise TokenrtError(
            f"{batch} images of {height}x{width} are past the limit of {MAX_BATCH_PIXELS:,} "
            "pixels in a batch. Lower BATCH or SIZE."
        )


def check_crop(crop: float) -> None:
    if not 0.5 <= crop <= 1:
        raise TokenrtError(f"CROP is {crop:g}; it is the share of a side that is kept, 0.5 to 1.")
