import json
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import fedopt
from fedopt.data.sources.images import Images
from tests.data.helpers import everything, load, write_pictures

RAMP = np.add.outer(np.arange(16) * 10, np.arange(24) * 4).astype(np.uint8)


def images(path, **settings):
    return load(data={"name": "images", "path": path, **settings})


def corpus(path, **settings):
    return Images(path=path, **{"test_fraction": 0, **settings}).load(0)


@pytest.fixture
def sites(tmp_path):
    write_pictures(tmp_path / "north", ["cat", "dog"], 10)
    write_pictures(tmp_path / "south", ["Dog ", "fox"], 5, size=(20, 16))
    return tmp_path


def test_sites_share_one_class_map(sites):
    dealt = images(sites)
    assert [name.lower() for name in dealt.description.classes] == ["cat", "dog", "fox"]
    assert list(dealt.train.names) == ["north", "south"]
    train, test = np.diff(dealt.train.offsets), np.diff(dealt.local_test.offsets)
    assert (train + test).tolist() == [20, 10] and all(test > 0) and all(test < train)
    for examples in (dealt.train.examples, dealt.local_test.examples):
        pictures, labels, _ = everything(examples)
        assert pictures.shape[1:] == (3, 20, 16) and torch.equal(pictures.mean((2, 3)).argmax(1), labels)


@pytest.mark.parametrize("memory_mb", [0, 10])
def test_a_site_reads_what_a_simulation_gives_it(sites, memory_mb):
    dealt, source = images(sites, crop=2, flip=True), Images(crop=2, flip=True, memory_mb=memory_mb)
    opened = {name: source.open_site(sites / name, name, 0) for name in ("south", "north")}
    description = source.agree(
        {name: json.loads(json.dumps(site.summary())) for name, site in opened.items()}
    )
    assert description.dump() == dealt.description.dump()
    for own, pooled in zip(
        opened["south"].split(description)[:2], (dealt.train, dealt.local_test), strict=True
    ):
        torch.testing.assert_close(everything(own, seed=5), everything(pooled.examples, pooled.share(1), 5))


def test_declared_classes_keep_their_order_and_refuse_others(sites):
    source = Images(classes=["fox", "dog"], size=8, channels=3, test_fraction=0)
    train, *_ = source.open_site(sites / "south", "south", 0).split(source.declared())
    assert everything(train).targets.tolist() == [1] * 5 + [0] * 5
    with pytest.raises(fedopt.InputError, match=r"north.*'cat'"):
        source.open_site(sites / "north", "north", 0).split(source.declared())
    with pytest.raises(fedopt.InputError, match="west sent a malformed"):
        source.check_summary("west", {"input_shape": [3, -1, 2]})


def test_one_picture_saved_in_many_ways_reads_the_same(tmp_path):
    (folder := tmp_path / "a").mkdir()
    grey, exif = Image.fromarray(RAMP), Image.Exif()
    exif[0x0112] = 6
    for mode in ("L", "LA", "RGB", "RGBA", "P"):
        grey.convert(mode).save(folder / f"{mode}.PNG")
    grey.convert("CMYK").save(folder / "cmyk.tif")
    grey.save(folder / "plain.bmp")
    grey.resize((240, 160), Image.Resampling.NEAREST).save(folder / "large.jpg", quality=98)
    for suffix in ("jpeg", "png", "tiff"):
        grey.transpose(Image.Transpose.ROTATE_90).save(folder / f"turned.{suffix}", exif=exif)
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(folder / "deep.png")
    Image.fromarray(RAMP / np.float32(255)).save(folder / "float.tiff")
    ink = np.stack([np.zeros_like(RAMP), 255 - RAMP], -1)
    Image.fromarray(ink).save(folder / "transparent.png")
    pictures = everything(corpus(tmp_path).train).inputs
    assert pictures.shape == (14, 3, 16, 24)
    assert (pictures - torch.from_numpy(RAMP / 255)).abs().amax((1, 2, 3)).max() < 0.04


def test_stray_files_change_nothing(sites, caplog):
    clean = corpus(sites)
    for stray in (".DS_Store", "notes.txt", "north/cat/._0.png", "north/cat/Thumbs.db", "__MACOSX/x/0.png"):
        (sites / stray).parent.mkdir(parents=True, exist_ok=True)
        (sites / stray).write_text("junk")
    (sites / "south/empty").mkdir()
    (sites / "south/fox/loop").symlink_to(sites)
    Image.fromarray(RAMP).save(sites / "north/logo.png")
    torch.testing.assert_close(everything(corpus(sites).train), everything(clean.train))
    assert "notes.txt" in caplog.text and "logo.png" in caplog.text


@pytest.mark.parametrize("keep", [5, 200])
def test_a_damaged_picture_is_named(sites, keep):
    (file := sites / "south/fox/3.png").write_bytes(file.read_bytes()[:keep])
    with pytest.raises(fedopt.InputError, match=r"fox.3\.png"):
        corpus(sites)


def test_a_huge_picture_is_refused(sites, monkeypatch):
    monkeypatch.setattr("fedopt.data.reading.pixels.MOST_PIXELS", 300)
    with pytest.raises(fedopt.InputError, match="limit of 300 pixels"):
        corpus(sites)


def test_train_and_test_folders_are_not_sites(tmp_path):
    write_pictures(tmp_path / "Train", ["cat", "dog"], 6)
    write_pictures(tmp_path / "test", ["dog"], 3)
    dealt = images(tmp_path)
    assert len(dealt.train.order) == 12 and everything(dealt.test).targets.tolist() == [1] * 3


def test_test_data_among_the_sites_never_trains(sites):
    write_pictures(sites / "test", ["fox"], 3)
    with pytest.raises(fedopt.InputError, match=r"data\.test_path"):
        images(sites)
    dealt = images(sites, test_path=sites / "test")
    assert (len(dealt.train), len(dealt.train.order), len(dealt.test)) == (2, 30, 3)


def test_folders_of_patients_are_not_taken_for_classes(tmp_path):
    write_pictures(tmp_path / "benign", ["cat"])
    write_pictures(tmp_path / "malignant", ["dog", "fox"])
    with pytest.raises(fedopt.InputError, match=r"data\.layout"):
        corpus(tmp_path)
    assert corpus(tmp_path, layout="classes").description.classes == ("benign", "malignant")


def test_lazy_reading_trains_the_same_model(sites):
    data = {"name": "images", "path": sites, "size": 8}
    runs = [fedopt.simulate(data={**data, "memory_mb": mb}, model="linear", rounds=3) for mb in (0, 1)]
    assert torch.equal(runs[0].model[1].weight, runs[1].model[1].weight)


@pytest.mark.slow
def test_fifty_thousand_pictures_train_in_bounded_memory(tmp_path):
    """Decoded they would take 1.4 GB."""
    script = (
        "import fedopt, os, resource, sys; started = sum(os.times()[:4]);"
        "data = dict(name='images', path=sys.argv[1], size=96, memory_mb=0, test_examples=500);"
        "fedopt.simulate(data=data, model='linear', rounds=1, algorithm='fedavg');"
        "peak = open('/proc/self/status').read().split('VmHWM:')[1].split()[0];"
        "peak = max(int(peak), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss);"
        "print(sum(os.times()[:4]) - started, peak // 1024)"
    )
    originals, measured = write_pictures(tmp_path / "originals", ["cat", "dog"], 50, (96, 96)), []
    for count in (5000, 50_000):
        for number in range(count):
            name = ("cat", "dog")[number % 2]
            (folder := tmp_path / str(count) / name).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.png").hardlink_to(originals / name / f"{number // 2 % 50}.png")
        output = subprocess.check_output([sys.executable, "-c", script, tmp_path / str(count)])
        measured.append([float(word) for word in output.split()])
    print("CPU seconds and MiB:", measured)
    assert measured[1][0] < 13 * measured[0][0] and measured[1][1] < measured[0][1] + 100


def test_white_is_refused_where_only_8_bits_of_a_colour_can_be_read(tmp_path):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    pixel = struct.pack(">3H", 4095, 4095, 4095)
    chunks = (
        b"IHDR" + struct.pack(">2I5B", 1, 1, 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"\0" + pixel),
        b"IEND",
    )
    files = {"png": b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)), "ppm": b"P6 1 1 65535\n" + pixel}
    for suffix, content in files.items():
        write_pictures(tmp_path / suffix, ["cat"])
        assert len(corpus(tmp_path / suffix, white=4095).train) == 6
        (tmp_path / suffix / f"cat/deep.{suffix}").write_bytes(content)
        with pytest.raises(fedopt.InputError, match=rf"deep\.{suffix}.*data\.white"):
            corpus(tmp_path / suffix, white=4095)


def test_a_warm_start_keeps_the_size_and_the_classes(tmp_path):
    first, later = write_pictures(tmp_path / "a", ["cat", "dog", "fox"]), tmp_path / "b"
    write_pictures(later, ["dog", "fox"], size=(9, 16))
    settings = {"model": "linear", "rounds": 1, "partition": {"clients": 2}}
    before = fedopt.simulate(data={"name": "images", "path": first}, out=tmp_path / "run", **settings)
    settings |= {"data": {"name": "images", "path": later}, "server": {"warm_start": tmp_path / "run"}}
    assert fedopt.simulate(**settings).description.dump() == before.description.dump()
