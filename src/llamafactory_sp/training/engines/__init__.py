"""Setting up what spreads the weights and gradients over the ranks: DDP, DeepSpeed or FSDP2."""
