"""Runs TRL's own GRPO trainer and its teacher's call against a server, and compares the logprobs with the trainer's.

It needs `pip install trl peft`. Both sides run in float32, on the CPU.
"""

import sys
import tempfile
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any
from unittest.mock import MagicMock

import torch

from pagemill.benchmarks.launch import serve
from pagemill.benchmarks.studies.common import run_study

FLAGS = ("--device", "cpu", "--dtype", "float32", "--logprobs-mode", "processed_logprobs", "--max-logprobs", "100")
FOR_ADAPTERS = ("--server-dev-mode", "--enable-lora", "--allow-runtime-lora-updating")
QUESTIONS = ("What is a paper mill?", "Name a river.", "Why is the sky blue?", "Count to five.")
STEPS = 4
# TRL imports these in server mode too, but uses them only to run vLLM itself or to send whole weights.
VLLM_MODULES = """
    vllm vllm.sampling_params vllm.utils.network_utils vllm.distributed.weight_transfer.nccl_common
    vllm.distributed.weight_transfer.packed_tensor"""


def without_vllm() -> None:
    """Gives TRL empty modules in place of vLLM's, if that is not installed."""
    if not find_spec("vllm"):
        for name in VLLM_MODULES.split():
            sys.modules[name] = MagicMock(__spec__=ModuleSpec(name, None), __version__="0.32.0")


def grpo(model: str) -> None:
    """Trains an adapter at a high learning rate, so that a stale one would show. TRL itself compares the logprobs."""
    without_vllm()
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    def reward(completions: list[Any], **_: Any) -> list[float]:
        return [float(len(set(each[0]["content"]))) for each in completions]

    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in QUESTIONS])
    with serve(model, *FLAGS, *FOR_ADAPTERS) as server, tempfile.TemporaryDirectory() as scratch:
        settings = GRPOConfig(
            scratch,
            use_vllm=True,
            vllm_mode="server",
            vllm_server_base_url=server.url,
            model_init_kwargs={"dtype": "float32"},
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            max_steps=STEPS,
            logging_steps=1,
            learning_rate=2e-3,
            per_device_train_batch_size=4,
            num_generations=4,
            max_completion_length=12,
            temperature=0.8,
            save_strategy="no",
            report_to="none",
        )
        trainer = GRPOTrainer(model, reward, settings, prompts, peft_config=LoraConfig(target_modules="all-linear"))
        trainer.train()
    differences = [each["sampling/sampling_logp_difference/max"] for each in trainer.state.log_history[:STEPS]]
    print("The largest difference of a sampled token's logprob, by step:", *(f"{each:.1e}" for each in differences))
    ids = trainer.processing_class(" ".join(QUESTIONS), return_tensors="pt").input_ids
    tuned = trainer.model(ids).logits.log_softmax(-1)
    with trainer.model.disable_adapter():
        moved = (tuned - trainer.model(ids).logits.log_softmax(-1)).abs().mean()
    print(f"The training moved logprobs by {moved:.2f} on average.")


def teacher(model: str) -> None:
    """Asks for the top 100 of each token through TRL's client, and compares them with transformers'."""
    without_vllm()
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl.generation.vllm_client import VLLMClient

    ids = AutoTokenizer.from_pretrained(model)(" ".join(QUESTIONS)).input_ids
    with serve(model, *FLAGS) as server:
        found = VLLMClient(server.url).get_sequence_logprobs([ids], [1], top_logprobs=100)
    rows = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(torch.tensor([ids])).logits[0, :-1]
    rows = rows.log_softmax(-1)
    top = (torch.tensor(found["logprobs"][0]) - rows.topk(100).values).abs().max()
    actual = (torch.tensor(found["actual_logprobs"][0]) - rows.gather(1, torch.tensor(ids[1:])[:, None])).abs().max()
    print(f"The largest difference is {top:.1e} in the top 100, and {actual:.1e} for the prompt's own tokens.")


if __name__ == "__main__":
    run_study(__doc__, grpo, teacher)
