"""A budget around Lightning's and Hugging Face's trainers, and in a notebook."""

import re

import fresh_process
import pytest

pytestmark = pytest.mark.slow

# It trains twice, first in a budget, where the peak is still the process's first.
COMPARING = """
def weights_after_training():
    torch.manual_seed(0)
    return torch.cat([each.detach().flatten() for each in train().parameters()])

base = start_measuring()
with outsize.budget("+250MiB", exact=True) as budget:
    bounded = weights_after_training()
peak = status("VmHWM")
plain = weights_after_training()
answer(fits=peak <= budget.limit_bytes, same=bounded.equal(plain), plain_mib=(status("VmHWM") - base) / MIB)
"""
LIGHTNING = """
import lightning

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*[layer for _ in range(12) for layer in (nn.Linear(16, 16), nn.GELU())])

    def training_step(self, batch):
        self.log("loss", loss := self.layers(batch.expand(-1, 200_000, -1) * torch.rand(200_000, 1)).square().mean())
        return loss

    def validation_step(self, batch):
        self.log("validation", self.layers(batch).mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def train():
    loader = torch.utils.data.DataLoader(torch.randn(4, 1, 16), 2, shuffle=True)
    lightning.Trainer(max_epochs=2, accelerator="cpu", gradient_clip_val=1).fit(model := Model(), loader, loader)
    return model
"""
HUGGING_FACE = """
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

def train():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=500, n_embd=128, n_layer=6, n_head=2, n_positions=256))
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(500, (32, 256))]
    options = TrainingArguments("out", per_device_train_batch_size=16, max_steps=3, save_steps=2, use_cpu=True)
    Trainer(model, options, train_dataset=texts).train()
    return model
"""


@pytest.mark.parametrize("trainer", [LIGHTNING, HUGGING_FACE], ids=["lightning", "hugging face"])
def test_a_trainer_stays_inside_and_gives_the_same_bits(trainer, tmp_path):
    found = fresh_process.run(trainer + COMPARING, tmp_path)
    assert (found["fits"], found["same"], found["plain_mib"] > 500) == (True, True, True), found


def test_in_a_notebook_tensors_outlive_their_cell_and_processes_start(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PLATFORM_DIRS", "1")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # Or the kernel leaves out what its child processes print.
    import nbclient
    import nbformat

    cells = [
        "import torch, outsize\nfrom torch import nn\nbudget = outsize.budget('+200MiB')",
        "with budget:\n    x = torch.ones(100_000_000, requires_grad=True)\n    y = (2 * x).sum()",
        "with budget:\n    y.backward()\n    assert x.grad.min() == 2\nbudget.report()",
        "del x, y\nclass Line(nn.Linear): pass\ndata = torch.rand(8, 2), torch.rand(8, 1)",
        "job = outsize.Job(Line(2, 1), data, loss=nn.MSELoss(), optimizer=torch.optim.Adam, batch_size=4)",
        "outsize.fit(job, steps=3)",
        "run = outsize.fit(job, steps=3, processes=2)\nassert isinstance(run.model, Line)",
        "%load_ext outsize\n%budget +150MiB",
        "import numpy as np\ncache = [np.ones(2**22) for _ in range(10)]\nx = torch.ones(100_000_000)",
        "assert x.min() == 1\n%budget",
        "%budget off\nfrom outsize.memory import room\nassert room.enclosing_limit() is None",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=120, resources={"metadata": {"path": tmp_path}}).execute()
    shown = [
        "".join(each.get("text") or each.get("data", {}).get("text/plain", "") for each in cell.outputs)
        for cell in notebook.cells
    ]
    print(*shown, sep="\n--\n")
    assert re.match(r"peak memory .*spilled", shown[2], re.DOTALL)
    assert "over by" not in shown[2]
    assert (bool(re.search(r"spilled +\d+ MiB", shown[9])), "over by" in shown[9]) == (True, False)
    assert ("step 3/3" in shown[5], "step 3/3" in shown[6]) == (True, True)
