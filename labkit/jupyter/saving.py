"""A Jupyter server extension that saves each explorer as its figure and its settings.

`labkit lab` turns it on, and so does `--ServerApp.jpserver_extensions=labkit.jupyter.saving=True`.
It runs in the server, so it must not import torch.
"""

import os
from pathlib import Path
from typing import Any

import nbformat
from jupyter_server.utils import ApiPath, to_os_path

from labkit.jupyter.stills import lost_views, with_stills


def keep_figures(model: dict[str, Any], path: ApiPath, contents_manager: Any, **_: Any) -> None:
    """The pre-save hook. If it raises, the server logs that and saves the notebook as it came."""
    if model.get("type") != "notebook":
        return
    notebook = model["content"]
    file = to_os_path(path, contents_manager.root_dir)
    # After a kernel restart the page sends no widget state, and only the file has the figures.
    earlier = _last_saved(file) if lost_views(notebook) else {}
    model["content"] = with_stills(notebook, earlier)


def _last_saved(file: str) -> dict[str, Any]:
    try:
        notebook = nbformat.read(file, as_version=4)
    except Exception:  # a new file, or a damaged one, for which nbformat has no one error
        return {}
    return with_stills(notebook, {})  # nbclient, for one, writes files without this hook


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _link_jupyter_server_extension(server: Any) -> None:
    """Make the page send widget state with each save. JupyterLab reads this after linking."""
    folders = [os.environ.get("JUPYTER_CONFIG_PATH"), str(Path(__file__).with_name("config"))]
    os.environ["JUPYTER_CONFIG_PATH"] = os.pathsep.join(filter(None, folders))


def _load_jupyter_server_extension(server: Any) -> None:
    server.contents_manager.register_pre_save_hook(keep_figures)
