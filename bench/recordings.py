"""Snapshots of real training jobs, by where they are in `$JITALLOC_DATA`."""

RECORDINGS = {
    "lm-train": "traces/torch-snapshot/lm-train-midrun.pickle.gz",
    "gpt-varying": "gpu/snapshots/gpt_varying_lengths.pickle.xz",
    "llama-lora": "gpu/snapshots/llama_7b_lora.pickle.xz",
}
