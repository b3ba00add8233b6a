"""A pretrained text encoder, frozen, with LoRA adapters and a new classifier."""

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForSequenceClassification


def build(outputs: int, pretrained: str, rank: int = 8) -> nn.Module:
    model = AutoModelForSequenceClassification.from_pretrained(pretrained, num_labels=outputs)
    adapters = LoraConfig(task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, target_modules=["query", "value"])
    return get_peft_model(model, adapters)
