"""Turns an exception into text that can be stored."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

from orchestrator import validation
from orchestrator.machine import inputs
from orchestrator_stores.records import NAME_LENGTH

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def error_info(error: BaseException) -> inputs.ErrorInfo:
    try:
        message = str(error)
    except Exception:
        message = "(its message cannot be printed)"
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        frames = frames.tb_next
    try:
        trace = "".join(traceback.format_exception(type(error), error, frames))
    except Exception:
        trace = "".join(traceback.format_tb(frames))
    kind = validation.storable(type(error).__name__)[:NAME_LENGTH]
    return inputs.ErrorInfo(kind, validation.storable(message, 2000), validation.storable(trace, 30_000))
