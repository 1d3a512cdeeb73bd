"""Several inputs and shaped outputs, through import, export and the commands."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from ends_cases import assert_same, branching, enlarging
from onnx import TensorProto, helper
from onnx_graphs import Graph, run
from PIL import Image

import bnn
from bnn import layers, reference
from bnn.onnx import export_model, import_model, runtime

PICTURES = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), dtype=np.uint8)
TORCHVISION = bnn.PixelScale(0.0, 1.0, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def judged(model, images):
    session = runtime.onnxruntime().InferenceSession(model.SerializeToString())
    names = [entry.name for entry in model.graph.output]
    return dict(zip(names, session.run(names, images), strict=True))


def with_ends(graph, outputs, **other_inputs):
    model = graph.model()
    model.graph.ClearField("output")
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    for name, shape in other_inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return model


@pytest.mark.parametrize(
    "ending",
    [
        lambda g: g,
        lambda g: g.op("Transpose", perm=[0, 2, 3, 1]),
        lambda g: g.op("Reshape", [0, 2, 2, -1, 2]),
        lambda g: g.op("GlobalMaxPool"),
        lambda g: g.flatten().dense(1).op("Reshape", [-1]),
    ],
)
def test_an_output_keeps_its_graphs_shape(ending):
    graph = ending(Graph(3, 6, 6).conv(4))
    network = import_model(graph.model())
    np.testing.assert_array_equal(
        reference.scores(network, graph.images), graph.values(), strict=True
    )
    np.testing.assert_array_equal(
        run(export_model(network), graph.images)[0], graph.values(), strict=True
    )


def test_one_row_of_scores_stays_a_version_1_model(tmp_path):
    bnn.save_model(import_model(Graph(5).dense(3).model()), tmp_path)
    assert (tmp_path / "model.yaml").read_text().startswith("version: 1\n")


def test_several_inputs_and_outputs_keep_their_names_and_order():
    graph = Graph(3, 6, 6)
    inner = graph.conv(4).last
    scores = graph.op("Relu").flatten().dense(2).last
    twin = graph.op("Identity").last
    graph.op("Transpose", of=["0"], perm=[0, 3, 1, 2]).op("Conv", graph.signs(4, 5, 1, 1))
    joined = graph.op("Add", inner).last
    view = graph.op("Flatten", of=["L1"]).last
    others = {"0": ["N", 4, 4, 5], "L1": ["N", 2, 3], "unread": ["N", 1]}
    model = with_ends(graph, [joined, twin, view, inner, scores, "x"], **others)
    images = {k: graph.rng.integers(-3, 4, (12, *s[1:])).astype("f") for k, s in others.items()}
    images["x"] = graph.images
    network, expected = import_model(model, images=images), judged(model, images)
    assert [(x.name, x.layout) for x in network.inputs[:2]] == [("x", "NCHW"), ("0", "NHWC")]
    with bnn.load(network, device="cpu") as net:
        assert_same(net.predict(images), expected)
    expected["x_output"] = expected.pop("x")
    assert_same(judged(export_model(network), images), expected)


def test_a_closing_choice_among_several_outputs_gives_its_scores():
    graph = Graph(5)
    hidden, scores = graph.dense(4).last, graph.dense(3).last
    network = import_model(with_ends(graph.op("ArgMax", axis=1), [graph.last, hidden]))
    assert network.output_names == [scores, hidden]


def test_an_input_that_is_no_batch_is_refused():
    graph = Graph(5, batch=2).op("MatMul", "w")
    with pytest.raises(bnn.ModelError, match="2 for 'x', 5 for 'w'"):
        import_model(with_ends(graph, [graph.last], w=[5, 3]))


@pytest.mark.parametrize("uint8", [False, True])
def test_a_pixel_scale_goes_to_the_pictures_alone(uint8):
    graph = Graph(3, 6, 6).conv(2).flatten().dense(3).op("Add", "extra")
    model = with_ends(graph, [graph.last], extra=["N", 3])
    network = import_model(model, pixels=TORCHVISION, uint8=uint8)
    picture = ("uint8", None) if uint8 else ("float32", TORCHVISION)
    assert [(x.dtype, x.pixels) for x in network.inputs] == [picture, ("float32", None)]


def test_export_and_import_keep_every_end():
    network, images = branching(1)
    again = import_model(export_model(network), images=images)
    assert again.inputs == network.inputs
    assert_same(reference.scores(again, images), reference.scores(network, images))


@pytest.fixture
def several(command):
    network, images = branching(1)
    bnn.save_model(network, "m")
    np.savez("in.npz", **images)
    return images, reference.scores(network, images)


@pytest.mark.parametrize("data", ["in.npz", "numbered.npz", "folder"])
def test_run_reads_and_writes_arrays_by_name(command, several, data):
    images, expected = several
    np.savez_compressed("numbered.npz", *images.values(), labels=np.arange(5))
    Path("folder").mkdir()
    for name, part in images.items():
        np.save(f"folder/{name}.npy", part)
    done = command(f"run m --device cpu --data {data} --batch 2 --output out.npz --json")
    assert (done.status, json.loads(done.out)["accuracy"]) == (0, None)
    assert_same(np.load("out.npz"), expected)


def test_the_other_commands_take_several_ends(command, several, measurements):
    for line in ("verify m --data in.npz", "run m --data random --limit 3", "tune m --threads 1"):
        assert command(f"{line} --device cpu").status == 0
    about = json.loads(command("info m --json").out)
    assert [x["name"] for x in about["inputs"]] == list(several[0])
    assert ([x["name"] for x in about["outputs"]], about["scores"]) == (list(several[1]), None)
    assert "row: 40 float32" in command("export m --output m.onnx").out
    assert "of L1: 192, from" in command("import m.onnx --output again --data in.npz").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data in.npz --output out.npy", "must end in .npz"),
        ("--data in.npz --output out.csv", "must end in .npz"),
        ("--data in.npz --output in.npz", "one of the inputs"),
        ("--data in.npz --output pictures", "a picture has 1, 3 or 4 channels"),
        ("--data in.npz --plot p.png", "--plot draws classes"),
        ("--data in.npz --labels one.npy", "labels need a row of scores"),
        ("--data in.npz --output-range 0,1", "is for pictures"),
        ("--data one.npy", "the model has the inputs input, row, scaled"),
        ("--data wrong.npz", "name an array for each"),
        ("--data short.npz", "equally many images"),
    ],
)
def test_what_several_ends_cant_do_is_refused(command, several, options, message):
    images = several[0]
    np.save("one.npy", images["input"])
    np.savez("wrong.npz", images=images["input"])
    np.savez("short.npz", **images | {"row": images["row"][:4]})
    done = command(f"run m --device cpu {options}")
    assert (done.status, message in done.err) == (2, True), done.err


def test_a_classifier_with_two_inputs_has_an_accuracy(command):
    x, y = bnn.Input((3,), "float32", name="x"), bnn.Input((3,), "float32", name="y")
    outputs = [bnn.Output("sum", "L1", (3, 1, 1))]
    bnn.save_model(bnn.Network(x, [layers.Add(inputs=("x", "y"))], "abc", outputs, [y]), "m")
    np.savez("in.npz", x=np.eye(3), y=np.eye(3)[[0, 1, 0]] * 2, labels=[0, 1, 2])
    assert "66.67%" in command("run m --device cpu --data in.npz --output s.csv").out
    assert Path("s.csv").read_text().splitlines()[3] == "2,a,c,2,0,1"


def save_pictures(*names):
    for name, picture in zip(names, PICTURES, strict=False):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(name)


def assert_widened(path, index):
    np.testing.assert_array_equal(Image.open(path), PICTURES[index].repeat(2, axis=1))


@pytest.mark.parametrize("pixels", [None, TORCHVISION, bnn.PixelScale(-1.0, 1.0)])
def test_pictures_come_out_as_pictures_on_the_inputs_scale(command, pixels):
    bnn.save_model(enlarging(pixels=pixels), "m")
    save_pictures("in/cats/a.bmp", "in/cats/a.png", "in/dogs/b.bmp")
    for _ in range(2):  # the second run replaces the first's pictures
        done = command("run m --device cpu --data in --output out")
        assert (done.status, "accuracy" in done.out + done.err) == (0, False)
    for index, name in enumerate(("cats/a.bmp.png", "cats/a.png.png", "dogs/b.png")):
        assert_widened(f"out/{name}", index)
    assert command("run m --device cpu --data in/dogs/b.bmp --output b.png").status == 0
    assert_widened("b.png", 2)
    assert command("run m --device cpu --data in --output all.npy").status == 0
    assert np.load("all.npy").shape == (3, 3, 4, 10)


def test_a_folded_pixel_scale_stays_with_the_output(command):
    onnx.save(export_model(enlarging(pixels=TORCHVISION)), "m.onnx")
    save_pictures("a.png")
    for line in ("import m.onnx --uint8 --output m", "export m --output again.onnx"):
        assert command(line).status == 0
    assert command("import again.onnx --output again").status == 0
    assert command("run again --device cpu --data a.png --output out.png").status == 0
    assert_widened("out.png", 0)


def test_pictures_replace_no_others(command):
    bnn.save_model(enlarging(), "m")
    save_pictures("in/a.png", "in/b.png", "mine/b.png")
    for output, message in (
        ("in --overwrite", "one of the inputs"),
        ("mine", "add --overwrite"),
        ("one.png", "can't hold 2 pictures"),
    ):
        done = command(f"run m --device cpu --data in --output {output}")
        assert (done.status, message in done.err) == (2, True)
    assert sorted(path.name for path in Path("mine").iterdir()) == ["b.png"]
    assert command("run m --device cpu --data in --output mine --overwrite").status == 0
    assert_widened("mine/b.png", 1)


def test_a_picture_on_an_unknown_scale_needs_its_range(command):
    dim = layers.Scale(np.full(3, 1 / 255), np.zeros(3))
    stack = [dim, layers.ChannelMax()]
    outputs = [bnn.Output("dim", "L1"), bnn.Output("../mask", "L2")]
    for name, count in (("dim", 1), ("both", 2)):
        bnn.save_model(bnn.Network(bnn.Input((4, 5, 3)), stack[:count], (), outputs[:count]), name)
        np.save("in.npy", PICTURES)
        done = command(f"run {name} --device cpu --data in.npy --output out")
        assert (done.status, "give --output-range" in done.err) == (2, True)
    assert (
        command("run both --device cpu --data in.npy --output out --output-range 0,1").status == 0
    )
    np.testing.assert_array_equal(Image.open("out/2_dim.png"), PICTURES[2])
    np.testing.assert_array_equal(Image.open("out/1_..%2Fmask.png"), PICTURES[1].max(axis=2))
