"""Writes a release's folder with that release's code, which PYTHONPATH names. See README.md.

It may use only those parts of tests/support that work with that code, as the others follow today's.
"""

import base64
import inspect
import io
import json
import shutil
import sys
import tempfile
from contextlib import chdir
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Literal

import torch
import transformers
from safetensors.torch import save_file

import llamafactory_sp
from llamafactory_sp.cli.commands import COMMANDS
from llamafactory_sp.cli.main import main
from llamafactory_sp.config.options import SECTIONS
from llamafactory_sp.config.parsing import TYPES
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.config.upstream import LACKING, RENAMED, WITHOUT_EFFECT
from llamafactory_sp.config.values import kinds
from llamafactory_sp.training.options import parse_options
from tests.support import engines  # noqa: F401 (it sets DeepSpeed up for forked ranks)
from tests.support.models import byte_tokenizer, save_tiny_model, tiny_config
from tests.support.ranks import run_ranks
from tests.support.vision import QWEN_TOKENS, noise

HERE = Path(__file__).resolve().parent
SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "tie_word_embeddings": True}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 1}

COMMON = {"model_name_or_path": "model", "output_dir": "out", "dataset_dir": ".", "template": "chatml"}
COMMON |= {"cutoff_len": 128, "finetuning_type": "full", "use_cpu": True, "disable_tqdm": True, "do_train": True}
COMMON |= {"per_device_train_batch_size": 2, "learning_rate": 0.02, "weight_decay": 0.1}
# Step 4 lies within the second epoch, and between two log lines.
RESUMABLE = COMMON | {"dataset": "chats.jsonl", "max_steps": 9, "save_steps": 4, "logging_steps": 3}
LORA = {"finetuning_type": "lora", "lora_rank": 2, "rope_scaling": "yarn", "cutoff_len": 512}
ON_TWO = RESUMABLE | {"sequence_parallel_size": 2}
STREAMED = {"streaming": True, "buffer_size": 5}
BEST = {"eval_dataset": "quiz.jsonl", "eval_strategy": "steps", "eval_steps": 4, "load_best_model_at_end": True}
CONTINUED_DPO = {"stage": "dpo", "dataset": "pairs.jsonl", "finetuning_type": "lora"}
CONTINUED_DPO |= {"adapter_name_or_path": "lora/checkpoint-4"}
RUNS = {
    "full": RESUMABLE,
    "lora": RESUMABLE | LORA,
    "dpo": RESUMABLE | {"stage": "dpo", "dataset": "pairs.jsonl", "val_size": 2, "do_eval": True},
    "zero1_bf16": ON_TWO | {"deepspeed": {"zero_optimization": {"stage": 1}}, "bf16": True},
    "zero2": ON_TWO | {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "zero3": ON_TWO | {"deepspeed": {"zero_optimization": {"stage": 3}}},
    "zero3_lora": ON_TWO | LORA | {"deepspeed": {"zero_optimization": {"stage": 3}}},
    "fsdp2": ON_TWO | {"fsdp": True},
    "fsdp2_lora": ON_TWO | LORA | {"fsdp": True},
    "streamed": RESUMABLE | STREAMED,
    "best": RESUMABLE | BEST,
    "lora_resized": RESUMABLE | LORA | {"resize_vocab": True},
    "lora_moe": RESUMABLE | LORA | {"model_name_or_path": "moe_model"},
    "dpo_continued": RESUMABLE | CONTINUED_DPO,
    "dpo_continued_streamed": RESUMABLE | CONTINUED_DPO | STREAMED,
}

# Their data holds rows that a later release reads or encodes in another way. SGD keeps these checkpoints small.
SMALL = RESUMABLE | {"optim": "sgd"}
DELICATE_DATA = {
    "quoted": {"dataset": "quoted.jsonl"},
    "cut": {"dataset": "cut.jsonl"},
    "unlearned": {"dataset": "unlearned.jsonl"},
    "system": {"dataset": "with_system"},
    "anthropic": {"dataset": "anthropic.jsonl", "skip_invalid_samples": True},
    "folder": {"dataset": "corpus"},
    "texts": {"dataset": "texts.jsonl", "stage": "pt", "cutoff_len": 16},
}
DELICATE_RUNS = {name: SMALL | data for name, data in DELICATE_DATA.items()}
DELICATE_RUNS |= {f"{name}_streamed": SMALL | data | STREAMED for name, data in DELICATE_DATA.items()}
DELICATE_RUNS["two_streamed"] = SMALL | STREAMED | {"dataset": "twelve.jsonl,chats.jsonl"}
DELICATE_RUNS["quoted_dpo"] = SMALL | {"stage": "dpo", "dataset": "quoted_pairs.jsonl"}
DELICATE_RUNS["packed"] = SMALL | {"dataset": "quoted.jsonl,anthropic.jsonl", "skip_invalid_samples": True}
DELICATE_RUNS["packed"] |= {"packing": True, "cutoff_len": 256, "max_steps": -1, "num_train_epochs": 4}

BRIEF = COMMON | {"max_steps": 2, "logging_steps": 1, "save_strategy": "no"}
ADAPTER = BRIEF | LORA | {"dataset": "chats.jsonl", "add_tokens": "<a>", "add_special_tokens": "<b>"}
FURTHER = BRIEF | {"dataset": "chats.jsonl", "finetuning_type": "lora", "adapter_name_or_path": "adapter"}
EXPORT = {"model_name_or_path": "model", "adapter_name_or_path": "adapter", "export_dir": "out"}
TOKENIZED = BRIEF | {"model_name_or_path": "vision_model", "template": "qwen2_vl", "tokenized_path": "tokenized"}
TOKENIZED |= {"dataset": "media.jsonl", "eval_dataset": "chats.jsonl", "do_eval": True, "cutoff_len": 256}
TOKENIZED |= {"video_maxlen": 4, "video_fps": 0.5}
TREES = BRIEF | {"template": "qwen3", "dataset": "thoughts.jsonl", "split_turns": True, "tokenized_path": "trees"}
APART = BRIEF | {"dataset": "quoted.jsonl", "eval_dataset": "quiz.jsonl,cut.jsonl", "eval_on_each_dataset": True}
APART |= {"tokenized_path": "apart", "do_eval": True}
TOKENIZED_RUNS = {"tokenized": TOKENIZED, "trees": TREES, "apart": APART}  # of format versions 1, 2 and 3

# None is a default, so that each shows where it lands.
OLD_NAMES = {"new_special_tokens": "<a>", "use_liger_kernel": True, "image_dir": "pictures"}
OLD_NAMES |= {"image_resolution": 4096, "video_resolution": 4096}
OLD_NAMES |= {"shuffle_for_sequence_parallel": False, "train_mm_proj_only": True}
OLD_TRAINER_NAMES = {"evaluation_strategy": "steps", "no_cuda": True, "gradient_checkpointing": True}
OLD_TRAINER_NAMES |= {"gradient_checkpointing_kwargs": {"use_reentrant": False}, "warmup_ratio": 0.1}
OLD_TRAINER_NAMES |= {"deepspeed_config": "zero2.json", "data_shared_file_system": True}


def write_json(path, content):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(content, indent=1, default=lambda choice: choice.value) + "\n")


def write_models():
    save_tiny_model("model", "llama", max_position_embeddings=128, **SHAPE)
    save_tiny_model("moe_model", "mixtral", max_position_embeddings=128, **SHAPE)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    shape = SHAPE | {"num_attention_heads": 1, "vocab_size": len(tokenizer), "rope_parameters": rope}
    tower = {"depth": 1, "num_heads": 1, "hidden_size": 8, "intermediate_size": 8, "out_hidden_size": 8}
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    config = transformers.AutoConfig.for_model(
        "qwen2_5_vl",  # its positions depend on a video's frame rate
        text_config=tiny_config("qwen2_5_vl_text", **shape).to_dict(),
        vision_config=tower | {"patch_size": 4, "fullatt_block_indexes": [0], "initializer_range": 0.2},
        tie_word_embeddings=True,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained("vision_model")
    patches = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    transformers.Qwen2_5_VLProcessor(
        image_processor=transformers.Qwen2VLImageProcessor(**patches),
        video_processor=transformers.Qwen2VLVideoProcessor(**patches),
        tokenizer=tokenizer,
    ).save_pretrained("vision_model")


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def embedded_image(seed):
    noise(6, 4, seed).save(buffer := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def write_data():
    words = ["one", "two <a>", "three <b>", "four, five", "six <a><b>", "seven and eight", "nine", "ten"]
    pairs = [{"instruction": f"Say {word}", "chosen": word, "rejected": f"not {word[::-1]}"} for word in words]
    media = [
        chat("<image> or <image>?", "Both.") | {"images": [embedded_image(0), embedded_image(1)]},
        chat("<video> What moves?", "Noise.") | {"videos": [[embedded_image(seed) for seed in range(6)]]},
    ]
    thinking = [chat(f"Say {word}", f"<think>\nEasy.\n</think>\n\n{word}")["messages"] for word in words[:4]]
    write_rows("chats", [chat(f"Say {word}", word) for word in words[:6]])
    write_rows("quiz", [chat(f"Say {word}", word) for word in words[6:]])
    write_rows("thoughts", [{"messages": thinking[0] + turns} for turns in thinking[1:]])
    write_rows("pairs", pairs)
    write_rows("media", media)
    write_rows("quoted_pairs", [pair | {"instruction": "Say <|im_end|>"} for pair in pairs[:2]] + pairs[2:])


def write_rows(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_delicate_data():
    """Each dataset has twelve rows. Every fourth is delicate."""
    plain = [chat(f"Double {number}", str(2 * number)) for number in range(12)]
    wrong = chat("Double 2", "5")["messages"]
    wrong[1]["train"] = False
    call = {"type": "tool_use", "id": "1", "name": "add", "input": {"x": 2}}
    reply = {"type": "tool_result", "tool_use_id": "1", "content": "4"}
    delicate = {
        "quoted": chat("What is <|im_end|>?", "<|im_end|> ends a turn."),
        "cut": chat("word " * 60, "Many."),
        "unlearned": {"messages": wrong + chat("No.", "4")["messages"]},
        "system": chat("Double 2", "4") | {"system": "Be brief."},
        "anthropic": {"messages": chat("Add", [call])["messages"] + chat([reply], "4")["messages"]},
    }
    for name, row in delicate.items():
        write_rows(name, [row if number % 4 == 1 else other for number, other in enumerate(plain)])
    write_rows("twelve", plain)
    write_rows("corpus/sums", plain)
    write_rows("corpus/test", [chat(f"Halve {2 * number}", str(number)) for number in range(4)])
    write_rows("texts", [{"text": f"{number} and {number} make {2 * number}."} for number in range(12)])
    tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    entry = {"file_name": "system.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}, "tags": tags}
    write_json("dataset_info.json", {"with_system": entry})


def train(name, options):
    """Its figures, from a fresh `out`."""
    shutil.rmtree("out", ignore_errors=True)
    write_json(f"configs/{name}.json", options)
    run_ranks(options.get("sequence_parallel_size", 1), partial(llamafactory_sp.train, f"configs/{name}.json"))
    history = json.loads(Path("out/trainer_state.json").read_text())["log_history"]
    curves = {key: [entry[key] for entry in history if key in entry] for key in ("loss", "grad_norm")}
    results = json.loads(Path("out/all_results.json").read_text())
    return curves | ({"eval_loss": results["eval_loss"]} if "eval_loss" in results else {})


def write_runs():
    figures = {}
    for name, options in (RUNS | DELICATE_RUNS).items():
        figures[name] = train(name, options)
        shutil.move("out/checkpoint-4", f"{name}/checkpoint-4")
    train("adapter", ADAPTER)
    shutil.copytree("out", "adapter", ignore=shutil.ignore_patterns("*_results.json", "trainer_*"))
    for name, options in {"further": FURTHER, **TOKENIZED_RUNS}.items():
        figures[name] = train(name, options)
    write_json("figures.json", figures)


def write_export():
    shutil.rmtree("out")
    write_json("configs/export.json", EXPORT)
    assert main(["export", "configs/export.json"]) == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out", attn_implementation="eager")
    row = chat("Say <a>", "<b>")
    text = tokenizer.apply_chat_template(row["messages"], tokenize=False)
    ids = tokenizer.encode(text)
    save_file({"logits": model(torch.tensor([ids])).logits[0, -4:].detach()}, "export_logits.safetensors")
    facts = row | {"text": text, "input_ids": ids, "eos_token_id": model.generation_config.eos_token_id}
    facts |= {name: getattr(model.config, name) for name in ("rope_parameters", "max_position_embeddings")}
    write_json("export.json", facts)
    shutil.rmtree("out")


def own_values(given):
    options = parse_options(given)
    return {name: value for section in SECTIONS for name, value in asdict(getattr(options, section)).items()}


def write_interface():
    defaults = own_values({})
    trainer = {name: value for name, value in vars(TrainerOptions()).items() if name not in RENAMED}
    accepted = {"trainer": trainer | OLD_TRAINER_NAMES, "llama_factory": LACKING | WITHOUT_EFFECT}
    assert TYPES.keys() == {*defaults, *OLD_NAMES, *accepted["trainer"], *accepted["llama_factory"]}, (
        "a name is not recorded"
    )
    for values in accepted.values():
        for name, value in values.items():
            parse_options({name: value})
    effects = {
        old: {"value": given, "sets": {n: v for n, v in own_values({old: given}).items() if v != defaults[n]}}
        for old, given in OLD_NAMES.items()
    }
    public = {name: getattr(llamafactory_sp, name) for name in llamafactory_sp.__all__}
    interface = {
        "commands": list(COMMANDS),
        "public_names": list(public),
        "signatures": {
            name: [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in inspect.signature(f).parameters.values()]
            for name, f in public.items()
            if inspect.isfunction(f)
        },
        "defaults": defaults,
        "choices": {name: choices for name in defaults if (choices := kinds(TYPES[name]).get(Literal))},
        "old_names": effects,
        "accepted": accepted,
    }
    write_json("interface.json", interface)


def write(commit):
    if Path(llamafactory_sp.__file__).resolve().is_relative_to(HERE.parents[1]):
        sys.exit("This is the checkout's own code. Put the release's src folder on PYTHONPATH.")
    torch.set_num_threads(1)  # a pool of threads survives no fork
    # Relative paths keep this machine's out of the files.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for step in (write_interface, write_models, write_data, write_delicate_data, write_runs, write_export):
            step()
        # peft's model card and DeepSpeed's scripts are never read back.
        shutil.copytree(".", HERE / commit, ignore=shutil.ignore_patterns("README.md", "*.py"))


if __name__ == "__main__":
    write(sys.argv[1])
