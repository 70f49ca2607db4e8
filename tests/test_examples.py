"""The examples, end to end on tiny generated data."""

import importlib
import io
import itertools
import math
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy
import pytest
import torch
from torch.testing import assert_close

WORDS = ("a", "bb", "ccc", "dé")
TEXT = "\n".join(" ".join(words) + "." for words in itertools.permutations(WORDS))


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "examples")
    return importlib.import_module


@pytest.fixture
def restore(load, tmp_path, capsys):
    def run(content, *flags, epochs=1):
        (tmp_path / "text").write_bytes(content)
        arguments = ["--text", str(tmp_path / "text"), "--epochs", str(epochs), *flags]
        load("restore_spaces").main(arguments)
        return capsys.readouterr().out

    return run


def test_restore_spaces_learns(restore, device):
    printed = restore(TEXT.encode(), "--device", device.type, epochs=30)
    assert "22 training and 2 held-out" in printed and "held-out F1: 1.000" in printed
    assert re.search(r"[\d.]+ ms with torch_ext, [\d.]+ ms with torch.nn", printed)
    errors = re.findall(r"frozen in \w+: F1 1.0000, [\d.]+ ms.* scores off by (\S+)", printed)
    assert len(errors) == 3 and float(errors[0]) < 1e-5 < float(errors[2]) < 0.03


def test_restore_spaces_takes_the_cell_s_options(restore, load, capsys, monkeypatch):
    example, seen = load("restore_spaces"), []
    monkeypatch.setattr(example, "show_restored", lambda model, *_: seen.append(deepcopy(model)))
    restore(TEXT.encode(), "--zoneout", "0.1", "--recurrent-dropout", "0.2", "--layer-norm")
    assert "recurrent_dropout=0.2, zoneout=0.1, layer_norm='ba'" in repr(seen[0].gru)
    assert not seen[0].training
    with pytest.raises(SystemExit):
        restore(TEXT.encode(), "--zoneout", "1")
    assert "zoneout must be a probability in [0, 1), got 1.0" in capsys.readouterr().err


def test_restore_spaces_reads_other_spellings_alike(restore):
    other = TEXT.replace("\n", "\r\n").replace("é", "e\u0301").encode("utf-8-sig")
    got, want = (restore(content).split("frozen in")[0] for content in (other, TEXT.encode()))
    assert got == want
    for encoding in ("cp1252", "utf-16"):
        content = TEXT.replace("\n", "\r\n").encode(encoding)
        assert restore(content, "--encoding", encoding).split("frozen in")[0] == want


def test_restore_spaces_prints_to_a_file_that_lacks_its_letters(restore, monkeypatch):
    monkeypatch.setattr(sys, "stdout", log := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    restore(TEXT.replace("é", "я").encode())
    log.flush()
    assert rb"\u044f" in log.buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (TEXT.encode("cp1252"), "Save it as UTF-8, or give its --encoding"),
        (TEXT.encode("utf-16"), "Save it as UTF-8, or give its --encoding"),
        (TEXT.replace("é", "e").encode("utf-16-le"), "NUL bytes"),
        (b"", "at least 20 different sentences"),
    ],
    ids=["cp1252", "utf-16", "utf-16-le", "empty"],
)
def test_restore_spaces_refuses_with_the_cause(content, cause, restore, capsys):
    with pytest.raises(SystemExit):
        restore(content)
    assert cause in capsys.readouterr().err


@pytest.fixture
def soundfile():
    return pytest.importorskip("soundfile")


@pytest.fixture
def spotter(load, soundfile):
    return load("keyword_spotter")


@pytest.fixture
def tones(soundfile, tmp_path):
    """Two words, each a tone, in several sample formats, rates and channel counts."""
    formats = [("PCM_16", 8000, 1), ("PCM_24", 44100, 2), ("FLOAT", 16000, 1)]
    for split, (label, hertz) in itertools.product(("train", "test"), [("lo", 400), ("hi", 2000)]):
        (tmp_path / split / label).mkdir(parents=True)
        for subtype, rate, channels in formats:
            tone = (2 * math.pi * hertz / rate * torch.arange(rate // 5)).sin()
            samples = 0.3 * tone[:, None] + 0.01 * torch.randn(len(tone), channels)
            path = tmp_path / split / label / f"{subtype}.wav"
            soundfile.write(path, samples.numpy(), rate, subtype)
    return tmp_path


def test_keyword_spotter_learns_and_streams(spotter, tones, capsys):
    spotter.main([str(tones), "--epochs", "10"])
    printed = capsys.readouterr().out
    assert "test accuracy: 100.0%" in printed
    assert float(re.search(r"largest difference: (\S+)", printed)[1]) < 1e-5


def test_the_slstm_learns_and_equals_its_loop(load, tones, capsys):
    load("slstm_digits").main([str(tones), "--epochs", "12"])
    printed = capsys.readouterr().out
    assert "test accuracy: 100.0%" in printed
    assert float(printed.split("gradients: ")[1]) < 1e-4


def test_keyword_spotter_names_what_it_cannot_read(spotter, tones, capsys):
    (tones / "train" / "lo" / "broken.wav").write_text("not audio")
    for folder, cause in ((tones, "broken.wav"), (tones / "train", "train/<label>/*.wav")):
        with pytest.raises(SystemExit):
            spotter.main([str(folder)])
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize("kept", [0.5, 0.999])
@pytest.mark.parametrize("form", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "FLAC", "big-endian"])
def test_a_truncated_recording_is_refused(load, soundfile, tmp_path, form, kept):
    path, samples = tmp_path / "a.wav", torch.rand(4000, 2) - 0.5
    options = {"format": "WAV", "endian": "BIG"} if form == "big-endian" else {"format": form}
    soundfile.write(path, samples.numpy(), 8000, **options)
    assert_close(load("wav").read_samples(path), (samples, 8000), rtol=0, atol=1e-4)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(ValueError, match="a.wav (is truncated|cannot be read)"):
        load("wav").read_samples(path)


def test_a_recording_cut_at_its_header_is_not_taken_for_empty(spotter, tones, capsys):
    path = tones / "train" / "lo" / "PCM_16.wav"
    path.write_bytes(path.read_bytes()[:44])
    with pytest.raises(SystemExit):
        spotter.main([str(tones)])
    assert "declares 3,200 bytes of samples, but it holds 0" in capsys.readouterr().err


TAGS = b"LIST\x0d\0\0\0INFOINAM\1\0\0\0a\0"


@pytest.mark.parametrize(
    ("outer", "inner", "before", "after"),
    [
        pytest.param(2**32 - 1, 2**32 - 1, b"", b"", id="piped by ffmpeg"),
        pytest.param(0x7FFFF024, 0x7FFFF000, b"", b"", id="piped by sox"),
        pytest.param(0x80000024, 0x80000000, b"", b"", id="piped by arecord"),
        pytest.param(0, 0, b"", b"", id="no sizes"),
        pytest.param(36, 0, b"", b"", id="the sizes of an empty file"),
        pytest.param(145, 101, b"", b"", id="the outer size counts itself"),
        pytest.param(182, 101, TAGS, b"\0" + TAGS, id="tags"),
        pytest.param(160, 101, b"", b"\0" + TAGS[:9], id="tags cut short"),
    ],
)
def test_recordings_as_programs_save_them(load, soundfile, tmp_path, outer, inner, before, after):
    path = tmp_path / "a.wav"
    soundfile.write(path, torch.rand(101).numpy() - 0.5, 8000, "PCM_U8")
    clean, expected = path.read_bytes(), torch.tensor(soundfile.read(path, dtype="float32")[0])
    outer, inner = outer.to_bytes(4, "little"), inner.to_bytes(4, "little")
    path.write_bytes(
        b"RIFF" + outer + clean[8:36] + before + b"data" + inner + clean[44:145] + after
    )
    assert load("wav").read_samples(path)[0].equal(expected[:, None])


def test_keyword_spotter_takes_an_untidy_folder(spotter, soundfile, tones, capsys):
    tidy = spotter.read_folder(tones)
    low = tones / "train" / "lo"
    (low / "FLOAT.wav").rename(low / "FLOAT.WAV")
    (tones / "train" / ".trash").mkdir()
    for name in ("._FLOAT.wav", ".DS_Store", "Thumbs.db", "../notes.txt", "../.trash/old.wav"):
        (low / name).write_text("not audio")
    (low / "nothing.wav").touch()
    soundfile.write(low / "silent.wav", torch.zeros(0).numpy(), 8000)
    shutil.rmtree(tones / "test" / "hi")
    labels, training, test = spotter.read_folder(tones)
    assert labels == tidy[0] and [each.label for each in test] == [1, 1, 1]
    assert_close([each[1:] for each in training], [each[1:] for each in tidy[1]])
    notes = capsys.readouterr().err
    assert "as empty: 2 file(s)" in notes and "as not <label>/*.wav: 2 file(s)" in notes
    assert "leaves out ['hi']" in notes

    shutil.rmtree(low)
    with pytest.raises(SystemExit):
        spotter.main([str(tones)])
    assert "got none for ['lo']" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_keyword_spotter_takes_a_name_that_is_not_utf_8(spotter, tones, capsys):
    (tones / "test/hi/FLOAT.wav").rename(tones / "test/hi/A\udce9.wav")
    spotter.main([str(tones), "--epochs", "1"])
    printed = capsys.readouterr().out
    assert "6 test recordings" in printed and r"A\udce9.wav" in printed


@pytest.mark.parametrize("device", ["cuda:99", "meta", "gpu"])
def test_keyword_spotter_refuses_a_device_that_is_not_there(spotter, tones, capsys, device):
    with pytest.raises(SystemExit):
        spotter.main([str(tones), "--device", device])
    assert re.search(f"--device: must be cpu.* got '{device}'", capsys.readouterr().err)


def test_keyword_spotter_ships_to_tflite_micro(spotter, tones, device):
    pytest.importorskip("ai_edge_litert")
    if not importlib.util.find_spec("tflite_micro"):
        pytest.skip("needs the extra `micro`")
    # In a process of its own, which a bad file would abort.
    flags = ["--epochs", "10", "--device", str(device), "--int8", tones / "model.tflite"]
    command = [sys.executable, spotter.__file__, tones, *flags]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "test accuracy in TFLite Micro: 100.0%" in printed
    assert (tones / "model.tflite").stat().st_size <= 45_000


def test_keyword_spotter_deploys_its_normalisation(spotter):
    features = 3 * torch.randn(9, spotter.BANDS) - 10
    model = spotter.Spotter(features, 2)
    assert_close(model.deployable()[0](features), model.normalise(features))


def test_keyword_spotter_writes_a_file_that_litert_runs(spotter, tones, capsys):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    spotter.main([str(tones), "--epochs", "10", "--tflite", str(tones / "model.tflite")])
    printed = re.search(r"whole: (.*) ->", capsys.readouterr().out)[1]
    interpreter = litert.Interpreter(str(tones / "model.tflite"))
    interpreter.allocate_tensors()
    (source,), (target,) = interpreter.get_input_details(), interpreter.get_output_details()
    scores = []
    for frame in spotter.read_folder(tones)[2][0].features:
        interpreter.set_tensor(source["index"], frame[None].numpy())
        interpreter.invoke()
        scores.append(torch.from_numpy(interpreter.get_tensor(target["index"])))
    # The scores are printed with two decimals.
    want = pytest.approx([float(score) for score in printed.split()], abs=0.0051)
    assert torch.cat(scores).mean(0).tolist() == want


def test_keyword_spotter_refuses_a_folder_as_its_output(spotter, tones, capsys):
    with pytest.raises(SystemExit):
        spotter.main([str(tones), "--tflite", str(tones)])
    assert "--tflite must name a file" in capsys.readouterr().err


@pytest.fixture
def finetune(load, tmp_path):
    """Runs the example on a streaming GRU."""
    pytest.importorskip("onnx2pytorch")
    pytest.importorskip("onnxruntime")
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        cell (float[1, 1, 2] x, float[1, 1, 3] h) => (float[1, 1, 1, 3] y, float[1, 1, 3] next) {
            y, next = GRU <hidden_size = 3> (x, W, R, , , h)
        }""")
    for name, width in (("W", 2), ("R", 3)):
        weight = torch.randn(1, 9, width).numpy()
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    onnx.save(model, tmp_path / "model.onnx")

    def run(*flags, **arrays):
        if arrays:
            numpy.savez(tmp_path / "data.npz", **arrays)
            flags = (*flags, "--data", tmp_path / "data.npz")
        arguments = [tmp_path / "model.onnx", tmp_path / "tuned.onnx", "--carry", "next", "h"]
        load("finetune_onnx").main([str(each) for each in (*arguments, *flags)])

    return run


FRAMES, TARGETS = numpy.ones((20, 1, 1, 2)), numpy.full((20, 1, 1, 1, 3), 0.25)


def test_finetune_learns_and_writes_what_it_learned(finetune, capsys, device):
    finetune("--rate", 0.05, "--epochs", 30, "--device", device, x=FRAMES, y=TARGETS)
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", printed).groups())
    assert after < before / 10
    assert float(re.search(r"in ONNX Runtime: (\S+)", printed)[1]) < 1e-5


def test_finetune_makes_up_data(finetune, tmp_path):
    finetune("--epochs", 1)
    assert (tmp_path / "tuned.onnx").read_bytes() != (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("flags", "arrays", "cause"),
    [
        ([], {"x": FRAMES}, "some of the outputs"),
        ([], {"x": FRAMES, "y": TARGETS[1:]}, "as many calls"),
        ([], {"x": FRAMES, "y": TARGETS[:, 0]}, "must have the output's shape"),
        ([], {"x": FRAMES[:, 0], "y": TARGETS}, "input 'x' must have 3 dims"),
        ([], {"x": FRAMES * math.inf, "y": TARGETS}, "must be finite"),
        ([], {"x": FRAMES + 1j, "y": TARGETS}, "'x' as torch.float32, got torch.complex128"),
        (["--data", __file__], {}, "from numpy.savez"),
        (["--carry", "h", "next"], {}, "--carry must name"),
    ],
)
def test_finetune_refuses_with_the_cause(finetune, flags, arrays, cause):
    with pytest.raises(SystemExit, match=cause):
        finetune(*flags, **arrays)
