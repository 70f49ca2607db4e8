"""Other people's code under enable() and after convert, against the untouched model.

`make test-ecosystem` runs it. The cases that expect a failure are the table in docs/switching.md.
"""

import contextlib
import copy
import io

import accelerate
import lightning
import onnx
import onnxruntime
import opacus
import pytest
import torch
from layers import loss_of, with_gradients
from opacus.grad_sample import wrap_model
from opacus.validators import ModuleValidator
from tensordict import TensorDict
from torch.testing import assert_close
from torchaudio.models import Tacotron2
from torchrl import modules as rl

import torch_ext

both_cells = pytest.mark.parametrize("cell", ["LSTM", "GRU"])
both_ways = pytest.mark.parametrize("way", ["enable", "convert"])
not_converted = pytest.mark.parametrize("way", ["enable", "revert"])


class Tagger(torch.nn.Module):
    def __init__(self, cell, **options):
        super().__init__()
        self.layer = getattr(torch.nn, cell)(3, 4, 2, batch_first=True, **options)
        self.head = torch.nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.layer(x)[0])


def agrees(model, run, way, ours=True, **tolerances):
    """`run` gets a copy of the model, untouched and then switched. `ours`: our kernels must run."""
    torch.manual_seed(1)
    want = run(copy.deepcopy(model))
    model = copy.deepcopy(model) if way == "enable" else torch_ext.convert(copy.deepcopy(model))
    if way == "revert":
        model, ours = torch_ext.revert(model), False
    torch.manual_seed(1)
    switch = torch_ext.enable() if way == "enable" else contextlib.nullcontext()
    with (
        switch,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
    ):
        got = run(model)
    assert_close(got, want, **tolerances)
    if ours:
        assert any(event.name.startswith("torch_ext::") for event in profile.events())


def frames():
    return torch.randn(2, 5, 3)


def rollout(cell, recurrent, **options):
    """A TorchRL module, and a run of it over two trajectories that are cut in the middle."""
    module = getattr(rl, f"{cell}Module")(3, 4, 2, in_key="observation", out_key="y", **options)
    starts = torch.tensor([[1, 0, 0, 1, 0], [1, 0, 1, 0, 0]]).bool()[..., None]
    data = TensorDict({"observation": frames(), "is_init": starts}, [2, 5])

    def run(module):
        with rl.set_recurrent_mode(recurrent):
            result = module((data if recurrent else data[:, 1]).clone())
        return with_gradients([result["y"], *result["next"].values()], module)

    return module, run


@both_cells
@both_ways
def test_torchrl_collecting(cell, way):
    agrees(*rollout(cell, recurrent=False), way)


@both_cells
@not_converted
def test_torchrl_training(cell, way):
    agrees(*rollout(cell, recurrent=True), way)


@both_cells
def test_torchrl_training_fails_after_convert(cell):
    module, run = rollout(cell, recurrent=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'mask'"):
        run(torch_ext.convert(module))


@both_ways
def test_tacotron2(way):
    sizes = ["symbol_embedding", "encoder_embedding", "decoder_rnn", "attention_rnn", "prenet"]
    sizes += ["attention_hidden", "postnet_embedding"]
    model = Tacotron2(n_mels=6, decoder_max_step=4, **{f"{name}_dim": 8 for name in sizes}).double()
    tokens, lengths = torch.randint(148, (2, 7)), torch.tensor([7, 4])
    mel = torch.randn(2, 6, 5, dtype=torch.float64)

    def run(model):
        trained = with_gradients(model(tokens, lengths, mel, torch.tensor([5, 3])), model)
        return trained, model.eval().infer(tokens, lengths)

    agrees(model, run, way)


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(batch)

    def training_step(self, batch):
        return loss_of(self(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


@both_cells
@both_ways
@pytest.mark.parametrize("precision, tolerance", [("32-true", 1e-5), ("bf16-mixed", 2**-5)])
def test_lightning(cell, way, precision, tolerance, tmp_path):
    loader = torch.utils.data.DataLoader(torch.randn(6, 5, 3), batch_size=2)

    def run(task):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, precision=precision, **quiet)
        trainer.fit(task, loader)
        trainer.save_checkpoint(tmp_path / "task.ckpt")
        saved = torch.load(tmp_path / "task.ckpt")["state_dict"]
        return saved, trainer.predict(task, loader)

    agrees(Task(Tagger(cell)), run, way, rtol=tolerance, atol=tolerance)


def offloaded(model, folder=None):
    cpu = torch.device("cpu")
    if folder:
        return accelerate.disk_offload(model, folder, execution_device=cpu)
    return accelerate.cpu_offload(model, execution_device=cpu)


@both_cells
@both_ways
@pytest.mark.parametrize("place", ["memory", "disk"])
def test_accelerate_offload(cell, way, place, tmp_path):
    x = frames().requires_grad_()

    def run(model):
        model = offloaded(model, place == "disk" and tmp_path).eval()
        return [with_gradients(model(x), x) for _ in range(2)]

    agrees(Tagger(cell, dropout=0.5), run, way)


@both_cells
def test_a_layer_converts_while_it_is_offloaded(cell):
    model, x = Tagger(cell, dropout=0.5), frames()
    want = copy.deepcopy(model).eval()(x)
    assert type(torch_ext.convert(offloaded(model)).eval().layer) is getattr(torch_ext.nn, cell)
    assert_close([model(x), model(x)], [want, want])
    accelerate.hooks.remove_hook_from_submodules(model)
    assert_close(model(x), want)


def private_step():
    """One step of DP-SGD without noise. Gives the per-sample gradients and the new weights."""
    loader = torch.utils.data.DataLoader(torch.randn(2, 5, 3), batch_size=2)

    def run(model):
        model = ModuleValidator.fix(model)
        model, optimizer, _ = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=loader,
            noise_multiplier=0.0,
            max_grad_norm=1.0,
            poisson_sampling=False,
        )
        loss_of(model(next(iter(loader)))).backward()
        samples = [parameter.grad_sample.clone() for parameter in model.parameters()]
        optimizer.step()
        return samples, list(model.parameters())

    return run


@both_cells
@not_converted
def test_opacus(cell, way):
    """It puts layers of its own in the place of torch.nn's, so there is nothing to speed up."""
    agrees(Tagger(cell), private_step(), way, ours=False)


@both_cells
@not_converted
def test_opacus_expanded_weights(cell, way):
    """Its one mode that takes torch.nn's layers. The weights are then a tensor subclass."""
    x = frames().requires_grad_()  # or torch's own LSTM picks a kernel that this mode lacks

    def run(model):
        loss_of(wrap_model(model, grad_sample_mode="ew")(x)).backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    agrees(Tagger(cell), run, way, ours=False)


@both_cells
def test_opacus_fails_after_convert(cell):
    with pytest.raises(AttributeError, match="append"):  # it takes `activations` for its own list
        private_step()(torch_ext.convert(Tagger(cell)))
    with pytest.raises(RuntimeError, match="Expanded Weights"):
        wrap_model(torch_ext.convert(Tagger(cell)), grad_sample_mode="ew")(frames())


def saved_and_loaded(scripted):
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    file.seek(0)
    loaded = torch.jit.load(file)
    assert "torch_ext::" not in str(loaded.inlined_graph)
    return loaded


JIT = {"script": torch.jit.script, "trace": lambda model: torch.jit.trace(model, frames())}


@both_cells
@not_converted
@pytest.mark.parametrize("how", JIT)
def test_torchscript(cell, way, how):
    x = torch.randn(3, 7, 3)

    def run(model):
        model = saved_and_loaded(JIT[how](model))
        return [with_gradients(model(x), model) for _ in range(3)]  # the third run is optimised

    agrees(Tagger(cell), run, way)


@both_cells
@pytest.mark.parametrize("how", JIT)
def test_torchscript_fails_after_convert(cell, how):
    with pytest.raises(RuntimeError, match="TorchScript cannot hold"):
        saved_and_loaded(JIT[how](torch_ext.convert(Tagger(cell))))


def quantized(model):
    return torch.ao.quantization.quantize_dynamic(model)


@both_cells
@not_converted
def test_quantize_dynamic(cell, way):
    x = frames()
    agrees(Tagger(cell), lambda model: quantized(model)(x), way, ours=False, rtol=0, atol=0)


@both_cells
def test_quantize_dynamic_passes_over_converted_layers(cell):
    assert type(quantized(torch_ext.convert(Tagger(cell))).layer) is getattr(torch_ext.nn, cell)


def through_onnx(path, dynamo):
    x = frames()

    def run(model):
        torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo)
        (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
        assert_close(torch.from_numpy(output), model(x))
        return output, sum(node.op_type in ("GRU", "LSTM") for node in onnx.load(path).graph.node)

    return run


@both_cells
@pytest.mark.parametrize(
    "way, dynamo", [("enable", True), ("enable", False), ("convert", True), ("revert", False)]
)
def test_onnx(cell, way, dynamo, tmp_path):
    agrees(Tagger(cell), through_onnx(tmp_path / "model.onnx", dynamo), way)


@both_cells
def test_the_older_onnx_exporter_fails_after_convert(cell, tmp_path):
    with pytest.raises(RuntimeError, match="TorchScript cannot hold"):
        through_onnx(tmp_path / "model.onnx", False)(torch_ext.convert(Tagger(cell)))
