"""Small models that learn a text in seconds on a GPU, saved as Hugging Face folders.

Random weights give flat distributions, in which rounding flips the top token and real faults hide. These are trained
far enough to have sharp ones. Every matrix's rows are whole blocks of the K types.
"""

import time
from pathlib import Path
from typing import Any

import torch  # type: ignore[import-not-found, unused-ignore]
import transformers  # type: ignore[import-not-found, unused-ignore]
from tokenizers import ByteLevelBPETokenizer  # type: ignore[import-untyped, unused-ignore]

VOCAB_SIZE, END_TOKEN = 2048, "<|endoftext|>"
TEXT_TOKENS, PEAK_RATE = 512, 2e-3
TRUNK: dict[str, Any] = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": 0,
    "use_cache": False,
}
DENSE = {"intermediate_size": 768}
EXPERTS = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
HYBRID = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
CLASSES = {
    "llama": ("LlamaForCausalLM", TRUNK | DENSE | {"tie_word_embeddings": True}),
    "qwen35": ("Qwen3_5ForCausalLM", TRUNK | DENSE | HYBRID),
    "qwen35moe": ("Qwen3_5MoeForCausalLM", TRUNK | EXPERTS | HYBRID),
}


class Corpus:
    def __init__(self, text: str) -> None:
        lines = text.splitlines(keepends=True)
        self.tokenizer = ByteLevelBPETokenizer()
        self.tokenizer.train_from_iterator(lines, VOCAB_SIZE, special_tokens=[END_TOKEN], show_progress=False)
        pages = ["".join(lines[first : first + 500]) for first in range(0, len(lines), 500)]
        self.tokens = torch.tensor([token for page in self.tokenizer.encode_batch(pages) for token in page.ids])

    def draw(self, num_texts: int) -> torch.Tensor:
        starts = torch.randint(len(self.tokens) - TEXT_TOKENS, (num_texts, 1))
        return self.tokens[starts + torch.arange(TEXT_TOKENS)]


def train(family: str, corpus: Corpus, num_steps: int, folder: Path) -> None:
    start = time.monotonic()
    device, num_texts = ("cuda", 32) if torch.cuda.is_available() else ("cpu", 2)
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    class_name, fields = CLASSES[family]
    model_class = getattr(transformers, class_name)
    model = model_class(model_class.config_class(**fields)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(num_steps):
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / 10, 1, 3 * (1 - step / num_steps))
        tokens = corpus.draw(num_texts).to(device)
        loss = model(input_ids=tokens, labels=tokens).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.to("cpu", torch.bfloat16).save_pretrained(folder)
    corpus.tokenizer.save(str(folder / "tokenizer.json"))
    print(f"{family}: loss {loss.item():.2f} after {num_steps} steps, {time.monotonic() - start:.1f} s", flush=True)
