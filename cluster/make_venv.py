"""make_venv.py FOLDER ARGUMENT...: make a venv, and run `uv pip install ARGUMENT...` in it.

`make install` and install.sh both use this. uv is much faster than pip, but it does not read pip's
settings, so those that say where packages come from are passed on. A variable of uv's that is
already set is kept.
"""

import ast
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"
LEAST_DRIVER = 580
"""The NVIDIA driver that CUDA 13 needs, for which PyPI's torch in constraints.txt is built."""
# For each of pip's settings: the variable that uv reads, and what separates its values.
VARIABLES = {
    "index-url": ("UV_INDEX_URL", None),
    "extra-index-url": ("UV_EXTRA_INDEX_URL", " "),
    "find-links": ("UV_FIND_LINKS", ","),
    "trusted-host": ("UV_INSECURE_HOST", " "),
    "cert": ("SSL_CERT_FILE", None),
    "client-cert": ("SSL_CLIENT_CERT", None),
    "proxy": ("ALL_PROXY", None),
}


def pip_settings(pip: list[str]) -> dict[str, str]:
    """What `pip install` would take from its files and from PIP_ variables."""
    environment = os.environ | {"PIP_QUIET": "0"}  # A quiet pip lists nothing.
    listed = subprocess.check_output([*pip, "config", "list"], env=environment, text=True)
    pairs = [line.split("=", 1) for line in listed.splitlines() if "=" in line]
    return {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", ":env:.")  # A later one overrides an earlier one.
        for key, value in pairs
        if key.startswith(section)
    }


def uv_options(settings: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    """Flags and variables. An address may hold a password, so it is never among the flags."""
    variables = {
        name: separator.join(settings[key].split()) if separator else settings[key]
        for key, (name, separator) in VARIABLES.items()
        if settings.get(key)
    }
    variables["UV_SYSTEM_CERTS"] = "1"  # As pip does, trust the system's certificates.
    if "UV_EXTRA_INDEX_URL" in variables:
        variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # As pip does, search every index.
    if sys.dont_write_bytecode:
        variables["UV_COMPILE_BYTECODE"] = "1"  # Or else each import would compile torch again.
    flags = [f"--constraint={file}" for file in settings.get("constraint", "").split()]
    if settings.get("no-index", "").lower() in ("1", "on", "t", "true", "y", "yes"):
        flags.append("--no-index")
    return flags, variables


def driver_warning(arguments: tuple[str, ...]) -> str | None:
    """Return a warning if this machine has a GPU that PyPI's torch could not use."""
    is_chosen = any(argument.startswith("--torch-backend") for argument in arguments)
    if is_chosen or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    driver = subprocess.run(query, capture_output=True, text=True).stdout.partition(".")[0]
    if not driver.isdigit() or int(driver) >= LEAST_DRIVER:
        return None
    return (
        f"PyPI's torch needs NVIDIA's driver {LEAST_DRIVER} or later, and this machine has "
        f"{driver}. To use the GPU, update the driver, or delete the venv and install with "
        "`make install TORCH=cu126` or `install.sh --torch-backend=cu126`."
    )


def main(folder: str, *arguments: str) -> None:
    warning = driver_warning(arguments)
    if warning:
        print(f"Warning: {warning}", file=sys.stderr)
    venv.create(folder, symlinks=True, with_pip=True)
    python = str(Path(folder, "bin", "python"))
    pip = [python, "-m", "pip"]
    settings = pip_settings(pip)
    # A file's name is given as a URL, because uv splits it at spaces.
    pinned = f"--constraint={CONSTRAINTS.absolute().as_uri()}"
    subprocess.run([*pip, "install", "--quiet", pinned, "uv"], check=True)
    flags, variables = uv_options(settings)
    uv = [python, "-m", "uv", "pip", "install", f"--python={python}", pinned, *flags, *arguments]
    subprocess.run(uv, env=variables | os.environ, check=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:  # The command has said what went wrong.
        sys.exit(error.returncode)
