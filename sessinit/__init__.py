"""Load any weights into any TensorFlow model, and know exactly what happened."""

from sessinit import transforms
from sessinit.core.errors import SessInitError
from sessinit.report.report import Report
from sessinit.sources.choosing import best_checkpoint
from sessinit.sources.weights import open_weights
from sessinit.strategies.base import SessionInit
from sessinit.strategies.companions import (
    CheckpointReaderAdapter,
    MismatchLogger,
    SessionUpdate,
    dump_session_params,
    get_all_checkpoints,
    get_checkpoint_path,
    load_checkpoint_vars,
    load_chkpt_vars,
    save_checkpoint_vars,
    save_chkpt_vars,
)
from sessinit.strategies.composite import AutoResume, ChainInit, SmartInit, get_model_loader
from sessinit.strategies.restorers import DictRestore, JustCurrentSession, SaverRestore, SaverRestoreRelaxed

__version__ = "0.1.0"

__all__ = [
    "AutoResume",
    "ChainInit",
    "CheckpointReaderAdapter",
    "DictRestore",
    "JustCurrentSession",
    "MismatchLogger",
    "Report",
    "SaverRestore",
    "SaverRestoreRelaxed",
    "SessInitError",
    "SessionInit",
    "SessionUpdate",
    "SmartInit",
    "best_checkpoint",
    "dump_session_params",
    "get_all_checkpoints",
    "get_checkpoint_path",
    "get_model_loader",
    "load_checkpoint_vars",
    "load_chkpt_vars",
    "open_weights",
    "save_checkpoint_vars",
    "save_chkpt_vars",
    "transforms",
]
