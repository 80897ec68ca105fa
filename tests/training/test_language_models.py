"""A model of Hugging Face in a job, against its own `Trainer`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import outsize

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SHARED = """
import datasets, torch, transformers

def model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2))

def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": tokens, "attention_mask": tokens > 0, "labels": tokens.masked_fill(tokens == 0, -100)}

texts = datasets.Dataset.from_dict({"input_ids": [list(range(1, 3 + n * n % 41)) for n in range(16)]})
"""
TRAINER = """
import json
arguments = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=4, logging_steps=1,
    max_grad_norm=0, lr_scheduler_type="constant", train_sampling_strategy="sequential", save_strategy="no")
own = model()
trainer = transformers.Trainer(own, arguments, collate, texts, optimizers=(torch.optim.SGD(own.parameters(), 1), None))
trainer.train()
json.dump([each["loss"] for each in trainer.state.log_history[:4]], open("losses.json", "w"))
"""


def test_the_losses_are_the_trainers_in_any_number_of_processes_and_the_folder_opens(tmp_path):
    exec(SHARED, shared := {"__name__": "__main__"})
    (tmp_path / "train.py").write_text(SHARED + TRAINER)
    subprocess.run([sys.executable, "-m", "outsize", "run", "--memory", "1.5GiB", "train.py"], cwd=tmp_path, check=True)
    job = outsize.Job(
        shared["model"],
        shared["texts"],
        optimizer=lambda parameters: torch.optim.SGD(parameters, 1),
        collate_fn=shared["collate"],
        batch_size=2,
        shuffle=False,
        gradient_accumulation_steps=2,
    )
    for processes in (1, 2):
        run = outsize.fit(job, steps=4, processes=processes, run_dir=tmp_path / str(processes))
        np.testing.assert_allclose(run.losses, json.loads((tmp_path / "losses.json").read_text()), rtol=1e-4)
        opened = shared["transformers"].AutoModelForCausalLM.from_pretrained(tmp_path / f"{processes}/pretrained")
        torch.testing.assert_close(opened.state_dict(), run.model.state_dict())
