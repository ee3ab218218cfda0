"""Load any weights into any TensorFlow or Keras model, and know exactly what happened."""

from sessinit import transforms
from sessinit.core.errors import SessInitError
from sessinit.report.comparison import Comparison
from sessinit.report.report import Report
from sessinit.resuming.best import best_checkpoint
from sessinit.sources.weights import open_weights
from sessinit.strategies.base import SessionInit
from sessinit.strategies.composite import ChainInit, SmartInit, get_model_loader
from sessinit.strategies.derived import average, merge_lora
from sessinit.strategies.porting import PortFrom, compare, export
from sessinit.strategies.restorers import DictRestore, JustCurrentSession, SaverRestore, SaverRestoreRelaxed
from sessinit.strategies.resuming import AutoResume
from sessinit.strategies.tensorpack import (
    CheckpointReaderAdapter,
    MismatchLogger,
    SessionUpdate,
    dump_session_params,
    get_all_checkpoints,
    get_checkpoint_path,
    get_savename_from_varname,
    is_training_name,
    load_checkpoint_vars,
    load_chkpt_vars,
    save_checkpoint_vars,
    save_chkpt_vars,
)

__version__ = "0.3.0"

__all__ = [
    "AutoResume",
    "ChainInit",
    "CheckpointReaderAdapter",
    "Comparison",
    "DictRestore",
    "JustCurrentSession",
    "MismatchLogger",
    "PortFrom",
    "Report",
    "SaverRestore",
    "SaverRestoreRelaxed",
    "SessInitError",
    "SessionInit",
    "SessionUpdate",
    "SmartInit",
    "average",
    "best_checkpoint",
    "compare",
    "dump_session_params",
    "export",
    "get_all_checkpoints",
    "get_checkpoint_path",
    "get_model_loader",
    "get_savename_from_varname",
    "is_training_name",
    "load_checkpoint_vars",
    "load_chkpt_vars",
    "merge_lora",
    "open_weights",
    "save_checkpoint_vars",
    "save_chkpt_vars",
    "transforms",
]
