"""Images keep their samples and the meaning of those, or are refused by name."""

from pathlib import Path

import numpy as np
import pytest

import tenfold

imagecodecs, Image, ImageOps, tifffile = map(
    pytest.importorskip, ["imagecodecs", "PIL.Image", "PIL.ImageOps", "tifffile"]
)


def create_pixels(shape, high=256, dtype=np.uint8):
    return np.random.default_rng(0).integers(high, size=shape).astype(dtype)


def run_round_trip(command, source, output):
    """The model is exact, so every difference comes from the formats."""
    command(f"compress {source} -o m.npz --rank 64 --exact")
    return command(f"restore m.npz -o {output}")


def read_displayed(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("shape", [(6, 7), (6, 7, 3), (6, 7, 4)])
def test_image_keeps_samples_and_dtype(command, suffix, dtype, shape):
    imagecodecs.imwrite(f"x.{suffix}", pixels := create_pixels(shape, np.iinfo(dtype).max, dtype))
    run_round_trip(command, f"x.{suffix}", f"y.{suffix}")
    np.testing.assert_array_equal(imagecodecs.imread(f"y.{suffix}"), pixels, strict=True)


def test_pixels_are_clipped_and_not_wrapped(command):
    Image.fromarray(255 * create_pixels((20, 20), 2)).save("x.png")
    command("compress x.png -o m.npz --rank 10")
    command("restore m.npz -o y.png")
    values = tenfold.load("m.npz").to_dense()
    assert values.max() > 256
    np.testing.assert_array_equal(Image.open("y.png"), np.clip(np.rint(values), 0, 255))


@pytest.mark.parametrize(("mean", "rtol"), [(3, 0.1), (3, 0.2), (0.3, 0.5), (100, 0.02)])
def test_rtol_and_report_hold_after_rounding(command, mean, rtol):
    tifffile.imwrite(
        "x.tif", pixels := np.random.default_rng(0).poisson(mean, (30, 30)).astype("u2")
    )
    report = command(f"compress x.tif -o m.npz --rtol {rtol} --format tucker")
    command("restore m.npz -o y.tif")
    errors = tifffile.imread("y.tif") - pixels.astype(float)
    assert np.linalg.norm(errors) / np.linalg.norm(pixels) == pytest.approx(report["error"])
    assert report["error"] <= rtol
    assert report["max_error"] == np.abs(errors).max()


@pytest.mark.parametrize("suffix", ["png", "gif", "tiff", "bmp"])
def test_palette_image_is_read_as_colours(command, suffix):
    (indexed := Image.fromarray(create_pixels((8, 9, 3))).quantize(16)).save(f"x.{suffix}")
    assert not run_round_trip(command, f"x.{suffix}", f"y.{suffix}")["notes"]
    np.testing.assert_array_equal(read_displayed(f"y.{suffix}"), indexed.convert("RGBA"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_orientation_is_applied(command, suffix, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(create_pixels((6, 7, 3))).save(f"x.{suffix}", exif=exif)
    run_round_trip(command, f"x.{suffix}", "y.png")
    np.testing.assert_array_equal(read_displayed("y.png"), read_displayed(f"x.{suffix}"))


@pytest.mark.parametrize("source", ["jpg", "png", "tif"])
@pytest.mark.parametrize("output", ["png", "tif", "webp"])
def test_colour_profile_is_kept(command, source, output):
    cms = pytest.importorskip("PIL.ImageCms")
    profile = cms.ImageCmsProfile(cms.createProfile("sRGB")).tobytes()
    Image.fromarray(create_pixels((6, 7, 3))).save(f"x.{source}", icc_profile=profile)
    run_round_trip(command, f"x.{source}", f"y.{output}")
    with Image.open(f"y.{output}") as image:
        assert image.info["icc_profile"] == profile


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_stays_cmyk_or_is_refused(command, suffix):
    Image.frombytes("CMYK", (7, 6), create_pixels((6, 7, 4), 100).tobytes()).save(f"x.{suffix}")
    run_round_trip(command, f"x.{suffix}", "y.tif")
    np.testing.assert_array_equal(read_displayed("y.tif"), read_displayed(f"x.{suffix}"))
    assert "CMYK" in command("restore m.npz -o y.png", fails=True)


TIFF_FORMS = {
    "planar": ((3, 6, 7), {"photometric": "rgb", "planarconfig": "separate"}),
    "white is zero": ((6, 7), {"photometric": "miniswhite"}),
    "grey and alpha": ((6, 7, 2), {"photometric": "minisblack", "extrasamples": ["unassalpha"]}),
    "premultiplied": ((6, 7, 4), {"photometric": "rgb", "extrasamples": ["assocalpha"]}),
    "three pages": ((3, 6, 4), {"photometric": "minisblack"}),
    "bands": ((6, 7, 5), {"photometric": "minisblack", "planarconfig": "contig"}),
    "CIELAB": ((6, 7, 3), {"photometric": "cielab"}),
    "YCbCr": ((6, 7, 3), {"photometric": "ycbcr"}),
    "4 bits": ((6, 7), {"bitspersample": 4}),
    "resolution": ((6, 7), {"resolution": (300, 150), "resolutionunit": "centimeter"}),
}


@pytest.mark.parametrize(("shape", "options"), TIFF_FORMS.values(), ids=TIFF_FORMS)
def test_tiff_keeps_its_form(command, shape, options):
    tifffile.imwrite("x.tif", pixels := create_pixels(shape, 16), **options)
    run_round_trip(command, "x.tif", "y.tif")
    with tifffile.TiffFile("x.tif") as source, tifffile.TiffFile("y.tif") as output:
        np.testing.assert_array_equal(output.asarray(), pixels, strict=True)
        names = (
            "photometric planarconfig extrasamples bitspersample resolution resolutionunit shape"
        )
        for name in names.split():
            assert getattr(output.pages[0], name) == getattr(source.pages[0], name), name


@pytest.mark.parametrize("form", ["planar", "white is zero"])
def test_tiff_looks_the_same_as_png(command, form):
    tifffile.imwrite("x.tif", create_pixels(TIFF_FORMS[form][0]), **TIFF_FORMS[form][1])
    run_round_trip(command, "x.tif", "y.png")
    np.testing.assert_array_equal(read_displayed("y.png"), read_displayed("x.tif"))


def test_tiff_pages_become_the_first_mode(command):
    pages = create_pixels((5, 6, 7))
    first, *others = map(Image.fromarray, pages)
    first.save("pillow.tif", save_all=True, append_images=others)
    for page in pages:
        tifffile.imwrite("appended.tif", page, append=True)
    for name in ("pillow.tif", "appended.tif"):
        run_round_trip(command, name, "y.tif")
        np.testing.assert_array_equal(tifffile.imread("y.tif"), pages)


def test_imagej_hyperstack_keeps_axes_calibration_and_tables(command):
    tables = list(create_pixels((2, 3, 256)))
    metadata = {"axes": "TCYX", "finterval": 0.5, "unit": "um", "LUTs": tables, "mode": "composite"}
    metadata |= {"Ranges": (0.0, 9.0, 1.0, 8.0), "Labels": [*"abcdef"], "Info": "Träume"}
    pixels = create_pixels((3, 2, 6, 7), 4000, "u2")
    tifffile.imwrite("x.tif", pixels, imagej=True, metadata=metadata, resolution=(4, 4))
    run_round_trip(command, "x.tif", "y.tif")
    with tifffile.TiffFile("x.tif") as source, tifffile.TiffFile("y.tif") as output:
        np.testing.assert_array_equal(output.asarray(), pixels)
        np.testing.assert_equal(output.imagej_metadata, source.imagej_metadata)
        assert (output.series[0].axes, output.pages[0].resolution) == ("TCYX", (4, 4))


def test_imagej_palette_is_a_display_table(command):
    pixels, colormap = create_pixels((5, 6, 7)), 256 * create_pixels((3, 256), dtype="u2")
    tifffile.imwrite("x.tif", pixels, imagej=True, colormap=colormap, metadata={"axes": "ZYX"})
    run_round_trip(command, "x.tif", "y.tif")
    with tifffile.TiffFile("y.tif") as output:
        np.testing.assert_array_equal(output.asarray(), pixels)
        np.testing.assert_array_equal(output.pages[0].colormap, colormap)


def test_ome_tiff_keeps_axes_voxel_size_and_channels(command):
    metadata = {"axes": "CZYX", "PhysicalSizeZ": 2.5, "Channel": {"Name": ["DAPI", "GFP"]}}
    tifffile.imwrite("x.ome.tif", pixels := create_pixels((2, 5, 6, 7)), metadata=metadata)
    run_round_trip(command, "x.ome.tif", "y.tif")
    with tifffile.TiffFile("y.tif") as output:
        np.testing.assert_array_equal(output.asarray(), pixels)
        assert output.series[0].axes == "CZYX"
        assert 'PhysicalSizeZ="2.5"' in output.ome_metadata
        assert 'Name="GFP"' in output.ome_metadata


def test_geotiff_keeps_georeferencing_and_no_data(command):
    (heights := np.outer(range(1, 13), range(1, 15)).astype("i2"))[2, 3:6] = -9999
    tags = [
        (33550, "d", 3, (30, 30, 0), True),
        (34735, "H", 8, (1, 1, 0, 1, 3072, 0, 1, 32633), True),
        (34737, "s", 0, "WGS 84|", True),
        (42113, "s", 0, "-9999", True),
    ]
    tifffile.imwrite("x.tif", heights, extratags=tags)
    command("compress x.tif -o m.npz --rank 1")
    command("restore m.npz -o y.tif")
    with tifffile.TiffFile("x.tif") as source, tifffile.TiffFile("y.tif") as output:
        assert output.geotiff_metadata == source.geotiff_metadata
        assert np.isnan(output.pages[0].nodata)
        expected = np.where(heights < 0, np.nan, heights)
        np.testing.assert_allclose(output.asarray(), expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("header", "shape", "dtype"),
    [
        (b"P6\n7 6\n65535\n", (6, 7, 3), ">u2"),
        (b"P5\n7 6\n1023\n", (6, 7), ">u2"),
        (b"P5\n7 6\n100\n", (6, 7), "u1"),
    ],
)
def test_netpbm_keeps_samples_and_maximum(command, header, shape, dtype):
    contents = header + create_pixels(shape, 101, dtype).tobytes()
    Path("x.ppm").write_bytes(contents.replace(b"\n", b" # a comment\n", 1))
    run_round_trip(command, "x.ppm", "y.ppm")
    assert Path("y.ppm").read_bytes() == contents
    Path("x.ppm").write_bytes(contents[:-4])
    assert "expected one image" in command("compress x.ppm -o m.npz --rank 1", fails=True)


@pytest.mark.parametrize("suffix", ["jpg", "gif"])
def test_lossy_format_reports_its_error(command, suffix):
    Image.fromarray(pixels := create_pixels((24, 24, 3))).save("x.png")
    (note,) = run_round_trip(command, "x.png", f"y.{suffix}")["notes"]
    errors = read_displayed(f"y.{suffix}")[..., :3].astype(int) - pixels
    assert f"errors of up to {np.abs(errors).max()}," in note


def test_alpha_is_kept_or_refused(command):
    (pixels := create_pixels((6, 7, 4)))[:3, :, 3] = 0
    Image.fromarray(pixels).save("x.png")
    run_round_trip(command, "x.png", "y.webp")
    np.testing.assert_array_equal(read_displayed("y.webp"), pixels)
    assert "no alpha" in command("restore m.npz -o y.bmp", fails=True)
