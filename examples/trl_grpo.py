"""Pre-train a tiny language model on the log's semantic ids, then tune it with TRL's GRPO.

After `pip install trl`: python examples/trl_grpo.py sims/kuairand 200
"""

import sys
import tempfile

import pandas as pd
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import kuaisim

# This simulator has not seen the test rows, so the tuned model can be scored on them.
sim, steps = kuaisim.load_simulator(sys.argv[1]).before_test(), int(sys.argv[2])
ids = kuaisim.semantic_ids(sim)

# A pre-trained tokenizer and model can stand here. Resize that model's embeddings afterwards.
set_seed(0)
words = Tokenizer(models.WordLevel({"<pad>": 0, "<eos>": 1}))
tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
tokenizer.add_tokens(ids.tokens)
sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes))

# A prompt is a few of a user's items, and the completion to imitate is their next one.
recent = sim.training_rows().groupby("user_id").tail(5).groupby("user_id")["item_id"].agg(list)
data = Dataset.from_list(
    [
        {
            "user_id": user,
            "history": items[:-1],
            "prompt": ids.text(items[:-1]),
            "completion": ids.text(items[-1:]),
        }
        for user, items in recent.items()
        if len(items) > 1
    ]
)

with tempfile.TemporaryDirectory() as folder:
    shared = {"output_dir": folder, "save_strategy": "no", "report_to": "none", "use_cpu": True}
    shared |= {"bf16": False, "per_device_train_batch_size": 64}
    imitation = SFTConfig(max_steps=3 * steps, learning_rate=3e-3, **shared)
    SFTTrainer(model, imitation, train_dataset=data, processing_class=tokenizer).train()

    reward = kuaisim.reward_function(sim, ids)
    tuning = GRPOConfig(max_steps=steps, learning_rate=1e-3, max_completion_length=3, **shared)
    trainer = GRPOTrainer(model, reward, tuning, data, processing_class=tokenizer)
    trainer.train()

log = pd.DataFrame(trainer.state.log_history).dropna(subset="reward").set_index("step")
log["penalised"] = log["kuaisim/invalid"] + log["kuaisim/seen"]
log["of_the_rest"] = (log["reward"] + reward.penalty * log["penalised"]) / (1 - log["penalised"])
print(log[["reward", "penalised", "of_the_rest"]].round(3))
