"""Hugging Face's `Trainer`, from `from_pretrained` to a checkpoint and `save_pretrained`."""

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2000, (32, 256))]
arguments = TrainingArguments(
    "checkpoints", per_device_train_batch_size=4, num_train_epochs=1, logging_steps=1, use_cpu=True, report_to=[]
)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
model.save_pretrained("model")
for entry in trainer.state.log_history[:-1]:
    print("loss", entry["loss"])
