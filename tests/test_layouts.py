import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from toys import get_spec, make_forgery, save_image

import rlgc

LAYOUTS = {
    "siblings": {"GC/1.png": "GC/1_mask.png", "TE/1.png": "TE/1_mask.png"},
    "names": {"Été v1.2 .PNG": "e\u0301te\u0301 V1.2 _MASK.png"},
    "imdlbenco": {"Tp/a.jpg": "Gt/a.png", "Tp/b.jpg": "Gt/b_gt.png", "Au/c.jpg": None},
    "casia": {"fake/x.tif": "mask/x_gt.png", "fake/y.jpg": "mask/y_gt.png"},
    "defacto": {"inpainting_img/img/x.tif": "inpainting_annotations/probe_mask/x.jpg"},
    "imd2020": {"1/c_0.jpg": "1/c_0_mask.png", "1/1_orig.jpg": None},
    "autosplice": {
        "Forged_JPEG90/7_0.jpg": "Mask/7_mask.png",
        "Forged_JPEG90/7_1.jpg": "Mask/7_mask.png",
        "Forged_JPEG75/7_0.jpg": "Mask/7_mask.png",
    },
    "tgif": {"1_mask_segm.png_sd2_0.png": "1_mask_segm.png_sd2_0_mask.png", "2_mask.png": "2_mask_mask.png"},
    "tgif-as-published": {"sd2/cat/1_mask_segm.png_ps_mask.png_sd2_0.png": "masks/cat/1_mask_segm.png_ps_mask.png"},
    "tgif-photoshop": {"ps-sp/cat/7_mask_bbox.png_ps_0.png": "masks/cat/7_mask_bbox.png_ps_mask.png"},
    "tgif-regenerated": {
        "sd2-fr/cat/7_mask_bbox.png_sd2-512_0.png": "masks/cat/7_mask_bbox_512.png",
        "orig/cat/7_orig_512.png": None,
    },
    "named-original": {"input/x_original.png": "masks/x_original.png", "input/x_shared.png": "masks/x_shared.png"},
    "other-suffixes": {"fake/b.jfif": "mask/b.png", "fake/c.avif": "mask/c.gif"},
    "directory-named-mask": {"center_mask/a.png": "center_mask/a_mask.png", "free/a.png": "free/a_mask.png"},
    "directory-named-mask-with-subdirectories": {"center_mask/images/a.png": "center_mask/masks/a.png"},
    "authentic-with-same-name": {"Forged_JPEG90/7_0.jpg": "Mask/7_mask.png", "Authentic/7.jpg": None},
    "nested": {"a/images/1.png": "a/masks/1.png", "b/images/1.png": "b/masks/1.png"},
    "mirrored": {"images/a/1.png": "masks/a/1.png", "images/b/1.png": "masks/b/1.png"},
}


def write_layout(pairs, root=Path("set")):
    """Write the files, with distinct masks, and return the expected mask of values image."""
    masks = {name: make_forgery(seed)[1] for seed, name in enumerate(dict.fromkeys(pairs.values())) if name}
    for name, mask in masks.items():
        save_image(root / name, mask)
    for seed, name in enumerate(pairs):
        save_image(root / name, make_forgery(seed)[0])
    return {image: masks.get(mask, np.zeros((64, 64), bool)) for image, mask in pairs.items()}


def assert_paired(dataset, expected):
    assert sorted(sample.name for sample in dataset) == sorted(expected)
    assert all(np.array_equal(sample.mask, expected[sample.name]) for sample in dataset)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_directory_pairs_each_image_with_its_mask(layout):
    expected = write_layout(LAYOUTS[layout])
    for system_file in ("._a.png", "Thumbs.db", ".DS_Store", "__MACOSX/a.png"):
        Path("set", system_file).parent.mkdir(exist_ok=True)
        Path("set", system_file).write_bytes(b"metadata")
    assert_paired(rlgc.load_data("set"), expected)


@pytest.mark.parametrize(
    "pairs",
    [
        {"Tp/a.png": "Gt/first.png", "Tp/b.png": "Gt/second.png"},
        {"fake/a.png": "mask/a.png", "fake/a.jpg": "mask/a_gt.png"},
        {"telea/a.png": "masks/a.png", "lama/a.png": "masks/a.png"},
    ],
)
def test_directory_rejects_ambiguous_pairs(pairs):
    write_layout(pairs)
    with pytest.raises(rlgc.RlgcError, match="list") as error:
        rlgc.load_data("set")
    assert all(image in str(error.value) for image in pairs)


LISTED = {"fake/a b.png": "truth/1.png", "fake/é,c.png": "truth/2.png", "real/d.png": None}
LISTS = {
    "table.csv": 'real,fake,mask,p\nreal/d.png,fake/a b.png,truth/1.png,x\nreal/d.png,"fake/é,c.png",truth/2.png,y\n',
    "excel.csv": "\ufeffMy set;\r\n;\r\nMask;Image\r\ntruth\\1.png;fake\\a b.png\r\ntruth/2.png ;fake/é,c.png\r\n"
    "Negative;real/d.png\r\n;\r\n",
    "titled.csv": 'My set\nfake/a b.png,truth/1.png\n"fake/é,c.png",truth/2.png\nreal/d.png,None\n',
    "pasted.csv": "image;mask;label\nfake/a\xa0b.png;truth/1.png;1.00E+00\nfake/e\u0301,c.png;truth/2.png;1.00E+00\n"
    "real/d.png;None;0.00E+00\n",
    "tabs.txt": "fake/a b.png\ttruth/1.png\nfake/é,c.png\ttruth/2.png\nreal/d.png\tNegative\n",
    "imdlbenco.json": json.dumps([[image, mask or "Negative"] for image, mask in LISTED.items()]),
    "objects.json": json.dumps([{"mask": mask, "image": image} for image, mask in LISTED.items()]),
}


@pytest.mark.parametrize("name", LISTS)
def test_list_pairs_each_image_with_its_mask(name):
    expected = write_layout(LISTED)
    Path("set", name).write_bytes(LISTS[name].encode())
    assert_paired(rlgc.load_data("set" if name == "table.csv" else f"set/{name}"), expected)


def test_load_data_finds_masks_of_listed_and_single_images():
    expected = write_layout({"a, 1.png": "a, 1_mask.png", "b.png": "../elsewhere/b.png"})
    Path("set/list.txt").write_text("a, 1.png\n")
    first, second = ({name: mask} for name, mask in expected.items())
    assert_paired(rlgc.load_data("set/list.txt"), first)
    assert_paired(rlgc.load_data("set/a, 1.png"), first)
    assert_paired(rlgc.load_data("set/b.png", masks="elsewhere/b.png"), second)
    assert_paired(rlgc.load_data("set/b.png", masks="elsewhere"), second)


def test_names_cannot_escape_run_directory():
    write_layout({"../outside/a.png": "../outside/a_mask.png"})
    Path("set").mkdir(exist_ok=True)
    Path("set/list.csv").write_text("../outside/a.png,../outside/a_mask.png\n")
    assert rlgc.load_data("set/list.csv")[0].name == "a.png"
    with pytest.raises(rlgc.RlgcError, match="relative path"):
        rlgc.load_data([rlgc.Sample("../a.png", *make_forgery(0))])


def test_list_accepts_space_delimiter():
    expected = write_layout({"a.png": "m.png", "b.png": None})
    Path("set/labels.txt").write_text("./a.png ./m.png 1\n./b.png None 0\n")
    assert_paired(rlgc.load_data("set/labels.txt"), expected)
    Path("set/spaces.txt").write_text("a.png m.png\nb.png  m.png\n")
    assert_paired(rlgc.load_data("set/spaces.txt"), dict.fromkeys(expected, expected["a.png"]))


def test_list_reports_every_invalid_row():
    write_layout({"c.png": "m.png"})
    Path("set/list.csv").write_text("image,mask\na,m\nb.heic,m.heic\nc.png,m.png\n")
    with pytest.raises(rlgc.RlgcError, match=r"(?s)row 2.*row 3"):
        rlgc.load_data("set/list.csv")


def test_directory_selects_one_of_several_masks_and_reports_others():
    expected = write_layout(LAYOUTS["defacto"] | LAYOUTS["tgif-photoshop"])
    others = "inpainting_annotations/inpaint_mask/x.tif", "masks/cat/7_mask_bbox.png"
    for other in others:
        save_image(Path("set", other), make_forgery(9)[1])
    data = rlgc.load_data("set")
    assert_paired(data, expected)
    assert [note.split(":")[0] for note in data.left_out] == [f"set/{other}" for other in others]


@pytest.mark.parametrize(
    ("pairs", "extra"), [({"img/x1.png": "mask/mask_x1.png"}, None), ({"x_output.png": "x_mask.png"}, "x.png")]
)
def test_pairing_error_suggests_working_pattern(pairs, extra):
    expected = write_layout(pairs)
    if extra:
        save_image(Path("set", extra), make_forgery(7)[0])
    with pytest.raises(rlgc.RlgcError) as error:
        rlgc.load_data("set")
    data = rlgc.load_data("set", pair=re.search(r"--pair '(.*)'", str(error.value))[1])
    assert_paired(data, expected)
    assert len(data.left_out) == bool(extra)


def test_audit_reports_every_file_before_first_query(cli):
    write_layout({"a.png": "a_mask.png", "real/b.png": None})
    shutil.copy("set/a.png", "set/copy.png")
    shutil.copy("set/a_mask.png", "set/copy_mask.png")
    Path("set/c.heic").write_bytes(b"photo")
    out = cli("audit", "--detector", get_spec("build_nan_function"), "--data", "set", "--out", "run").out
    assert "5 image and mask files give 1 forged and 1 authentic images; 2 skipped" in out
    assert "copy.png: a copy of a.png" in out and "c.heic: not an image format" in out


LABELED_LISTS = {
    "header.csv": "image,mask,label\n0.png,m.png,1\n1.png,None,1\n2.png,None,0\n",
    "empty-cells.csv": "Label;Image;Mask\n2.0;0.png;m.png\n1.0;1.png;\n0.0;2.png;\n",
    "empty-mask.csv": "image,mask,is_fake\n0.png,m.png,TRUE\n1.png,empty.png,TRUE\n2.png,empty.png,FALSE\n",
    "words.csv": "image,mask,label\n0.png,m.png,tampered\n1.png,None,full_synthetic\n2.png,None,real\n",
    "headerless.txt": "0.png m.png 1\n1.png None 1\n2.png None 0\n",
    "four-columns.txt": "0.png,m.png,jpeg/0.jpg,1\n1.png,None,1.png,1\n2.png,None,2.png,0\n",
    "arrays.json": json.dumps([["0.png", "m.png", 1], ["1.png", None, 1], ["2.png", None, 0]]),
    "objects.json": json.dumps(
        [
            {"image": "0.png", "mask": "m.png", "label": None},
            {"image": "1.png", "label": 1},
            {"image": "2.png", "label": 0},
        ]
    ),
}


@pytest.mark.parametrize("name", LABELED_LISTS)
def test_list_skips_forgery_without_mask_instead_of_counting_it_authentic(name):
    expected = write_layout({"0.png": "m.png", "1.png": None, "2.png": None})
    save_image(Path("set/empty.png"), expected.pop("1.png"))
    Path("set", name).write_text(LABELED_LISTS[name])
    data = rlgc.load_data(f"set/{name}")
    assert_paired(data, expected)
    assert [note.split(":")[0] for note in data.left_out] == ["set/1.png"]


@pytest.mark.parametrize(
    ("header", "forged_label", "authentic_label"),
    [
        ("image;mask;label", "WAHR", "FALSCH"),
        ("image;mask;label", "TRUE", "FAUX"),
        ("image;mask;label", "1", "-1"),
        ("image;mask;label", "fake", "echt"),
        ("image;mask;label", "bewerkt", "echt"),
        ("", "VRAI", "FAUX"),
        ("", "1", "-1"),
    ],
)
def test_list_rejects_unknown_binary_label(header, forged_label, authentic_label):
    write_layout({"0.png": "m.png", "1.png": None})
    Path("set/list.csv").write_text(f"{header}\n0.png;m.png;{forged_label}\n1.png;None;{authentic_label}\n")
    with pytest.raises(rlgc.RlgcError, match=f"row 3: the label '{authentic_label}' is unknown"):
        rlgc.load_data("set/list.csv")


@pytest.mark.parametrize("labels", [("lama", "sd", "real"), ("lama", "lama", "real"), ("lama", "sd", ""), (1, 3, 0)])
def test_list_accepts_class_names_and_indices_as_labels(labels):
    expected = write_layout({"0.png": "m.png", "1.png": "n.png", "2.png": None})
    Path("set/list.csv").write_text("image,mask,label\n0.png,m.png,{}\n1.png,n.png,{}\n2.png,None,{}".format(*labels))
    assert_paired(rlgc.load_data("set/list.csv"), expected)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_list_accepts_utf16_with_byte_order_mark(encoding):
    expected = write_layout(LISTED)
    Path("set/list.txt").write_text("\ufeff" + LISTS["tabs.txt"], encoding=encoding, newline="\r\n")
    assert_paired(rlgc.load_data("set/list.txt"), expected)


def test_list_reports_unsupported_image_instead_of_loading_its_mask_as_image():
    write_layout({"0.png": "m.png"})
    Path("set/1.heic").write_bytes(b"photo")
    Path("set/list.txt").write_text("0.png m.png 1\n1.heic m.png 1\n")
    with pytest.raises(rlgc.RlgcError, match=r"1\.heic: not a readable image"):
        rlgc.load_data("set/list.txt")


def test_list_rejects_authentic_label_on_non_empty_mask():
    write_layout({"0.png": "m.png", "1.png": None})
    Path("set/list.csv").write_text("image,mask,label\n0.png,m.png,0\n1.png,None,1\n")
    with pytest.raises(rlgc.RlgcError, match=r"0\.png: labeled as authentic"):
        rlgc.load_data("set/list.csv")


def test_list_with_same_name_in_both_columns_requires_masks_option():
    expected = write_layout({"0.png": "truth/0.png", "1.png": "truth/1.png"})
    Path("set/list.txt").write_text("0.png,0.png\n1.png,./1.png\n")
    with pytest.raises(rlgc.RlgcError, match=r"2 row.*same file.*--masks") as error:
        rlgc.load_data("set/list.txt")
    assert "--forged" not in str(error.value)
    assert_paired(rlgc.load_data("set/list.txt", masks="set/truth"), expected)


def sample_name(rng):
    return "".join(rng.choice(list("abXY09 -é+()."), rng.integers(1, 7))).strip(" .") + f"n{rng.integers(10**6)}"


@pytest.mark.parametrize("seed", range(20))
def test_random_layout_pairs_identically_by_name_pattern_and_list(seed):
    rng = np.random.default_rng(seed)
    image_template, mask_template = [
        ("{group}/{id}.png", "{group}/{id}_mask.png"),
        ("{group}/fake/{id}.tif", "{group}/gt/{id}_gt.png"),
        ("images/{group}/{id}.bmp", "masks/{group}/{id}.png"),
    ][seed % 3]
    names, groups = ([sample_name(rng) for _ in range(count)] for count in (3, 2))
    fields = [
        {"group": group, "id": name} for group in groups for name in names if rng.random() < 0.8 or name == names[0]
    ]
    pairs = {image_template.format(**values): mask_template.format(**values) for values in fields}
    expected = write_layout(pairs)
    assert_paired(rlgc.load_data("set"), expected)
    assert_paired(rlgc.load_data("set", pair=f"{image_template}={mask_template}"), expected)

    columns = rng.permutation(["image", "mask", "note"])
    with Path("set/list.csv").open("w", newline="", encoding=rng.choice(["utf-8", "utf-8-sig"])) as file:
        quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer = csv.DictWriter(file, list(columns), delimiter=str(rng.choice(list(",;\t|"))), quoting=quoting)
        writer.writeheader()
        writer.writerows(
            {"image": image, "mask": pairs[image], "note": "a, b"} for image in rng.permutation(list(pairs))
        )
    assert_paired(rlgc.load_data("set/list.csv"), expected)


CASES = {
    "lists/spaces.txt": (2, 0),
    "lists/labels.txt": (1, 1),
    "named-original": (2, 0),
    "other-suffix": (3, 0),
    "folder-name": (2, 0),
    "autosplice": (1, 1),
    "defacto": (1, 0),
    "tgif": (3, 0),
    "quarter-turn": (1, 0),
    "odd-exif": (1, 0),
    "one-large": (9, 0),
    "copies": (1, 0),
    "transparent-hole": (1, 0),
    "mask-resolution": (1, 0),
    "npz-mask": (1, 0),
    "label-lists/fake-without-mask.csv": (1, 1),
    "label-lists/four-columns.txt": (2, 1),
    "ignore-index": "0, 1, 255",
    "graded-mask": "--forged '>0'",
    "red-green": "--forged green",
    "same-name-list/list.txt": "same file.*--masks",
    "lists/bad-first-rows.csv": "(?s)row 2.*b.gif",
    "prefix": "--pair 'img/{id}.png=mask/mask_{id}.png'",
    "output": "--pair '{id}_output.png={id}_mask.png'",
    "half-turn": "--mask-orientation",
    "depth": "twelve.png: its bit depth",
}


@pytest.mark.parametrize("case", CASES)
def test_load_data_handles_reference_cases(case, shared):
    if isinstance(CASES[case], str):
        with pytest.raises(rlgc.RlgcError, match=CASES[case]):
            rlgc.load_data(shared / "cases" / case)
    else:
        data = rlgc.load_data(shared / "cases" / case)
        assert (len(data.select_forgeries()), len(data) - len(data.select_forgeries())) == CASES[case]
