"""Our step beside TRL's and beside the floor, all counted on the traced H100.

docs/performance.md has the results and the method, and tests/support/traced/ledger.py has the rates. In more detail:

- Each group of P ranks gets one sample without padding. An image has 756 x 756 pixels and makes 729 tokens.
- Trained weights are float32, and no trainer adds the experts' balancing loss.
- A fused or Triton kernel moves each of its tensors once, or twice if it updates it. The scans of recurrent layers
  count as memory traffic alone.
- A transfer is hidden for as long as the compute stream has kernels that do not need it. Each process group has the
  link to itself, even between machines, and a transfer does not slow the kernels beside it.
- TRL's SDPA takes cuDNN wherever it fits, as torch does on an H100. With a mask it computes the whole square, which is
  what TRL pays for Gemma 4's sliding windows. With LoRA, TRL also runs a backward pass through the frozen tower.
- For Qwen3.5, TRL gets flash-linear-attention's kernels, but neither causal-conv1d nor those of the Hub.
- The floor takes all attention at cuDNN's rate.

Empty the folder of `--cache` when the traced card or a library changes.
"""
