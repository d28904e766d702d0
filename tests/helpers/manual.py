"""Find the code blocks of a manual page, supply the files that they name, and run them."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import zarr
from deconvolution import gaussian_psf
from images import geotiff, ome_zarr
from paths import ROOT

# Shell lines that a test cannot run, by a pattern that matches them, with the reason.
CANNOT_RUN = {
    r"^make |^pip install ": "needs a remote host: it installs from a package index",
    r"^jupyter lab ": "needs a remote host: it serves with JupyterLab, installed from an index",
    r"rmm_|protocol=ucx|^pytest -m gpu|^compute-sanitizer ": "needs a GPU",
    r"scheduler\.json|^--tls-ca-file ": "needs remote hosts: it belongs to a cluster of GPU nodes",
    r"^mpirun .*interface=ib0": "needs remote hosts: it runs on nodes joined by InfiniBand",
}


class Block(NamedTuple):
    language: str
    code: str


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [Block(*found) for found in re.findall(r"^```(\w*)\n(.*?)^```$", text, re.S | re.M)]


def shell_lines(page):
    lines = (line for b in blocks(page) if b.language == "bash" for line in b.code.splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def why_not(line):
    """Return the reason why a shell line cannot run here, or None if it can."""
    return next((why for pattern, why in CANNOT_RUN.items() if re.search(pattern, line)), None)


def needs_torch(code):
    return "import torch" in code


def run(blocks):
    """Run the blocks in order on the CPU, in the current folder, and return what they print.

    The Python blocks share one interpreter, as in a notebook. A YAML block is saved as job.yaml
    and run as a batch. Shell lines that cannot run here are left out, and so are Python blocks
    that import PyTorch where it is not installed, since it is no dependency.
    """
    script = ["import subprocess as _subprocess"]
    for language, code in blocks:
        if language == "yaml":
            Path("job.yaml").write_text(code, encoding="utf-8")
            language, code = "bash", "pipeline batch job.yaml"
        if language == "bash":
            lines = "\n".join(line for line in code.splitlines() if not why_not(line))
            script.append(f"_subprocess.run(['bash', '-ec', {lines!r}], check=True)")
        elif language in ("python", "py"):
            if not needs_torch(code) or find_spec("torch"):
                script.append(code)
        else:
            assert language == "text", f"a block in an unknown language: {language!r}"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-u", "-c", "\n".join(script)]
    return subprocess.check_output(command, env=environment, text=True)


def supply_inputs(page, configs=ROOT / "configs"):
    """Make, in the current folder, the files that the page's examples read but do not write."""
    code = "\n".join(block.code for block in blocks(page))
    volume = np.random.default_rng(0).integers(0, 999, (120, 32, 32), "uint16")
    if ".venv/bin/activate" in code:  # `run` has already put this environment on the path
        Path(".venv/bin").mkdir(parents=True)
        Path(".venv/bin/activate").touch()
    if "make demo" in code:  # what it does once it has installed the package
        run([Block("bash", "pipeline demo --cluster none")])
    if "configs/" in code:
        supply_configs(configs)
    if "Dapi" in code:
        _supply_stained_cells(volume)
    elif "cells.ome.zarr" in code and 'save("cells.ome.zarr")' not in code:
        ome_zarr("cells.ome.zarr", volume, "zyx")
    if "volume.zarr" in code:
        zarr.create_array("volume.zarr", data=volume)
    if "raw/*.zarr" in code:
        zarr.create_array("raw/a.zarr", data=volume)
        Path("kernel.csv").write_text("1,0,-1\n2,0,-2\n1,0,-1\n", encoding="utf-8")
    if "slide.ome.tif" in code:
        tifffile.imwrite("slide.ome.tif", volume[:2], metadata={"axes": "CYX"})
    for name in ("radar.tif", "dem.tif", "scene.tif"):
        if name in code:
            geotiff(name, volume[:1], pixel=(200.0, 200.0))
    if "B08" in code:
        _supply_scene(volume)
    if "psf.tif" in code:
        tifffile.imwrite("psf.tif", gaussian_psf((9, 7, 7), (1.5, 1, 1)).astype("float32"))
    if "dark.tif" in code:
        _supply_light_sheet(code, volume)
    _supply_other_formats(code, volume)


def _supply_stained_cells(volume):
    """Two named channels, of which the second has a bright nucleus."""
    channels = np.stack([volume[::-1], volume])
    channels[1, 40:80, 8:24, 8:24] += 2000
    names = [{"label": name} for name in ("Actin", "Dapi")]
    ome_zarr("cells.ome.zarr", channels, "czyx", omero={"channels": names})


def _supply_scene(volume):
    """Sentinel-2's red and near-infrared bands, with pixels of 10 m."""

    def describe(file):
        file.descriptions = "B04", "B08"

    geotiff("scene.tif", volume[:2] + 1, pixel=(10.0, 10.0), describe=describe)


def _supply_light_sheet(code, volume):
    """A stack with a stage step of 2 µm and pixels of 0.5 µm, and its camera's frames."""
    ome_zarr("raw.ome.zarr", volume[:12] + 110, "zyx")
    tifffile.imwrite("dark.tif", 100 + volume[12] % 10)
    tifffile.imwrite("flat.tif", (0.5 + volume[13] / 999).astype("float32"))
    if "stacks/*.ome.zarr" in code:
        Path("masks").mkdir()
        for number, name in enumerate("ab"):
            ome_zarr(f"stacks/{name}.ome.zarr", volume[number::30] + 110, "zyx")
            tifffile.imwrite(f"masks/{name}.tif", (volume[number] > 300).astype("uint8"))


def _supply_other_formats(code, volume):
    if "mosaic.vrt" in code:
        import rasterio.shutil

        rasterio.shutil.copy(geotiff("piece.tif", volume[:1]), "mosaic.vrt", "VRT")
    if "newer.ome.zarr" in code:
        import ngff_zarr

        units = dict.fromkeys("yx", "micrometer")
        image = ngff_zarr.to_ngff_image(volume[0], dims="yx", axes_units=units)
        ngff_zarr.to_ngff_zarr("newer.ome.zarr", ngff_zarr.to_multiscales(image), version="0.6")
    if "ocean.nc" in code:
        import xarray

        grid = {"time": [0, 1], "lat": np.arange(32) / 10, "lon": np.arange(32) / 10}
        xarray.DataArray(volume[:2], grid, name="sst").to_netcdf("ocean.nc")
    if "brain.ims" in code:
        import imaris_files

        imaris_files.written("brain.ims", volume[None, None])
    if "cells.h5" in code:
        import h5py

        with h5py.File("cells.h5", "w") as file:
            file["scan/raw"] = volume
    if "plate.nd2" in code:
        import microscope_files

        microscope_files.nd2_file("plate.nd2", volume[:4, ..., None], "p")
    if "scan/ " in code:
        for name in ("scan/img_t00{}_c{}_z010.tif", "sites/a_w{}DAPI_s3_t{}.TIF"):
            Path(name).parent.mkdir()
            for one, other in np.ndindex(2, 2):
                tifffile.imwrite(name.format(one + 1, other + 1), volume[one])


def supply_configs(configs):
    """Copy a folder of example job files to the current folder, with the image that they read."""
    shutil.copytree(configs, "configs", ignore=shutil.ignore_patterns("out"))
    shutil.copytree(ROOT / "configs/test-card.zarr", "configs/test-card.zarr", dirs_exist_ok=True)
