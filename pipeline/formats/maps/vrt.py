"""Check which files a VRT leads GDAL to, and give GDAL a copy that names only those.

GDAL follows any path or URL in a VRT, in its sources and in their sidecars. So each of them is
located here first, and must be an image of a kind that refers to nothing else.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from pipeline.errors import InvalidValueError
from pipeline.formats.entry import START_BYTES
from pipeline.formats.maps import gdal
from pipeline.storage import Disk, Folder, side_files, streams
from pipeline.storage.faults import wrap_errors
from pipeline.storage.references import HOW_TO_ALLOW, referred

_MOST_BYTES, _MOST_DEPTH = 2**28, 8
_PATHS = "sourcefilename", "sourcedataset"  # GDAL ignores the case of names
# The elements and attributes of mosaics, band stacks, raw files and reprojections that hold no
# path. Others, such as a transformer's elevation model, may.
_HARMLESS = frozenset(
    """
    vrtdataset rasterxsize rasterysize subclass srs dataaxistosrsaxismapping coordinateepoch
    geotransform gcplist projection gcp id info pixel line x y z gcpz metadata domain format mdi key
    vrtrasterband maskband datatype band blockxsize blockysize description unittype offset scale
    nodatavalue hidenodatavalue colorinterp colortable entry c1 c2 c3 c4 categorynames category
    histograms histitem histmin histmax bucketcount includeoutofrange approximate histcounts
    gdalrasterattributetable tabletype row0min binsize fielddefn index name type usage row f
    simplesource complexsource averagedsource kernelfilteredsource nodatafrommasksource resampling
    relativetovrt shared sourceband sourceproperties srcrect dstrect xoff yoff xsize ysize nodata
    usemaskband scaleoffset scaleratio colortablecomponent exponent srcmin srcmax dstmin dstmax lut
    maskvaluethreshold remappedvalue kernel normalized size coefs overview overviewlist
    pixelfunctiontype sourcetransfertype skipnoncontributingsources imageoffset pixeloffset
    lineoffset byteorder gdalwarpoptions warpmemorylimit resamplealg workingdatatype option options
    transformer approxtransformer maxerror basetransformer genimgprojtransformer srcgeotransform
    srcinvgeotransform dstgeotransform dstinvgeotransform reprojecttransformer sourcesrs targetsrs
    reprojectiontransformer srcgcptransformer gcptransformer order reversed bandlist bandmapping src
    dst srcnodatareal srcnodataimag dstnodatareal dstnodataimag srcalphaband dstalphaband cutline
    """.split()
)
_OPAQUE = "pixelfunctionarguments"  # its attributes are the numbers of a built-in function
_SYSTEMS = "srs", "sourcesrs", "targetsrs", "projection"  # these may be paths or URLs too
_PLAIN_SYSTEM = re.compile(r"\s*(\w+\[.*|EPSG:\d+)?\s*", re.DOTALL)
_KEYS_OF_PATHS = "overview_file", "coordinate_operation"


class Checked(NamedTuple):
    xml: str  # with absolute paths, and with nested VRTs in place of their names
    sources: tuple[Folder, ...]  # the images that hold the pixels
    files: tuple[Folder, ...]  # all that GDAL may read, but for the VRT itself
    has_unlisted_sources: bool  # such as URLs, which only GDAL knows how to reach
    has_classes: bool  # whether a band names its values
    # If GDAL resamples pixels, the most pixels of a source along a side that make up one, or 1.
    reduction: float | None


def is_vrt(start: bytes) -> bool:
    return b"<VRTDataset" in start.partition(b"\0")[0]


def checked(file: Folder, allow_external: bool) -> Checked:
    if not isinstance(file, Disk):
        raise InvalidValueError(f"{file} is a VRT, which is read from a disk only.")
    walk = _Walk(file, allow_external)
    xml = walk.rewritten(file, 0)  # a nested VRT is escaped text in it
    places, reduction = ((*walk.sources,), (*walk.files,)), max(walk.reductions, default=None)
    return Checked(xml, *places, walk.is_unlisted, "<Category>" in xml, reduction)


class _Walk:
    def __init__(self, given: Folder, allow_external: bool) -> None:
        self._given, self._allow_external = given, allow_external
        self.sources: dict[Folder, None] = {}
        self.files: dict[Folder, None] = {}
        self.is_unlisted = False
        self.reductions: set[float] = set()
        self._rewritten_names: dict[tuple[Folder, str, bool], str] = {}  # each band repeats them

    def rewritten(self, file: Folder, depth: int) -> str:
        if depth > _MOST_DEPTH:
            raise ValueError(f"its sources are nested over {_MOST_DEPTH} deep, or in a circle")
        try:
            root = ElementTree.fromstring(file.parent.read(file.name, _MOST_BYTES) or b"")
        except ElementTree.ParseError as error:
            raise ValueError(f"the XML of {file.name} is cut short or damaged: {error}") from None
        for parent in root.iter():
            self._check(file, parent)
            self.reductions.update(_reductions(parent))
            for node in (each for each in parent if each.tag.lower() in _PATHS):
                name = (node.text or "").strip()
                if (key := (file, name, _is_raw(parent, node))) not in self._rewritten_names:
                    self._rewritten_names[key] = self._source(*key, depth)
                node.text = self._rewritten_names[key]
                node.attrib = {"relativeToVRT": "0", "shared": "0"}
                node[:] = []
        return ElementTree.tostring(root, "unicode")

    def _check(self, file: Folder, node: ElementTree.Element) -> None:
        if self._allow_external or node.tag.lower() in (*_PATHS, _OPAQUE):
            return
        for name, text in ((node.tag, node.text or ""), *node.attrib.items()):
            is_odd_system = name.lower() in _SYSTEMS and not _PLAIN_SYSTEM.fullmatch(text)
            if name.lower() not in _HARMLESS or is_odd_system or text.lower() in _KEYS_OF_PATHS:
                self._refuse(file, f"has {text if name == 'key' else name}")

    def _refuse(self, file: Folder, cause: str) -> None:
        if not self._allow_external:
            raise InvalidValueError(
                f"{file} {cause}, which may lead to other folders or URLs. {HOW_TO_ALLOW}"
            )

    def _source(self, file: Folder, name: str, is_raw: bool, depth: int) -> str:
        if re.match(r"/vsi|\w{2,}:|<", name):  # a URL, or one of GDAL's connection strings
            self._refuse(file, f"refers to {name[:200]}")
            self.is_unlisted = True
            return name
        source = referred(self._given, file, name, allow_external=self._allow_external)
        self.files[source] = None
        if is_raw:
            return str(source)
        if is_vrt(_start(source)):
            return self.rewritten(source, depth + 1)
        if source not in self.sources:
            self.sources[source] = None
            self._check_image(source)
        return str(source)

    def _check_image(self, image: Folder) -> None:
        if gdal.driver_of(_start(image)) is None:
            self._refuse(image, "is not a TIFF, JPEG 2000, PNG or JPEG but a kind of file")
        for ending, found in side_files.readable(image).items():
            sidecar = referred(self._given, image, found.name, allow_external=self._allow_external)
            self.files[sidecar] = None
            if ending.endswith((".msk", ".ovr", ".aux")) and sidecar not in self.sources:
                self.sources[found] = None
                self._check_image(found)


def _reductions(node: ElementTree.Element) -> Iterator[float]:
    """Yield by how much an element makes its source smaller, or 1, if it resamples it."""
    if node.tag == "GDALWarpOptions":
        yield 1
    before, after = node.find("SrcRect"), node.find("DstRect")
    if before is None or after is None:
        return
    for axis in "yx":
        old, new = (float(each.get(f"{axis}Size", 0)) for each in (before, after))
        is_shifted = any(float(each.get(f"{axis}Off", 0)) % 1 for each in (before, after))
        if new > 0 and (old != new or is_shifted):
            yield max(old / new, 1)


def _is_raw(parent: ElementTree.Element, path: ElementTree.Element) -> bool:
    """Return whether GDAL takes the file for plain bytes, and so follows nothing that it names."""
    stated = parent.tag, parent.get("subClass"), path.tag
    return stated == ("VRTRasterBand", "VRTRawRasterBand", "SourceFilename")


def largest_block(vrt: Checked, allow_external: bool) -> tuple[int, int]:
    """Open each source, and return the most rows and columns that a block of one has.

    A source that is damaged, or whose metadata names a file of overviews, is refused.
    """
    blocks = [(1, 1)]
    for source in vrt.sources:
        with (
            wrap_errors(InvalidValueError, "open", source),
            gdal.opened(source, gdal.driver_of(_start(source))) as dataset,
        ):
            blocks += dataset.block_shapes[:1]
            if not allow_external:
                gdal.refuse_overview_file(dataset, source)
    return max(rows for rows, _ in blocks), max(columns for _, columns in blocks)


def _start(file: Folder) -> bytes:
    with streams.opened(file) as opened_file:
        return opened_file.read(0, min(opened_file.size, START_BYTES))
