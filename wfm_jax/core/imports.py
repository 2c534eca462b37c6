"""Import the code that a config names, as `package.module:name` or `file.py:name`."""

import importlib
import importlib.util
import inspect
import re
import shlex
import sys
from annotationlib import Format
from collections.abc import Mapping
from importlib.metadata import requires
from pathlib import Path
from types import ModuleType
from typing import Any

from wfm_jax.core.errors import InputError, MissingDependencyError, make_unknown_name_error
from wfm_jax.core.hashing import compute_digest


def import_module(name: str) -> ModuleType:
    """Return the module `name`, which is a dotted name or the path of a `.py` file."""
    if name.endswith(".py"):
        return _import_file(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import '{name}': {error}.") from None


def _import_file(file_name: str) -> ModuleType:
    path = Path(file_name).resolve()
    if not path.is_file():
        raise InputError(f"{file_name} does not exist. Check the path.")
    # The name depends on the content, so that an edited file is imported again.
    module_name = f"wfm_user_{compute_digest(str(path), path.read_text('utf-8'))}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[module_name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def import_object(import_path: str) -> Any:
    """Return the object at `import_path`, which is `package.module:name` or `file.py:name`."""
    module_name, _, name = import_path.rpartition(":")
    if not module_name:
        raise InputError(f"'{import_path}' must have the form package.module:name or file.py:name.")
    module = import_module(module_name)
    if not hasattr(module, name):
        public_names = [key for key in vars(module) if not key.startswith("_")]
        raise make_unknown_name_error("name", name, public_names, module_name)
    return getattr(module, name)


def instantiate(section: Mapping[str, Any], **extra_arguments: Any) -> Any:
    """Call `section["constructor"]` with the other keys of `section` and `extra_arguments`."""
    arguments = {**section, **extra_arguments}
    import_path = arguments.pop("constructor")
    constructor = import_object(import_path)
    try:
        inspect.signature(constructor, annotation_format=Format.FORWARDREF).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{import_path} does not accept its config: {error}.") from None
    return constructor(**arguments)


def get_default_arguments(import_path: str) -> dict[str, Any]:
    """Return the default of each optional parameter of the constructor at `import_path`."""
    signature = inspect.signature(import_object(import_path), annotation_format=Format.FORWARDREF)
    return {
        name: parameter.default
        for name, parameter in signature.parameters.items()
        if parameter.default is not parameter.empty
    }


def import_extra(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise MissingDependencyError with the command to install `extra`."""
    try:
        return importlib.import_module(module_name)
    except ModuleNotFoundError:
        requirements = [
            line.partition(";")[0].strip()
            for line in requires("wfm-jax") or ()
            if re.search(f"['\"]{extra}['\"]", line)
        ]
        raise MissingDependencyError(
            f"This needs {module_name}, from the extra `{extra}`. "
            f"Run: pip install {shlex.join(requirements)}"
        ) from None
