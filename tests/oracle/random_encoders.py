"""Small models with random weights that give embeddings or ranks, and how far the program is from transformers."""

import json
import random
import string

import torch
import transformers
from live_server import LiveServer
from random_models import DENSE, FIRST_WORD, TRUNK, VOCAB_SIZE, make_model, save_folder
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

PIECES = ["<s>", "<pad>", "</s>", "<unk>", *(lead + c for lead in ("", "##") for c in string.ascii_lowercase)]
ENCODER = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4}
ENCODER |= {"num_hidden_layers": 3, "max_position_embeddings": 302, "num_labels": 1}
# Lengths on both sides of the sizes at which a backend changes kernels.
LENGTHS = [1, 2, 5, 12, 15, 30, 61, 63, 130, 290]


def save_encoder(class_name, folder, **changes):
    model_class = getattr(transformers, class_name)
    model = make_model(model_class, model_class.config_class(**ENCODER | changes), torch.float16)
    for name, weight in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            weight += 1
    model.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(PIECES)}, unk_token="<unk>"))
    tokenizer.add_special_tokens(PIECES[:4])
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, tokenizer


def save_pooling(folder, **config):
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    listed = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(config))


def embedding_error(model, folder, tokens, pool, flags):
    """The largest, as a share of a vector's length."""
    rng = random.Random(0)
    inputs = [rng.choices(tokens, k=length) for length in LENGTHS]
    with LiveServer("-m", folder, "--embeddings", "--embd-normalize", -1, *flags) as server:
        # Short inputs alone make a step that a GPU replays.
        replies = [*server.post("/embedding", {"input": inputs}), *server.post("/embedding", {"input": inputs[:5]})]
    expected = [pool(model.base_model(torch.tensor([ids])).last_hidden_state[0]) for ids in inputs]
    pairs = [(torch.tensor(reply["embedding"]), expected[reply["index"]]) for reply in replies]
    return max(((got - rows).norm(dim=-1) / rows.norm(dim=-1)).max().item() for got, rows in pairs)


def rank_error(class_name, folder, flags, **changes):
    model, tokenizer = save_encoder(class_name, folder, **changes)
    rng = random.Random(0)
    texts = [" ".join(rng.choices(string.ascii_lowercase, k=length)) for length in LENGTHS]
    with LiveServer("-m", folder, "--reranking", *flags) as server:
        reply = server.post("/rerank", {"query": "so what", "texts": texts})
    errors = []
    for entry in reply:
        pair = tokenizer.encode("so what", texts[entry["index"]])
        types = torch.tensor([pair.type_ids]).clamp(max=model.config.type_vocab_size - 1)
        errors.append(abs(model(torch.tensor([pair.ids]), token_type_ids=types).logits.item() - entry["score"]))
    return max(errors)


def bert_rows(folder, *flags):
    model, _ = save_encoder("BertForMaskedLM", folder)
    return embedding_error(model, folder, range(len(PIECES)), lambda rows: rows, flags)


def xlm_roberta_mean(folder, *flags):
    model, _ = save_encoder("XLMRobertaModel", folder, hidden_act="gelu_new", layer_norm_eps=1e-5)
    save_pooling(folder, pooling_mode_cls_token=False, pooling_mode_mean_tokens=True)
    return embedding_error(model, folder, range(2, len(PIECES)), lambda rows: rows.mean(0), flags)


def bert_ranks(folder, *flags):
    return rank_error("BertForSequenceClassification", folder, flags)


def roberta_ranks(folder, *flags):
    return rank_error("RobertaForSequenceClassification", folder, flags, type_vocab_size=1)


def qwen3_last(folder, *flags):
    model = make_model(transformers.Qwen3Model, transformers.Qwen3Config(**TRUNK | DENSE), torch.float16)
    save_folder(model, folder, torch.float16)
    save_pooling(folder, pooling_mode="lasttoken")
    return embedding_error(model, folder, range(FIRST_WORD, VOCAB_SIZE), lambda rows: rows[-1], flags)


CASES = [bert_rows, xlm_roberta_mean, bert_ranks, roberta_ranks, qwen3_last]
